"""Groups stores into kernel launches, orders those in phases, and lays out the memory between them."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from ringloom.kernels import language as lang
from ringloom.kernels.selection import Dot, KernelStep, Limb, Stage, Transform, select

# Temporaries start this many words past their neighbour's end, so that equal positions fall in different cache sets.
STAGGER = 72
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Store:
    """Writes `value` to one polynomial of a buffer, on each of `rows`."""

    buffer: lang.Buffer
    part: int
    rows: range
    value: lang.Expression


@dataclass(frozen=True)
class Launch:
    """One kernel, run on each of `rows` independently."""

    rows: range
    stages: tuple[Stage, ...]

    @property
    def steps(self) -> Iterator[KernelStep]:
        return (step for stage in self.stages for step in stage)

    @property
    def reads(self) -> set[Limb]:
        """The limbs that the kernel takes from memory: all that it reads and did not itself write."""
        sources = {x.location for step in self.steps for x in step.sources if isinstance(x.location, Limb)}
        return sources - self.writes

    @property
    def writes(self) -> set[Limb]:
        return {step.destination for step in self.steps if isinstance(step.destination, Limb)}


@dataclass(frozen=True)
class PlanWork:
    """What a plan does, in whole limbs: transforms, word-by-word products, and the reductions of sums of products."""

    transforms: int
    products: int
    reductions: int
    interface_bytes: int  # of inputs and outputs, each limb counted once


@dataclass(frozen=True, eq=False)
class Plan:
    """Launches that compute `outputs` from `inputs`. Those of one phase are independent of each other.

    `homes` gives each other buffer's place: a buffer that holds it (`arena`, or an output) and a word offset.
    """

    log_n: int
    moduli: tuple[int, ...]
    inputs: tuple[lang.Buffer | lang.Permutation, ...]
    outputs: tuple[lang.Buffer, ...]
    phases: tuple[tuple[Launch, ...], ...]
    arena: lang.Buffer
    homes: dict[lang.Buffer, tuple[lang.Buffer, int]]

    @property
    def launches(self) -> list[Launch]:
        return [launch for phase in self.phases for launch in phase]

    @property
    def temporaries(self) -> list[lang.Buffer]:
        return [buffer for buffer, (home, _) in self.homes.items() if home is self.arena]

    def address(self, limb: Limb) -> tuple[lang.Buffer, int, int]:
        """(buffer, offset, stride): on row r the limb starts offset + r·stride words into an argument or the arena."""
        buffer = limb.buffer
        home, offset = self.homes.get(buffer, (buffer, 0))
        offset += limb.part * buffer.part_stride - buffer.rows.start * buffer.row_stride
        if limb.row is None:
            return home, offset, buffer.row_stride
        return home, offset + limb.row * buffer.row_stride, 0

    @cached_property
    def work(self) -> PlanWork:
        transforms = products = reductions = 0
        touched: dict[tuple[lang.Buffer, int], int] = {}
        for launch in self.launches:
            for step in launch.steps:
                transforms += isinstance(step.instruction, Transform) * len(launch.rows)
                if isinstance(step.instruction, Dot):
                    count = sum(len(factors) == 2 for _, factors in step.instruction.terms)
                    products += count * len(launch.rows)
                    reductions += bool(count) * len(launch.rows)
            for limb in launch.reads | launch.writes:
                home, offset, stride = self.address(limb)
                if home is not self.arena:
                    touched.update(((home, offset + row * stride), limb.buffer.width) for row in launch.rows)
        return PlanWork(transforms, products, reductions, 8 * sum(touched.values()))


def make_plan(
    log_n: int,
    moduli: tuple[int, ...],
    inputs: Sequence[lang.Buffer | lang.Permutation],
    outputs: Sequence[lang.Buffer],
    stores: Sequence[Store],
) -> Plan:
    """Plans `stores`, in which a buffer's writers precede its readers. Stores that no output needs are dropped."""
    homes, stores = _forward_copies(stores, {*inputs, *outputs})
    nodes = _needed(stores, {*outputs, *homes})
    written: dict[lang.Buffer, int] = {}
    by_phase: dict[int, list[Store]] = defaultdict(list)
    for store in stores:
        if store in nodes:
            phase = 1 + max((written.get(buffer, -1) for buffer in _buffers(nodes[store])), default=-1)
            written[store.buffer] = max(phase, written.get(store.buffer, 0))
            by_phase[phase].append(store)
    phases = tuple(
        tuple(launch for bundle in _bundles(by_phase[phase], nodes) for launch in _launches(bundle, 1 << log_n))
        for phase in sorted(by_phase)
    )
    offsets, words = _linear_scan(phases, {*inputs, *outputs, *homes})
    arena = lang.Buffer.dense(1, range(1), words)
    homes.update((buffer, (arena, offset)) for buffer, offset in offsets.items())
    return Plan(log_n, moduli, tuple(inputs), tuple(outputs), phases, arena, homes)


