"""Products of linear maps, which keep as much of the factors' structure as they can."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Entries, Identity, Sparse
from ringloom.compile.tensor.maps.constructors import compact, diagonal_map, make_map, matrix_block
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Shape, Stride


class FactorGroup(NamedTuple):
    """The factors of two maps that share axes of the tensor between them, directly or through each other."""

    first: list[Factor]
    second: list[Factor]

    def relabelled(self) -> list[Factor] | None:
        """The product, if one side only renames the other's axes."""
        if not self.first or not self.second:
            return self.first + self.second
        if len(self.first) == 1 and all(isinstance(factor.block, Identity) for factor in self.second):
            outputs = _rename(self.first[0].outputs, {factor.inputs: factor.outputs for factor in self.second})
            if outputs is not None:
                return [self.first[0]._replace(outputs=outputs)]
        if len(self.second) == 1 and all(isinstance(factor.block, Identity) for factor in self.first):
            inputs = _rename(self.second[0].inputs, {factor.outputs: factor.inputs for factor in self.first})
            if inputs is not None:
                return [self.second[0]._replace(inputs=inputs)]
        return None

    def terms(self) -> int:
        """About how many products of two entries the multiplication takes."""
        middle = math.prod(factor.block.shape[0] for factor in self.first)
        return math.prod(factor.block.count for factor in self.first + self.second) // middle


def _rename(axes: Shape, runs: dict[Shape, Shape]) -> Shape | None:
    renamed: Shape = ()
    while axes:
        run = next((run for run in runs if axes[: len(run)] == run), None)
        if run is None:
            return None
        renamed, axes = renamed + runs[run], axes[len(run) :]
    return renamed


def groups(first: LinearMap, second: LinearMap) -> list[FactorGroup]:
    found = [FactorGroup([factor], []) for factor in first.factors]
    for factor in second.factors:
        shares = [any(set(factor.inputs) & set(other.outputs) for other in group.first) for group in found]
        met = [group for group, shared in zip(found, shares, strict=True) if shared]
        found = [group for group, shared in zip(found, shares, strict=True) if not shared]
        found.append(FactorGroup([f for g in met for f in g.first], [f for g in met for f in g.second] + [factor]))
    return found


def compose(first: LinearMap, second: LinearMap) -> LinearMap:
    """The map x ↦ second(first(x))."""
    factors = [
        f for group in groups(first, second) for f in group.relabelled() or [_product(group, first.output_shape)]
    ]
    inner = {stride.output: stride for stride in _walks(first)}
    hinted = {stride.output for stride in second.strides}
    strides = [
        Stride(output, inner[middle].input, step * inner[middle].step)
        for output, middle, step in _walks(second)
        if middle in inner and (output in hinted or inner[middle] in first.strides)
    ]
    return make_map(first.input_shape, second.output_shape, factors, first.gain * second.gain, strides)


def _walks(linear: LinearMap) -> list[Stride]:
    kept = [f for f in linear.factors if isinstance(f.block, Identity) and len(f.inputs) == len(f.outputs) == 1]
    return [*linear.strides, *(Stride(factor.outputs[0], factor.inputs[0], 1) for factor in kept)]


