"""Finds the slot bits along which a convolution's diagonals may repeat, which makes them cheap to encode and to keep.

A convolution has the same weights at every pixel, so with its channels in the low slot bits only the image's border
keeps a diagonal from repeating. Where a side is no power of two, the unused slots beyond it hold zero, and so serve as
the padding. One period from inside the image then stands for the whole diagonal. That also fills unused slots of the
result, which a mask has to clear, for one more level.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ringloom.ckks.layout import IndexBit, Layout, width
from ringloom.compile.packing.axes import Places, split_view
from ringloom.compile.tensor.maps.blocks import Convolution
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.support.bits import is_power_of_two


class Sliding(NamedTuple):
    """`bits` is a mask on the slot number, and `inside` the first slot of two periods that no border touches."""

    bits: int = 0
    inside: int = 0
    overflows: bool = False


def find_sliding(core: LinearMap, source: Layout, target: Layout) -> Sliding:
    """The top slot bits, as far down as they are copies, or the top bits of one side of the image in both layouts."""
    found, top = Sliding(), len(target.bits)
    if len(source.bits) != top:
        return found
    sides = list(_sides(core, source, target))
    while sides:
        while top and source.bits[top - 1] == target.bits[top - 1] == "copy":
            top -= 1
        block, side, before, after = next((each for each in sides if each[3][-1:] == (top - 1,)), sides[0])
        count = 0
        while count < min(len(before), len(after)) and before[-1 - count] == after[-1 - count] == top - 1 - count:
            count += 1
        size, length = block.size[side], block.output_shape[1 + side]
        stride, padding = block.stride[side], block.padding[side]
        reach, step = block.dilation[side] * (block.weight.shape[2 + side] - 1) - padding, 1 << len(after) - count
        room = 1 << len(before)
        start = -(-padding // (stride * step))
        last = (start + 2) * step - 1
        has_zeros = size + padding <= room and (length - 1) * stride + reach < room
        if not (
            count and has_zeros and stride << len(after) == room and last < length and last * stride + reach < size
        ):
            break
        top -= count
        overflows = length < 1 << len(after) and (length * stride - padding < size or reach >= stride)
        found = Sliding(found.bits | (1 << count) - 1 << top, found.inside | start << top, found.overflows or overflows)
        sides = [each for each in sides if each[:2] != (block, side)]
    return found


def sliding_layouts(linear: LinearMap, slots: int) -> Iterator[Layout]:
    """Layouts of a convolution's result in which it may slide: the channels lowest, and then the sides' high bits."""
    axes = [axis for axis, size in enumerate(linear.output_shape) if size > 1]
    view = tuple(linear.output_shape[axis] for axis in axes)
    bits = {axis: [IndexBit(at, place) for place in range(width(view[at]))] for at, axis in enumerate(axes)}
    for _, outputs, block in linear.factors:
        if not isinstance(block, Convolution) or block.output_shape[0] == 1 or len(outputs) < 2:
            continue
        low, sides = bits[outputs[0]], [bits[axis] for axis in outputs[:0:-1]]
        batch = [bit for axis in axes if axis not in outputs for bit in bits[axis]]
        if not any(is_power_of_two(linear.output_shape[axis]) for axis in outputs[1:]):
            for counts in itertools.product(*(range(1, len(side) + 1) for side in sides)):
                if sum(counts) == min(width(slots) - len(low), sum(map(len, sides))):
                    high = [bit for side, count in zip(sides, counts, strict=True) for bit in side[-count:]]
                    yield Layout(linear.output_shape, view, (*low, *high, *batch)[: width(slots)])


def _sides(core: LinearMap, source: Layout, target: Layout) -> Iterator[tuple[Convolution, int, Places, Places]]:
    """Each side of a convolution's image that is an axis of its own, with its places in both layouts."""
    for inputs, outputs, block in core.factors:
        if isinstance(block, Convolution):
            for side in range(2):
                before = _places(source, inputs, block.input_shape, 1 + side)
                after = _places(target, outputs, block.output_shape, 1 + side)
                if before and after:
                    yield block, side, before, after


def _places(layout: Layout, axes: tuple[int, ...], shape: tuple[int, ...], at: int) -> Places:
    """Those of axis `at` of a block's `shape`, or none if the layout's `axes` do not have that shape."""
    if shape[at] == 1 or [layout.shape[axis] for axis in axes] != [size for size in shape if size > 1]:
        return ()
    parts = split_view(layout)
    digits = parts.digits(parts.within([axes[sum(size > 1 for size in shape[:at])]]) or [])
    return digits[0][1] if len(digits) == 1 and len(digits[0][1]) == width(shape[at]) else ()
