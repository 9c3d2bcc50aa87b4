"""Removes multiplications by constants, each of which would cost a level, and brings every value near a size of 1."""

from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import scf

from ringloom.compile.tensor import records
from ringloom.compile.tensor.emitter import Emitter
from ringloom.compile.tensor.scaling.assignment import ScaleAssignment
from ringloom.compile.tensor.scaling.factors import ONE
from ringloom.compile.tensor.scaling.merging import merge_linear_maps
from ringloom.compile.tensor.scaling.restating import restate
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class FoldScalesPass(RewritePass):
    """Removes products with constant factors, each of which would take a level.

    A factor moves into the weights or coefficients of a neighbour, or into the units of the inputs and results.
    """

    name: ClassVar[str] = "fold-scales"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        _offer_invariants(compilation)
        assignment = ScaleAssignment(compilation)
        assignment.assign(assignment.block)
        records.write(compilation, assignment.solve())
        rewriter.changed(restate(assignment.block, compilation.material_bindings, *assignment.solution()))
        merge_linear_maps(compilation)


def _offer_invariants(compilation: Compilation) -> None:
    """Multiplies by 1, before a loop, each value from outside that its body multiplies by.

    A factor that the body cannot lose otherwise ends up there, and costs a level once and not in every round.
    """
    for loop in [op for op in compilation.program.walk() if isinstance(op, scf.ForOp | scf.WhileOp)]:
        emitter = Emitter.before(loop, compilation.material_bindings)
        for op in loop.regions[-1].block.ops:
            if isinstance(op, semantic.Multiply | ContractOp) and all(map(is_encrypted, op.operands)):
                for index, value in enumerate(op.operands):
                    if not loop.is_ancestor(value.owner):
                        op.operands[index] = emitter.builder.emit(
                            semantic.Multiply, value, emitter.unwrap(ONE), type=value.type
                        )
