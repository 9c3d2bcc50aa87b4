"""Any public linear map between tensors, as a Kronecker product of blocks over groups of axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Entries, Identity, Ones, Sparse

Shape = tuple[int, ...]


class Factor(NamedTuple):
    """A block whose columns are the axes `inputs`, and whose rows are the axes `outputs`, each read row-major."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    block: Block


class Stride(NamedTuple):
    """One step along the output axis `output` moves `step` along the input axis `input`."""

    output: int
    input: int
    step: int


@dataclass(frozen=True, eq=False)
class LinearMap:
    """y[o] = gain · Σ_i Π_f block_f[o restricted to f.outputs, i restricted to f.inputs] · x[i].

    Every axis longer than 1 belongs to exactly one factor, and no axis of length 1 to any. So a batch axis is an
    `Identity` factor of its own, a sum is a `Ones` with no output axes, and a broadcast is one with no input axes.
    `strides` is a hint for layouts, and no part of the meaning: it lists the axes that are walked in even steps.
    """

    input_shape: Shape
    output_shape: Shape
    factors: tuple[Factor, ...]
    gain: float = 1.0
    strides: tuple[Stride, ...] = ()

    @property
    def count(self) -> int:
        """An upper bound on the number of entries, found without listing them."""
        return math.prod(factor.block.count for factor in self.factors)

    @property
    def is_gather(self) -> bool:
        """Whether each output is, up to `gain`, a copy of one input or zero."""
        return all(is_gather(factor.block) for factor in self.factors)

    @property
    def is_broadcast(self) -> bool:
        """Whether the map only makes copies of every input, so that an elementwise function commutes with it."""
        blocks = [factor.block for factor in self.factors]
        copies = all(isinstance(block, Identity | Ones) and is_gather(block) for block in blocks)
        return self.gain == 1 and copies and any(isinstance(block, Ones) for block in blocks)

    @property
    def weighted(self) -> list[Dense | Convolution]:
        """The blocks that hold a layer's weights."""
        return [factor.block for factor in self.factors if isinstance(factor.block, Dense | Convolution)]

    @property
    def has_weights(self) -> bool:
        """Whether it multiplies by anything but its gain and 1, and so takes any further scaling for free."""
        sparse = (factor.block for factor in self.factors if isinstance(factor.block, Sparse))
        return bool(self.weighted) or any((block.values != 1).any() for block in sparse)

    @cached_property
    def energy(self) -> float:
        """The largest sum of squares of a row."""
        squares = (_map_values(factor.block, torch.square) for factor in self.factors)
        sums = (block.apply(torch.ones(1, block.shape[1], dtype=torch.float64)).max().item() for block in squares)
        return self.gain**2 * math.prod(sums)

    def apply(self, x: Tensor) -> Tensor:
        """Maps [*leading, *input_shape] to [*leading, *output_shape], differentiably and in the dtype of `x`."""
        leading = x.shape[: x.dim() - len(self.input_shape)]
        order = [1 + axis for axis in _all_axes([factor.inputs for factor in self.factors], self.input_shape)]
        x = x.reshape(-1, *self.input_shape).permute(0, *order)
        x = x.reshape(-1, *(factor.block.shape[1] for factor in self.factors))
        growth = [factor.block.shape[0] / factor.block.shape[1] for factor in self.factors]
        for index in sorted(range(len(growth)), key=growth.__getitem__):
            block = self.factors[index].block
            if not isinstance(block, Identity):
                x = x.movedim(1 + index, -1)
                x = block.apply(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1).movedim(-1, 1 + index)
        order = _all_axes([factor.outputs for factor in self.factors], self.output_shape)
        x = x.reshape(-1, *(self.output_shape[axis] for axis in order))
        x = x.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
        x = x.reshape((*leading, *self.output_shape))
        return x if self.gain == 1 else x * self.gain

    def apply_broadcast(self, x: Tensor) -> Tensor:
        """The image of a tensor that broadcasts against the input, as one that broadcasts against the output.

        An axis that the map leaves alone, such as the rows of a table, is not written out unless `x` varies along it.
        """
        sizes = (1,) * (len(self.input_shape) - x.dim()) + tuple(x.shape)
        kept = (f for f in self.factors if not isinstance(f.block, Identity) or any(sizes[a] > 1 for a in f.inputs))
        part = self.restricted(tuple(kept))
        return part.apply(x.expand(part.input_shape))

    def restricted(self, factors: tuple[Factor, ...]) -> "LinearMap":
        """The map of only some of its factors. The axes of the others have length 1."""
        before = tuple(size if any(a in f.inputs for f in factors) else 1 for a, size in enumerate(self.input_shape))
        after = tuple(size if any(a in f.outputs for f in factors) else 1 for a, size in enumerate(self.output_shape))
        return LinearMap(before, after, factors, self.gain)

    def entries(self) -> Entries:
        """All entries, with rows and columns as row-major positions in the whole output and input."""
        rows = columns = torch.zeros(1, dtype=torch.int64)
        values = torch.full((1,), self.gain, dtype=torch.float64)
        for factor in self.factors:
            part = factor.block.entries()
            rows = (rows[:, None] + positions(self.output_shape, factor.outputs)[part.rows]).flatten()
            columns = (columns[:, None] + positions(self.input_shape, factor.inputs)[part.columns]).flatten()
            values = (values[:, None] * part.values).flatten()
        return Entries(rows, columns, values)

    def equals(self, other: "LinearMap") -> bool:
        """Whether two maps are the same, factor by factor."""
        own, others = self.to_tensors(), other.to_tensors()
        return own.keys() == others.keys() and all(torch.equal(own[name], others[name]) for name in own)

    def map_values(self, function: Callable[[Tensor], Tensor]) -> "LinearMap":
        """Applies a multiplicative function, such as `abs` or `square`, to every entry."""
        factors = tuple(factor._replace(block=_map_values(factor.block, function)) for factor in self.factors)
        return replace(self, factors=factors, gain=function(torch.tensor(self.gain, dtype=torch.float64)).item())

    def to_tensors(self) -> dict[str, Tensor]:
        """The map as named plain tensors, which `from_tensors` reads."""
        tensors = {
            "input_shape": _to_tensor(self.input_shape),
            "output_shape": _to_tensor(self.output_shape),
            "gain": torch.tensor(self.gain, dtype=torch.float64),
            "strides": _to_tensor(self.strides).reshape(-1, 3),
            "kinds": _to_tensor([get_args(Block).index(type(factor.block)) for factor in self.factors]),
        }
        for index, (inputs, outputs, block) in enumerate(self.factors):
            parts = {field.name: getattr(block, field.name) for field in fields(block)}
            parts |= {"inputs": inputs, "outputs": outputs}
            tensors |= {f"{index}.{name}": _to_tensor(part) for name, part in parts.items() if part is not None}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "LinearMap":
        """Raises `ValueError`, or another error of Python's own, unless the tensors make a map."""

        def read(name: str, as_tensor: bool = False) -> Any:
            tensor = tensors[name]
            if not as_tensor and tensor.dtype != (torch.float64 if name == "gain" else torch.int64):
                raise ValueError(f"its {name} has the wrong type")
            return tensor if as_tensor else tuple(tensor.tolist()) if tensor.dim() else tensor.item()

        factors = []
        for index, number in enumerate(read("kinds")):
            kind = get_args(Block)[number]
            given = [field for field in fields(kind) if f"{index}.{field.name}" in tensors]
            block = kind(**{f.name: read(f"{index}.{f.name}", f.type in (Tensor, Tensor | None)) for f in given})
            factors.append(Factor(read(f"{index}.inputs"), read(f"{index}.outputs"), block))
        strides = tuple(Stride(*stride) for stride in read("strides"))
        linear = cls(read("input_shape"), read("output_shape"), tuple(factors), read("gain"), strides)
        if not linear._is_sound():
            raise ValueError("the parts of its linear map do not fit together")
        return linear

    def _is_sound(self) -> bool:
        for side, shape in enumerate((self.output_shape, self.input_shape)):
            groups = [factor.inputs if side else factor.outputs for factor in self.factors]
            if min(shape, default=1) < 1 or sorted(_all_axes(groups, shape)) != list(range(len(shape))):
                return False
            sizes = [math.prod(shape[axis] for axis in axes) for axes in groups]
            if sizes != [factor.block.shape[side] for factor in self.factors]:
                return False
        return math.isfinite(self.gain) and all(_is_sound(factor.block) for factor in self.factors)


