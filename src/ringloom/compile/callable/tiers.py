"""One specialisation of a function: its executables, and the decision to move from unfused to optimised code."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from ringloom.backend import OperationBackend, ProgramExecutable
from ringloom.backend.operations.control import Body, LoopTier
from ringloom.backend.running.schedule import REFERENCES, is_observed, observing
from ringloom.compile.passes import fusion, lowering, memory
from ringloom.compile.passes.lowering.lower_ckks import PRIMITIVES
from ringloom.ir import Builder, Program
from ringloom.ir.analysis.weights import weight_values
from ringloom.ir.blocks import captured_values, executed_operations
from ringloom.ir.program import clone_operation
from ringloom.pipeline import Compilation, CompileWorkspace, Pipeline
from ringloom.support.bits import is_power_of_two

BASELINE, OPTIMIZED = "baseline", "optimized"
_OPTIMIZING = (
    lowering.SelectNttSchedulePass,
    lowering.HoistRotationsPass,
    lowering.SelectExecutionPass,
    lowering.LowerCkksToRnsPass,
    lowering.ShareDivisionsPass,
    fusion.FormFusionRegionsPass,
    memory.ScheduleForMemoryPass,
)
# Until optimised code has run, its saving is taken to be this share of the time measured in operations that can fuse,
# and its compile time to be that of a few new kernels, and of the passes for each such operation.
_EXPECTED_SHARE = 0.3
_SECONDS_PER_COMPILE = 0.05
_SECONDS_PER_OPERATION = 0.003
# The optimized tier is compared with the baseline by the fastest of this many calls.
_CALLS_TO_JUDGE = 4


class _Times:
    """The times of one executable's calls. The first call also compiles kernels and encodes weights."""

    def __init__(self) -> None:
        self.calls, self.first, self.best = 0, 0.0, math.inf

    def add(self, seconds: float) -> None:
        self.first = self.first or seconds
        self.calls, self.best = self.calls + 1, min(self.best, seconds)


def _expected_compile_seconds(ops: Sequence[Operation]) -> float:
    """Infinite where there is nothing to fuse."""
    count = sum(isinstance(op, PRIMITIVES) for op in ops)
    return _SECONDS_PER_COMPILE + count * _SECONDS_PER_OPERATION if count > 1 else math.inf


