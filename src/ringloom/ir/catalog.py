"""Finds every dialect in `dialects/`: the one table of operations, and the parsing context made from it."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from xdsl.context import Context
from xdsl.dialects import builtin, func, get_all_dialects
from xdsl.ir import Attribute, Operation

from ringloom.ir import dialects
from ringloom.ir.operations import DEFINED, Op, OperationSpec, operation_name


@cache
def _load_dialects() -> tuple[type[Attribute], ...]:
    """Imports each dialect, which defines its operations, and returns the types and attributes in its `ATTRIBUTES`."""
    modules = [import_module(f"{dialects.__name__}.{found.name}") for found in pkgutil.iter_modules(dialects.__path__)]
    return tuple(dict.fromkeys(cls for module in modules for cls in getattr(module, "ATTRIBUTES", ())))


def operation_catalog() -> Mapping[str, OperationSpec]:
    """The specification of every defined operation, by name."""
    _load_dialects()
    return {name: cls.spec for name, cls in sorted(DEFINED.items())}


def spec_of(op: Operation) -> OperationSpec | None:
    """The specification of an operation, or `None` for an upstream or unknown one."""
    if isinstance(op, Op):
        return op.spec
    cls = DEFINED.get(operation_name(op))
    return None if cls is None else cls.spec


def create_ir_context() -> Context:
    """An xDSL context with `builtin`, `func`, `scf`, `arith` and every defined operation, open to unregistered ones."""
    context = Context(allow_unregistered=True)
    context.load_dialect(builtin.Builtin)
    context.load_dialect(func.Func)
    for name in ("scf", "arith"):
        context.register_dialect(name, get_all_dialects()[name])
    for attribute in _load_dialects():
        context.load_attr_or_type(attribute)
    for operation in DEFINED.values():
        context.load_op(operation)
    return context
