"""The rules that lower ATen calls on encrypted tensors, one family a module. Other calls are decomposed into these."""

from ringloom.compile.frontends.model.rules import (
    comparing,
    elementwise,
    gradients,
    images,
    layers,
    order,
    probing,
    products,
    rearrangements,
    reductions,
    tables,
)
from ringloom.compile.frontends.model.rules.table import RULES, Call, Complex, Unsupported, explain_missing

__all__ = [
    "RULES",
    "Call",
    "Complex",
    "Unsupported",
    "comparing",
    "elementwise",
    "explain_missing",
    "gradients",
    "images",
    "layers",
    "order",
    "probing",
    "products",
    "rearrangements",
    "reductions",
    "tables",
]
