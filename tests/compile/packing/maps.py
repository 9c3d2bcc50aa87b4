"""Random linear maps and layouts, and routes followed in the clear."""

import math

import numpy as np
import torch

from ringloom.ckks.layout import IndexBit, Layout, width
from ringloom.compile.packing.axes import trimmed
from ringloom.compile.tensor.maps.blocks import Convolution, Dense, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Stride

SIZES = [1, 2, 3, 4, 5, 7, 8, 9]


class Clear:
    """Arithmetic on NumPy vectors that counts its rotations and notes their shifts."""

    def __init__(self):
        self.rotations = 0
        self.products = self.baby_steps = 0
        self.shifts = set()

    def add(self, x, y):
        return x + y

    def rotate(self, x, shift):
        self.rotations += 1
        self.shifts.add(shift)
        return np.roll(x, shift)

    def zero(self, like):
        return 0 * like

    def join(self, x, y):
        self.rotations += 1
        return 2 * (x.real + 1j * y.real)

    def split(self, x, count):
        self.rotations += 1
        return [2 * x.real, 2 * x.imag][:count]

    def transform(self, xs, matrix):
        self.rotations += matrix.counts.baby_steps + matrix.counts.giant_steps
        self.baby_steps += matrix.counts.baby_steps
        self.products += matrix.counts.products
        self.shifts |= matrix.shifts
        return list(matrix.apply(np.stack(xs)))


def check_route(router, linear, source, target):
    """Compares every slot with the map itself, and returns the route and its counts."""
    slots, clear = router.keys.slots, Clear()
    x = np.random.default_rng(0).normal(size=linear.input_shape)
    route = router.route(linear, source, target)
    actual = np.stack(route.follow(list(source.pack(x, slots)), clear)) * route.gain
    if route.reduction.overflows:
        actual *= target.pack(np.ones(target.shape), slots)
    np.testing.assert_allclose(actual, target.pack(linear.apply(torch.as_tensor(x)), slots), atol=1e-9)
    return route, clear


def make_map(input_shape, output_shape, *factors, gain=1.0, strides=()):
    """A map from (inputs, outputs, block) triples, which may name axes of length 1."""
    kept = tuple(
        Factor(tuple(a for a in inputs if input_shape[a] > 1), tuple(a for a in outputs if output_shape[a] > 1), block)
        for inputs, outputs, block in factors
    )
    strides = tuple(Stride(*s) for s in strides if output_shape[s[0]] > 1 and input_shape[s[1]] > 1)
    return LinearMap(tuple(input_shape), tuple(output_shape), kept, gain, strides)


def dense(rows, columns, batch=1):
    block = Dense(torch.randn(rows, columns, dtype=torch.float64))
    return make_map((batch, columns), (batch, rows), ((0,), (0,), Identity(batch)), ((1,), (1,), block))


def convolution(inputs, outputs, size, kernel, stride=1, padding=0, dilation=1, groups=1, batch=1):
    weight = torch.randn(outputs, inputs // groups, kernel, kernel, dtype=torch.float64)
    block = Convolution(weight, (size, size), (stride,) * 2, (padding,) * 2, (dilation,) * 2, groups)
    return make_map(
        (batch, *block.input_shape),
        (batch, *block.output_shape),
        ((0,), (0,), Identity(batch)),
        ((1, 2, 3), (1, 2, 3), block),
        strides=[(2, 2, stride), (3, 3, stride)],
    )


def random_map(rng):
    """Up to three factors of any kind, with their axes shuffled on both sides."""
    input_shape, output_shape, factors, strides = [], [], [], []
    for _ in range(rng.integers(1, 4)):
        inputs, outputs, block, step = _random_block(rng)
        first, last = len(input_shape), len(output_shape)
        factors.append((range(first, first + len(inputs)), range(last, last + len(outputs)), block))
        strides += [(last + len(outputs) - 1, first + len(inputs) - 1, step)] if step else []
        input_shape += inputs
        output_shape += outputs
    if max(math.prod(input_shape), math.prod(output_shape)) > 600:
        return random_map(rng)
    shuffle = rng.permutation if rng.random() < 0.5 else np.arange
    before, after = shuffle(len(input_shape)).tolist(), shuffle(len(output_shape)).tolist()
    return make_map(
        [input_shape[axis] for axis in before],
        [output_shape[axis] for axis in after],
        *((map(before.index, inputs), map(after.index, outputs), block) for inputs, outputs, block in factors),
        gain=float(rng.choice([1, 1, -0.3])),
        strides=[(after.index(output), before.index(source), step) for output, source, step in strides],
    )


def _random_block(rng):
    m, n = (int(size) for size in rng.choice(SIZES, 2))
    match rng.integers(9):
        case 0 | 1:
            return [n], [n], Identity(n), 0
        case 2:
            return [m, n], [m * n], Identity(m * n), 0
        case 3:
            return [m * n], [m, n], Identity(m * n), 0
        case 4:
            return [n], [], Ones(1, n), 0
        case 5:
            return ([n], [m], Ones(m, n), 0) if rng.random() < 0.3 else ([], [m], Ones(m, 1), 0)
        case 6:
            return (
                [n],
                [m],
                Dense(torch.from_numpy(rng.normal(size=(m, n)) * (rng.random((m, n)) < rng.random() * 2))),
                0,
            )
        case 7:
            step = int(rng.integers(1, 4))
            columns = step * torch.arange(m) + int(rng.integers(-2, 3))
            rows = ((columns >= 0) & (columns < n)).nonzero().flatten()
            return [n], [m], Sparse((m, n), rows, columns[rows], torch.ones(len(rows), dtype=torch.float64)), step
    step, weight = int(rng.integers(1, 4)), torch.from_numpy(rng.normal(size=(m, 2, 1, 3)))
    block = Convolution(weight, (1, n + 2), (1, step), (0, int(rng.integers(2))), (1, 1), 1)
    return [2, n + 2], [m, block.output_shape[2]], block, step


def random_layout(rng, shape, slots):
    size = math.prod(shape)
    divisor = int(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
    view = [tuple(shape), tuple(shape), (size,), (divisor, size // divisor)][rng.integers(4)]
    bits = [IndexBit(axis, place) for axis in reversed(range(len(view))) for place in range(width(view[axis]))]
    if rng.random() < 0.5:
        bits = [bits[index] for index in rng.permutation(len(bits))]
    for _ in range(rng.integers(3)):
        bits.insert(rng.integers(len(bits) + 1), ["copy", "gap"][rng.integers(2)])
    return Layout(tuple(shape), view, trimmed(bits[: width(slots)]))
