"""Chebyshev series on [−1, 1]: their values at a cost that does not grow with the degree, and weighted fits."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

# Rounds of reweighting towards the minimax fit. It converges slowly, so the first few gain the most.
_LAWSON_ROUNDS = 8
# A long series is evaluated from a table of cubics, which errs by (π·k / cells)⁴ / 384 of a term c_k·T_k.
# This many cells for each degree make that 1e-9 for the highest term.
_CELLS_PER_DEGREE = 128
# This many in all make it float64's own error for the lowest terms.
_LEAST_CELLS = 2**13
# So many values and their temporaries stay in a core's cache.
_PIECE = 2**15


def nodes(count: int) -> Tensor:
    """cos(π (j + ½) / count), from 1 down to −1."""
    return torch.cos((torch.arange(count, dtype=torch.float64) + 0.5) * (math.pi / count))


def angles(x: Tensor) -> Tensor:
    """arccos of the nearest number in [−1, 1]. NumPy's is four times as fast as PyTorch's."""
    result = x.detach().clamp(-1, 1).nan_to_num_()
    np.arccos(result.numpy(), out=result.numpy())
    return result


def moments(values: Tensor, count: int) -> Tensor:
    """The mean of values · T_k over the nodes, for each k below `count`."""
    size = len(values)
    turn = torch.exp(torch.arange(count, dtype=torch.float64) * (-0.5j * math.pi / size))
    return (torch.fft.rfft(values, 2 * size)[:count] * turn).real / size


def at_nodes(coefficients: Tensor, count: int) -> Tensor:
    turn = torch.exp(torch.arange(len(coefficients), dtype=torch.float64) * (-0.5j * math.pi / count))
    return torch.fft.fft(coefficients * turn, 2 * count)[:count].real


def least_squares(values: Tensor, weights: Tensor, degree: int) -> Tensor:
    """The series that minimises Σ weights · (p − values)² over the nodes. T_i T_j = (T_{i+j} + T_{|i−j|}) / 2."""
    weights = weights / weights.mean() + 1e-11
    sums = moments(weights, 2 * degree + 1) / 2
    mirrored = torch.cat([sums[1 : degree + 1].flip(0), sums[: degree + 1]])
    factor = torch.linalg.cholesky(mirrored.unfold(0, degree + 1, 1).flip(0).add_(sums.unfold(0, degree + 1, 1)))
    series = torch.zeros(degree + 1, dtype=torch.float64)
    # The second round solves for what rounding left of the first, as the weights may span many orders of magnitude.
    for _ in range(2):
        residual = moments(weights * (values - at_nodes(series, len(values))), degree + 1)
        series = series + torch.cholesky_solve(residual[:, None], factor)[:, 0]
    return series


def minimax(values: Tensor, importance: Tensor, degree: int) -> Tensor:
    """Nearly minimises the largest importance · |p − values|, by Lawson's reweighting of least squares.

    The number of values and degree + 1 are powers of two.
    """
    weights, best, least = importance**2, values.new_zeros(1), math.inf
    for _ in range(_LAWSON_ROUNDS):
        series = least_squares(values, weights, degree)
        error = (at_nodes(series, len(values)) - values).abs() * importance
        if error.max() < least:
            best, least = series, error.max().item()
        # The envelope, not the error itself, so that no weight dies at a zero that later moves.
        reach = max(1, len(values) // (4 * degree + 4))
        envelope = error.reshape(-1, reach).amax(1).repeat_interleave(reach)
        weights = weights * (envelope / envelope.max().clamp_min(1e-300) + 1e-3) ** 1.5
    return best


class Series:
    """Σ c_k · T_k(x) as a differentiable function of a tensor. It is read from a table of cubics over arccos x."""

    def __init__(self, coefficients: Tensor) -> None:
        self.coefficients = coefficients
        self._cells = max(_LEAST_CELLS, _CELLS_PER_DEGREE * len(coefficients))

    @cached_property
    def _table(self) -> tuple[Tensor, ...]:
        """For each cell, the cubic with the series' values and slopes at both ends, highest power first."""
        values = torch.fft.rfft(self.coefficients, 2 * self._cells).real
        weighted = self.coefficients * torch.arange(len(self.coefficients))
        slopes = torch.fft.rfft(weighted, 2 * self._cells).imag * (math.pi / self._cells)
        rise, left, right = values.diff(), slopes[:-1], slopes[1:]
        return left + right - 2 * rise, 3 * rise - 2 * left - right, left.clone(), values[:-1].clone()

    @cached_property
    def derivative(self) -> "Series":
        return Series(torch.from_numpy(chebyshev.chebder(self.coefficients.numpy())))

    def __call__(self, x: Tensor) -> Tensor:
        return _Differentiable.apply(x, self) if x.requires_grad else self.values(x)

    def values(self, x: Tensor) -> Tensor:
        if len(self.coefficients) <= 4:
            return self._exactly(x)
        if x.numel() > _PIECE:
            result = x.new_empty(x.shape, dtype=torch.float64)
            for piece, part in zip(x.flatten().split(_PIECE), result.view(-1).split(_PIECE), strict=True):
                part.copy_(self.values(piece))
            return result
        place = angles(x).mul_(self._cells / math.pi)
        start = place.floor().clamp_max_(self._cells - 1)
        place, cell = place.sub_(start), start.int().flatten()
        result, *columns = (column.index_select(0, cell).view(x.shape) for column in self._table)
        for column in columns:
            result = column.addcmul_(result, place)
        if x.numel() and not -1 <= x.min() <= x.max() <= 1:
            outside = ~(x.abs() <= 1)
            result[outside] = self._exactly(x[outside])
        return result

    def _exactly(self, x: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return torch.as_tensor(chebyshev.chebval(x.detach().numpy(), self.coefficients.numpy()))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, series: Series) -> Tensor:
        context.save_for_backward(x)
        context.series = series
        return series.values(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.series.derivative.values(context.saved_tensors[0]), None
