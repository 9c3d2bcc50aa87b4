"""What the planner reads from a packed program: the levels that an operation uses up, and how often it runs."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.algorithms import polynomials
from ringloom.compile.tensor.emitter import Materials, constant_of
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.dialects import core, logical
from ringloom.ir.types import is_encrypted

UNKNOWN_ROUNDS = 10
"""The rounds that are assumed, for costs alone, of a loop whose length is not known beforehand."""
_LARGEST_FREE_FACTOR = 2**20
_CARRIED = 2**60


def encrypted_operands(op: Operation) -> list[SSAValue]:
    return [operand for operand in op.operands if is_encrypted(operand)]


def is_relabelling(op: Operation) -> bool:
    """Whether it only gives a ciphertext the type of another layout, as at the edge of a loop."""
    return isinstance(op, core.Cast) and is_encrypted(op.operands[0])


def is_free_factor(value: SSAValue, materials: Materials) -> bool:
    """Whether a public operand is one integer, which multiplies exactly and needs no rescale."""
    data = constant_of(value, materials)
    return data is not None and data.numel() == 1 and data.item() % 1 == 0 and abs(data.item()) <= _LARGEST_FREE_FACTOR


def levels_used(op: Operation, materials: Materials) -> int:
    if isinstance(op, logical.Multiply):
        return int(not any(is_free_factor(operand, materials) for operand in op.operands))
    if isinstance(op, logical.Polynomial):
        return polynomials.levels(op.get("coefficients"), op.get("basis", "chebyshev"), op.get("interval", (-1, 1)))
    return int(isinstance(op, logical.BlockTransform))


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
