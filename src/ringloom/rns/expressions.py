"""The RNS evaluator that computes: it builds limb expressions, and stores a value only where limbs must meet."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ringloom.kernels import Store
from ringloom.kernels import language as lang
from ringloom.kernels.plan import STAGGER
from ringloom.rns.ring import Automorphism, Ring

# Rows, with the expression that holds on them; None is zero.
Piece = tuple[range, lang.Expression | None]


@dataclass(frozen=True, eq=False)
class Limbs:
    """A polynomial as consecutive pieces that cover its basis."""

    pieces: tuple[Piece, ...]

    @staticmethod
    def of(basis: range, value: lang.Expression) -> "Limbs":
        return Limbs(((basis, value),))

    @property
    def basis(self) -> range:
        return range(self.pieces[0][0].start, self.pieces[-1][0].stop)

    def within(self, rows: range) -> Iterator[Piece]:
        for own, value in self.pieces:
            if common := range(max(own.start, rows.start), min(own.stop, rows.stop)):
                yield common, value

    def map(self, function: Callable[[lang.Expression], lang.Expression]) -> "Limbs":
        """Applies a linear function."""
        return Limbs(tuple((rows, value and function(value)) for rows, value in self.pieces))


@dataclass(frozen=True)
class RuntimeAutomorphism(Automorphism):
    """Stands for an argument's automorphism, whose `galois` is not known until the plan runs."""

    permutation: lang.Permutation


def _margins(wide: range, narrow: range) -> tuple[range, range]:
    if not narrow or narrow.start < wide.start or narrow.stop > wide.stop:
        raise ValueError(f"The basis {narrow} is not part of {wide}.")
    return range(wide.start, narrow.start), range(narrow.stop, wide.stop)


def _surround(x: Limbs, basis: range, value: lang.Expression | None) -> Limbs:
    before, after = _margins(basis, x.basis)
    return Limbs(tuple(piece for piece in ((before, value), *x.pieces, (after, value)) if piece[0]))


def _total(terms: Iterable[lang.Expression]) -> lang.Expression:
    return reduce(operator.add, terms)


