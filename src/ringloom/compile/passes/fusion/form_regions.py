"""Gathers connected `rns` and `ntt` operations into fusion regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import Block, Operation, Region, SSAValue

from ringloom.compile.passes.fusion.grouping import group_operations, is_view
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.weights import weight_values
from ringloom.ir.blocks import executed_blocks, pure_runs, reorder
from ringloom.ir.builder import Builder
from ringloom.ir.dialects import fusion, rns
from ringloom.ir.rewriting import erase, producer, users
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class FormFusionRegionsPass(RewritePass):
    """Fuses connected `rns` and `ntt` operations. A value with a user outside becomes a result; no effect is crossed.

    The limits bound a region's compile time and temporaries, and how long one native call keeps Ctrl-C waiting.
    """

    name: ClassVar[str] = "form-fusion-regions"
    max_operations: int = 4096
    max_conversions: int = 32

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        weights, effects = weight_values(compilation.program), Effects(compilation.program)
        for block in executed_blocks(compilation.program):
            for run, end in pure_runs(block, effects):
                if not any(map(fusion.is_fusible, run)):
                    continue
                groups = group_operations(run, weights, self.max_operations, self.max_conversions)
                reorder([op for group in groups for op in group], end)
                for group in groups:
                    if fusion.is_fusible(group[0]):
                        _fuse(group)
                        rewriter.changed(len(group))
            _settle_views([op for op in block.ops if is_view(op)])


def _settle_views(views: Sequence[Operation]) -> None:
    """Drops the views that only regions used. The others go where their operands are known."""
    pending = list(views)
    while pending:
        view = pending.pop()
        if view.parent is not None and not any(result.uses for result in view.results):
            pending += [source for x in view.operands if (source := producer(x)) and is_view(source)]
            erase(view)
    for view in views:
        if view.parent is not None and view.operands:
            view.detach()
            Builder.after(view.operands[0]).insert(view, keep_location=True)


def _fuse(group: list[Operation]) -> None:
    members = set(group)
    _read_from_packs(group, members)
    outputs = [x for op in group for x in op.results if any(user not in members for user in users(x))]
    if outputs:
        body = Block()
        inside = dict[SSAValue, SSAValue]()
        operands = list[SSAValue]()

        def bring(value: SSAValue) -> None:
            if value in inside:
                return
            view = producer(value)
            if view is not None and is_view(view):
                copy(view)
            else:
                operands.append(value)
                inside[value] = body.insert_arg(value.type, len(body.args))
                inside[value].name_hint = value.name_hint

        def copy(op: Operation) -> None:
            for value in op.operands:
                bring(value)
            body.add_op(op.clone_without_regions(inside))

        for op in group:
            copy(op)
        Builder(body, location=group[-1].location).create(fusion.Yield, [inside[x] for x in outputs], [])
        _keep_shared(body)
        region = Builder.before(group[-1]).create(
            fusion.Region, operands, [x.type for x in outputs], regions=[Region(body)]
        )
        for old, new in zip(outputs, region.results, strict=True):
            old.replace_all_uses_with(new)
    for op in reversed(group):
        erase(op)


def _read_from_packs(group: list[Operation], members: set[Operation]) -> None:
    """Outside users of a component read it from the ciphertext that holds it, so that it is stored once."""
    for pack in group:
        if isinstance(pack, rns.Pack):
            uses = [(i, use) for i, x in enumerate(pack.operands) if x.owner in members for use in x.uses]
            if outside := [(i, use) for i, use in uses if use.operation not in members]:
                parts = Builder.after(pack).create(rns.Unpack, pack.results, pack.operand_types).results
                for index, use in outside:
                    use.operation.operands[use.index] = parts[index]


def _keep_shared(body: Block) -> None:
    """Stores a value that several phases need. A kernel computes its operands anew, however long their history."""
    phase: dict[SSAValue, int] = {}
    for op in body.ops:
        own = max((phase.get(x, 0) for x in op.operands), default=0) + isinstance(op, rns.Extend | rns.Divide)
        phase.update((x, own) for x in op.results)
    needed: dict[Operation, set[int]] = {}
    for op in reversed(list(body.ops)):
        if len(op.results) != 1:
            continue
        value = op.results[0]
        phases = {p for user in users(value) for p in needed.get(user, (phase[value],))}
        if isinstance(op, rns.Divide | rns.Keep | rns.Pack):
            phases = {phase[value]}
        elif len(phases) > 1 and not (is_view(op) or isinstance(op, rns.Restrict | rns.Automorphism | rns.Lift)):
            uses = list(value.uses)
            kept = Builder.after(op).emit(rns.Keep, value, type=value.type)
            for use in uses:
                use.operation.operands[use.index] = kept
            phases = {phase[value]}
        needed[op] = {phase[value]} if isinstance(op, rns.Extend) else phases
