"""Passes that hold for every dialect: they remove what is dead or repeated, and check that the rest can run."""

from collections import ChainMap
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsolatedFromAbove

from ringloom.backend.running.readiness import ReadinessReport, graph_diagnostics
from ringloom.ir import Builder, Program
from ringloom.ir.analysis.control import CallGraph, blocks_of, is_private, is_sealed
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.expressions import ValueNumbering
from ringloom.ir.analysis.liveness import Liveness
from ringloom.ir.operations import Effect
from ringloom.ir.rewriting import is_attached, is_terminator, open_operations
from ringloom.pipeline import Compilation, PassError, RewritePass, Rewriter


@dataclass(frozen=True)
class EliminateDeadValuesPass(RewritePass):
    """Removes what is unused: operations with no effect, values of loops and branches, and private functions."""

    name = "eliminate-dead-values"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program = compilation.program
        # What the body of a removed operation read may be dead in turn.
        while _sweep(program, rewriter):
            pass
        for op in open_operations(program):
            if op.results and not any(result.uses for result in op.results):
                rewriter.skip(op, "its results are unused, but it may have an effect")
        calls = CallGraph(program)
        roots = [function for function in calls.functions.values() if not is_private(function)]
        if roots and not _may_name_functions(program):
            needed = {callee for root in roots for callee in (root, *calls.reached_from(root))}
            for function in calls.functions.values():
                if function not in needed:
                    rewriter.erase(function)


def _may_name_functions(program: Program) -> bool:
    """Whether an operation other than a call holds a symbol reference."""
    attributes = (
        a for op in program.walk() if op.name != "func.call" for a in (op.attributes | op.properties).values()
    )
    return any(attribute.name == "symbol_ref" for attribute in attributes)


def _sweep(program: Program, rewriter: Rewriter) -> bool:
    effects = Effects(program)
    live = Liveness(effects).solve(program)
    operations = [op for op in open_operations(program) if not is_terminator(op)]
    dead = dict.fromkeys(op for op in operations if effects.is_removable(op) and not any(live[r] for r in op.results))
    shrinking = [op for op in operations if isinstance(op, scf.ForOp | scf.IfOp) and op not in dead]
    positions = {op: _live_positions(op, live) for op in shrinking}
    # Dead values can feed one another in a circle, so each goes while others may still use it.
    for op in dead:
        if is_attached(op, program):
            op.detach()
            op.drop_all_references()
            rewriter.changed()
    for op in shrinking:
        if len(positions[op]) < len(op.results) and is_attached(op, program):
            _narrow(op, positions[op])
            rewriter.changed()
    return any(op.regions for op in dead)


def _live_positions(op: Operation, live: dict[SSAValue, bool]) -> list[int]:
    carried = op.regions[0].block.args[1:] if isinstance(op, scf.ForOp) else op.results
    return [index for index, result in enumerate(op.results) if live[result] or live[carried[index]]]


def _narrow(op: Operation, kept: list[int]) -> None:
    """Rebuilds a loop or a branch with only some of its values."""
    for block in blocks_of(op):
        assert block.last_op is not None
        block.last_op.operands = [block.last_op.operands[index] for index in kept]
    operands = op.operands[:]
    if isinstance(op, scf.ForOp):
        operands = [*operands[:3], *(operands[3 + index] for index in kept)]
        for index in reversed(range(len(op.results))):
            if index not in kept:
                op.body.block.erase_arg(op.body.block.args[1 + index], safe_erase=False)
    op.operands = ()
    regions = [op.detach_region(0) for _ in op.regions]
    narrow = Builder.before(op).create(type(op), operands, [op.result_types[i] for i in kept], op.attributes, regions)
    for index, result in zip(kept, narrow.results, strict=True):
        op.results[index].replace_all_uses_with(result)
    op.detach()


@dataclass(frozen=True)
class ReuseIntermediatesPass(RewritePass):
    """Global value numbering: an operation gives way to an equal value that is available where it stands.

    It never merges values whose separate storage a caller or a writing operation could notice.
    """

    name = "reuse-intermediates"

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


@dataclass(frozen=True)
class ValidateExecutableGraphPass(RewritePass):
    """Raises `PassError` unless each operation of `entry` has its schema, owes nothing, and can be run.

    It needs no engine, keys or materials. `Program.run` checks again, whatever this pass found.
    """

    entry: str = "main"
    name = "validate-executable-graph"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        report = ReadinessReport(tuple(graph_diagnostics(compilation.program, compilation.workspace, entry=self.entry)))
        if not report.runnable:
            raise PassError(f"the pass {self.name!r} found that @{self.entry} cannot run:\n{report}")
        rewriter.kept(sum(1 for _ in compilation.program.function(self.entry).body.walk()))
        rewriter.diagnostics += (diagnostic.message for diagnostic in report.diagnostics)
