"""Functions that are a polynomial on each of many pieces, such as splines and interpolated tables.

For a function of one column, the piece's coefficients are staircases in that column, which are exact. For a mixed
feature, each cut adds what changes there: a multiple of a power of relu(x − cut), or of a step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import comb
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.model.rules.tables import sparse_linear
from ringloom.compile.frontends.tables.algebra import Features, apply, computed, constant, look_up
from ringloom.compile.frontends.tables.features import Feature, Items, Mixed

# An interpolation is refined until it is this close to its function, as a share of the function's size.
_CLOSE = 1e-5
# It does not cut pieces that are narrower than this share of them all.
_NARROWEST = 1e-9
# A change of a coefficient that moves the result by less than this share is rounding.
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True, eq=False)
class Pieces:
    """Piece k ends with cuts[k]. Row k of `coefficients` has its powers of x − cuts[k − 1], from the constant on.

    Those of the first piece are powers of x − cuts[0].
    """

    cuts: Floats
    coefficients: Floats


def interpolations(function: Callable[[Items, Floats], Floats], knots: Sequence[Floats], dtype: Any) -> list[Pieces]:
    """Lines that follow each item of a monotone function, which is constant outside its knots and smooth between them.

    It may jump at a knot, and takes numbers of that dtype.
    """

    def on(points: Sequence[Floats]) -> list[Floats]:
        counts = list(map(len, points))
        y = function(np.repeat(np.arange(len(points)), counts), np.concatenate(points, dtype=np.float64))
        return np.split(y.astype(np.float64), np.cumsum(counts)[:-1])

    def beside(points: Sequence[Floats], side: float) -> list[Floats]:
        return [np.nextafter(x, dtype.type(side)) for x in points]

    cuts = [np.unique(x.astype(dtype)) for x in knots]
    values, before = on(cuts), beside(cuts, -math.inf)
    allowed = [_CLOSE * np.abs(y).max() for y in values]
    cuts = [
        np.union1d(x, b[np.abs(y - z) > most])
        for x, b, y, z, most in zip(cuts, before, values, on(before), allowed, strict=True)
    ]
    while True:
        middles = [(x[:-1] + x[1:]) / 2 for x in cuts]
        lines, is_close = [], True
        for at, (x, ends, starts, y) in enumerate(
            zip(cuts, on(cuts), on(beside(cuts, math.inf)), on(middles), strict=True)
        ):
            widths = np.diff(x.astype(np.float64))
            is_wide = (widths > _NARROWEST * widths.sum()) & (middles[at] > x[:-1]) & (middles[at] < x[1:])
            slopes = np.where(is_wide, (ends[1:] - starts[:-1]) / widths, 0)
            firsts = np.where(is_wide, starts[:-1], ends[1:])
            is_off = is_wide & (np.abs(firsts + slopes * (middles[at] - x[:-1]) - y) > allowed[at])
            lines.append(Pieces(x.astype(np.float64), np.array([[ends[0], *firsts, starts[-1]], [0, *slopes, 0]]).T))
            cuts[at], is_close = np.union1d(x, middles[at][is_off]), is_close and not is_off.any()
        if is_close:
            return lines


def piecewise(
    features: Features, pieces: Sequence[Pieces], exact: Callable[..., Floats] | None = None
) -> list[Feature]:
    """Each feature's own function, all of one degree. If those are monotone, `exact` may give them for `apply`."""
    mixed = [at for at, x in enumerate(features) if isinstance(x, Mixed)]
    own = np.setdiff1d(np.arange(len(features)), mixed)
    results = dict(zip(mixed, _by_changes([features[at] for at in mixed], [pieces[at] for at in mixed]), strict=True))
    if len(own):
        operands = [features[at] for at in own.tolist()]
        stairs = _staircases(operands, [pieces[at] for at in own.tolist()])
        found = (
            computed(_polynomial, operands, *stairs)
            if exact is None
            else apply(lambda at, x: exact(own[at], x), lambda _, *x: _polynomial(*x), operands, aids=stairs)
        )
        results |= zip(own.tolist(), found, strict=True)
    return [results[at] for at in range(len(features))]


