"""Noise flooding: Gaussian noise, wide enough to drown a decryption's own (Li et al. 2022)."""

import hashlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import operations
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.values import Ciphertext
from ringloom.rns import Residues, Runner, sampling
from ringloom.support.arrays import on_host
from ringloom.support.bits import lowest_bit

# Flooding gives this many bits of statistical security, over this many shared results for each key. They bound
# a Kullback-Leibler divergence, by 2^-30 / 24. The statistical distance is about its root, and below 2^-17.
STATISTICAL_BITS = 30
DECRYPTIONS = 2**10

# x + 8·y is a discrete Gaussian, to a negligible distance, when x and y are that and this wide: the convolution
# theorem of Peikert (2010), applied again and again.
_BASE_SIGMA = 64.0
_RADIX = 8
# The last weight is rounded up to a multiple of this part of the one before, which adds at most 2% to the deviation.
_STEPS = 32
# Weights whose lowest bits lie within so many of each other have draws that add up exactly in a float64.
_EXACT_BITS = 33


def hiding_factor(elements: int) -> float:
    """By how much the flooding has to exceed a bound on the noise of each of so many elements.

    For an error of length t, deviation √(12·q)·2^(s/2)·t gives s bits over q decryptions (Li, Micciancio, Schultz and
    Sorrell 2022), and t is at most √elements times the bound on one element.
    """
    return math.sqrt(12 * DECRYPTIONS * 2**STATISTICAL_BITS * elements)


def shared_elements(config: CkksConfig, ciphertexts: int) -> int:
    """What `hiding_factor` counts for so many ciphertexts that parties decrypt.

    Shares show both parts of every slot, used or not. They count twice: half of the budget is for the guard's evidence.
    """
    return 2 * config.n * ciphertexts


def joint_deviation(parties: int) -> float:
    """That of a decrypted element, where the flooding is 1.

    All parties but one may know their own noise, so each adds the whole of it: to every coefficient, and again to the
    copies of each element.
    """
    return math.sqrt(2 * parties) if parties > 1 else 1.0


def coefficient_deviation(config: CkksConfig, scale: float, flooding: float) -> float:
    """That which gives the real part of a slot the deviation `flooding`."""
    return flooding * scale / math.sqrt(config.slots)


def digest(parts: Mapping[str, NDArray[np.int64]]) -> bytes:
    total = hashlib.sha256()
    for name in sorted(parts):
        total.update(f"{name} {parts[name].shape}".encode())
        total.update(np.ascontiguousarray(parts[name], "<i8").data)
    return total.digest()


def mask_name(x: Ciphertext, deviation: float) -> bytes:
    """A digest of x's mask, the components after the first, and of the deviation that its coefficients are to get.

    The first component stays out: two decryptions that differ only in that, and have the same noise, show nothing new.
    """
    return digest({deviation.hex(): on_host(x.residues.data)[1:]})


def _weights(sigma: float) -> Iterator[int]:
    """Integers, each at most 8 times the one before, whose Gaussians add up to at least `sigma`."""
    missing, weight = (sigma / _BASE_SIGMA) ** 2 - 1, 1
    yield weight
    while missing > 0:
        step = max(weight // _STEPS, 1)
        weight = min(_RADIX * weight, step * (math.floor(math.sqrt(missing) / step) + 1))
        missing -= weight**2
        yield weight


def flood(runner: Runner, message: Residues, sigma: float, seeds: sampling.Seeds = sampling.fresh) -> Residues:
    """The message plus a discrete Gaussian of standard deviation at least `sigma` in each coefficient.

    It is added modulo Q, as whole numbers, so that no rounding of floats lets the message's low bits through.
    """
    shape = (*message.data.shape[:-2], runner.ring.n)
    pieces: dict[int, np.ndarray] = {}
    weights = list(_weights(sigma))
    for number, weight in enumerate(weights):
        place = lowest_bit(weight).bit_length() // _EXACT_BITS
        draws = sampling.gaussian(seeds(f"draw {number} of {weights}"), shape, _BASE_SIGMA) * float(weight)
        pieces[place] = pieces[place] + draws if place in pieces else draws
    for piece in pieces.values():
        message = runner.run(operations.add, message, runner.from_integers(piece, message.basis), message.basis)
    return message
