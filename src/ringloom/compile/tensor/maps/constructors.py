"""Makes the linear maps of tensor operations, each split into as many factors as it allows."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Shape, Stride


def make_map(
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    factors: Iterable[Factor],
    gain: float = 1.0,
    strides: Iterable[Stride] = (),
) -> LinearMap:
    """A map in normal form: no factor holds an axis of length 1, and identities and sums are split axis by axis."""
    before, after = tuple(input_shape), tuple(output_shape)
    normal: list[Factor] = []
    for inputs, outputs, block in factors:
        inputs, outputs = tuple(a for a in inputs if before[a] > 1), tuple(a for a in outputs if after[a] > 1)
        block, multiple = _simplest(block)
        gain *= multiple
        if isinstance(block, Identity):
            normal += _split_identity(inputs, outputs, before, after)
        elif isinstance(block, Ones):
            normal += [Factor((axis,), (), Ones(1, before[axis])) for axis in inputs]
            normal += [Factor((), (axis,), Ones(after[axis], 1)) for axis in outputs]
        else:
            normal.append(Factor(inputs, outputs, block if isinstance(block, Sparse) else _narrowest(block)))
    known = {stride.output: stride for stride in strides if after[stride.output] > 1 and before[stride.input] > 1}
    for inputs, outputs, block in normal:
        if isinstance(block, Sparse) and len(inputs) == len(outputs) == 1 and (step := _step(block)):
            known.setdefault(outputs[0], Stride(outputs[0], inputs[0], step))
    return LinearMap(before, after, tuple(normal), gain, tuple(known.values()))


def _simplest(block: Block) -> tuple[Block, float]:
    """The block as a multiple of one with more structure, where it is one."""
    if isinstance(block, Convolution) and block.shape == (1, 1):
        return Ones(1, 1), block.entries().values.sum().item()
    if not isinstance(block, Dense | Sparse) or (isinstance(block, Dense) and min(block.shape) > 1):
        return block, 1.0
    values = block.scaled().flatten() if isinstance(block, Dense) else block.values
    if block.count == 0:
        return (Ones(1, 1), 0.0) if block.shape == (1, 1) else (block, 1.0)
    value, (rows, columns) = values[0].item(), block.shape
    if bool((values == value).all()) and (value != 0 or block.shape == (1, 1)):
        if block.count == rows * columns and (min(rows, columns) == 1):
            return Ones(rows, columns), value
        if isinstance(block, Sparse) and rows == columns == block.count and torch.equal(block.rows, block.columns):
            return Identity(rows), value
        if isinstance(block, Sparse):
            return Sparse(block.shape, block.rows, block.columns, torch.ones_like(values)), value
    return block, 1.0


def _narrowest(block: Dense | Convolution) -> Dense | Convolution:
    """With its weights in the narrowest type that holds them exactly. Capture widens every constant to float64."""
    for dtype in (torch.float32, torch.float16):
        weights = block.weights
        if weights.itemsize > dtype.itemsize and torch.equal((narrow := weights.to(dtype)).to(weights.dtype), weights):
            block = block.with_weights(narrow)
    return block


def _split_identity(inputs: Shape, outputs: Shape, before: Shape, after: Shape) -> Iterator[Factor]:
    while inputs:
        i = o = 1
        while (size := math.prod(before[a] for a in inputs[:i])) != (other := math.prod(after[a] for a in outputs[:o])):
            i, o = (i + 1, o) if size < other else (i, o + 1)
        yield Factor(inputs[:i], outputs[:o], Identity(size))
        inputs, outputs = inputs[i:], outputs[o:]


def _step(block: Sparse) -> int:
    """How far most rows lie to the right of the row before, or 0 if there is no such distance."""
    last = torch.full((block.shape[0],), -1).scatter_reduce(0, block.rows, block.columns, "amax")
    steps = last[last >= 0].diff()
    step = int(steps.median()) if len(steps) else 0
    return step if step > 0 and 2 * int((steps == step).sum()) > len(steps) else 0


def matrix_block(matrix: Tensor) -> Block:
    """A matrix as a `Dense` block, or as a `Sparse` one if at least half of it is zero."""
    if 2 * int(matrix.count_nonzero()) > matrix.numel():
        return Dense(matrix.contiguous())
    return Sparse((matrix.shape[0], matrix.shape[1]), *Dense(matrix).entries())


def reshape_map(before: Shape, after: Shape) -> LinearMap:
    axes = tuple(range(len(before))), tuple(range(len(after)))
    return make_map(before, after, [Factor(*axes, Identity(math.prod(before)))])


def permute_map(shape: Shape, order: Sequence[int]) -> LinearMap:
    factors = [Factor((axis,), (place,), Identity(shape[axis])) for place, axis in enumerate(order)]
    return make_map(shape, [shape[axis] for axis in order], factors)


def broadcast_map(before: Shape, after: Shape) -> LinearMap:
    extra = len(after) - len(before)
    factors = [
        Factor((axis - extra,), (axis,), Identity(size))
        if axis >= extra and before[axis - extra] == size
        else Factor((), (axis,), Ones(size, 1))
        for axis, size in enumerate(after)
    ]
    return make_map(before, after, factors)


def sum_map(shape: Shape, axes: Sequence[int], keepdim: bool) -> LinearMap:
    axes = [axis % len(shape) for axis in axes]
    kept = [axis for axis in range(len(shape)) if keepdim or axis not in axes]
    factors = [
        Factor((axis,), (), Ones(1, size)) if axis in axes else Factor((axis,), (kept.index(axis),), Identity(size))
        for axis, size in enumerate(shape)
    ]
    return make_map(shape, [1 if axis in axes else shape[axis] for axis in kept], factors)


def axis_map(shape: Shape, blocks: dict[int, Block]) -> LinearMap:
    """Applies a block along each of some axes, and leaves the others."""
    chosen = [blocks.get(axis, Identity(size)) for axis, size in enumerate(shape)]
    factors = [Factor((axis,), (axis,), block) for axis, block in enumerate(chosen)]
    return make_map(shape, [block.shape[0] for block in chosen], factors)


def diagonal_map(shape: Shape, scale: Tensor) -> LinearMap:
    """Multiplies by a tensor that broadcasts against `shape`."""
    sizes = (1,) * (len(shape) - scale.dim()) + tuple(scale.shape)
    varying = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    index = scale.flatten().nonzero().flatten()
    block = Sparse((scale.numel(), scale.numel()), index, index, scale.flatten()[index])
    others = [Factor((axis,), (axis,), Identity(size)) for axis, size in enumerate(shape) if axis not in varying]
    return make_map(shape, shape, [*others, Factor(varying, varying, block)])


def gather_map(shape: Shape, source: Tensor) -> LinearMap:
    """y[o] = x.flatten()[source[o]], or zero where that index is −1."""
    after = tuple(source.shape)
    if not bool((source >= 0).any()):
        return zero_map(shape, after)
    pivot = _coordinates(source.max(), shape)
    factors, joined = [], []
    for axis in range(len(after)):
        # An axis is a factor of its own if the indices are a sum of its part and a part in other input axes.
        place = _coordinates(source.argmax(), tuple(source.shape))
        rest = source.narrow(axis, int(place[axis]), 1)
        fibre = source[tuple(slice(None) if a == axis else slice(p, p + 1) for a, p in enumerate(place))]
        own = _varying(fibre, shape)
        expected = torch.where((fibre >= 0) & (rest >= 0), fibre + rest - source.max(), -1)
        if not set(own) & set(_varying(rest, shape)) and torch.equal(expected, source):
            factors.append(Factor(own, (axis,), _gather_block(fibre, shape, own)))
            source = rest
        else:
            joined.append(axis)
    own = _varying(source, shape)
    factors.append(Factor(own, tuple(joined), _gather_block(source, shape, own)))
    used = {axis for factor in factors for axis in factor.inputs}
    for axis in sorted(set(range(len(shape))) - used):
        factors.append(Factor((axis,), (), _gather_block(pivot[axis], (shape[axis],), (0,))))
    return make_map(shape, after, factors)


def zero_map(before: Shape, after: Shape) -> LinearMap:
    """Zeros of the shape `after`, as 0 times the first element of the input."""
    first = torch.zeros((), dtype=torch.int64)
    factors = [Factor((axis,), (), _gather_block(first, (size,), (0,))) for axis, size in enumerate(before)]
    return make_map(before, after, [*factors, Factor((), tuple(range(len(after))), Ones(math.prod(after), 1))], 0.0)


def _coordinates(index: Tensor, shape: Shape) -> list[Tensor]:
    return [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _varying(source: Tensor, shape: Shape) -> tuple[int, ...]:
    parts = _coordinates(source[source >= 0], shape)
    return tuple(axis for axis, part in enumerate(parts) if part.min() != part.max())


def _gather_block(source: Tensor, shape: Shape, axes: Sequence[int]) -> Sparse:
    rows = (source.flatten() >= 0).nonzero().flatten()
    parts = _coordinates(source.flatten()[rows], shape)
    columns = torch.zeros_like(rows)
    for axis in axes:
        columns = columns * shape[axis] + parts[axis]
    size = source.numel(), math.prod(shape[axis] for axis in axes)
    return Sparse(size, rows, columns, torch.ones(len(rows), dtype=torch.float64))


def compact(tensor: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to this one, up to rounding. Rows then stay independent of their position."""
    for axis in range(tensor.dim()):
        if tensor.shape[axis] > 1:
            first = tensor.narrow(axis, 0, 1)
            if tensor.stride(axis) == 0 or torch.allclose(tensor, first, rtol=1e-13, atol=0):
                tensor = first
    while tensor.dim() and tensor.shape[0] == 1:
        tensor = tensor[0]
    return tensor.contiguous()
