"""Gives the rotations of one value a single decomposition (Halevi and Shoup 2018)."""

from collections import defaultdict
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from ringloom.backend import OperationBackend
from ringloom.backend.running.registry import ImplementationRegistry
from ringloom.ir import Builder
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.blocks import executed_blocks, pure_runs
from ringloom.ir.dialects import ckks, core
from ringloom.ir.dialects.core import REQUESTED
from ringloom.ir.operations import Op
from ringloom.ir.program import clone_operation
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class HoistRotationsPass(RewritePass):
    """Joins rotations of one value into `rotate_many`, unless an effect lies between them. No result changes a bit.

    A rotation that requests an implementation, or has one from outside the package, stays. `limit` bounds how many
    results are alive at once.
    """

    backend: OperationBackend = field(default_factory=OperationBackend)
    limit: int = 16
    name = "hoist-rotations"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        effects, standard = Effects(compilation.program), ImplementationRegistry.standard()
        for block in executed_blocks(compilation.program):
            for run, _ in pure_runs(block, effects):
                groups: dict[tuple[SSAValue, int], dict[int, Op]] = defaultdict(dict)
                for op in run:
                    if not isinstance(op, ckks.Rotate) or op.spec.problems(op):
                        continue
                    group = groups[op.operands[0], len(op.operands)]
                    if op.get(REQUESTED) is not None or self.backend.registry.select(op) is not standard.select(op):
                        rewriter.skip(op, "it has an implementation of its own")
                    elif not all(isinstance(key.owner, core.MaterialRef) for key in op.operands[1:]):
                        rewriter.skip(op, "its key is not a material")
                    elif group.setdefault(op.get("shift"), op) is not op:
                        rewriter.skip(op, "an equal rotation exists, and the two have storage of their own")
                for group in groups.values():
                    ops, parts = list(group.values()), -(-len(group) // max(self.limit, 1))
                    for index in range(parts):
                        _join(ops[index * len(ops) // parts : (index + 1) * len(ops) // parts], rewriter)


def _join(ops: list[Op], rewriter: Rewriter) -> None:
    if len(ops) == 1:
        rewriter.kept()
        return
    builder = Builder.before(ops[0])
    references = [key.owner for op in ops for key in op.operands[1:] if isinstance(key.owner, Op)]
    keys = [builder.insert(clone_operation(reference, {})).result for reference in references]
    shifts, types = [op.get("shift") for op in ops], [op.result.type for op in ops]
    joint = builder.create(ckks.RotateMany, [ops[0].operands[0], *keys], types, {"shifts": shifts})
    for op, result in zip(ops, joint.results, strict=True):
        rewriter.replace(op, result)
