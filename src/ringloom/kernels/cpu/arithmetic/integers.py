"""Modular arithmetic in 52-bit integers, with the products of Shoup (see Harvey 2014) and Montgomery (1985)."""

import math
from collections.abc import Callable, Sequence

from ringloom.kernels import tables
from ringloom.kernels.cpu.arithmetic.base import Arithmetic, Multiplicand, Register, Term, TwiddleLoader
from ringloom.kernels.cpu.emitter import LlvmEmitter
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.kernels.selection import Form

_LOW_52 = (1 << 52) - 1
_ZERO = "zeroinitializer"


class IntegerArithmetic(Arithmetic):
    """Unsigned 52-bit integers: AVX-512 IFMA, or the same two instructions from a 128-bit product."""

    prime_classes, sum_classes = (44, 47, MAX_PRIME_BITS), (MAX_PRIME_BITS,)
    reduced_bound = 2.0
    input_bounds = (4.0, 2.0)

    def __init__(self, out: LlvmEmitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        super().__init__(out, record, bits)
        self.minus_q, self.barrett, self.q_inverse = (self._constant(index) for index in (1, 2, 3))
        self.radix = (self._constant(4), self._constant(5))

    @staticmethod
    def constants(q: int) -> list[int]:
        radix = (1 << 52) % q
        return [q, (1 << 52) - q, (1 << 52) // q, pow(q, -1, 1 << 52), radix, (radix << 52) // q]

    @staticmethod
    def twiddle_planes(twiddles: tables.Words, q: int, inverse: bool) -> list[tables.Words]:
        return [tables.shoup_quotients(twiddles, q), twiddles]

    def _madd(self, half: str, total: str, a: str, b: str) -> str:
        """total + the low ("l") or high ("h") 52 bits of the product of the low 52 bits of a and b."""
        out = self.out
        if out.target.name == "avx512ifma":
            return out.in_registers(f"x86.avx512.vpmadd52{half}.uq.512", 8, total, a, b)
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

    def _add_product(self, total: str, x: Register, twiddle: tuple[str, ...]) -> str:
        quotient = self._madd("h", _ZERO, x.register, twiddle[1])
        return self._madd("l", self._madd("l", total, x.register, twiddle[0]), quotient, self.minus_q)

    def times_twiddle(self, x: Register, twiddle: tuple[str, ...]) -> Register:
        return Register(self._add_product(_ZERO, x, twiddle), 2, dirty=True)

    def raised(self, values: list[Register], layers: int) -> list[Register]:
        half = len(values) // 2
        return [self._raised(x, layers) for x in values[:half]] + values[half:]

    def _raised(self, x: Register, layers: int) -> Register:
        # A butterfly's results inherit its first operand's floor, so one addition keeps later differences positive.
        room = min(2 * layers, self.headroom / 4 - x.bound - 2 * layers)
        if room < 4:
            return x
        return Register(
            self.out.integer("add", x.register, self._multiple(room)), x.bound + room, x.dirty, x.floor + room
        )

    def butterfly(self, x: Register, y: Register, twiddle: tuple[str, ...]) -> tuple[Register, Register]:
        if x.floor < 2:
            return super().butterfly(x, y, twiddle)
        doubled = self.out.integer("add", x.register, x.register)
        total = self._add_product(x.register, y, twiddle)
        difference = self.out.integer("sub", doubled, total)
        return Register(total, x.bound + 2, True, x.floor), Register(difference, x.bound, True, x.floor - 2)

    def add(self, x: Register, y: Register) -> Register:
        return Register(self.out.integer("add", x.register, y.register), x.bound + y.bound, x.dirty or y.dirty)

    def subtract(self, x: Register, y: Register) -> Register:
        raised = self.out.integer("add", x.register, self._multiple(y.bound))
        return Register(self.out.integer("sub", raised, y.register), x.bound + math.ceil(y.bound), x.dirty or y.dirty)

    def shrink(self, x: Register) -> Register:
        if x.bound <= 4:
            return self._below(x, 2)
        return Register(
            self._madd("l", x.register, self._madd("h", _ZERO, x.register, self.barrett), self.minus_q), 2, True
        )

    def _below(self, x: Register, bound: float) -> Register:
        """Conditional subtractions, each halving the bound."""
        out = self.out
        x = Register(self._mask(x.register) if x.dirty else x.register, x.bound)
        while x.bound > bound:
            half = 2.0 ** (math.ceil(math.log2(x.bound)) - 1)
            lowered = out.integer("sub", x.register, self._multiple(half))
            x = Register(out.call(f"umin.v{out.lanes}i64", x.register, lowered), half)
        return x

    def transformed(self, x: Register) -> str:
        if x.bound <= self.headroom / 4:
            return self._mask(x.register)
        return self._below(self.shrink(x), 1).register

    def _residue(self, factor: Multiplicand) -> str:
        if factor.form in (Form.RESIDUE, Form.SCALAR):
            return factor.fetch()
        return self._below(self.shrink(Register(factor.fetch(), math.inf)), 1).register

    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        out = self.out
        # The better reduced factor goes second: a product then adds less than q/4 to the high half.
        rank = {Form.RESIDUE: 1, Form.SCALAR: 2}
        products = [(s, sorted(xs, key=lambda x: rank.get(x.form, 0))) for s, xs in terms if len(xs) == 2]
        singles = sorted(((s, xs[0]) for s, xs in terms if len(xs) == 1), key=lambda term: term[0])
        # Montgomery reduction divides by 2^52. Scalars can be multiplied by that beforehand; a sum is afterwards.
        prescaled = all(b.form is Form.SCALAR for _, (_, b) in products)

        def multiplier(negative: bool, factor: Multiplicand) -> Callable[[], str]:
            def signed() -> str:
                return out.integer("sub", self.q, self._residue(factor)) if negative else self._residue(factor)

            if factor.form is not Form.SCALAR:
                return signed
            scalar = signed()
            if prescaled:
                scalar = self._below(self.times_twiddle(Register(scalar, 2), self.radix), 1).register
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
                total = Register(out.integer("sub", high, excess), 1 + len(pairs) / 4)
                if not prescaled:
                    total = self._below(self.times_twiddle(self._below(total, self.headroom), self.radix), 2)
            for negative, factor in singles:
                value = Register(self._residue(factor), 1)
                if negative:
                    total = self.subtract(total or Register(_ZERO, 1), value)
                else:
                    total = self.add(total, value) if total else value
            assert total is not None
            return self._below(total, bound).register

        return body
