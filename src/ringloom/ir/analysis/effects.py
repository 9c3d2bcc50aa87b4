"""Which operations may be removed, merged or moved, by their effects and the storage that they touch.

An operation's `OperationSpec` declares its effects, and a region or a call has those of its contents. An unknown
operation, or a `torch.call` outside the audited set, may do anything.

- Only an operation with no effect, or with `ALLOCATE` alone, is removed when unused. Only one with no effect is merged
  or moved.
- Two equal values stay apart if the caller would get both, or if an operation that may write can reach either.
- What reads storage that may be written is neither moved, nor reused across the writer.
"""

from functools import cached_property, reduce
from operator import or_

from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from ringloom.ir.analysis.control import CallGraph, blocks_of
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import arith, ckks, core, torch
from ringloom.ir.operations import Effect
from ringloom.ir.program import Program

_STRUCTURE = (scf.ForOp, scf.IfOp, scf.WhileOp, scf.YieldOp, scf.ConditionOp, func.FuncOp, func.ReturnOp)
_WRITES = Effect.WRITE | Effect.UNKNOWN
_OUTSIDE = "the caller's storage"


def own_effects(op: Operation) -> Effect:
    """The effects of an operation, apart from those of its regions and its callee."""
    if isinstance(op, torch.Call) and torch.audited_callable(op):
        return Effect.NONE
    if (spec := spec_of(op)) is not None:
        return spec.effects
    return Effect.NONE if isinstance(op, _STRUCTURE) or op.name in arith.OPERATION_NAMES else Effect.UNKNOWN


class Effects:
    """The effects and the shared storage of one program. It stays sound while a pass adds only pure operations."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._calls = CallGraph(program)
        self._known: dict[Operation, Effect] = {}
        self._bodies: dict[Operation, Effect] = {}
        self._classes = DisjointSet[object]()

    def of(self, op: Operation) -> Effect:
        """The effects of an operation, with those of all that it holds and calls."""
        if op not in self._known:
            if (callee := self._calls.callee(op)) is not None:
                functions = (callee, *self._calls.reached_from(callee))
                inner = [self._without_calls(function) for function in functions]
            else:
                inner = [own_effects(op), *(self.of(nested) for block in blocks_of(op) for nested in block.ops)]
            self._known[op] = _union(inner)
        return self._known[op]

    def _without_calls(self, function: func.FuncOp) -> Effect:
        if function not in self._bodies:
            self._bodies[function] = _union([own_effects(op) for op in function.walk() if not self._calls.callee(op)])
        return self._bodies[function]

    def is_removable(self, op: Operation) -> bool:
        """Whether an operation may go once its results are unused."""
        return self.of(op) in (Effect.NONE, Effect.ALLOCATE) and not op.successors

    def writes(self, op: Operation) -> bool:
        return bool(self.of(op) & _WRITES)

    def is_movable(self, op: Operation) -> bool:
        """Whether an operation gives the same results wherever, and however often, it runs."""
        if self.of(op) is not Effect.NONE or op.successors:
            return False
        if not self._written:
            return True
        touched = (value for nested in op.walk() for value in (*nested.operands, *nested.results))
        return not any(self.may_change(value) for value in touched) and not isinstance(op, func.CallOp)

    def is_written(self, value: SSAValue) -> bool:
        """Whether some operation that writes is given this value's storage."""
        return bool(self._written) and self._find(value) in self._written

    def may_change(self, value: SSAValue) -> bool:
        """Whether the value's storage may be written: a writer can also reach arguments and materials by other ways."""
        return bool(self._written) and (self.is_written(value) or self._find(value) is self._find(_OUTSIDE))

    def share(self, old: SSAValue, new: SSAValue) -> bool:
        """Records that an equal value takes the place of `old`, unless a writer or the caller could tell."""
        visible = self._visible
        first, second = self._find(old), self._find(new)
        if first == second or not _has_storage(old):
            return True
        if self.may_change(old) or self.may_change(new) or (first in visible and second in visible):
            return False
        self._classes.union_left(second, first)
        if first in visible:
            visible.add(second)
        return True

    @cached_property
    def _written(self) -> set[object]:
        """The classes of storage that writers are given. It is empty only if nothing writes."""
        operations = (op for function in self._program.functions for op in function.body.walk())
        writers = [op for op in operations if own_effects(op) & _WRITES and not self._calls.callee(op)]
        if not (writers and self._visible):
            return set()
        return {None, *(self._find(value) for op in writers for value in op.operands if _has_storage(value))}

    @cached_property
    def _visible(self) -> set[object]:
        """Joins the values that may share storage, and gives the classes that the caller sees."""
        returned: list[SSAValue] = []
        for function in self._calls.functions.values():
            if self._calls.is_entry(function):
                for argument in function.args:
                    self._join(argument, _OUTSIDE)
            for op in function.body.walk():
                self._join_aliases(op)
                if isinstance(op, func.ReturnOp) and self._calls.is_entry(function):
                    returned += op.operands
        return {self._find(value) for value in (_OUTSIDE, *returned)}

    def _join_aliases(self, op: Operation) -> None:
        for sources, targets in self._calls.flows(op):
            for source, target in zip(sources, targets, strict=False):
                self._join(source, target)
        if isinstance(op, core.MaterialRef | core.ResourceRef):
            for result in op.results:
                self._join(result, _OUTSIDE)
        elif self._may_alias(op):
            # A preparation reads only the state of its ciphertext.
            sources = op.operands[:1] if type(op) in ckks.PREPARE.values() else op.operands
            for result in op.results:
                for operand in sources:
                    self._join(result, operand)

    def _may_alias(self, op: Operation) -> bool:
        if isinstance(op, torch.Call):
            return torch.may_alias(op)
        if (spec := spec_of(op)) is not None:
            return spec.aliases
        return not isinstance(op, _STRUCTURE) and self._calls.callee(op) is None

    def _join(self, a: SSAValue, b: SSAValue | str) -> None:
        if _has_storage(a) and (isinstance(b, str) or _has_storage(b)):
            self._classes.union(self._find(a), self._find(b))

    def _find(self, item: object) -> object:
        try:
            return self._classes.find(item)
        except KeyError:
            self._classes.add(item)
            return item


def _has_storage(value: SSAValue) -> bool:
    return not (isinstance(value.owner, core.Constant) or arith.is_scalar_type(value.type))


def _union(effects: list[Effect]) -> Effect:
    return reduce(or_, set(effects), Effect.NONE)
