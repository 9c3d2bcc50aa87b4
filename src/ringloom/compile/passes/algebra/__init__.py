"""Rewrites that follow from the laws of arithmetic."""

from ringloom.compile.passes.algebra.merge_rotations import MergeRotationsPass
from ringloom.compile.passes.algebra.rebalance import RebalancePolynomialsPass, RebalanceProductsPass
from ringloom.compile.passes.algebra.simplify import SimplifyArithmeticPass
