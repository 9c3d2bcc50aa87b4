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


class SignStage(NamedTuple):
    """A Chebyshev series, and the error that its input may have."""

    coefficients: Tensor
    margin: float


@lru_cache(maxsize=256)
def step_stages(gap: float, error: float) -> tuple[SignStage, ...]:
    """Stages that together are within `error` of 1 on [gap, 1] and of 0 on [−1, −gap], and in between inside.

    Each stage is fitted on a smaller gap than it is given, and the difference is its margin.
    """
    stages: list[SignStage] = []
    while True:
        margin = min(gap / (4 if stages else 2), (1 - _HEADROOM) / 2)
        for degree in _CLOSING_DEGREES:
            # Far from closing, a higher degree is no help; close to it, one is ill-conditioned and needless.
            if degree * gap < 1:
                continue
            series, deviation = _closest_to_one(gap - margin, degree)
            if deviation <= 2 * error:
                series = series / 2
                series[0] = 0.5
                return (*stages, SignStage(torch.from_numpy(series), margin))
            if deviation < 1e-3:
                break
        series, deviation = _closest_to_one(gap - margin, _WIDENING_DEGREE if gap < 0.3 else 7)
        stages.append(SignStage(torch.from_numpy(series * _HEADROOM / (1 + deviation)), margin))
        gap = _HEADROOM * (1 - deviation) / (1 + deviation)
        if gap > 0.97:
            # Past this the margins undo what a stage gains, so the best closing stage has to do.
            series = _closest_to_one(0.9, 15)[0] / 2
            series[0] = 0.5
            return (*stages, SignStage(torch.from_numpy(series), (1 - _HEADROOM) / 2))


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
