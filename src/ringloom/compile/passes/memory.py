"""Orders operations so that few ciphertexts are alive at once."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig
from ringloom.ir import state_of, value_role
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.state import config_in
from ringloom.ir.analysis.weights import weight_values
from ringloom.ir.blocks import executed_blocks, inputs_of, pure_runs, reorder
from ringloom.ir.dialects.rns import PolynomialType, basis_of
from ringloom.ir.locations import describe
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter
from ringloom.support.ordering import postorder


@dataclass(frozen=True)
class ScheduleForMemoryPass(RewritePass):
    """Reorders operations to lower the peak of memory. It moves none across an operation with an effect.

    It takes the best of three orders: as written, each value just before its use, or freeing the most at each step. An
    executable returns each buffer to the pool at its last use, so that the next result of its size takes it.
    """

    name = "schedule-for-memory"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program, config = compilation.program, config_in(compilation.workspace)
        effects, weights = Effects(program), weight_values(program)
        for block in executed_blocks(program):
            for run, end in pure_runs(block, effects):
                graph = _Graph(run, lambda value: 0 if value in weights else _limbs(value, config))
                orders = {"as written": run, "on demand": graph.on_demand(), "freeing most": graph.freeing_most()}
                peaks = {name: graph.peak(order) for name, order in orders.items()}
                best = min(peaks, key=peaks.__getitem__)
                if orders[best] is run:
                    rewriter.kept()
                    continue
                reorder(orders[best], end)
                reason = f"the peak falls from {peaks['as written']} limbs to {peaks[best]}"
                rewriter.decisions.append(
                    DecisionRecord(f"the operations before {describe(end)}", best, tuple(orders), reason)
                )
                rewriter.changed()


def _limbs(value: SSAValue, config: CkksConfig | None) -> int:
    """The size of a value. One of open depth counts as fresh."""
    role, state = value_role(value), state_of(value)
    if isinstance(value.type, PolynomialType) and "basis" in state:
        return len(basis_of(value))
    if role not in ("encrypted", "plaintext"):
        return 0
    depth = state.get("depth", 0)
    limbs = len(config.basis(depth)) if config is not None and depth in config.depths else 1
    return limbs * int(state.get("components", 2 if role == "encrypted" else 1))


class _Graph:
    """The dependencies within one run. `size` has the results' sizes, and `kept` those that something later uses."""

    def __init__(self, ops: list[Operation], size: Callable[[SSAValue], int]) -> None:
        self.ops = ops
        self.size: dict[SSAValue, int] = {result: size(result) for op in ops for result in op.results}
        self.reads = {op: [x for x in dict.fromkeys(inputs_of(op)) if x in self.size] for op in ops}
        self.readers: dict[SSAValue, list[Operation]] = defaultdict(list)
        for op in ops:
            for value in self.reads[op]:
                self.readers[value].append(op)
        inside = {inner for op in ops for inner in op.walk()}
        self.kept = {x for x in self.size if any(use.operation not in inside for use in x.uses)}

    def peak(self, order: Sequence[Operation]) -> int:
        waiting = {x: len(self.readers[x]) for x in self.size}
        live = 0
        peak = 0
        for op in order:
            live += sum(self.size[x] for x in op.results)
            peak = max(peak, live)
            for value in self.reads[op]:
                waiting[value] -= 1
            live -= sum(self.size[x] for x in (*self.reads[op], *op.results) if not waiting[x] and x not in self.kept)
        return peak

    def on_demand(self) -> list[Operation]:
        """Depth first from the last results, the operand with the longest history first (Sethi and Ullman 1970)."""
        height: dict[object, int] = {}
        for op in self.ops:
            height[op] = 1 + max((height[x.owner] for x in self.reads[op]), default=0)

        def sources(op: Operation) -> list[Operation]:
            owners = [x.owner for x in self.reads[op] if isinstance(x.owner, Operation)]
            return sorted(owners, key=height.__getitem__, reverse=True)

        return postorder([op for op in self.ops if not any(self.readers[x] for x in op.results)], sources)

    def freeing_most(self) -> list[Operation]:
        """List scheduling by the growth of the live set, with ties going to the order on demand."""
        ranked = self.on_demand()
        rank = {op: index for index, op in enumerate(ranked)}
        missing = Counter({op: len(self.reads[op]) for op in self.ops})
        unread = {x: set(self.readers[x]) for x in self.size}

        def entry(op: Operation) -> tuple[int, int]:
            freed = sum(self.size[x] for x in self.reads[op] if len(unread[x]) == 1 and x not in self.kept)
            return min(sum(self.size[x] for x in op.results) - freed, 1), rank[op]

        ready = sorted(entry(op) for op in self.ops if not missing[op])
        order: dict[Operation, None] = {}
        while ready:
            if (op := ranked[heapq.heappop(ready)[1]]) in order:
                continue
            order[op] = None
            for value in self.reads[op]:
                unread[value].remove(op)
            missing.subtract(reader for x in op.results for reader in self.readers[x])
            changed = [*op.results, *(x for x in self.reads[op] if len(unread[x]) == 1)]
            for other in {reader for x in changed for reader in unread[x] if not missing[reader]}:
                heapq.heappush(ready, entry(other))
        return list(order)
