"""Operations on features, in which the readers of steps are written. Each keeps a feature exact where it can."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringloom.client.choices import Label
from ringloom.compile.frontends.model.rules.tables import is_none
from ringloom.compile.frontends.tables.features import (
    Cell,
    Exact,
    Feature,
    Mixed,
    Operation,
    Source,
    Value,
    crossings,
    flat,
    is_nan,
    usual_values,
    values_at,
)
from ringloom.compile.frontends.tables.table import dense
from ringloom.support.errors import CaptureError

Features = Sequence[Feature]
# The slope and the offset, by the function and the place of its constant operand.
_LINES: dict[tuple[str, int], Callable[[Any], tuple[Any, Any]]] = {
    ("add", 0): lambda c: (1, c),
    ("add", 1): lambda c: (1, c),
    ("subtract", 0): lambda c: (-1, c),
    ("subtract", 1): lambda c: (1, -c),
    ("multiply", 0): lambda c: (c, 0),
    ("multiply", 1): lambda c: (c, 0),
    ("divide", 1): lambda c: (1 / c, 0),
}


def constant(values: Any) -> Tensor:
    """An array, or a sparse matrix, as a float64 tensor."""
    return torch.tensor(dense(values).astype(np.float64))


def computed(function: Callable[..., Tensor], *operands: Features) -> list[Feature]:
    """The features that PyTorch code gives, as [rows, features], from such a float64 tensor of each operand.

    Rows in which an operand is missing are refused.
    """
    for features in operands:
        require_present(features)
    width = function(*(torch.ones(1, len(features), dtype=torch.float64) for features in operands)).shape[1]
    operation = Operation(function, operands=operands)
    return [Mixed(operation, item) for item in range(width)]


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix) + self.bias


def linear(features: Features, weights: Any, offsets: ArrayLike = 0.0) -> list[Feature]:
    """`weights` has a row for each result, or is a single row."""
    matrix, bias = constant(weights).reshape(-1, len(features)), constant(offsets).flatten()
    results = computed(Linear(matrix, bias), features)
    return results if matrix.any() else [*bias.expand(len(matrix)).tolist()]


def apply(
    exact: Callable[..., Any],
    smooth: Callable[..., Tensor] | None,
    *operands: Features,
    line: tuple[ArrayLike, ArrayLike] | None = None,
    turns: Sequence[Sequence[float]] | None = None,
    is_flat: bool = False,
    most_moving: int = 1,
    aids: Sequence[Features] = (),
) -> list[Feature]:
    """An operation that works item by item: see `Operation` for `exact`, `smooth` and `line`.

    An item stays exact if its operands are, all of one column, and no more than `most_moving` of them are not flat.
    The operation then has to be monotone in that operand, or constant if it `is_flat`, between the item's `turns`.
    `smooth` gets the `aids` after the operands. A mixed item is missing where an operand is.
    """
    rows = list(zip(*operands, strict=True))
    lines = line and (np.broadcast_to(line[0], len(rows)), np.broadcast_to(line[1], len(rows)))
    operation = Operation(smooth, exact, lines)
    extra = list(zip(*aids, strict=True)) or [()] * len(rows)
    own: dict[int, Any] = {item: row for item, row in enumerate(rows) if _stays_exact(row, most_moving)}
    found = _exactly(operation, own, turns, is_flat, extra)
    inputs = list(dict.fromkeys(each for item, row in enumerate(rows) if item not in own for each in row))
    gaps = dict(zip(inputs, _gaps(inputs), strict=True))
    for item, row in enumerate(rows):
        if item not in own:
            found[item] = Mixed(operation, item, row + extra[item], frozenset().union(*map(gaps.__getitem__, row)))
    return [found[item] for item in range(len(rows))]


def _stays_exact(row: Features, most_moving: int) -> bool:
    own = [each for each in row if isinstance(each, Exact)]
    if any(isinstance(each, Mixed) for each in row) or len({each.source for each in own}) > 1:
        return False
    return sum(not each.levels for each in own) <= most_moving


def _exactly(
    operation: Operation,
    rows: Mapping[int, tuple[Exact | float, ...]],
    turns: Sequence[Sequence[float]] | None,
    is_flat: bool,
    aids: Sequence[tuple[Feature, ...]],
) -> dict[int, Feature]:
    """Evaluates the operation on each item's special cells and, if the item is flat, on a number from each piece."""
    assert operation.exact is not None
    own = {item: [each for each in row if isinstance(each, Exact)] for item, row in rows.items()}
    moving = {item: each for item, row in own.items() for each in row if not each.levels}
    for each in moving.values():
        require_numbers(each)
    turning = {item: each for item, each in moving.items() if turns is not None}
    cuts = dict(zip(turning, crossings(list(turning.values()), [turns[at] for at in turning if turns]), strict=True))
    cells: list[list[Cell]] = []
    edges, points = [], []
    for item, row in own.items():
        source = row[0].source if row else Source(0, "", "float64", 0.0)
        cells.append(source.accepted(dict.fromkeys(cell for each in row for cell in each.specials)))
        inside, numbers = source.pieces(itertools.chain(cuts.get(item, ()), *(each.edges for each in row)))
        edges.append(inside)
        points.append(numbers if is_flat or item not in moving else [])
    columns = list(zip(*rows.values(), strict=True))
    given = [zip(values_at(each, cells), usual_values(each, points), strict=True) for each in columns]
    counts = [len(a) + len(b) for a, b in zip(cells, points, strict=True)]
    with np.errstate(all="ignore"):
        arrays = [_array([y for pair in each for part in pair for y in part]) for each in given]
        results = operation.exact(np.repeat(list(rows), counts), *arrays) if sum(counts) else np.zeros(0)
    rest = iter(_array(np.asarray(results).tolist()).tolist())
    found: dict[int, Feature] = {}
    for (item, row), special, inside, numbers in zip(own.items(), cells, edges, points, strict=True):
        specials = {None: math.nan} | dict(zip(special, rest, strict=False))
        levels = list(itertools.islice(rest, len(numbers)))
        if not row:
            found[item] = levels[0]
        elif levels:
            found[item] = flat(row[0].source, specials, inside, levels)
        else:
            found[item] = Exact(row[0].source, specials, inside, (), operation, item, rows[item], aids[item])
    return found


