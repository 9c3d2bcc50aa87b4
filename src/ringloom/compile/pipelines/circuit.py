"""The pipeline that `ringloom.build` runs."""

from ringloom.compile.passes.packing import PackPass
from ringloom.compile.passes.planning import AssignLevelsPass, CheckAccuracyPass, SelectParametersPass
from ringloom.compile.passes.tensor import tensor_passes
from ringloom.pipeline import Pipeline


def default_circuit_pipeline() -> Pipeline:
    """From a captured model to CKKS operations with parameters, levels and bootstraps.

    Each tensor is one value up to "assign-levels", and has a layout in its type from "pack" on. A server lowers and
    fuses the result for its own device.
    """
    return Pipeline((*tensor_passes(), SelectParametersPass(), PackPass(), AssignLevelsPass(), CheckAccuracyPass()))
