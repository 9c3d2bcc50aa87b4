"""The CPU as a device: launches linked plans, on as many threads as `torch.set_num_threads` allows."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

from ringloom.kernels.cpu import memory
from ringloom.kernels.cpu.compiler import load_function
from ringloom.kernels.cpu.drawing import LEAST_WORDS, aes_lanes
from ringloom.kernels.cpu.driver import DRIVER, STATE_WORDS
from ringloom.kernels.cpu.linker import TaskTables, permutation_table
from ringloom.kernels.cpu.ntt import NttSchedule
from ringloom.kernels.cpu.targets import TARGETS, Target, current_target
from ringloom.kernels.device import SharedPlan
from ringloom.kernels.plan import Plan
from ringloom.support import threads
from ringloom.support.arrays import Array, Place, address, cpu, strides

# Words of work that repay waking another thread: about 100 µs.
_WORDS_PER_THREAD = 1 << 20
# A batch returns to Python, which sees an interrupt, after about so many.
_WORDS_PER_CALL = 1 << 26
_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p)
_Driver = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 9)
_State = ctypes.c_int64 * STATE_WORDS
_local = threading.local()
_permutation_table = lru_cache(maxsize=1024)(permutation_table)


@cache
def _driver() -> Callable[..., None]:
    return _Driver(load_function(TARGETS["generic"], DRIVER))


class _LinkedPlan(SharedPlan):
    def __init__(self, make: Callable[[], Plan], device: "CpuDevice") -> None:
        self._tables = cache(lambda count: TaskTables(make(), device.target, device.schedule, count))
        plan = make()
        self._limit = device.most_threads
        self._arena_words = plan.arena.width
        self._bases = ctypes.c_int64 * (2 * (3 + len(plan.inputs) + len(plan.outputs)))
        per_word = sum(
            len(launch.rows) * (len(step.sources) or plan.log_n) for launch in plan.launches for step in launch.steps
        )
        self._work = max(per_word, 1) << plan.log_n
        self.most_threads = min(self._limit, 1 + self._work // _WORDS_PER_THREAD)

    def starter(self, count: int) -> Callable[[Sequence[Array]], Callable[[], None]]:
        return partial(self._job, self._tables(min(count, self.most_threads)), range(1))

    def __call__(self, arguments: Sequence[Array], batch: int) -> None:
        count = min(threads.allowed(), self._limit, 1 + batch * self._work // _WORDS_PER_THREAD)
        # Whole entries go to one thread each, with no waiting; those left over are shared limb by limb.
        whole = batch - batch % count
        step = max(min(whole // count, _WORDS_PER_CALL // self._work), 1)
        spans = [range(start, min(start + step, whole)) for start in range(0, whole, step)]
        threads.share(partial(self._run, arguments, 1), spans, count)
        for entry in range(whole, batch):
            self._run(arguments, min(count, self.most_threads), range(entry, entry + 1))

    def _run(self, arguments: Sequence[Array], count: int, entries: range) -> None:
        job = self._job(self._tables(count), entries, arguments)
        for _ in range(count - 1):
            threads.workers().submit(job)
        job()

    def _job(self, tables: TaskTables, entries: range, arguments: Sequence[Array]) -> Callable[[], None]:
        arena = memory.Lease(self._arena_words) if self._arena_words else None
        addresses = [0, tables.constants_address, arena.address if arena else 0, *map(address, arguments)]
        if entries.stop > 1:
            moves = [0, 0, 0, *(8 * strides(x)[0] if x.ndim == 4 else 0 for x in arguments)]
            addresses = [start + entries.start * move for start, move in zip(addresses, moves, strict=True)] + moves
        return partial(_drive, tables, self._bases(*addresses), _State(), len(entries), [arguments, arena])


def _drive(tables: TaskTables, bases: Sized, state: object, entries: int, held: list[object]) -> None:
    """The driver returns when every task has finished, so a thread that starts later finds nothing to do.

    Each thread holds the memory until then, in case an interrupt ends the call before another's share.
    """
    scratch = getattr(_local, "scratch", None)
    if scratch is None or scratch.words < tables.scratch_words:
        scratch = _local.scratch = memory.Lease(max(tables.scratch_words, 1 << 19))
    tasks = tables.tasks_address, len(tables.tasks)
    _driver()(*tasks, tables.n, bases, state, scratch.address, _YIELD, len(bases) // 2, entries)
    held.clear()


@dataclass(frozen=True)
class CpuDevice:
    target: Target
    schedule: NttSchedule = field(default_factory=NttSchedule)
    most_threads: int = sys.maxsize

    @property
    def torch_device(self) -> Place:
        return cpu()

    def empty(self, shape: Sequence[int]) -> Array:
        return memory.empty(shape)

    def permutation(self, log_n: int, galois: int) -> Array:
        return _permutation_table(self.target, log_n, galois)

    def drawing_lanes(self, log_n: int) -> int:
        return aes_lanes(self.target) if 1 << log_n >= LEAST_WORDS else 0

    def link(self, make: Callable[[], Plan]) -> _LinkedPlan:
        return _LinkedPlan(make, self)


def open_device(name: str) -> CpuDevice:
    return CpuDevice(current_target())
