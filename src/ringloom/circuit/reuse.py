"""Builds a new circuit behind an earlier interface, so that its keys and encrypted inputs stay valid."""

from collections.abc import Sequence
from dataclasses import replace

from ringloom.circuit.interface import Interface
from ringloom.compile.passes.packing import PackingRequest
from ringloom.compile.planning.noise import result_bound
from ringloom.compile.planning.request import PlanRequest
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Argument, Result, Signature
from ringloom.errors import PlanningError
from ringloom.pipeline import Compilation

# A result may grow this much: that takes 3 of its 10 spare bits, and `decrypt` still accepts it.
_GROWTH = 8


def earlier_signature(interface: Interface) -> Signature:
    """The ranges and units that the tensor passes have to keep."""
    arguments = (Argument(x.shape, x.dtype, x.public, x.low, x.high, x.unit) for x in interface.inputs)
    results = (Result(y.shape, y.dtype, y.unit, y.unit, y.unit, y.unit * y.bound) for y in interface.outputs)
    return Signature(tuple(arguments), tuple(results), interface.structure)


def keep_to(interface: Interface, compilation: Compilation, steps: int) -> None:
    """Binds packing and planning to the interface's layouts, keys, parameters and depths."""
    workspace, outputs = compilation.workspace, interface.outputs
    signature, earlier = workspace[Signature], earlier_signature(interface)
    feedback = {position: spec.feeds for position, spec in enumerate(outputs) if spec.feeds is not None}
    shareable = interface.floods_enough()
    facts: dict[str, Sequence[object]] = {
        "inputs (shape, dtype, public)": [
            [(x.shape, x.dtype, x.public) for x in s.arguments] for s in (earlier, signature)
        ],
        "result dtypes": [[y.dtype for y in s.results] for s in (earlier, signature)],
        "result structure": [earlier.structure, signature.structure],
        "feedback and steps": [(feedback, interface.steps), (workspace[Request].feedback, steps)],
        "shareable": [shareable, shareable or workspace[PlanRequest].shareable],
    }
    for name, (old, new) in facts.items():
        if old != new:
            raise _unfit(f"it has {name} {old}, and this build has {new}")

    encrypted = {position: spec for position, spec in enumerate(interface.inputs) if spec.layout is not None}
    workspace[PackingRequest] = replace(
        workspace[PackingRequest],
        inputs={position: spec.layout for position, spec in encrypted.items()},
        results={position: spec.layout for position, spec in enumerate(outputs)},
        rotations=frozenset(interface.keys.rotations),
    )
    workspace[PlanRequest] = PlanRequest(
        interface.config.security,
        interface.config,
        shareable,
        {position: spec.depth for position, spec in encrypted.items()},
        tuple(spec.bound for spec in outputs),
        tuple(spec.flooding for spec in outputs),
    )


def check_reuse(earlier: Interface, planned: Interface, compilation: Compilation) -> None:
    """Raises `PlanningError` unless the clients of the earlier interface can use the new plan."""
    if lacking := earlier.keys.lacks(planned.keys).depths:
        raise _unfit(f"the model needs {len(lacking)} keys that its clients lack, or hold for deeper levels only")
    if earlier.row_inputs not in ((), planned.row_inputs):
        raise _unfit("its clients may send any number of rows, and this model mixes its rows")
    for position, (spec, result) in enumerate(
        zip(earlier.outputs, compilation.workspace[Signature].results, strict=True)
    ):
        if result_bound(result) > _GROWTH * spec.bound:
            raise _unfit(f"result {position} is more than {_GROWTH} times as large as it was")


def _unfit(reason: str) -> PlanningError:
    return PlanningError(
        f"The interface does not suit this model: {reason}. Build without interface= and make new keys."
    )
