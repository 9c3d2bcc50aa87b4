"""Modular arithmetic on whole numbers in doubles. An FMA recovers what rounding took from a product."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ringloom.kernels import tables
from ringloom.kernels.cpu.arithmetic.base import Arithmetic, Multiplicand, Register, Term, TwiddleLoader
from ringloom.kernels.cpu.emitter import LlvmEmitter
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.kernels.selection import Form


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


# Adding 2^52 to a whole double in [0, 2^52) leaves it in the low bits; adding 1.5·2^52 rounds one within ±2^51.
_TWO_52 = LlvmEmitter.splat(bits_of(2.0**52))
_ROUNDER = LlvmEmitter.splat(bits_of(1.5 * 2.0**52))
# Covers the rounding errors that a bound on exact values leaves out.
_SLACK = 1.001
# For primes of up to this many bits, the forward transform works on values that are biased by 1.5·2^52.
_BIASED_BITS = 44
# They stay within this many times q of the bias: 2^7·2^44 is the 2^51 within which a biased double is exact.
_BIASED_BOUND = 128


def to_double(out: LlvmEmitter, words: str) -> str:
    return out.floating("fsub", out.integer("or", words, _TWO_52), _TWO_52)


def to_word(out: LlvmEmitter, doubles: str) -> str:
    """The nearest integer to doubles in [0, 2^52)."""
    return out.integer("xor", out.floating("fadd", doubles, _TWO_52), _TWO_52)


@dataclass(frozen=True)
class _Operand:
    """Doubles whose magnitude is below both `bound`·q and `size`."""

    fetch: Callable[[], str]
    bound: float
    size: float

    def value(self) -> Register:
        return Register(self.fetch(), self.bound)


@dataclass(frozen=True)
class _Product:
    reduced: _Operand
    other: _Operand

    @property
    def bound(self) -> float:
        return self.reduced.bound * self.other.size

    def fetch(self) -> tuple[str, str]:
        return self.reduced.fetch(), self.other.fetch()


class FloatArithmetic(Arithmetic):
    """Signed whole numbers in doubles, exact below 2^53."""

    prime_classes = sum_classes = (_BIASED_BITS, 48, MAX_PRIME_BITS)
    reduced_bound = 0.51
    input_bounds = (1.0, 1.0)

    def __init__(self, out: LlvmEmitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        super().__init__(out, record, bits)
        self.reciprocal, self.bias = self._constant(1), self._constant(2)
        self.transformed_bound = _BIASED_BOUND if bits <= _BIASED_BITS else self.headroom / 4

    @staticmethod
    def constants(q: int) -> list[int]:
        return [bits_of(q), bits_of(1 / q), bits_of((3 << 51) // q * q)]

    @staticmethod
    def twiddle_planes(twiddles: tables.Words, q: int, inverse: bool) -> list[tables.Words]:
        biased = not inverse and q.bit_length() <= _BIASED_BITS
        values = twiddles + q if biased else np.where(twiddles > q // 2, twiddles - q, twiddles)
        return [values.astype(np.float64).view(np.int64)]

    def _less(self, register: str, quotient: str) -> str:
        return self.out.floating("fma", self.out.floating("fneg", quotient), self.q, register)

    def _remainder(self, register: str) -> str:
        out = self.out
        return self._less(
            register, out.floating("fsub", out.floating("fma", register, self.reciprocal, _ROUNDER), _ROUNDER)
        )

    def _exact_product(self, a: str, b: str) -> tuple[str, str]:
        rounded = self.out.floating("fmul", a, b)
        return rounded, self.out.floating("fma", a, b, self.out.floating("fneg", rounded))

    def _product(self, a: str, b: str, quotient_bits: float) -> Register:
        """a·b for |a·b / q| ≤ 2^quotient_bits ≤ 2^51. Two roundings put the quotient off by 2^-52 of its size."""
        rounded, error = self._exact_product(a, b)
        return Register(self.out.floating("fadd", self._remainder(rounded), error), 0.51 + 2.0 ** (quotient_bits - 52))

    def twiddle(self, load: TwiddleLoader, *, shared: bool) -> tuple[str, ...]:
        return (load(0),)

    def times_twiddle(self, x: Register, twiddle: tuple[str, ...]) -> Register:
        return self._product(x.register, twiddle[0], math.log2(x.bound) + self.bits - 1)

    def raised(self, values: list[Register], layers: int) -> list[Register]:
        if self.bits > _BIASED_BITS:
            return values
        return [Register(self.out.floating("fadd", x.register, self.bias), x.bound, biased=True) for x in values]

    def butterfly(self, x: Register, y: Register, twiddle: tuple[str, ...]) -> tuple[Register, Register]:
        """A biased y lies in [2^52, 2^53) and its twiddle in [q, 2q). Their quotient by q is then too large to have a
        fraction, which saves its rounding. It is below 2^54, and three roundings put it off by 6 at most."""
        if not x.biased:
            return super().butterfly(x, y, twiddle)
        out = self.out
        rounded, error = self._exact_product(y.register, twiddle[0])
        remainder = self._less(rounded, out.floating("fmul", rounded, self.reciprocal))
        product = Register(out.floating("fadd", remainder, error), 6)
        assert x.bound + product.bound < _BIASED_BOUND
        return replace(self.add(x, product), biased=True), replace(self.subtract(x, product), biased=True)

    def add(self, x: Register, y: Register) -> Register:
        return Register(self.out.floating("fadd", x.register, y.register), x.bound + y.bound)

    def subtract(self, x: Register, y: Register) -> Register:
        return Register(self.out.floating("fsub", x.register, y.register), x.bound + y.bound)

    def shrink(self, x: Register) -> Register:
        return Register(self._remainder(x.register), self.reduced_bound)

    def transformed(self, x: Register) -> str:
        if x.biased:
            x = Register(self.out.floating("fsub", x.register, self.bias), x.bound)
        return (x if x.bound <= self.transformed_bound else self.shrink(x)).register

    def _operand(self, factor: Multiplicand) -> _Operand:
        if factor.form is Form.SCALAR:
            scalar = self.shrink(Register(to_double(self.out, factor.fetch()), 1))
            return _Operand(lambda: scalar.register, scalar.bound, scalar.bound * 2.0**self.bits)
        if factor.form is Form.TRANSFORMED:
            return _Operand(factor.fetch, self.transformed_bound, self.transformed_bound * 2.0**self.bits)
        fetch = factor.fetch if factor.form is Form.CANONICAL else lambda: to_double(self.out, factor.fetch())
        if factor.form is Form.RESIDUE:
            return _Operand(fetch, 1, 2.0**self.bits)
        return _Operand(fetch, math.inf, 2.0**MAX_PRIME_BITS)

    def _reduced(self, x: _Operand) -> _Operand:
        if x.bound <= 1:
            return x
        return _Operand(lambda: self._remainder(x.fetch()), self.reduced_bound, self.reduced_bound * 2.0**self.bits)

    def _signed(self, negative: bool, factors: Sequence[Multiplicand]) -> list[_Operand]:
        """A term's factors, of which the first is below q and carries the sign."""
        smallest, *others = sorted(map(self._operand, factors), key=lambda x: x.bound)
        first = self._reduced(smallest)
        return [replace(first, fetch=lambda: self.out.floating("fneg", first.fetch())) if negative else first, *others]

    def _sum_bound(self, products: Sequence[_Product]) -> tuple[float, float]:
        """The bounds of what `_sum` returns, and of the largest number on its way."""
        total = _SLACK * sum(product.bound for product in products)
        errors = len(products) * 3 * total * 2.0**-53
        # Three roundings put the quotient off, each by 2^-53 of its size.
        remainder = self.reduced_bound + 3 * total * 2.0**-53
        return remainder, remainder + errors

    def _sum(self, products: Sequence[_Product]) -> Callable[[], Register]:
        """A sum of products with one reduction.

        The rounded sum starts at twice the most that it can move. Any two of its values then differ by an exact double
        (Sterbenz 1974), with which a second FMA finds what the first lost. Those errors are small, and add up exactly.
        """
        out, total = self.out, _SLACK * sum(product.bound for product in products)
        if len(products) == 1:
            return lambda: self._product(*products[0].fetch(), math.log2(products[0].bound))
        start = out.floating("fmul", self.q, out.splat(bits_of(2.0 * math.ceil(total))))

        def body() -> Register:
            rounded, lost = start, None
            for a, b in (product.fetch() for product in products):
                before, rounded = rounded, out.floating("fma", a, b, rounded)
                error = out.floating("fma", a, b, out.floating("fsub", before, rounded))
                lost = out.floating("fadd", lost, error) if lost else error
            assert lost
            rounded = out.floating("fsub", rounded, start)
            quotient = out.floating("fmul", out.floating("fadd", rounded, lost), self.reciprocal)
            remainder = self._less(rounded, out.floating("roundeven", quotient))
            return Register(out.floating("fadd", remainder, lost), self._sum_bound(products)[0])

        return body

    def _runs(self, products: Sequence[_Product]) -> list[Sequence[_Product]]:
        """The fewest runs of about equal length whose sums stay exact."""
        for count in range(1, len(products)):
            runs = [products[len(products) * k // count : len(products) * (k + 1) // count] for k in range(count)]
            if all(self._sum_bound(run)[1] <= 2 * self.headroom for run in runs):
                return runs
        return [[product] for product in products]

    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        out = self.out
        operands = [self._signed(negative, factors) for negative, factors in terms]
        runs = self._runs([_Product(*pair) for pair in operands if len(pair) == 2])
        parts = [*map(self._sum, runs), *(single[0].value for single in operands if len(single) == 1)]
        q_word = to_word(out, self.q)

        def accumulate(total: Register, value: Register) -> Register:
            return self.add(self.shrink(total) if total.bound + value.bound > 2 * self.headroom else total, value)

        def body() -> str:
            total = reduce(accumulate, (part() for part in parts))
            if total.bound > 1:
                total = self.shrink(total)
            if result in (Form.TRANSFORM_INPUT, Form.INVERSE_INPUT):
                return total.register
            # Adding 1.5·2^52 leaves a signed integer in the low bits, and has no negative zero.
            signed = out.integer("sub", out.floating("fadd", total.register, _ROUNDER), _ROUNDER)
            word = out.integer("add", signed, out.integer("and", out.integer("ashr", signed, 63), q_word))
            return word if result is Form.RESIDUE else to_double(out, word)

        return body
