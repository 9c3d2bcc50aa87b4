"""The operations on polynomials that everything above this layer is written against.

A polynomial is known modulo a *basis*: a `range` of positions in `Ring.moduli`. Special primes come first in a ring,
so both Q and Q·P are ranges at every depth. An evaluator does not track the domain: each method says which it needs.
"""

from typing import Protocol, TypeVar

from ringloom.rns.ring import Automorphism, Ring


class Polynomial(Protocol):
    """An evaluator's handle on one polynomial."""

    @property
    def basis(self) -> range: ...


P = TypeVar("P", bound=Polynomial)


class RnsEvaluator(Protocol[P]):
    """Arithmetic in Z[X]/(X^N + 1). The operands of a binary operation share one basis."""

    @property
    def ring(self) -> Ring: ...

    def add(self, a: P, b: P) -> P: ...

    def subtract(self, a: P, b: P) -> P: ...

    def negate(self, x: P) -> P: ...

    def multiply(self, a: P, b: P) -> P:
        """The product word by word: the ring's product in the NTT domain, or with a constant in either domain."""

    def multiply_integer(self, x: P, factor: int) -> P:
        """factor · x, for a factor fixed by the parameters. One that varies is an operand: see `Runner.constant`."""

    def ntt(self, x: P) -> P:
        """From coefficients to evaluations: word i is x(ψ^(2·bitreverse(i) + 1)), on every device."""

    def inverse_ntt(self, x: P) -> P: ...

    def automorphism(self, x: P, by: Automorphism) -> P:
        """x(X^galois), in the NTT domain."""

    def restrict(self, x: P, basis: range) -> P:
        """The limbs of a narrower basis. It costs nothing."""

    def extend(self, x: P, basis: range, *, exact: bool = False) -> P:
        """The centred value of x, modulo a wider basis; NTT domain in and out.

        With `exact` the coefficients lie within ±Q/2. Without, a multiple of Q may remain, so that they have mean zero
        and the variance of k uniform values in ±Q/2, for k limbs: enough for a digit of a key switch.
        """

    def lift(self, x: P, basis: range) -> P:
        """x times the primes that a wider basis adds, modulo that basis. `divide` undoes it exactly."""

    def divide(self, x: P, basis: range) -> P:
        """x over the primes that a narrower basis drops from either end, rounded to nearest; NTT domain in and out."""

    def keep(self, x: P) -> P:
        """x itself, with the advice to store it once rather than compute it again for each user."""
