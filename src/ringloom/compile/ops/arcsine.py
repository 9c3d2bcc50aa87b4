"""Composes the arcsine into the polynomial that follows a bootstrap, which then need not undo its sine.

Such a bootstrap gives u = sin(θ·x) / sin θ, for x in [−1, 1]. The polynomial p becomes the series of p's own degree
that is nearest to p(arcsin(u·sin θ) / θ), so the correction takes no level and no product, as in RBOOT.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ringloom.compile.tensor import chebyshev


@lru_cache(maxsize=1024)
def composed(coefficients: tuple[float, ...], angle: float) -> Tensor:
    """An odd or even series stays so."""
    u = chebyshev.nodes(4 * len(coefficients) + 32)
    series = 2 * chebyshev.moments(_series(coefficients)((u * math.sin(angle)).asin() / angle), len(coefficients))
    series[0] /= 2
    for parity in range(2):
        series[parity::2] *= any(coefficients[parity::2])
    return series


def departure(coefficients: tuple[float, ...], angle: float) -> float:
    """The largest difference between the polynomial of x and the composed series of u."""
    x = chebyshev.nodes(4 * len(coefficients) + 32)
    u = (x * angle).sin() / math.sin(angle)
    return float((chebyshev.Series(composed(coefficients, angle))(u) - _series(coefficients)(x)).abs().max())


@lru_cache(maxsize=16)
def _series(coefficients: tuple[float, ...]) -> chebyshev.Series:
    return chebyshev.Series(torch.tensor(coefficients, dtype=torch.float64))
