"""Polynomials at the least depth, ⌈log2(degree + 1)⌉, with exact scales (Bossuat et al. 2021).

p = q_1·B_(g_1) + q_2·B_(g_2) + ... + a short sum of baby powers, for powers of two g. The whole sum pays for one
relinearization and one rescale, and each quotient q is computed in the same way, at the scale that makes its term fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from ringloom.ckks import state as equations
from ringloom.ckks.encoding import Slots, Values, as_numbers
from ringloom.ckks.state import Adjustment, State
from ringloom.support.bits import ceil_log2, floor_log2
from ringloom.support.errors import InputError, StateError

if TYPE_CHECKING:
    from ringloom.ckks.evaluators.base import CkksEvaluator

V = TypeVar("V")
Terms = Sequence[tuple[int, Sequence[V]]]
"""Each is an integer and its factors."""

BASES = ("chebyshev", "power", "monomial")
# How far the scale of a power may lie from the primes that rescale it, before constants or powers lose their bits.
_DRIFT_BITS = 12
# So many sums of one depth share the reading of their powers.
_TOGETHER = 12


def _checked(coefficients: Values, basis: str, interval: Sequence[float]) -> tuple[Slots, float, float]:
    """The coefficients without trailing zeros, and the map x → slope·x + offset onto the basis's own interval."""
    array, ends = as_numbers(coefficients, "The coefficients"), as_numbers(interval, "The interval's ends")
    if array.ndim != 1 or not len(array):
        raise InputError(f"The coefficients must be a vector, lowest degree first, not of shape {array.shape}.")
    if basis not in BASES:
        raise InputError(f"basis must be one of {BASES}, not {basis!r}.")
    if ends.shape != (2,) or ends.dtype.kind == "c" or not ends[0] < ends[1]:
        raise InputError(f"interval must be (low, high) with low < high, not {interval!r}.")
    array, (low, high) = _trimmed(array), ends.tolist() if basis == "chebyshev" else (-1, 1)
    slope, offset = 2 / (high - low), (low + high) / (low - high)
    if len(array) <= 2:
        constant, linear = np.append(array, 0)[:2]
        return np.array([constant + linear * offset, linear * slope]), 1, 0
    return array, slope, offset


def _trimmed(coefficients: Slots) -> Slots:
    return coefficients[: int(np.flatnonzero(coefficients).max(initial=0)) + 1]


def _is_whole(slope: float) -> bool:
    return math.isclose(slope, round(slope), rel_tol=1e-14)


def levels(coefficients: Values, basis: str = "chebyshev", interval: Sequence[float] = (-1, 1)) -> int:
    """The levels that `evaluate` spends. Mapping the interval onto [-1, 1] takes one, unless its slope is whole."""
    array, slope, _ = _checked(coefficients, basis, interval)
    return equations.polynomial_levels(len(array) - 1) + (not _is_whole(slope))


def evaluate(
    ev: "CkksEvaluator[V]", x: V, coefficients: Values, basis: str, interval: Sequence[float], scale: float | None
) -> V:
    array, slope, offset = _checked(coefficients, basis, interval)
    state = ev.state(x)
    mapped = State(state.depth + (not _is_whole(slope)), state.scale, state.components)
    result = equations.polynomial(ev.config, mapped, len(array) - 1, scale)
    if not _is_whole(slope):
        x = Powers(ev, x).evaluate(np.array([offset, slope]), equations.linear_transform(ev.config, state))
    else:
        x = x if round(slope) == 1 else ev.adjusted(x, Adjustment(state.depth, round(slope), state))
        x = ev.add_plaintext(x, offset) if offset else x
    return Powers(ev, x, chebyshev=basis == "chebyshev").evaluate(array, result)


@dataclass(eq=False)
class _Sum(Generic[V]):
    """Its `quotients`, each times a power, and its `terms` with constants."""

    result: State
    quotients: list[tuple["_Sum[V]", int]]
    terms: list[tuple[int, Sequence[V]]]


