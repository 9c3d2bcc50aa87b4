"""Modular arithmetic on vectors, in 52-bit integers or in doubles.

Each value carries a bound in multiples of q, so that a reduction is emitted only where the next instruction needs it.
Integer products use the methods of Shoup (see Harvey 2014) and Montgomery (1985); doubles use an exact product by FMA.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ringloom.kernels import tables
from ringloom.kernels.cpu.emitter import Emitter
from ringloom.kernels.cpu.targets import Target
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.kernels.selection import Form

_LOW_52 = (1 << 52) - 1
_ZERO = "zeroinitializer"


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


@dataclass(frozen=True)
class Value:
    """A register whose magnitude is below `bound`·q, and which is at least `floor`·q when unsigned.

    A `dirty` one has garbage above bit 52, which products ignore.
    """

    register: str
    bound: float
    dirty: bool = False
    floor: float = 0


def envelope(values: Sequence[Value]) -> Value:
    """What is known of a register that may hold any of `values`."""
    return Value("", max(x.bound for x in values), any(x.dirty for x in values), min(x.floor for x in values))


@dataclass(frozen=True)
class Factor:
    """An operand of a sum of products. `fetch` emits its load; a scalar's is called before the loop."""

    form: Form
    fetch: Callable[[], str]


Term = tuple[bool, Sequence[Factor]]
# Loads the twiddles of one butterfly from the given plane of the twiddle table.
TwiddleLoader = Callable[[int], str]


