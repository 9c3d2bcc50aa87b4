"""The optimisations that hold at the `semantic` and `logical` levels, before any depth is assigned."""

from ringloom.compile.passes import algebra, control, program
from ringloom.pipeline import Pipeline


def default_optimization_pipeline() -> Pipeline:
    """Inlines, folds constants and branches, unrolls short loops, simplifies, rebalances, reuses and hoists.

    It may change the rotation keys and the depth that a program needs, so run it before lowering. It regroups
    products, which suits values of like size: x·y·x·y for a huge x and a tiny y may become x²·y², and lose y².
    """
    return Pipeline(
        (
            control.InlineCallsPass(),
            control.PropagateConstantsPass(),
            control.UnrollLoopsPass(),
            control.PropagateConstantsPass(),
            program.EliminateDeadValuesPass(),
            algebra.MergeRotationsPass(),
            algebra.SimplifyArithmeticPass(),
            program.ReuseIntermediatesPass(),
            algebra.RebalancePolynomialsPass(),
            algebra.RebalanceProductsPass(),
            control.HoistInvariantsPass(),
            program.ReuseIntermediatesPass(),
            program.EliminateDeadValuesPass(),
        )
    )
