"""Has a client send inputs as digits, so that their comparisons are exact, and rewrites those.

Constants stay on the server. `digit_comparison.py` has the circuits that compare.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.digits import FLOAT32_WHOLE, FLOAT64_WHOLE, RADICES, Digits
from ringloom.compile.frontends.model.digit_comparison import PADDED_UP_TO, Comparison, PairComparison, ones_at
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.blocks import Dense
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.signature import Argument
from ringloom.ir import Builder, get_attribute, rewriting
from ringloom.ir.dialects.tensor import OneHotOp
from ringloom.support.errors import PlanningError

# The slots of a ring that holds such a circuit.
_SLOTS = 8192
# The cost, in rotations, of sending one ciphertext, of one product of ciphertexts, and of one more level.
_UPLOAD = 8.0
_PRODUCT = 1.3
_LEVEL = 8.0
# Whole numbers within a range this narrow are compared exactly by a short polynomial.
_NARROW = 256


def compare_exactly(
    block: Block, emitter: Emitter, arguments: Sequence[Argument], kept: Mapping[int, Digits | None]
) -> None:
    """Has each input sent in digits if it is compared with a constant or with another input.

    `kept` has the inputs whose encoding is fixed already, by an earlier interface or by feedback. Where that has no
    digits, a comparison stays a polynomial.
    """
    comparisons = {
        value: each
        for value, each in emitter.comparisons.items()
        if isinstance(value.owner, Operation) and value.owner.parent is not None and value.uses
    }
    chosen = {at: digits for at, digits in kept.items() if digits and digits.bits}
    looked_up = {x.index for x in block.args if any(isinstance(use.operation, OneHotOp) for use in x.uses)}
    chosen |= _new_digits(arguments, [c for c in comparisons.values() if not kept.keys() & c.positions], looked_up)
    indices = (chosen.keys() - kept.keys()) & looked_up
    encodings = {
        at: _encode(block.args[at], emitter, arguments[at], chosen[at]) for at in sorted(chosen.keys() - indices)
    }
    entries: dict[int, SSAValue] = {at: op.results[0] for at, op in encodings.items()}
    entries |= {at: _from_one_hot(block.args[at], emitter, arguments[at], chosen[at]) for at in sorted(indices)}
    for value, comparison in comparisons.items():
        forms = {(chosen[at].radix, chosen[at].bits) if at in chosen else None for at in comparison.positions}
        if len(forms) == 1 and (form := forms.pop()) and comparison.bits in (0, form[1]):
            op = value.owner
            assert isinstance(op, Operation)
            here = Emitter.before(op, emitter.materials)
            operands = {at: Traced(here, entries[at]) for at in comparison.positions}
            rewriting.replace(op, [comparison.in_digits(operands, Digits(form[0], bits=form[1])).value])
        elif comparison.bits and isinstance(comparison, Comparison):
            raise PlanningError("The interface lacks the digits that this model compares. Build without it.")
    remove_dead_operations(block, keeping=encodings.values())
    for at, encoding in encodings.items():
        _read_number(encoding, emitter, chosen[at], is_kept=at in kept)


def _new_digits(
    arguments: Sequence[Argument], comparisons: Sequence[Comparison | PairComparison], looked_up: set[int]
) -> dict[int, Digits]:
    """The inputs that are compared with each other all get the same digits."""

    def needs_digits(each: Comparison | PairComparison) -> bool:
        return not each.is_whole or any(_width(arguments[at]) > _NARROW for at in each.positions - looked_up)

    needy = list(filter(needs_digits, comparisons))
    paired = {at for each in needy if isinstance(each, PairComparison) for at in each.positions}
    alone = {at for each in needy for at in each.positions} - paired
    chosen: dict[int, Digits] = {}
    for group in filter(None, [paired, *({at} for at in alone)]):
        own = [each for each in needy if each.positions & group]
        bits = max(each.bits or max(_bits(arguments[at], at) for at in each.positions) for each in own)
        numbers = sum(math.prod(arguments[at].shape) for at in group)
        chosen |= dict.fromkeys(group, _best_digits(numbers, own, bits))
    return dict(sorted(chosen.items()))


def _from_one_hot(x: SSAValue, emitter: Emitter, argument: Argument, digits: Digits) -> SSAValue:
    """An input that serves as an index goes one-hot, so its digits are one more look-up."""
    low, high = int(argument.ends[0].min()), int(argument.ends[1].max())
    hot = (Traced(Emitter(emitter.materials, Builder.after(x)), x) - low).one_hot(high - low + 1)
    table = torch.from_numpy(Digits(digits.radix, bits=digits.bits).encode(np.arange(low, high + 1)))
    return hot.along({hot.ndim - 1: Dense(table.T.contiguous())}).value


def _width(argument: Argument) -> float:
    return (argument.high.max() - argument.low.min()).item()


def _bits(argument: Argument, position: int) -> int:
    """The width of the narrowest float that holds every accepted value of an input."""
    if argument.dtype.is_floating_point:
        return 64 if argument.dtype == torch.float64 else 32
    if (largest := max(-argument.low.min(), argument.high.max())) > FLOAT64_WHOLE:
        raise PlanningError(
            f"Input {argument.name or position} has integers beyond 2^53, which cannot be compared exactly. Subtract "
            "an offset before encrypt, or give them as floats if near values may count as equal."
        )
    return 32 if largest <= FLOAT32_WHOLE else 64


def _best_digits(numbers: int, comparisons: Sequence[Comparison | PairComparison], bits: int) -> Digits:
    pairs = sum(each.count for each in comparisons if isinstance(each, PairComparison))
    tests = sum(each.count for each in comparisons)
    # In a small call, the client copies a number for several of its thresholds.
    copies = math.sqrt(tests / numbers) if numbers < tests <= PADDED_UP_TO else 1

    def cost(digits: Digits) -> float:
        sent = math.ceil(numbers * copies * digits.size / _SLOTS)
        products = math.ceil(tests / _SLOTS) * 1.5 * digits.places + math.ceil(2 * pairs * digits.size / _SLOTS)
        return _UPLOAD * sent + _PRODUCT * products + _LEVEL * math.log2(digits.places) + digits.size * _PRODUCT / 16

    return min((Digits(radix, bits=bits) for radix in RADICES), key=cost)


def _encode(x: SSAValue, emitter: Emitter, argument: Argument, digits: Digits) -> Operation:
    """The operation that stands for the client's encoding of the input x, with its number beside its digits."""
    builder = Builder.after(x)
    builder.location = next((use.operation.location for use in x.uses), builder.location)
    sizes = torch.maximum(-argument.low, argument.high).expand(argument.shape).reshape(-1, *argument.shape[-1:]).amax(0)
    units = digits.units or tuple(compact(2 ** sizes.clamp_min(1e-30).log2().ceil()).flatten().tolist())
    encoding = Traced(Emitter(emitter.materials, builder), x).in_digits(replace(digits, units=units)).value.owner
    assert isinstance(encoding, Operation)
    return encoding


def _read_number(encoding: Operation, emitter: Emitter, digits: Digits, is_kept: bool) -> None:
    """Any other use of an input in digits reads the number that is sent with them. With no such use, none is sent."""
    (x,), (value,) = encoding.operands, encoding.results
    if others := [use for use in x.uses if use.operation is not encoding]:
        if is_kept and not digits.units:
            raise PlanningError(
                "The interface has only the digits of an input that this model computes with. Build without "
                "interface= and make new keys."
            )
        entries = Traced(Emitter(emitter.materials, Builder.after(value)), value)
        number = entries.along({entries.ndim - 1: ones_at((1, digits.size), [0], [digits.radix - 1])})
        units = torch.tensor(get_attribute(encoding, "units"), dtype=torch.float64).squeeze()
        number = number.reshape(entries.shape[:-1]) * units
        for use in others:
            use.operation.operands[use.index] = number.value
    elif not (is_kept and digits.units):
        del encoding.attributes["units"]