def positions(shape: Shape, axes: Sequence[int]) -> Tensor:
    """The row-major position in `shape` of each index of `axes`, the other axes being at zero."""
    result = torch.zeros(1, dtype=torch.int64)
    for axis in axes:
        result = (result[:, None] + torch.arange(shape[axis]) * math.prod(shape[axis + 1 :])).flatten()
    return result


def _all_axes(groups: Sequence[tuple[int, ...]], shape: Shape) -> list[int]:
    return [axis for group in groups for axis in group] + [axis for axis, size in enumerate(shape) if size == 1]


def _to_tensor(part: object) -> Tensor:
    return part.contiguous() if isinstance(part, Tensor) else torch.tensor(part, dtype=torch.int64)


def is_gather(block: Block) -> bool:
    if isinstance(block, Sparse):
        return bool((block.values == 1).all()) and len(block.rows.unique()) == block.count
    return isinstance(block, Identity) or (isinstance(block, Ones) and block.columns == 1)


def _is_sound(block: Block) -> bool:
    def is_real(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and bool(tensor.isfinite().all())

    if isinstance(block, Identity | Ones):
        return True
    if isinstance(block, Sparse):
        return is_real(block.values) and all(
            (index.dtype, index.shape, block.values.dtype) == (torch.int64, (block.values.numel(),), torch.float64)
            and index.shape == block.values.shape
            and bool(((index >= 0) & (index < size)).all())
            for index, size in zip((block.rows, block.columns), block.shape, strict=True)
        )
    weights, sizes = block.weights, block.shape
    if isinstance(block, Convolution):
        settings, sizes = (*block.size, *block.stride, *block.dilation), (len(weights), block.input_shape[0])
        if (
            (len(block.size), len(block.stride), len(block.dilation), len(block.padding)) != (2, 2, 2, 2)
            or min(*settings, *block.output_shape, *weights.shape, block.groups, 1 + min(block.padding)) < 1
            or max(*settings, *block.padding) >= 2**31
            or len(weights) % block.groups
        ):
            return False
    scales = zip((block.row_scale, block.column_scale), sizes, strict=True)
    return (
        weights.dim() == (2 if isinstance(block, Dense) else 4)
        and is_real(weights)
        and all(scale is None or (scale.shape == (size,) and is_real(scale)) for scale, size in scales)
    )


def _map_values(block: Block, function: Callable[[Tensor], Tensor]) -> Block:
    if isinstance(block, Dense | Convolution):
        rows, columns = (None if scale is None else function(scale) for scale in (block.row_scale, block.column_scale))
        return replace(block.with_weights(function(block.weights.double())), row_scale=rows, column_scale=columns)
    return replace(block, values=function(block.values)) if isinstance(block, Sparse) else block
