"""The facts that whole-tensor values carry: shape, layout, magnitude and sensitivity to noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xdsl.dialects import func, scf
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from ringloom.ckks.digits import Digits
from ringloom.ckks.layout import Layout
from ringloom.ir import get_attribute, set_attribute, state_of
from ringloom.ir.types import State, is_encrypted, refine
from ringloom.support.errors import PlanningError

MAGNITUDE = "ringloom.magnitude"
SENSITIVITY = "ringloom.sensitivity"
WATCHED_SENSITIVITY = SENSITIVITY + ".operand"
"""Of a polynomial whose operand the guard watches at both ends: that operand's sensitivity to noise which it sees."""
WITHIN = "ringloom.within"
EXTENT = "ringloom.extent"
ROUGHNESS = "ringloom.roughness"
MASKED = -1e4
"""The mask of a softmax stands for the addition of a constant that is this low or lower."""
# A layout remembers tables as large as its tensor, so it lives no longer than the programs that have it.
_LAYOUTS: WeakKeyDictionary[State, Layout] = WeakKeyDictionary()


class Facts(NamedTuple):
    """`magnitude` bounds a value's elements. Independent noise of deviation σ in each of them gives the worst element
    of a result a deviation of `sensitivity` · σ, as a share of the error that approximation has left it."""

    magnitude: float
    sensitivity: float


class Extent(NamedTuple):
    """How far a value goes on the samples, and how far it can go while every polynomial's operand is in [−1, 1]."""

    proven_low: float
    seen_low: float
    seen_high: float
    proven_high: float


def shape_of(value: SSAValue) -> tuple[int, ...]:
    return state_of(value).get("shape", ())


def layout_of(value: SSAValue) -> Layout:
    """Where the elements of a packed tensor lie."""
    if (layout := _LAYOUTS.get(facts := state_of(value))) is None:
        digits = Digits(*facts["digits"]) if "digits" in facts else None
        layout = _LAYOUTS[facts] = Layout.parse(facts["layout"], facts["shape"], facts.get("gather", ()), digits)
    return layout


def set_layout(value: SSAValue, layout: Layout) -> None:
    refine(value, layout=str(layout), gather=layout.gather or None, digits=layout.digits and astuple(layout.digits))


def is_measured(value: SSAValue) -> bool:
    op, suffix = _home(value)
    return MAGNITUDE + suffix in op.attributes


def facts_of(value: SSAValue) -> Facts:
    """The facts of an encrypted result or block argument, once the tensor passes have run."""
    op, suffix = _home(value)
    magnitude, sensitivity = (get_attribute(op, name + suffix) for name in (MAGNITUDE, SENSITIVITY))
    if magnitude is None or sensitivity is None:
        raise PlanningError(
            f"{op.name} has no measured range. This pass needs a tensor program that the earlier passes of "
            "default_circuit_pipeline() have measured."
        )
    return Facts(magnitude, sensitivity)


def set_facts(value: SSAValue, facts: Facts) -> None:
    op, suffix = _home(value)
    set_attribute(op, MAGNITUDE + suffix, facts.magnitude)
    set_attribute(op, SENSITIVITY + suffix, facts.sensitivity)


def extent_of(value: SSAValue) -> Extent:
    op, suffix = _home(value)
    size = facts_of(value).magnitude
    return Extent(*get_attribute(op, EXTENT + suffix, (-math.inf, -size, size, math.inf)))


def set_extent(value: SSAValue, extent: Extent) -> None:
    op, suffix = _home(value)
    set_attribute(op, EXTENT + suffix, tuple(extent))


def copy_facts(source: SSAValue, target: SSAValue) -> None:
    """Gives `target` the facts and the extent of `source`, whose elements it holds."""
    set_facts(target, facts_of(source))
    set_extent(target, extent_of(source))


def within(value: SSAValue) -> tuple[float, float] | None:
    """Bounds that follow from what a value means, such as [0, 1] for a softmax, and that intervals would miss."""
    return get_attribute(value.op, WITHIN) if isinstance(value, OpResult) else None


def roughness(value: SSAValue) -> float:
    """The share by which fits that are rough on purpose may move a positive value, at no cost to the results."""
    return get_attribute(value.op, ROUGHNESS, 0.0) if isinstance(value, OpResult) else 0.0


def _home(value: SSAValue) -> tuple[Operation, str]:
    """The operation whose attributes hold a value's facts, and the suffix of their names."""
    if isinstance(value, OpResult):
        return value.op, f".result{value.index}" if value.index else ""
    assert isinstance(value, BlockArgument)
    op, region = value.block.parent_op(), value.block.parent
    assert op is not None and region is not None
    return op, f".region{op.regions.index(region)}.argument{value.index}"


def returned(function: func.FuncOp) -> tuple[SSAValue, ...]:
    end = function.body.block.last_op
    assert end is not None
    return tuple(end.operands)


def carried_values(op: Operation) -> Iterator[Sequence[SSAValue]]:
    """For a loop or a branch, each set of values that stand for one variable at the edges of its regions."""
    ends = [region.block.last_op.operands for region in op.regions if region.blocks and region.block.last_op]
    if isinstance(op, scf.ForOp):
        yield from zip(op.iter_args, op.body.block.args[1:], ends[0], op.results, strict=True)
    elif isinstance(op, scf.WhileOp):
        yield from zip(op.operands, op.before_region.block.args, ends[1], strict=True)
        yield from zip(ends[0][1:], op.after_region.block.args, op.results, strict=True)
    elif isinstance(op, scf.IfOp) and op.results:
        yield from zip(*ends, op.results, strict=True)


def values_of(block: Block) -> list[SSAValue]:
    """Every argument and result under a block."""
    blocks = [block, *(region.block for op in block.walk() for region in op.regions)]
    return [*(argument for each in blocks for argument in each.args), *(r for op in block.walk() for r in op.results)]


def encrypted_values(block: Block) -> list[SSAValue]:
    return list(filter(is_encrypted, values_of(block)))
