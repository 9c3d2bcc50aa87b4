"""What a model of a table has made of the columns so far: one *feature* for each value in a row.

A feature is a constant, an `Exact` function of one column, or `Mixed` from several. An exact one can be evaluated in
the clear to its library's last bit, and is monotone between known edges. So a test of it is a staircase in the column
itself, which the server computes from the client's digits with no gap.
"""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ringloom.ckks.digits import from_ordinals, ordinals
from ringloom.client.choices import Label
from ringloom.client.columns import LARGEST_KEY, Floats

Cell = Label | None
"""A value of a column. None stands for a missing one."""
Value = float | str
"""A value of a feature. NaN stands for a missing one."""
Items = NDArray[np.int64]

STEP: ContextVar[str] = ContextVar("step", default="table")
"""The name of the step that is being read, under which the report shows its work."""
_serials = itertools.count()

# PyTorch prints what a traced module holds, which would grow exponentially with the steps. So these have no `repr`.


@dataclass(eq=False, repr=False)
class Source:
    """A column of the example, and what the model has said of it so far. Its `dtype` is "category" if it holds text.

    The model names the `categories`, and may take `others` too, within the `limits`. It refuses each cell on which
    one of the `refusals` is 1. `typical` is one of the calibration's numbers, and `blank` the model's missing value.
    A model that takes only strings gets `blank_text` for it. The `spread` has a few more of those numbers, from the
    least to the greatest. `listed` are the categories that the example's own type names.
    """

    place: int
    name: str
    dtype: Any
    typical: float
    categories: dict[Label, None] = field(default_factory=dict)
    others: bool = True
    limits: tuple[float, float] = (-LARGEST_KEY, LARGEST_KEY)
    refusals: list["Exact"] = field(default_factory=list)
    blank: float | None = math.nan
    blank_text: str = ""
    listed: tuple[Label, ...] = ()
    spread: Sequence[float] = ()

    def __str__(self) -> str:
        return f"column {self.name or self.place!r}"

    @property
    def typical_within_limits(self) -> float:
        return min(max(self.typical, self.limits[0]), self.limits[1])

    def accepted(self, cells: Iterable[Cell]) -> list[Any]:
        return [cell for cell in cells if not any(refusal.level_at(cell) for refusal in self.refusals)]

    def after(self, edge: float) -> float:
        """The least number above an edge that the column can hold."""
        return max(edge + (self.dtype == "int64"), math.nextafter(edge, math.inf))

    def pieces(self, edges: Iterable[float]) -> tuple[list[float], list[float]]:
        """Those of the edges that lie within the limits, in order; and a number in each piece that they make."""
        low, high = self.limits
        inside = sorted({edge for edge in edges if low <= edge < high})
        return inside, [*inside, self.after(inside[-1]) if inside else self.typical_within_limits]


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """One step's work on many features, which are its *items*.

    An operation that works item by item has `exact`, for NumPy, and `smooth`, for PyTorch. Both first take the item
    of each element or column of their operands. If it is a line in its first operand, `line` has the slope and the
    offset of each item, and it needs no `smooth`. Any other operation has only `smooth`, which takes the whole of its
    `operands`.
    """

    smooth: Callable[..., Tensor] | None
    exact: Callable[..., NDArray[Any]] | None = None
    line: tuple[Floats, Floats] | None = None
    operands: tuple[Sequence["Feature"], ...] = ()
    step: str = field(default_factory=STEP.get)
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False, repr=False)
class Exact:
    """A function of one column. `specials` has its values on single cells, and always on the missing one.

    The `edges` cut all other numbers into pieces, each of which includes its upper end. The feature is *flat* if it
    has `levels`, one for each piece. Otherwise it is an `item` of an `operation` on its `operands`, and monotone on
    each piece; or without one, the column itself. `aids` are further operands that only tensors need.
    """

    source: Source
    specials: Mapping[Cell, Value]
    edges: Sequence[float] = ()
    levels: Sequence[Value] = ()
    operation: Operation | None = None
    item: int = 0
    operands: tuple["Exact | float", ...] = ()
    aids: tuple["Feature", ...] = ()

    @property
    def is_column(self) -> bool:
        """Whether it is the column itself, apart from its specials."""
        return not self.levels and self.operation is None

    def level_at(self, cell: Cell) -> Value:
        """The value of a flat feature."""
        return self.specials[cell] if cell in self.specials else self.usual_level(cell)

    def usual_level(self, cell: Any) -> Value:
        """The level of the piece that holds a cell, special or not."""
        return self.levels[bisect_left(self.edges, cell) if self.edges else 0]


@dataclass(frozen=True, eq=False, repr=False)
class Mixed:
    """An `item` of an `operation` that the server computes. It is missing where any of its `gaps` is 1."""

    operation: Operation
    item: int
    operands: tuple["Feature", ...] = ()
    gaps: frozenset["Feature"] = frozenset()


Feature = Exact | Mixed | float


def feature_of(source: Source) -> Exact:
    if source.dtype == "bool":
        source.categories, source.others = dict.fromkeys([False, True]), False
        return Exact(source, {None: math.nan, True: 1.0}, levels=(0.0,))
    return Exact(source, {None: math.nan})


def is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def are_same(first: Value, second: Value) -> bool:
    return first == second or (is_nan(first) and is_nan(second))


