"""Runs constants, references, casts and scalar arithmetic."""

from xdsl.ir import Operation

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ir.dialects import arith, core
from ringloom.ir.operations import Op


def _giving(value: object) -> Step:
    return lambda: value


def _reference(op: Op, context: ExecutionContext) -> Step:
    family = "material" if isinstance(op, core.MaterialRef) else "resource"
    return _giving(context.resolve(family, op.get("symbol"), op.get("kind")))


def _cast(op: Op, context: ExecutionContext) -> Step:
    kind = op.result.type
    return (lambda value: arith.to_scalar(value, kind)) if arith.is_scalar_type(kind) else (lambda value: value)


def _scalar(op: Operation, context: ExecutionContext) -> Step:
    function = arith.scalar_function(op)
    assert function is not None
    return function


IMPLEMENTATIONS = (
    Implementation(core.Constant.name, lambda op, context: _giving(core.literal_of(op))),
    Implementation(core.MaterialRef.name, _reference),
    Implementation(core.ResourceRef.name, _reference),
    Implementation(core.Cast.name, _cast),
    *(
        Implementation(name, _scalar, supports=lambda op: arith.scalar_function(op) is not None)
        for name in arith.OPERATION_NAMES
    ),
)