def _array(values: Sequence[Value]) -> NDArray[Any]:
    return np.array(values, object if any(isinstance(value, str) for value in values) else np.float64)


def require_numbers(feature: Feature | str) -> None:
    if isinstance(feature, str):
        raise CaptureError("it makes text from several columns, which the server cannot. Use numbers as codes")
    if isinstance(feature, Exact):
        is_text = any(isinstance(y, str) for y in (*feature.levels, *feature.specials.values()))
        if is_text or (feature.is_column and feature.source.dtype == "category"):
            raise CaptureError(
                f"{feature.source} does not hold numbers, and the model computes with it. Convert it to numbers in the "
                "example and the calibration, or put an encoder before that step"
            )


def affine(features: Features, slopes: ArrayLike, offsets: ArrayLike = 0.0) -> list[Feature]:
    a, b = (np.broadcast_to(np.asarray(each, np.float64), len(features)) for each in (slopes, offsets))
    return apply(lambda at, x: a[at] * x + b[at], None, features, line=(a, b))


def with_constant(ufunc: np.ufunc, dtype: np.dtype, operands: Sequence[Features], place: int) -> list[Feature] | None:
    """Arithmetic in a dtype of floats, whose operand at `place` is constant. None unless it is a line in the other."""
    if (line := _LINES.get((ufunc.__name__, place))) is None:
        return None
    constants = np.array(operands[place], np.float64)

    def exact(at: Any, x: Any) -> Any:
        x, own = x.astype(dtype), constants[at].astype(dtype)
        return ufunc(x, own) if place else ufunc(own, x)

    return apply(exact, None, operands[1 - place], line=line(constants))


def as_float32(features: Features) -> list[Feature]:
    """Rounded, as many libraries do before they compare. The server has no need to round what it computes."""
    return apply(lambda _, x: x.astype(np.float32), lambda _, x: x.float(), features, line=(1, 0))


def product(first: Features, second: Features) -> list[Feature]:
    return apply(lambda _, x, y: x * y, lambda _, x, y: x * y, first, second)


def total(first: Features, second: Features) -> list[Feature]:
    return apply(lambda _, x, y: x + y, lambda _, x, y: x + y, first, second)


def negation(conditions: Features) -> list[Feature]:
    return affine(conditions, -1, 1)


def either(first: Features, second: Features) -> list[Feature]:
    return negation(product(negation(first), negation(second)))


def exceeds(x: Tensor, thresholds: NDArray[Any], inclusive: NDArray[np.bool_]) -> Tensor:
    """Whether each column is above its threshold, or if `inclusive`, no less. x ≥ t is not −x > −t."""
    signs = constant(np.where(inclusive, -1, 1))
    return (x * signs > constant(thresholds) * signs) * signs + constant(inclusive)


