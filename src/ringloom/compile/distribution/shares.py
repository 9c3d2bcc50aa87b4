"""Splits the diagonals of one linear transform among ranks.

Its products form a table: a row for each giant step of each output, a column for each baby step of each input. A rank
takes a rectangle, and pays for the rotations, and holds the keys, of only those rows and columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.block_matrix import BlockMatrix

Indices = NDArray[np.int64]
_OUTPUT, _GIANT, _INPUT, _BABY, _DIAGONAL = range(5)


@dataclass(frozen=True, eq=False)
class Share:
    """Some of the `terms` of a whole matrix."""

    whole: BlockMatrix
    terms: Indices

    @cached_property
    def inputs(self) -> list[int]:
        return np.unique(self.terms[:, _INPUT]).tolist()

    @cached_property
    def outputs(self) -> list[int]:
        return np.unique(self.terms[:, _OUTPUT]).tolist()

    @cached_property
    def outline(self) -> BlockMatrix:
        """The matrix from just these inputs to just these outputs. It still refers to all the diagonals."""
        terms = self._renumbered(_OUTPUT, _INPUT)
        return replace(self.whole, inputs=len(self.inputs), outputs=len(self.outputs), terms=terms)

    def matrix(self) -> BlockMatrix:
        """The same, with its own diagonals and no others. A formula for them stays shared."""
        numbers, whole = np.unique(self.terms[:, _DIAGONAL]), self.whole
        terms = self._renumbered(_OUTPUT, _INPUT, _DIAGONAL)
        codes = None if whole.codes is None else whole.codes[numbers]
        return replace(self.outline, terms=terms, values=whole.values[numbers], codes=codes)

    def _renumbered(self, *columns: int) -> Indices:
        terms = self.terms.copy()
        for column in columns:
            terms[:, column] = np.unique(terms[:, column], return_inverse=True)[1]
        return terms


def _runs(keys: Indices, count: int) -> Indices:
    """For each term, which of `count` runs of about equal length it falls in. Terms of one key stay together."""
    _, inverse, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    middles = np.cumsum(sizes) - sizes / 2
    return (middles * count // len(keys)).astype(np.int64)[inverse]


def _grids(ranks: int) -> Iterator[tuple[int, int]]:
    """(rows, columns) that fill all the ranks, or a power of two of them."""
    for used in sorted({ranks, *(1 << k for k in range(1, ranks.bit_length()))}):
        yield from ((rows, used // rows) for rows in range(used, 0, -1) if used % rows == 0)


def candidate_splits(matrix: BlockMatrix, ranks: int, slots: int) -> Iterator[list[Share]]:
    """Ways to divide the terms into from two to `ranks` shares, those of the fewest first.

    None needs a key that the whole matrix does not, as a piece from the middle of a chain of giant steps would.
    """
    terms, keys = matrix.terms, {shift % slots for shift in matrix.shifts}
    # Shifts are signed and below 2^31 in size, so these keys sort by ciphertext and then by shift.
    row_keys, column_keys = ((terms[:, column] << 32) + terms[:, column + 1] for column in (_OUTPUT, _INPUT))
    for rows, columns in _grids(ranks):
        cells = _runs(row_keys, rows) * columns + _runs(column_keys, columns)
        shares = [Share(matrix, terms[cells == cell]) for cell in np.unique(cells)]
        if len(shares) > 1 and all(shift % slots in keys for share in shares for shift in share.outline.shifts):
            yield shares
