"""Capture, passes and pipelines.

Names load on first use, so that running a saved circuit never imports the capture code.
"""

from ringloom.exports import on_first_use

_EXPORTS = {
    "ringloom.pipeline": (
        "Compilation CompileWorkspace DecisionRecord PassError Pass PassReport PassResult PassStats Pipeline "
        "RewritePass Rewriter"
    ),
    "ringloom.ir.specs": "InputSpec encrypted message plaintext static",
    "ringloom.compile.capture_fx": "capture",
    "ringloom.compile.passes.program": "EliminateDeadValuesPass ReuseIntermediatesPass ValidateExecutableGraphPass",
    "ringloom.compile.passes.ckks": (
        "AssignCkksStatesPass InsertMultiplyNttTransitionsPass InsertPlaintextPreparationPass "
        "InsertRelinearizationPass InsertRescalePass LateRelinearizationPass LateRescalePass LowerLogicalToCkksPass "
        "LowerMessagePreparationPass LowerSemanticToLogicalPass ValidateCipherStatesPass"
    ),
    "ringloom.compile.passes.control": "HoistInvariantsPass InlineCallsPass PropagateConstantsPass UnrollLoopsPass",
    "ringloom.compile.passes.algebra": (
        "MergeRotationsPass RebalancePolynomialsPass RebalanceProductsPass SimplifyArithmeticPass"
    ),
    "ringloom.compile.pipelines.optimization": "default_optimization_pipeline",
    "ringloom.compile.pipelines.circuit": "default_circuit_pipeline",
    "ringloom.compile.passes.tensor": (
        "ApproximateFunctionsPass EqualizeColumnsPass ExpandSoftmaxPass FoldScalesPass FuseFunctionsPass "
        "MeasureValuesPass MergeLinearMapsPass"
    ),
    "ringloom.compile.passes.planning": "AssignLevelsPass CheckAccuracyPass SelectParametersPass",
    "ringloom.compile.passes.distribution": "PartitionPass",
    "ringloom.compile.pipelines.lower_and_fuse": "default_lower_and_fuse_pipeline",
    "ringloom.compile.passes.lowering": (
        "CancelInversesPass HoistRotationsPass LowerCkksToRnsPass PrepareOperandsPass ResolveKeyOperandsPass "
        "ResolveTensorFactsPass SelectExecutionPass SelectNttSchedulePass ShareDivisionsPass"
    ),
    "ringloom.compile.passes.fusion": "FormFusionRegionsPass",
    "ringloom.compile.passes.memory": "ScheduleForMemoryPass",
    "ringloom.compile.eager.capture": "capture_eager",
    "ringloom.compile.callable.function": "CompiledFunction CompileStats compile",
    "ringloom.compile.callable.signature": "ArgumentSignature CallSignature",
    "ringloom.backend.profiler": "Profile profile",
}
__all__, __getattr__ = on_first_use(__name__, _EXPORTS)


def __dir__() -> list[str]:
    return __all__
