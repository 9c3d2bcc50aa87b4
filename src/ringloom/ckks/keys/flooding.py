"""Noise flooding: fresh Gaussian noise, wide enough to drown a decryption's own (Li et al. 2022)."""

import math
from collections.abc import Iterator

import numpy as np

from ringloom.bits import lowest_bit
from ringloom.ckks import operations
from ringloom.rns import Residues, Runner, sampling

# Flooding gives this many bits of statistical security, over this many shared results for each key.
STATISTICAL_BITS = 30
DECRYPTIONS = 2**10
"""Flooding hides the key to within 2^-30, over so many shared results."""

# x + 8·y is a discrete Gaussian, to a negligible distance, when x and y are that and this wide: the convolution
# theorem of Peikert (2010), applied again and again.
_BASE_SIGMA = 64.0
_RADIX = 8
_EXACT_BITS = 36


def hiding_factor(elements: int) -> float:
    """By how much the flooding has to exceed a bound on the noise of each of so many elements.

    For an error of length t, deviation √(12·q)·2^(s/2)·t gives s bits over q decryptions (Li, Micciancio, Schultz and
    Sorrell 2022), and t is at most √elements times the bound on one element.
    """
    return math.sqrt(12 * DECRYPTIONS * 2**STATISTICAL_BITS * elements)


def _weights(sigma: float) -> Iterator[int]:
    """Integers, each at most 8 times the one before, whose Gaussians add up to at least `sigma`."""
    missing, weight = (sigma / _BASE_SIGMA) ** 2 - 1, 1
    yield weight
    while missing > 0:
        weight *= max(1, min(_RADIX, math.floor(math.sqrt(missing) / weight)))
        missing -= weight**2
        yield weight


def flood(runner: Runner, message: Residues, sigma: float) -> Residues:
    """The message plus a discrete Gaussian of standard deviation at least `sigma` in each coefficient.

    It is added modulo Q, as whole numbers, so that no rounding of floats lets the message's low bits through.
    """
    shape = (*message.data.shape[:-2], runner.ring.n)
    pieces: dict[int, np.ndarray] = {}
    for weight in _weights(sigma):
        place = lowest_bit(weight).bit_length() // _EXACT_BITS
        draws = sampling.gaussian(sampling.fresh_seed(), shape, _BASE_SIGMA) * float(weight)
        pieces[place] = pieces[place] + draws if place in pieces else draws
    for piece in pieces.values():
        message = runner.run(operations.add, message, runner.from_integers(piece, message.basis), message.basis)
    return message
