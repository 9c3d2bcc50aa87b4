"""Edits to a program that passes share."""

from collections.abc import Callable, Iterator, Sequence

from xdsl.dialects import func, scf
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from ringloom.ir.analysis.control import is_sealed
from ringloom.ir.attributes import PlainData
from ringloom.ir.builder import Builder
from ringloom.ir.dialects import core
from ringloom.ir.operations import Op
from ringloom.ir.program import Program, clone_operation
from ringloom.ir.types import OpenType, retype, state_of


def is_terminator(op: Operation) -> bool:
    return op.next_op is None and op.has_trait(IsTerminator, value_if_unregistered=False)


def is_fixed(op: Operation) -> bool:
    """Whether an optimisation must leave an operation where it stands, and as it is."""
    return core.is_pinned(op) or is_sealed(op)


def open_operations(program: Program, *, region_first: bool = False) -> list[Operation]:
    """The operations of every function, at any nesting, but for those in the region of an unknown operation."""
    found = (op for function in program.functions for op in function.body.walk(region_first=region_first))
    return [op for op in found if not is_sealed(op)]


def leaf_operations(program: Program) -> list[Operation]:
    """`open_operations`, but for terminators and owners of regions or successors."""
    return [op for op in open_operations(program) if not (op.regions or op.successors or is_terminator(op))]


def users(value: SSAValue) -> Iterator[Operation]:
    """The operations that use a value, once for each use."""
    return (use.operation for use in value.uses)


def producer(value: SSAValue) -> Operation | None:
    """The operation that gives a value; `None` for a block argument."""
    owner = value.owner
    return owner if isinstance(owner, Operation) else None


def definer(value: SSAValue) -> Operation:
    """The operation that gives a value. For a block's argument, the first one that can read it."""
    op = value.owner if isinstance(value.owner, Operation) else value.owner.first_op
    assert op is not None
    return op


def erase(op: Operation) -> None:
    """Removes an operation whose results are unused."""
    op.detach()
    op.erase()


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    """Moves the uses of an operation's results to other values, which inherit missing name hints, and removes it."""
    for result, value in zip(op.results, values, strict=True):
        result.name_hint = result.name_hint or None
        result.replace_all_uses_with(value)
    erase(op)


def follow(value: SSAValue, cls: type[Op], *operands: SSAValue, **attributes: PlainData) -> None:
    """Applies an operation to a value as soon as it is defined, and moves the value's uses to the result."""
    uses = list(value.uses)
    successor = Builder.after(value).emit(cls, value, *operands, type=value.type, **attributes)
    for use in uses:
        use.operation.operands[use.index] = successor


def common_type(a: Attribute, b: Attribute) -> Attribute:
    """The first type, with only the facts that the second shares."""
    return a.of(a.state.common(state_of(b))) if isinstance(a, OpenType) else a


def reconcile_types(program: Program) -> None:
    """Makes signatures, loops, branches and calls agree again after types have changed, with casts where facts differ.

    The arguments of a function or a loop body decide. A branch's results keep the facts that both sides share.
    """
    functions = {function.sym_name.data: function for function in program.functions}
    calls: list[func.CallOp] = []
    for function in functions.values():
        for op in list(function.walk(region_first=True)):
            if isinstance(op, func.CallOp):
                calls.append(op)
            elif op.regions:
                _reconcile_regions(op)
    # A call's results can reach a loop or a return, so settle callees first; recursion ends in casts.
    for _ in functions:
        if not any([_reconcile_call(call, functions, cast=False) for call in calls]):  # noqa: C419
            return
        for function in functions.values():
            for op in [op for op in function.walk(region_first=True) if op.regions]:
                _reconcile_regions(op)
    for call in calls:
        _reconcile_call(call, functions, cast=True)


def _reconcile_call(call: func.CallOp, functions: dict[str, func.FuncOp], cast: bool) -> bool:
    callee = functions.get(call.callee.string_value())
    if callee is None:
        return False
    _cast_operands(call, 0, callee.function_type.inputs.data)
    changed = False
    for result, kind in zip(call.results, callee.function_type.outputs.data, strict=False):
        if (old := result.type) != kind:
            changed = True
            retype(result, kind)
            if cast:
                uses = list(result.uses)
                same = Builder.after(call).cast(result, old)
                for use in uses:
                    use.operation.operands[use.index] = same
    return changed


def _reconcile_regions(op: Operation) -> None:
    ends = [region.last_block.last_op for region in op.regions if region.last_block and region.last_block.last_op]
    if isinstance(op, func.FuncOp) and ends:
        op.update_function_type()
        return
    if isinstance(op, scf.ForOp):
        types = op.body.block.arg_types[1:]
        _cast_operands(op, 3, types)
        _cast_operands(ends[0], 0, types)
    elif isinstance(op, scf.WhileOp):
        types = op.after_region.block.arg_types
        _cast_operands(op, 0, op.before_region.block.arg_types)
        _cast_operands(ends[0], 1, types)
        _cast_operands(ends[1], 0, op.before_region.block.arg_types)
    elif isinstance(op, scf.IfOp) and len(ends) == 2 and any(e.operand_types != op.result_types for e in ends):
        types = [
            common_type(_uncast(a).type, _uncast(b).type) for a, b in zip(*(end.operands for end in ends), strict=True)
        ]
        for end in ends:
            _cast_operands(end, 0, types)
    else:
        return
    for result, kind in zip(op.results, types, strict=True):
        retype(result, kind)


def _uncast(value: SSAValue) -> SSAValue:
    """The value behind a cast that only changes facts."""
    op = value.owner
    return op.operands[0] if isinstance(op, core.Cast) and type(op.operands[0].type) is type(value.type) else value


def _cast_operands(op: Operation, start: int, types: Sequence[Attribute]) -> None:
    for index, kind in enumerate(types, start):
        if (value := op.operands[index]).type != kind:
            source = _uncast(value)
            op.operands[index] = Builder.before(op).cast(source, kind)
            if source is not value and not value.uses:
                assert isinstance(value.owner, Operation)
                erase(value.owner)


def inline_block(
    block: Block, arguments: Sequence[SSAValue], builder: Builder, on_copy: Callable[[Operation], None] | None = None
) -> list[SSAValue]:
    """Copies a block, applied to `arguments`, to the builder's place. Returns what its terminator hands on."""
    values: dict[SSAValue, SSAValue] = dict(zip(block.args, arguments, strict=True))
    *body, end = block.ops
    for op in body:
        copy = builder.insert(clone_operation(op, values), keep_location=True)
        if on_copy is not None:
            for each in copy.walk():
                on_copy(each)
    return [values.get(value, value) for value in end.operands]


def is_attached(op: Operation, program: Program) -> bool:
    """Whether an operation is still part of the program."""
    return op.get_toplevel_object() is program.module
