"""How deep the values of a program lie, and how often its operations run."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.types import is_encrypted

UNKNOWN_ROUNDS = 10
"""The rounds that are assumed, for costs alone, of a loop whose length is not known beforehand."""
# Deeper than any program, so that a path from a loop's state outweighs every other path.
_CARRIED = 2**60


def encrypted_operands(op: Operation) -> list[SSAValue]:
    return [operand for operand in op.operands if is_encrypted(operand)]


def known_rounds(loop: Operation) -> int | None:
    return rounds_of(loop) if isinstance(loop, scf.ForOp) else None


def times_run(op: Operation) -> int:
    """How often an operation runs in one call, at the most where it stands in a branch."""
    times, parent = 1, op.parent_op()
    while parent is not None:
        if isinstance(parent, scf.ForOp | scf.WhileOp):
            rounds = known_rounds(parent)
            times *= UNKNOWN_ROUNDS if rounds is None else rounds
        parent = parent.parent_op()
    return times


def path_depths(
    block: Block, levels: Callable[[Operation], int], depths: dict[SSAValue, int] | None = None
) -> dict[SSAValue, int]:
    """For each value, the levels along the longest path to it. Inside a loop, that is in its first round."""
    depths = {} if depths is None else depths
    for op in block.ops:
        depth = entry = max((depths.get(operand, 0) for operand in op.operands), default=0)
        for inner in (inner for region in op.regions for inner in region.blocks):
            depths.update(dict.fromkeys(filter(is_encrypted, inner.args), entry))
            path_depths(inner, levels, depths)
            depth = max([depth, *(depths.get(value, 0) for value in _ends(inner))])
        if op.regions and not isinstance(op, scf.IfOp):
            rounds = known_rounds(op)
            depth += depth_per_round(op, levels) * max((UNKNOWN_ROUNDS if rounds is None else rounds) - 1, 0)
        depths.update(dict.fromkeys(filter(is_encrypted, op.results), depth + (0 if op.regions else levels(op))))
    return depths


def depth_per_round(loop: Operation, levels: Callable[[Operation], int]) -> int:
    """The levels on the longest path from a loop's carried values to those of the next round."""
    total = 0
    for block in (region.block for region in loop.regions):
        # Paths that start at a carried value start this high, which tells them from all others.
        depths = path_depths(block, levels, dict.fromkeys(filter(is_encrypted, block.args), _CARRIED))
        total += max([_CARRIED, *(depths.get(value, 0) for value in _ends(block))]) - _CARRIED
    return total


def _ends(block: Block) -> Sequence[SSAValue]:
    return block.last_op.operands if block.last_op else ()
