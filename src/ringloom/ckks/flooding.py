"""Noise flooding: fresh Gaussian noise, wide enough to drown a decryption's own (Li et al. 2022)."""

import math
from collections.abc import Iterator

import numpy as np

from ringloom.ckks import operations
from ringloom.rns import Residues, Runner, sampling

# x + 8·y is a discrete Gaussian, to a negligible distance, when x and y are that and this wide: the convolution
# theorem of Peikert (2010), applied again and again.
_BASE_SIGMA = 64.0
_RADIX = 8
_EXACT_BITS = 36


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
        place = (weight & -weight).bit_length() // _EXACT_BITS
        draws = sampling.gaussian(sampling.fresh_seed(), shape, _BASE_SIGMA) * float(weight)
        pieces[place] = pieces[place] + draws if place in pieces else draws
    for piece in pieces.values():
        message = runner.run(operations.add, message, runner.from_integers(piece, message.basis), message.basis)
    return message
