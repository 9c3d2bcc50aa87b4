"""How deep the values of a program lie, and how often its operations run."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.walker import Walker
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.types import is_encrypted

UNKNOWN_ROUNDS = 10
"""The rounds that are assumed, for costs alone, of a loop whose length is not known beforehand."""
# Deeper than any program, so that a path from a loop's state outweighs every other path.
_CARRIED = 2**60


def encrypted_operands(op: Operation) -> list[SSAValue]:
    return [operand for operand in op.operands if is_encrypted(operand)]


def known_rounds(loop: Operation) -> int | None:
    return rounds_of(loop) if isinstance(loop, scf.ForOp) else None


def times_run(op: Operation, unknown_rounds: int = UNKNOWN_ROUNDS) -> int:
    """How often an operation runs in one call, at the most where it stands in a branch."""
    parent = op.parent_op()
    return 1 if parent is None else _rounds(parent, unknown_rounds) * times_run(parent, unknown_rounds)


def _rounds(op: Operation, unknown: int = UNKNOWN_ROUNDS) -> int:
    rounds = known_rounds(op) if isinstance(op, scf.ForOp | scf.WhileOp) else 1
    return unknown if rounds is None else rounds


def path_depths(block: Block, levels: Callable[[Operation], int]) -> dict[SSAValue, int]:
    """For each encrypted value, the levels along the longest path to it. Inside a loop, that is in its first round."""
    walker = _Depths(levels)
    walker.deepest_end(block, 0)
    return walker.facts


def depth_per_round(loop: Operation, levels: Callable[[Operation], int]) -> int:
    """The levels on the longest path from a loop's carried values to those of the next round."""
    return sum(_Depths(levels).deepest_end(block, _CARRIED) - _CARRIED for block in blocks_of(loop))


class _Depths(Walker[int]):
    def __init__(self, levels: Callable[[Operation], int]) -> None:
        super().__init__()
        self._levels = levels

    def deepest_end(self, block: Block, entry: int) -> int:
        return max([entry, *self.walk(block, [entry] * len(block.args))])

    def initial(self, value: SSAValue) -> int:
        return 0

    def define(self, value: SSAValue, fact: int) -> None:
        if is_encrypted(value):
            self.facts[value] = fact

    def transfer(self, op: Operation, facts: Sequence[int]) -> list[int]:
        return [max(facts, default=0) + self._levels(op)] * len(op.results)

    def control(self, op: Operation, facts: list[int]) -> list[int]:
        """All the values that enter count as deep as the deepest, and so do all that leave."""
        depth = max(self.deepest_end(block, max(facts, default=0)) for block in blocks_of(op))
        if (rounds := _rounds(op)) > 1:
            depth += (rounds - 1) * depth_per_round(op, self._levels)
        return [depth] * len(op.results)
