"""`Variant`: all that one bootstrap may do differently from another under the same primes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ringloom.ckks.encoding import as_numbers
from ringloom.ckks.keys.evaluation import KeyName, small_key, small_keys_fit
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.parameters.released.bootstrap_levels import COSINE_DEGREE
from ringloom.ckks.state import State
from ringloom.support.bits import floor_log2
from ringloom.support.errors import InputError, StateError

CORRECTION_LEVELS = {"none": 0, "cubic": 2, "later": 0}
"""What undoes the sine: nothing, a cubic in the bootstrap, or the polynomial that follows it."""
LEAST_RATIO = 2.5
"""Below it, the sine has turned before a value is far enough past its bound for the guard to see."""
MOST_LAYERS = 8
"""Of one stage. It has twice as many diagonals with each layer."""
_USUAL_STAGES = 3


@dataclass(frozen=True)
class Variant:
    """The message takes 2^-`ratio` of q_0, and `correction` is one of `CORRECTION_LEVELS`.

    `to_coefficients` and `to_slots` have the butterfly layers of each stage of the two transforms, shortest strides
    first. The layers that `to_slots` leaves out run on small keys, as the modulus is raised. The sine takes so many
    `doublings` of an angle, and the bootstrap ends `surplus` levels above its result, on the primes there.
    """

    ratio: float
    to_coefficients: tuple[int, ...]
    to_slots: tuple[int, ...]
    doublings: int = 3
    correction: str = "none"
    surplus: int = 0

    @property
    def angle(self) -> float:
        """Of a value at the bound."""
        return 2 * math.pi * 2.0**-self.ratio

    @property
    def fold(self) -> float:
        """The multiple of the bound at which the sine has gone half round, and gives zero again."""
        return math.pi / self.angle

    @property
    def sine_levels(self) -> int:
        return COSINE_DEGREE.bit_length() + self.doublings

    @property
    def series(self) -> tuple[float, ...]:
        """In powers of the sine, what leaves the bootstrap for a bound of 1. The cubic is exact at the bound."""
        sine = math.sin(self.angle)
        if self.correction == "cubic":
            return 0.0, 1 / self.angle, 0.0, (1 - sine / self.angle) / sine**3
        return 0.0, 1 / (sine if self.correction == "later" else self.angle)

    def response(self, z: Any, sin: Callable[[Any], Any] = np.sin) -> Any:
        """What becomes of values z, in units of the bound, but for noise."""
        sine = sin(z * self.angle)
        return sum(coefficient * sine**power for power, coefficient in enumerate(self.series) if coefficient)

    def changed(self, **fields: Any) -> "Variant":
        """With the fields that are not None. A cubic takes its levels from the surplus, unless that is given too."""
        surplus = self.surplus - min(CORRECTION_LEVELS.get(str(fields.get("correction")), 0), max(self.surplus, 0))
        given = {name: x for name, x in fields.items() if x is not None}
        return replace(replace(self, surplus=surplus), **given)

    def check(self, config: CkksConfig) -> None:
        layers, stages = config.log_n - 1, (*self.to_coefficients, *self.to_slots)
        if not (
            isinstance(self.ratio, int | float)
            and LEAST_RATIO <= self.ratio <= 32
            and all(type(each) is int and each > 0 for each in stages)
            and sum(self.to_coefficients) == layers >= sum(self.to_slots) >= layers - MOST_LAYERS
            and self.doublings in (3, 4)
            and self.correction in CORRECTION_LEVELS
            and self.surplus >= 0
        ):
            raise InputError(
                f"{self} is no bootstrap for {config}. The ratio is from {LEAST_RATIO} to 32, the stages of "
                f"to_coefficients have {layers} layers in all, and those of to_slots up to {MOST_LAYERS} fewer. There "
                f"are 3 or 4 doublings, the correction is one of {tuple(CORRECTION_LEVELS)}, and the surplus is 0 or "
                "more."
            )
        if sum(self.to_slots) < layers and not small_keys_fit(config):
            raise InputError(f"{config} has too few special primes for small keys, so to_slots needs {layers} layers.")


def even_layers(layers: int, stages: int) -> tuple[int, ...]:
    """So many layers in up to so many stages, the longer ones first."""
    stops = [-(-layers * stage // stages) for stage in range(stages + 1)]
    return tuple(stop - start for start, stop in pairwise(stops) if stop > start)


def stages_of(layers: tuple[int, ...], period: int) -> list[range]:
    """The layers of each stage, of which values that repeat every `period` slots need only the first few."""
    bits = floor_log2(period)
    return [range(start, min(stop, bits)) for start, stop in pairwise(accumulate(layers, initial=0)) if start < bits]


def usual_variant(config: CkksConfig, depth: int = 0, has_key: Callable[[KeyName, int], bool] | None = None) -> Variant:
    """That which keeps `config.precision_bits`, for a result at `depth`. Saved keys depend on it, so it stays as it is.

    Keys of file format 4 or earlier have no small ones, and get three full stages. The bootstrap ends at its result
    if the primes down to there are as wide as its own.
    """
    levels, layers = config.bootstrap_levels, config.log_n - 1
    assert levels is not None
    whole, width = even_layers(layers, _USUAL_STAGES), math.log2(config.group(-1))
    end = next((each for each in range(depth) if abs(math.log2(config.group(each)) - width) > 0.01), depth)
    variant = Variant(levels.ratio_bits, whole, whole, levels.doublings, surplus=depth - end)
    last = config.depths[-1]
    if has_key is not None and has_key("from_sparse", last) and not has_key(small_key(0), last):
        return variant
    stages = -config.depths[0] - variant.sine_levels
    # The stage on small keys takes an equal part of the layers.
    small = -(-layers // (stages + 1)) if small_keys_fit(config) else 0
    return replace(variant, to_slots=even_layers(layers - small, stages))


class Request(NamedTuple):
    """What is asked of one bootstrap. It keeps `period` slots: repeated, or if `masked` followed by zeros."""

    variant: Variant
    bound: float
    period: int
    masked: bool
    result: State

    @property
    def end(self) -> int:
        """The depth at which the last step leaves its result."""
        return self.result.depth - self.variant.surplus

    @property
    def sine_depth(self) -> int:
        """That at which the sine begins."""
        return self.end - CORRECTION_LEVELS[self.variant.correction] - self.variant.sine_levels

    @property
    def raised_depth(self) -> int:
        return self.sine_depth - len(stages_of(self.variant.to_slots, self.period))


def request(
    config: CkksConfig,
    variant: Variant,
    x: State,
    bound: float,
    result: State,
    slots: int | None = None,
    length: int | None = None,
) -> Request:
    """Checks the arguments of a bootstrap."""
    variant.check(config)
    magnitude = as_numbers(bound, "The bound's values")
    if magnitude.ndim or magnitude.dtype.kind == "c" or not 2.0**-60 < magnitude < 2.0**100:
        raise InputError(f"bound must be a positive number, at least the largest magnitude, not {bound!r}.")
    if slots is not None and (not isinstance(slots, int) or slots < 1 or config.slots % slots):
        raise InputError(f"slots must be a power of two of at most {config.slots}, not {slots!r}.")
    period, masked = max(slots or config.slots, 2), slots is None and length is not None
    if masked and length is not None:
        # Rounded up to whole stages: only those save a level, and each length has masked diagonals of its own.
        period = next((1 << stop for stop in accumulate(variant.to_slots) if 1 << stop >= length), period)
    asked = Request(variant, float(magnitude), period, masked and period < config.slots, result)
    down, up = (stages_of(layers, period) for layers in (variant.to_coefficients, variant.to_slots))
    if max(map(len, down + up)) > MOST_LAYERS:
        raise InputError(f"A stage of a bootstrap has at most {MOST_LAYERS} layers, and {variant} has more.")
    if (lacking := x.depth + len(down) - config.depths[-1]) > 0:
        raise StateError(f"Under {config}, a bootstrap needs {lacking} more levels than are left. Bootstrap earlier.")
    if (lacking := config.depths[0] - asked.raised_depth) > 0:
        raise StateError(f"Under {config}, {variant} cannot return above depth {result.depth + lacking}.")
    return asked
