"""Bootstrapping, with slots-to-coefficients first.

1. The slots' values z become coefficients, at 2^-ratio of q_0, modulo q_0 alone.
2. The modulus is raised under a sparse secret (Bossuat, Troncoso-Pastoriza and Hubaux 2022). Each coefficient over q_0
   is then t = I + 2^-ratio · z / bound, for a small integer I.
3. The coefficients go back into the slots. The first stage can run on small keys (Yan et al. 2025).
4. sin(2πt) removes I: a cosine of a fraction of the angle, then double-angle steps (Han and Ki 2020). A cubic may
   then undo the sine.

Step 1 comes first so that it runs on few limbs, and so that uniform, constant and ±1 inputs get the same error. The
sparse secret has weight 32, so |I| ≤ 16, and step 4 covers every such I. For a period shorter than the slots, a trace
averages its copies in step 3.

No step assumes a width of the primes: each works its scales out from those that it meets, and `noise` says what error
that leaves. So a bootstrap can start at any depth of any chain.
"""

import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.polynomial import chebyshev

from ringloom.ckks.algorithms.polynomials import Powers
from ringloom.ckks.bootstrap import fourier
from ringloom.ckks.bootstrap.variant import CORRECTION_LEVELS, Request, stages_of
from ringloom.ckks.encoding import Slots
from ringloom.ckks.keys.evaluation import small_key, switching_for
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.parameters.released.bootstrap_levels import COSINE_DEGREE, OVERFLOW_BOUND
from ringloom.ckks.parameters.security import SPARSE_WEIGHT
from ringloom.ckks.state import Adjustment, State
from ringloom.support.bits import floor_log2
from ringloom.support.errors import MissingKeyError, StateError

if TYPE_CHECKING:
    from ringloom.ckks.evaluators.base import CkksEvaluator

V = TypeVar("V")

REACH = OVERFLOW_BOUND + 0.25
"""sin(2πt) = cos(2π(t - 1/4)), and the cosine's argument is (t - 1/4) over this."""
OVERFLOW_VARIANCE = (SPARSE_WEIGHT + 2) / 12
"""I is a rounded sum of uniform values, one more than the weight of the secret."""
OVERFLOWS = np.arange(-7, 8)
CHANCES = np.exp(-(OVERFLOWS**2) / (2 * OVERFLOW_VARIANCE)) / math.sqrt(2 * math.pi * OVERFLOW_VARIANCE)
# The diagonals of a stage may fall this far below the scale that they were planned for.
_LEEWAY_BITS = 2


class Stage(NamedTuple):
    """A matrix whose diagonals have `scale`, or with no matrix the integer `scale` and a rescale."""

    matrix: fourier.FourierStage | None
    scale: float
    result: State


def _stage(config: CkksConfig, x: State, matrix: fourier.FourierStage | None, scale: float) -> Stage:
    return Stage(matrix, scale, State(x.depth + 1, x.scale * scale / config.group(x.depth)))


def _apply(ev: "CkksEvaluator[V]", x: V, stages: list[Stage]) -> V:
    for matrix, scale, result in stages:
        depth, state = result.depth - 1, ev.state(x)
        if matrix is None:
            x = ev.adjusted(x, Adjustment(depth, int(scale), result))
            continue
        if state.depth < depth:
            x = ev.adjusted(x, Adjustment(depth, 1, State(depth, state.scale)))
        (x,) = ev.transform([x], matrix, scale, result)
    return x


def _matrices(config: CkksConfig, asked: Request, inverse: bool) -> list[fourier.FourierStage]:
    """Shortest strides first."""
    stages = enumerate(stages_of(asked.variant.to_slots if inverse else asked.variant.to_coefficients, asked.period))
    return [fourier.stage(part, asked.period, config.slots, inverse, asked.masked and not i) for i, part in stages]


