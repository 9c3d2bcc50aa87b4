"""Bootstrapping, with slots-to-coefficients first.

1. The slots' values z become coefficients, at 2^-ratio of q_0, modulo q_0 alone.
2. The modulus is raised under a sparse secret (Bossuat, Troncoso-Pastoriza and Hubaux 2022). Each coefficient over q_0
   is then t = I + 2^-ratio · z / bound, for a small integer I.
3. The coefficients go back into the slots.
4. sin(2πt) / 2π removes I: a cosine of a fraction of the angle, then double-angle steps (Han and Ki 2020).

Step 1 comes first so that it runs on few limbs, and so that uniform, constant and ±1 inputs get the same error. The
sparse secret has weight 32, so |I| ≤ 16, and step 4 covers every such I. For a period shorter than the slots, a trace
averages its copies before step 3.

The error has two parts. The sine shrinks a value z by (z / bound)² · 2^-(`precision_bits` + 1) of itself, in the same
direction each time. The noise of step 4 is independent from one bootstrap to the next. So after n bootstraps the first
has grown n times and the second √n times, and a bound twice as large as needed trades the first for the second.

A bootstrap that returns at `depth` > 0 starts that many levels lower, and costs less, if your levels can stand in for
its own. That is so when `scale_bits` is at least their width: 48 for 16 bits of precision, and 44 for 13. With a
narrower scale it runs from the top and drops the result.

The widths of the primes of Q at N = 2^16, from the bottom, for two precisions:

| Levels | 16 bits | 24 bits | Used for |
|---|---|---|---|
| 1 | 37 | 49 | q_0, the modulus that is raised |
| 3 | 36, 36, 48 | 44, 44, 50 | Slots to coefficients |
| 12, or 8 | 40 | 40 | The caller's |
| 8, or 9 | 48 | 2 × 30 | The modular reduction |
| 3 | 48 | 2 × 30 | Coefficients to slots |
"""

import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.polynomial import chebyshev

from ringloom.ckks import state as equations
from ringloom.ckks.algorithms.polynomials import Powers
from ringloom.ckks.bootstrap import fourier
from ringloom.ckks.encoding import Slots, as_numbers
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.parameters.released.bootstrap_levels import COSINE_DEGREE, OVERFLOW_BOUND, BootstrapLevels
from ringloom.ckks.state import Adjustment, State
from ringloom.support.bits import floor_log2
from ringloom.support.errors import InputError, MissingKeyError, StateError

if TYPE_CHECKING:
    from ringloom.ckks.evaluators.base import CkksEvaluator

V = TypeVar("V")

# sin(2πt) = cos(2π(t - 1/4)), and the cosine's argument is (t - 1/4) over this.
_REACH = OVERFLOW_BOUND + 0.25
# The diagonals of a stage may fall this far below the scale that they were planned for.
_LEEWAY_BITS = 2


class BootstrapRequest(NamedTuple):
    """What is asked of one bootstrap. It keeps `period` slots: repeated, or if `masked` followed by zeros."""

    levels: BootstrapLevels
    bound: float
    period: int
    masked: bool
    result: State

    @property
    def stages(self) -> list[range]:
        bits = floor_log2(self.period)
        return [range(stage.start, min(stage.stop, bits)) for stage in self.levels.stages if stage.start < bits]


def request(
    config: CkksConfig, x: State, bound: float, depth: int, scale: float | None, slots: int | None, length: int | None
) -> BootstrapRequest:
    """Checks the arguments of a bootstrap."""
    result, levels = equations.bootstrap(config, x, depth, scale), config.bootstrap_levels
    assert levels is not None
    magnitude = as_numbers(bound, "The bound's values")
    if magnitude.ndim or magnitude.dtype.kind == "c" or not 2.0**-60 < magnitude < 2.0**100:
        raise InputError(f"bound must be a positive number, at least the largest magnitude, not {bound!r}.")
    if slots is not None and (not isinstance(slots, int) or slots < 1 or config.slots % slots):
        raise InputError(f"slots must be a power of two of at most {config.slots}, not {slots!r}.")
    if slots is None and length is not None:
        # Rounded up to whole stages: only those save a level, and each length has masked diagonals of its own.
        period = next(1 << stage.stop for stage in levels.stages if 1 << stage.stop >= min(length, config.slots))
        return BootstrapRequest(levels, float(magnitude), period, period < config.slots, result)
    return BootstrapRequest(levels, float(magnitude), max(slots or config.slots, 2), False, result)


def _matrices(config: CkksConfig, asked: BootstrapRequest, inverse: bool) -> list[fourier.FourierStage]:
    """Shortest strides first."""
    stages = enumerate(asked.stages)
    return [fourier.stage(part, asked.period, config.slots, inverse, asked.masked and not i) for i, part in stages]


def _apply(ev: "CkksEvaluator[V]", x: V, matrix: fourier.FourierStage, diagonal_scale: float) -> V:
    state = ev.state(x)
    result = State(state.depth + 1, state.scale * diagonal_scale / ev.config.group(state.depth))
    return ev.transform([x], matrix, diagonal_scale, result)[0]