def above(features: Features, thresholds: ArrayLike, inclusive: ArrayLike = False) -> list[Feature]:
    """1 where a feature is above its threshold, or if `inclusive`, no less. 0 elsewhere, and where it is missing."""
    bounds = np.broadcast_to(np.asarray(thresholds, np.float64), len(features))
    reaching = np.broadcast_to(np.asarray(inclusive, bool), len(features))
    # No computed value comes near an infinite threshold, so any stands for it.
    operands = [0.0 if isinstance(x, Mixed) and math.isinf(t) else x for x, t in zip(features, bounds, strict=True)]
    results = apply(
        lambda at, x: np.where(reaching[at], x >= bounds[at], x > bounds[at]),
        lambda at, x: exceeds(x, bounds[at], reaching[at]),
        operands,
        turns=bounds[:, None].tolist(),
        is_flat=True,
    )
    gapped = [at for at, x in enumerate(features) if isinstance(x, Mixed) and x.gaps]
    known = [replace(y, gaps=frozenset()) if isinstance(y := results[at], Mixed) else y for at in gapped]
    for at, y in zip(gapped, product(known, negation(missing([features[at] for at in gapped]))), strict=True):
        results[at] = y
    return results


def among(features: Features, sets: Sequence[Iterable[Label]]) -> list[Feature]:
    """1 where a feature has one of the values in its set, and else 0."""
    results: list[Feature] = []
    for feature, values in zip(features, sets, strict=True):
        if isinstance(feature, Mixed) or (isinstance(feature, Exact) and feature.operation):
            numbers = [value for value in set(values) if not isinstance(value, str)]
            reached, passed = (above([feature] * len(numbers), numbers, inclusive) for inclusive in (True, False))
            found: Features = [0.0]
            for each in total(reached, affine(passed, -1)):
                found = total(found, [each])
            results += found
        else:
            results.append(look_up(feature, dict.fromkeys(values, 1.0), 0.0, 0.0))
    return results


def look_up(feature: Feature, table: Mapping[Any, Value], other: Value, absent: Value) -> Any:
    """A feature's entry in a table, `other` if it has none, and `absent` where it is missing.

    If the feature is the column itself, the table's keys become its categories.
    """

    def entry(value: Value) -> Value:
        return absent if is_nan(value) else table.get(value, other)

    if not isinstance(feature, Exact | Mixed):
        return entry(feature)
    if isinstance(feature, Mixed) or feature.operation:
        raise CaptureError(
            "it looks for categories in a value that an earlier step has computed, which cannot be done exactly. "
            "Encode the column itself, or its bins"
        )
    source, specials = feature.source, {cell: entry(y) for cell, y in feature.specials.items()}
    if feature.levels:
        return flat(source, specials, feature.edges, list(map(entry, feature.levels)))
    keys = [key for key in table if source.dtype == "category" or not isinstance(key, str)]
    keys = [key for key in keys if source.dtype != "int64" or not isinstance(key, float) or key.is_integer()]
    if strange := [type(key).__name__ for key in keys if not isinstance(key, str | int | float)]:
        raise CaptureError(f"{source} has categories of the type {strange[0]}. Convert them to strings or numbers")
    source.categories |= dict.fromkeys(keys)
    return flat(source, {key: table[key] for key in keys} | specials, (), [other])


def one_hot(codes: Feature, count: int) -> list[Feature]:
    """For each whole number below `count`, whether a feature has that value."""
    if not isinstance(codes, Exact) or not codes.levels or codes.edges:
        return among([codes] * count, [[code] for code in range(count)])
    # A look-up for each code would take a time that grows with the square of the categories.
    (usual,) = codes.levels
    specials: list[dict[Cell, Value]] = [{None: 0.0} for _ in range(count)]
    for cell, code in codes.specials.items():
        if code in range(count):
            specials[int(code)][cell] = 1.0
    if usual in range(count):
        specials[int(usual)] = {cell: float(code == usual) for cell, code in codes.specials.items()}
    return [Exact(codes.source, own, levels=(float(code == usual),)) for code, own in enumerate(specials)]


def missing(features: Features) -> list[Feature]:
    """1 where a feature is missing, and else 0."""

    @cache
    def any_of(gaps: frozenset[Feature]) -> Feature:
        first, *rest = ordered = sorted(gaps, key=_rank)
        return computed(lambda x: 1 - is_none(x.sum(1, True), x.shape[1]), ordered)[0] if rest else first

    return [any_of(gaps) if gaps else float(is_nan(x)) for x, gaps in zip(features, _gaps(features), strict=True)]


def _rank(gap: Any) -> tuple[bool, int]:
    return (True, gap.operation.serial) if isinstance(gap, Mixed) else (False, gap.source.place)


def _gaps(features: Features) -> list[frozenset[Feature]]:
    """For each feature, conditions of which some are 1 where it is missing."""
    curves = list(dict.fromkeys(each for each in features if isinstance(each, Exact) and each.operation))
    pieces = [each.source.pieces(each.edges) for each in curves]
    levels = usual_values(curves, [numbers for _, numbers in pieces])
    stairs = {x: (edges, own) for x, (edges, _), own in zip(curves, pieces, levels, strict=True)}

    def gaps(x: Feature) -> frozenset[Feature]:
        if not isinstance(x, Exact):
            return x.gaps if isinstance(x, Mixed) else frozenset()
        edges, own = stairs.get(x) or (x.edges, x.levels or [0.0])
        specials: dict[Cell, Value] = {cell: float(is_nan(y)) for cell, y in x.specials.items()}
        gap = flat(x.source, specials, edges, [float(is_nan(y)) for y in own])
        happens = any(gap.levels) or x.source.accepted(cell for cell, y in gap.specials.items() if y)
        return frozenset([gap] if happens else [])

    known = {x: gaps(x) for x in dict.fromkeys(features)}
    return [known[x] for x in features]


