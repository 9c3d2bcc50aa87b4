"""Makes use of inputs that are whole numbers: a client can send them one-hot, and two values need no polynomial."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.frontends.model.integers import Indices, Origin
from ringloom.compile.frontends.model.rules.comparing import is_zero
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, formula_of, material_of
from ringloom.compile.tensor.maps.blocks import Dense
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.signature import Argument
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import Builder, get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import FunctionOp, LinearOp, OneHotOp
from ringloom.ir.rewriting import replace

# An input goes one-hot unless its range is this many times as wide as its largest table, as an income's may be.
_WIDEST = 16


def encode_inputs(
    block: Block,
    materials: Materials,
    indices: Indices,
    arguments: Sequence[Argument],
    fed: Collection[int],
    plain: Collection[int],
) -> None:
    """Moves each one-hot operation to the input that it follows from, or else writes it as tests for equality.

    Afterwards a one-hot operation is the only user of an argument. The inputs at the positions `plain` get none. Those
    at `fed` take results back, so they may hold any value, and stay as they are.
    """
    ends = {
        block.args[position]: (int(each.ends[0].min()), int(each.ends[1].max()))
        for position, each in enumerate(arguments)
        if not (each.dtype.is_floating_point or each.public or position in fed)
    }
    uses: dict[int, dict[Operation, Origin]] = {}
    for op in [op for op in block.walk() if isinstance(op, OneHotOp) and not op.get("bits")]:
        x = Traced(Emitter.before(op, materials), op.operands[0])
        origin, radix = indices.origin(x), get_attribute(op, "radix")
        low, high = ends.get(block.args[origin.position], (0, math.inf)) if origin else (0, math.inf)
        if origin is None or origin.position in plain or high - low >= _WIDEST * radix:
            replace(op, [is_zero(x.reshape((*x.shape, 1)) - torch.arange(radix)).value])
        else:
            uses.setdefault(origin.position, {})[op] = origin
    _straighten_functions(block, materials, {x: low for x, (low, high) in ends.items() if high - low <= 1})
    for position, own in uses.items():
        _send_one_hot(block.args[position], *ends[block.args[position]], own, materials)


def _send_one_hot(x: SSAValue, low: int, high: int, uses: dict[Operation, Origin], materials: Materials) -> None:
    others = [use for use in x.uses if use.operation not in uses]
    builder = Builder.after(x)
    builder.location = next(iter(uses)).location
    hot = Traced(Emitter(materials, builder), x).one_hot(high - low + 1, low)
    if others:
        values = torch.arange(low, high + 1, dtype=torch.float64)
        number = hot.along({hot.ndim - 1: Dense(values[None])}).reshape(shape_of(x))
        for use in others:
            use.operation.operands[use.index] = number.value
    for op, (_, places, offset) in uses.items():
        here = Traced(Emitter.before(op, materials), hot.value)
        shape = shape_of(op.results[0])
        in_order = torch.equal(places.flatten(), torch.arange(math.prod(shape_of(x))))
        if in_order and shape[-1] == hot.shape[-1] and (offset == -low).all():
            replace(op, [here.reshape(shape).value])
            continue
        entries = torch.arange(shape[-1]) - offset.long()[..., None] - low
        inside = (entries >= 0) & (entries < hot.shape[-1])
        replace(op, [here.gather((places[..., None] * hot.shape[-1] + entries).where(inside, -1)).value])


def _straighten_functions(block: Block, materials: Materials, lows: dict[SSAValue, int]) -> None:
    """A function of a value whose every element is one of two numbers is a line, as in `mask == 0`."""
    pairs: dict[SSAValue, tuple[Tensor, ...]] = {
        x: tuple(torch.full(shape_of(x), low + step, dtype=torch.float64) for step in range(2))
        for x, low in lows.items()
    }
    for op in [op for op in block.walk() if op.operands]:
        if (pair := pairs.get(op.operands[0])) is None:
            continue
        if isinstance(op, LinearOp) and (linear := material_of(op, materials)).is_gather:
            pairs[op.results[0]] = tuple(map(linear.apply, pair))
        elif isinstance(op, semantic.Add | semantic.Multiply):
            if (constant := constant_of(op.operands[1], materials)) is not None:
                combine = torch.add if isinstance(op, semantic.Add) else torch.mul
                pairs[op.results[0]] = tuple(combine(each, constant) for each in pair)
        elif isinstance(op, FunctionOp):
            first, second = values = tuple(map(formula_of(op), pair))
            slope = ((second - first) / (pair[1] - pair[0])).where(pair[1] != pair[0], 0.0)
            if slope.isfinite().all() and first.isfinite().all():
                slope = slope.where((slope - slope.round()).abs() > 1e-12, slope.round())
                line = Traced(Emitter.before(op, materials), op.operands[0]) * slope
                result = (line + compact((first - slope * pair[0]).round(decimals=14))).value
                pairs[result] = values
                replace(op, [result])
