"""Makes a circuit of a model's compilation that has been through the passes."""

from typing import Any

from ringloom.circuit.reporting import make_report
from ringloom.ckks import CkksConfig
from ringloom.client.interface import Input, Interface, Output
from ringloom.compile.analysis.tolerance import WHOLE_ERROR
from ringloom.compile.checks.accuracy import Accuracy
from ringloom.compile.checks.checking import check_circuit
from ringloom.compile.frontends.model.reference import UserFunction
from ringloom.compile.model import planning_mode
from ringloom.compile.packing.pack import Packing
from ringloom.compile.planning.choice import Choice
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.noise import power_of_two_above, result_bounds
from ringloom.compile.planning.plan import Plan
from ringloom.compile.reuse import check_reuse
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.analysis.requirements import analyze_requirements
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.support.memory import reports_exhaustion

# A whole number's error is below a quarter, so it still rounds right with this much more.
_BLUR = 0.25


@reports_exhaustion
@planning_mode()
def parts_of_circuit(compilation: Compilation) -> tuple[Any, ...]:
    """The fields of a `Circuit`, in order."""
    accuracy = check_circuit(compilation)
    signature = records.read(compilation, Signature)
    earlier = records.attached(compilation, Interface)
    interface = _interface_of(compilation, signature, accuracy)
    if earlier is not None:
        check_reuse(earlier, interface, signature)
    interface = earlier or interface

    # A circuit may be saved or pickled, so it keeps no sample; nor the materials of earlier stages.
    program = records.without_records(compilation.program)
    private = (UserFunction, Packing, Choice)
    used = analyze_requirements(program).materials
    materials = {symbol: data for symbol, data in compilation.material_bindings.items() if symbol in used}
    workspace = CompileWorkspace({key: each for key, each in compilation.workspace.items() if key not in private})
    workspace[CkksConfig] = interface.config
    function = compilation.workspace.get(UserFunction)
    return (
        interface,
        Compilation(program, workspace, compilation.reports, materials),
        make_report(compilation, interface, accuracy),
        records.attached(compilation, Reference),
        records.attached(compilation, Plan),
        function and (function, tuple(result.rounding for result in signature.results)),
        signature.guard,
    )


def _interface_of(compilation: Compilation, signature: Signature, accuracy: Accuracy) -> Interface:
    config, request = records.read(compilation, CkksConfig), records.read(compilation, Request)
    inputs = tuple(
        Input(x.shape, x.dtype, x.low, x.high, x.unit, x.layout, x.depth, x.name, x.is_mask)
        for x in signature.arguments
    )
    parts = zip(signature.results, result_bounds(signature, request), accuracy.noise, accuracy.flooding, strict=True)
    outputs = tuple(
        Output(
            y.shape,
            y.dtype,
            y.unit,
            y.layout,
            bound,
            power_of_two_above(noise),
            flooding,
            request.feedback.get(at),
            y.choice,
            y.names,
            blur=_BLUR if y.is_whole and y.allowed.max() <= WHOLE_ERROR and at not in request.feedback else 0.0,
        )
        for at, (y, bound, noise, flooding) in enumerate(parts)
        if y.layout
    )
    keys = Costs(config, compilation.material_bindings).keys(compilation.program)
    return Interface(
        config,
        keys,
        inputs,
        outputs,
        signature.structure,
        row_inputs=signature.rows,
        steps=request.steps,
        columns=signature.columns,
        guarded=signature.guard is not None,
    )
