"""Builds a new circuit behind an earlier interface, so that its keys and encrypted inputs stay valid."""

from collections.abc import Sequence
from dataclasses import replace

from ringloom.client.interface import Interface
from ringloom.client.validity import GUARDED_OVERRUN
from ringloom.compile.planning.noise import result_bound
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Argument, Result, Signature
from ringloom.pipeline import Compilation
from ringloom.support.errors import PlanningError

# A result may grow this much: that takes 3 of its 10 spare bits, and `decrypt` accepts it if it brings no evidence.
_GROWTH = 8


def keeping_to(interface: Interface, request: Request) -> Request:
    """Binds the passes to the interface's ranges, units, layouts, depths, bounds, keys and parameters."""
    if interface.guarded and not request.guard:
        raise PlanningError(
            "The interface states that results bring the guard's evidence, and its clients refuse any other. "
            "Leave guard=False out, or build without interface= and make new keys."
        )
    arguments = (
        Argument(x.shape, x.dtype, x.public, x.low, x.high, x.unit, x.layout, x.depth, x.name, x.is_mask)
        for x in interface.inputs
    )
    results = (
        Result(y.shape, y.dtype, y.unit, y.unit, y.unit, y.unit, y.unit, y.layout, y.bound, y.flooding, y.choice)
        for y in interface.outputs
    )
    return replace(
        request,
        security=interface.config.security,
        shareable=interface.floods_enough(),
        config=interface.config,
        earlier=Signature(tuple(arguments), tuple(results), interface.structure),
        rotations=tuple(sorted(interface.keys.rotations)),
        conjugates="conjugation" in dict(interface.keys),
    )


def check_same_form(interface: Interface, compilation: Compilation, shareable: bool) -> None:
    """Raises `PlanningError` unless a captured model takes and returns what the interface does."""
    signature, request = records.read(compilation, Signature), records.read(compilation, Request)
    earlier = request.earlier or signature
    feedback = {position: spec.feeds for position, spec in enumerate(interface.outputs) if spec.feeds is not None}
    facts: dict[str, Sequence[object]] = {
        "inputs (shape, dtype, public)": [
            [(x.shape, x.dtype, x.public) for x in s.arguments] for s in (earlier, signature)
        ],
        "names of inputs": [[x.name for x in s.arguments] for s in (earlier, signature)],
        "result dtypes": [[y.dtype for y in s.results] for s in (earlier, signature)],
        "indices and labels": [[y.choice for y in s.results] for s in (earlier, signature)],
        "result structure": [earlier.structure, signature.structure],
        "feedback and steps": [(feedback, interface.steps), (request.feedback, request.steps)],
        "shareable": [request.shareable, request.shareable or shareable],
    }
    for name, (old, new) in facts.items():
        if old != new:
            raise _unfit(f"it has {name} {old}, and this build has {new}")


def check_reuse(earlier: Interface, planned: Interface, signature: Signature) -> None:
    """Raises `PlanningError` unless the clients of the earlier interface can use the new plan."""
    if lacking := earlier.keys.lacks(planned.keys).depths:
        raise _unfit(f"the model needs {len(lacking)} keys that its clients lack, or hold for deeper levels only")
    if earlier.row_inputs not in ((), planned.row_inputs):
        raise _unfit("its clients may send any number of rows, and this model mixes its rows")
    growth = GUARDED_OVERRUN if earlier.guarded or planned.guarded else _GROWTH
    for position, (spec, result) in enumerate(zip(earlier.outputs, signature.results, strict=True)):
        if result_bound(result) > growth * spec.bound:
            raise _unfit(f"result {position} is more than {growth} times as large as it was")


def _unfit(reason: str) -> PlanningError:
    return PlanningError(
        f"The interface does not suit this model: {reason}. Build without interface= and make new keys."
    )
