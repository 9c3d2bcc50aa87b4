"""A linear map from some ciphertexts to others, as diagonals grouped into baby and giant steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Counts(NamedTuple):
    """The work in a `BlockMatrix`: rotations of inputs, rotations of inner sums, and plaintext products."""

    baby_steps: int
    giant_steps: int
    products: int


def chain_steps(giants: Iterable[int]) -> list[tuple[int, int]]:
    """Horner's rule for Σ roll(sum_g, g): each g, largest first, with the shift that follows the addition of its sum.

    Evenly spaced giant steps then need one key between them, and take no more rotations.
    """
    ordered = sorted(set(giants), reverse=True)
    return [(giant, giant - following) for giant, following in zip(ordered, [*ordered[1:], 0], strict=True)]


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """y[output] = Σ_giant roll(Σ diagonal(number) · roll(x[input], baby), giant), as `torch.roll` shifts.

    `terms` has a row (output, giant, input, baby, number) for each product, sorted. Shifts are signed, every output
    has a term, and terms may share a diagonal. A diagonal repeats in the slots, and is stored for one period.

    `values` is float64 [diagonals, period]. With `codes`, it has a few values for each diagonal, and
    diagonal(n) = values[n, codes[n]]: the weights of a convolution or a batch recur in many slots.

    If `chained`, no giant step is negative, and they follow one another as `chain_steps` says.
    """

    inputs: int
    outputs: int
    terms: NDArray[np.int64]
    values: Floats
    codes: NDArray[np.uint8] | None = None
    chained: bool = False

    @property
    def period(self) -> int:
        return (self.values if self.codes is None else self.codes).shape[1]

    @property
    def diagonal_count(self) -> int:
        return len(self.values)

    def diagonal(self, number: int) -> Floats:
        return self.values[number] if self.codes is None else self.values[number][self.codes[number]]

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
        giants, babies = (np.unique(self.terms[:, column : column + 2], axis=0)[:, 1] for column in (0, 2))
        return Counts(int(np.count_nonzero(babies)), int(np.count_nonzero(giants)), len(self.terms))

    def apply(self, x: Floats) -> Floats:
        """In the clear: [*leading, inputs, slots] to [*leading, outputs, slots]."""
        y = np.zeros((*x.shape[:-2], self.outputs, x.shape[-1]))
        for output, giant, source, baby, number in self.terms.tolist():
            diagonal = np.tile(np.roll(self.diagonal(number), giant), x.shape[-1] // self.period)
            y[..., output, :] += diagonal * np.roll(x[..., source, :], baby + giant, -1)
        return y

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """The matrix as named plain tensors, which `from_tensors` reads."""
        arrays = {
            "size": np.array([self.inputs, self.outputs, self.chained]),
            "terms": self.terms,
            "values": self.values,
        }
        if self.codes is not None:
            arrays["codes"] = self.codes
        return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "BlockMatrix":
        inputs, outputs, chained = tensors["size"].tolist()
        codes = tensors["codes"].numpy() if "codes" in tensors else None
        return cls(inputs, outputs, tensors["terms"].numpy(), tensors["values"].numpy(), codes, bool(chained))
