"""`ProgramExecutable`: a linked program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation

from ringloom.backend.linking.graph import replayed
from ringloom.backend.running import interface
from ringloom.backend.running.call_structure import OPAQUE_ARGUMENTS, call_flattener
from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.schedule import REFERENCES, is_observed, observing
from ringloom.ckks import Ciphertext, CkksEngine
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.keys.concealment import unconcealed
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.analysis.control import STRUCTURED, CallGraph, blocks_of
from ringloom.ir.analysis.state import config_in
from ringloom.ir.analysis.weights import weight_values
from ringloom.support.memory import reports_exhaustion
from ringloom.support.progress import is_watched, progress

_CONTAINERS = frozenset((tuple, list, dict))


class ProgramExecutable:
    """A program with its implementations and materials bound. Call it as its entry function, from any thread.

    Each call checks the arguments against the states that the program was compiled for.
    """

    def __init__(self, context: ExecutionContext, entry: str = "main") -> None:
        self.context, self.program = context, context.program
        self._function = function = self.program.function(entry)
        self._names = interface.argument_names(self.program, function)
        self._checks = [
            interface.argument_reader(*pair, context) for pair in zip(self._names, function.args, strict=True)
        ]
        self._run = replayed(context.prepare_function(entry), context)
        self.structure = interface.result_builder(self.program, function)
        engine = context.engine if config_in(context.workspace) else None
        evaluator = engine.evaluator if isinstance(engine, CkksEngine) else engine
        self._evaluator = evaluator if isinstance(evaluator, KernelEvaluator) else None
        flatten = call_flattener(self.program, function, context.workspace.get(OPAQUE_ARGUMENTS, ()))
        self._flatten = flatten or partial(interface.bind_arguments, self._names)

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        if keywords or len(arguments) != len(self._names) or not _CONTAINERS.isdisjoint(map(type, arguments)):
            arguments = tuple(self._flatten(arguments, keywords))
        return self.structure(self.run_flat(*[check(x) for check, x in zip(self._checks, arguments, strict=True)]))

    @reports_exhaustion
    def run_flat(self, *arguments: object) -> list[Any]:
        """The flat results, for flat arguments whose roles and states the caller has compared with the program's."""
        if (evaluator := self._evaluator) is None:
            return list(self._run(*arguments))
        results = self._run(*[unconcealed(x, evaluator.keys is not None) for x in arguments])
        return [evaluator.conceal(x) if isinstance(x, Ciphertext) else x for x in results]

    @contextmanager
    def showing_progress(self, description: str) -> Iterator[None]:
        """A call made meanwhile shows a progress bar on a terminal, once it has proved slow."""
        if not is_watched() or is_observed() or self.context.device != "cpu":
            yield
            return
        with progress(description, self._steps) as advance:

            def observer(op: Operation, run: Callable[[], Any]) -> Any:
                result = run()
                advance()
                return result

            with observing(observer):
                yield

    @cached_property
    def _steps(self) -> int:
        return self._count(self._function.body.block, weight_values(self.program), CallGraph(self.program), ())

    def _count(self, block: Block, weights: set[Any], calls: CallGraph, active: tuple[Operation, ...]) -> int:
        """About how many steps a block takes: a loop of unknown length counts one round."""
        total = 0
        for op in list(block.ops)[:-1]:
            if isinstance(op, STRUCTURED):
                rounds = rounds_of(op) if isinstance(op, scf.ForOp) else None
                total += (rounds or 1) * sum(self._count(inner, weights, calls, active) for inner in blocks_of(op))
            elif isinstance(op, func.CallOp) and (callee := calls.callee(op)) and callee not in active:
                total += self._count(callee.body.block, weights, calls, (*active, callee))
            elif not (isinstance(op, REFERENCES) or (op.results and op.results[0] in weights)):
                total += 1 + sum(x in weights and not isinstance(x.owner, REFERENCES) for x in op.operands)
        return total

    def __repr__(self) -> str:
        return f"ProgramExecutable({', '.join(self._names)})"
