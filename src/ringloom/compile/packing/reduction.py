"""Takes out of a linear map the axes that need no diagonals of their own, and leaves its core.

A summed axis goes by rotate-and-add before the core, and a broadcast axis by rotate-and-add after it. An axis that the
map leaves alone, and that lies alike in both layouts, is carried along: one set of diagonals serves all its indices.
All three rely on unused slots holding zero.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringloom.ckks.layout import Bit, IndexBit, Integers, Layout
from ringloom.compile.packing.axes import Axes, split_view, trimmed
from ringloom.compile.packing.sliding import Sliding, find_sliding
from ringloom.compile.tensor.maps.blocks import Identity, Ones
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap


@dataclass(frozen=True, eq=False)
class Reduction:
    """A map as: add up ciphertexts, `sums`, `core` from `source` to `target`, `folds`, `spreads`, repeat ciphertexts.

    `sums`, `folds` and `spreads` are shifts, each for one rotation and one addition. Carried bits read
    as "copy" in both layouts. The core runs once for each group: `inputs[group, i]` lists the ciphertexts that add up
    to its input i, and `outputs[group, o]` those that equal its output o.
    """

    core: LinearMap
    source: Layout
    target: Layout
    inputs: Integers
    outputs: Integers
    sums: tuple[int, ...]
    spreads: tuple[int, ...]
    has_partial_sums: bool
    """The gaps of `source` hold partial sums, which the core has to mask."""
    overflows: bool
    """A broadcast or a convolution also fills slots that the result's layout leaves unused."""
    sliding: Sliding

    @property
    def period(self) -> int:
        """The period of the core's outputs, before the folds."""
        return max(self.source.period, self.target.period)

    @property
    def folds(self) -> tuple[int, ...]:
        bits = self.source.bits
        return tuple(-(1 << number) for number in range(len(self.target.bits), len(bits)) if bits[number] != "copy")

    @property
    def repeats(self) -> int:
        """The bits of the slot number, as a mask, across which the core's diagonals repeat."""
        return self.target.copies | (self.source.copies & -self.target.period) | self.sliding.bits

    @property
    def diagonal_period(self) -> int:
        return 1 << (~self.repeats & (self.period - 1)).bit_length()

    @property
    def doublings(self) -> int:
        """The steps of rotating and adding, in one group."""
        return self.inputs.shape[1] * len(self.sums) + self.outputs.shape[1] * (len(self.folds) + len(self.spreads))

    @property
    def needs_mask(self) -> bool:
        """Whether the core's inputs hold anything beside their elements in slots where the target wants none."""
        copies = self.source.copies | (self.period - self.source.period)
        return self.has_partial_sums or bool(copies & ~self.repeats)


def reduce_map(linear: LinearMap, source: Layout, target: Layout, broadcast: bool = True) -> Reduction:
    """Neither layout may have a gather.

    Without `broadcast`, the core itself makes all copies, which then never overflow; or if there are none, the sums.
    Nor does a convolution then slide.
    """
    if not broadcast:
        linear, target = _with_copies(linear, source, target)
    before, after = split_view(source), split_view(target)
    ones = [factor for factor in linear.factors if isinstance(factor.block, Ones)]
    summed = before.within(sorted(axis for factor in ones for axis in factor.inputs)) or []
    summed = summed if broadcast or any(factor.outputs for factor in ones) else []
    spread = (broadcast and after.within(sorted(axis for factor in ones for axis in factor.outputs))) or []
    carried_before: list[int] = []
    carried_after: list[int] = []
    factors = []
    for factor in linear.factors:
        if isinstance(factor.block, Identity):
            inputs, outputs = before.within(factor.inputs), after.within(factor.outputs)
            if inputs is not None and outputs is not None and before.digits(inputs) == after.digits(outputs):
                carried_before += inputs
                carried_after += outputs
                continue
        elif isinstance(factor.block, Ones):
            block = Ones(1 if spread else factor.block.rows, 1 if summed else factor.block.columns)
            factor = Factor(() if summed else factor.inputs, () if spread else factor.outputs, block)
        factors.append(factor)

    carried, sums, spreads = before.numbers(carried_before), before.numbers(summed), after.numbers(spread)
    # A sum over all the top bits wraps around, and so leaves the total in every slot.
    source_bits = _drop_top(before.layout.bits, sums)
    target_bits = _drop_top(after.layout.bits, spreads)
    has_partial_sums = any(number < len(source_bits) for number in sums)
    for number in range(len(source_bits)):
        source_bits[number] = "copy" if number in carried else "gap" if number in sums else source_bits[number]
    filled = []
    for number, bit in enumerate(target_bits):
        if number in carried or number in spreads or bit == "copy":
            is_copied = number >= len(source_bits) or source_bits[number] == "copy"
            target_bits[number] = "copy" if is_copied else "gap"
            filled += [] if is_copied else [1 << number]

    source = _collapse(before, carried_before + summed, source_bits)
    target = _collapse(after, carried_after + spread, target_bits)
    core = replace(linear, input_shape=source.shape, output_shape=target.shape, factors=tuple(factors), strides=())
    sliding = find_sliding(core, source, target) if broadcast and not (summed or spread or filled) else Sliding()
    return Reduction(
        core,
        source,
        target,
        _group_ciphertexts(before.layout, carried_before, summed),
        _group_ciphertexts(after.layout, carried_after, spread),
        tuple(-(1 << number) for number in sorted(sums)),
        tuple(filled),
        has_partial_sums,
        sliding.overflows or any(after.is_padded(view_axis) for view_axis in spread),
        sliding,
    )


def _with_copies(linear: LinearMap, source: Layout, target: Layout) -> tuple[LinearMap, Layout]:
    """The map and its target with one more axis, which spans the slot bits where only the target has copies."""
    bits: list[Any] = [*target.bits, *["copy"] * (len(source.bits) - len(target.bits))]
    numbers = [at for at, bit in enumerate(source.bits) if bits[at] == "copy" and bit != "copy"]
    if not numbers or any(isinstance(factor.block, Ones) and factor.inputs for factor in linear.factors):
        return linear, target
    size = 1 << len(numbers)
    named = {at: IndexBit(len(target.view), place) for place, at in enumerate(numbers)}
    copying = Factor((), (len(target.shape),), Ones(size, 1))
    wider = Layout((*target.shape, size), (*target.view, size), trimmed(named.get(*each) for each in enumerate(bits)))
    return replace(linear, output_shape=wider.shape, factors=(*linear.factors, copying)), wider


def _drop_top(bits: Sequence[Bit], numbers: Collection[int]) -> list[Bit]:
    kept = list(bits)
    while kept and (kept[-1] == "copy" or len(kept) - 1 in numbers):
        kept.pop()
    return kept


def _collapse(axes: Axes, view_axes: Collection[int], bits: Sequence[Bit]) -> Layout:
    gone = {axis for view_axis in view_axes for axis in axes.owners[view_axis]}
    shape = tuple(1 if axis in gone else size for axis, size in enumerate(axes.layout.shape))
    view = tuple(1 if axis in view_axes else size for axis, size in enumerate(axes.layout.view))
    return Layout(shape, view, tuple(bits))


def _group_ciphertexts(layout: Layout, first: list[int], last: list[int]) -> Integers:
    """The ciphertexts' numbers, by their index along the view axes `first`, along the others, and along `last`."""
    middle = [axis for axis in range(len(layout.view)) if axis not in first + last]
    numbers = np.arange(layout.count).reshape(layout.grid).transpose(first + middle + last)
    return numbers.reshape([math.prod(layout.grid[axis] for axis in axes) for axes in (first, middle, last)])
