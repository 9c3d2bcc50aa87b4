"""Makes use of inputs that are whole numbers: a client can send them one-hot, and two values need no polynomial."""

import math
from collections.abc import Collection, Mapping, Sequence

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
    uses: dict[int, dict[Operation, Origin]] = {}
    for op, origin in _one_hots(block, materials, indices, _ends(block, arguments, [*fed, *plain])).items():
        if origin is None:
            x = Traced(Emitter.before(op, materials), op.operands[0])
            replace(op, [is_zero(x.reshape((*x.shape, 1)) - torch.arange(get_attribute(op, "radix"))).value])
        else:
            uses.setdefault(origin.position, {})[op] = origin
    ends = _ends(block, arguments, fed)
    _straighten_functions(block, materials, {x: low for x, (low, high) in ends.items() if high - low <= 1})
    for position, own in uses.items():
        _send_one_hot(block.args[position], *ends[block.args[position]], own, materials)


def tabulate_functions(
    block: Block, emitter: Emitter, indices: Indices, arguments: Sequence[Argument], plain: Collection[int]
) -> None:
    """A function of an input that goes one-hot anyway is one more look-up, as in `ids != padding`."""
    ends, materials = _ends(block, arguments, plain), emitter.materials
    sent = {origin.position for origin in _one_hots(block, materials, indices, ends).values() if origin}
    for op in [op for op in block.walk() if sent and isinstance(op, FunctionOp)]:
        here, x, slope, shift = Emitter.before(op, materials), op.operands[0], 1.0, 0.0
        while isinstance(step := x.owner, semantic.Add | semantic.Multiply):
            if (constant := constant_of(step.operands[1], materials)) is None or constant.numel() > 1:
                break
            x, term = step.operands[0], slope * constant.item()
            slope, shift = (slope, shift + term) if isinstance(step, semantic.Add) else (term, shift)
        origin, comparison = indices.origin(Traced(here, x)), emitter.comparisons.get(op.results[0])
        if not origin or origin.position not in sent or origin.offset.any() or (comparison and not comparison.is_whole):
            continue
        low, high = ends[source := block.args[origin.position]]
        table = formula_of(op)(torch.arange(low, high + 1, dtype=torch.float64) * slope + shift)
        if high - low > 1 and table.isfinite().all():
            # Each entry that is not zero adds noise.
            table = table.where((table - table.round()).abs() > 1e-12, table.round())
            hot, usual = (Traced(here, source) - low).one_hot(len(table)), table.median()
            found = hot.along({hot.ndim - 1: Dense((table - usual)[None])})
            replace(op, [(found.gather(origin.places) + usual).value])


def _ends(block: Block, arguments: Sequence[Argument], without: Collection[int]) -> dict[SSAValue, tuple[int, int]]:
    """The least and the greatest value of each encrypted input of whole numbers."""
    return {
        block.args[position]: (int(each.ends[0].min()), int(each.ends[1].max()))
        for position, each in enumerate(arguments)
        if not (each.dtype.is_floating_point or each.public or position in without)
    }


def _one_hots(
    block: Block, materials: Materials, indices: Indices, ends: Mapping[SSAValue, tuple[int, int]]
) -> dict[Operation, Origin | None]:
    """The one-hot operations, each with its origin if that input is among `ends`, and narrow enough to go one-hot."""
    found: dict[Operation, Origin | None] = {}
    for op in [op for op in block.walk() if isinstance(op, OneHotOp) and not op.get("bits")]:
        origin = indices.origin(Traced(Emitter.before(op, materials), op.operands[0]))
        low, high = ends.get(block.args[origin.position], (0, math.inf)) if origin else (0, math.inf)
        found[op] = origin if high - low < _WIDEST * get_attribute(op, "radix") else None
    return found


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
