"""A one-hot input that spans many ciphertexts is sent as a few, whose products the server forms."""

import math
from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from ringloom.ckks.layout import Layout
from ringloom.compile.ops.one_hot import digits_of
from ringloom.compile.packing import costs
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.values import layout_of

# Four digits take two levels, and eight would save few ciphertexts more.
_MOST_FACTORS = 4


def in_digits(hot: SSAValue, keys: Keys) -> Layout:
    """The layout of the argument behind a one-hot tensor, with the digits that best trade upload against depth."""
    assert isinstance(hot.owner, Operation)
    layout, digits = layout_of(hot), digits_of(hot.owner)
    count = layout.grid[-1] if layout.view[-1:] == (digits.size,) and not (layout.gather or digits.bits) else 1

    def radices(number: int, left: int = count) -> tuple[int, ...]:
        radix = math.ceil(left ** (1 / number) - 1e-9)
        return (radix, *radices(number - 1, -(-left // radix))) if number > 1 else (left,)

    def cost(factors: Sequence[int]) -> float:
        products = count * keys.ratios.multiplication * (len(factors) > 1)
        return costs.UPLOAD * sum(factors) + products + costs.LEVEL * math.ceil(math.log2(len(factors)))

    best = min(map(radices, range(1, _MOST_FACTORS + 1)), key=cost)
    return replace(layout, shape=layout.shape[:-1], digits=replace(digits, factors=best if len(best) > 1 else ()))
