"""Where the entries of a linear map lie: as a Kronecker product of small patterns, or as a fixed sample.

A few weights that happen to be zero count as entries. So layouts and rotation keys follow from a model's structure,
and a retrained model gets the same ones.
"""

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ringloom.ckks.layout import Integers
from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Entries, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Shape

SAMPLE_SIZE = 8192


class Places(NamedTuple):
    rows: Integers
    columns: Integers

    def take(self, index: Integers) -> "Places":
        return Places(self.rows[index], self.columns[index])


class Pattern(NamedTuple):
    """The places of the entries in a matrix of `shape`."""

    shape: tuple[int, int]
    rows: Integers
    columns: Integers


@dataclass(frozen=True)
class _Summary:
    """Blocks with equal keys have their entries in the same places. `sample` has them all if they are few."""

    key: Hashable
    count: int
    all_ones: bool
    sample: Places


_SUMMARIES: WeakKeyDictionary[Block, _Summary] = WeakKeyDictionary()


def structure(linear: LinearMap) -> Hashable:
    """Equal for two maps that cost the same between any two layouts."""
    factors = tuple((inputs, outputs, _summarize(block).key) for inputs, outputs, block in linear.factors)
    return linear.input_shape, linear.output_shape, factors, linear.strides, float(linear.gain).is_integer()


def count_entries(linear: LinearMap) -> int:
    return math.prod(_summarize(factor.block).count for factor in linear.factors)


def has_only_ones(linear: LinearMap) -> bool:
    """Whether every entry equals the gain."""
    return all(_summarize(factor.block).all_ones for factor in linear.factors)


def kernel_taps(block: Convolution, side: int) -> tuple[Integers, Integers, Integers]:
    """`block.taps`, less those that a sparse kernel has no weight for."""
    outputs, taps, inputs = (index.numpy() for index in block.taps(side))
    kept = _counted(block.weight).any((0, 1, 3 - side)).numpy()[taps]
    return outputs[kept], taps[kept], inputs[kept]


def patterns(block: Block) -> list[Pattern]:
    """Patterns whose Kronecker product holds the block's entries. None is much larger than what the block stores."""
    rows, columns = block.shape
    if _is_full(block):
        column_of = [Pattern((size, 1), np.arange(size), np.zeros(size, np.int64)) for size in _digits(rows)]
        return column_of + [Pattern((1, size), np.zeros(size, np.int64), np.arange(size)) for size in _digits(columns)]
    if isinstance(block, Convolution):
        shapes = list(zip(block.output_shape, block.input_shape, strict=True))
        to, source = _counted(block.weight).any((2, 3)).numpy().nonzero()
        channels = Pattern(shapes[0], to, block.sources().numpy()[to, source])
        return [channels, *(Pattern(shapes[1 + side], *kernel_taps(block, side)[::2]) for side in range(2))]
    entries = block.entries()
    return [Pattern(block.shape, entries.rows.numpy(), entries.columns.numpy())]


def block_entries(block: Block) -> Entries:
    """Lists them all, which takes long for a large convolution."""
    if isinstance(block, Sparse):
        return block.entries()
    found = patterns(block)
    rows, columns = _product(found, np.arange(math.prod(len(pattern.rows) for pattern in found)))
    known, values = block.entries(), np.zeros(len(rows))
    keys = rows * block.shape[1] + columns
    wanted = (known.rows * block.shape[1] + known.columns).numpy()
    order = np.argsort(keys)
    values[order[keys[order].searchsorted(wanted)]] = known.values.numpy()
    return Entries(*map(torch.from_numpy, (rows, columns, values)))


def sample_entries(linear: LinearMap) -> Places:
    """All the entries of a small map, and of a large one `SAMPLE_SIZE`, drawn with replacement and a fixed seed.

    Rows and columns are row-major positions in the whole output and input.
    """
    count = count_entries(linear)
    rows = columns = np.zeros(1, np.int64)
    for seed, factor in enumerate(linear.factors):
        part = _place(linear, factor, _summarize(factor.block).sample)
        if count <= SAMPLE_SIZE:
            rows, columns = np.add.outer(rows, part.rows).ravel(), np.add.outer(columns, part.columns).ravel()
            continue
        generator = np.random.default_rng(seed)
        known = len(part.rows)
        size = SAMPLE_SIZE
        part = part.take(generator.permutation(size) if known == size else generator.integers(known, size=size))
        rows, columns = rows + part.rows, columns + part.columns
    return Places(rows, columns)


def _summarize(block: Block) -> _Summary:
    if block not in _SUMMARIES:
        count, sample = _sample_block(block)
        all_ones = _has_only_ones(block)
        digest = hashlib.blake2b(sample.rows.tobytes() + sample.columns.tobytes()).digest()
        _SUMMARIES[block] = _Summary(
            (type(block).__name__, block.shape, count, all_ones, digest), count, all_ones, sample
        )
    return _SUMMARIES[block]


def _has_only_ones(block: Block) -> bool:
    if isinstance(block, Identity | Ones):
        return True
    return bool(((block.values if isinstance(block, Sparse) else block.scaled()) == 1).all())


def _sample_block(block: Block) -> tuple[int, Places]:
    generator, is_full = np.random.default_rng(0), _is_full(block)
    if block.count > SAMPLE_SIZE and (is_full or isinstance(block, Identity)):
        rows = generator.integers(block.shape[0], size=SAMPLE_SIZE)
        return block.count, Places(rows, generator.integers(block.shape[1], size=SAMPLE_SIZE) if is_full else rows)
    found = patterns(block)
    count = math.prod(len(pattern.rows) for pattern in found)
    numbers = np.arange(count) if count <= SAMPLE_SIZE else generator.integers(count, size=SAMPLE_SIZE)
    return count, _product(found, numbers)


def _product(found: Sequence[Pattern], numbers: Integers) -> Places:
    """Some places of a Kronecker product, by their numbers in row-major order over the patterns."""
    rows, columns = np.zeros_like(numbers), np.zeros_like(numbers)
    down = across = 1
    for pattern in reversed(found) if len(numbers) else ():
        numbers, index = np.divmod(numbers, len(pattern.rows))
        rows, columns = rows + down * pattern.rows[index], columns + across * pattern.columns[index]
        down, across = down * pattern.shape[0], across * pattern.shape[1]
    return Places(rows, columns)


def _digits(size: int) -> list[int]:
    """The odd part of a size, and a 2 for each bit below it."""
    twos = (size & -size).bit_length() - 1
    return [size >> twos] + [2] * twos


def _is_full(block: Block) -> bool:
    return isinstance(block, Ones) or (isinstance(block, Dense) and _is_mostly_nonzero(block.weights))


def _is_mostly_nonzero(weights: torch.Tensor) -> bool:
    return 2 * int(weights.count_nonzero()) > weights.numel()


def _counted(weights: torch.Tensor) -> torch.Tensor:
    """Marks the weights that count as entries."""
    return (weights != 0) | _is_mostly_nonzero(weights)


def _place(linear: LinearMap, factor: Factor, part: Places) -> Places:
    def spread(index: Integers, shape: Shape, axes: Sequence[int]) -> Integers:
        positions = np.zeros_like(index)
        for axis in reversed(axes):
            rest = index // shape[axis]
            positions = positions + (index - rest * shape[axis]) * math.prod(shape[axis + 1 :])
            index = rest
        return positions

    return Places(
        spread(part.rows, linear.output_shape, factor.outputs), spread(part.columns, linear.input_shape, factor.inputs)
    )
