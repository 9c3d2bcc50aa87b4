"""The pipeline that `ringloom.build` runs."""

from ringloom.compile.packing.pack import PackPass
from ringloom.compile.passes.algebra import RebalanceProductsPass
from ringloom.compile.passes.control import HoistInvariantsPass
from ringloom.compile.passes.program import ReuseIntermediatesPass
from ringloom.compile.planning.assign_levels import AssignLevelsPass
from ringloom.compile.planning.check_accuracy import CheckAccuracyPass
from ringloom.compile.planning.select_parameters import SelectParametersPass
from ringloom.compile.tensor.approximation.approximate import ApproximateFunctionsPass
from ringloom.compile.tensor.approximation.equalize_columns import EqualizeColumnsPass
from ringloom.compile.tensor.approximation.expand_softmax import ExpandSoftmaxPass
from ringloom.compile.tensor.approximation.fuse_functions import FuseFunctionsPass
from ringloom.compile.tensor.hoist_slices import HoistSlicesPass
from ringloom.compile.tensor.ranges.measure_values import MeasureValuesPass
from ringloom.compile.tensor.scaling.fold_scales import FoldScalesPass
from ringloom.compile.tensor.scaling.merge_linear import MergeLinearMapsPass
from ringloom.pipeline import Pass, Pipeline


def tensor_passes() -> tuple[Pass, ...]:
    """From a captured model to linear maps, products and polynomials, ready for packing."""
    return (
        ReuseIntermediatesPass(),
        RebalanceProductsPass(),
        HoistInvariantsPass(),
        HoistSlicesPass(),
        ExpandSoftmaxPass(),
        EqualizeColumnsPass(),
        FuseFunctionsPass(),
        ApproximateFunctionsPass(),
        MergeLinearMapsPass(),
        FoldScalesPass(),
        MeasureValuesPass(),
    )


def default_circuit_pipeline() -> Pipeline:
    """From a captured model to CKKS operations with parameters, levels and bootstraps.

    Each tensor is one value up to "assign-levels", and has a layout in its type from "pack" on. A server lowers and
    fuses the result for its own device.
    """
    return Pipeline((*tensor_passes(), SelectParametersPass(), PackPass(), AssignLevelsPass(), CheckAccuracyPass()))
