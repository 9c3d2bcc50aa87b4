"""Places the operations of a block on ranks, in supersteps of transfers and then work (Valiant 1990).

A value is on one rank or on all. Chains of operations become tasks, and the tasks of one level are either spread over
the ranks or repeated on all, whichever costs less. So the ciphertexts of a large tensor, and independent bootstraps,
go their own ways and stay there until something needs them together. A linear transform that repays its transfers
is divided by its diagonals instead. Every rank works out the same schedule, so all transfers have one global order,
and blocking ones cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.distribution.prices import Prices
from ringloom.compile.distribution.shares import Share, candidate_splits
from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.rewriting import is_terminator
from ringloom.ir.types import is_encrypted


@dataclass(frozen=True)
class Run:
    """An operation on `rank`, or on every rank when that is None."""

    op: Operation
    rank: int | None


@dataclass(frozen=True)
class Move:
    """A copy of a value from `source` to `target`, or to every rank when that is None."""

    value: SSAValue
    source: int
    target: int | None


@dataclass(frozen=True)
class Divide:
    """A linear transform of which rank i computes `shares[i]`."""

    op: Operation
    shares: Sequence[Share]

    def contributors(self, output: int) -> list[int]:
        return [rank for rank, share in enumerate(self.shares) if output in share.outputs]


Action = Run | Move | Divide


@dataclass
class Schedule:
    """The actions of each block in order, and the estimated time of the outermost.

    An operation without an action is public: any rank does it by itself, if and when it needs the result.
    """

    actions: dict[Block, list[Action]] = field(default_factory=dict)
    seconds: float = 0.0

    def outline(self) -> Iterator[object]:
        """Plain data that differs between two schedules of one program."""
        for action in (action for actions in self.actions.values() for action in actions):
            match action:
                case Run(op, rank):
                    yield op.name, rank
                case Move(_, source, target):
                    yield source, target
                case Divide(_, shares):
                    yield from (share.terms for share in shares)


def schedule(block: Block, prices: Prices, effects: Effects) -> Schedule:
    """The block's arguments start on every rank, and so do its results end."""
    result = Schedule()
    result.seconds = _Scheduler(block, prices, effects, result).run()
    return result


@dataclass(eq=False)
class _Task:
    level: int
    ops: list[Operation]
    divide: Divide | None = None

    @property
    def operands(self) -> list[SSAValue]:
        own = {result for op in self.ops for result in op.results}
        return [x for x in _encrypted(x for op in self.ops for x in op.operands) if x not in own]

    @property
    def escaping(self) -> list[SSAValue]:
        own = set(self.ops)
        return [x for op in self.ops for x in op.results if any(use.operation not in own for use in x.uses)]


def _encrypted(values: Iterable[SSAValue]) -> list[SSAValue]:
    return list(dict.fromkeys(filter(is_encrypted, values)))


