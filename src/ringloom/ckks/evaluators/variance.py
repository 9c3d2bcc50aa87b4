"""The evaluator on variances: the noise that operations add, in units that hold under every configuration."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.polynomial import chebyshev

from ringloom.ckks import noise
from ringloom.ckks.algorithms import polynomials
from ringloom.ckks.algorithms.polynomials import Terms
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import Slots
from ringloom.ckks.evaluators.base import CkksEvaluator
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.layout import Floats
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State, fresh

# The noise of a polynomial changes over an angle of about 1 / degree, so it is found at a few points for each degree.
_POINTS_PER_DEGREE = 4
_LEAST_POINTS = 128


class Variance(NamedTuple):
    """Of the noise in one slot, times the square of the scale.

    `roundings` and `switches` count the variances of a rescale and of a key switch. An operand's unused slots hold
    noise too: `gathered` counts those that rotations brought to the slot, and `idle` those that an unused slot keeps.
    The rounding of plaintexts adds `of_operand` times the operand's mean square, and `of_result` times the slot's own
    square. The slot is a sum of `terms` elements, and as a factor it is within ±`magnitude`.
    """

    roundings: float = 0.0
    switches: float = 0.0
    gathered: float = 0.0
    idle: float = 0.0
    of_operand: float = 0.0
    of_result: float = 0.0
    terms: float = 1.0
    magnitude: float = 1.0

    def times(self, factor: float) -> "Variance":
        return Variance._make([*(each * factor for each in self[:5]), *self[5:]])

    def plus(self, other: "Variance") -> "Variance":
        larger = {name: max(getattr(self, name), getattr(other, name)) for name in ("of_result", "magnitude")}
        return Variance(*map(operator.add, self, other))._replace(**larger)


class Tracked(NamedTuple):
    """`slots` has a plaintext's values, NaN where they are not known, or the points at which a series is followed."""

    state: State
    variance: Variance = Variance()
    slots: Any = None


def worst(xs: Sequence[Tracked]) -> Variance:
    return Variance(*map(max, zip(*(x.variance for x in xs), strict=True)))


