"""The RNS operations in Python integers, straight from their definitions."""

import itertools
import math

import numpy as np
import torch

from ringloom.rns import Residues, Ring, primes_below


def ring_of(log_n, *bits):
    """The largest primes of the given sizes."""
    moduli = []
    for size in bits:
        moduli.append(next(primes_below(1 << size, log_n, moduli)))
    return Ring(log_n, tuple(moduli))


def random_residues(ring, basis, count=1, seed=0, batch=()):
    """Uniform words, with a third of them replaced by 0, 1 or q - 1."""
    rng = np.random.default_rng(seed)
    q = np.array(ring.moduli[basis.start : basis.stop])[:, None]
    shape = (*batch, count, len(basis), ring.n)
    data = np.where(rng.random(shape) < 1 / 3, rng.integers(-1, 2, shape) % q, rng.integers(0, q, shape))
    return Residues(torch.from_numpy(data), basis)


def exact(residues):
    return residues.data.cpu().numpy().astype(object)


def moduli_of(ring, basis):
    return np.array(ring.moduli[basis.start : basis.stop], dtype=object)[:, None]


def point(ring, q, index):
    """Where word `index` of a transform evaluates its polynomial."""
    generator = next(g for g in itertools.count(2) if pow(g, (q - 1) // 2, q) != 1)
    return pow(generator, (q - 1) // (2 * ring.n) * (2 * int(f"{index:0{ring.log_n}b}"[::-1], 2) + 1), q)


def evaluate(coefficients, at, q):
    total = 0
    for coefficient in reversed(coefficients):
        total = (total * at + coefficient) % q
    return total


def transform(ring, basis, coefficients):
    """[limbs, N] evaluations of one polynomial with integer coefficients."""
    primes = ring.moduli[basis.start : basis.stop]
    return np.array(
        [[evaluate(coefficients, point(ring, q, i), q) for i in range(ring.n)] for q in primes], dtype=object
    )


def as_residues(ring, basis, coefficients):
    return Residues(torch.from_numpy(transform(ring, basis, coefficients).astype(np.int64))[None], basis)


def interpolate(ring, basis, limbs):
    """The centred coefficients of the polynomial with these [limbs, N] evaluations."""
    primes = ring.moduli[basis.start : basis.stop]
    modulus, total = math.prod(primes), [0] * ring.n
    for q, limb in zip(primes, limbs, strict=True):
        weight = modulus // q * pow(modulus // q * ring.n, -1, q)
        points = [point(ring, q, i) for i in range(ring.n)]
        for k in range(ring.n):
            total[k] += weight * sum(y * pow(x, -k, q) for x, y in zip(points, limb, strict=True))
    return [(x + modulus // 2) % modulus - modulus // 2 for x in total]
