"""Computes each value once."""

from collections import ChainMap
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block, SSAValue
from xdsl.traits import IsolatedFromAbove

from ringloom.ir.analysis.control import blocks_of, is_sealed
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.expressions import ValueNumbering
from ringloom.ir.operations import Effect
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class ReuseIntermediatesPass(RewritePass):
    """Global value numbering: an operation gives way to an equal value that is available where it stands.

    It never merges values whose separate storage a caller or a writing operation could notice.
    """

    name: ClassVar[str] = "reuse-intermediates"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program = compilation.program
        effects = Effects(program)
        numbers = ValueNumbering(program, effects).solve(program)

        def visit(block: Block, available: ChainMap[object, SSAValue]) -> None:
            if is_sealed(block.first_op):
                return
            for argument in block.args:
                available.setdefault((numbers.get(argument), argument.type), argument)
            for op in list(block.ops):
                keys = [(numbers.get(result), result.type) for result in op.results]
                if (
                    keys
                    and effects.of(op) is Effect.NONE
                    and all(key[0] is not None and key in available for key in keys)
                ):
                    earlier = [available[key] for key in keys]
                    if all(map(effects.share, op.results, earlier)):
                        rewriter.replace(op, *earlier)
                        continue
                    rewriter.skip(op, "an equal value exists, but the two must not share storage")
                for inner in blocks_of(op):
                    visit(inner, ChainMap() if op.has_trait(IsolatedFromAbove) else available.new_child())
                for key, result in zip(keys, op.results, strict=True):
                    available.setdefault(key, result)

        for function in program.functions:
            for block in blocks_of(function):
                visit(block, ChainMap())
