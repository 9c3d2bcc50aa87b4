"""`capture_model`, and the compilation that it gives: one that is held to the user's function after every pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ringloom.ckks import CkksConfig
from ringloom.ckks.costs.model import CostModel
from ringloom.ckks.parameters.security import modulus_limit
from ringloom.client.interface import Interface
from ringloom.compile.checks.checking import check_pass
from ringloom.compile.frontends.foreign import capture_any
from ringloom.compile.frontends.model.options import checked_parties, for_parties
from ringloom.compile.frontends.model.tracing import one_at_a_time
from ringloom.compile.packing.pack import Packing
from ringloom.compile.planning.choice import Choice
from ringloom.compile.planning.plan import Plan
from ringloom.compile.reuse import check_same_form, keeping_to
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import complete_operations
from ringloom.compile.tensor.request import Request
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.storage import Saveable
from ringloom.support.errors import InputError, PlanningError, SecurityError
from ringloom.support.memory import reports_exhaustion, within_available
from ringloom.support.progress import announce, progress


@contextmanager
def planning_mode() -> Iterator[None]:
    """Planning takes gradients and needs full precision, whatever mode the caller is in."""
    with within_available(), torch.inference_mode(False), torch.autocast("cpu", enabled=False), progress("Building"):
        yield


class ModelCompilation(Compilation, Saveable):
    """The compilation of a model. Its program and its materials say all that the later passes need.

    A pass leaves the compilation that it was given as it is. `save` writes the calibration samples and the function's
    results on them too, so the file has mode 0600.
    """

    @reports_exhaustion
    def _through(self, step: object, run: Callable[[Compilation], Compilation]) -> Compilation:
        name = getattr(step, "name", "")
        is_own = type(step).__module__.startswith("ringloom.")
        with planning_mode():
            announce(f"Building: {name}")
            workspace = CompileWorkspace(self.workspace)
            materials = dict(self.material_bindings)
            after = run(replace(self, workspace=workspace, material_bindings=materials))
            if not is_own:
                # It may have changed the data behind the text by which these caches know a program.
                for cache in (Packing, Choice):
                    workspace.pop(cache, None)
                if records.attached(after, Plan) is None:
                    complete_operations(after)
            check_pass(after, name, is_own)
        return after


@reports_exhaustion
@one_at_a_time()
@planning_mode()
def capture_model(
    function: object,
    example: object = (),
    *,
    kwargs: Mapping[str, object] | None = None,
    calibration: object = None,
    ranges: object = None,
    tolerance: float = 1e-3,
    atol: object = None,
    security: int | None = 128,
    public: Iterable[int | str] = (),
    interface: Interface | None = None,
    feedback: Mapping[Any, Any] | None = None,
    steps: int | None = None,
    shareable: bool = False,
    config: CkksConfig | None = None,
    costs: CostModel | None = None,
    guard: bool = True,
    parties: int | None = None,
) -> ModelCompilation:
    """Captures a model as a compilation for `default_circuit_pipeline()`. It is the first step of `ringloom.build`.

    It takes the options of `build`. It also runs the function on the samples, and keeps the results, against which the
    passes check their accuracy.
    """
    _check_options(security, interface, config, costs)
    parties = checked_parties(parties, interface.config if interface else config, interface is not None)
    shareable, config = bool(shareable or parties), for_parties(config, parties)
    # Parties may not go without a guard that they need, so the planner looks for that need in any case.
    guard = bool(guard or parties)
    request = Request(security=security, shareable=shareable, guard=guard, config=config, costs=costs, parties=parties)
    options = {"function": function, "example": example, "kwargs": kwargs, "calibration": calibration, "ranges": ranges}
    options |= {"public": public, "tolerance": tolerance, "atol": atol, "feedback": feedback, "steps": steps}
    request = request if interface is None else keeping_to(interface, request)
    captured = capture_any(options, interface.columns if interface else (), request)
    if interface is not None:
        check_same_form(interface, captured, shareable)
        records.attach(captured, interface)
    return ModelCompilation(captured.program, captured.workspace, (), captured.material_bindings)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind | None):
        raise InputError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def _check_options(security: int | None, interface: object, config: object, costs: object) -> None:
    modulus_limit(16, security)
    check_type("interface", interface, Interface)
    check_type("config", config, CkksConfig)
    check_type("costs", costs, CostModel)
    fixed = interface.config if isinstance(interface, Interface) else config
    if not isinstance(fixed, CkksConfig):
        return
    if config not in (None, fixed):
        raise PlanningError(f"The interface has {fixed}, not {config}. Leave config= out.")
    if security is not None and security > (fixed.security or 128):
        raise SecurityError(f"{fixed} falls short of security={security}. Build without it, or lower the level.")
    if set(fixed.level_bits or ()) - {fixed.scale_bits}:
        raise PlanningError("A circuit needs levels as wide as its scale. Leave level_bits out of the configuration.")
