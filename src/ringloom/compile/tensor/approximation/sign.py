"""The step function as a chain of minimax polynomials (Lee, Lee, No and Kim 2021)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

# Each stage leaves this much of [−1, 1] free for noise.
_HEADROOM = 0.99
# Each degree is 2^k - 1, the highest that k levels allow. A widening stage moves values away from zero.
_WIDENING_DEGREE = 15
# The last stage brings them to ±1, with the first of these degrees that is precise enough.
_CLOSING_DEGREES = (3, 7, 15, 31)
_LARGEST_MARGIN = (1 - _HEADROOM) / 2

DECIDED = 0.62
"""In a watched step, the last stage is right for an operand of this size or more. The guard flags a smaller one."""
CLEARED = (0.9 - _LARGEST_MARGIN, _HEADROOM + _LARGEST_MARGIN)
"""The sizes that this operand has outside the gap, noise included."""


class SignStage(NamedTuple):
    """A Chebyshev series, and the error that its input may have. Without that `margin`, it is nowhere flat."""

    coefficients: Tensor
    margin: float | None = None


@lru_cache(maxsize=256)
def step_stages(gap: float, error: float) -> tuple[SignStage, ...]:
    """Stages that together are within `error` of 1 on [gap, 1] and of 0 on [−1, −gap], and in between inside.

    Each stage is fitted on a smaller gap than it is given, and the difference is its margin.
    """
    stages: list[SignStage] = []
    while True:
        margin = min(gap / (4 if stages else 2), _LARGEST_MARGIN)
        for degree in _CLOSING_DEGREES:
            # Far from closing, a higher degree is no help; close to it, one is ill-conditioned and needless.
            if degree * gap < 1:
                continue
            stage, reached = _closing(gap, margin, degree)
            if reached <= error:
                return (*stages, stage)
            if reached < 5e-4:
                break
        stage, gap = _widening(gap, margin, _WIDENING_DEGREE if gap < 0.3 else 7)
        stages.append(stage)
        if gap > 0.97:
            # Past this the margins undo what a stage gains, so the best closing stage has to do.
            return (*stages, _closing(0.9 + _LARGEST_MARGIN, _LARGEST_MARGIN, 15)[0])


@lru_cache(maxsize=256)
def watched_stages(gap: float, error: float) -> tuple[SignStage, ...]:
    """As `step_stages`, but the operand of the last stage tells whether the step is decided.

    Outside the gap it lies in `CLEARED`, and the last stage is right from `DECIDED` on. So a bounded function of it can
    flag every blend of the two sides, and nothing outside the gap.
    """
    stages: list[SignStage] = []
    cleared = CLEARED[0] + _LARGEST_MARGIN
    while gap < cleared:
        # Half the usual margins win back a level of those that the watch takes.
        margin = min(gap / (8 if stages else 4), _LARGEST_MARGIN)
        for degree in (3, 7, _WIDENING_DEGREE):
            stage, widened = _widening(gap, margin, degree)
            if widened >= cleared:
                break
        stages.append(stage)
        gap = widened
    for degree in _CLOSING_DEGREES:
        stage, reached = _closing(DECIDED, _LARGEST_MARGIN, degree)
        if reached <= error:
            break
    return (*stages, stage)


@lru_cache(maxsize=64)
def steepening_stages(degrees: tuple[int, ...], gap: float) -> tuple[SignStage, ...]:
    """Stages of these degrees that move [gap, 1] as far from zero as they can."""
    stages = []
    for degree in degrees:
        stage, gap = _widening(gap, 0.0, degree)
        stages.append(SignStage(stage.coefficients))
    return tuple(stages)


def _widening(gap: float, margin: float, degree: int) -> tuple[SignStage, float]:
    """A stage that moves values away from zero, and the gap that it leaves."""
    series, deviation = _closest_to_one(gap - margin, degree)
    stage = SignStage(torch.from_numpy(series * _HEADROOM / (1 + deviation)), margin)
    return stage, _HEADROOM * (1 - deviation) / (1 + deviation)


def _closing(gap: float, margin: float, degree: int) -> tuple[SignStage, float]:
    """A stage that brings values to 0 and 1, and its error."""
    series, deviation = _closest_to_one(gap - margin, degree)
    series = series / 2
    series[0] = 0.5
    return SignStage(torch.from_numpy(series), margin), deviation / 2


def _closest_to_one(gap: float, degree: int) -> tuple[np.ndarray, float]:
    """The odd polynomial nearest to 1 on [gap, 1], by Remez's exchange, and its largest deviation."""
    count = (degree + 1) // 2
    points = np.sqrt(gap**2 + (1 - gap**2) * (1 - np.cos(np.pi * np.arange(count + 1) / count)) / 2)
    series, deviation = np.zeros(degree + 1), 1.0
    for _ in range(40):
        system = np.column_stack([chebyshev.chebvander(points, degree)[:, 1::2], (-1.0) ** np.arange(count + 1)])
        solution = np.linalg.solve(system, np.ones(count + 1))
        series[1::2] = solution[:-1]
        roots = chebyshev.chebroots(chebyshev.chebder(series))
        inner = np.sort([root.real for root in roots if abs(root.imag) < 1e-9 and gap < root.real < 1])
        points = np.concatenate([[gap], inner, [1.0]])
        deviation = float(np.abs(chebyshev.chebval(points, series) - 1).max())
        if len(inner) != count - 1 or deviation - abs(solution[-1]) < 1e-4 * min(deviation, 1 - deviation):
            break
    return series, deviation
