"""`build`: from a PyTorch function to a circuit."""

from collections.abc import Iterable, Mapping

import torch

from ringloom.circuit.batches import row_inputs
from ringloom.circuit.circuit import Circuit
from ringloom.circuit.interface import Input, Interface, Output
from ringloom.circuit.reporting import make_report
from ringloom.circuit.reuse import check_reuse, earlier_signature, keep_to
from ringloom.ckks import CkksConfig
from ringloom.ckks.security import modulus_limit
from ringloom.compile.export.capture import capture_circuit
from ringloom.compile.export.tracing import one_at_a_time
from ringloom.compile.passes.packing import Packing, PackingRequest
from ringloom.compile.pipelines.circuit import default_circuit_pipeline
from ringloom.compile.planning.accuracy import Accuracy
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.noise import power_of_two_above
from ringloom.compile.planning.problem import Profile, require_workspace, result_bounds
from ringloom.compile.planning.request import PlanRequest
from ringloom.compile.tensor.reference import Reference
from ringloom.compile.tensor.request import Request, Samples
from ringloom.compile.tensor.signature import Signature
from ringloom.errors import InputError, PlanningError, SecurityError
from ringloom.ir import state_of
from ringloom.ir.analysis.requirements import analyze_requirements
from ringloom.memory import reports_exhaustion, within_available
from ringloom.pipeline import Compilation, Pipeline


@reports_exhaustion
@within_available()
@one_at_a_time()
# Planning takes gradients and needs full precision, whatever mode the caller is in.
@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def build(
    function: object,
    example: object,
    *,
    calibration: object = None,
    ranges: object = None,
    tolerance: float = 1e-3,
    atol: object = None,
    security: int | None = 128,
    public: Iterable[int] = (),
    interface: Interface | None = None,
    feedback: Mapping[int, int] | None = None,
    steps: int | None = None,
    shareable: bool = False,
    config: CkksConfig | None = None,
    pipeline: Pipeline | None = None,
) -> Circuit:
    """Builds a module, a function on tensors or an `ExportedProgram` for encrypted inputs. It is left untouched.

    Args:
        function: The tensors that it holds or closes over are the server's weights.
        example: A tensor or a tuple of them. It fixes shapes and dtypes; positions count the flattened tensors.
        calibration: Typical inputs: an iterable of things like `example`, a `DataLoader`, or one tensor.
        ranges: `(low, high)` for every input, or `{position: (low, high)}`. Alone, it gives proven bounds; with
            `calibration` it only sets what `encrypt` accepts. One of the two is required.
        tolerance: The largest error in each result, as a share of that result's largest magnitude.
        atol: An absolute bound in its place: a number, a tensor, or `{position: ...}`.
        security: 128, 192 or 256. `None` allows toy rings for tests.
        public: The positions of the inputs that the server supplies in the clear.
        interface: An earlier circuit's, whose keys and encrypted inputs are to stay valid.
        feedback: `{output position: input position}`: the server accepts that output as that input.
        steps: How many times it does.
        shareable: Plans for noise flooding, so that decrypted results may be shown to the server.
        config: Parameters of your own. They bring their own security level.
        pipeline: Passes of your own, in place of `ringloom.compile.default_circuit_pipeline()`.

    Raises:
        CaptureError: The function uses something that cannot run under encryption.
        PlanningError: No plan meets the tolerance, the parameters or the interface.
        DeviceError: The build needs more memory than is available.
    """
    _check_options(security, interface, config, pipeline)
    compilation = capture_circuit(
        function,
        example,
        calibration=calibration,
        ranges=ranges,
        public=public,
        tolerance=tolerance,
        atol=atol,
        feedback=feedback,
        steps=steps,
        earlier=None if interface is None else earlier_signature(interface),
    )
    workspace = compilation.workspace
    workspace[PlanRequest] = PlanRequest(security, config, bool(shareable))
    workspace[PackingRequest] = PackingRequest(feedback=workspace[Request].feedback)
    if interface is not None:
        keep_to(interface, compilation, steps or 0)
    compilation = (pipeline or default_circuit_pipeline()).run(compilation)
    require_workspace(compilation, "build", CkksConfig, Packing, Profile, Accuracy)

    planned = _interface_of(compilation, row_inputs(function, example, compilation), int(steps or 0))
    if interface is not None:
        check_reuse(interface, planned, compilation)
    interface = interface or planned
    report = make_report(compilation, interface)
    return Circuit(interface, _without_samples(compilation), report, workspace.get(Reference))


def _check_options(security: int | None, interface: object, config: object, pipeline: object) -> None:
    modulus_limit(16, security)
    for name, value, kind in (
        ("interface", interface, Interface),
        ("config", config, CkksConfig),
        ("pipeline", pipeline, Pipeline),
    ):
        if not isinstance(value, kind | None):
            raise InputError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
    fixed = interface.config if isinstance(interface, Interface) else config
    if not isinstance(fixed, CkksConfig):
        return
    if config not in (None, fixed):
        raise PlanningError(f"The interface has {fixed}, not {config}. Leave config= out.")
    if security is not None and security > (fixed.security or 128):
        raise SecurityError(f"{fixed} falls short of security={security}. Build without it, or lower the level.")
    if set(fixed.level_bits or ()) - {fixed.scale_bits}:
        raise PlanningError("A circuit needs levels as wide as its scale. Leave level_bits out of the configuration.")


def _interface_of(compilation: Compilation, rows: tuple[int, ...], steps: int) -> Interface:
    workspace = compilation.workspace
    signature: Signature = workspace[Signature]
    packing: Packing = workspace[Packing]
    accuracy: Accuracy = workspace[Accuracy]
    config, feedback = workspace[CkksConfig], workspace[Request].feedback

    inputs, arguments = [], list(compilation.program.function().args)
    for spec, layout in zip(signature.arguments, packing.inputs, strict=True):
        depth = state_of(arguments[0]).get("depth", 0)
        inputs.append(Input(spec.shape, spec.dtype, spec.low, spec.high, spec.unit, layout, depth))
        del arguments[: layout.count if layout else 1]
    parts = zip(
        signature.results, packing.results, result_bounds(compilation), accuracy.noise, accuracy.flooding, strict=True
    )
    outputs = tuple(
        Output(spec.shape, spec.dtype, spec.unit, layout, bound, power_of_two_above(noise), flooding, feedback.get(at))
        for at, (spec, layout, bound, noise, flooding) in enumerate(parts)
    )
    keys = Costs.of(config, compilation).keys(compilation.program)
    return Interface(config, keys, tuple(inputs), outputs, signature.structure, rows, steps)


def _without_samples(compilation: Compilation) -> Compilation:
    """A circuit may be pickled, so it keeps no calibration input; nor the materials of earlier levels."""
    for key in (Request, Samples):
        compilation.workspace.pop(key, None)
    used = analyze_requirements(compilation.program).materials
    materials = {symbol: data for symbol, data in compilation.material_bindings.items() if symbol in used}
    return Compilation(compilation.program, compilation.workspace, compilation.reports, materials)
