"""Modular arithmetic on unsigned 64-bit words, as lines of Triton.

A prime has at most 50 bits, so a word holds 2^14 multiples of it. Each value carries its bound, and a reduction is
emitted only where the next instruction needs one. Products use the methods of Shoup (see Harvey 2014), Montgomery
(1985) and Barrett (1986).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# What a transform accepts, and what it leaves, in multiples of q.
INPUT_BOUND = 4
TRANSFORMED_BOUND = 64


@dataclass(frozen=True)
class Variable:
    """A variable below `bound`·q. An infinite bound says only that it fits: below 2^56, if it is an operand."""

    name: str
    bound: float


class TritonEmitter:
    """The body of one kernel, in which the names of `kernel.PRIME_CONSTANTS` are defined."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: dict[str, str] = {}

    def let(self, expression: str) -> str:
        """A variable that holds `expression`. A repeated one, and so a repeated load, is evaluated once."""
        if expression not in self._known:
            self._known[expression] = f"v{len(self.lines)}"
            self.lines.append(f"{self._known[expression]} = {expression}")
        return self._known[expression]

    def split(self, name: str) -> tuple[str, str]:
        pair = f"v{len(self.lines)}a", f"v{len(self.lines)}b"
        self.lines.append(f"{pair[0]}, {pair[1]} = tl.split({name})")
        return pair

    def _multiple(self, count: float) -> str:
        return "lift" if count == math.inf else "q" if count == 1 else self.let(f"q * {int(count)}")

    def add(self, x: Variable, y: Variable) -> Variable:
        return Variable(self.let(f"{x.name} + {y.name}"), x.bound + y.bound)

    def subtract(self, x: Variable | None, y: Variable) -> Variable:
        """x - y, or -y. The latter may reach the multiple of q that keeps it positive, hence its larger bound."""
        raised = self._multiple(y.bound)
        if x is None:
            return Variable(self.let(f"{raised} - {y.name}"), y.bound + 1)
        return Variable(self.let(f"{x.name} + {raised} - {y.name}"), x.bound + y.bound)

    def times(self, x: Variable, factor: str, quotient: str) -> Variable:
        """Any word times a residue whose `quotient` is floor(factor·2^64 / q)."""
        return Variable(self.let(f"{x.name} * {factor} - tl.umulhi({x.name}, {quotient}) * q"), 2)

    def below(self, x: Variable, bound: float) -> Variable:
        """The same residue within `bound`."""
        if x.bound > max(bound, 4):
            x = Variable(self.let(f"{x.name} - tl.umulhi({x.name}, barrett) * q"), 2)
        while x.bound > bound:
            half = 2 if x.bound > 2 else 1
            # A difference that wraps around is the larger of the two.
            x = Variable(self.let(f"tl.minimum({x.name}, {x.name} - {self._multiple(half)})"), half)
        return x

    def products(self, terms: Sequence[tuple[bool, Variable, Variable]], prescaled: bool) -> Variable:
        """Σ ±a·b, accumulated in 128 bits and reduced once. Operands below 2^56 keep the high word far below that.

        Montgomery's reduction divides by 2^64: either a factor of each product is a residue `prescaled` by that, or
        the sum is multiplied by it afterwards.
        """
        low = high = ""
        for negative, a, b in sorted(terms, key=lambda term: term[0]):
            lo, hi = self.let(f"{a.name} * {b.name}"), self.let(f"tl.umulhi({a.name}, {b.name})")
            if negative:
                low, high = low or self.let("q - q"), high or self.let("q - q")
                high = self.let(f"{high} - {hi} - ({low} < {lo}).to(tl.uint64)")
                low = self.let(f"{low} - {lo}")
            elif low:
                low = self.let(f"{low} + {lo}")
                high = self.let(f"{high} + {hi} + ({low} < {lo}).to(tl.uint64)")
            else:
                low, high = lo, hi
        signed = any(negative for negative, _, _ in terms)
        excess = f"tl.umulhi({low} * q_inverse, q)"
        total = Variable(self.let(f"{high} + {'lift' if signed else 'q'} - {excess}"), math.inf if signed else 2)
        return total if prescaled else self.times(total, "radix", "radix_quotient")
