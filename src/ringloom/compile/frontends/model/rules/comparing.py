"""Rules for comparisons. Each becomes a step, and one among inputs and constants is noted for `compare_exactly`."""

import math

import torch
from torch import Tensor

from ringloom.compile.frontends.model.digit_comparison import Comparison, PairComparison
from ringloom.compile.frontends.model.integers import whole_range
from ringloom.compile.frontends.model.pieces import Pieces
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.compile.tensor.signature import Argument

# A test for equality is one series for whole numbers up to this far apart, and two comparisons beyond.
_WIDEST_SERIES = 1024


def number(x: Value) -> Value:
    return x.double() if isinstance(x, Traced | Tensor) else float(x)


@rule("gt greater ge greater_equal lt less le less_equal")
def _compare(call: Call, x: Value, y: Value) -> Value:
    x, y = (x, y) if call.name[0] == "g" else (y, x)
    strict = call.name in ("gt", "greater", "lt", "less")
    return exceeds(call, x, y) if strict else 1 - exceeds(call, y, x)


@rule("sign sgn")
def _sign(call: Call, x: Traced) -> Value:
    return exceeds(call, x, 0) - exceeds(call, 0, x)


@rule("eq ne not_equal")
def _equal(call: Call, x: Value, y: Value) -> Value:
    inputs = _inputs(call)
    widths = [(each.ends[1].max() - each.ends[0].min()).item() for each in inputs]
    if inputs and not (call.on_integers and sum(widths) <= _WIDEST_SERIES):
        equal = 1 - exceeds(call, x, y) - exceeds(call, y, x)
    elif call.on_integers or whole_range(number(x) - number(y)):
        equal = is_zero(number(x) - number(y))
    else:
        raise Unsupported(f"{call.name} on computed floats can never be exact; compare abs(x - y) with a bound")
    return equal if call.name == "eq" else 1 - equal


def is_zero(integer: Traced) -> Traced:
    """sinc is 1 at zero and 0 at every other integer, and smooth, so it needs a far lower degree than two steps."""
    return integer.apply("sinc")


def is_zero_count(counts: Traced, most: int) -> Traced:
    """Π (1 − x / k) over k from 1 to `most`. It stays within ±1 in between, and so does not magnify noise.

    With n the first odd number above `most`, the factors for k and n − k multiply to 1 + x·(x − n) / (k·(n − k)).
    """
    if most < 2:
        return 1 - counts
    odd = (most + 1) | 1
    shared = counts * (counts - odd)
    factors = [(shared + k * (odd - k)) / (k * (odd - k)) for k in range(1, odd // 2 + 1)]
    while len(factors) > 1:
        # The first factor grows most and the last least, so they go together.
        half = len(factors) // 2
        factors = [factors[at] * factors[-1 - at] for at in range(half)] + factors[half:-half]
    return factors[0].within(0, 1)


def exceeds(call: Call, x: Value, y: Value) -> Traced:
    """x > y."""
    varying = [dtype for each, dtype in zip(call.tensors, call.dtypes, strict=True) if isinstance(each, Traced)]
    is_whole = not any(dtype.is_floating_point for dtype in varying)
    if not isinstance(x, Traced):
        x = _threshold(x, varying[0], call).ceil() if is_whole else _threshold(x, varying[0], call)
    if not isinstance(y, Traced):
        y = _threshold(y, varying[0], call).floor() if is_whole else _threshold(y, varying[0], call)
    difference, is_exact = number(x) - number(y), bool(_inputs(call))
    # The samples need not hold every pair of whole inputs, so the step is fitted to all that are accepted.
    result: Traced = (
        (difference - 0.5).apply("step", 0.5, **{"whole": True} if is_exact else {})
        if is_whole
        else difference.apply("step")
    )
    if is_exact:
        call.emitter.comparisons[result.value] = _comparison(call, x, y, result.shape, is_whole)
    return result


def _threshold(constant: Value, dtype: torch.dtype, call: Call) -> Tensor:
    """PyTorch rounds a single number to the floats in which it compares."""
    bounds = torch.as_tensor(constant, dtype=torch.float64)
    if bounds.dim() or (call.on_integers and not dtype.is_floating_point):
        return bounds
    return bounds.to(dtype if dtype.is_floating_point else torch.get_default_dtype()).double()


def _inputs(call: Call) -> list[Argument]:
    """Those behind the call's encrypted operands, if these are their elements and no conversion has rounded them."""
    inputs = []
    for x, dtype in zip(call.tensors, call.dtypes, strict=True):
        if isinstance(x, Traced) and x.encrypted:
            pieces = call.indices.pieces(x)
            own = [call.indices.argument(position) for position in pieces.places] if pieces else []
            if not own or not all(_widens(each.dtype, dtype) for each in own):
                return []
            inputs += own
    return inputs


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    if any(dtype.is_floating_point or dtype == torch.bool for dtype in (source, target)):
        return torch.promote_types(source, target) == target
    # PyTorch has no promotion among its wide unsigned types.
    held, holding = torch.iinfo(source), torch.iinfo(target)
    return holding.min <= held.min and held.max <= holding.max


def _comparison(call: Call, x: Value, y: Value, shape: tuple[int, ...], is_whole: bool) -> Comparison | PairComparison:
    sides: list[Value] = [call.indices.pieces(side) if is_secret(side) else side for side in (x, y)]
    pieces, bounds = sides if is_secret(x) else reversed(sides)
    if isinstance(bounds, Tensor) and pieces.is_of_one_input:
        # x < t is written as not x > (the float before t).
        bounds = bounds if is_secret(x) else bounds.nextafter(bounds.new_tensor(-math.inf))
        ((position, places),) = pieces.places.items()
        places, bounds = torch.broadcast_tensors(places, bounds)
        return Comparison(position, places, bounds, negated=not is_secret(x), is_whole=is_whole)
    first, second = (Pieces({}, side) if isinstance(side, Tensor) else side for side in sides)
    return PairComparison(first, second, shape, is_whole, _bits(call, sides))


def _bits(call: Call, sides: list[Value]) -> int:
    """The width of the floats that both sides have to be rounded to, or 0 if any that holds the inputs will do."""
    operands = (
        torch.empty([1] * len(x.shape), dtype=dtype) for x, dtype in zip(call.tensors, call.dtypes, strict=True)
    )
    common = torch.result_type(*operands) if len(call.tensors) == 2 else call.dtypes[0]
    if common.is_floating_point and common.itemsize <= 4:
        return 32 if any(not dtype.is_floating_point or dtype.itemsize > 4 for dtype in call.dtypes) else 0
    return 0 if all(isinstance(side, Pieces) and not side.is_constant.any() for side in sides) else 64