def piece_numbers(features: Features, cuts: Sequence[Floats]) -> list[Feature]:
    """How many of its cuts each feature is above."""

    def exact(items: Items, x: Floats) -> Floats:
        counts = np.array([np.searchsorted(cuts[item], each) for item, each in zip(items, x, strict=True)])
        return np.where(np.isnan(x), x, counts)

    def smooth(items: Items, x: Tensor) -> Tensor:
        owners = torch.arange(len(items)).repeat_interleave(torch.tensor([len(cuts[item]) for item in items]))
        passed = x[:, owners] > constant(np.concatenate([cuts[item] for item in items]))
        counts: Tensor = sparse_linear(
            passed, owners, torch.arange(len(owners)), torch.ones(len(owners)).double(), len(items)
        )
        return counts

    return apply(exact, smooth, features, turns=[x.tolist() for x in cuts], is_flat=True)


def _staircases(features: Features, pieces: Sequence[Pieces]) -> list[Features]:
    """The origin of each feature's piece, and then each of its coefficients."""
    keys = [(x, each.cuts.tobytes()) for x, each in zip(features, pieces, strict=True)]
    distinct = dict(zip(keys, pieces, strict=True))
    numbers = dict(
        zip(distinct, piece_numbers([x for x, _ in distinct], [p.cuts for p in distinct.values()]), strict=True)
    )
    tables = ([[each.cuts[0], *each.cuts.tolist()], *each.coefficients.T.tolist()] for each in pieces)
    rows = (
        [look_up(numbers[key], dict(enumerate(y)), 0.0, 0.0) for y in own]
        for key, own in zip(keys, tables, strict=True)
    )
    return list(zip(*rows, strict=True))


def _polynomial(x: Tensor, origin: Tensor, *coefficients: Tensor) -> Tensor:
    distance, total = x - origin, coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * distance + coefficient
    return total


def _by_changes(features: Features, pieces: Sequence[Pieces]) -> list[Feature]:
    if not features:
        return []
    powers = np.arange(pieces[0].coefficients.shape[1])
    # For each power: the terms (feature, cut), and the entries (result, term, factor).
    terms: list[dict[tuple[int, float], int]] = [{} for _ in powers]
    entries: list[list[tuple[int, int, float]]] = [[] for _ in powers]
    places = {x: at for at, x in enumerate(features)}
    for row, (x, each) in enumerate(zip(features, pieces, strict=True)):
        widths = np.diff(each.cuts, prepend=each.cuts[0])[:, None, None]
        shifts = comb(powers[:, None], powers) * widths ** np.maximum(powers[:, None] - powers, 0)
        changes = each.coefficients[1:] - np.einsum("kj,kji->ki", each.coefficients[:-1], shifts)
        matters = np.abs(changes) * (widths.sum() or 1) ** powers > _NEGLIGIBLE * np.abs(each.coefficients[:, 0]).max()
        for cut, power in np.argwhere(matters).tolist():
            term = terms[power].setdefault((places[x], each.cuts[cut]), len(terms[power]))
            entries[power].append((row, term, changes[cut, power]))
    origins, firsts = constant([p.cuts[0] for p in pieces]), constant([p.coefficients[0] for p in pieces]).T
    tables = [
        (power, constant(list(terms[power])).T, constant(entries[power]).T) for power in powers.tolist() if terms[power]
    ]
    parts = [(power, x[0].long(), x[1], (y[0].long(), y[1].long(), y[2].clone())) for power, x, y in tables]

    def function(x: Tensor) -> Tensor:
        total = _polynomial(x, origins, *firsts).expand_as(x)
        for power, columns, cuts, matrix in parts:
            beyond = x[:, columns] - cuts
            total = total + sparse_linear(beyond.relu() ** power if power else beyond > 0, *matrix, x.shape[1])
        return total

    return computed(function, features)