class _Scheduler:
    def __init__(self, block: Block, prices: Prices, effects: Effects, result: Schedule) -> None:
        self._block, self._prices, self._effects, self._result = block, prices, effects, result
        self._actions = result.actions[block] = []
        self._holders: dict[SSAValue, list[int]] = {}  # of the values that are not on every rank
        self._seconds = 0.0

    def run(self) -> float:
        segment: list[Operation] = []
        for op in self._block.ops:
            plain = not op.regions and not is_terminator(op) and self._effects.is_movable(op)
            if plain and not _encrypted((*op.operands, *op.results)):
                continue
            if plain and all(map(is_encrypted, op.results)):
                segment.append(op)
            else:
                self._place_segment(segment)
                self._place_barrier(op)
                segment = []
        return self._seconds

    def _place_barrier(self, op: Operation) -> None:
        """Control flow, effects and returns happen on every rank, in their own order."""
        self._commit(self._moves(_encrypted(x for inner in op.walk() for x in inner.operands), None))
        self._actions.append(Run(op, None))
        inner = sum(_Scheduler(block, self._prices, self._effects, self._result).run() for block in blocks_of(op))
        self._seconds += inner * self._prices.rounds(op) if op.regions else self._prices.operation(op)

    def _place_segment(self, ops: Sequence[Operation]) -> None:
        levels: dict[int, list[_Task]] = defaultdict(list)
        for task in self._tasks(ops):
            levels[task.level].append(task)
        for level in sorted(levels):
            if whole := [task for task in levels[level] if task.divide is None]:
                self._place_tasks(whole)
            for divide in (task.divide for task in levels[level] if task.divide):
                self._place_divided(divide)

    def _tasks(self, ops: Sequence[Operation]) -> list[_Task]:
        """An operation extends the one task that it waits for, unless that task's work fans out there."""
        task_of: dict[object, _Task] = {}
        for op in ops:
            earlier = list(dict.fromkeys(task_of[x.owner] for x in op.operands if x.owner in task_of))
            level = max((task.level for task in earlier), default=-1)
            latest = [task for task in earlier if task.level == level]
            divide = self._best_division(op)
            if divide is None and len(latest) == 1 and latest[0].divide is None and _feeds_only(latest[0], op):
                task_of[op] = latest[0]
                latest[0].ops.append(op)
            else:
                task_of[op] = _Task(level + 1, [op], divide)
        return list(dict.fromkeys(task_of.values()))

    # Transfers

    def _moves(self, values: Iterable[SSAValue], rank: int | None) -> list[Move]:
        """What brings values to one rank, or to all."""
        holders = ((x, self._holders[x]) for x in values if x in self._holders)
        return [Move(x, ranks[0], rank) for x, ranks in holders if rank not in ranks]

    def _price(self, moves: Iterable[Move]) -> float:
        prices = self._prices
        return sum(prices.broadcast(move.value) if move.target is None else prices.send(move.value) for move in moves)

    def _commit(self, moves: Sequence[Move]) -> None:
        self._seconds += self._price(moves)
        self._actions += moves
        for move in moves:
            if move.target is not None:
                self._holders[move.value].append(move.target)
            if move.target is None or len(self._holders[move.value]) == self._prices.ranks:
                del self._holders[move.value]

    def _cheapest_moves(self, needs: Iterable[tuple[SSAValue, int]]) -> list[Move]:
        """For each value, sends to the ranks that need it, or one broadcast."""
        sends: dict[SSAValue, list[Move]] = defaultdict(list)
        for value, rank in dict.fromkeys(needs):
            sends[value] += self._moves([value], rank)
        return [move for x, moves in sends.items() for move in min(moves, self._moves([x], None), key=self._price)]

    # Whole operations

    def _place_tasks(self, tasks: Sequence[_Task]) -> None:
        prices, loads = self._prices, [0.0] * self._prices.ranks
        work = {task: sum(map(prices.operation, task.ops)) for task in tasks}
        placed: dict[_Task, int] = {}
        for task in sorted(tasks, key=lambda task: -work[task]):
            operands = task.operands
            finish = [load + self._price(self._moves(operands, rank)) for rank, load in enumerate(loads)]
            placed[task] = finish.index(min(finish))
            loads[placed[task]] += work[task]
        spread = self._cheapest_moves((x, placed[task]) for task in tasks for x in task.operands)
        repeated = self._moves(_encrypted(x for task in tasks for x in task.operands), None)
        # Whatever is spread has to come back together at some time.
        gathering = sum(prices.broadcast(x) for task in tasks for x in task.escaping)
        if self._price(repeated) + sum(work.values()) <= self._price(spread) + max(loads) + gathering:
            self._commit(repeated)
            self._actions += [Run(op, None) for task in tasks for op in task.ops]
            self._seconds += sum(work.values())
            return
        self._commit(spread)
        for task in tasks:
            self._actions += [Run(op, placed[task]) for op in task.ops]
            self._holders.update((x, [placed[task]]) for op in task.ops for x in op.results)
        self._seconds += max(loads)

    # Divided transforms

    def _best_division(self, op: Operation) -> Divide | None:
        if (matrix := self._prices.matrix(op)) is None:
            return None
        best, least = None, self._prices.operation(op)
        for shares in candidate_splits(matrix, self._prices.ranks, self._prices.config.slots):
            divide = Divide(op, shares)
            gathering = sum(map(self._prices.broadcast, self._exclusive_results(divide)))
            if (seconds := self._divided_seconds(divide) + gathering) < least:
                best, least = divide, seconds
        return best

    @staticmethod
    def _exclusive_results(divide: Divide) -> dict[SSAValue, list[int]]:
        contributors = {x: divide.contributors(index) for index, x in enumerate(divide.op.results)}
        return {x: ranks for x, ranks in contributors.items() if len(ranks) == 1}

    def _divided_seconds(self, divide: Divide) -> float:
        op, prices = divide.op, self._prices
        # Partial sums travel before their rescale, so they have the size of an operand.
        sums = (len(op.results) - len(self._exclusive_results(divide))) * prices.all_reduce(op.operands[0])
        return max(prices.transform(op, share.outline) for share in divide.shares) + sums

    def _place_divided(self, divide: Divide) -> None:
        needs = ((divide.op.operands[i], rank) for rank, share in enumerate(divide.shares) for i in share.inputs)
        self._commit(self._cheapest_moves(needs))
        self._actions.append(divide)
        self._holders.update(self._exclusive_results(divide))
        self._seconds += self._divided_seconds(divide)


def _feeds_only(task: _Task, op: Operation) -> bool:
    return all(use.operation is op for result in task.ops[-1].results for use in result.uses)
