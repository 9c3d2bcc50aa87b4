"""`ExecutionContext`: what an implementation may use while it prepares an operation."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, cached_property
from typing import Any

from xdsl.ir import Block, Operation

from ringloom.backend.running import schedule
from ringloom.backend.running.registry import ImplementationRegistry, Step
from ringloom.ckks.engine import CkksEngine
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.keys.evaluation import EvaluationKeys
from ringloom.ir import Program, operation_name
from ringloom.ir.analysis.state import config_in
from ringloom.ir.attributes import own_name
from ringloom.ir.locations import describe
from ringloom.support.errors import InputError, KeyMismatchError, RingloomError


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
            return engine_with(engine, keys)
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
        handler = None if name in self.registry else handlers_in(self.workspace).get(own_name(name))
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


def keys_in(workspace: Mapping[Any, Any]) -> EvaluationKeys | None:
    """The workspace's evaluation keys, or else those of its engine."""
    found = (workspace.get("evaluation_keys"), getattr(workspace.get("engine"), "keys", None))
    return next((keys for keys in found if isinstance(keys, EvaluationKeys)), None)


def handlers_in(workspace: Mapping[Any, Any]) -> dict[str, Any]:
    """The workspace's handlers, under the names that their operations have once parsed."""
    handlers = workspace.get("handlers")
    return {own_name(str(name)): each for name, each in handlers.items()} if isinstance(handlers, Mapping) else {}


def evaluator_with(evaluator: KernelEvaluator, keys: EvaluationKeys) -> KernelEvaluator:
    if keys.config is not evaluator.config and keys.config != evaluator.config:
        raise KeyMismatchError(f"These keys are for {keys.config}, not for {evaluator.config}.")
    return type(evaluator)(evaluator.config, keys, evaluator.runner, evaluator.cache)


def engine_with(engine: CkksEngine, keys: EvaluationKeys) -> CkksEngine:
    """The same engine with other keys: it has the methods of a subclass, and shares every other attribute."""
    kind: type = type(engine)
    view: CkksEngine = object.__new__(_with_own_keys(kind))
    view.__dict__ = engine.__dict__
    view.keys, view.evaluator = keys, evaluator_with(engine.evaluator, keys)
    return view


@cache
def _with_own_keys(kind: type) -> type:
    """A slot hides the attribute of its name in `__dict__`."""
    return type(kind.__name__, (kind,), {"__slots__": ("keys", "evaluator")})


def _checked(op: Operation, returned: object) -> object:
    count = len(op.results)
    if count == 0 and returned is not None:
        raise RingloomError(f"{describe(op)} has no result, so its handler must return None.")
    if count > 1 and not (isinstance(returned, tuple) and len(returned) == count):
        raise RingloomError(f"{describe(op)} has {count} results, so its handler must return a tuple of {count}.")
    return returned
