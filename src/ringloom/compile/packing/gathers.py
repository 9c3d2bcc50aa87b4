"""Gathers that the client does while it packs: the windows of a convolution (im2col), slices, flips and padding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from ringloom.ckks.layout import Gather, Integers
from ringloom.compile.packing.entries import block_entries, kernel_taps
from ringloom.compile.tensor.maps.blocks import Block, Convolution, Entries, Identity, Sparse
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Stride, is_gather

# The client gathers no wider window than this, and no axis into more places than that: the interface lists them.
_MAX_TAPS = 64
_MAX_TABLE = 1 << 17


def useful_gather(linear: LinearMap) -> Gather:
    """The gather that lays out, for each output of `linear`, the inputs that it reads. Empty if there is none."""
    tables: dict[int, tuple[int, ...]] = {}
    for factor in linear.factors:
        strides = [stride for stride in linear.strides if stride.input in factor.inputs]
        if isinstance(factor.block, Identity) or not (strides or isinstance(factor.block, Sparse)):
            continue
        if (selection := _selection(factor)) is not None:
            if _is_regular(selection):
                tables[factor.inputs[0]] = selection
            continue
        for (output, axis, step), taps in _taps(linear, factor, strides):
            if 0 < len(taps) <= _MAX_TAPS:
                table = np.add.outer(step * np.arange(linear.output_shape[output]), taps).ravel()
                tables[axis] = tuple(np.where((table >= 0) & (table < linear.input_shape[axis]), table, -1).tolist())
    tables = {axis: table for axis, table in tables.items() if len(table) <= _MAX_TABLE}
    return tuple(map(tables.get, range(len(linear.input_shape)))) if tables else ()


def _taps(linear: LinearMap, factor: Factor, strides: list[Stride]) -> Iterator[tuple[Stride, Integers]]:
    """For each stride, the distances from where an output's window starts to the inputs that it reads."""
    walks = []
    for stride in strides:
        if stride.output in factor.outputs and isinstance(factor.block, Convolution):
            if (side := _side(linear, factor, stride.input, stride.output)) is not None:
                outputs, _, inputs = kernel_taps(factor.block, side)
                yield stride, np.unique(inputs - stride.step * outputs)
        elif stride.output in factor.outputs:
            walks.append(stride)
    if walks:
        rows, columns = _indices(linear, factor, block_entries(factor.block))
        yield from ((walk, np.unique(columns[walk.input] - walk.step * rows[walk.output])) for walk in walks)


def _side(linear: LinearMap, factor: Factor, axis: int, output: int) -> int | None:
    """0 if an input and an output axis are both the height of a convolution, 1 for its width, and else None."""
    block = factor.block
    assert isinstance(block, Convolution)
    ends = [(linear.input_shape, factor.inputs, axis), (linear.output_shape, factor.outputs, output)]
    if output not in factor.outputs:
        return None
    found = [(shape[a], math.prod(shape[b] for b in axes[axes.index(a) + 1 :])) for shape, axes, a in ends]
    images = block.input_shape, block.output_shape
    sides = [[(image[1 + side], math.prod(image[2 + side :])) for image in images] for side in range(2)]
    return sides.index(found) if found in sides else None


def after_gather(linear: LinearMap, gather: Gather) -> LinearMap | None:
    """The same map on the gathered tensor, or None if that lacks an element that the map reads.

    A gathered axis becomes two: the window, which an output axis walks, and the tap within it.
    """
    walkers = {stride.input: stride.output for stride in linear.strides}
    for factor in linear.factors:
        if len(factor.inputs) == len(factor.outputs) == 1:
            walkers.setdefault(factor.inputs[0], factor.outputs[0])
    tables: dict[int, Integers] = {}
    shape: list[int] = []
    for axis, indices in enumerate(gather):
        if indices is None:
            shape += [linear.input_shape[axis], 1]
            continue
        if axis in walkers and len(indices) % linear.output_shape[walkers[axis]]:
            del walkers[axis]
        tables[axis] = np.reshape(indices, (linear.output_shape[walkers[axis]] if axis in walkers else 1, -1))
        shape += tables[axis].shape

    factors = []
    for factor in linear.factors:
        axes = tuple(half for axis in factor.inputs for half in (2 * axis, 2 * axis + 1) if shape[half] > 1)
        block: Block | None = factor.block
        if any(axis in tables for axis in factor.inputs):
            if windowed := _gather_convolution(linear, factor, tables, walkers):
                axes, block = tuple(half for half in windowed[0] if shape[half] > 1), windowed[1]
            else:
                block = _gather_block(linear, factor, tables, walkers)
        if block is None:
            return None
        if axes or factor.outputs or not isinstance(block, Identity):
            factors.append(Factor(axes, factor.outputs, block))
    strides = [Stride(output, 2 * axis, step) for output, axis, step in linear.strides if axis not in tables]
    strides += [Stride(walkers[axis], 2 * axis, 1) for axis in tables if axis in walkers]
    return replace(linear, input_shape=tuple(shape), factors=tuple(factors), strides=tuple(strides))


