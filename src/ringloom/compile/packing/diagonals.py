"""Finds which diagonals a map's core has, from its structure. `formula.py` gives their values.

The entry from slot s to slot t lies on the diagonal t - s. Shifts count modulo the smaller of the two periods: a
repeated input offers each element many times, and a repeated output collects partial sums by folding. That is the
hybrid method of Gazelle (Juvekar et al. 2018), and on strided layouts the multiplexed convolution of Orion.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import Integers
from ringloom.compile.packing.entries import Pattern, Places, count_entries, has_only_ones, patterns
from ringloom.compile.packing.formula import MAX_SLOTS, MapFormula, number_rows
from ringloom.compile.packing.reduction import Reduction
from ringloom.compile.packing.steps import Keys, commonest_step, split_shifts
from ringloom.support.errors import PlanningError

# A map with fewer entries than this chains its giant steps: see `is_chained`.
_CHAINED_BELOW = 1 << 22
# Up to so many baby steps take one round.
_ONE_ROUND = 16
# Past these, a build takes many minutes: diagonals, the values that they hold, and entries that have to be listed.
_MAX_DIAGONALS = 1 << 22
_MAX_VALUES = 1 << 33
_MAX_LISTED = 1 << 31
# Entries are listed so many at a time, which bounds the memory.
_PIECE_SIZE = 1 << 18
# Masks often come out equal. Those of a map are compared by value, if they have no more values than this in all.
_COMPARED_BELOW = 1 << 24


class Terms(NamedTuple):
    """One entry for each diagonal of each pair of ciphertexts.

    Many baby steps go in two rounds, which take far fewer keys. `firsts` is the share of the first, whose rotations
    follow one another as chained giant steps do.
    """

    outputs: Integers
    giants: Integers
    inputs: Integers
    babies: Integers
    firsts: Integers


class Partner(NamedTuple):
    """The imaginary part of each input: the one so many `inputs` on, rotated by `shift`.

    With x' in that place, one product with the diagonal a − i·a' has x·a + x'·a' as its real part.
    """

    inputs: int
    shift: int


class Submatrix(NamedTuple):
    """A matrix from some of the core's input ciphertexts, each after a shift, to some of its outputs."""

    inputs: list[list[int]]
    outputs: list[int]
    matrix: BlockMatrix


