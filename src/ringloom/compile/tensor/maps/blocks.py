"""The matrices that a `LinearMap` is a Kronecker product of. Each kind keeps its structure and can list its entries."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Entries(NamedTuple):
    """The nonzero entries of a matrix: int64 rows and columns and float64 values. No position occurs twice."""

    rows: Tensor
    columns: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class Identity:
    """Keeps `size` values in their row-major order, whatever axes they are split into on either side."""

    size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def count(self) -> int:
        return self.size

    def entries(self) -> Entries:
        index = torch.arange(self.size)
        return Entries(index, index, torch.ones(self.size, dtype=torch.float64))

    def apply(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True, eq=False)
class Ones:
    """A matrix of ones: a sum when it has one row, a broadcast when it has one column."""

    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def count(self) -> int:
        return self.rows * self.columns

    def entries(self) -> Entries:
        index = torch.arange(self.count)
        return Entries(index // self.columns, index % self.columns, torch.ones(self.count, dtype=torch.float64))

    def apply(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True).expand(-1, self.rows)


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix of shape [rows, columns] in any floating type, times a float64 factor for each row and each column.

    The factors stand apart, so that scaling neither rounds the weights nor copies them.
    """

    matrix: Tensor
    row_scale: Tensor | None = None
    column_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def count(self) -> int:
        return self.matrix.numel()

    @property
    def weights(self) -> Tensor:
        """Without the factors of rows and columns, which are never zero."""
        return self.matrix

    def with_weights(self, weights: Tensor) -> "Dense":
        return replace(self, matrix=weights)

    def scaled(self) -> Tensor:
        """The whole matrix, in float64."""
        return _times(_times(self.matrix.double(), self.row_scale, 0), self.column_scale, 1)

    def entries(self) -> Entries:
        matrix = self.scaled()
        rows, columns = matrix.nonzero(as_tuple=True)
        return Entries(rows, columns, matrix[rows, columns])

    def apply(self, x: Tensor) -> Tensor:
        if self.column_scale is not None and len(x) > len(self.matrix):
            # The matrix is then the smaller of the two to scale.
            return x @ self.scaled().to(x.dtype).T
        return _times(_times(x, self.column_scale, 1) @ self.matrix.to(x.dtype).T, self.row_scale, 1)


@dataclass(frozen=True, eq=False)
class Sparse:
    """A matrix given by its entries: gathers, slices, padding, pooling along an axis, and products of other blocks."""

    shape: tuple[int, int]
    rows: Tensor
    columns: Tensor
    values: Tensor

    @property
    def count(self) -> int:
        return len(self.values)

    def entries(self) -> Entries:
        return Entries(self.rows, self.columns, self.values)

    @cached_property
    def _matrix(self) -> Tensor:
        index = torch.stack([self.rows, self.columns])
        return torch.sparse_coo_tensor(index, self.values, self.shape, check_invariants=True).coalesce()

    @cached_property
    def _corner(self) -> tuple[int, int] | None:
        """The first row and column, if the entries run down one diagonal as a slice's, padding's or scaling's do."""
        is_run = self.count and bool(((self.rows.diff() == 1) & (self.columns.diff() == 1)).all())
        return (int(self.rows[0]), int(self.columns[0])) if is_run else None

    def apply(self, x: Tensor) -> Tensor:
        if self._corner is not None:
            row, column = self._corner
            terms = x.narrow(1, column, self.count) * self.values.to(x.dtype)
            below = self.shape[0] - row - self.count
            return torch.constant_pad_nd(terms, (row, below)) if row or below else terms
        if self.count > 4 * max(self.shape):
            return torch.sparse.mm(self._matrix.to(x.dtype), x.T).T
        terms = x.gather(1, self.columns.expand(len(x), -1)) * self.values.to(x.dtype)
        return x.new_zeros(len(x), self.shape[0]).scatter_add_(1, self.rows.expand_as(terms), terms)


@dataclass(frozen=True, eq=False)
class Convolution:
    """`torch.conv2d` with zero padding, from (channels, *size) to `output_shape`. A 1-D convolution has height 1.

    As in `Dense`, factors stand apart from the weights: one for each output channel and each input channel.
    """

    weight: Tensor
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    row_scale: Tensor | None = None
    column_scale: Tensor | None = None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (self.weight.shape[1] * self.groups, *self.size)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        height, width = (
            (self.size[i] + 2 * self.padding[i] - self.dilation[i] * (self.weight.shape[2 + i] - 1) - 1)
            // self.stride[i]
            + 1
            for i in range(2)
        )
        return self.weight.shape[0], height, width

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.output_shape), math.prod(self.input_shape)

    @property
    def count(self) -> int:
        return self.shape[0] * self.weight[0].numel()

    @property
    def weights(self) -> Tensor:
        return self.weight

    def with_weights(self, weights: Tensor) -> "Convolution":
        return replace(self, weight=weights)

    def scaled(self) -> Tensor:
        """The whole kernel, in float64."""
        weight = _times(self.weight.double(), self.row_scale, 0)
        return weight if self.column_scale is None else weight * self.column_scale[self.sources()][:, :, None, None]

    def sources(self) -> Tensor:
        """[output channels, channels of a group]: the input channels that each output channel reads."""
        channels, per_group = self.weight.shape[:2]
        return torch.arange(channels)[:, None] // (channels // self.groups) * per_group + torch.arange(per_group)

    def taps(self, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Every (output, tap, input) along a spatial axis whose input lies inside the image."""
        outputs = torch.arange(self.output_shape[1 + axis])[:, None] * self.stride[axis]
        inputs = outputs + torch.arange(self.weight.shape[2 + axis]) * self.dilation[axis] - self.padding[axis]
        output, tap = ((inputs >= 0) & (inputs < self.size[axis])).nonzero(as_tuple=True)
        return output, tap, inputs[output, tap]

    def entries(self) -> Entries:
        channels, height, width = self.output_shape
        (row_y, tap_y, column_y), (row_x, tap_x, column_x) = self.taps(0), self.taps(1)
        to, source = torch.arange(channels)[:, None, None], self.sources()[:, :, None]
        values = self.scaled().flatten(2)[:, :, (tap_y[:, None] * self.weight.shape[3] + tap_x).flatten()]
        rows = (to * height * width + (row_y[:, None] * width + row_x).flatten()).expand_as(values).flatten()
        columns = (source * math.prod(self.size) + (column_y[:, None] * self.size[1] + column_x).flatten()).flatten()
        values = values.flatten()
        kept = values != 0
        return Entries(rows, columns, values) if kept.all() else Entries(rows[kept], columns[kept], values[kept])

    def apply(self, x: Tensor) -> Tensor:
        images = _times(x.reshape(-1, *self.input_shape), self.column_scale, 1)
        weight = self.weight.to(x.dtype)
        y = torch.conv2d(images, weight, None, self.stride, self.padding, self.dilation, self.groups)
        return _times(y, self.row_scale, 1).flatten(1)


def _times(x: Tensor, scale: Tensor | None, axis: int) -> Tensor:
    return x if scale is None else x * scale.to(x.dtype).reshape(-1, *[1] * (x.dim() - axis - 1))


# Each has `shape`, `count` (at least the number of entries), `entries()`, and `apply` from [n, columns] to [n, rows].
Block = Identity | Ones | Dense | Sparse | Convolution
