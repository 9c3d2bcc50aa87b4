"""The `semantic` operations on whole tensors, whose types carry a `shape`. They exist until packing."""

from ringloom.ir.operations import define_operation, specs_among

LinearOp = define_operation(
    "ringloom.semantic.linear",
    "encrypted -> encrypted",
    "A · x, for the public `LinearMap` A bound to `material`.",
    attributes={"material": str},
)
FunctionOp = define_operation(
    "ringloom.semantic.function",
    "encrypted -> encrypted",
    "f(x), element by element, for the function of one variable that `formula` spells out. Its fit holds on all of "
    "x's proven range if `whole`, errs by at most `relative` of f near the samples and by `share` of the "
    "tolerance everywhere. A step with a `gap` belongs to an order operation: its gap is at most that times the "
    "tolerance times its largest operand, and no wider than that of the first step of the same `tournament`. "
    "Its interval is wider by the share `spare` at each end.",
    attributes={
        "formula": str,
        "whole?": bool,
        "relative?": float,
        "share?": float,
        "gap?": float,
        "tournament?": int,
        "spare?": float,
    },
)
SoftmaxOp = define_operation(
    "ringloom.semantic.softmax",
    "encrypted, encrypted|message -> encrypted, encrypted",
    "m · exp(x) / s and log(s), where s is the sum of m · exp(x) along `axis` and m is a mask of zeros and ones.",
    attributes={"axis": int},
)
NormalizeOp = define_operation(
    "ringloom.semantic.normalize",
    "encrypted -> encrypted, encrypted",
    "d · r and r = 1 / √(mean(d²) + epsilon), with means over `axes`. d is x, less its mean if `centre`.",
    attributes={"axes": tuple, "epsilon": float, "centre": bool},
)
OneHotOp = define_operation(
    "ringloom.semantic.one_hot",
    "encrypted -> encrypted",
    "A new last axis of `radix` entries, with a 1 at x − `low`; or with `bits`, the digits of x as a float. "
    "The client does this to an input, as it packs.",
    attributes={"radix": int, "low?": int, "bits?": int, "units?": tuple},
)
ContractOp = define_operation(
    "ringloom.semantic.contract",
    "encrypted, encrypted -> encrypted",
    "einsum(equation, x, y), where `equation` has a letter for each axis that is longer than 1. With the letters "
    "of queries and keys as `sheared`, 8 times that, and the term with both has key (q + s) mod length at [q, s].",
    attributes={"equation": str, "sheared?": str},
)
PolynomialOp = define_operation(
    "ringloom.semantic.polynomial",
    "encrypted -> encrypted",
    "Σ c_k · T_k(x) for x in [−1, 1], with c bound to `material`. In a step function, x may be off by `margin`, and "
    "the guard flags an |x| below `decided`. If `trimmed`, the ranges do not prove that x stays inside.",
    attributes={"material": str, "margin?": float, "decided?": float, "trimmed?": bool},
)

OPERATION_SPECS = specs_among(globals())
