"""The CPU as a device: launches linked plans, on as many threads as `torch.set_num_threads` allows."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

import torch

from ringloom.kernels.cpu import memory
from ringloom.kernels.cpu.compiler import load_function
from ringloom.kernels.cpu.driver import DRIVER, STATE_WORDS
from ringloom.kernels.cpu.linker import TaskTables, permutation_table
from ringloom.kernels.cpu.ntt import NttSchedule
from ringloom.kernels.cpu.targets import TARGETS, Target, current_target
from ringloom.kernels.plan import Plan

# Words of work that repay waking another thread: about 100 µs.
_WORDS_PER_THREAD = 1 << 20
_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p)
_Driver = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 7)
_State = ctypes.c_int64 * STATE_WORDS
_local = threading.local()
_permutation_table = lru_cache(maxsize=1024)(permutation_table)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ringloom")


# Threads do not survive a fork.
os.register_at_fork(after_in_child=_workers.cache_clear)


@cache
def _driver() -> Callable[..., None]:
    return _Driver(load_function(TARGETS["generic"], DRIVER))


class _LinkedPlan:
    def __init__(self, plan: Plan, device: "CpuDevice") -> None:
        self._tables = cache(partial(TaskTables, plan, device.target, device.schedule))
        self._most_threads = device.most_threads
        self._arena_words = plan.arena.width
        self._bases = ctypes.c_int64 * (3 + len(plan.inputs) + len(plan.outputs))
        per_word = sum(
            len(launch.rows) * (len(step.sources) or plan.log_n) for launch in plan.launches for step in launch.steps
        )
        self._work = per_word << plan.log_n

    def __call__(self, arguments: Sequence[torch.Tensor], batch: int) -> None:
        threads = min(torch.get_num_threads(), self._most_threads, 1 + batch * self._work // _WORDS_PER_THREAD)
        # Whole entries go to one thread each, with no waiting; those left over are shared limb by limb.
        whole = batch - batch % threads if threads > 1 else 0
        if whole:
            entries = iter(range(whole))
            futures = [_workers().submit(self._run, arguments, entries, 1) for _ in range(threads - 1)]
            try:
                self._run(arguments, entries, 1)
            finally:
                deque(entries, maxlen=0)  # after an interrupt, the workers stop too
                for future in futures:
                    if not future.cancel():
                        future.result()
        if whole < batch:
            self._run(arguments, range(whole, batch), min(threads, 1 + self._work // _WORDS_PER_THREAD))

    def _run(self, arguments: Sequence[torch.Tensor], entries: Iterable[int], threads: int) -> None:
        tables = self._tables(threads)
        arena = memory.Lease(self._arena_words) if self._arena_words else None
        fixed = (0, tables.constants_address, arena.address if arena else 0)
        for entry in entries:
            addresses = [x.data_ptr() + (8 * entry * x.stride(0) if entry and x.ndim == 4 else 0) for x in arguments]
            bases, state = self._bases(*fixed, *addresses), _State()
            # The driver returns when every task has finished, so a worker that starts later finds nothing to do.
            # Each worker holds the memory meanwhile, in case an interrupt ends this call before its own share.
            held: list[object] = [arguments, arena]
            for _ in range(threads - 1):
                _workers().submit(_drive, tables, bases, state, held)
            _drive(tables, bases, state, held)
            held.clear()


def _drive(tables: TaskTables, bases: object, state: object, _held: object) -> None:
    scratch = getattr(_local, "scratch", None)
    if scratch is None or scratch.words < tables.scratch_words:
        scratch = _local.scratch = memory.Lease(max(tables.scratch_words, 1 << 19))
    _driver()(tables.tasks_address, len(tables.tasks), tables.n, bases, state, scratch.address, _YIELD)


@dataclass(frozen=True)
class CpuDevice:
    target: Target
    schedule: NttSchedule = field(default_factory=NttSchedule)
    most_threads: int = sys.maxsize

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        return memory.empty(shape)

    def permutation(self, log_n: int, galois: int) -> torch.Tensor:
        return _permutation_table(self.target, log_n, galois)

    def link(self, plan: Plan) -> _LinkedPlan:
        return _LinkedPlan(plan, self)


def open_device(name: str) -> CpuDevice:
    return CpuDevice(current_target())