class VarianceEvaluator(CkksEvaluator[Tracked]):
    """`energy` bounds the sum of squares of a row of a matrix. Unused slots hold `rest` as they enter a polynomial."""

    def __init__(self, config: CkksConfig, energy: float = 1.0, rest: float = 0.0) -> None:
        super().__init__(config)
        self._energy, self._rest = energy, rest
        self._sums: list[tuple[Tracked, Terms[Tracked]]] = []

    def state(self, x: Tracked) -> State:
        return x.state

    def is_value(self, x: object) -> TypeGuard[Tracked]:
        return isinstance(x, Tracked)

    def with_state(self, x: Tracked, state: State) -> Tracked:
        return Tracked(state, x.variance, x.slots)

    def _relinearize(self, x: Tracked, result: State) -> Tracked:
        """Its noise lies under the square of the scale."""
        return Tracked(result, x.variance)

    def encode_at(self, slots: Slots, state: State) -> Tracked:
        return Tracked(state, slots=slots)

    def adjusted(self, x: Tracked, adjustment: Adjustment) -> Tracked:
        divides = adjustment.result.scale != x.state.scale
        return Tracked(adjustment.result, x.variance._replace(roundings=x.variance.roundings + divides))

    def _sum(self, a: Tracked, b: Tracked, subtract: bool, result: State) -> Tracked:
        return Tracked(result, a.variance.plus(b.variance) if b.state.components > 1 else a.variance)

    def _product(self, a: Tracked, b: Tracked, result: State) -> Tracked:
        if b.state.components > 1:
            first, second = a.variance.magnitude, b.variance.magnitude
            y = a.variance.times(second**2).plus(b.variance.times(first**2))
            return Tracked(result, y._replace(idle=0.0, terms=1.0, magnitude=first * second))
        size, rounding = float(np.abs(b.slots).max()), noise.encoding(b.slots.size) ** 2
        if np.isnan(size):
            return Tracked(result, a.variance._replace(of_operand=a.variance.of_operand + rounding, idle=0.0))
        y, is_exact = a.variance.times(size**2), b.state.scale == 1 or not size
        of_result = y.of_result if is_exact else y.of_result + rounding / size**2
        return Tracked(result, y._replace(of_result=of_result, idle=0.0 if b.slots.ndim else y.idle))

    def _negate(self, x: Tracked) -> Tracked:
        return x

    def _automorphisms(self, x: Tracked, names: Sequence[KeyName]) -> list[Tracked]:
        y = x.variance
        return [Tracked(x.state, y._replace(switches=y.switches + 1, gathered=y.gathered + y.idle, idle=0.0))] * len(
            names
        )

    def join(self, a: Tracked, b: Tracked) -> Tracked:
        y = worst([a, b]).times(4)
        return Tracked(a.state, y._replace(switches=y.switches + 1, magnitude=math.sqrt(8) * y.magnitude))

    def split(self, x: Tracked, count: int) -> list[Tracked]:
        """A matrix before it has rounded its weights for operands that `join` had doubled."""
        y = x.variance.times(4)
        y = y._replace(switches=y.switches + 1, of_operand=4 * y.of_operand, magnitude=2 * y.magnitude)
        return [Tracked(x.state, y)] * count

    def transform(self, inputs: Sequence[Tracked], matrix: BlockMatrix, scale: float, result: State) -> list[Tracked]:
        x, weights = worst(inputs), len(matrix.terms) / matrix.outputs * noise.encoding(matrix.period) ** 2
        y = x._replace(switches=x.switches + bool(matrix.counts.baby_steps)).times(self._energy)
        summed = weights / self._energy if x.terms > 1 and self._energy else 0.0
        y = Variance(
            y.roundings + 1, y.switches, y.gathered, 0.0, y.of_operand + weights * x.terms, summed, 1.0, x.magnitude
        )
        return [Tracked(result, y)] * matrix.outputs

    def polynomial(self, x: Tracked, coefficients: Any, *, scale: float | None = None, **_: Any) -> Tracked:
        """Of a Chebyshev series on [−1, 1], where its noise is largest."""
        slopes = chebyshev.chebval(np.array([-1.0, self._rest, 1.0]), chebyshev.chebder(coefficients)) ** 2
        y, own = x.variance.times(slopes.max()), polynomial_noise(tuple(coefficients)).max() ** 2
        result = fresh(self.config, x.state.depth + polynomials.levels(coefficients), scale)
        return Tracked(result, y._replace(roundings=y.roundings + own, idle=x.variance.idle * slopes[1]))

    def sum_products(self, terms: Terms[Tracked], result: State) -> Tracked:
        """The powers of a series share their errors, so variances do not add: `polynomial_noise` follows each error."""
        total = sum(reduce(operator.mul, (x.slots for x in factors), integer) for integer, factors in terms)
        self._sums.append((Tracked(result, slots=total), terms))
        return self._sums[-1][0]

    def gains(self, y: Tracked) -> Iterator[tuple[State, Any]]:
        """For each result of `sum_products`, its state, and how many times an error in it reaches y."""
        gradients: dict[int, Any] = {id(y): np.ones_like(y.slots)}
        for value, terms in reversed(self._sums):
            yield value.state, (gradient := gradients.pop(id(value), 0.0))
            for integer, factors in terms:
                for factor, other in zip(factors, factors[::-1], strict=True):
                    if factor.state.components > 1:
                        gradients[id(factor)] = gradients.get(id(factor), 0.0) + gradient * integer * other.slots

    def raise_modulus(self, x: Tracked, matrix: BlockMatrix | None, diagonal_scale: float, result: State) -> Tracked:
        raise NotImplementedError("The noise of a bootstrap is in ckks.bootstrap.noise.")


@lru_cache(maxsize=256)
def polynomial_noise(coefficients: tuple[float, ...]) -> Floats:
    """The deviation that a series' own rescales leave in its value, in roundings, at even angles from x = 1 to −1.

    It is far from even: an error in T_2 reaches T_k up to k² / 4 times larger where x is near 0 or ±1.
    """
    points = max(_LEAST_POINTS, _POINTS_PER_DEGREE * len(coefficients))
    ev = VarianceEvaluator(CkksConfig(10, polynomials.levels(coefficients), security=None))
    x = Tracked(fresh(ev.config), slots=np.cos(np.linspace(0, np.pi, points + 1)))
    y = polynomials.evaluate(ev, x, coefficients, "chebyshev", (-1, 1), None)
    return np.sqrt(sum(gain**2 for _, gain in ev.gains(y)))
