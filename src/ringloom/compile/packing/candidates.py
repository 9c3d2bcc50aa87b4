"""Layouts worth trying for a tensor: on its own, and beside a linear map whose other end is laid out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ringloom.ckks.layout import Bit, IndexBit, Layout, width
from ringloom.compile.packing.axes import Axes, split_view, trimmed
from ringloom.compile.tensor.maps.blocks import Identity
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.support.bits import is_power_of_two


def plain_layouts(shape: tuple[int, ...], slots: int) -> Iterator[Layout]:
    """The flattened tensor, and its axes in several orders, each padded to a power of two."""
    view = tuple(size for size in shape if size > 1)
    axes = list(reversed(range(len(view))))
    orders = [axes, axes[-1:] + axes[:-1]]
    if len(view) <= 3:
        orders += map(list, itertools.permutations(axes))
    else:
        for moved in axes:
            others = [axis for axis in axes if axis != moved]
            orders += [[moved, *others], [*others, moved]]
    for order in orders:
        for widths in _tiles([width(view[axis]) for axis in order], width(slots)):
            bits = (IndexBit(axis, place) for axis, taken in zip(order, widths, strict=True) for place in range(taken))
            yield Layout(shape, view, tuple(bits))
    if not all(map(is_power_of_two, view[1:])):
        yield Layout.row_major(shape, slots)


def _tiles(widths: list[int], room: int) -> Iterator[list[int]]:
    """Ways to share `room` slot bits among axes: the first axes first, or evenly, or for a matrix in any way.

    A sum or a broadcast along an axis costs rotations only for its bits in the slots, once for each ciphertext along
    the other axes. So a tensor that is summed along several axes is best cut into tiles that are nearly square.
    """
    yield [max(0, min(taken, room - sum(widths[:axis]))) for axis, taken in enumerate(widths)]
    if len(widths) == 2:
        yield from ([low, room - low] for low in range(max(0, room - widths[1]), min(widths[0], room)))
    elif sum(widths) > room:
        even = list(widths)
        while sum(even) > room:
            even[even.index(max(even))] -= 1
        yield even


def layouts_after(linear: LinearMap, source: Layout, slots: int) -> Iterator[Layout]:
    """Layouts of the map's output that leave in place what the map walks in step.

    The new index bits fill the lowest free bits, which multiplexes channels into the gaps of a stride; or they keep
    to the bits that the input's other axes took; or they go where the input repeats, which suits a broadcast.
    """
    if _is_reshape(linear):
        yield replace(source, shape=linear.output_shape)
        return
    ties = _tie(linear, split_view(source), backward=False)
    free = [number for number in range(width(slots)) if number not in ties.tied]
    bits = source.bits + ("copy",) * (width(slots) - len(source.bits))
    rest: list[Bit] = ["copy" if bit == "copy" else "gap" for bit in bits]
    yield ties.fill(free, ties.new, rest)
    yield ties.fill(free, ties.new + ties.outer, rest)
    yield ties.fill(sorted(free, key=lambda number: number in ties.skipped), ties.new, rest)
    yield ties.fill(sorted(free, key=lambda number: bits[number] != "copy"), ties.new, rest)


def layouts_before(linear: LinearMap, target: Layout, slots: int) -> Iterator[Layout]:
    """Layouts of the map's input that suit `target`. Each copy of the input across its bits halves the diagonals."""
    if _is_reshape(linear):
        yield replace(target, shape=linear.input_shape)
        return
    ties = _tie(linear, split_view(target), backward=True)
    free = [number for number in range(width(slots)) if number not in ties.tied]
    for copies in range(sum(number < len(target.bits) for number in free) + 1):
        yield ties.fill(free[copies:], ties.new, ["copy"] * width(slots))


@dataclass(frozen=True)
class _Ties:
    """What one end of a map fixes of the layout at the other end.

    `tied` index bits have their slot bit, `outer` ones number ciphertexts at both ends, and `new` ones are open.
    `skipped` are the slot bits that a stride steps over.
    """

    shape: tuple[int, ...]
    view: tuple[int, ...]
    tied: dict[int, IndexBit]
    outer: list[IndexBit]
    new: list[IndexBit]
    skipped: set[int]

    def fill(self, numbers: Sequence[int], placed: Sequence[IndexBit], rest: Sequence[Bit]) -> Layout:
        bits = self.tied | dict(zip(sorted(numbers[: len(placed)]), placed, strict=False))
        return Layout(self.shape, self.view, trimmed(bits.get(number, bit) for number, bit in enumerate(rest)))


def _tie(linear: LinearMap, known: Axes, backward: bool) -> _Ties:
    shape = linear.input_shape if backward else linear.output_shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    # For each axis, its view axes: their sizes, and the slot bit of each place that is settled.
    pieces: dict[int, list[tuple[int, dict[int, int | None]]]] = {axis: [(shape[axis], {})] for axis in long_axes}
    settled: set[int] = set()
    for inputs, outputs, block in linear.factors:
        here, there = (inputs, outputs) if backward else (outputs, inputs)
        view_axes = known.within(there)
        if isinstance(block, Identity) and here and view_axes is not None:
            start = long_axes.index(here[0])
            if list(here) == long_axes[start : start + len(here)]:
                pieces |= {axis: [] for axis in here}
                pieces[here[0]] = [(known.layout.view[axis], dict(enumerate(known.places(axis)))) for axis in view_axes]
                settled.update(here)
    skipped: set[int] = set()
    walked: set[int] = set()
    for output, source, step in linear.strides:
        axis, other = (source, output) if backward else (output, source)
        digits = known.digits(known.within([other]) or [])
        if (
            axis in pieces
            and axis not in settled
            and other not in walked
            and len(digits) == 1
            and is_power_of_two(step)
        ):
            places, offset = digits[0][1], width(step) if backward else -width(step)
            pieces[axis] = [(shape[axis], {place + offset: number for place, number in enumerate(places)})]
            skipped.update(number for number in places[: max(0, -offset)] if number is not None)
            settled.add(axis)
            walked.add(other)

    flat = [piece for axis in long_axes for piece in pieces[axis]]
    ties = _Ties(shape, tuple(size for size, _ in flat), {}, [], [], skipped)
    for view_axis, (size, numbers) in reversed(list(enumerate(flat))):
        for place in range(width(size)):
            bit = IndexBit(view_axis, place)
            if (number := numbers.get(place)) is not None:
                ties.tied[number] = bit
            else:
                (ties.outer if place in numbers else ties.new).append(bit)
    return ties


def _is_reshape(linear: LinearMap) -> bool:
    factors = sorted(linear.factors, key=lambda factor: factor.inputs)
    inputs = [axis for factor in factors for axis in factor.inputs]
    outputs = [axis for factor in factors for axis in factor.outputs]
    is_identity = all(isinstance(factor.block, Identity) for factor in factors)
    return is_identity and inputs == sorted(inputs) and outputs == sorted(outputs)