def downward(config: CkksConfig, x: State, asked: Request) -> list[Stage]:
    """Step 1. The first stage has short diagonals, so it is the one that depends on the scale and the bound."""
    last, (first, *later), levels = config.depths[-1], _matrices(config, asked, inverse=False), config.bootstrap_levels
    assert levels is not None
    # After the modulus is raised, a trace averages the periods. A mask leaves only one of them filled.
    copies = config.slots // asked.period if asked.masked else 1
    target = config.modulus(last) * 2.0**-asked.variant.ratio * math.sqrt(asked.period) * copies / asked.bound
    start, stages = last - 1 - len(later), []
    first_bits = levels.diagonal_bits - math.log2(config.slots / first.period) / 2
    excess, scale = first_bits - math.log2(target / x.scale * config.group(start)), x.scale
    # Levels that would be thrown away take the scale down instead, as few of them as can.
    for depth in range(x.depth, start):
        if excess > math.log2(config.modulus(depth + 1) // config.modulus(start)):
            factor = math.ceil(config.modulus(depth) // config.modulus(start) * 2.0**-excess)
            stages.append(_stage(config, State(depth, scale), None, factor))
            excess, scale = excess + math.log2(stages[-1].result.scale / scale), stages[-1].result.scale

    # The later stages share what is left of the excess.
    room = min((math.log2(config.group(depth)) - levels.diagonal_bits for depth in range(start + 1, last)), default=0)
    shift = min(math.ceil(max(excess - _LEEWAY_BITS / 2, 0) / max(len(later), 1)), max(int(room) + _LEEWAY_BITS, 0))
    if excess - shift * len(later) > _LEEWAY_BITS:
        raise StateError(
            f"A bootstrap cannot take a bound of {asked.bound:g} at scale 2^{math.log2(x.scale):.0f} and depth "
            f"{x.depth}. Rescale first, or bootstrap one level earlier, or scale the values down."
        )
    own = target / scale * config.group(start) * 2.0 ** (shift * len(later))
    stages.append(_stage(config, State(start, scale), first, own))
    for matrix in later:
        x = stages[-1].result
        stages.append(_stage(config, x, matrix, config.group(x.depth) * 2.0**-shift))
    return stages


def _rounded(scale: float) -> float:
    """Primes of one width then give equal scales, so one encoding of the diagonals serves every depth."""
    return 2.0 ** (round(64 * math.log2(scale)) / 64)


def _before_squarings(config: CkksConfig, result: State, count: int) -> float:
    """The scale from which so many squarings lead to `result`."""
    scale = result.scale
    for depth in range(result.depth - 1, result.depth - 1 - count, -1):
        scale = math.sqrt(scale * config.group(depth))
    return scale


def sine_scale(config: CkksConfig, depth: int) -> float:
    """That of step 4's operand at a depth, from which the powers of the cosine come out as large as their primes."""
    depth += (squarings := floor_log2(COSINE_DEGREE))
    return _rounded(_before_squarings(config, State(depth, config.group(depth - 1)), squarings))


def _raised_scale(config: CkksConfig, period: int) -> float:
    """That at which raised coefficients give t / (2·reach) in the slots, once the trace has added their copies."""
    return config.modulus(config.depths[-1]) * (config.slots // period) * math.sqrt(period) * 2 * REACH


def upward(config: CkksConfig, asked: Request) -> tuple[Stage, list[int], list[Stage]]:
    """Steps 2 and 3: the raise with its matrix on small keys, the shifts of the trace, and the other stages."""
    period, full, matrices = asked.period, sum(asked.variant.to_slots), _matrices(config, asked, inverse=True)
    wanted = sine_scale(config, asked.sine_depth)
    trace = [1 << layer for layer in range(floor_log2(period), full)]
    raising = Stage(None, 1, State(asked.raised_depth, _raised_scale(config, period)))
    if 1 << full < config.slots:
        matrix = fourier.first_stage(full, period, config.slots, asked.masked and not matrices)
        # Its diagonals are the largest by far, so they have one scale wherever the bootstrap starts. The trace adds up
        # the roundings of its copies, and the scale is that much larger until then.
        scale = sine_scale(config, config.depths[0] + len(asked.variant.to_slots)) if matrices else wanted
        gain = raising.result.scale / config.ring.moduli[switching_for(config, small_key(0), 0).basis.start]
        own = scale * 2 ** (len(trace) / 2) / gain
        # One special prime may be far narrower than a level. The later stages then give up bits until all are even.
        pooled = scale / gain * config.group(config.depths[0]) ** len(matrices)
        own = max(own, _rounded(pooled ** (1 / (len(matrices) + 1))))
        raising = Stage(matrix, own, State(asked.raised_depth, own * gain))
    x, stages = raising.result, []
    for matrix in reversed(matrices):
        share = (wanted / raising.result.scale) ** (1 / len(matrices))
        stages.append(_stage(config, x, matrix, _rounded(config.group(x.depth)) * share))
        x = stages[-1].result
    return raising, trace, stages


def to_coefficients(ev: "CkksEvaluator[V]", x: V, asked: Request) -> V:
    return _apply(ev, x, downward(ev.config, ev.state(x), asked))


def to_slots(ev: "CkksEvaluator[V]", x: V, asked: Request) -> tuple[V, V]:
    """Slots whose real and imaginary parts are t / (2·reach), and their conjugates."""
    raising, trace, stages = upward(ev.config, asked)
    x = ev.raise_modulus(x, *raising)
    for shift in trace:
        x = ev.add(x, ev.rotate(x, shift))
    x = _apply(ev, x, stages)
    return x, ev.conjugate(x)


@cache
def _cosine(doublings: int) -> Slots:
    """cos(2π·reach·u / 2^doublings) is even in u, so it is a polynomial of half the degree in T_2(u)."""
    frequency = 2 * math.pi * REACH / 2**doublings
    return chebyshev.chebinterpolate(lambda y: np.cos(frequency * np.sqrt((1 + y) / 2)), COSINE_DEGREE // 2)


@cache
def _quarter(doublings: int) -> float:
    """What is taken from t: 1/4, and the shift that cancels the mean of the cosine's error over I.

    That mean is the same in every slot, so a later sum would add it up where it averages noise out.
    """
    y = chebyshev.chebval(2 * ((OVERFLOWS - 0.25) / REACH) ** 2 - 1, _cosine(doublings))
    return 0.25 + float(chebyshev.chebval(y, np.eye(2**doublings + 1)[-1]) @ CHANCES) / (2 * math.pi)


def sine(ev: "CkksEvaluator[V]", x: V, asked: Request) -> V:
    """Step 4: from (t - 1/4) / reach to the result, over the bound and the slope of the variant's series."""
    config, variant, (_, slope, *_) = ev.config, asked.variant, asked.variant.series
    result = end = State(asked.end, asked.result.scale * asked.bound * slope)
    if levels := CORRECTION_LEVELS[variant.correction]:
        end = State(result.depth - levels, config.group(result.depth - levels))
    start = State(end.depth - variant.doublings, _before_squarings(config, end, variant.doublings))
    x = Powers(ev, Powers(ev, x)[2]).evaluate(_cosine(variant.doublings), start)
    for _ in range(variant.doublings):
        x = Powers(ev, x)[2]
    return Powers(ev, x, chebyshev=False).evaluate(np.array(variant.series) / slope, result) if levels else x


def reduce(ev: "CkksEvaluator[V]", x: V, asked: Request) -> V:
    """From t / reach to z."""
    x = sine(ev, ev.add_plaintext(x, -_quarter(asked.variant.doublings) / REACH), asked)
    if asked.variant.surplus:
        return ev.adjusted(x, Adjustment(asked.result.depth, 1, asked.result))
    return ev.with_state(x, asked.result)


def refresh(ev: "CkksEvaluator[V]", x: V, asked: Request, parts: int) -> list[V]:
    """The real part of x, and with two `parts` the imaginary part too, each as a real ciphertext."""
    if not ev.has_key("to_sparse", ev.config.depths[-1]):
        raise MissingKeyError(
            "There are no keys for a bootstrap. Make them with secret.evaluation_keys(bootstrap=True)."
        )
    x, conjugate = to_slots(ev, to_coefficients(ev, x, asked), asked)
    results = [reduce(ev, ev.add(x, conjugate), asked)]
    if parts == 2:
        results.append(reduce(ev, ev.multiply_by_i(ev.subtract(conjugate, x)), asked))
    return results