class Diagonals:
    """The diagonals of one reduction. A label names one by its output ciphertext, input ciphertext and shift."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._source, self._target = reduction.source, reduction.target
        self._modulus = min(self._source.period, self._target.period)

    def locate(self, entries: Places) -> Integers:
        """Each entry's label."""
        ends, starts = self._target.positions_of(entries.rows), self._source.positions_of(entries.columns)
        return self._label(self._add(self._of_rows(ends), self._of_columns(starts)))

    def _of_rows(self, positions: Integers) -> Integers:
        """A row's share of a code, which is a label with a spare bit above its shift, so that codes can be added."""
        pairs = (positions >> len(self._target.bits)) * self._source.count
        return 2 * self._modulus * pairs + (positions & ~self._source.copies & (self._modulus - 1))

    def _of_columns(self, positions: Integers) -> Integers:
        return 2 * self._modulus * (positions >> len(self._source.bits)) + (-positions & (self._modulus - 1))

    def _add(self, first: Integers, second: Integers) -> Integers:
        return (first + second) & ~self._modulus

    def _label(self, codes: Integers) -> Integers:
        return ((codes >> 1) & -self._modulus) + (codes & (self._modulus - 1))

    def labels(self) -> Integers:
        """The labels of all the diagonals, in order.

        An entry takes one place from each pattern of the core. Where the layouts keep the patterns apart, its code is
        the sum of those places' codes, so the distinct codes follow one pattern at a time. Patterns that a layout
        mixes, as a flat one can across ciphertexts, go through their places together.
        """
        core, source, target = self._reduction.core, self._source, self._target
        self._limit(max(source.count * source.period, target.count * target.period) <= MAX_SLOTS)
        found = [pattern for factor in core.factors for pattern in patterns(factor.block)]
        rows = _by_pattern(self._of_rows(target.positions()), target.shape, [f.outputs for f in core.factors])
        columns = _by_pattern(self._of_columns(source.positions()), source.shape, [f.inputs for f in core.factors])
        apart = [
            self._stands_apart(rows, found, at, 0) and self._stands_apart(columns, found, at, 1)
            for at in range(len(found))
        ]
        groups = [[at] for at in range(len(found)) if apart[at]] + [[at for at in range(len(found)) if not apart[at]]]
        codes = np.zeros(1, np.int64)
        own = (self._distinct(self._listed(found, group, rows, columns)) for group in groups)
        for more in sorted(own, key=len, reverse=True):
            step = max(1, _PIECE_SIZE // max(1, len(codes)))
            codes = self._distinct(self._add(codes[:, None], more[at : at + step]) for at in range(0, len(more), step))
        return self._label(codes)

    def _stands_apart(self, codes: Integers, found: Sequence[Pattern], at: int, side: int) -> bool:
        """Whether a pattern's row or column adds the same to a code, whatever those of the others are."""
        if (size := found[at].shape[side]) == 1:
            return True
        codes = codes.reshape(math.prod(pattern.shape[side] for pattern in found[:at]), size, -1)
        return np.array_equal(codes, self._add(codes[:, :1], codes[:1, :, :1]))

    def _listed(
        self, found: Sequence[Pattern], group: list[int], rows: Integers, columns: Integers
    ) -> Iterator[Integers]:
        """The codes of the product of some patterns, the others being at their first row and column."""
        count = math.prod(len(found[at].rows) for at in group)
        self._limit(count <= _MAX_LISTED)
        for start in range(0, count, _PIECE_SIZE):
            rest = np.arange(start, min(count, start + _PIECE_SIZE))
            row = column = np.zeros_like(rest)
            for at in group:
                rest, index = np.divmod(rest, len(found[at].rows))
                down, across = (math.prod(pattern.shape[side] for pattern in found[at + 1 :]) for side in range(2))
                row, column = row + down * found[at].rows[index], column + across * found[at].columns[index]
            yield self._add(rows[row], columns[column])

    def _distinct(self, pieces: Iterator[Integers]) -> Integers:
        codes = np.zeros(0, np.int64)
        for piece in pieces:
            codes = np.sort(np.concatenate([codes, piece.ravel()]))
            codes = codes[np.diff(codes, prepend=-1) != 0]
            self._limit(len(codes) <= _MAX_DIAGONALS)
        return codes

    def _limit(self, holds: bool) -> None:
        if not holds:
            core = self._reduction.core
            raise PlanningError(
                f"A linear map from shape {core.input_shape} to {core.output_shape} needs too many diagonals. "
                "Use a smaller example batch or a smaller layer."
            )

    @property
    def is_chained(self) -> bool:
        """Chained giant steps save keys. A very large matrix does without, so that ranks can share out its steps."""
        return count_entries(self._reduction.core) < _CHAINED_BELOW

    def partners(self, labels: Integers) -> list[tuple[Partner, Integers]]:
        """Ways to take the diagonals in pairs, each with the label of every diagonal's pair: that of its first."""
        modulus, count = self._modulus, self._source.count
        shifts, found = labels & (modulus - 1), []
        if count > 1:
            found.append((Partner(1, 0), labels - labels // modulus % count % 2 * modulus))
        if len(distinct := np.flatnonzero(np.bincount(shifts))) > 1:
            step = commonest_step(distinct, modulus)
            low = step & -step
            is_second = (shifts * pow(step // low, -1, modulus)) & low != 0
            found.append((Partner(0, step), labels - shifts + (shifts - step * is_second) % modulus))
        return found

    def terms(self, labels: Integers, keys: Keys, groups: int) -> Terms:
        """For a core that runs on so many `groups` of ciphertexts."""
        pairs, shifts = np.divmod(labels, self._modulus)
        outputs, inputs = np.divmod(pairs, self._source.count)
        is_used = np.bincount(shifts, minlength=self._modulus) > 0
        distinct, which = np.flatnonzero(is_used), is_used.cumsum()[shifts] - 1
        counts = groups * int(np.count_nonzero(np.bincount(inputs))), groups * self._target.count
        babies, giants = split_shifts(distinct, self._modulus, keys, self.is_chained, *counts)
        firsts = np.zeros_like(babies)
        own, where = np.unique(babies, return_inverse=True)
        if len(own) > _ONE_ROUND:
            seconds, firsts = split_shifts(own, self._modulus, keys, True, 0, counts[0])
            babies, firsts = (seconds + firsts)[where], firsts[where]
        return Terms(outputs, giants[which], inputs, babies[which], firsts[which])

    def shifted(self, terms: Terms) -> Integers:
        """A number for each term's input after the first round of baby steps."""
        return terms.inputs * self._modulus + terms.firsts

    def moves(self, labels: Integers) -> tuple[Integers, Integers, Integers] | None:
        """Outputs, inputs and shifts, if each diagonal is the gain in all the used slots and so needs no product."""
        core = self._reduction.core
        if self._reduction.needs_mask or not has_only_ones(core):
            return None
        source, half = self._source, self._modulus // 2
        outputs, inputs = np.divmod(labels // self._modulus, source.count)
        along = (np.bincount(offset // source.period) for offset in source.offsets)
        sizes = reduce(np.multiply.outer, (counts[counts > 0] for counts in along), np.ones(1, np.int64)).ravel()
        shifts = (labels + half) % self._modulus - half
        return (outputs, inputs, shifts) if int(sizes[inputs].sum()) == count_entries(core) else None

    def matrices(self, terms: Terms, gain: float, partner: Partner | None) -> Iterator[Submatrix]:
        """The matrices for the terms of all `labels`, one for each set of ciphertexts that depend on each other."""
        # A server loads this module, and starts sooner without SciPy.
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        if not len(terms.outputs):
            return
        formula, named = self._formula(gain), terms
        if (sliding := self._reduction.sliding).bits:
            giants = sliding.inside + terms.giants % formula.period
            named = terms._replace(giants=giants, babies=(terms.babies + terms.giants - giants) % self._modulus)
        arguments = np.stack(named[:4], 1)
        if partner:
            seconds = np.minimum(terms.inputs + partner.inputs, self._source.count - 1)
            second = named._replace(inputs=seconds, babies=named.babies + partner.shift)
            arguments = np.concatenate([arguments, np.stack(second[:4], 1)])
        size = len(arguments) * formula.period // formula.grain
        self._limit(size <= _MAX_VALUES)
        if size > _COMPARED_BELOW or formula.core.weighted:
            kinds = formula.kinds(arguments)
        else:
            values = formula.diagonals(arguments) + 0.0
            while (half := values.shape[1] // 2) and np.array_equal(values[:, :half], values[:, half:]):
                values = values[:, :half]
            formula, kinds = replace(formula, period=values.shape[1] * formula.grain), number_rows(values)
        if partner:
            arguments = np.stack(np.split(arguments, 2), 1)
            kinds = np.ravel_multi_index(np.split(kinds, 2), (kinds.max() + 1,) * 2)
        size = self._source.count + self._target.count
        links = (np.ones(len(arguments)), (terms.inputs, self._source.count + terms.outputs))
        _, component = connected_components(coo_array(links, (size, size)), directed=False)
        order = np.argsort(component[terms.inputs], kind="stable")
        shifted, babies = self.shifted(terms), terms.babies - terms.firsts
        for members in np.split(order, np.flatnonzero(np.diff(component[terms.inputs[order]])) + 1):
            sources, local_inputs = np.unique(shifted[members], return_inverse=True)
            inputs = np.stack(np.divmod(sources, self._modulus), 1)
            outputs, local_outputs = np.unique(terms.outputs[members], return_inverse=True)
            _, first, numbers = np.unique(kinds[members], return_index=True, return_inverse=True)
            table = np.stack([local_outputs, terms.giants[members], local_inputs, babies[members], numbers], 1)
            table, own = table[np.lexsort(table.T[::-1])], arguments[members[first]]
            matrix = BlockMatrix(len(inputs), len(outputs), table, own, None, self.is_chained, formula)
            yield Submatrix(inputs.tolist(), outputs.tolist(), matrix)

    def _formula(self, gain: float) -> MapFormula:
        period, repeats = self._reduction.diagonal_period, self._reduction.repeats
        # The lowest bit across which the diagonals do not repeat: runs of so many slots hold one value.
        grain = min(period, ~repeats & (repeats + 1))
        core = self._reduction.core
        core = core if gain == 1 else replace(core, gain=core.gain * gain)
        return MapFormula(core, self._source, self._target, period, grain)


def _by_pattern(codes: Integers, shape: tuple[int, ...], groups: Sequence[tuple[int, ...]]) -> Integers:
    """From the row-major order of a tensor to that of the Kronecker product over these groups of its axes."""
    axes = [axis for group in groups for axis in group]
    return codes.reshape(shape).transpose(axes + [axis for axis in range(len(shape)) if axis not in axes]).ravel()
