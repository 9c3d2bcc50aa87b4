"""The optimisations that hold at the `semantic` and `logical` levels, before any depth is assigned.

- `inline-calls`, `unroll-loops`: copy a body when the program grows by at most `budget` operations.
- `propagate-constants`: folds public scalars, and removes branches and loops that cannot run (Wegman and Zadeck 1991).
- `merge-rotations`: joins a rotation of a rotation, and rotates a sum in place of its terms.
- `simplify-arithmetic`: folds identities and constants, and factors sums. It keeps any `ckks` product, which sets a
  scale.
- `reuse-intermediates`: global value numbering, across loops and branches.
- `rebalance-products`, `rebalance-polynomials`: regroup products, and polynomials in one value, to the least depth.
- `hoist-invariants`: moves encodings, key-switch digits and anything else that is pure and invariant out of loops.

They can change the rotation keys that a program needs. The two rebalancing passes suit values of like size: x·y·x·y for
a huge x and a tiny y may become x²·y², and lose y² in the noise.
"""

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
