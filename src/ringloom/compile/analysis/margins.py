"""How far beyond the calibration samples a value is expected to stray."""

import math

import torch
from torch import Tensor

ENOUGH_SAMPLES = 8
"""Fewer say little about how far a value spreads."""
# A margin is this many standard deviations of the samples' own extremes.
_DEVIATIONS = 3.5
# A long tail shows in how far this many of the greatest samples exceed the next, and no more than a quarter of all.
_TAIL = 12
# A positive value with a long tail gets a margin by a factor, which is at most this.
_GREATEST_FACTOR = 6.0
# A far reach lies so many scales of the tail beyond the greatest sample, and at most this many times as far out.
_FAR_SCALES = 5.0
_FARTHEST = 16.0
# The least margin, as a share of half the observed width.
_LEAST_MARGIN = 0.2
# The greatest, which a Gaussian does not reach with 100 samples.
_GREATEST_MARGIN = 1.5
# The margin where the samples are too few to show their spread.
_UNDERSAMPLED_MARGIN = 0.6


def widen(lowest: Tensor, highest: Tensor) -> tuple[float, float]:
    """Bounds on a tensor, from its least and its greatest element in each sample.

    A sample's extreme is about Gumbel distributed, with a scale of 0.78 deviations. So a new sample passes the greatest
    of n by k deviations with a chance near exp(−k / 0.78) / n, which is 1 / (90 n) here. A few samples show no spread.
    Where the tail is longer than that, the mean excess of the greatest samples is the better measure of its scale.
    """
    low, high = lowest.min().item(), highest.max().item()
    half = (high - low) / 2
    if len(lowest) < ENOUGH_SAMPLES or half == 0:
        margin = _UNDERSAMPLED_MARGIN * max(half, max(-low, high) / 4)
        return low - margin, high + margin
    below, above = (_margin(side, half) for side in (-lowest, highest))
    if low > 0:
        # Sums of squares and of exponentials have heavier tails, which show in the upper half of their logarithms.
        logs = highest.log()
        spread = ((logs - logs.median()).relu().square().mean() * 2).sqrt().item()
        above = max(above, high * (math.exp(min(2 * spread, math.log(_GREATEST_FACTOR))) - 1))
    return low - below, high + above


def far_reach(sizes: Tensor) -> float:
    """A size that hardly any sample passes, even if the tail is a power law.

    The mean excess of the greatest logarithms is that law's scale (Hill 1975). It is small for a Gaussian.
    """
    top = sizes.topk(min(_TAIL, len(sizes) // 4) + 1).values.log()
    excess = (top[:-1].mean() - top[-1]).nan_to_num(0, 0, 0).item()
    return sizes.max().item() * min(math.exp(_FAR_SCALES * excess), _FARTHEST)


def _margin(extremes: Tensor, half: float) -> float:
    top = extremes.topk(min(_TAIL, len(extremes) // 4) + 1).values
    scale = max(extremes.std().item(), (top[:-1].mean() - top[-1]).item())
    return min(max(_DEVIATIONS * scale, _LEAST_MARGIN * half), _GREATEST_MARGIN * half)


def rounded(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds outward to about four bits of the width, so that a range gives away no sample."""
    high = torch.where(high > low, high, low + 1)
    low = torch.where((low == 0) & (high == 1), -high, low)
    unit = 2 ** ((high - low) / 16).log2().floor()
    return (low / unit).floor() * unit, (high / unit).ceil() * unit
