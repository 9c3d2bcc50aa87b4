"""Limb expressions: what a kernel computes for one row, modulo that row's prime.

A *row* is a position in a list of primes, and a *limb* is the N words that a polynomial has there. An expression
names no lane width, instruction or loop order. Nodes compare by identity, so sharing a node shares its work.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ringloom.support import ordering

MAX_PRIME_BITS = 50
MIN_LOG_N = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for `parts` polynomials with a limb on each of `rows`. Strides count words.

    A width below N stands for a limb in which each word repeats N / width times in a run. Inputs may be
    smaller still: a `mirrored` limb is a palindrome of which the first half is stored, and each word of a `packed` one
    holds two residues of 32 bits, the earlier in its low bits.
    """

    parts: int
    rows: range
    width: int
    part_stride: int
    row_stride: int
    mirrored: bool = False
    packed: bool = False

    @staticmethod
    def dense(parts: int, rows: range, width: int) -> "Buffer":
        return Buffer(parts, rows, width, len(rows) * width, width)


@dataclass(frozen=True, eq=False)
class Permutation:
    """An automorphism's reordering of a transformed limb, given when the kernel runs."""


@dataclass(frozen=True, eq=False)
class Expression:
    """A limb of values modulo the row's prime q."""

    @property
    def operands(self) -> tuple["Expression", ...]:
        return ()

    def __add__(self, other: "Expression") -> "Expression":
        return Add(self, other)

    def __sub__(self, other: "Expression") -> "Expression":
        return Add(self, Negate(other))

    def __neg__(self) -> "Expression":
        return Negate(self)

    def __mul__(self, other: "Expression") -> "Expression":
        return Multiply(self, other)


@dataclass(frozen=True, eq=False)
class Load(Expression):
    """This row's limb of one polynomial in a buffer. Its words lie in [0, q)."""

    buffer: Buffer
    part: int = 0


@dataclass(frozen=True, eq=False)
class Word(Expression):
    """Integers below 2^50 that need not be reduced: the limb of another `row`, or of this one when that is None.

    With `bits`, a (shift, count) pair, the integers are that field of arbitrary 64-bit words.
    """

    buffer: Buffer
    part: int = 0
    row: int | None = None
    bits: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    """The same residue in every word: `values[i]` on row `rows[i]`."""

    rows: range
    values: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Uniform(Expression):
    """The words of an AES-256 stream in counter mode, modulo q, but for a few patches. Not every device has it.

    In place of each limb, the buffer holds a row of `aes.sources`. `weights` are the constants 1 and 2^32.
    """

    buffer: Buffer
    part: int
    weights: tuple[Constant, Constant]

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.weights


@dataclass(frozen=True, eq=False)
class Quotient(Expression):
    """round(Σ words[i] / divisors[i]): an integer that is not reduced, so it can only be stored and read as a `Word`.

    Each word is multiplied by the float64 reciprocal of its divisor, and the rounded products are added in order, so
    that every device gives the same bits.
    """

    words: tuple[Word, ...]
    divisors: tuple[int, ...]

    @property
    def operands(self) -> tuple[Expression, ...]:
        return self.words


@dataclass(frozen=True, eq=False)
class _Unary(Expression):
    value: Expression

    @property
    def operands(self) -> tuple[Expression, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class _Binary(Expression):
    left: Expression
    right: Expression

    @property
    def operands(self) -> tuple[Expression, ...]:
        return (self.left, self.right)


class Add(_Binary):
    """left + right."""


class Multiply(_Binary):
    """left · right, word by word."""


class Negate(_Unary):
    """-value."""


class Ntt(_Unary):
    """The negacyclic transform: word i is value(ψ^(2·bitreverse(i) + 1)), with ψ from `tables.root`."""


class InverseNtt(_Unary):
    """N times the coefficients whose transform is `value`. The factor is left to merge with the next constant."""


@dataclass(frozen=True, eq=False)
class Permute(_Unary):
    """The transform of value(X^g), from the transform of `value`."""

    by: Permutation


def postorder(roots: Iterable[Expression]) -> list[Expression]:
    """Every node under `roots` once, each after its operands."""
    return ordering.postorder(list(roots), lambda node: node.operands)
