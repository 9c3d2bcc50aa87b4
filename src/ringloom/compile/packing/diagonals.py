"""Sorts the entries of a map's core into diagonals.

The entry from slot s to slot t lies on the diagonal t - s. Shifts count modulo the smaller of the two periods: a
repeated input offers each element many times, and a repeated output collects partial sums by folding. That is the
hybrid method of Gazelle (Juvekar et al. 2018), and on strided layouts the multiplexed convolution of Orion.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import Floats, Integers, width
from ringloom.compile.packing.entries import Entries, all_entries, count_entries, has_only_ones
from ringloom.compile.packing.reduction import Reduction
from ringloom.compile.packing.steps import Keys, split_shifts

# Diagonals with more values than this in all are stored as codes where they can be.
_COMPACT_ABOVE = 1 << 18
_CHAINED_BELOW = 1 << 22


class Terms(NamedTuple):
    """One entry for each diagonal of each pair of ciphertexts."""

    outputs: Integers
    giants: Integers
    inputs: Integers
    babies: Integers


class Part(NamedTuple):
    """A matrix from some of the core's input ciphertexts to some of its outputs."""

    inputs: list[int]
    outputs: list[int]
    matrix: BlockMatrix


class Diagonals:
    """The diagonals of one reduction. A label names one by its output ciphertext, input ciphertext and shift."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._source, self._target = reduction.source, reduction.target
        self._modulus = min(self._source.period, self._target.period)
        self._columns, self._rows = self._source.positions(), self._target.positions()

    def locate(self, entries: Entries) -> tuple[Integers, Integers]:
        """Each entry's label, and its slot in the layout of the longer period."""
        source, target = self._source, self._target
        start, end = self._columns[entries.columns], self._rows[entries.rows]
        if source.copies:
            start |= end & (source.copies & self._modulus - 1)
        labels = end - start & self._modulus - 1
        if source.count > 1 or target.count > 1:
            labels += ((end >> len(target.bits)) * source.count + (start >> len(source.bits))) * self._modulus
        return labels, start if source.period > target.period else end

    @cached_property
    def labels(self) -> Integers:
        """All of them, in order."""
        pieces = [np.unique(self.locate(entries)[0]) for entries in all_entries(self._reduction.core)]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *pieces]))

    @property
    def is_chained(self) -> bool:
        """Chained giant steps save keys. A very large matrix does without, so that ranks can share out its steps."""
        return count_entries(self._reduction.core) < _CHAINED_BELOW

    def terms(self, labels: Integers, keys: Keys) -> Terms:
        pairs, shifts = np.divmod(labels, self._modulus)
        outputs, inputs = np.divmod(pairs, self._source.count)
        distinct, which = np.unique(shifts, return_inverse=True)
        groups, chained = len(self._reduction.inputs), self.is_chained
        counts = groups * self._source.count, groups * self._target.count
        babies, giants = split_shifts(distinct, self._modulus, keys, chained, *counts)
        return Terms(outputs, giants[which], inputs, babies[which])

    def whole_shifts(self, terms: Terms) -> Integers:
        half = self._modulus // 2
        return (terms.babies + terms.giants + half) % self._modulus - half

    def moves_whole_ciphertexts(self, terms: Terms) -> bool:
        """Whether each diagonal is the gain in all the used slots, so that no product and no level is needed."""
        core = self._reduction.core
        if self._reduction.needs_mask or not has_only_ones(core):
            return False
        sizes = np.bincount(self._columns >> len(self._source.bits))
        return int(sizes[terms.inputs].sum()) == count_entries(core)

    def parts(self, terms: Terms) -> Iterator[Part]:
        """The matrices for the terms of all `labels`, one for each set of ciphertexts that depend on each other."""
        values = self._fill(terms)
        if not len(values):
            return
        size = self._source.count + self._target.count
        links = (np.ones(len(values)), (terms.inputs, self._source.count + terms.outputs))
        _, component = connected_components(coo_array(links, (size, size)), directed=False)
        order = np.argsort(component[terms.inputs], kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(component[terms.inputs[order]])) + 1):
            inputs, local_inputs = np.unique(terms.inputs[members], return_inverse=True)
            outputs, local_outputs = np.unique(terms.outputs[members], return_inverse=True)
            kept, numbers = _distinct_rows(values, members)
            table = np.stack([local_outputs, terms.giants[members], local_inputs, terms.babies[members], numbers], 1)
            own = values if len(kept) == len(values) else values[kept]
            matrix = BlockMatrix(len(inputs), len(outputs), np.unique(table, axis=0), *_compact(own), self.is_chained)
            yield Part(inputs.tolist(), outputs.tolist(), matrix)

    def _fill(self, terms: Terms) -> Floats:
        """[terms, period]: each diagonal, rotated back by its giant step."""
        reduction = self._reduction
        period = reduction.diagonal_period
        offsets = terms.babies if self._source.period > self._target.period else -terms.giants
        values = np.zeros((len(self.labels), period))
        # A table is faster than a search, where the labels are dense enough for one.
        table = None
        if (size := self.labels.max(initial=0) + 1) <= values.size:
            table = np.zeros(size, np.int64)
            table[self.labels] = np.arange(len(values))
        for entries in all_entries(reduction.core):
            labels, slots = self.locate(entries)
            numbers = self.labels.searchsorted(labels) if table is None else table[labels]
            values.ravel()[numbers * period + (slots + offsets[numbers] & period - 1)] = entries.values
        steps = [1 << number for number in range(width(period)) if reduction.repeats >> number & 1]
        for row in values if steps else ():
            for step in steps:
                row += np.roll(row, step)
        return values


def _distinct_rows(values: Floats, members: Integers) -> tuple[list[int], list[int]]:
    """The first of each set of equal rows among `members`, and for each member the number of its set."""
    seen: dict[bytes, int] = {}
    kept: list[int] = []
    numbers = []
    for member in members.tolist():
        number = seen.setdefault(hashlib.sha256(values[member]).digest(), len(seen))
        if number == len(kept):
            kept.append(member)
        numbers.append(number)
    return kept, numbers


def _compact(values: Floats) -> tuple[Floats, np.ndarray | None]:
    """The `values` and `codes` of a `BlockMatrix`."""
    while (half := values.shape[1] // 2) and all(np.array_equal(row[:half], row[half:]) for row in values):
        values = values[:, :half].copy()
    if values.size <= _COMPACT_ABOVE or values.shape[1] < 1024:
        return values, None
    palette, codes = np.zeros((len(values), 256)), np.empty(values.shape, np.uint8)
    longest = 0
    for number, row in enumerate(values):
        distinct = np.unique(row)
        if len(distinct) > 256:
            return values, None
        palette[number, : len(distinct)], codes[number] = distinct, distinct.searchsorted(row)
        longest = max(longest, len(distinct))
    return palette[:, :longest].copy(), codes
