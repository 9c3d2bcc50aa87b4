"""The entries of a linear map: all of them in pieces of bounded size, or a fixed sample.

A few weights that happen to be zero count as entries. So layouts and rotation keys follow from a model's structure,
and a retrained model gets the same ones.
"""

import hashlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ringloom.ckks.layout import Floats, Integers
from ringloom.compile.tensor.maps.blocks import Block, Convolution, Dense, Identity, Ones
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, positions

SAMPLE_SIZE = 8192
_PIECE_SIZE = 1 << 17


class Entries(NamedTuple):
    rows: Integers
    columns: Integers
    values: Floats

    def take(self, index: Integers | slice) -> "Entries":
        return Entries(self.rows[index], self.columns[index], self.values[index])


@dataclass(frozen=True)
class _Summary:
    """Blocks with equal keys have their entries in the same places. `sample` has them all if they are few."""

    key: Hashable
    count: int
    all_ones: bool
    sample: Entries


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


def block_entries(block: Block) -> Entries:
    # NaN marks the zeros that count as entries, as a block lists only what differs from zero.
    if isinstance(block, Dense) and _is_mostly_nonzero(block.matrix):
        block = Dense(block.matrix.where(block.matrix != 0, math.nan))
    elif isinstance(block, Convolution) and _is_mostly_nonzero(block.weight):
        block = replace(block, weight=block.weight.where(block.weight != 0, math.nan))
    rows, columns, values = block.entries()
    return Entries(rows.numpy(), columns.numpy(), values.nan_to_num().numpy())


def all_entries(linear: LinearMap) -> Iterator[Entries]:
    """Every entry once, with rows and columns as row-major positions in the whole output and input."""
    parts = [_place(linear, factor, block_entries(factor.block)) for factor in linear.factors]
    parts.sort(key=lambda part: len(part.rows))
    rest = Entries(np.zeros(1, np.int64), np.zeros(1, np.int64), np.full(1, float(linear.gain)))
    if not parts:
        yield rest
        return
    for part in parts[:-1]:
        rest = _product(rest, part)
    step = max(1, _PIECE_SIZE // max(1, len(rest.rows)))
    for start in range(0, len(parts[-1].rows), step):
        yield _product(rest, parts[-1].take(slice(start, start + step)))


def sample_entries(linear: LinearMap) -> Entries:
    """All the entries of a small map, and of a large one `SAMPLE_SIZE`, drawn with replacement and a fixed seed."""
    count = count_entries(linear)
    size = 1 if count <= SAMPLE_SIZE else SAMPLE_SIZE
    whole = Entries(np.zeros(size, np.int64), np.zeros(size, np.int64), np.full(size, float(linear.gain)))
    for seed, factor in enumerate(linear.factors):
        part = _place(linear, factor, _summarize(factor.block).sample)
        if count <= SAMPLE_SIZE:
            whole = _product(whole, part)
            continue
        generator, known = np.random.default_rng(seed), len(part.rows)
        part = part.take(generator.permutation(size) if known == size else generator.integers(known, size=size))
        whole = Entries(whole.rows + part.rows, whole.columns + part.columns, whole.values * part.values)
    return whole


def _summarize(block: Block) -> _Summary:
    if block not in _SUMMARIES:
        count, sample = _sample_block(block)
        all_ones = isinstance(block, Identity | Ones) or (
            bool((sample.values == 1).all()) and bool((block_entries(block).values == 1).all())
        )
        digest = hashlib.blake2b(sample.rows.tobytes() + sample.columns.tobytes()).digest()
        _SUMMARIES[block] = _Summary(
            (type(block).__name__, block.shape, count, all_ones, digest), count, all_ones, sample
        )
    return _SUMMARIES[block]


def _sample_block(block: Block) -> tuple[int, Entries]:
    generator = np.random.default_rng(0)
    is_full = isinstance(block, Ones) or (isinstance(block, Dense) and _is_mostly_nonzero(block.matrix))
    if block.count > SAMPLE_SIZE and (is_full or isinstance(block, Identity)):
        rows = generator.integers(block.shape[0], size=SAMPLE_SIZE)
        columns = generator.integers(block.shape[1], size=SAMPLE_SIZE) if is_full else rows
        values = block.matrix.numpy()[rows, columns] if isinstance(block, Dense) else np.ones(SAMPLE_SIZE)
        return block.count, Entries(rows, columns, values)
    entries = block_entries(block)
    count = len(entries.rows)
    return count, entries if count <= SAMPLE_SIZE else entries.take(generator.integers(count, size=SAMPLE_SIZE))


def _is_mostly_nonzero(weights: torch.Tensor) -> bool:
    return 2 * int(weights.count_nonzero()) > weights.numel()


def _place(linear: LinearMap, factor: Factor, part: Entries) -> Entries:
    rows, columns = positions(linear.output_shape, factor.outputs), positions(linear.input_shape, factor.inputs)
    return Entries(rows.numpy()[part.rows], columns.numpy()[part.columns], part.values)


def _product(first: Entries, second: Entries) -> Entries:
    return Entries(
        np.add.outer(first.rows, second.rows).ravel(),
        np.add.outer(first.columns, second.columns).ravel(),
        np.multiply.outer(first.values, second.values).ravel(),
    )
