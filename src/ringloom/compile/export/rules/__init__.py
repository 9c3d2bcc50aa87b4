"""The rules that lower ATen calls on encrypted tensors, one family a module. Other calls are decomposed into these."""

from ringloom.compile.export.rules import elementwise, gradients, layers, probing, products, rearrangements, reductions
from ringloom.compile.export.rules.table import RULES, Call, Complex, Unsupported, explain_missing

__all__ = [
    "RULES",
    "Call",
    "Complex",
    "Unsupported",
    "elementwise",
    "explain_missing",
    "gradients",
    "layers",
    "probing",
    "products",
    "rearrangements",
    "reductions",
]
