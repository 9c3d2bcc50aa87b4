"""Tells which rows of a result can be trusted, from its own slots and from the guard's evidence."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.layout import Floats, IndexBit, Layout, width
from ringloom.support.errors import DecryptionError, InputError

if TYPE_CHECKING:
    from ringloom.client.interface import Interface, Output

Invalid = Literal["raise", "nan"]
Flags = NDArray[np.bool_]
"""[chunks, rows of a chunk], where a result without independent rows counts as one row."""

# A calibrated bound is no proof, so only a result this far beyond it counts as broken.
_OVERRUN = 16
# Where there is a guard, errors follow the size of the values, and a result this far out may miss the tolerance.
GUARDED_OVERRUN = 4
# A weight's rounding lets a slot this far beyond its bound spill into the other rows of its ciphertext.
_SPILL = 256
_NOISE_OVERRUN = 64
_WRAPPED_SHARE = 0.5
# Evidence is never negative but for noise. One that has wrapped around its modulus may be.
_LEAST_EVIDENCE = -0.25
# A partial sum is never negative either, but for a blur of up to ±7/16.
_LEAST_PARTIAL_SUM = -0.75
_NEGATIVE_SHARE = 0.25
_PARTIAL_BITS = 3
EVIDENCE_BLUR = 1 / 16
"""A server adds up to this to the evidence, over all the steps of feedback. A guard's plan leaves room for it."""
# The shares of all parties together add this deviation to the evidence twice: to each slot, and to each row's copies.
_EVIDENCE_FLOODING = 2.0**-6
# Eight deviations of that sum.
_FLOODING_MARGIN = 8 * math.sqrt(2) * _EVIDENCE_FLOODING
_ROWS_NAMED = 10


def check_option(invalid: object) -> None:
    if invalid not in ("raise", "nan"):
        raise InputError(f'invalid must be "raise" or "nan", not {invalid!r}.')


def out_of_bounds(spec: Output, slots: NDArray[np.inexact], rows: int, guarded: bool) -> Flags:
    """`slots` is [chunks, ciphertexts, slots]. A wrapped modulus shows in the imaginary parts too."""
    noise = _NOISE_OVERRUN * (spec.noise + spec.flooding) + spec.slot_blur.max()
    limit = (GUARDED_OVERRUN if guarded else _OVERRUN) * spec.bound + noise
    is_complex = ~(np.abs(slots.imag) <= max(spec.bound / _OVERRUN, noise))
    spills = ~(np.abs(slots) <= _SPILL * spec.bound + noise).all(-1)
    return _by_row(spec.layout, ~(np.abs(slots.real) <= limit) | is_complex, spills | _is_wrapped(is_complex), rows)


def _is_wrapped(is_complex: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A wrap reaches nearly every slot of a ciphertext. An undecided comparison magnifies the noise of its own only."""
    return np.asarray(is_complex.mean(-1) > _WRAPPED_SHARE)


def evidence_flooding(parties: int) -> float:
    """The deviation that each party adds to the evidence. One key holder adds none."""
    return _EVIDENCE_FLOODING / math.sqrt(parties) if parties > 1 else 0.0


def evidence_blur(interface: Interface) -> float:
    """The most that one call adds. A circuit whose interface does not state its guard may have no room for any."""
    return EVIDENCE_BLUR / (interface.steps + 1) if interface.guarded and interface.parties == 1 else 0.0


def partial_bits(layout: Layout, slots: int) -> list[int]:
    """The bits of the slot number in which a row's partial sums differ: the lowest that the evidence has copies in."""
    return [at for at in range(width(slots)) if layout.bits[at : at + 1] in ((), ("copy",))][:_PARTIAL_BITS]


def partial_sums(layout: Layout, slots: int) -> Layout:
    """The layout of the evidence with one more axis, along which its mean is the evidence of a row."""
    numbers = partial_bits(layout, slots)
    bits = dict(enumerate(layout.bits))
    for place, number in enumerate(numbers):
        bits[number] = IndexBit(len(layout.view), place)
    return Layout((*layout.shape, 1 << len(numbers)), (*layout.view, 1 << len(numbers)), tuple(bits.values()))


def flagged(layout: Layout, slots: NDArray[np.inexact], rows: int, parties: int = 1) -> Flags:
    """From the slots of the evidence. A wrap may leave them real, but then it leaves about half of them negative."""
    limit = 1 - _FLOODING_MARGIN if parties > 1 else 1
    sums = partial_sums(layout, slots.shape[-1]).unpack(slots.real)
    is_sound = (sums.mean(-1) >= _LEAST_EVIDENCE) & (sums.mean(-1) < limit) & (sums.min(-1) >= _LEAST_PARTIAL_SUM)
    is_complex = ~(np.abs(slots.imag) < 1)
    is_wrapped = _is_wrapped(is_complex) | ((slots.real < _LEAST_PARTIAL_SUM).mean(-1) > _NEGATIVE_SHARE)
    return _by_row(layout, is_complex, is_wrapped, rows) | ~is_sound.reshape(len(slots), rows)


def _by_row(layout: Layout, slots: NDArray[np.bool_], ciphertexts: NDArray[np.bool_], rows: int) -> Flags:
    """The rows with an element in one of these slots or of these ciphertexts."""
    marks = layout.unpack(slots[..., : layout.period] | ciphertexts[..., None])
    return np.asarray(marks.reshape(len(marks), rows, -1).any(-1))


def screen(
    results: Sequence[Floats],
    flags: Sequence[Flags],
    refused: Sequence[NDArray[np.bool_] | None],
    has_rows: bool,
    invalid: Invalid,
    parties: int = 1,
) -> list[Flags | None]:
    """With "nan", each result's rows that are flagged or that `encrypt` refused. Otherwise an error for any."""
    by_row = [each.ravel()[: len(y) if has_rows else 1] for y, each in zip(results, flags, strict=True)]
    wrong = [each if own is None else each | own for each, own in zip(by_row, refused, strict=True)]
    if invalid == "nan":
        return [each if has_rows else np.array(each.any()) for each in wrong]
    if not (rows := _rows_in(wrong)):
        return [None] * len(results)
    causes, others = [], 'With invalid="nan" you get the other rows. ' * has_rows
    if absent := _rows_in(each for each in refused if each is not None):
        causes.append(f"{name_rows(absent)} had a value that encrypt refused, and nothing is returned. {others}")
        others = ""
    if untrusted := sorted(set(rows) - set(absent)):
        causes.append(
            f"{name_rows(untrusted) if has_rows else 'The result'} cannot be trusted, and nothing is returned: an "
            "unusual input took a value outside the bounds that the circuit was planned for, or a comparison met a "
            f"near tie. {others}circuit.check(input) names the layer; build again with such inputs in the calibration. "
        )
    if parties == 1:
        causes.append("Do not tell the server about this failure, even if results are shareable.")
    elif untrusted:
        causes.append(
            "Or a share is damaged. The flooding does not cover such a result: make new parties before you go on."
        )
    raise DecryptionError("".join(causes).rstrip(), rows if has_rows else None)


def _rows_in(masks: Iterable[NDArray[np.bool_]]) -> list[int]:
    return sorted({int(row) for each in masks for row in np.flatnonzero(each)})


def name_rows(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _ROWS_NAMED:,} more" if len(rows) > _ROWS_NAMED else ""
    return f"Row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_NAMED]))}{more} (counted from 0)"
