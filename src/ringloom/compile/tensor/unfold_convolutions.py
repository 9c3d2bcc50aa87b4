"""Writes a large convolution as a gather of its windows and a dense layer, where the image has no slots to spare."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ringloom.compile.tensor.emitter import Emitter, Traced, material_of
from ringloom.compile.tensor.maps.blocks import Convolution, Dense, Identity, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Stride
from ringloom.compile.tensor.values import within
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.rewriting import producer
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.bits import is_power_of_two

# A smaller result repeats in the slots, and so has short diagonals already.
_LEAST_RESULT = 2**14


@dataclass(frozen=True)
class UnfoldConvolutionsPass(RewritePass):
    """Splits each convolution of `entries` or more products, on an image with a side that is a power of two.

    Such an image fills its slots, so its border keeps the diagonals from repeating, and each takes a whole ring to
    encode. The gather masks the border, for one level, and the diagonals of the dense layer then repeat at every pixel.
    """

    name: ClassVar[str] = "unfold-convolutions"
    entries: int = 2**24

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        materials = compilation.material_bindings
        for op in [op for op in compilation.program.walk() if isinstance(op, LinearOp)]:
            linear = material_of(op, materials)
            factor = next((each for each in linear.factors if isinstance(each.block, Convolution)), None)
            # The client gathers the windows of an input.
            if factor is None or factor.block.count < self.entries or producer(op.operands[0]) is None:
                continue
            if not (maps := unfolded(linear, factor)):
                rewriter.kept()
                continue
            y = Traced(Emitter.before(op, materials), op.operands[0]).linear(maps[0]).linear(maps[1])
            rewriter.replace(op, (y.within(*bounds) if (bounds := within(op.results[0])) else y).value)


def unfolded(linear: LinearMap, factor: Factor) -> tuple[LinearMap, LinearMap] | None:
    """The two maps, for the `factor` of a convolution without strides or groups. Two first axes hold the taps."""
    inputs, outputs, block = factor
    assert isinstance(block, Convolution)
    shapes = tuple(linear.input_shape[a] for a in inputs), tuple(linear.output_shape[a] for a in outputs)
    kernel, sides = tuple(block.weight.shape[2:]), block.output_shape[1:]
    if shapes != (block.input_shape, block.output_shape) or block.groups > 1 or kernel == (1, 1):
        return None
    if not any(map(is_power_of_two, sides)) or block.stride != (1, 1) or block.shape[0] < _LEAST_RESULT:
        return None
    sizes = dict(enumerate(linear.input_shape)) | dict(zip(inputs[1:], sides, strict=True))
    windows = [Factor((a,), (2 + a,), Identity(size)) for a, size in sizes.items() if a not in inputs[1:]]
    layer = [each._replace(inputs=tuple(2 + a for a in each.inputs)) for each in linear.factors if each is not factor]
    for side, axis in enumerate(inputs[1:]):
        output, tap, source = block.taps(side)
        shape, ones = (kernel[side] * sides[side], block.size[side]), torch.ones(len(tap), dtype=torch.float64)
        windows.append(Factor((axis,), (side, 2 + axis), Sparse(shape, tap * sides[side] + output, source, ones)))
        layer.append(Factor((2 + axis,), (outputs[1 + side],), Identity(sides[side])))
    columns = None if block.column_scale is None else block.column_scale.repeat(kernel[0] * kernel[1])
    dense = Dense(block.weight.permute(0, 2, 3, 1).flatten(1), block.row_scale, columns)
    middle = (*kernel, *sizes.values())
    strides = [Stride(2 + axis, axis, 1) for axis in inputs[1:]]
    return (
        make_map(linear.input_shape, middle, windows, strides=strides),
        make_map(middle, linear.output_shape, [*layer, Factor((0, 1, 2 + inputs[0]), outputs[:1], dense)], linear.gain),
    )
