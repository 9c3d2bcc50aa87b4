"""How far beyond the calibration samples a value is expected to stray."""

import math

from torch import Tensor

ENOUGH_SAMPLES = 8
"""Fewer say little about how far a value spreads."""
# A margin is this many standard deviations of the samples' own extremes.
_DEVIATIONS = 3.5
# A positive value with a long tail gets a margin by a factor, which is at most this.
_GREATEST_FACTOR = 6.0
# The least margin, as a share of half the observed width.
_LEAST_MARGIN = 0.2
# The margin where the samples are too few to show their spread.
_UNDERSAMPLED_MARGIN = 0.6


def widen(lowest: Tensor, highest: Tensor) -> tuple[float, float]:
    """Bounds on a tensor, from its least and its greatest element in each sample.

    A sample's extreme is about Gumbel distributed, with a scale of 0.78 deviations. So a new sample passes the greatest
    of n by k deviations with a chance near exp(−k / 0.78) / n, which is 1 / (90 n) here. A few samples show no spread.
    """
    low, high = lowest.min().item(), highest.max().item()
    half = (high - low) / 2
    if len(lowest) < ENOUGH_SAMPLES or half == 0:
        margin = _UNDERSAMPLED_MARGIN * max(half, max(-low, high) / 4)
        return low - margin, high + margin
    below, above = (min(max(_DEVIATIONS * side.std().item(), _LEAST_MARGIN * half), half) for side in (lowest, highest))
    if low > 0:
        # Sums of squares and of exponentials have heavier tails, which show in their logarithms.
        above = max(above, high * (min(math.exp(2 * highest.log().std().item()), _GREATEST_FACTOR) - 1))
    return low - below, high + above
