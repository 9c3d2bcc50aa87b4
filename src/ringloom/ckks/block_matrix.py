"""A linear map from some ciphertexts to others, as diagonals grouped into baby and giant steps."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ringloom.support.arrays import Array, on_host, shown

Floats = NDArray[np.float64]


class Counts(NamedTuple):
    """The work in a `BlockMatrix`: rotations of inputs, rotations of inner sums, and plaintext products."""

    baby_steps: int
    giant_steps: int
    products: int


def count_rotations(ciphertexts: NDArray[np.int64], shifts: NDArray[np.int64]) -> int:
    """The distinct pairs of a ciphertext and a shift other than zero."""
    pairs = np.sort(((ciphertexts << 32) + shifts)[shifts != 0])
    return int(np.count_nonzero(pairs[1:] != pairs[:-1])) + (len(pairs) > 0)


def chain_steps(giants: Iterable[int]) -> list[tuple[int, int]]:
    """Horner's rule for Σ roll(sum_g, g): each g, largest first, with the shift that follows the addition of its sum.

    Evenly spaced giant steps then need one key between them, and take no more rotations.
    """
    ordered = sorted(set(giants), reverse=True)
    return [(giant, giant - following) for giant, following in zip(ordered, [*ordered[1:], 0], strict=True)]


class Formula(Hashable, Protocol):
    """Makes diagonals when they are asked for. Each is constant over runs of `grain` slots."""

    @property
    def period(self) -> int: ...

    @property
    def grain(self) -> int: ...

    def diagonals(self, arguments: NDArray[np.int64]) -> Floats:
        """[len(arguments), period / grain]: a value for each run."""

    def to_tensors(self) -> dict[str, Array]: ...


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """y[output] = Σ_giant roll(Σ diagonal(number) · roll(x[input], baby), giant), as `torch.roll` shifts.

    `terms` has a row (output, giant, input, baby, number) for each product, sorted. Shifts are signed, every output
    has a term, and terms may share a diagonal. A diagonal repeats in the slots, and is stored for one period.

    `values` has a row for each diagonal. That is the diagonal itself; or with `formula`, the integers from which that
    makes it; or with `codes`, as earlier files have them, a few values: diagonal(n) = values[n, codes[n]].
    With `formula`, a complex diagonal a − i·b has two such rows, for a and for b.

    If `chained`, no giant step is negative, and they follow one another as `chain_steps` says.
    """

    inputs: int
    outputs: int
    terms: NDArray[np.int64]
    values: NDArray[Any]
    codes: NDArray[np.uint8] | None = None
    chained: bool = False
    formula: Formula | None = None

    @property
    def period(self) -> int:
        return self.formula.period if self.formula else (self.values if self.codes is None else self.codes).shape[1]

    @property
    def grain(self) -> int:
        """Every diagonal is constant over aligned runs of so many slots."""
        return self.formula.grain if self.formula else 1

    @property
    def is_real(self) -> bool:
        return self.values.dtype.kind != "c" and self.values.ndim == 2

    @property
    def diagonal_count(self) -> int:
        return len(self.values)

    def runs(self, numbers: Sequence[int]) -> NDArray[Any]:
        """[len(numbers), period / grain]: the diagonals, with one value for each run."""
        rows = self.values.take(numbers, 0)
        if self.codes is not None:
            return np.stack([row[self.codes[number]] for row, number in zip(rows, numbers, strict=True)])
        if self.formula and rows.ndim == 3:
            runs = np.empty((len(rows), self.period // self.grain), complex)
            runs.real, runs.imag = self.formula.diagonals(rows[:, 0]), -self.formula.diagonals(rows[:, 1])
            return runs
        return self.formula.diagonals(rows) if self.formula else rows

    def diagonals(self, numbers: Sequence[int]) -> Floats:
        """[len(numbers), period]."""
        return self.runs(numbers) if self.grain == 1 else self.runs(numbers).repeat(self.grain, 1)

    def diagonal(self, number: int) -> Floats:
        return self.diagonals([number])[0]

    @cached_property
    def shifts(self) -> frozenset[int]:
        """The shifts that need a rotation key."""
        giants = self.terms[:, 1].tolist()
        if self.chained:
            groups = (self.terms[self.terms[:, 0] == output, 1].tolist() for output in range(self.outputs))
            giants = [shift for group in groups for _, shift in chain_steps(group)]
        return frozenset(giants + self.terms[:, 3].tolist()) - {0}

    @cached_property
    def counts(self) -> Counts:
        babies, giants = (count_rotations(*self.terms[:, column : column + 2].T) for column in (2, 0))
        return Counts(babies, giants, len(self.terms))

    def apply(self, x: Floats) -> Floats:
        """In the clear: [*leading, inputs, slots] to [*leading, outputs, slots]."""
        y = np.zeros((*x.shape[:-2], self.outputs, x.shape[-1]), np.result_type(x, self.diagonal(0)))
        for output, giant, source, baby, number in self.terms.tolist():
            diagonal = np.tile(np.roll(self.diagonal(number), giant), x.shape[-1] // self.period)
            y[..., output, :] += diagonal * np.roll(x[..., source, :], baby + giant, -1)
        return y

    def to_tensors(self) -> dict[str, Array]:
        """The matrix as named plain tensors, which `from_tensors` reads. Those of a formula are the caller's to add."""
        arrays = {
            "size": np.array([self.inputs, self.outputs, self.chained]),
            "terms": self.terms,
            "values": self.values,
        }
        if self.codes is not None:
            arrays["codes"] = self.codes
        return {name: shown(np.ascontiguousarray(array)) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array], formula: Formula | None = None) -> "BlockMatrix":
        inputs, outputs, chained = tensors["size"].tolist()
        codes = on_host(tensors["codes"]) if "codes" in tensors else None
        return cls(
            inputs, outputs, on_host(tensors["terms"]), on_host(tensors["values"]), codes, bool(chained), formula
        )