def _product(group: FactorGroup, middle: Shape) -> Factor:
    from scipy.sparse import csr_array

    def matrix(factors: Sequence[Factor]) -> csr_array:
        rows, columns, values = _kronecker([factor.block for factor in factors])
        height, width = (math.prod(factor.block.shape[side] for factor in factors) for side in (0, 1))
        return csr_array((values.numpy(), (rows.numpy(), columns.numpy())), shape=(height, width))

    first = sorted(group.first, key=lambda factor: factor.inputs)
    second = sorted(group.second, key=lambda factor: factor.outputs)
    given, taken = [a for f in first for a in f.outputs], [a for f in second for a in f.inputs]
    sizes = [middle[axis] for axis in given]
    order = torch.arange(math.prod(sizes)).reshape(sizes).permute([given.index(axis) for axis in taken]).flatten()
    left, right = matrix(second), matrix(first)[order.numpy()]
    block: Block
    if 4 * left.nnz > math.prod(left.shape) and 4 * right.nnz > math.prod(right.shape):
        block = matrix_block(torch.from_numpy(left.toarray() @ right.toarray()))
    elif 2 * (product := (left @ right).tocoo()).nnz > math.prod(product.shape):
        block = Dense(torch.from_numpy(product.toarray()))
    else:
        rows, columns = (torch.from_numpy(index).long() for index in product.coords)
        block = Sparse((left.shape[0], right.shape[1]), rows, columns, torch.from_numpy(product.data))
    return Factor(tuple(a for f in first for a in f.inputs), tuple(a for f in second for a in f.outputs), block)


def _kronecker(blocks: Sequence[Block]) -> Entries:
    axes = [(axis,) for axis in range(len(blocks))]
    after, before = zip(*(block.shape for block in blocks), strict=True)
    return LinearMap(before, after, tuple(map(Factor, axes, axes, blocks))).entries()


def scale_outputs(linear: LinearMap, scale: Tensor) -> LinearMap:
    """The map x ↦ scale · linear(x), for a tensor that broadcasts against the output."""
    return _scale_within(linear, scale, outputs=True) or compose(linear, diagonal_map(linear.output_shape, scale))


def scale_inputs(linear: LinearMap, scale: Tensor) -> LinearMap:
    """The map x ↦ linear(scale · x), for a tensor that broadcasts against the input."""
    return _scale_within(linear, scale, outputs=False) or compose(diagonal_map(linear.input_shape, scale), linear)


def scales_in_place(linear: LinearMap, scale: Tensor, outputs: bool) -> bool:
    """Whether scaling the inputs or the outputs changes only the weights of a map, and none of its structure."""
    return _scale_within(linear, scale, outputs) is not None


def _scale_block(block: Dense | Convolution, scale: Tensor, outputs: bool) -> Dense | Convolution:
    """A factor of zero goes into the weights, where packing looks for zeros."""
    if not (kept := scale != 0).all():
        mask = kept[:, None] if outputs else kept[block.sources()] if isinstance(block, Convolution) else kept
        block = block.with_weights(block.weights * (mask if isinstance(block, Dense) else mask[..., None, None]))
    known = block.row_scale if outputs else block.column_scale
    scale = scale.where(kept, 1.0)
    scale = scale if known is None else known * scale
    return replace(block, row_scale=scale) if outputs else replace(block, column_scale=scale)


def _scale_within(linear: LinearMap, scale: Tensor, outputs: bool) -> LinearMap | None:
    """Scales the weights of one dense block or convolution, if the scale varies along nothing else."""
    if scale.numel() == 1:
        return replace(linear, gain=linear.gain * scale.item())
    shape = linear.output_shape if outputs else linear.input_shape
    scale = scale.reshape((1,) * (len(shape) - scale.dim()) + tuple(scale.shape))
    for index, factor in enumerate(linear.factors):
        axes, block = factor.outputs if outputs else factor.inputs, factor.block
        others = [axis for axis in range(len(shape)) if axis not in axes]
        if not isinstance(block, Dense | Convolution) or any(scale.shape[axis] > 1 for axis in others):
            continue
        vector = scale.permute(*others, *axes).expand(*[1] * len(others), *(shape[a] for a in axes)).flatten()
        if isinstance(block, Convolution):
            count = (block.output_shape if outputs else block.input_shape)[0]
            channels = compact(vector.reshape(count, -1))
            if channels.dim() and channels.shape[-1] > 1:
                return None
            vector = channels.expand(count, 1).flatten()
        block = _scale_block(block, vector.double(), outputs)
        return replace(
            linear, factors=(*linear.factors[:index], factor._replace(block=block), *linear.factors[index + 1 :])
        )
    return None
