"""The passes that take a captured circuit to linear maps, products and polynomials, ready for packing."""

from ringloom.compile.passes.algebra import RebalanceProductsPass
from ringloom.compile.passes.control import HoistInvariantsPass
from ringloom.compile.passes.tensor.approximate import ApproximateFunctionsPass
from ringloom.compile.passes.tensor.equalize_columns import EqualizeColumnsPass
from ringloom.compile.passes.tensor.expand_softmax import ExpandSoftmaxPass
from ringloom.compile.passes.tensor.fold_scales import FoldScalesPass
from ringloom.compile.passes.tensor.fuse_functions import FuseFunctionsPass
from ringloom.compile.passes.tensor.measure_values import MeasureValuesPass
from ringloom.compile.passes.tensor.merge_linear import MergeLinearMapsPass
from ringloom.pipeline import Pass


def tensor_passes() -> tuple[Pass, ...]:
    return (
        RebalanceProductsPass(),
        HoistInvariantsPass(),
        ExpandSoftmaxPass(),
        EqualizeColumnsPass(),
        FuseFunctionsPass(),
        ApproximateFunctionsPass(),
        MergeLinearMapsPass(),
        FoldScalesPass(),
        MeasureValuesPass(),
    )
