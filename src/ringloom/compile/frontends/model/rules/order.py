"""Rules for calls that put values in order, from all their pairs at once (Mazzone, Everts, Hahn and Peter 2025).

A comparison is exact for a tie, and anywhere between 0 and 1 for two values within its gap. So an element gets a
*mark* for place k unless more than k others beat it, or too many lose to it. The right element always has the mark 1,
and one that is not close to it has 0. The value in a place is the mean of the marked elements, and a client reads the
index from the marks.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.client.choices import Choice
from ringloom.compile.analysis.intervals import bounds_from_ranges
from ringloom.compile.frontends.model.digit_comparison import ones_at
from ringloom.compile.frontends.model.pieces import mapped_from
from ringloom.compile.frontends.model.rules.comparing import exceeds, is_zero_count
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.formula import Application, Formula
from ringloom.compile.tensor.interval import UNBOUNDED, Interval
from ringloom.compile.tensor.maps.blocks import Dense
from ringloom.compile.tensor.signature import Argument
from ringloom.ir.dialects.tensor import SoftmaxOp
from ringloom.ir.locations import source_of
from ringloom.support.errors import CaptureError

# The most values whose pairs are all compared.
_MOST_PAIRED = 2048
# Among this many values or more, the greatest few are found by rounds, in groups of at least `_GROUP`.
_GROUPED_FROM = 257
_GROUP = 32
# (1 − x)·exp(−5·x²) is 1 for a count of 0 and within 3e-4 of 0 from 1 on, so it shows nothing else of the count.
_BELL = Formula((Application("multiply", (0, 0)), Application("scale", (1,), -5.0), Application("exp", (2,))))
_IS_NONE = Formula.of("scale", -1).then(Formula.of("shift", 1)).combine("multiply", _BELL)
# The gap of values that are put in order is at most this times the tolerance times their largest difference, which is
# twice their range. Their mean then keeps the tolerance, though rounds add up errors.
_GAP = 0.25
# The share of the tolerance that the mean of tied values may lose.
_MEAN_SHARE = 0.25
# Its weights add up to 1 only roughly, so its bounds get this share of their size as room.
_MEAN_ROOM = 0.1


class _Index(NamedTuple):
    """The marks of an index, along a last axis. Along the axis `distinct` no index repeats.

    An index that `blends` has marks but no exact number, so it can be returned and not computed with.
    """

    marks: Traced
    distinct: int | None
    blends: bool = False


def _beats(x: Traced, whole: bool, **order: float) -> Traced:
    """[..., i, j]: whether element j exceeds element i. Without a `gap` in `order`, the guard flags a near tie."""
    *leading, count = x.shape
    if count > _MOST_PAIRED:
        raise Unsupported(f"putting {count} values in order is too costly; {_MOST_PAIRED} can be, or use topk")
    difference = x.reshape((*leading, 1, count)) - x.reshape((*leading, count, 1))
    return (difference - 0.5).apply("step", 0.5) if whole else difference.apply("step", **order)


def _at_most(count: Traced, limits: Tensor) -> Traced:
    """[..., k, i]: whether count[..., i] is at most limits[k]."""
    wide = count.reshape((*count.shape[:-1], 1, count.shape[-1]))
    return (limits[:, None] + 0.5 - wide).apply("step", 0.5, whole=True)


def _marks(beats: Traced, places: Sequence[int]) -> Traced:
    """[..., k, i]: whether element i may stand in place k, counted from the greatest."""
    limits = torch.tensor(places, dtype=torch.float64)
    return _at_most(beats.sum([-1]), limits) * _at_most(beats.sum([-2]), beats.shape[-1] - 1 - limits)


def _values(marks: Traced, x: Traced) -> Traced:
    """[..., k]: the mean of the elements that are marked for place k."""
    count = marks.sum([-1], keepdim=True).within(1, x.shape[-1])
    # The samples may have no ties, so the fit is held to every count.
    shares = (marks * count.apply("power", -1, whole=True, share=_MEAN_SHARE)).within(0, 1)
    mean = (shares * x.reshape((*x.shape[:-1], 1, x.shape[-1]))).sum([-1])
    x.emitter.means[mean.value] = x.value
    return mean


def _numbers(x: Traced, places: Sequence[int], whole: bool) -> Traced:
    """The indices as numbers, for use in the circuit. Ties go to the earlier element, and a near tie is flagged."""
    *leading, count = x.shape
    later = torch.ones(count, count, dtype=torch.float64).triu(1)
    wins = _beats(x, whole) * later
    rank = (wins.sum([-1]) - wins.sum([-2]) + torch.arange(count)).within(0, count - 1).reshape((*leading, 1, count))
    is_there = (rank - torch.tensor(places)[:, None]).apply("sinc", whole=True)
    indices = is_there.along({is_there.ndim - 1: Dense(torch.arange(count).double()[None])})
    return indices.reshape((*leading, len(places)))


def _take(x: Traced, axis: int, indices: Tensor, length: int | None = None, start: int = 0) -> Traced:
    """The elements at `indices` along an axis, placed from `start` on in an axis of `length`."""
    shape = (length or len(indices), x.shape[axis])
    return x.along({axis % x.ndim: ones_at(shape, torch.arange(len(indices)) + start, indices)})


def _best(x: Traced, count: int, whole: bool, tournament: int) -> tuple[Traced, Traced]:
    """The greatest values of many and their marks, by rounds in which each group passes on its own greatest."""
    *leading, length = x.shape
    if length < max(_GROUPED_FROM, 8 * count):
        marks = _marks(_beats(x, whole, gap=_GAP, tournament=tournament), range(count))
        return _values(marks, x), marks
    size = max(_GROUP, 1 << (4 * count - 1).bit_length())
    groups, left = divmod(length, size)
    head, passed = groups * size, groups * count
    grouped = _take(x, -1, torch.arange(head)).reshape((*leading, groups, size))
    values, inner = _best(grouped, count, whole, tournament)
    following = _take(values.reshape((*leading, passed)), -1, torch.arange(passed), passed + left)
    if left:
        following = following + _take(x, -1, torch.arange(head, length), passed + left, passed)
    values, outer = _best(following, count, whole, tournament)
    of_groups = _take(outer, -1, torch.arange(passed)).reshape((*leading, count, groups, count, 1))
    marks = (of_groups * inner.reshape((*leading, 1, groups, count, size))).sum([-2]).reshape((*leading, count, head))
    marks = _take(marks, -1, torch.arange(head), length)
    if left:
        marks = marks + _take(outer, -1, torch.arange(passed, passed + left), length, head)
    # Ties add up to more than 1.
    return values, 1 - is_zero_count(marks.within(0, count), count)


def _to_end(x: Traced, dim: int | None) -> tuple[Traced, list[int]]:
    """x with that axis last, or flattened; and the order that puts the last axis back."""
    x = x.reshape((math.prod(x.shape),)) if dim is None or not x.ndim else x
    order = [axis for axis in range(x.ndim) if axis != (dim or 0) % x.ndim] + [(dim or 0) % x.ndim]
    return x.permute(order), [order.index(axis) for axis in range(x.ndim)]


def in_places(
    x: Traced, dim: int | None, places: Sequence[int], whole: bool = False, greatest: bool = True
) -> tuple[Value, Value]:
    """The values that stand in these places along an axis once it is sorted, and their indices."""
    x, back = _to_end(x, dim)
    sign = 1 if greatest else -1
    if (length := x.shape[-1]) == 1:
        return x.permute(back), torch.zeros(x.permute(back).shape, dtype=torch.int64)
    if is_grouped := length >= max(_GROUPED_FROM, 8 * len(places)) and list(places) == list(range(len(places))):
        values, marks = _best(x * sign, len(places), whole, len(x.emitter.choices))
        # Near ties add up the small errors of the marks that should be 0, and a square takes those away.
        marks = marks * marks
        values, numbers = values * sign, marks.sum([-1])
    else:
        marks = _marks(_beats(x * sign, whole, gap=_GAP), places)
        values, numbers = _values(marks, x), _numbers(x * sign, places, whole)
    x.emitter.choices[numbers.value] = _Index(marks, x.ndim - 1 if len(places) > 1 else None, is_grouped)
    return values.permute(back), numbers.permute(back)


def extreme_index(x: Traced, dim: int | None, greatest: bool = True, whole: bool = False) -> Value:
    """The index of the greatest or the least value along an axis, which is kept with length 1.

    An element's mark is a smooth function of how many others beat it, which is cheaper than the marks of `in_places`.
    """
    op = x.value.owner
    if isinstance(op, SoftmaxOp) and x.value is op.results[0] and dim is not None and op.get("axis") == dim % x.ndim:
        mask = x.emitter.wrap(op.operands[1])
        x = Traced(x.emitter, op.operands[0]) if isinstance(mask, Tensor) and mask.all() else x
    moved, back = _to_end(x, dim)
    if not 1 < (length := moved.shape[-1]) < _GROUPED_FROM:
        return in_places(x, dim, [0], whole, greatest)[1]
    scores = moved if greatest else -moved
    losses = _beats(scores, whole, gap=1.0).sum([-1]).reshape((*moved.shape[:-1], 1, length))
    numbers = _numbers(scores, [0], whole)
    marks = 1 - losses if length == 2 else losses.within(0, length - 1).apply(_IS_NONE, whole=True)
    x.emitter.choices[numbers.value] = _Index(marks, None)
    return numbers.permute(back)


def as_marks(result: Traced) -> tuple[Traced, Choice | None]:
    """For a result that is only a rearrangement of indices, their marks; and else the result itself."""
    emitter, maps, source = result.emitter, [], result
    while source.value not in emitter.choices:
        if (mapped := mapped_from(source)) is None:
            return result, None
        source, linear = mapped
        maps.append(linear)
    marks, distinct, _ = emitter.choices[source.value]
    places = torch.arange(1.0, math.prod(marks.shape[:-1]) + 1, dtype=torch.float64).reshape(marks.shape[:-1])
    for linear in reversed(maps):
        if not linear.is_gather or linear.gain != 1 or not (places := linear.apply(places)).all():
            return result, None
    length, places = marks.shape[-1], places.long() - 1
    moved = Traced(emitter, marks.value).gather(places[..., None] * length + torch.arange(length))
    if distinct is not None:
        # The places of one sort are consecutive, so they lie along the axis on which the numbers of the sorts agree.
        sorts = places // marks.shape[distinct]
        axes = (axis for axis, size in enumerate(places.shape) if size > 1 and not sorts.diff(dim=axis).any())
        distinct = next((axis for axis in axes if places.sort(axis).values.diff(dim=axis).all()), None)
    return moved, Choice(distinct)


def bound_means(block: Block, emitter: Emitter, arguments: Sequence[Argument], fed: Collection[int]) -> None:
    """Records that a value in a place lies within the bounds of those that were put in order.

    Intervals alone would widen them by the number of values, and the next comparison would lose as many bits.
    """
    if not emitter.means:
        return
    # What is fed back may leave its input's range.
    known: dict[SSAValue, Interval] = {
        block.args[at]: Interval(*each.ends) for at, each in enumerate(arguments) if at not in fed
    }
    bounds = bounds_from_ranges(block, emitter.materials, known, emitter.means)
    for mean in (each for each in emitter.means if each in bounds):
        low, high = bounds[mean].extent
        if (peak := max(-low, high)) < math.sqrt(UNBOUNDED):
            Traced(emitter, mean).within(low - _MEAN_ROOM * peak, high + _MEAN_ROOM * peak)


def refuse_blends(emitter: Emitter) -> None:
    for value, index in emitter.choices.items():
        if index.blends and value.uses and isinstance(value.owner, Operation):
            raise CaptureError(
                f"{source_of(value.owner)}: an index among more than {_GROUPED_FROM - 1} values can only be returned; "
                "compute with it after decrypt"
            )


@rule("argmax argmin")
def _argument(call: Call, x: Traced, dim: int | None = None, keepdim: bool = False) -> Value:
    return extreme_index(x, dim, call.name == "argmax", call.on_integers).reshape(call.shape)


def _both(call: Call, pair: tuple[Value, Value]) -> Value:
    if isinstance(call.result, Tensor):
        return pair[call.name == "argsort"].reshape(call.shape)
    return [each.reshape(like.shape) for each, like in zip(pair, call.result, strict=True)]


def _length(x: Traced, dim: int | None) -> int:
    return math.prod(x.shape) if dim is None or not x.ndim else x.shape[dim]


@rule("topk")
def _topk(call: Call, x: Traced, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Value:
    if not k:
        raise Unsupported("topk of no values gives tensors with no elements; leave it out")
    return _both(call, in_places(x, dim, range(k), call.on_integers, largest))


@rule("sort argsort msort")
def _sort(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    dim, descending = call.named.get("dim", 0), bool(call.named.get("descending"))
    return _both(call, in_places(x, dim, range(_length(x, dim)), call.on_integers, descending))


@rule("median nanmedian kthvalue")
def _median(call: Call, x: Traced, *args: Any, **kwargs: Any) -> Value:
    dim = call.named.get("dim")
    place = call.named["k"] - 1 if call.name == "kthvalue" else (_length(x, dim) - 1) // 2
    return _both(call, in_places(x, dim, [place], call.on_integers, greatest=False))


@rule("quantile nanquantile")
def _quantile(call: Call, x: Value, q: Value, dim: int | None = None, keepdim: bool = False, **options: Any) -> Value:
    if isinstance(q, Traced):
        raise Unsupported("quantile needs a q that is known at build")
    length = _length(x, dim)
    # Each quantile is a weighted sum of sorted values. Its weight for one is how far it moves when the later all do.
    steps = (torch.arange(length) >= torch.arange(length + 1)[:, None]).to(call.dtypes[0])
    shares = torch.as_tensor(q, dtype=call.dtypes[0]).reshape(-1)
    weights = -steps.quantile(shares, 1, **options).double().diff()
    places = weights.any(0).nonzero().flatten()
    values, _ = _to_end(in_places(x, dim, places.tolist(), greatest=False)[0], dim)
    result = values.along({values.ndim - 1: Dense(weights[:, places])})
    return result.permute([result.ndim - 1, *range(result.ndim - 1)]).reshape(call.shape)


@rule("bucketize searchsorted")
def _bucketize(call: Call, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    x, bounds = named["self"], named["boundaries" if call.name == "bucketize" else "sorted_sequence"]
    if named.get("sorter") is not None:
        raise Unsupported("searchsorted with a sorter is not supported; sort the boundaries")
    if not bounds.shape[-1]:
        return torch.zeros((), dtype=torch.int64)
    x = x.reshape((*x.shape, 1)) if isinstance(x, Traced | Tensor) else x
    bounds = bounds.reshape((*bounds.shape[:-1], 1, bounds.shape[-1])) if bounds.ndim > 1 else bounds
    passed = (
        1 - exceeds(call, bounds, x) if named["right"] or named.get("side") == "right" else exceeds(call, x, bounds)
    )
    return passed.sum([-1]).reshape(call.shape)


@rule("histc")
def _histogram(call: Call, x: Traced, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    if min >= max or not call.dtypes[0].is_floating_point:
        raise Unsupported("histc needs floats, and min < max, as it cannot read the range from encrypted data")
    flat, dtype = x.reshape((math.prod(x.shape), 1)), call.dtypes[0]
    # PyTorch rounds as it bins, so each edge is the least float that it puts in that bin.
    edges = torch.linspace(min, max, bins + 1, dtype=torch.float64)[:-1].to(dtype)
    candidates = [edges]
    for direction in (-math.inf, math.inf):
        near = edges
        candidates += [near := near.nextafter(edges.new_tensor(direction)) for _ in range(4)]
    table = torch.stack(candidates).sort(0).values
    reached = ((table - min) * bins / (max - min) >= torch.arange(bins)) & (table >= min)
    edges = table.gather(0, reached.int().argmax(0, keepdim=True))[0].where(reached.any(0), edges)
    edges = torch.cat([edges, torch.tensor([max], dtype=dtype).nextafter(edges.new_tensor(math.inf))])
    below = exceeds(call, edges.double(), flat).sum([0])
    return _take(below, 0, torch.arange(1, bins + 1)) - _take(below, 0, torch.arange(bins))