def _gather_convolution(
    linear: LinearMap, factor: Factor, tables: Mapping[int, Integers], walkers: Mapping[int, int]
) -> tuple[list[int], Convolution] | None:
    """The input axes and the block of a convolution that finds each of its taps in one place of every window.

    Those places count as further channels, which leaves a kernel one tap long. Padding has become unused slots.
    """
    block = factor.block
    if not isinstance(block, Convolution):
        return None
    weight, within = block.weight, {}
    settings = [list(block.size), list(block.stride), list(block.padding), list(block.dilation)]
    gathered = [axis for axis in factor.inputs if axis in tables]
    for axis in gathered:
        if (side := _side(linear, factor, axis, walkers.get(axis, -1))) is None:
            return None
        table, (outputs, taps, inputs) = tables[axis], kernel_taps(block, side)
        wanted = np.full((len(table), block.weight.shape[2 + side]), -1)
        wanted[outputs, taps] = inputs
        read = np.unique(taps)
        matches = (wanted[:, read, None] == table[:, None]).all(0)
        if not matches.any(1).all():
            return None
        kernel = weight.movedim(2 + side, 0)
        moved = kernel.new_zeros(table.shape[1], *kernel.shape[1:])
        moved[matches.argmax(1)] = kernel[read]
        weight, within[side] = moved.movedim(0, 2 + side), table.shape[1]
        for setting, value in zip(settings, (len(table), 1, 0, 1), strict=True):
            setting[side] = value
    # The axes that come before the gathered ones have to be channels alone, as the taps go in between.
    images = 0
    while math.prod(linear.input_shape[axis] for axis in factor.inputs[:images]) < block.input_shape[0]:
        images += 1
    if math.prod(linear.input_shape[axis] for axis in factor.inputs[:images]) != block.input_shape[0]:
        return None
    others = [side for side in range(2) if side not in within]
    kernel_shape = [1 if side in within else weight.shape[2 + side] for side in range(2)]
    weight = weight.permute(0, 1, *(2 + side for side in [*within, *others])).reshape(len(weight), -1, *kernel_shape)
    scale = None if block.column_scale is None else block.column_scale.repeat_interleave(math.prod(within.values()))
    axes = [2 * axis for axis in factor.inputs]
    axes[images:images] = [2 * axis + 1 for axis in gathered]
    size, stride, padding, dilation = ((height, width) for height, width in settings)
    return axes, Convolution(weight, size, stride, padding, dilation, block.groups, block.row_scale, scale)


def _gather_block(
    linear: LinearMap, factor: Factor, tables: Mapping[int, Integers], walkers: Mapping[int, int]
) -> Identity | Sparse | None:
    if len(factor.inputs) == 1 and _selection(factor) == tuple(tables[factor.inputs[0]].ravel().tolist()):
        return Identity(factor.block.shape[0])
    entries = block_entries(factor.block)
    outputs, inputs = _indices(linear, factor, entries)
    columns, sizes = np.zeros(len(entries.columns), np.int64), []
    for axis, index in inputs.items():
        sizes.append(tables[axis].size if axis in tables else linear.input_shape[axis])
        if axis in tables:
            index = _find(tables[axis], outputs.get(walkers.get(axis, -1), 0 * index), index)
            if (index < 0).any():
                return None
        columns = columns * sizes[-1] + index
    return Sparse((factor.block.shape[0], math.prod(sizes)), entries.rows, torch.from_numpy(columns), entries.values)


def _find(table: Integers, windows: Integers, wanted: Integers) -> Integers:
    """Where each wanted index lies in the flattened table: in the given window if it can, else anywhere, else -1."""
    flat = table.ravel()
    keys = flat * len(table) + np.arange(table.size) // table.shape[1]
    order = np.argsort(keys)
    near = np.searchsorted(keys[order], wanted * len(table) + windows)
    after, before = order[np.minimum(near, table.size - 1)], order[np.maximum(near - 1, 0)]
    return np.where(flat[after] == wanted, after, np.where(flat[before] == wanted, before, -1))


def _selection(factor: Factor) -> tuple[int, ...] | None:
    """For a block that only picks entries along one axis, the index that each row picks, or -1."""
    block = factor.block
    if not isinstance(block, Sparse) or len(factor.inputs) != 1 or not is_gather(block):
        return None
    picked = np.full(block.shape[0], -1)
    picked[block.rows.numpy()] = block.columns.numpy()
    return tuple(picked.tolist())


def _is_regular(selection: tuple[int, ...]) -> bool:
    """Whether it is a slice, a flip or a roll. Any other list of indices may be a secret of the model."""
    steps = np.diff([index for index in selection if index >= 0])
    return len(steps) > 1 and int(np.count_nonzero(steps != np.median(steps))) <= 1


def _indices(linear: LinearMap, factor: Factor, entries: Entries) -> tuple[dict[int, Integers], dict[int, Integers]]:
    """The index of each entry along each output axis and each input axis of its factor."""

    def split(flat: Integers, shape: tuple[int, ...], axes: tuple[int, ...]) -> dict[int, Integers]:
        return dict(zip(axes, np.unravel_index(flat, [shape[axis] for axis in axes]), strict=True)) if axes else {}

    rows, columns = entries.rows.numpy(), entries.columns.numpy()
    return split(rows, linear.output_shape, factor.outputs), split(columns, linear.input_shape, factor.inputs)