def _to_coefficients(ev: "CkksEvaluator[V]", x: V, asked: BootstrapRequest) -> V:
    """Step 1. The first stage has short diagonals, so it is the one that depends on the scale and the bound."""
    config, levels, state = ev.config, asked.levels, ev.state(x)
    last, matrices = config.depths[-1], _matrices(config, asked, inverse=False)
    # After the modulus is raised, a trace averages the periods. A mask leaves only one of them filled.
    copies = config.slots // asked.period if asked.masked else 1
    target = config.modulus(last) * 2.0**-levels.ratio_bits * math.sqrt(asked.period) * copies / asked.bound
    start = config.max_depth
    first_bits = levels.diagonal_bits - math.log2(config.slots / matrices[0].period) / 2
    excess = first_bits - math.log2(target / state.scale * config.group(start))
    if excess > 0 and state.depth < start:
        # A level that would be thrown away takes the scale down instead.
        factor = math.ceil(config.group(start - 1) * 2.0**-excess)
        lowered = State(start, state.scale * factor / config.group(start - 1))
        x, excess = (
            ev.adjusted(x, Adjustment(start - 1, factor, lowered)),
            excess + math.log2(lowered.scale / state.scale),
        )
    elif state.depth < start:
        x = ev.adjusted(x, Adjustment(start, 1, State(start, state.scale)))

    # The later levels share what is left of the excess.
    later = range(start + 1, last)
    shift = math.ceil(max(excess - _LEEWAY_BITS / 2, 0) / len(later))
    if any(math.log2(config.group(depth)) - shift < levels.diagonal_bits - _LEEWAY_BITS for depth in later):
        raise StateError(
            f"A bootstrap cannot take a bound of {asked.bound:g} at scale 2^{math.log2(state.scale):.0f} and depth "
            f"{state.depth}. Rescale first, or bootstrap one level earlier, or scale the values down."
        )
    x = _apply(ev, x, matrices[0], target / ev.state(x).scale * config.group(start) * 2.0 ** (shift * len(later)))
    for index, depth in enumerate(later, 1):
        if index < len(matrices):
            x = _apply(ev, x, matrices[index], config.group(depth) * 2.0**-shift)
        else:
            factor, lowered = config.group(depth) >> shift, State(depth + 1, ev.state(x).scale * 2.0**-shift)
            x = ev.adjusted(x, Adjustment(depth, factor, lowered) if shift else Adjustment(depth + 1, 1, lowered))
    return x


def end_depth(config: CkksConfig, depth: int) -> int:
    """Where the reduction ends, for a result at `depth`: there, if the user's primes before it are like its own."""
    width = math.log2(config.group(-1))
    return next((each for each in range(depth) if abs(math.log2(config.group(each)) - width) > 0.01), depth)


def _to_slots(ev: "CkksEvaluator[V]", x: V, asked: BootstrapRequest, end: int) -> V:
    """Steps 2 and 3. The real and imaginary parts of the result are t / (2·reach), at the scale of the primes."""
    config, matrices = ev.config, _matrices(ev.config, asked, inverse=True)
    copies = config.slots // asked.period
    scale = config.modulus(config.depths[-1]) * copies * math.sqrt(asked.period) * 2 * _REACH
    x = ev.raise_modulus(x, State(end - asked.levels.reduction_levels - len(matrices), scale))
    for step in range(floor_log2(copies)):
        x = ev.add(x, ev.rotate(x, asked.period << step))
    # These scales do not depend on where the bootstrap starts, so one encoding of the diagonals serves every depth.
    prime = config.scale_at(-1)
    for matrix in reversed(matrices):
        x = _apply(ev, x, matrix, prime * (prime / scale) ** (1 / len(matrices)))
    return x


@cache
def _cosine(doublings: int) -> Slots:
    """cos(2π·reach·u / 2^doublings) is even in u, so it is a polynomial of half the degree in T_2(u)."""
    frequency = 2 * math.pi * _REACH / 2**doublings
    return chebyshev.chebinterpolate(lambda y: np.cos(frequency * np.sqrt((1 + y) / 2)), COSINE_DEGREE // 2)


def _reduce(ev: "CkksEvaluator[V]", x: V, asked: BootstrapRequest, end: int) -> V:
    """Step 4: from t / reach to z. The scales are worked out backwards, so that the last is the one asked for."""
    config, levels = ev.config, asked.levels
    sine_scale = asked.result.scale * asked.bound * 2.0**levels.ratio_bits / (2 * math.pi)
    factor = math.ceil(sine_scale / config.scale_at(-1) / 4)
    scales = {end: sine_scale / factor}
    for depth in range(end - 1, end - 1 - levels.doublings, -1):
        scales[depth] = math.sqrt(scales[depth + 1] * config.group(depth))
    start = end - levels.doublings
    square = Powers(ev, ev.add_plaintext(x, -0.25 / _REACH))[2]
    x = Powers(ev, square).evaluate(_cosine(levels.doublings), State(start, scales[start]))
    for _ in range(levels.doublings):
        x = Powers(ev, x)[2]
    if factor > 1 or asked.result.depth > end:
        return ev.adjusted(x, Adjustment(asked.result.depth, factor, asked.result))
    return ev.with_state(x, asked.result)


def refresh(ev: "CkksEvaluator[V]", x: V, asked: BootstrapRequest, parts: int) -> list[V]:
    """The real part of x, and with two `parts` the imaginary part too, each as a real ciphertext."""
    end = end_depth(ev.config, asked.result.depth)
    if not ev.has_key("to_sparse", ev.config.depths[-1]):
        raise MissingKeyError(
            "There are no keys for a bootstrap. Make them with secret.evaluation_keys(bootstrap=True)."
        )
    x = _to_slots(ev, _to_coefficients(ev, x, asked), asked, end)
    conjugate = ev.conjugate(x)
    results = [_reduce(ev, ev.add(x, conjugate), asked, end)]
    if parts == 2:
        results.append(_reduce(ev, ev.multiply_by_i(ev.subtract(conjugate, x)), asked, end))
    return results