class Powers(Generic[V]):
    """B_k(x), each computed when it is first needed, ⌈log2 k⌉ levels below x."""

    def __init__(self, ev: "CkksEvaluator[V]", x: V, chebyshev: bool = True) -> None:
        self._ev, self._chebyshev, self._known = ev, chebyshev, {1: x}
        self._depth = ev.state(x).depth

    def _depth_of(self, k: int) -> int:
        return self._depth + ceil_log2(k)

    def _constant(self, value: complex, depth: int, scale: float) -> V:
        return self._ev.encode_at(np.array(value), State(depth, scale, 1))

    def __getitem__(self, k: int) -> V:
        """T_k = 2·T_a·T_b - T_(a-b), or x^k = x^a·x^b, where a is the largest power of two below k."""
        if k not in self._known:
            ev, depth, a = self._ev, self._depth_of(k) - 1, 1 << (ceil_log2(k) - 1)
            scale = ev.state(self[a]).scale * ev.state(self[k - a]).scale
            terms: list[tuple[int, Sequence[V]]] = [(2 if self._chebyshev else 1, (self[a], self[k - a]))]
            if self._chebyshev:
                terms.append(self._term(-1, 2 * a - k, depth, scale))
            self._known[k] = ev.sum_products(terms, State(depth + 1, scale / ev.config.group(depth)))
        return self._known[k]

    def _term(self, coefficient: complex, k: int, depth: int, scale: float) -> tuple[int, Sequence[V]]:
        """coefficient·B_k, at `scale`."""
        if k == 0:
            return 1, (self._constant(coefficient, depth, scale),)
        return 1, (self[k], self._constant(coefficient, depth, self._cofactor(k, depth, scale)))

    def _cofactor(self, k: int, depth: int, scale: float) -> float:
        """The scale that B_k's factor needs, for their product to have `scale`."""
        own, config = self._ev.state(self[k]).scale, self._ev.config
        usual = min(config.group(depth), config.scale_at(depth))
        if min(own, scale / own) < usual / 2**_DRIFT_BITS and (k > 1 or scale / own < config.n):
            raise StateError(
                f"The powers of a value of scale 2^{math.log2(self._ev.state(self[1]).scale):.1f} drift too far from "
                "the primes. Rescale it, or bring it to the usual scale with drop_to(x, depth + 1, scale)."
            )
        return scale / own

    def _divide(self, coefficients: Slots, giant: int) -> tuple[Slots, Slots]:
        """The quotient and the remainder by B_giant, for a degree below 2·giant."""
        quotient, remainder = coefficients[giant:].copy(), coefficients[:giant].copy()
        if self._chebyshev:
            remainder[giant - np.arange(1, len(quotient))] -= quotient[1:]
            quotient[1:] *= 2
        return quotient, _trimmed(remainder)

    def evaluate(self, coefficients: Slots, result: State) -> V:
        """Σ coefficients[k]·B_k in the state `result`."""
        # About the square root of the degree, rounded up where the odd powers are not needed.
        babies = 1 << (ceil_log2(len(coefficients)) + (not coefficients[3::2].any())) // 2
        sums: list[_Sum[V]] = []
        self._split(coefficients, result, babies, sums)
        short: dict[_Sum[V], Terms[V]] = {}
        values: dict[_Sum[V], V] = {}
        for at, own in enumerate(sums):
            if own not in short:
                alike = [each for each in sums[at:] if each.result.depth == own.result.depth][:_TOGETHER]
                summed = self._ev.weighted_sums([each.terms for each in alike], own.result.depth - 1)
                short.update(zip(alike, summed, strict=True))
            products = [(1, (values.pop(quotient), self[giant])) for quotient, giant in own.quotients]
            values[own] = self._ev.sum_products([*products, *short.pop(own)], own.result)
        return values[sums[-1]]

    def _split(self, coefficients: Slots, result: State, babies: int, sums: list[_Sum[V]]) -> None:
        """Appends the sums that make up a series, each after its quotients. Powers below `babies` are terms."""
        depth, own = result.depth - 1, _Sum[V](result, [], [])
        scale = result.scale * self._ev.config.group(depth)
        while (degree := len(coefficients) - 1) > 1 and (degree >= babies or self._depth_of(degree) > depth):
            giant = 1 << floor_log2(degree)
            quotient, coefficients = self._divide(coefficients, giant)
            if len(quotient) == 1:
                own.terms.append(self._term(quotient[0], giant, depth, scale))
            else:
                self._split(quotient, State(depth, self._cofactor(giant, depth, scale)), babies, sums)
                own.quotients.append((sums[-1], giant))
        for k, coefficient in reversed(list(enumerate(coefficients))):
            if coefficient or not (own.terms or own.quotients):
                own.terms.append(self._term(coefficient, k, depth, scale))
        sums.append(own)
