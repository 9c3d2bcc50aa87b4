"""Rewrites that follow from the laws of arithmetic."""

from ringloom.compile.passes.algebra.merge_rotations import MergeRotationsPass
from ringloom.compile.passes.algebra.rebalance_polynomials import RebalancePolynomialsPass
from ringloom.compile.passes.algebra.rebalance_products import RebalanceProductsPass
from ringloom.compile.passes.algebra.simplify import SimplifyArithmeticPass

__all__ = ["MergeRotationsPass", "RebalancePolynomialsPass", "RebalanceProductsPass", "SimplifyArithmeticPass"]