def where(conditions: Features, chosen: Sequence[Any], others: Sequence[Any]) -> list[Feature]:
    """`chosen` where the condition is 1, and `others` where it is 0. Either may be a constant string."""
    rows = list(zip(conditions, chosen, others, strict=True))
    results = {at: found for at, row in enumerate(rows) if (found := _by_specials(*row)) is not None}
    rest = {at: row for at, row in enumerate(rows) if at not in results}
    for at, (condition, x, y) in rest.items():
        if not _stays_exact(rest[at], 2):
            rest[at] = condition, _present_if(condition, x), _present_if(negation([condition])[0], y)
    selected = apply(
        lambda _, condition, x, y: np.where(condition == 1, x, y),
        lambda _, condition, x, y: condition * (x - y) + y,
        *zip(*rest.values(), strict=True),
        most_moving=2,
    )
    results |= dict(zip(rest, selected, strict=True))
    return [results[at] for at in range(len(rows))]


def _present_if(condition: Feature, x: Feature) -> Feature:
    """The feature with no gaps. The client refuses the rows in which it is missing and may be chosen."""
    if not isinstance(x, Exact | Mixed):
        require_present([x])
        return x
    refuse(under(condition, list(gaps := _gaps([x])[0])))
    return replace(x, gaps=frozenset()) if isinstance(x, Mixed) else filled([x], [0.0])[0] if gaps else x


def under(condition: Feature, faults: Features) -> list[Feature]:
    """Flat faults that count only where a condition is 1. One of another column counts everywhere."""
    return [product([condition], [x])[0] if _stays_exact((condition, x), 1) else x for x in faults]


def _by_specials(condition: Feature, chosen: Any, other: Any) -> Any:
    """The choice if it is the same on all but special cells, so that it takes no operation; or else None."""
    if not isinstance(condition, Exact | Mixed):
        return chosen if condition else other
    if isinstance(condition, Mixed) or condition.edges or not _stays_exact((condition, chosen, other), 2):
        return None
    own = [each for each in (condition, chosen, other) if isinstance(each, Exact)]
    cells = condition.source.accepted(dict.fromkeys(cell for each in own for cell in each.specials))
    values = zip(cells, *values_at([condition, chosen, other], [cells] * 3), strict=True)
    specials = {None: math.nan} | {cell: x if holds else y for cell, holds, x, y in values}
    usual = chosen if condition.levels[0] else other
    if isinstance(usual, Exact):
        return replace(usual, specials=specials)
    return flat(condition.source, specials, (), [usual])


def filled(features: Features, fills: Sequence[Any], marks: Features = ()) -> list[Feature]:
    """With its fill where a feature is missing, or where its mark says so."""
    present = [replace(x, gaps=frozenset()) if isinstance(x, Mixed) else x for x in features]
    return where(marks or missing(features), fills, present)


def require_present(features: Features) -> None:
    """Has the client refuse the rows in which one of these features would be missing."""
    if any(map(is_nan, features)):
        raise CaptureError("it gets a missing value that it cannot take. Put an imputer before it")
    refuse(list(frozenset().union(*_gaps(features))))


def refuse(conditions: Features) -> None:
    """Has the client refuse the cells on which a condition is 1. The guard has to catch those of a mixed one."""
    for condition in conditions:
        if not isinstance(condition, Exact):
            continue
        source = condition.source
        source.refusals.append(condition)
        left = _runs_without(condition)
        if left:
            # A client knows one interval for a column, so the one nearest to the calibration is kept.
            low, high = min(left, key=lambda run: max(run[0] - source.typical, source.typical - run[1]))
            source.limits = (max(low, source.limits[0]), min(high, source.limits[1]))
        else:
            source.others = False


def _runs_without(condition: Exact) -> list[tuple[float, float]]:
    """The intervals in which a flat condition is 0 on every cell. Text has one only if no string is excepted."""
    source = condition.source
    holes: list[Any] = [cell for cell, level in condition.specials.items() if level and cell is not None]
    if holes and source.dtype == "category":
        return []
    edges = sorted({*condition.edges, *holes, *(-source.after(-cell) for cell in holes)})
    ends = zip([-math.inf, *map(source.after, edges)], [*edges, math.inf], strict=True)
    return [(low, high) for low, high in ends if not condition.usual_level(high) and high not in holes]
