"""Times an executable by operation and by source line."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch
from xdsl.ir import Operation

from ringloom.backend.operations.keys import prepare_on
from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.schedule import observing
from ringloom.ckks import CkksConfig
from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.values import Value
from ringloom.ir import Program, operation_name
from ringloom.ir.dialects import ckks, fusion, rns
from ringloom.ir.key_operands import KEYED
from ringloom.ir.locations import Source, source_of
from ringloom.ir.operations import Op
from ringloom.storage import write_text
from ringloom.support.errors import InputError

_NEEDED = "profile takes an executable from backend.link, a compiled function or a server, that runs some operation."


class Event(NamedTuple):
    """One run of one operation. `lines` has each source's share of it, and `predicted` the cost model's seconds."""

    operation: str
    start: float
    seconds: float
    lines: dict[Source, float]
    predicted: float | None


@dataclass(frozen=True, repr=False)
class Profile:
    """The events of one warm call, which took `seconds` and gave `result`. It prints as a table."""

    events: tuple[Event, ...]
    seconds: float
    result: Any

    @property
    def by_operation(self) -> dict[str, float]:
        """Seconds by the name of the operation, the longest first."""
        return _totals((event.operation, event.seconds) for event in self.events)

    @property
    def by_line(self) -> dict[str, float]:
        """Seconds by source line, the longest first. A fused region is shared among its lines by their work."""
        shares = ((str(line), event.seconds * share) for event in self.events for line, share in event.lines.items())
        return _totals(shares)

    def table(self) -> str:
        """Both totals as text."""
        lines = []
        for title, totals in (("Operation", self.by_operation), ("Source", self.by_line)):
            width = max(map(len, (title, "unknown", *totals)))
            lines.append(f"{title:<{width}}  {'ms':>10}  {'share':>6}")
            lines += [
                f"{name or 'unknown':<{width}}  {1e3 * t:10.3f}  {t / self.seconds:6.1%}" for name, t in totals.items()
            ]
            lines.append("")
        return "\n".join([*lines, f"The call took {1e3 * self.seconds:.3f} ms in {len(self.events)} steps."])

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The events as Perfetto and chrome://tracing read them. They are also saved to `path`, if given."""
        events = [
            {"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": 1e6 * start, "dur": 1e6 * seconds}
            | {"args": {"source": ", ".join(map(str, lines))}}
            for name, start, seconds, lines, _ in self.events
        ]
        trace = {"traceEvents": events, "displayTimeUnit": "ms"}
        if path is not None:
            write_text(json.dumps(trace), path)
        return trace

    def cost_model(self) -> CostModel:
        """The cost model, scaled to predict what was measured. Passes that weigh costs read `workspace[CostModel]`."""
        priced = [(event.seconds, event.predicted) for event in self.events if event.predicted]
        if not priced:
            raise InputError("The profiled program does no work on ciphertexts, so it cannot calibrate their costs.")
        return DEFAULT_COSTS.scaled(sum(seconds for seconds, _ in priced) / sum(guess for _, guess in priced))

    def __repr__(self) -> str:
        return self.table()


def _totals(amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, seconds in amounts:
        totals[name] += seconds
    return dict(sorted(totals.items(), key=lambda entry: -entry[1]))


def profile(executable: Callable[..., Any], /, *arguments: object, **keywords: object) -> Profile:
    """Calls an executable, a compiled function or a server twice, and times each operation of the second call."""
    if not callable(executable):
        raise InputError(_NEEDED)
    predictions: dict[Operation, float | None] = {}
    timed: list[tuple[Operation, float, float]] = []

    def predicting(op: Operation, run: Any) -> Any:
        result = run()
        if op not in predictions:
            predictions[op] = _predict(op, run.func, run.args, result)
        return result

    def timing(op: Operation, run: Callable[[], Any]) -> Any:
        start, result = perf_counter(), run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        timed.append((op, start - origin, perf_counter() - start))
        return result

    with observing(predicting):
        executable(*arguments, **keywords)
    with observing(timing):
        origin = perf_counter()
        result = executable(*arguments, **keywords)
        seconds = perf_counter() - origin
    if not timed:
        raise InputError(_NEEDED)
    lines = {op: _lines(op) for op, _, _ in timed}
    events = (Event(operation_name(op), start, length, lines[op], predictions.get(op)) for op, start, length in timed)
    return Profile(tuple(events), seconds, result)


def _lines(op: Operation) -> dict[Source, float]:
    work: dict[Source, float] = defaultdict(float)
    for inner in op.regions[0].block.ops if isinstance(op, fusion.Region) else ():
        if not isinstance(inner, rns.Unpack | rns.Pack | rns.Restrict | rns.Constant | fusion.Yield):
            limbs = max(len(rns.basis_of(x)) for x in (*inner.operands, *inner.results))
            price = DEFAULT_COSTS.transform if isinstance(inner, fusion.CONVERSIONS) else DEFAULT_COSTS.product
            work[source_of(inner)] += limbs * price
    total = sum(work.values())
    return {line: amount / total for line, amount in work.items()} or {source_of(op): 1.0}


def _predict(op: Operation, step: Any, operands: tuple[Any, ...], result: Any) -> float | None:
    """Seconds by the default cost model: from a region's plan, or from running a `ckks` operation on states."""
    first = result[0] if isinstance(result, tuple) and result else result
    if not operands or not isinstance(first, Value):
        return None
    config: CkksConfig = first.config
    counter = CostCounter(config)
    if hasattr(step, "plan"):
        work = step.plan(*operands).work
        counter.transforms, counter.products, counter.calls = work.transforms, work.products, 1
        counter.transfers = work.interface_bytes / (8 * config.n)
    elif isinstance(op, Op) and op.spec in ckks.OPERATION_SPECS:
        given = operands[:1] if isinstance(op, KEYED) else operands
        prepare_on(counter, op, ExecutionContext(Program.empty(), {}))(
            *(x.state if isinstance(x, Value) else x for x in given)
        )
    else:
        return None
    return counter.seconds * max(1, torch.Size(first.batch_shape).numel())
