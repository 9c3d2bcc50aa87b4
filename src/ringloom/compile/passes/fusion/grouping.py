"""Splits a run of operations without effects into the groups that become regions, and orders them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from ringloom.ir.dialects import ntt, rns
from ringloom.ir.dialects.fusion import CONVERSIONS, is_fusible
from ringloom.ir.rewriting import producer
from ringloom.ir.types import MaterialType, PlaintextType
from ringloom.support.ordering import postorder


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
