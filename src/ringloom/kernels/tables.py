"""The numbers that define the transform on every device: roots, twiddles and automorphism indices.

Word `i` of a transformed limb is the polynomial's value at ψ^(2·bitreverse(i) + 1). Here ψ = g^((q − 1) / 2N), for the
least quadratic non-residue g modulo q. The order costs one more shuffle per vector than a private one, and in return:

- an automorphism maps whole vectors to whole vectors, so it is one load and one shuffle;
- a plaintext that repeats in the slots has runs of equal words, and is stored at a fraction of the size;
- files and key seeds hold transformed values, so loading needs no transform.
"""

from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int64]


def root(q: int, log_n: int) -> int:
    """ψ = g^((q - 1) / 2N) for the least quadratic non-residue g: a primitive 2N-th root of unity.

    Saved ciphertexts and key seeds are in the transform's domain, so this choice is part of the file format.
    """
    generator = next(g for g in count(2) if pow(g, (q - 1) // 2, q) == q - 1)
    return pow(generator, (q - 1) >> (log_n + 1), q)


def twiddles(q: int, log_n: int, *, inverse: bool) -> Words:
    """ψ^bitreverse(i), or its inverse, for i < N: the twiddle of node i in the heap order of butterfly groups."""
    psi = pow(root(q, log_n), -1 if inverse else 1, q)
    table = np.ones(1 << log_n, np.int64)
    for layer in range(log_n):
        factor, known = pow(psi, 1 << (log_n - 1 - layer), q), table[: 1 << layer]
        # The float64 quotient is off by at most one, so the difference survives the wrap-around of int64.
        table[1 << layer : 2 << layer] = (known * factor - (known * (factor / q)).astype(np.int64) * q) % q
    return table


def shoup_quotients(values: Words, q: int) -> Words:
    """floor(value · 2^52 / q) for values in [0, q)."""
    estimate = (values * (2.0**52 / q)).astype(np.int64)
    return estimate + ((values << 52) - estimate * q) // q


@cache
def _bit_reversal(log_n: int) -> Words:
    return np.arange(1 << log_n).reshape((2,) * log_n).transpose().ravel()


def inverse_powers(q: int, log_n: int) -> Words:
    """ψ^−i for i < N."""
    return twiddles(q, log_n, inverse=True)[_bit_reversal(log_n)]


def automorphism_indices(log_n: int, galois: int) -> Words:
    """The transform of x(X^galois) has at position i the word `indices[i]` of the transform of x.

    Every aligned block of 2^k positions draws on one such block, in an order that its first index determines.
    """
    reverse, order = _bit_reversal(log_n), 2 << log_n
    return reverse[(2 * reverse + 1) * (galois % order) % order >> 1]
