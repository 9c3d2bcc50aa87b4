"""Inputs in digits: a client sends a number as zeros and ones, from which a look-up or a comparison is linear."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.storage.fields import Fields
from ringloom.support.bits import floor_log2

RADICES = (4, 16, 256)
"""The radices in which a float may be written."""
FLOAT32_WHOLE, FLOAT64_WHOLE = 2**24, 2**53
"""float32 and float64 hold every whole number up to these."""
_MAX_RADIX = 2**28
_MAX_FACTORS = 8


@dataclass(frozen=True)
class Digits:
    """A whole number x as `radix` entries, of which number x − `low` is 1.

    Where those entries span many ciphertexts, the number of the ciphertext is written in digits again, of the radices
    `factors`, highest first. The client then sends one ciphertext for each value of each digit, and the server
    multiplies one of each.

    With `bits`, x is any number. It is rounded to a float of so many bits, whose place among all such floats is written
    in digits of that `radix`, highest first. Entry v of a digit is 1 if the digit exceeds v. No digit exceeds its last
    entry, so with `units`, one for each index along the tensor's last axis, that of the first digit is x / unit.
    """

    radix: int
    low: int = 0
    factors: tuple[int, ...] = ()
    bits: int = 0
    units: tuple[float, ...] = ()

    @property
    def places(self) -> int:
        """The digits of a number."""
        return self.bits // floor_log2(self.radix) if self.bits else 1

    @property
    def size(self) -> int:
        """The entries for each number."""
        return self.radix * self.places

    def encode(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Adds a last axis of `size` entries."""
        if not self.bits:
            return (np.rint(values)[..., None] == np.arange(self.low, self.low + self.radix)).astype(np.float64)
        entries = (self.split(values)[..., None] > np.arange(self.radix, dtype=np.uint8)).astype(np.float64)
        if self.units:
            entries[..., 0, -1] = values / np.squeeze(self.units)
        return entries.reshape(*values.shape, self.size)

    def split(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Adds a last axis with the digits of each float."""
        shifts = np.arange(self.places - 1, -1, -1, dtype=np.uint64) * np.uint64(floor_log2(self.radix))
        return ((ordinals(values, self.bits)[..., None] >> shifts) & np.uint64(self.radix - 1)).astype(np.uint8)

    def factorise(self, ciphertexts: NDArray[np.float64]) -> NDArray[np.float64]:
        """From [..., ciphertexts, slots] with at most one 1 in each slot, to those of the digits in turn."""
        *leading, count, slots = ciphertexts.shape
        padding = [(0, 0)] * len(leading) + [(0, math.prod(self.factors) - count), (0, 0)]
        cube = np.pad(ciphertexts, padding).reshape(*leading, *self.factors, slots)
        axes = len(self.factors)
        others = (tuple(len(leading) + other for other in range(axes) if other != axis) for axis in range(axes))
        return np.concatenate([cube.sum(each) for each in others], -2)

    def to_json(self) -> dict[str, Any]:
        return {"radix": self.radix, "low": self.low, "factors": list(self.factors)} | (
            {"bits": self.bits, "units": list(self.units)} if self.bits else {}
        )

    @classmethod
    def from_json(cls, fields: Fields) -> "Digits":
        factors = tuple(entry.integer(1, _MAX_RADIX) for entry in fields["factors"].entries(most=_MAX_FACTORS))
        radix, low = fields["radix"].integer(1, _MAX_RADIX), fields["low"].integer(-(2**53), 2**53)
        if "bits" not in fields.members():
            return cls(radix, low, factors)
        bits = fields["bits"].integer(32, 64)
        units = tuple(entry.number() for entry in fields["units"].entries())
        if bits % 32 or radix not in RADICES or factors or not all(0 < unit < math.inf for unit in units):
            fields.refuse(f"digits of 32 or 64 bits, with a radix among {RADICES} and positive units")
        return cls(radix, low, factors, bits, units)


@np.errstate(over="ignore")
def ordinals(values: NDArray[Any], bits: int) -> NDArray[np.uint64]:
    """Whole numbers in the order of the floats of so many bits. Both zeros get the same."""
    pattern = np.asarray(np.asarray(values).astype(f"f{bits // 8}") + 0).view(f"u{bits // 8}").astype(np.uint64)
    sign = np.uint64(1 << (bits - 1))
    return np.where(pattern & sign, pattern ^ np.uint64((1 << bits) - 1), pattern | sign)


@np.errstate(over="ignore")
def down_to_float32(values: NDArray[Any]) -> NDArray[np.float64]:
    """The greatest float32 that is no larger. A float32 exceeds that just if it exceeds the value."""
    nearest = values.astype(np.float32)
    return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest).astype(np.float64)


def from_ordinals(numbers: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Inverts `ordinals` for 64 bits."""
    sign = np.uint64(1 << 63)
    return np.where(numbers & sign, numbers ^ sign, ~numbers).view(np.float64)
