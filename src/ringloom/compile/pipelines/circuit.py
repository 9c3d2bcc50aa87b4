"""The pipeline that `ringloom.build` runs.

The passes on whole tensors, in order:

- `reuse-intermediates`: computes equal values once, so a function that is written twice is fitted and run once. It runs
  again whenever maps have merged.
- `rebalance-products`: regroups a chain of products to the least depth.
- `hoist-invariants`: moves out of a loop what is the same in every round.
- `hoist-slices`: moves a slice up through the work before it, which then leaves out what the slice drops.
- `expand-softmax`: writes out each layer, RMS or group norm, and each softmax, which until then are single operations.
  A softmax subtracts the mean or an offset. An attention on many tokens gets sheared scores.
- `equalize-columns`: brings the columns under a root, logarithm, ReLU or comparison to one size.
- `fuse-functions`: makes one function of a chain on one variable, where that takes no more depth.
- `approximate-functions`: shares the tolerance among the functions, and fits each.
- `merge-linear-maps`: merges consecutive maps, and folds batch norm and other scalings into weights. A tensor that
  `stack`, `cat` or assignments piece together takes one level, however many its pieces. A sum along a stack becomes a
  sum of the pieces, and a narrow matrix after a `cat` of a few pieces merges into each.
- `fold-scales`: stores each value times a constant, chosen so that multiplications by constants vanish and values are
  near 1.
- `unfold-convolutions`: writes a large convolution on an image that fills its slots as a gather and a dense layer.
- `measure-values`: records each value's magnitude and its sensitivity to noise, from which the parameters follow.
"""

from ringloom.compile.analysis.measuring import MeasureValuesPass
from ringloom.compile.checks.check_accuracy import CheckAccuracyPass
from ringloom.compile.packing.pack import PackPass
from ringloom.compile.passes.algebra import RebalanceProductsPass
from ringloom.compile.passes.control import HoistInvariantsPass
from ringloom.compile.passes.program import ReuseIntermediatesPass
from ringloom.compile.planning.assign_levels import AssignLevelsPass
from ringloom.compile.planning.select_parameters import SelectParametersPass
from ringloom.compile.tensor.approximation.approximate import ApproximateFunctionsPass
from ringloom.compile.tensor.approximation.equalize_columns import EqualizeColumnsPass
from ringloom.compile.tensor.approximation.expand_softmax import ExpandSoftmaxPass
from ringloom.compile.tensor.approximation.fuse_functions import FuseFunctionsPass
from ringloom.compile.tensor.hoist_slices import HoistSlicesPass
from ringloom.compile.tensor.scaling.fold_scales import FoldScalesPass
from ringloom.compile.tensor.scaling.merging import MergeLinearMapsPass
from ringloom.compile.tensor.unfold_convolutions import UnfoldConvolutionsPass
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
        UnfoldConvolutionsPass(),
        MeasureValuesPass(),
    )


def default_circuit_pipeline() -> Pipeline:
    """From a captured model to CKKS operations with parameters, levels and bootstraps.

    Each tensor is one value up to "assign-levels", and has a layout in its type from "pack" on. A server lowers and
    fuses the result for its own device.
    """
    return Pipeline((*tensor_passes(), SelectParametersPass(), PackPass(), AssignLevelsPass(), CheckAccuracyPass()))