class Specialization:
    """The code for one signature. With `tiered`, it optimises once the calls so far would have repaid that.

    Waiting so long costs at most twice what knowing the number of calls would (Karlin et al. 1988, the ski rental).
    """

    def __init__(self, source: Compilation, pipeline: Pipeline, backend: OperationBackend, tiered: bool) -> None:
        self._source, self._pipeline, self._backend = source, pipeline, backend
        self._times = {BASELINE: _Times(), OPTIMIZED: _Times()}
        self._seconds = dict.fromkeys(self._times, 0.0)
        self._executables: dict[str, ProgramExecutable] = {}
        self._lock = threading.Lock()
        self._fusible_seconds, self._expected = math.inf, math.inf
        self._loops: dict[Block, tuple[_Times, Body | None]] = {}
        self.loop_transfers = 0
        self.tier = BASELINE if tiered else OPTIMIZED
        if tiered:
            passes = tuple(step for step in pipeline.passes if not isinstance(step, _OPTIMIZING))
            self._compile(
                BASELINE,
                replace(source, workspace=CompileWorkspace({**source.workspace, LoopTier: self})),
                Pipeline(passes),
            )
            self._expected = _expected_compile_seconds(executed_operations(self.executable.program))
        else:
            self._compile(OPTIMIZED, source, pipeline)

    @property
    def executable(self) -> ProgramExecutable:
        return self._executables[self.tier]

    @property
    def compile_seconds(self) -> float:
        """The time of the passes and the linker, plus what each tier's first call took beyond a warm one."""
        return sum(map(self._cost, self._executables))

    def _cost(self, tier: str) -> float:
        times = self._times[tier]
        return self._seconds[tier] + (times.first - times.best if times.calls else 0)

    @property
    def break_even(self) -> int | None:
        """The fewest calls that repay optimising; `None` until both tiers are measured, or if none would."""
        baseline, optimized = self._times.values()
        if min(baseline.calls, optimized.calls) < 2 or optimized.best >= baseline.best:
            return None
        return math.floor(self._cost(OPTIMIZED) / (baseline.best - optimized.best)) + 1

    def _compile(self, tier: str, source: Compilation, pipeline: Pipeline) -> None:
        start = perf_counter()
        self._executables[tier] = self._backend.link(pipeline.run(source))
        self._seconds[tier] += perf_counter() - start

    def run(self, arguments: Sequence[object]) -> tuple[Any, str]:
        """The result of a call, and the tier that gave it."""
        tier, start = self.tier, perf_counter()
        executable, times = self._executables[tier], self._times[tier]
        weighing = OPTIMIZED not in self._executables and self._expected < math.inf and not is_observed()
        results = self._measured(executable, arguments) if weighing else executable.run_flat(*arguments)
        if weighing or (tier is OPTIMIZED and times.calls < _CALLS_TO_JUDGE):
            # A result is finished, and a GPU has caught up, only once its data has been read.
            _ = [getattr(result, "data", None) for result in results]
        times.add(perf_counter() - start)
        if weighing and times.calls > 1 and times.calls * _EXPECTED_SHARE * self._fusible_seconds > self._expected:
            self._promote()
        elif tier is OPTIMIZED and times.calls == _CALLS_TO_JUDGE and times.best > self._times[BASELINE].best:
            self.tier = BASELINE
        return executable.structure(results), tier

    def _measured(self, executable: ProgramExecutable, arguments: Sequence[object]) -> list[Any]:
        total = 0.0

        def observer(op: Operation, run: Callable[[], Any]) -> Any:
            nonlocal total
            start, result = perf_counter(), run()
            total += (perf_counter() - start) * isinstance(op, PRIMITIVES)
            return result

        with observing(observer):
            results = executable.run_flat(*arguments)
        self._fusible_seconds = min(self._fusible_seconds, total)
        return results

    def _promote(self) -> None:
        """Other threads go on with the baseline meanwhile."""
        if self._lock.acquire(blocking=False):
            try:
                if OPTIMIZED not in self._executables:
                    self._compile(OPTIMIZED, self._source, self._pipeline)
                    self.tier = OPTIMIZED
            finally:
                self._lock.release()

    def next_body(self, block: Block, body: Body, seconds: float, rounds_left: int | None) -> Body:
        """Implements `LoopTier`: optimises a loop's body once the rounds to come, or those so far, would repay that."""
        times, optimized = self._loops.setdefault(block, (_Times(), None))
        if optimized is not None:
            return optimized
        times.add(seconds)
        saving = max(rounds_left or 0, times.calls) * _EXPECTED_SHARE * times.best
        # The costly test comes last, and is repeated only each time that the rounds have doubled.
        due = times.calls > 1 and is_power_of_two(times.calls) and saving > _SECONDS_PER_COMPILE
        if not due or saving < _expected_compile_seconds(list(block.walk())):
            return body
        start = perf_counter()
        optimized = self._optimized_body(block)
        self._seconds[BASELINE] += perf_counter() - start
        self._loops[block] = times, optimized
        self.loop_transfers += 1
        return optimized

    def _optimized_body(self, block: Block) -> Body:
        passes, context = self._pipeline.passes, self._executables[BASELINE].context
        first = next((index for index, step in enumerate(passes) if isinstance(step, _OPTIMIZING)), len(passes))
        workspace = CompileWorkspace({key: item for key, item in context.workspace.items() if key is not LoopTier})
        outlined = Compilation(_outline(block, context.program), workspace, material_bindings=dict(context.materials))
        return self._backend.link(Pipeline(passes[first:]).run(outlined)).context.prepare_function("main")


def _outline(block: Block, program: Program) -> Program:
    """A program whose `main` takes a block's arguments and captured values, and does one round.

    Keys and weights are named again inside, where the passes and the linker can see what they are.
    """
    parameters = (*block.args, *captured_values(block))
    entry = Block(arg_types=[value.type for value in parameters])
    values: dict[SSAValue, SSAValue] = dict(zip(parameters, entry.args, strict=True))
    builder = Builder(entry)
    weights = weight_values(program)
    inner = set(block.walk())
    fixed = [op for op in executed_operations(program) if op not in inner and op.results]
    *body, end = block.ops
    for op in (*(op for op in fixed if isinstance(op, REFERENCES) or op.results[0] in weights), *body):
        builder.insert(clone_operation(op, values))
    builder.finish(*(values[value] for value in end.operands))
    outlined = Program.empty()
    callees = [function for function in program.functions if function.sym_name.data != "main"]
    main = func.FuncOp("main", (entry.arg_types, end.operand_types), Region(entry))
    outlined.module.body.block.add_ops([main, *(clone_operation(function, {}) for function in callees)])
    return outlined
