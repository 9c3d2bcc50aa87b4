"""The table of implementations, which the interpreter and the linker share."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from xdsl.ir import Operation

from ringloom.ir import get_attribute, operation_name
from ringloom.ir.attributes import own_name
from ringloom.ir.dialects.core import DEFAULT, REQUESTED
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.backend.running.context import ExecutionContext

# Takes the operands' values. Returns None, one value or a tuple, for no result, one or several.
Step = Callable[..., Any]


def as_result(values: Sequence[Any]) -> Any:
    """What a step or a function returns for these values: `None`, the one, or a tuple."""
    return tuple(values) if len(values) > 1 else values[0] if values else None


def _always(op: Operation) -> bool:
    return True


@dataclass(frozen=True)
class Implementation:
    """One way to run the operations named `operation` that it `supports`.

    `prepare(op, context)` reads the attributes once and returns a function of the operands' values, which gives
    `None`, one value or a tuple, for no result, one or several.
    """

    operation: str
    prepare: Callable[[Any, "ExecutionContext"], Step]
    name: str = DEFAULT
    supports: Callable[[Any], bool] = _always


class ImplementationRegistry:
    """Implementations by operation. The latest that supports an operation runs it, unless that requests another."""

    def __init__(self, implementations: Iterable[Implementation] = ()) -> None:
        self._table: dict[str, list[Implementation]] = {}
        self.register(*implementations)

    @classmethod
    def standard(cls) -> Self:
        """A new registry of the built-in implementations."""
        return cls(_built_in())

    def register(self, *implementations: Implementation) -> None:
        """Adds implementations, which take precedence over the earlier ones."""
        for implementation in implementations:
            if not isinstance(implementation, Implementation):
                raise InputError(f"Register an Implementation(operation, prepare), not {implementation!r}.")
            self._table.setdefault(own_name(implementation.operation), []).insert(0, implementation)

    def candidates(self, op: Operation) -> list[Implementation]:
        """The implementations that support an operation, the preferred one first."""
        return [found for found in self._table.get(own_name(operation_name(op)), ()) if found.supports(op)]

    def select(self, op: Operation) -> Implementation | None:
        """The one named by the attribute `ringloom.implementation`, or without that the preferred one."""
        requested = get_attribute(op, REQUESTED)
        return next((found for found in self.candidates(op) if requested in (None, found.name)), None)

    def __contains__(self, name: str) -> bool:
        return own_name(name) in self._table


@cache
def _built_in() -> tuple[Implementation, ...]:
    """The `IMPLEMENTATIONS` of every module in `backend/operations`, in the order of the modules' names."""
    package = import_module("ringloom.backend.operations")
    modules = [import_module(f"{package.__name__}.{found.name}") for found in pkgutil.iter_modules(package.__path__)]
    return tuple(found for module in modules for found in getattr(module, "IMPLEMENTATIONS", ()))