def _buffers(nodes: Iterable[lang.Expression]) -> set[lang.Buffer]:
    return {node.buffer for node in nodes if isinstance(node, lang.Load | lang.Word)}


def _forward_copies(
    stores: Sequence[Store], arguments: set[lang.Buffer | lang.Permutation]
) -> tuple[dict[lang.Buffer, tuple[lang.Buffer, int]], list[Store]]:
    """Moves a temporary into the output that would be a copy of it."""
    homes: dict[lang.Buffer, tuple[lang.Buffer, int]] = {}
    kept = []
    for store in stores:
        source = store.value.buffer if isinstance(store.value, lang.Load) else None
        if (
            source is not None
            and store.buffer in arguments
            and source not in arguments
            and source not in homes
            and (source.parts, source.rows, source.rows) == (1, store.rows, store.buffer.rows)
        ):
            homes[source] = (store.buffer, store.part * store.buffer.part_stride)
        else:
            kept.append(store)
    return homes, kept


def _needed(stores: Sequence[Store], live: set[lang.Buffer]) -> dict[Store, list[lang.Expression]]:
    """The nodes of each store that the `live` buffers depend on."""
    nodes = {}
    for store in reversed(stores):
        if store.buffer in live:
            nodes[store] = lang.postorder([store.value])
            live |= _buffers(nodes[store])
    return nodes


def _bundles(stores: list[Store], nodes: dict[Store, list[lang.Expression]]) -> Iterable[list[Store]]:
    """Stores that share work or a load belong to one kernel."""
    parent = {store: store for store in stores}

    def find(store: Store) -> Store:
        while parent[store] is not store:
            parent[store] = parent[parent[store]]
            store = parent[store]
        return store

    first_user: dict[lang.Expression, Store] = {}
    for store in stores:
        for node in nodes[store]:
            if not isinstance(node, lang.Constant):
                parent[find(first_user.setdefault(node, store))] = find(store)
    bundles = defaultdict(list)
    for store in stores:
        bundles[find(store)].append(store)
    return bundles.values()


def _launches(stores: list[Store], n: int) -> Iterator[Launch]:
    for start, stop in pairwise(sorted({edge for store in stores for edge in (store.rows.start, store.rows.stop)})):
        if active := [(Limb(store.buffer, store.part), store.value) for store in stores if start in store.rows]:
            yield Launch(range(start, stop), select(active, n))


def _linear_scan(
    phases: Sequence[Sequence[Launch]], placed: set[lang.Buffer | lang.Permutation]
) -> tuple[dict[lang.Buffer, int], int]:
    """Gives each temporary an offset that is free from its first phase to its last; also the total."""
    lifetimes: dict[lang.Buffer, tuple[int, int]] = {}
    for index, phase in enumerate(phases):
        for step in (step for launch in phase for step in launch.steps):
            for location in step.locations:
                if isinstance(location, Limb) and location.buffer not in placed:
                    lifetimes[location.buffer] = (lifetimes.get(location.buffer, (index,))[0], index)
    return first_fit(
        {buffer: (buffer.parts * buffer.part_stride + STAGGER, *life) for buffer, life in lifetimes.items()}
    )


def first_fit(lives: Mapping[T, tuple[int, int, int]]) -> tuple[dict[T, int], int]:
    """The lowest free offset for each (size, first, last), taken in order of `first`; also the total size."""
    offsets, total = {}, 0
    active: list[tuple[int, int, int]] = []  # start, end, last
    for owner, (size, first, last) in lives.items():
        active, offset = [interval for interval in active if interval[2] >= first], 0
        for start, end, _ in active:
            if offset + size <= start:
                break
            offset = end
        insort(active, (offset, offset + size, last))
        offsets[owner], total = offset, max(total, offset + size)
    return offsets, total