def flat(source: Source, specials: Mapping[Cell, Value], edges: Sequence[float], levels: Sequence[Value]) -> Exact:
    """A flat feature without the edges and the specials that change nothing."""
    kept = [at for at in range(len(edges)) if not are_same(levels[at], levels[at + 1])]
    bare = Exact(source, {}, [edges[at] for at in kept], [*(levels[at] for at in kept), levels[-1]])
    own = {cell: y for cell, y in specials.items() if cell is None or not are_same(y, bare.usual_level(cell))}
    return Exact(source, {None: math.nan} | own, bare.edges, bare.levels)


def usual_values(features: Sequence[Exact | float], cells: Sequence[Sequence[Any]]) -> list[list[Value]]:
    """The values of each feature on its own list of cells, as if it had no specials."""
    curves = [at for at, each in enumerate(features) if isinstance(each, Exact) and each.operation]
    which = np.repeat(np.arange(len(curves)), [len(cells[at]) for at in curves])
    x = np.array([cell for at in curves for cell in cells[at]], np.float64)
    found = iter(_curve([features[at] for at in curves], which)(x).tolist())

    def values(feature: Exact | float, own: Sequence[Any]) -> list[Value]:
        if not isinstance(feature, Exact):
            return [feature] * len(own)
        if feature.levels:
            return list(map(feature.usual_level, own))
        return list(own if feature.is_column else itertools.islice(found, len(own)))

    return list(map(values, features, cells))


def values_at(features: Sequence[Exact | float], cells: Sequence[Sequence[Cell]]) -> list[list[Value]]:
    """The values of each feature on its own list of cells."""
    specials = [each.specials if isinstance(each, Exact) else {} for each in features]
    pairs = list(zip(specials, cells, strict=True))
    usual = map(iter, usual_values(features, [[x for x in own if x not in known] for known, own in pairs]))
    return [
        [known[x] if x in known else next(rest) for x in own] for (known, own), rest in zip(pairs, usual, strict=True)
    ]


def _curve(features: Sequence[Exact | float], which: Items) -> Callable[[Floats], Floats]:
    """A function that gives features[which[i]] at x[i], apart from specials. It calls each operation once."""
    groups: dict[object, list[int]] = defaultdict(list)
    for at, each in enumerate(features):
        groups[(each.operation or (each if each.levels else None)) if isinstance(each, Exact) else float].append(at)
    group, rank = np.zeros((2, len(features)), np.int64)
    for number, members in enumerate(groups.values()):
        group[members], rank[members] = number, range(len(members))
    order = np.argsort(group[which], kind="stable")
    ends = np.searchsorted(group[which][order], np.arange(len(groups) + 1))
    parts = [
        (places, _of_group(kind, [features[at] for at in members], rank[which[places]]))
        for (kind, members), (start, stop) in zip(groups.items(), itertools.pairwise(ends), strict=True)
        if len(places := order[start:stop])
    ]

    @np.errstate(all="ignore")
    def function(x: Floats) -> Floats:
        y = np.empty(len(x))
        for places, part in parts:
            y[places] = part(x[places])
        return y

    return function


def _of_group(kind: object, members: Sequence[Any], which: Items) -> Callable[[Floats], Any]:
    if isinstance(kind, Exact):
        edges, levels = np.array(kind.edges), np.array(kind.levels, np.float64)
        return lambda x: levels[np.searchsorted(edges, x)]
    if isinstance(kind, Operation):
        exact = kind.exact
        assert exact is not None
        items = np.array([each.item for each in members])[which]
        operands = [_curve(own, which) for own in zip(*(each.operands for each in members), strict=True)]
        return lambda x: exact(items, *(operand(x) for operand in operands))
    return (lambda x: np.array(members)[which]) if kind is float else (lambda x: x)


def crossings(features: Sequence[Exact], values: Sequence[Sequence[float]]) -> list[list[float]]:
    """For each feature, the edges at which it reaches or passes one of its values. Bisection finds their last bit."""
    searches = []
    for at, (feature, own) in enumerate(zip(features, values, strict=True)):
        source = feature.source
        edges, _ = source.pieces(feature.edges)
        pieces = list(zip([source.limits[0], *map(source.after, edges)], [*edges, source.limits[1]], strict=True))
        searches += [(at, value, reaching, *piece) for value in own for reaching in (0, 1) for piece in pieces]
    numbers, bounds, reaching, starts, stops = np.reshape(searches, (-1, 5)).T
    which = numbers.astype(np.int64)
    is_whole = np.array([each.source.dtype == "int64" for each in features], bool)[which]

    def test_of(chosen: Any) -> Callable[[Floats], NDArray[np.bool_]]:
        curve, bound = _curve(features, which[chosen]), bounds[chosen]

        def test(x: Floats) -> NDArray[np.bool_]:
            y = curve(np.where(is_whole[chosen], np.ceil(x), x))
            return np.where(reaching[chosen], y >= bound, y > bound)

        return test

    test = test_of(slice(None))
    first = test(starts)
    changes = np.flatnonzero(first != test(stops))
    test, low, high = test_of(changes), ordinals(starts[changes], 64), ordinals(stops[changes], 64)
    while (high - low > 1).any():
        middle = low + (high - low) // np.uint64(2)
        is_before = test(from_ordinals(middle)) == first[changes]
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    found: list[list[float]] = [[] for _ in features]
    for at, edge in zip(which[changes].tolist(), (from_ordinals(low) + 0).tolist(), strict=True):
        found[at].append(edge)
    return found
