"""A whole key switch on arbitrary residues: it uses every kind of step."""

from ringloom.rns import Automorphism
from ringloom.rns.key_switching import decompose, key_product
from tests.rns.integers import random_residues


def rotate(ev, x, by, halves, digits):
    narrow, wide = x[0].basis, halves[0][0].basis
    parts = decompose(ev, ev.automorphism(x[1], by), digits, wide)
    b, a = (key_product(ev, parts, half) for half in halves)
    return ev.divide(ev.add(b, ev.lift(ev.automorphism(x[0], by), wide)), narrow), ev.divide(a, narrow)


def rotation_arguments(ring, special, batch=()):
    limbs = len(ring.moduli)
    digits = tuple(range(start, start + special) for start in range(special, limbs, special))
    halves = [random_residues(ring, range(limbs), len(digits), seed) for seed in (1, 2)]
    return random_residues(ring, range(special, limbs), 2, batch=batch), Automorphism(5), halves, digits
