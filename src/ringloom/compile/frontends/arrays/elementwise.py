"""NumPy's element-wise functions on features. A function of one column stays exact where it is known to be monotone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ringloom.compile.frontends.arrays.tensors import TensorArray, tensor_of
from ringloom.compile.frontends.tables import algebra
from ringloom.compile.frontends.tables.algebra import Features, above, affine, among, apply, negation, product, total
from ringloom.compile.frontends.tables.features import Exact, Feature, Mixed, is_nan, values_at
from ringloom.compile.frontends.tables.piecewise import piece_numbers
from ringloom.support.errors import CaptureError

COMPARISONS = ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal")
_MONOTONE = (
    "add subtract multiply negative positive maximum minimum exp exp2 expm1 logaddexp sqrt sinh tanh arcsinh arctan "
    "deg2rad rad2deg radians degrees floor ceil trunc rint expit log_expit erf erfc ndtr"
)
_TURNING_AT_ZERO = "absolute fabs sign square power float_power divide floor_divide reciprocal cosh hypot"
# The lower end of a function's domain, and whether that end is outside it.
_DOMAINS = {"log": (0, True), "log2": (0, True), "log10": (0, True), "log1p": (-1, True), "sqrt": (0, False)}
# Each logarithm as the factor and the shift in factor · log(x + shift).
_LOGARITHMS = {"log": (1.0, 0.0), "log2": (1 / math.log(2), 0.0), "log10": (1 / math.log(10), 0.0), "log1p": (1.0, 1.0)}
# One polynomial serves a logarithm whose operands differ by up to this factor. Beyond, it serves so wide a piece.
_WIDEST_RATIO = 1000
_PIECE_RATIO = 8.0
_LOGIC: dict[str, Callable[..., list[Feature]]] = {
    "logical_not invert": negation,
    "logical_and bitwise_and multiply minimum": product,
    "logical_or bitwise_or add maximum": algebra.either,
    "logical_xor bitwise_xor": lambda x, y: total(total(x, y), affine(product(x, y), -2)),
    "isnan": algebra.missing,
    "isfinite": lambda x: negation(algebra.missing(x)),
    "isinf": lambda x: [0.0] * len(x),
}


@dataclass(frozen=True, eq=False)
class Partial:
    """A feature that is wrong wherever one of the flat `undefined` is 1. A later np.where may rule those rows out."""

    feature: Feature
    undefined: Features


def split(value: Feature | Partial) -> tuple[Feature, list[Feature]]:
    return (value.feature, [*value.undefined]) if isinstance(value, Partial) else (value, [])


def joined(value: Feature | Partial, undefined: Features) -> Feature | Partial:
    feature, own = split(value)
    return Partial(feature, list(dict.fromkeys([*own, *undefined]))) if own or undefined else feature


def is_constant(feature: object) -> bool:
    return not isinstance(feature, Exact | Mixed | Partial)


def by_rule(rule: Callable[..., Any], given: np.dtype, dtype: np.dtype, *operands: Sequence[Any]) -> Sequence[Any]:
    """`given` is the dtype that the operands have in common, and `dtype` that of the results.

    `rule` is a ufunc, or takes those dtypes and the operands. A result is undefined where an operand is.
    """
    if rule is choose:
        return choose(dtype, *operands)
    features, undefined = zip(*(zip(*map(split, each), strict=True) for each in operands), strict=True)
    results = (partial(_of_ufunc, rule) if isinstance(rule, np.ufunc) else rule)(given, dtype, *features)
    return [joined(y, list(chain(*own))) for y, *own in zip(results, *undefined, strict=True)]


def _of_ufunc(ufunc: np.ufunc, given: np.dtype, dtype: np.dtype, *operands: Features) -> Sequence[Feature | Partial]:
    name = ufunc.__name__
    if given.kind == "f" and given.itemsize < 8 and name not in ("equal", "not_equal"):
        # Edges and domains then lie where the rounded value passes them.
        operands = tuple(cast(np.dtype(float), given, each) for each in operands)
    if name in COMPARISONS:
        return _compared(name, given, *(rounded(each, given) for each in operands))
    if dtype.kind == "b" and (logic := [each for names, each in _LOGIC.items() if name in names.split()]):
        return logic[0](*(x if name.startswith("is") else cast(given, dtype, x) for x in operands))
    if dtype.kind in "iu" and dtype != np.int64 and name not in ("maximum", "minimum"):
        raise CaptureError(f"np.{name} may wrap around in {dtype}. Convert with astype(float) first")
    for feature in (each for operand in operands for each in operand):
        algebra.require_numbers(feature)
    place, outside = _outside_domain(name, operands)
    # Where the calibration itself leaves the domain, the function presumably discards the result there.
    left = [[each] if _occurs(each) else [] for each in outside]
    algebra.refuse([each for each, own in zip(outside, left, strict=True) if not own])
    kept = [_kept_inside(x, *own) if own else x for x, own in zip(operands[place], left, strict=True)]
    return list(map(joined, _arithmetic(ufunc, dtype, *operands[:place], kept, *operands[place + 1 :]), left))


def _arithmetic(ufunc: np.ufunc, dtype: np.dtype, *operands: Features) -> list[Feature]:
    name = ufunc.__name__
    fixed = [at for at, each in enumerate(operands) if all(map(is_constant, each))]
    if name in ("maximum", "minimum") and fixed and not any(isinstance(x, Mixed) for x in operands[1 - fixed[0]]):
        # An exact comparison takes fewer levels than a kink, and a long tail does not blur it.
        x, bounds = operands[1 - fixed[0]], rounded(operands[fixed[0]], dtype)
        return algebra.where((_below if name == "maximum" else above)(x, np.array(bounds)), bounds, x)
    # Whole numbers are exact in float64 too, and do not wrap around there.
    floats = dtype if dtype.kind == "f" else np.dtype(float)

    def exact(_: object, *arrays: Any) -> Any:
        return ufunc(*(x.astype(floats) for x in arrays))

    def smooth(_: object, *tensors: Tensor) -> Tensor:
        return tensor_of(ufunc(*map(TensorArray, tensors)))

    if fixed and (line := algebra.with_constant(ufunc, floats, operands, fixed[0])) is not None:
        return line
    if name in _LOGARITHMS:
        return _logarithm(exact, *_LOGARITHMS[name], *operands)
    turns = [[0.0]] * len(operands[0]) if name in _TURNING_AT_ZERO.split() else None
    is_known = name in _MONOTONE.split() or turns is not None
    if not is_known and not all(is_constant(x) or getattr(x, "levels", ()) for x in chain(*operands)):
        # The server will have to compute it. If it cannot, the user's line is known only now.
        smooth(None, *[algebra.constant([[1.0]])] * len(operands))
    return apply(exact, smooth, *operands, turns=turns, is_flat=name == "sign", most_moving=int(is_known))


def _logarithm(exact: Callable[..., Any], factor: float, shift: float, features: Features) -> list[Feature]:
    """On a long tail, log y = log(y / c) + log c, where c is an exact staircase that keeps y / c near 1."""
    scales: list[Feature] = [1.0] * len(features)
    offsets: list[Feature] = [0.0] * len(features)
    for at, x in enumerate(features):
        if not isinstance(x, Exact) or x.levels:
            continue
        seen = [y for y in np.add(values_at([x], [x.source.spread])[0], shift) if 0 < y < math.inf]
        if seen and max(seen) > _WIDEST_RATIO * min(seen):
            low, high = (round(math.log(y, _PIECE_RATIO)) for y in (min(seen), max(seen)))
            starts = _PIECE_RATIO ** np.arange(0 if shift and low >= 0 else low - 2, high + 1)
            (piece,) = piece_numbers([x], [starts[1:] - shift])
            scales[at], offsets[at] = (
                algebra.look_up(piece, dict(enumerate(y.tolist())), 1.0, 1.0) for y in (1 / starts, np.log(starts))
            )

    def smooth(_: object, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        return (((x + shift) * scale).log() + offset) * factor

    return apply(exact, smooth, features, aids=[scales, offsets])


def _below(features: Features, thresholds: Any, inclusive: bool = False) -> list[Feature]:
    return above(affine(features, -1), -thresholds, inclusive)


def _outside_domain(name: str, operands: Sequence[Features]) -> tuple[int, list[Feature]]:
    """The operand that has a domain, and where it is outside. For a mixed one, the guard has to catch that."""
    place = len(operands) - 1 if name in ("divide", "floor_divide", "remainder", "reciprocal") else None
    conditions: list[Feature] = []
    for x, last in zip(operands[place or 0], operands[-1], strict=True):
        bound, is_divisor = _DOMAINS.get(name), place is not None
        if name in ("power", "float_power"):
            is_divisor = isinstance(last, float) and last < 0
            bound = None if isinstance(last, float) and last.is_integer() else (0, is_divisor)
        if not isinstance(x, Exact) or not (bound or is_divisor):
            conditions.append(0.0)
        elif bound:
            conditions += _below([x], *bound)
        else:
            conditions += product(above([x], 0, inclusive=True), _below([x], 0, inclusive=True))
    return place or 0, conditions


def _occurs(condition: Feature) -> bool:
    """Whether it is known to hold in the calibration."""
    return isinstance(condition, Exact) and any(map(condition.level_at, condition.source.spread))


def _kept_inside(x: Feature, outside: Feature) -> Feature:
    """With one of its ordinary values in place of those outside a domain."""
    assert isinstance(x, Exact) and isinstance(outside, Exact)
    inside = values_at([x], [[cell for cell in x.source.spread if not outside.level_at(cell)]])[0]
    return algebra.where([outside], [next((y for y in inside[len(inside) // 2 :] if not is_nan(y)), 1.0)], [x])[0]


def defined(value: Feature | Partial) -> Feature:
    """Has the client refuse the rows in which the value is undefined."""
    if not isinstance(value, Partial):
        return value
    for each in filter(_occurs, value.undefined):
        assert isinstance(each, Exact)
        raise CaptureError(
            f"the calibration has values of {each.source} on which a logarithm, root or division is undefined. Guard "
            "it with np.where(b > 0, a / b, 0), or divide by b.replace(0, np.nan) and fill in afterwards"
        )
    algebra.refuse(value.undefined)
    return value.feature


def choose(dtype: np.dtype, *operands: Sequence[Any]) -> list[Feature | Partial]:
    """np.where. A choice may be undefined where a condition on the same column rules it out."""
    asked = list(map(defined, operands[0]))
    (chosen, first), (others, second) = (zip(*map(split, each), strict=True) for each in operands[1:])
    conditions = [1.0 if x is y else each for each, x, y in zip(asked, chosen, others, strict=True)]
    results = algebra.where(conditions, rounded(chosen, dtype), rounded(others, dtype))
    sides = zip(results, asked, negation(asked), first, second, strict=True)
    return [joined(y, algebra.under(yes, a) + algebra.under(no, b)) for y, yes, no, a, b in sides]


def _compared(name: str, dtype: np.dtype, first: Features, second: Features) -> list[Feature]:
    if name == "not_equal":
        return negation(_compared("equal", dtype, first, second))
    if all(map(is_constant, first)) and not all(map(is_constant, second)):
        mirrored = name.replace("less", "greater") if "less" in name else name.replace("greater", "less")
        return _compared(mirrored, dtype, second, first)
    is_fixed, is_whole = all(map(is_constant, second)), dtype.kind in "biu"
    if name == "equal":
        if is_fixed and not any(isinstance(x, Mixed) for x in first):
            return is_in(first, [[y] for y in second])
        if not is_whole:
            raise CaptureError("== between columns, or on a value from several, is exact only for whole numbers")
        return product(*(_compared(each, dtype, first, second) for each in ("greater_equal", "less_equal")))
    x, bounds = (first, np.array(second, float)) if is_fixed else (total(first, affine(second, -1)), np.zeros(1))
    is_inclusive, is_greater = name.endswith("equal"), name.startswith("greater")
    # Whole numbers keep clear of a threshold that lies between two of them.
    shift = is_whole * (0.5 if is_inclusive != is_greater else -0.5)
    return (above if is_greater else _below)(x, bounds + shift, is_inclusive)


def is_in(features: Features, sets: Sequence[Sequence[Any]]) -> list[Feature]:
    """No row that is accepted holds an infinity, and a missing value equals nothing."""
    sets = [[y for y in own if isinstance(y, str) or math.isfinite(y)] for own in sets]
    if any(isinstance(x, Mixed) and own for x, own in zip(features, sets, strict=True)):
        raise CaptureError("it tests a value from several columns for equality, which cannot be exact. Use < and >")
    return among(features, sets)


def rounded(features: Sequence[Any], dtype: np.dtype) -> list[Feature]:
    """With its constants as NumPy has them beside floats of that dtype."""
    return [float(dtype.type(x)) if dtype.kind == "f" and isinstance(x, float) else x for x in features]


def cast(given: np.dtype, dtype: np.dtype, features: Features) -> list[Feature]:
    if dtype.kind in "OU" or np.can_cast(given, dtype):
        return list(features)
    if dtype.kind == "b":
        return _compared("not_equal", given, features, [0.0] * len(features))
    if dtype.kind == "f":
        return apply(lambda _, x: x.astype(dtype), None, features, line=(1, 0))
    if dtype != np.int64 and not all(is_constant(x) or (isinstance(x, Exact) and x.levels) for x in features):
        raise CaptureError(f"a conversion to {dtype} may wrap around. Convert to int or float")
    algebra.require_present(features)
    return list(features) if given.kind in "iu" else _arithmetic(np.trunc, np.dtype(float), features)


def fill(_: object, dtype: np.dtype, features: Features, fills: Features) -> list[Feature]:
    return algebra.filled(features, rounded(fills, dtype))


def replaced(features: Features, table: Mapping[Any, Any]) -> list[Feature]:
    results = list(features)
    for old, new in table.items():
        found = algebra.missing(features) if is_nan(old) else is_in(features, [[old]] * len(features))
        results = algebra.where(found, [new] * len(features), results)
    return results


def binned(function: Callable[[Any], Any], edges: Any, features: Features) -> list[Feature]:
    """A function that is constant between its edges."""
    if np.ndim(edges) != 1 or any(isinstance(x, Mixed) for x in features):
        raise CaptureError("bins need a list of edges, and a value from one column. Compare with < and > instead")
    turns = [np.asarray(edges, float).tolist()] * len(features)
    return apply(lambda _, x: np.asarray(function(x), object), None, features, turns=turns, is_flat=True)
