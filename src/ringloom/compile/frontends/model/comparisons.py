"""Decides which inputs a client sends as digits, so that comparisons with constants are exact, and rewrites those.

The thresholds stay on the server. `digit_comparison.py` has the circuit that compares.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.digits import RADICES, Digits
from ringloom.compile.frontends.model.digit_comparison import PADDED_UP_TO, Comparison, exceeds_in_digits, ones_at
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.signature import Argument
from ringloom.errors import PlanningError
from ringloom.ir import Builder, rewriting
from ringloom.ir.dialects.tensor import OneHotOp

# The slots of a ring that holds such a circuit.
_SLOTS = 8192
# The cost, in rotations, of sending one ciphertext, of one product of ciphertexts, and of one more level.
_UPLOAD = 8.0
_PRODUCT = 1.3
_LEVEL = 8.0
# For an input of up to this many numbers, sending digits costs less than the levels of an approximate comparison.
_CHEAPER_UP_TO = 2048
# Past this many, the digits take gigabytes.
_MOST_NUMBERS = 2**20
# Whole numbers within a range this narrow are compared exactly by a short polynomial.
_NARROW = 256
# float32 holds every whole number up to this.
_FLOAT32_WHOLE = 2**24


class Doubt(NamedTuple):
    """What shows whether polynomials can decide the comparisons of an input.

    They cannot for a value that is nearer to a threshold than the share `gap` of the input's range.
    """

    samples: Sequence[Tensor]
    gap: float


def compare_exactly(
    block: Block,
    emitter: Emitter,
    arguments: Sequence[Argument],
    kept: Mapping[int, Digits | None],
    doubt: Doubt | None,
) -> None:
    """Has each input sent in digits if a comparison must be exact, or if that pays.

    `kept` has the inputs whose encoding is fixed already, by an earlier interface or by feedback.
    """
    by_input: dict[int, dict[SSAValue, Comparison]] = defaultdict(dict)
    for value, comparison in emitter.comparisons.items():
        if isinstance(value.owner, Operation) and value.owner.parent is not None and value.uses:
            by_input[comparison.position][value] = comparison
    looked_up = {use.operation.operands[0] for x in block.args for use in x.uses if isinstance(use.operation, OneHotOp)}
    for position, own in by_input.items():
        argument, x = arguments[position], block.args[position]
        needed = max(each.bits for each in own.values())
        if position in kept:
            digits = kept[position]
            if not digits or not digits.bits or needed not in (0, digits.bits):
                if needed:
                    raise PlanningError("The interface lacks the digits that this model compares. Build without it.")
                continue
        elif needed or (x not in looked_up and _pays(argument, position, [*own.values()], doubt)):
            digits = _best_digits(argument, [*own.values()], needed or _bits(argument))
        else:
            continue
        _rewrite(block, emitter, x, argument, own, digits, position in kept)
    for position, digits in kept.items():
        if digits and digits.bits and position not in by_input:
            _rewrite(block, emitter, block.args[position], arguments[position], {}, digits, True)


def _bits(argument: Argument) -> int:
    """The width of the narrowest float that holds every accepted value of an input."""
    is_short = not argument.dtype.is_floating_point and max(-argument.low.min(), argument.high.max()) <= _FLOAT32_WHOLE
    return 32 if is_short or argument.dtype == torch.float32 else 64


def _pays(argument: Argument, position: int, comparisons: Sequence[Comparison], doubt: Doubt | None) -> bool:
    """Whether digits beat polynomials: for a small input, and for a larger one with a sample too near a threshold."""
    numbers = math.prod(argument.shape)
    width = (argument.high.max() - argument.low.min()).item()
    if not argument.dtype.is_floating_point and width <= _NARROW:
        return False
    if numbers <= _CHEAPER_UP_TO or numbers > _MOST_NUMBERS or doubt is None:
        return numbers <= _CHEAPER_UP_TO
    rows = doubt.samples[position].flatten(1)
    distances = ((row[each.places] - each.thresholds).abs() for each in comparisons for row in rows)
    # An exact tie does not count, as a polynomial decides that rightly.
    return any(((distance < doubt.gap * width) & (distance > 1e-12 * width)).any() for distance in distances)


def _best_digits(argument: Argument, comparisons: Sequence[Comparison], bits: int) -> Digits:
    numbers = math.prod(argument.shape)
    tests = sum(each.places.numel() for each in comparisons)
    # In a small call, the client copies a number for several of its thresholds.
    copies = math.sqrt(tests / numbers) if numbers < tests <= PADDED_UP_TO else 1

    def cost(digits: Digits) -> float:
        sent = math.ceil(numbers * copies * digits.size / _SLOTS)
        products = math.ceil(tests / _SLOTS) * 1.5 * digits.places
        return _UPLOAD * sent + _PRODUCT * products + _LEVEL * math.log2(digits.places) + digits.size * _PRODUCT / 16

    return min((Digits(radix, bits=bits) for radix in RADICES), key=cost)


def _rewrite(
    block: Block,
    emitter: Emitter,
    x: SSAValue,
    argument: Argument,
    comparisons: Mapping[SSAValue, Comparison],
    digits: Digits,
    is_kept: bool,
) -> None:
    """Puts the input x in digits, and compares those. Any other use of x reads the number sent with the digits."""
    first = Builder.after(x)
    if isinstance(owner := next(iter(comparisons), x).owner, Operation):
        first.location = owner.location
    sizes = torch.maximum(-argument.low, argument.high).expand(argument.shape).reshape(-1, *argument.shape[-1:]).amax(0)
    units = digits.units or tuple(compact(2 ** sizes.clamp_min(1e-30).log2().ceil()).flatten().tolist())
    entries = Traced(Emitter(emitter.materials, first), x).in_digits(replace(digits, units=units))
    for value, comparison in comparisons.items():
        op = value.owner
        assert isinstance(op, Operation)
        result = exceeds_in_digits(Traced(Emitter.before(op, emitter.materials), entries.value), digits, comparison)
        rewriting.replace(op, [(1 - result if comparison.negated else result).value])
    remove_dead_operations(block)
    encoding = entries.value.owner
    assert isinstance(encoding, Operation)
    if others := [use for use in x.uses if use.operation is not encoding]:
        if is_kept and not digits.units:
            raise PlanningError("The interface has only the digits of an input that this model computes with.")
        entries = Traced(Emitter(emitter.materials, Builder.after(entries.value)), entries.value)
        number = entries.along({entries.ndim - 1: ones_at((1, digits.size), [0], [digits.radix - 1])})
        number = number.reshape(argument.shape) * torch.tensor(units, dtype=torch.float64).squeeze()
        for use in others:
            use.operation.operands[use.index] = number.value
    elif not (is_kept and digits.units):
        del encoding.attributes["units"]