class Arithmetic(ABC):
    """Emits arithmetic modulo a prime below 2^`bits`, whose `constants` stand at the address `record`."""

    reduced_bound: float
    input_bounds: tuple[float, float]  # what the forward and the inverse transform accept

    def __init__(self, out: Emitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        self.out, self.record, self.bits = out, record, bits
        self.headroom = 2.0 ** (52 - bits)
        self.q = self._constant(0)

    def _constant(self, index: int) -> str:
        return self.out.broadcast(self.out.address(self.record, index))

    @staticmethod
    @abstractmethod
    def constants(q: int) -> list[int]: ...

    @staticmethod
    @abstractmethod
    def twiddle_planes(twiddles: tables.Words, q: int) -> list[tables.Words]: ...

    @abstractmethod
    def twiddle(self, load: TwiddleLoader, *, shared: bool) -> tuple[str, ...]:
        """The registers that `times_twiddle` takes. A `shared` twiddle is the same in every lane."""

    @abstractmethod
    def times_twiddle(self, x: Value, twiddle: tuple[str, ...]) -> Value: ...

    @abstractmethod
    def add(self, x: Value, y: Value) -> Value: ...

    @abstractmethod
    def subtract(self, x: Value, y: Value) -> Value: ...

    @abstractmethod
    def shrink(self, x: Value) -> Value:
        """The same residue within `reduced_bound`."""

    def raised(self, x: Value, levels: int) -> Value:
        """The same residue, readied to be the first operand of the first of `levels` forward butterflies."""
        return x

    def fit(self, x: Value, y: Value) -> tuple[Value, Value]:
        """The same residues, small enough to add and subtract."""
        while x.bound + y.bound > self.headroom:
            x, y = (self.shrink(x), y) if x.bound >= y.bound else (x, self.shrink(y))
        return x, y

    def butterfly(self, x: Value, y: Value, twiddle: tuple[str, ...]) -> tuple[Value, Value]:
        """(x + w·y, x - w·y)."""
        x, y = self.fit(x, self.times_twiddle(y, twiddle))
        return self.add(x, y), self.subtract(x, y)

    def inverse_butterfly(self, x: Value, y: Value, twiddle: tuple[str, ...]) -> tuple[Value, Value]:
        """(x + y, w·(x - y))."""
        x, y = self.fit(x, y)
        return self.add(x, y), self.times_twiddle(self.subtract(x, y), twiddle)

    @abstractmethod
    def transformed(self, x: Value) -> str:
        """The same residue with a magnitude below 2^50, which is all that a factor needs."""

    @abstractmethod
    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        """Emits what a sum of products needs once, and returns the function that emits its loop body."""


class IntegerArithmetic(Arithmetic):
    """Unsigned 52-bit integers: AVX-512 IFMA, or the same two instructions from a 128-bit product."""

    reduced_bound = 2.0
    input_bounds = (4.0, 2.0)

    def __init__(self, out: Emitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        super().__init__(out, record, bits)
        self.minus_q, self.barrett, self.q_inverse = (self._constant(index) for index in (1, 2, 3))
        self.radix = (self._constant(4), self._constant(5))

    @staticmethod
    def constants(q: int) -> list[int]:
        radix = (1 << 52) % q
        return [q, (1 << 52) - q, (1 << 52) // q, pow(q, -1, 1 << 52), radix, (radix << 52) // q]

    @staticmethod
    def twiddle_planes(twiddles: tables.Words, q: int) -> list[tables.Words]:
        return [tables.shoup_quotients(twiddles, q), twiddles]

    def _madd(self, half: str, total: str, a: str, b: str) -> str:
        """total + the low ("l") or high ("h") 52 bits of the product of the low 52 bits of a and b."""
        out = self.out
        if out.target.name == "avx512ifma":
            return out.call(f"x86.avx512.vpmadd52{half}.uq.512", total, a, b)
        if half == "l":
            return out.integer("add", total, out.integer("and", out.integer("mul", a, b), _LOW_52))
        wide = f"<{out.lanes} x i128>"
        a, b = (out.value(f"zext {out.vector} {x} to {wide}") for x in (out.integer("shl", a, 12), self._mask(b)))
        high = out.value(f"lshr {wide} {out.value(f'mul {wide} {a}, {b}')}, splat (i128 64)")
        return out.integer("add", total, out.value(f"trunc {wide} {high} to {out.vector}"))

    def _mask(self, register: str) -> str:
        return self.out.integer("and", register, _LOW_52)

    def _multiple(self, count: float) -> str:
        return self.out.integer("mul", self.q, math.ceil(count))

    def twiddle(self, load: TwiddleLoader, *, shared: bool) -> tuple[str, ...]:
        quotient = load(0)
        # Most twiddles serve one butterfly. Deriving those from their quotient halves what a transform reads.
        return load(1) if shared else self._madd("h", self.out.splat(1), quotient, self.q), quotient

    def _add_product(self, total: str, x: Value, twiddle: tuple[str, ...]) -> str:
        quotient = self._madd("h", _ZERO, x.register, twiddle[1])
        return self._madd("l", self._madd("l", total, x.register, twiddle[0]), quotient, self.minus_q)

    def times_twiddle(self, x: Value, twiddle: tuple[str, ...]) -> Value:
        return Value(self._add_product(_ZERO, x, twiddle), 2, dirty=True)

    def raised(self, x: Value, levels: int) -> Value:
        # A butterfly's results inherit its first operand's floor, so one addition keeps later differences positive.
        room = min(2 * levels, self.headroom / 4 - x.bound - 2 * levels)
        if room < 4:
            return x
        return Value(self.out.integer("add", x.register, self._multiple(room)), x.bound + room, x.dirty, x.floor + room)

    def butterfly(self, x: Value, y: Value, twiddle: tuple[str, ...]) -> tuple[Value, Value]:
        if x.floor < 2:
            return super().butterfly(x, y, twiddle)
        doubled = self.out.integer("add", x.register, x.register)
        total = self._add_product(x.register, y, twiddle)
        difference = self.out.integer("sub", doubled, total)
        return Value(total, x.bound + 2, True, x.floor), Value(difference, x.bound, True, x.floor - 2)

    def add(self, x: Value, y: Value) -> Value:
        return Value(self.out.integer("add", x.register, y.register), x.bound + y.bound, x.dirty or y.dirty)

    def subtract(self, x: Value, y: Value) -> Value:
        raised = self.out.integer("add", x.register, self._multiple(y.bound))
        return Value(self.out.integer("sub", raised, y.register), x.bound + math.ceil(y.bound), x.dirty or y.dirty)

    def shrink(self, x: Value) -> Value:
        if x.bound <= 4:
            return self._below(x, 2)
        return Value(
            self._madd("l", x.register, self._madd("h", _ZERO, x.register, self.barrett), self.minus_q), 2, True
        )

    def _below(self, x: Value, bound: float) -> Value:
        """Conditional subtractions, each halving the bound."""
        out = self.out
        x = Value(self._mask(x.register) if x.dirty else x.register, x.bound)
        while x.bound > bound:
            half = 2.0 ** (math.ceil(math.log2(x.bound)) - 1)
            lowered = out.integer("sub", x.register, self._multiple(half))
            x = Value(out.call(f"umin.v{out.lanes}i64", x.register, lowered), half)
        return x

    def transformed(self, x: Value) -> str:
        if x.bound <= self.headroom / 4:
            return self._mask(x.register)
        return self._below(self.shrink(x), 1).register

    def _residue(self, factor: Factor) -> str:
        if factor.form in (Form.RESIDUE, Form.SCALAR):
            return factor.fetch()
        return self._below(self.shrink(Value(factor.fetch(), math.inf)), 1).register

    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        out = self.out
        # The better reduced factor goes second: a product then adds less than q/4 to the high half.
        rank = {Form.RESIDUE: 1, Form.SCALAR: 2}
        products = [(s, sorted(xs, key=lambda x: rank.get(x.form, 0))) for s, xs in terms if len(xs) == 2]
        singles = sorted(((s, xs[0]) for s, xs in terms if len(xs) == 1), key=lambda term: term[0])
        # Montgomery reduction divides by 2^52. Scalars can be multiplied by that beforehand; a sum is afterwards.
        prescaled = all(b.form is Form.SCALAR for _, (_, b) in products)

        def multiplier(negative: bool, factor: Factor) -> Callable[[], str]:
            def signed() -> str:
                return out.integer("sub", self.q, self._residue(factor)) if negative else self._residue(factor)

            if factor.form is not Form.SCALAR:
                return signed
            scalar = signed()
            if prescaled:
                scalar = self._below(self.times_twiddle(Value(scalar, 2), self.radix), 1).register
            return lambda: scalar

        pairs = [(a.fetch, multiplier(negative, b)) for negative, (a, b) in products]
        bound = {Form.TRANSFORM_INPUT: self.input_bounds[0], Form.INVERSE_INPUT: self.input_bounds[1]}.get(result, 1)

        def body() -> str:
            total = None
            if pairs:
                low, high = _ZERO, self.q
                for a, b in ((a(), b()) for a, b in pairs):
                    low, high = self._madd("l", low, a, b), self._madd("h", high, a, b)
                excess = self._madd("h", _ZERO, self._madd("l", _ZERO, low, self.q_inverse), self.q)
                high = out.integer("add", high, out.integer("lshr", low, 52))
                total = Value(out.integer("sub", high, excess), 1 + len(pairs) / 4)
                if not prescaled:
                    total = self._below(self.times_twiddle(self._below(total, self.headroom), self.radix), 2)
            for negative, factor in singles:
                value = Value(self._residue(factor), 1)
                if negative:
                    total = self.subtract(total or Value(_ZERO, 1), value)
                else:
                    total = self.add(total, value) if total else value
            assert total is not None
            return self._below(total, bound).register

        return body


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


def arithmetic_of(target: Target) -> type[IntegerArithmetic] | type[FloatArithmetic]:
    return FloatArithmetic if target.floating else IntegerArithmetic
