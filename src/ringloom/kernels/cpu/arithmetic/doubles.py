"""Modular arithmetic on whole numbers in doubles. An FMA recovers what rounding took from a product."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from ringloom.kernels import tables
from ringloom.kernels.cpu.arithmetic.base import Arithmetic, Factor, Term, TwiddleLoader, Value
from ringloom.kernels.cpu.emitter import Emitter
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.kernels.selection import Form


def bits_of(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


# Adding 2^52 to a whole double in [0, 2^52) leaves it in the low bits; adding 1.5·2^52 rounds one within ±2^51.
_TWO_52 = Emitter.splat(bits_of(2.0**52))
_ROUNDER = Emitter.splat(bits_of(1.5 * 2.0**52))


def to_double(out: Emitter, words: str) -> str:
    return out.floating("fsub", out.integer("or", words, _TWO_52), _TWO_52)


def to_word(out: Emitter, doubles: str) -> str:
    """The nearest integer to doubles in [0, 2^52)."""
    return out.integer("xor", out.floating("fadd", doubles, _TWO_52), _TWO_52)


class FloatArithmetic(Arithmetic):
    """Signed whole numbers in doubles, exact below 2^53."""

    reduced_bound = 0.51
    input_bounds = (1.0, 1.0)

    def __init__(self, out: Emitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        super().__init__(out, record, bits)
        self.reciprocal = self._constant(1)

    @staticmethod
    def constants(q: int) -> list[int]:
        return [bits_of(q), bits_of(1 / q)]

    @staticmethod
    def twiddle_planes(twiddles: tables.Words, q: int) -> list[tables.Words]:
        return [np.where(twiddles > q // 2, twiddles - q, twiddles).astype(np.float64).view(np.int64)]

    def _remainder(self, register: str) -> str:
        out = self.out
        quotient = out.floating("fsub", out.floating("fma", register, self.reciprocal, _ROUNDER), _ROUNDER)
        return out.floating("fma", out.floating("fneg", quotient), self.q, register)

    def _product(self, a: str, b: str, quotient_bits: float) -> Value:
        """a·b for |a·b / q| ≤ 2^quotient_bits ≤ 2^51. Two roundings put the quotient off by 2^-52 of its size."""
        out = self.out
        rounded = out.floating("fmul", a, b)
        error = out.floating("fma", a, b, out.floating("fneg", rounded))
        return Value(out.floating("fadd", self._remainder(rounded), error), 0.51 + 2.0 ** (quotient_bits - 52))

    def twiddle(self, load: TwiddleLoader, *, shared: bool) -> tuple[str, ...]:
        return (load(0),)

    def times_twiddle(self, x: Value, twiddle: tuple[str, ...]) -> Value:
        return self._product(x.register, twiddle[0], math.log2(x.bound) + self.bits - 1)

    def add(self, x: Value, y: Value) -> Value:
        return Value(self.out.floating("fadd", x.register, y.register), x.bound + y.bound)

    def subtract(self, x: Value, y: Value) -> Value:
        return Value(self.out.floating("fsub", x.register, y.register), x.bound + y.bound)

    def shrink(self, x: Value) -> Value:
        return Value(self._remainder(x.register), self.reduced_bound)

    def transformed(self, x: Value) -> str:
        return (x if x.bound <= self.headroom / 4 else self.shrink(x)).register

    def _operand(self, factor: Factor) -> Callable[[], Value]:
        if factor.form is Form.SCALAR:
            scalar = self.shrink(Value(to_double(self.out, factor.fetch()), 1))
            return lambda: scalar
        if factor.form is Form.TRANSFORMED:
            return lambda: Value(factor.fetch(), math.inf)
        return lambda: Value(to_double(self.out, factor.fetch()), 1 if factor.form is Form.RESIDUE else math.inf)

    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        out = self.out
        operands = [(negative, [self._operand(factor) for factor in factors]) for negative, factors in terms]

        def term(negative: bool, fetches: list[Callable[[], Value]]) -> Value:
            value, *others = sorted((fetch() for fetch in fetches), key=lambda x: x.bound)
            if value.bound > 1:
                value = self.shrink(value)
            for other in others:
                value = self._product(value.register, other.register, MAX_PRIME_BITS + math.log2(value.bound))
            return replace(value, register=out.floating("fneg", value.register)) if negative else value

        def accumulate(total: Value, value: Value) -> Value:
            return self.add(self.shrink(total) if total.bound + value.bound > 2 * self.headroom else total, value)

        def body() -> str:
            total = reduce(accumulate, (term(*pair) for pair in operands))
            if total.bound > 1:
                total = self.shrink(total)
            if result is not Form.RESIDUE:
                return total.register
            # Adding 1.5·2^52 leaves a signed integer in the low bits, and has no negative zero.
            signed = out.integer("sub", out.floating("fadd", total.register, _ROUNDER), _ROUNDER)
            return out.integer("add", signed, out.integer("and", out.integer("ashr", signed, 63), q_word))

        q_word = to_word(out, self.q)
        return body
