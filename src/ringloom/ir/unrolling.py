"""Unrolls a loop with constant bounds."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from ringloom.ir.analysis.constants import literal, rounds_of
from ringloom.ir.builder import Builder
from ringloom.ir.rewriting import inline_block, replace


def unroll(loop: scf.ForOp, factor: int, on_copy: Callable[[Operation, float], None] | None = None) -> None:
    """Replaces a loop by one whose round is `factor` rounds, and the rounds that are left over.

    No loop remains that would run only once.
    `on_copy` gets each copied operation, and the share of the rounds that it runs in.
    """
    rounds = rounds_of(loop)
    start = literal(loop.lb)
    step = literal(loop.step)
    assert rounds is not None
    trips = rounds // factor if rounds >= 2 * factor else 0
    counts = bool(loop.body.block.args[0].uses)
    outer, values = Builder.before(loop), list(loop.iter_args)

    def constant(builder: Builder, number: int) -> SSAValue:
        return builder.insert(arith.ConstantOp(IntegerAttr(number, loop.lb.type))).result  # type: ignore[call-overload]

    def copy_round(builder: Builder, index: SSAValue, carried: Sequence[SSAValue], times: int) -> list[SSAValue]:
        observe = None if on_copy is None else lambda op: on_copy(op, times / rounds)
        return inline_block(loop.body.block, (index, *carried), builder, observe)

    if trips:
        block = Block(arg_types=loop.body.block.arg_types)
        inner = Builder(block, location=loop.location)
        counter, carried = block.args[0], list[SSAValue](block.args[1:])
        for copy in range(factor):
            index = inner.insert(arith.AddiOp(counter, constant(inner, copy * step))).result if counts else counter
            carried = copy_round(inner, index, carried, trips)
        inner.insert(scf.YieldOp(*carried))
        bounds = constant(outer, start + trips * factor * step), constant(outer, factor * step)
        unrolled = outer.insert(scf.ForOp(loop.lb, *bounds, values, Region(block)))
        unrolled.attributes = dict(loop.attributes)
        values = list(unrolled.results)
    for number in range(trips * factor, rounds):
        values = copy_round(outer, constant(outer, start + number * step) if counts else loop.lb, values, 1)
    replace(loop, values)
