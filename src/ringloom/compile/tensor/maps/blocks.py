"""The matrices that a `LinearMap` is a Kronecker product of. Each kind keeps its structure and can list its entries."""

import math
from dataclasses import dataclass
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
    """A float64 matrix of shape [rows, columns]."""

    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def count(self) -> int:
        return self.matrix.numel()

    def entries(self) -> Entries:
        rows, columns = self.matrix.nonzero(as_tuple=True)
        return Entries(rows, columns, self.matrix[rows, columns])

    def apply(self, x: Tensor) -> Tensor:
        return x @ self.matrix.to(x.dtype).T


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

    def apply(self, x: Tensor) -> Tensor:
        if self.count > 4 * max(self.shape):
            return torch.sparse.mm(self._matrix.to(x.dtype), x.T).T
        terms = x.index_select(1, self.columns) * self.values.to(x.dtype)
        return x.new_zeros(len(x), self.shape[0]).index_add(1, self.rows, terms)


@dataclass(frozen=True, eq=False)
class Convolution:
    """`torch.conv2d` with zero padding, from (channels, *size) to `output_shape`. A 1-D convolution has height 1."""

    weight: Tensor
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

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

    def _taps(self, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Every (output, tap, input) along a spatial axis whose input lies inside the image."""
        outputs = torch.arange(self.output_shape[1 + axis])[:, None] * self.stride[axis]
        inputs = outputs + torch.arange(self.weight.shape[2 + axis]) * self.dilation[axis] - self.padding[axis]
        output, tap = ((inputs >= 0) & (inputs < self.size[axis])).nonzero(as_tuple=True)
        return output, tap, inputs[output, tap]

    def entries(self) -> Entries:
        channels, height, width = self.output_shape
        (row_y, tap_y, column_y), (row_x, tap_x, column_x) = self._taps(0), self._taps(1)
        per_group = self.weight.shape[1]
        to = torch.arange(channels)[:, None, None]
        source = to // (channels // self.groups) * per_group + torch.arange(per_group)[:, None]
        values = self.weight.flatten(2)[:, :, (tap_y[:, None] * self.weight.shape[3] + tap_x).flatten()]
        rows = (to * height * width + (row_y[:, None] * width + row_x).flatten()).expand_as(values).flatten()
        columns = (source * math.prod(self.size) + (column_y[:, None] * self.size[1] + column_x).flatten()).flatten()
        values = values.flatten()
        kept = values != 0
        return Entries(rows, columns, values) if kept.all() else Entries(rows[kept], columns[kept], values[kept])

    def apply(self, x: Tensor) -> Tensor:
        images, weight = x.reshape(-1, *self.input_shape), self.weight.to(x.dtype)
        return torch.conv2d(images, weight, None, self.stride, self.padding, self.dilation, self.groups).flatten(1)


# Each has `shape`, `count` (at least the number of entries), `entries()`, and `apply` from [n, columns] to [n, rows].
Block = Identity | Ones | Dense | Sparse | Convolution
