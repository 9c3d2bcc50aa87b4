"""Polynomials in residue form: primes, basis conversion, key switching and sampling, as kernel expressions."""

from ringloom.rns.evaluator import Polynomial, RnsEvaluator
from ringloom.rns.ring import Automorphism, Ring, is_prime, primes_below, primes_near
from ringloom.rns.runner import Runner
from ringloom.rns.tracing import Compact, Inlined, Residues, Seeded