class ExpressionEvaluator:
    """Implements `RnsEvaluator`. `stores` collects what has to reach memory."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.stores: list[Store] = []
        self.fixed_automorphisms: dict[int, lang.Permutation] = {}
        self._kept: dict[Limbs, Limbs] = {}

    def constant(self, rows: range, value: Callable[[int], int]) -> lang.Constant:
        """value(q) on each row, reduced modulo its prime q."""
        return lang.Constant(rows, tuple(value(q) % q for q in self.ring.moduli[rows.start : rows.stop]))

    def store(self, x: Limbs, buffer: lang.Buffer, part: int = 0) -> None:
        for rows, value in x.pieces:
            self.stores.append(Store(buffer, part, rows, value or self.constant(rows, lambda q: 0)))

    def temporary(self, x: Limbs) -> lang.Buffer:
        buffer = lang.Buffer.dense(1, x.basis, self.ring.n)
        self.store(x, buffer)
        return buffer

    @staticmethod
    def _aligned(a: Limbs, b: Limbs) -> Iterator[tuple[range, lang.Expression | None, lang.Expression | None]]:
        if a.basis != b.basis:
            raise ValueError(f"The operands have different bases, {a.basis} and {b.basis}.")
        return ((rows, x, y) for outer, x in a.pieces for rows, y in b.within(outer))

    def add(self, a: Limbs, b: Limbs) -> Limbs:
        return Limbs(tuple((rows, x + y if x and y else x or y) for rows, x, y in self._aligned(a, b)))

    def subtract(self, a: Limbs, b: Limbs) -> Limbs:
        return self.add(a, self.negate(b))

    def negate(self, x: Limbs) -> Limbs:
        return x.map(operator.neg)

    def multiply(self, a: Limbs, b: Limbs) -> Limbs:
        return Limbs(tuple((rows, x and y and x * y) for rows, x, y in self._aligned(a, b)))

    def multiply_integer(self, x: Limbs, factor: int) -> Limbs:
        return x if factor == 1 else self._scale(x, lambda q: factor)

    def _scale(self, x: Limbs, factor: Callable[[int], int]) -> Limbs:
        return self.multiply(x, Limbs.of(x.basis, self.constant(x.basis, factor)))

    def ntt(self, x: Limbs) -> Limbs:
        return x.map(lang.Ntt)

    def inverse_ntt(self, x: Limbs) -> Limbs:
        return self._scale(x.map(lang.InverseNtt), lambda q: pow(self.ring.n, -1, q))

    def automorphism(self, x: Limbs, by: Automorphism) -> Limbs:
        if isinstance(by, RuntimeAutomorphism):
            permutation = by.permutation
        else:
            permutation = self.fixed_automorphisms.setdefault(by.galois, lang.Permutation())
        return x.map(lambda value: lang.Permute(value, permutation))

    def restrict(self, x: Limbs, basis: range) -> Limbs:
        _margins(x.basis, basis)
        return Limbs(tuple(x.within(basis)))

    def lift(self, x: Limbs, basis: range) -> Limbs:
        return _surround(self.multiply_integer(x, self.ring.product(basis) // self.ring.product(x.basis)), basis, None)

    def keep(self, x: Limbs) -> Limbs:
        if all(value is None or isinstance(value, lang.Load) for _, value in x.pieces):
            return x
        if x not in self._kept:
            self._kept[x] = Limbs.of(x.basis, lang.Load(self.temporary(x)))
        return self._kept[x]

    def extend(self, x: Limbs, basis: range, *, exact: bool = False) -> Limbs:
        if basis == x.basis:
            return x
        converted = lang.Ntt(self._convert([x], basis, exact=exact))
        # Its own limbs are needed again a phase later. One product or one permuted load is cheaper done twice.
        cheap = all(value is None or not any(operand.operands for operand in value.operands) for _, value in x.pieces)
        transforms = any(isinstance(value, lang.Ntt) for _, value in x.pieces)
        return _surround(x if cheap and not transforms else self.keep(x), basis, converted)

    def divide(self, x: Limbs, basis: range) -> Limbs:
        dropped = [self.restrict(x, rows) for rows in _margins(x.basis, basis) if rows]
        if not dropped:
            return x
        divisor = self.ring.product(x.basis) // self.ring.product(basis)
        remainder = Limbs.of(basis, lang.Ntt(self._convert(dropped, basis, exact=True)))
        # As two products, the transform's output needs no reduction of its own.
        whole = self._scale(self.restrict(x, basis), lambda q: pow(divisor, -1, q))
        return self.keep(self.add(whole, self._scale(remainder, lambda q: -pow(divisor, -1, q))))

    def _convert(self, parts: Sequence[Limbs], rows: range, *, exact: bool) -> lang.Expression:
        """The coefficients, on `rows`, of the centred polynomial whose transform has the limbs of `parts`.

        With y_i = x·(Q/q_i)^-1 mod q_i, x = Σ y_i·Q/q_i - v·Q for v = round(Σ y_i/q_i) (Halevi, Polyakov and Shoup
        2019). Without v, centring each y_i keeps the sum's mean at zero, and is already exact for one prime.
        """
        ring = self.ring
        primes = [ring.moduli[row] for part in parts for row in part.basis]
        modulus = ring.product(row for part in parts for row in part.basis)
        exact = exact and len(primes) > 1
        words = []
        for part in parts:
            y = self._scale(part.map(lang.InverseNtt), lambda q: pow(ring.n * (modulus // q), -1, q))
            if not exact:
                y = self.add(y, Limbs.of(part.basis, self.constant(part.basis, lambda q: q // 2)))
            # These limbs are read side by side, so they are kept off each other's cache sets.
            buffer = lang.Buffer(1, y.basis, ring.n, len(y.basis) * (ring.n + STAGGER), ring.n + STAGGER)
            self.store(y, buffer)
            words += [lang.Word(buffer, row=row) for row in part.basis]
        weights = [modulus // q for q in primes]
        if exact:
            row = parts[0].basis[:1]
            quotient = self.temporary(Limbs.of(row, lang.Quotient(tuple(words), tuple(primes))))
            correction = lang.Word(quotient, row=row.start) * self._integer(rows, -modulus)
        else:
            correction = self._integer(rows, -sum(q // 2 * weight for q, weight in zip(primes, weights, strict=True)))
        products = (word * self._integer(rows, weight) for word, weight in zip(words, weights, strict=True))
        return _total(products) + correction

    def _integer(self, rows: range, value: int) -> lang.Constant:
        return self.constant(rows, lambda q: value)

    def reduce_words(self, buffer: lang.Buffer, weights: Sequence[int], rows: range, offset: int = 0) -> Limbs:
        """offset + Σ weight·word on `rows`, where each part of the buffer holds unsigned 64-bit words.

        A buffer of one row serves every row; any other has a limb for each.
        """
        terms = [
            lang.Word(buffer, part, buffer.rows.start if len(buffer.rows) == 1 else None, (low, 32))
            * self._integer(rows, weight << low)
            for part, weight in enumerate(weights)
            for low in (0, 32)
        ]
        return Limbs.of(rows, _total([*terms, self._integer(rows, offset)] if offset else terms))

    def mixed_radix(self, x: Limbs) -> Limbs:
        """Digits d_i in [0, q_i) with Σ (d_i - (q_i - 1)/2)·q_0···q_(i-1) the centred value of x (Garner 1959)."""
        half = self.ring.product(x.basis) // 2
        shifted = self.keep(self.add(x, Limbs.of(x.basis, self._integer(x.basis, half))))
        digits: list[tuple[lang.Word, int]] = []
        pieces: list[Piece] = []
        radix = 1
        for row in x.basis:
            rows, q = range(row, row + 1), self.ring.moduli[row]
            inverse = pow(radix, -1, q)
            digit = self.multiply_integer(self.restrict(shifted, rows), inverse)
            for word, weight in digits:
                digit = self.add(digit, Limbs.of(rows, word * self._integer(rows, -weight * inverse)))
            buffer = self.temporary(digit)
            digits.append((lang.Word(buffer, row=row), radix))
            pieces.append((rows, lang.Load(buffer)))
            radix *= q
        return Limbs(tuple(pieces))
