"""The noise that the steps of a recipe add to its result, whatever noise its operands bring."""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.polynomial import chebyshev

from ringloom.ckks import noise
from ringloom.ckks.algorithms import polynomials
from ringloom.ckks.layout import Floats
from ringloom.ckks.state import State
from ringloom.compile.packing.recipe import Part, Recipe, Spread, Step
from ringloom.ir.dialects import logical

# The noise of a polynomial changes over an angle of about 1 / degree, so it is found at a few points for each degree.
_POINTS_PER_DEGREE = 4
_LEAST_POINTS = 128


class Variance(NamedTuple):
    """Of the noise in one slot, times the square of the scale.

    `roundings` and `switches` count the variances of a rescale and of a key switch. An operand's unused slots hold
    noise too: `gathered` counts those that rotations brought to the slot, and `idle` those that an unused slot keeps.
    The rounding of plaintexts adds `of_operand` times the operand's mean square, and `of_result` times the slot's own
    square. The slot is a sum of `terms` elements.
    """

    roundings: float = 0.0
    switches: float = 0.0
    gathered: float = 0.0
    idle: float = 0.0
    of_operand: float = 0.0
    of_result: float = 0.0
    terms: float = 1.0

    def times(self, factor: float) -> "Variance":
        return Variance(*(each * factor for each in self))._replace(of_result=self.of_result, terms=self.terms)

    def plus(self, other: "Variance") -> "Variance":
        sums = Variance(*(a + b for a, b in zip(self, other, strict=True)))
        return sums._replace(of_result=max(self.of_result, other.of_result))


_KNOWN: WeakKeyDictionary[Recipe, Variance] = WeakKeyDictionary()


def variance_of(recipe: Recipe, magnitude: float) -> Variance:
    """In the worst of the result's ciphertexts. `magnitude` bounds the operands."""
    if recipe not in _KNOWN:
        found: dict[Part, Variance] = {part: Variance(idle=1.0) for parts in recipe.inputs for part in parts}
        uses = Counter([*(part for step in recipe.steps for part in step.operands), *recipe.outputs])
        pending: set[Part] = set()
        alike: dict[object, Variance] = {}
        for step in recipe.steps:
            given = [found[part] for part in step.operands]
            # Most steps of a large recipe are alike.
            key = (step.kind, *given) if step.argument is None else id(step)
            after = alike.get(key) or alike.setdefault(key, _after(step, given, recipe, magnitude))
            # Products that only serve one sum are rescaled together.
            levels = [part.level for part in step.operands if part in pending]
            if joined := step.kind is logical.Add and levels == [step.level] * 2:
                after = after._replace(roundings=after.roundings - 1)
            if (joined or (step.kind is logical.Multiply and step.levels)) and uses[step.results[0]] == 1:
                pending.add(step.results[0])
            found.update(dict.fromkeys(step.results, after))
        _KNOWN[recipe] = Variance(*map(max, zip(*(found[part] for part in recipe.outputs), strict=True)))
    return _KNOWN[recipe]


def _after(step: Step, given: list[Variance], recipe: Recipe, magnitude: float) -> Variance:
    x, argument = given[0], step.argument
    if step.kind is logical.Rotate:
        return x._replace(switches=x.switches + 1, gathered=x.gathered + x.idle, idle=0.0)
    if step.kind is logical.BlockTransform:
        x = Variance(*map(max, zip(*given, strict=True)))
        weights = len(argument.terms) / argument.outputs * noise.encoding(argument.period) ** 2
        y = x._replace(switches=x.switches + bool(argument.counts.baby_steps), idle=0.0).times(recipe.energy)
        summed = weights / recipe.energy if x.terms > 1 and recipe.energy else 0.0
        return Variance(y.roundings + 1, y.switches, y.gathered, 0.0, y.of_operand + weights * x.terms, summed)
    if step.kind is logical.Polynomial:
        slopes = chebyshev.chebval(np.array([-1.0, recipe.rest, 1.0]), chebyshev.chebder(argument)) ** 2
        y = x.times(slopes.max())
        return y._replace(roundings=y.roundings + polynomial_noise(argument).max() ** 2, idle=x.idle * slopes[1])
    if step.kind is not logical.Multiply:
        return x.plus(given[1]) if len(given) == 2 else x
    if len(given) == 2:
        y = x.plus(given[1]).times(magnitude**2)
        return y._replace(roundings=y.roundings + 1, idle=0.0, terms=1.0)
    size = 1.0 if isinstance(argument, Spread) else float(np.abs(argument).max())
    y = x.times(size**2)
    if not step.levels:
        return y
    if isinstance(argument, Spread):
        y = y._replace(of_operand=y.of_operand + noise.encoding(recipe.layout.period) ** 2)
    elif size:
        y = y._replace(of_result=y.of_result + (noise.encoding(np.size(argument)) / size) ** 2)
    return y._replace(roundings=y.roundings + 1, idle=y.idle if isinstance(argument, float) else 0.0)


@lru_cache(maxsize=256)
def polynomial_noise(coefficients: tuple[float, ...]) -> Floats:
    """The deviation that a series' own rescales leave in its value, in roundings, at even angles from x = 1 to −1.

    It is far from even: an error in T_2 reaches T_k up to k² / 4 times larger where x is near 0 or ±1.
    """
    points = max(_LEAST_POINTS, _POINTS_PER_DEGREE * len(coefficients))
    tape: Any = _Tape()
    x = _Traced(State(0, tape.scale_at(0)), np.cos(np.linspace(0, np.pi, points + 1)))
    result = State(polynomials.levels(coefficients), tape.scale_at(0))
    y = polynomials.Powers(tape, x).evaluate(
        np.trim_zeros(np.array(coefficients), "b") if any(coefficients) else np.zeros(1), result
    )
    gradients: dict[int, Any] = {id(y): np.ones(points + 1)}
    variance = np.zeros(points + 1)
    for value, terms in reversed(tape.sums):
        gradient = gradients.pop(id(value), 0.0)
        variance += gradient**2
        for integer, factors in terms:
            for factor, other in zip(factors, factors[::-1], strict=True):
                if factor.state.components > 1:
                    gradients[id(factor)] = gradients.get(id(factor), 0.0) + gradient * integer * other.slots
    return np.sqrt(variance)


class _Traced(NamedTuple):
    state: State
    slots: Any


class _Tape:
    """As much of an evaluator and of its configuration as a polynomial needs. It keeps each rescaled sum."""

    n = 1

    def __init__(self) -> None:
        self.config = self
        self.sums: list[tuple[_Traced, Any]] = []

    def scale_at(self, depth: int) -> float:
        return 2.0**40

    group = scale_at

    def state(self, x: _Traced) -> State:
        return x.state

    def encode_at(self, slots: Floats, state: State) -> _Traced:
        return _Traced(state, slots)

    def sum_products(self, terms: Any, result: State) -> _Traced:
        total = sum(integer * factors[0].slots * (factors[1].slots if factors[1:] else 1) for integer, factors in terms)
        self.sums.append((_Traced(result, total), terms))
        return self.sums[-1][0]
