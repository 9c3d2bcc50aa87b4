"""`ExecutionContext`: what an implementation may use while it prepares an operation."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import cached_property
from typing import Any

from xdsl.ir import Block, Operation

from ringloom.backend import schedule
from ringloom.backend.registry import ImplementationRegistry, Step
from ringloom.ckks.engine import CkksEngine
from ringloom.errors import InputError, RingloomError
from ringloom.ir import Program, operation_name
from ringloom.ir.analysis.state import config_in
from ringloom.ir.locations import describe


class ExecutionContext:
    """A program with its workspace, its materials (the workspace's unless given) and a registry."""

    conceals_results = False
    """Whether the caller hides transparent results itself, so that implementations need not."""

    def __init__(
        self,
        program: Program,
        workspace: MutableMapping[Any, Any],
        *,
        materials: Mapping[str, Any] | None = None,
        registry: ImplementationRegistry | None = None,
        device: str = "cpu",
    ) -> None:
        self.program = program
        self.workspace = workspace
        self.materials: Mapping[str, Any] = workspace.get("materials", {}) if materials is None else materials
        self.registry = ImplementationRegistry.standard() if registry is None else registry
        self.device = device
        self._functions: dict[str, Callable[..., tuple[Any, ...]] | None] = {}

    @cached_property
    def engine(self) -> Any:
        """The workspace's evaluator with the workspace's keys, or else a new engine for its configuration."""
        engine, keys = self.workspace.get("engine"), self.workspace.get("evaluation_keys")
        if engine is None:
            if (config := config_in(self.workspace)) is None:
                raise InputError('The program needs an engine: set workspace["engine"] or workspace[CkksConfig].')
            return CkksEngine(config, keys=keys, device=self.device)
        if isinstance(engine, CkksEngine) and keys is not None and keys is not engine.keys:
            return CkksEngine(engine.config, keys=keys, device=engine.device)
        return engine

    def resolve(self, family: str, symbol: str, kind: str | None = None) -> Any:
        """The value of a "material" or a "resource": its binding, through the workspace's resolver if there is one."""
        bindings = self.materials if family == "material" else self.workspace.get("resources", {})
        if symbol not in bindings:
            raise InputError(f"No {family} is bound to the symbol {symbol!r}.")
        resolver = self.workspace.get(f"{family}_resolver")
        return bindings[symbol] if resolver is None else resolver(symbol, kind, bindings[symbol], self.workspace)

    def prepare(self, op: Operation) -> Step:
        """The function that runs an operation: its implementation, or for any other name the workspace's handler."""
        if (implementation := self.registry.select(op)) is not None:
            return implementation.prepare(op, self)
        name = operation_name(op)
        handler = None if name in self.registry else self.workspace.get("handlers", {}).get(name)
        if handler is None:
            raise RingloomError(f"{describe(op)} has no implementation and no handler.")
        return lambda *operands: _checked(op, handler(op, operands, self.workspace))

    def prepare_block(self, block: Block) -> Callable[..., tuple[Any, ...]]:
        """A function from the block's arguments to the tuple of its terminator's operands."""
        return schedule.prepare_block(block, self)

    def prepare_function(self, symbol: str) -> Callable[..., tuple[Any, ...]]:
        """As `prepare_block`, once for each function. A function may call itself."""
        if symbol not in self._functions:
            self._functions[symbol] = None
            self._functions[symbol] = self.prepare_block(self.program.function(symbol).body.block)
        return self._functions[symbol] or (lambda *arguments: self.prepare_function(symbol)(*arguments))


def _checked(op: Operation, returned: object) -> object:
    count = len(op.results)
    if count == 0 and returned is not None:
        raise RingloomError(f"{describe(op)} has no result, so its handler must return None.")
    if count > 1 and not (isinstance(returned, tuple) and len(returned) == count):
        raise RingloomError(f"{describe(op)} has {count} results, so its handler must return a tuple of {count}.")
    return returned
