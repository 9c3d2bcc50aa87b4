"""The error of a bootstrap, as a share of its bound, from the scales that its steps work out.

It has two parts. The *bias* is what the correction leaves of the sine, in the same direction each time. The *noise* is
independent from one bootstrap to the next. So after n bootstraps the first has grown n times and the second √n times.
Most of the noise is an error in t, which the result has 2^ratio times as large.
"""

import math
from functools import lru_cache

from ringloom.ckks import noise
from ringloom.ckks.bootstrap import steps
from ringloom.ckks.bootstrap.variant import Request, Variant
from ringloom.ckks.evaluators.variance import Tracked, VarianceEvaluator
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.ckks.transform_plan import plan_transform

REACH = 1.25
"""The guard flags a value at this multiple of its bound."""


@lru_cache(maxsize=1024)
def bias(variant: Variant) -> float:
    """Half of that at `REACH`, which is about that at the bound. What the next polynomial corrects does not count."""
    return 0.0 if variant.correction == "later" else abs(variant.response(REACH) - REACH) / 2


def deviation(config: CkksConfig, x: State, asked: Request) -> float:
    """Of the noise in one part of a slot, for an operand in state x."""
    return math.hypot(downward_deviation(config, x, asked), upward_deviation(config, asked))


def _stage_variance(config: CkksConfig, stage: steps.Stage, mean_square: float) -> float:
    """What a stage adds to a slot's real part, where complex slots have that mean square."""
    variance, depth = (noise.rounding(config) / stage.result.scale) ** 2, stage.result.depth - 1
    if stage.matrix is None:
        return variance
    is_raised = plan_transform(stage.matrix, config.slots).stays_raised(config.switching(depth))
    switch = (noise.key_error if is_raised else noise.key_switch)(config, depth)
    before = stage.result.scale * config.group(depth) / stage.scale
    return variance + (switch / before) ** 2 + _diagonal_variance(stage, mean_square)


def _diagonal_variance(stage: steps.Stage, mean_square: float) -> float:
    assert stage.matrix is not None
    return stage.matrix.diagonal_count * mean_square / 2 * (noise.encoding(stage.matrix.period) / stage.scale) ** 2


def downward_deviation(config: CkksConfig, x: State, asked: Request) -> float:
    """Of step 1 and the switches to and from the sparse secret, for values as large as the bound."""
    stages, copies = steps.downward(config, x, asked), config.slots // asked.period
    switches = 2 * (noise.key_switch(config, config.depths[-1]) / stages[-1].result.scale) ** 2
    # The trace averages the noise of the copies, but not the rounding of diagonals, which they share.
    own = sum(_stage_variance(config, stage, 0) for stage in stages) + switches
    shared = sum(_diagonal_variance(stage, asked.bound**2) for stage in stages if stage.matrix)
    return math.sqrt(own * (copies if asked.masked else 1 / copies) + shared) / asked.bound


def upward_deviation(config: CkksConfig, asked: Request) -> float:
    """Of steps 3 and 4."""
    raising, trace, stages = steps.upward(config, asked)
    unit, x = 2 * steps.REACH, (stages or [raising])[-1].result
    mean_square = 2 * steps.OVERFLOW_VARIANCE / unit**2
    # Each step of the trace doubles the variance, and adds that of a key switch.
    variance = (2 ** (len(trace) + 1) - 1) * (
        noise.key_switch(config, raising.result.depth) / raising.result.scale
    ) ** 2
    variance += _diagonal_variance(raising, mean_square) if raising.matrix else 0
    variance += sum(_stage_variance(config, stage, mean_square) for stage in stages)
    in_t = unit**2 * variance + (steps.REACH * noise.key_switch(config, x.depth) / x.scale) ** 2
    # The ratio and the bound only move the scale of the sine's last roundings, so many requests share one answer.
    variant = Variant(8.0, (), (), asked.variant.doublings, asked.variant.correction)
    scale = 2.0 ** round(math.log2(asked.result.scale * asked.bound * asked.variant.series[1]))
    in_t += _sine_variance(config, variant, asked.end, scale) / (2 * math.pi) ** 2
    return math.sqrt(in_t) * 2.0**asked.variant.ratio


@lru_cache(maxsize=4096)
def _sine_variance(config: CkksConfig, variant: Variant, depth: int, scale: float) -> float:
    """From each rounding on the way to a sine at that depth and scale, and from the cosine's own error."""
    asked = Request(variant, 1.0, config.slots, False, State(depth, scale / variant.series[1]))
    ev = VarianceEvaluator(config)
    x = Tracked(
        State(asked.sine_depth, steps.sine_scale(config, asked.sine_depth)),
        slots=(steps.OVERFLOWS - 0.25) / steps.REACH,
    )
    y = steps.sine(ev, x, asked)
    squares = sum((gain * noise.rounding(config) / state.scale) ** 2 for state, gain in ev.gains(y))
    return float((squares + y.slots**2) @ steps.CHANCES)
