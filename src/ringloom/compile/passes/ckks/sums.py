"""Moves a linear operation from the terms of a sum to the sum: f(a) + c + f(b) becomes f(a + b) + c."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from xdsl.ir import Operation, OpResult, SSAValue

from ringloom.compile.passes.ckks.plaintext_preparation import PREPARATIONS, emit_preparation
from ringloom.ir import Builder
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.dialects import ckks
from ringloom.ir.dialects.core import owes
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import erase, is_fixed, leaf_operations, users
from ringloom.ir.rewriting import replace as replace_operation
from ringloom.ir.types import ENCRYPTED, OPEN, State, retype
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class _Term:
    """A signed value, and an operation before which it is available."""

    value: SSAValue
    positive: bool
    place: Operation


@dataclass
class _Sum:
    """A tree of sums, flattened. `nodes` has each operation before those that it uses."""

    nodes: list[Operation] = field(default_factory=list)
    terms: list[_Term] = field(default_factory=list)
    messages: list[_Term] = field(default_factory=list)


def _depth(state: State) -> int:
    return int(state.get("depth", 0))


class SumSinker:
    """Sinks one class of operation. A term moves only if the sum is its one use and stands in its block."""

    def __init__(self, compilation: Compilation, cls: type[Op]) -> None:
        self._cls = cls
        self._operations = leaf_operations(compilation.program)
        self._positions = {op: position for position, op in enumerate(self._operations)}
        self._effects = Effects(compilation.program)
        self._states = CkksStates(config_in(compilation.workspace)).solve(compilation.program)

    def run(self, rewriter: Rewriter) -> None:
        candidates = [op for op in self._operations if isinstance(op, self._cls)]
        seen: set[Operation] = set()
        trees = []
        for op in reversed(self._operations):
            if op not in seen and self._is_node(op):
                trees.append(self._flatten(op))
                seen.update(trees[-1].nodes)
        # Later sums go first, so that no rewrite replaces a term of one that is still to come.
        for tree in trees:
            self._rewrite(tree)
        for op in candidates:
            if op.parent is None:
                rewriter.changed()
            elif op.results and any(user in seen for user in users(op.results[0])) and not self._can_move(op):
                rewriter.skip(op, "it feeds a sum, but is conditional, has other uses or cannot move")
            else:
                rewriter.kept()

    def _is_sound(self, op: Operation) -> bool:
        plain = isinstance(op, Op) and not op.spec.problems(op) and not (owes(op) or is_fixed(op))
        return plain and self._effects.is_movable(op)

    def _is_node(self, op: Operation) -> bool:
        if not isinstance(op, ckks.Add | ckks.Subtract | ckks.Negate | ckks.AddPlaintext) or not self._is_sound(op):
            return False
        return not isinstance(op, ckks.AddPlaintext) or self._own_preparation(op) is not None

    def _own_preparation(self, op: Operation) -> Operation | None:
        """The operation that encodes a message for this sum alone, at whatever scale the sum has."""
        source = op.operands[1].owner
        if not (isinstance(source, PREPARATIONS) and self._is_sound(source) and op.operands[1].has_one_use()):
            return None
        follows = source.get("scale_mode") == "ciphertext_scale" and source.get("scale") is None
        return (
            source
            if follows and source.get("source_role") != "plaintext" and source.operands[1] is op.operands[0]
            else None
        )

    def _sole_user(self, value: SSAValue) -> Operation | None:
        """The one operation that uses a value, apart from the preparation that belongs to that operation."""
        found = [user for user, _ in zip(users(value), range(3), strict=False)]
        if len(found) == 2:
            sums = [op for op in found if isinstance(op, ckks.AddPlaintext) and self._is_node(op)]
            return sums[0] if sums and self._own_preparation(sums[0]) in found else None
        return found[0] if len(found) == 1 else None

    def _feeds_only_its_block(self, op: Operation) -> bool:
        user = self._sole_user(op.results[0])
        return user is not None and user.parent is op.parent

    def _can_move(self, op: Operation) -> bool:
        conditional = isinstance(op, ckks.Rescale) and len(op.operands) > 1
        return self._is_sound(op) and not conditional and self._feeds_only_its_block(op)

    def _flatten(self, root: Operation) -> _Sum:
        tree, waiting = _Sum(), [(root, True)]
        while waiting:
            op, positive = waiting.pop()
            tree.nodes.append(op)
            operands = op.operands[:]
            if isinstance(op, ckks.AddPlaintext) and (preparation := self._own_preparation(op)):
                tree.nodes.append(preparation)
                tree.messages.append(_Term(preparation.operands[0], positive, op))
                operands = operands[:1]
            for index, operand in enumerate(operands):
                sign = positive != (isinstance(op, ckks.Negate) or (isinstance(op, ckks.Subtract) and index == 1))
                source = operand.owner
                if isinstance(source, Operation) and self._is_node(source) and self._feeds_only_its_block(source):
                    waiting.append((source, sign))
                else:
                    tree.terms.append(_Term(operand, sign, op))
        tree.terms.sort(key=lambda term: self._positions[term.place])
        return tree

    def _groups(self, terms: list[_Term]) -> list[list[_Term]]:
        """The terms that can share the operation. Values of one depth with different scales may not be addable."""
        groups: dict[Hashable, list[_Term]] = defaultdict(list)
        scales: dict[int | None, list[float | None]] = defaultdict(list)
        for term in terms:
            source = term.value.owner
            if isinstance(source, self._cls) and self._can_move(source):
                state = self._states.get(source.operands[0], OPEN)
                known = scales[state.get("depth")]
                if state.get("scale") not in known:
                    known.append(state.get("scale"))
                groups[known.index(state.get("scale")), *source.operands[1:]].append(term)
        return [group for group in groups.values() if len(group) > 1]

    def _rewrite(self, tree: _Sum) -> None:
        groups = self._groups(tree.terms)
        if not groups:
            return
        root = tree.nodes[0]
        moved: list[Operation] = []
        rest: list[_Term] = []
        for group in groups:
            sources = [term.value.op for term in group if isinstance(term.value, OpResult)]
            moved += sources
            inner = self._add([replace(term, value=op.operands[0]) for term, op in zip(group, sources, strict=True)])
            builder, model = Builder.before(inner.place), sources[-1]
            builder.location = model.location
            sunk = builder.create(self._cls, (inner.value, *model.operands[1:]), [ENCRYPTED], model.attributes)
            sunk.result.name_hint = model.results[0].name_hint
            self._states[sunk.result] = max((self._states.get(term.value, OPEN) for term in group), key=_depth)
            rest.append(replace(inner, value=sunk.result))
        gone = set(moved)
        total = self._add([*rest, *(term for term in tree.terms if term.value.owner not in gone)])
        builder = Builder.before(root)
        value = total.value
        positive = total.positive
        for message in sorted(tree.messages, key=lambda term: term.positive != total.positive):
            if message.positive != positive:
                value, positive = builder.emit(ckks.Negate, value), message.positive
            plaintext = emit_preparation(builder, "add", message.value, value)
            value = builder.emit(ckks.AddPlaintext, value, plaintext)
        if not positive:
            value = builder.emit(ckks.Negate, value)
        retype(value, root.results[0].type)
        replace_operation(root, [value])
        for op in (*tree.nodes[1:], *moved):
            erase(op)

    def _add(self, terms: list[_Term]) -> _Term:
        """Adds the terms of each depth first, since bringing two depths together costs a rescale."""
        levels: dict[int, list[_Term]] = defaultdict(list)
        for term in sorted(terms, key=lambda term: self._positions[term.place]):
            levels[_depth(self._states.get(term.value, OPEN))].append(term)
        return self._chain([self._chain(levels[depth]) for depth in sorted(levels)])

    def _chain(self, terms: list[_Term]) -> _Term:
        """Adds each term as soon as it is there, so that few are alive at once."""
        total = terms[0]
        for term in terms[1:]:
            place = max(total.place, term.place, key=self._positions.__getitem__)
            first, second = (total, term) if total.positive or not term.positive else (term, total)
            cls = ckks.Add if first.positive == second.positive else ckks.Subtract
            value = Builder.before(place).emit(cls, first.value, second.value, name="sum")
            total = _Term(value, first.positive, place)
        return total


@dataclass(frozen=True)
class LateRescalePass(RewritePass):
    """Moves unconditional rescales behind sums, differences, negations and added messages."""

    name = "late-rescale"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        SumSinker(compilation, ckks.Rescale).run(rewriter)


@dataclass(frozen=True)
class LateRelinearizationPass(RewritePass):
    """Moves relinearizations behind sums. Run it after `late-rescale`, which brings them next to the sums."""

    name = "late-relinearization"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        SumSinker(compilation, ckks.Relinearize).run(rewriter)
