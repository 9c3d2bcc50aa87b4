"""Residues packed to the width of their prime: a little-endian bit stream, eight values in `width` bytes.

Polynomials are a `U8` tensor with a row for each. A row holds its limbs in order, special primes first. A limb is N
residues as a little-endian bit stream, each as wide as the limb's prime q. Unless `ntt` is false, residue i is the
polynomial's value at ψ^(2·reverse(i) + 1). There `reverse` reverses log2(N) bits, ψ = g^((q − 1)/2N), and g is the
least quadratic non-residue modulo q.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_OCTET = 8
_WORD_BYTES = 8


def packed_bytes(n: int, primes: Iterable[int]) -> int:
    """The saved size of one polynomial of `n` residues on each of `primes`."""
    return n * sum(prime.bit_length() for prime in primes) // 8


def pack(values: NDArray[np.int64], width: int) -> bytes:
    """Packs a multiple of eight values in [0, 2^width), for a width of at most 57."""
    octets = values.astype(np.uint64).reshape(-1, _OCTET)
    # Each octet gets a spare word, so that no two words of one pass overlap.
    rows = np.zeros((len(octets), width + _WORD_BYTES), np.uint8)
    for index in range(_OCTET):
        start, shift = divmod(index * width, 8)
        words: NDArray[np.uint64] = np.ndarray(len(octets), "<u8", rows, start, (rows.shape[1],))
        words |= octets[:, index] << np.uint64(shift)
    return rows[:, :width].tobytes()


def unpack(data: bytes, width: int, out: NDArray[np.int64]) -> None:
    """Inverts `pack` into the contiguous vector `out`."""
    padded, octets = data + bytes(_WORD_BYTES), out.view(np.uint64).reshape(-1, _OCTET)
    for index in range(_OCTET):
        start, shift = divmod(index * width, 8)
        words: NDArray[np.uint64] = np.ndarray(len(octets), "<u8", padded, start, (width,))
        np.right_shift(words, np.uint64(shift), out=octets[:, index])
    octets &= np.uint64((1 << width) - 1)
