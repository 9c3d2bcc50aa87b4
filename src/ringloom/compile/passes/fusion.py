"""Gathers connected `rns` and `ntt` operations into fusion regions, in an order that can run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.weights import weight_values
from ringloom.ir.blocks import executed_blocks, pure_runs, reorder
from ringloom.ir.builder import Builder
from ringloom.ir.dialects import fusion, ntt, rns
from ringloom.ir.dialects.fusion import CONVERSIONS, is_fusible
from ringloom.ir.rewriting import erase, follow, producer, users
from ringloom.ir.types import MaterialType, PlaintextType
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.ordering import postorder


@dataclass(frozen=True)
class FormFusionRegionsPass(RewritePass):
    """Fuses connected `rns` and `ntt` operations. A value with a user outside becomes a result; no effect is crossed.

    The limits bound a region's compile time and temporaries, and how long one native call keeps Ctrl-C waiting.
    """

    name = "form-fusion-regions"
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
            follow(value, rns.Keep)
            phases = {phase[value]}
        needed[op] = {phase[value]} if isinstance(op, rns.Extend) else phases


def is_view(op: Operation | None) -> bool:
    """Whether an operation only names memory or a constant, so that each region that needs it can have a copy."""
    while isinstance(op, rns.Restrict):
        op = producer(op.operands[0])
    return isinstance(op, rns.Unpack | rns.Constant)


def reads(op: Operation) -> Iterator[SSAValue]:
    """The values that an operation or its regions use, looking through views."""
    for inner in op.walk() if op.regions else (op,):
        for value in inner.operands:
            while is_view(view := producer(value)) and view is not None and view.operands:
                value = view.operands[0]
            yield value


def group_operations(
    ops: Sequence[Operation], weights: Collection[SSAValue], max_operations: int, max_conversions: int
) -> list[list[Operation]]:
    """Groups in an order that can run. A group is fusible throughout, or is one other operation. Views are left out.

    Converting a weight or a plaintext argument stays apart from the rest, so that its result can be kept.
    """
    ops = [op for op in ops if not is_view(op)]
    position = {op: index for index, op in enumerate(ops)}
    sources = {op: [p for value in reads(op) if (p := producer(value)) in position and p is not None] for op in ops}
    once = _done_once(ops, sources, weights)
    joint = {op for op in ops if is_fusible(op)}
    stage = _stages(ops, sources, joint - once)

    connected = DisjointSet(ops)
    first_reader: dict[tuple[SSAValue, int], Operation] = {}
    for op in ops:
        if op in joint:
            near = [p for p in sources[op] if p in joint and stage[p] == stage[op] and (p in once) == (op in once)]
            if op not in once:
                # Readers of one input share its load. Keys do not count: they would tie unrelated work together.
                shared = (x for x in reads(op) if x not in weights and not isinstance(x.type, MaterialType))
                near += [first_reader.setdefault((x, stage[op]), op) for x in shared]
            for other in near:
                connected.union(other, op)
    members = defaultdict(list)
    for op in ops:
        members[connected.find(op)].append(op)
    groups = [piece for group in members.values() for piece in _cut(group, max_operations, max_conversions)]
    return _in_dependency_order(groups, sources, position)


def _done_once(
    ops: Sequence[Operation], sources: dict[Operation, list[Operation]], weights: Collection[SSAValue]
) -> set[Operation]:
    def lasts(value: SSAValue) -> bool:
        return value in weights or (isinstance(value, BlockArgument) and isinstance(value.type, PlaintextType))

    once: set[Operation] = {op for op in ops if isinstance(op, CONVERSIONS) and all(map(lasts, reads(op)))}
    for op in reversed(ops):
        if op in once:
            once.update(sources[op])
    return once


def _stages(
    ops: Sequence[Operation], sources: dict[Operation, list[Operation]], joint: set[Operation]
) -> dict[Operation, int]:
    """A number for each operation such that no path between two joint operations of one stage leaves the joint ones.

    Each joint operation is as late as its users allow, so that it is fused with them rather than stored.
    """
    stage: dict[Operation, int] = {}
    for op in ops:
        stage[op] = max((stage[p] + (op in joint and p not in joint) for p in sources[op]), default=0)
    latest: dict[Operation, int] = {}
    for op in reversed(ops):
        if op in joint:
            stage[op] = latest.get(op, stage[op])
        for p in sources[op]:
            latest[p] = min(latest.get(p, stage[op]), stage[op])
    return stage


def _cut(group: list[Operation], max_operations: int, max_conversions: int) -> Iterator[list[Operation]]:
    """Cuts a long group, where possible before a key switch and with no digits of an earlier one still in use."""
    last_use = {x: index for index, op in enumerate(group) for x in op.operands}
    digits: set[SSAValue] = set()
    start = conversions = busy_until = 0
    for index, op in enumerate(group):
        opens = isinstance(op, rns.Extend | ntt.Forward | ntt.Inverse) and index > busy_until
        if index - start >= max_operations or (conversions >= max_conversions and opens):
            yield group[start:index]
            start, conversions = index, 0
        conversions += isinstance(op, CONVERSIONS)
        if isinstance(op, rns.Extend) or (isinstance(op, rns.Automorphism) and op.operands[0] in digits):
            digits.add(op.results[0])
            busy_until = max(busy_until, last_use.get(op.results[0], 0))
    yield group[start:]


def _in_dependency_order(
    groups: list[list[Operation]], sources: dict[Operation, list[Operation]], position: dict[Operation, int]
) -> list[list[Operation]]:
    """Each group where its last operation stood, or earlier if another needs it."""
    groups.sort(key=lambda group: position[group[-1]])
    home = {op: index for index, group in enumerate(groups) for op in group}
    order = postorder(range(len(groups)), lambda index: sorted({home[p] for op in groups[index] for p in sources[op]}))
    return [groups[index] for index in order]
