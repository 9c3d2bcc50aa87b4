"""The pipeline that `ringloom.build` runs."""

from ringloom.compile.passes.planning import AssignLevelsPass, CheckAccuracyPass, SelectParametersPass
from ringloom.compile.passes.tensor import tensor_passes
from ringloom.pipeline import Pipeline


def default_circuit_pipeline() -> Pipeline:
    """From a captured model to CKKS operations with parameters, levels and bootstraps.

    The program works on whole tensors up to "select-parameters", and on slots from there to "assign-levels".
    A server lowers and fuses the result for its own device.
    """
    return Pipeline((*tensor_passes(), SelectParametersPass(), AssignLevelsPass(), CheckAccuracyPass()))
