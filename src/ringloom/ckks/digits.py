"""Inputs in digits: a client sends a number as zeros and ones, from which any look-up in a table is linear."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.storage.fields import Fields

_MAX_RADIX = 2**28
_MAX_FACTORS = 8


@dataclass(frozen=True)
class Digits:
    """A whole number x as `radix` entries, of which number x − `low` is 1.

    Where those entries span many ciphertexts, the number of the ciphertext is written in digits again, of the radices
    `factors`, highest first. The client then sends one ciphertext for each value of each digit, and the server
    multiplies one of each.
    """

    radix: int
    low: int = 0
    factors: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The entries for each number."""
        return self.radix

    def encode(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Adds a last axis of `size` entries."""
        return (np.rint(values)[..., None] == np.arange(self.low, self.low + self.radix)).astype(np.float64)

    def factorise(self, ciphertexts: NDArray[np.float64]) -> NDArray[np.float64]:
        """From [..., ciphertexts, slots] with at most one 1 in each slot, to those of the digits in turn."""
        *leading, count, slots = ciphertexts.shape
        padding = [(0, 0)] * len(leading) + [(0, math.prod(self.factors) - count), (0, 0)]
        cube, axes = np.pad(ciphertexts, padding).reshape(*leading, *self.factors, slots), len(self.factors)
        others = (tuple(len(leading) + other for other in range(axes) if other != axis) for axis in range(axes))
        return np.concatenate([cube.sum(each) for each in others], -2)

    def to_json(self) -> dict[str, Any]:
        return {"radix": self.radix, "low": self.low, "factors": list(self.factors)}

    @classmethod
    def from_json(cls, fields: Fields) -> "Digits":
        factors = tuple(entry.integer(1, _MAX_RADIX) for entry in fields["factors"].entries(most=_MAX_FACTORS))
        return cls(fields["radix"].integer(1, _MAX_RADIX), fields["low"].integer(-(2**53), 2**53), factors)
