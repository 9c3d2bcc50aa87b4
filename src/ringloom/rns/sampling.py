"""The distributions that encryption draws from, each a pure function of a 256-bit seed.

Bits come from AES-256 in counter mode. No generator outlives a call, so there is no state to copy, save or inherit in
a fork. A seed serves one purpose: one that is published, for a uniform polynomial, never yields a secret or an error.

In files, seeds stand for uniform polynomials: the second half of a key, and of a ciphertext fresh from the secret key.
The limb of prime q is the AES-256-CTR stream with the seed as key and the big-endian counter starting at q·2^64, read
as N little-endian 64-bit words modulo q. Words at or above the largest multiple of q below 2^64 are replaced, in order,
by the next words of the stream, until none is left.
"""

import hmac
import math
import os
from collections.abc import Callable
from decimal import Decimal, localcontext
from functools import cache
from itertools import accumulate

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from ringloom.support.bits import is_power_of_two

Seeds = Callable[[str], bytes]
"""Gives a seed for a label. No two draws may have the same label."""

SEED_BYTES = 32
# The deviation of an error, as the security tables assume it.
SIGMA = 3.2
# Stream numbers. A uniform limb's is its prime, which is larger than any of these.
_TERNARY, _SPARSE, _GAUSSIAN = range(3)
_ZEROS = memoryview(bytes(1 << 19))
# A table on this many leading bits decides most Gaussian draws, and only the others take more random bits.
_COARSE_BITS = 16
_TABLE_SIGMA_LIMIT = 64


def _entropy(count: int) -> bytes:
    return os.urandom(count)


def fresh_seed() -> bytes:
    """A seed from the operating system."""
    return _entropy(SEED_BYTES)


def fresh(label: str) -> bytes:
    """The `Seeds` that never repeat."""
    return fresh_seed()


def derived(seed: bytes, purpose: str) -> Seeds:
    """Seeds that follow from this one by HMAC-SHA-256, and are independent for each purpose and label."""
    own = hmac.digest(seed, purpose.encode(), "sha256")
    return lambda label: hmac.digest(own, label.encode(), "sha256")


class _Stream:
    """The encryptions of the blocks (number, 0), (number, 1), ..., each half a big-endian 64-bit integer."""

    def __init__(self, seed: bytes, number: int) -> None:
        if len(seed) != SEED_BYTES:
            raise ValueError(f"A seed has {SEED_BYTES} bytes, not {len(seed)}.")
        self._cipher = Cipher(algorithms.AES(seed), modes.CTR((number << 64).to_bytes(16))).encryptor()

    def fill(self, words: NDArray[np.unsignedinteger]) -> None:
        target = words.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            chunk = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(chunk)], chunk)

    def draw(self, count: int, dtype: type[np.unsignedinteger] = np.uint64) -> NDArray[np.unsignedinteger]:
        words = np.empty(count, dtype)
        self.fill(words)
        return words

    def fill_for(self, words: NDArray[np.unsignedinteger], modulus: int) -> NDArray[np.intp]:
        """Words that are uniform modulo `modulus`: one past its last whole multiple gives way to the next drawn.

        Returns the positions of those that gave way.
        """
        span = 1 << (8 * words.itemsize)
        largest = span // modulus * modulus - 1
        self.fill(words)
        replaced = rejected = np.flatnonzero(words > largest)
        while len(rejected):
            words[rejected] = self.draw(len(rejected), words.dtype.type)
            rejected = rejected[words[rejected] > largest]
        return replaced


def fill_uniform(words: NDArray[np.uint64], seed: bytes, q: int) -> None:
    """Writes 64-bit words whose remainders modulo q are uniform. Saved seeds depend on exactly this procedure."""
    _Stream(seed, q).fill_for(words, q)


def replacements(seed: bytes, q: int, n: int) -> NDArray[np.int64]:
    """Rows of a position and a residue: where a uniform limb of n words is not its stream's own word modulo q."""
    words = np.empty(n, np.uint64)
    positions = _Stream(seed, q).fill_for(words, q)
    return np.stack([positions, (words[positions] % np.uint64(q)).astype(np.int64)], axis=1)


def ternary(seed: bytes, n: int) -> NDArray[np.int64]:
    """n values, uniform on {-1, 0, 1}."""
    words = np.empty(n, np.uint8)
    _Stream(seed, _TERNARY).fill_for(words, 3)
    return (words % 3).astype(np.int64) - 1


def sparse_ternary(seed: bytes, n: int, weight: int) -> NDArray[np.int64]:
    """Uniform among the vectors of n values, a power of two, in which `weight` are ±1 and the rest zero."""
    if not is_power_of_two(n) or not 0 <= weight <= n:
        raise ValueError(f"Cannot place {weight} values among {n}.")
    stream = _Stream(seed, _SPARSE)
    values = np.zeros(n, np.int64)
    placed = 0
    while placed < weight:
        sign, position = divmod(int(stream.draw(1)[0]) % (2 * n), n)
        if not values[position]:
            values[position], placed = 2 * sign - 1, placed + 1
    return values


@cache
def _gaussian_table(sigma: float) -> tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[np.bool_]]:
    """2^64 times the distribution function; and by a word's leading bits, the value and whether those leave it open."""
    reach = math.ceil(9 * sigma)  # the mass beyond is below 2^-61
    with localcontext(prec=50):
        masses = [(-Decimal(x * x) / (2 * Decimal(sigma) ** 2)).exp() for x in range(-reach, reach + 1)]
        *partial_sums, total = accumulate(masses)
        thresholds = np.array([int(mass / total * (1 << 64)) for mass in partial_sums], np.uint64)
    shift = np.uint64(64 - _COARSE_BITS)
    values = np.searchsorted(thresholds, np.arange(1 << _COARSE_BITS, dtype=np.uint64) << shift, side="right") - reach
    undecided = np.zeros(1 << _COARSE_BITS, np.bool_)
    undecided[thresholds >> shift] = True
    return thresholds, values, undecided


def gaussian(seed: bytes, shape: int | tuple[int, ...], sigma: float = SIGMA) -> NDArray[np.int64]:
    """The discrete Gaussian on the integers, by inverting its distribution function at 64 bits. For small sigma."""
    if not 0 < sigma <= _TABLE_SIGMA_LIMIT:
        raise ValueError(f"sigma must lie in (0, {_TABLE_SIGMA_LIMIT}], not {sigma}.")
    thresholds, coarse, undecided = _gaussian_table(sigma)
    stream = _Stream(seed, _GAUSSIAN)
    leading = stream.draw(int(np.prod(shape)), np.uint16)
    values, open_ = coarse.take(leading), np.flatnonzero(undecided.take(leading))
    words = (leading[open_].astype(np.uint64) << (64 - _COARSE_BITS)) | (stream.draw(len(open_)) >> _COARSE_BITS)
    values[open_] = np.searchsorted(thresholds, words, side="right") - len(thresholds) // 2
    return values.reshape(shape)
