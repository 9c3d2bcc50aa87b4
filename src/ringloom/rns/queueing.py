"""Runs the kernels of a long computation out of order, while its Python runs ahead of them.

Two cores do more with a kernel each than with half the limbs of one, which they have to pass back and forth. So a call
waits in a queue until its operands are there, and a free thread starts the oldest such call. A thread with none to
start joins one that is running. The caller's thread is one of them, whenever it is far enough ahead or needs a result.

Results get their memory only when their call starts. So the queue costs the memory of what has run out of turn, and of
the operands that the caller has made for calls to come. It keeps each of the two under half of its bytes.
"""

import heapq
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakSet, ref

from ringloom.kernels.cpu import memory
from ringloom.kernels.device import SharedPlan
from ringloom.kernels.language import Buffer
from ringloom.rns.tracing import Promised, Residues
from ringloom.support import threads
from ringloom.support.arrays import Array, Place
from ringloom.support.errors import DeviceError

# The calls of a few bootstraps, so that the next one can run beside the oldest.
_MOST_CALLS = 256

current_queue: ContextVar["KernelQueue | None"] = ContextVar("queue", default=None)
# An operand that a call has had before, such as a key, is in memory whether or not another call waits for it.
_resident: WeakSet[Residues] = WeakSet()


@dataclass(eq=False)
class _Call:
    """It awaits so many `missing` calls, and keeps `held` bytes of operands in memory."""

    queue: "KernelQueue"
    number: int
    start: Callable[[Sequence[Array]], Callable[[], None]]
    most_threads: int
    operands: list[Residues | Array]
    results: list["_Pending"] = field(default_factory=list)
    followers: list["_Call"] = field(default_factory=list)
    missing: int = 0
    held: int = 0
    threads: int = 0
    job: Callable[[], None] | None = None


class _Pending(Promised):
    """A result of a `call`, which is None once that has run. Reading its data waits for that."""

    call: _Call | None

    @property
    def data(self) -> Array:
        if (call := self.call) is not None:
            call.queue.finish(call)
            if self.call is not None:
                raise DeviceError("This value was never computed, as the call that it belongs to was stopped.")
        return self.__dict__["data"]

    @property
    def nbytes(self) -> int:
        return 8 * math.prod(self.shape)


class KernelQueue:
    def __init__(self, nbytes: int, team: threads.Team) -> None:
        self._room, self._lock, self._team = nbytes // 2, threading.Lock(), team
        self._open: dict[int, _Call] = {}
        self._ready: list[int] = []
        self._running: list[_Call] = []
        self._early: list[tuple[int, ref[_Pending]]] = []
        self._count = self._held = self._threads = 0

    def submit(
        self, plan: SharedPlan, operands: list[Residues | Array], buffers: Sequence[Buffer], device: Place
    ) -> list[Residues]:
        self._threads = threads.in_all()
        call = _Call(self, self._count, plan.starter(self._threads), plan.most_threads, operands)
        call.results = results = [_Pending(each, device, call=call) for each in buffers]
        for x in operands:
            is_own = isinstance(x, _Pending) and ((earlier := x.call) is None or earlier.queue is self)
            if isinstance(x, Residues) and not is_own and x not in _resident:
                call.held += x.data.nbytes
                _resident.add(x)
        with self._lock:
            for earlier in {x.call for x in operands if isinstance(x, _Pending) and x.call is not None}:
                earlier.followers.append(call)
                call.missing += 1
            self._open[call.number] = call
            self._count, self._held = self._count + 1, self._held + call.held
            if not call.missing:
                heapq.heappush(self._ready, call.number)
            self._recruit()
        while len(self._open) > _MOST_CALLS or self._held > self._room:
            self._work(must=True)
        return list(results)

    def finish(self, call: _Call | None = None) -> None:
        """Works until that call has run, or else all."""
        while self._open if call is None else call.number in self._open:
            self._work(must=True, wanted=call)

    def close(self) -> None:
        """Drops the calls that have not started."""
        with self._lock:
            for call in self._open.values():
                call.operands, call.results, call.followers = [], [], []
            self._open, self._ready, self._running = {}, [], []

    def _work(self, must: bool = False, wanted: _Call | None = None) -> bool:
        """Starts or joins a call, and says whether there was one. One that has threads enough is joined if need be."""
        with self._lock:
            if wanted is not None and wanted.number in self._ready:
                call = self._started(wanted)
            elif wanted in self._running:
                call = wanted
            elif self._may_start():
                call = self._started(self._open[self._ready[0]])
            elif joinable := [each for each in self._running if must or each.threads < each.most_threads]:
                call = min(joinable, key=lambda each: (each.threads, each.number))
            else:
                return False
            assert call is not None and call.job is not None
            job, call.threads = call.job, call.threads + 1
            self._recruit()
        job()
        with self._lock:
            if call in self._running:
                self._end(call)
        return True

    def _may_start(self) -> bool:
        if not self._ready:
            return False
        oldest, call = next(iter(self._open)), self._open[self._ready[0]]
        self._early = [(number, x) for number, x in self._early if number > oldest and x() is not None]
        alive = filter(None, (x() for _, x in self._early))
        return call.number == oldest or sum(x.nbytes for x in (*alive, *call.results)) <= self._room

    def _started(self, call: _Call) -> _Call:
        """Nothing changes if there is no memory for it."""
        outputs = [memory.empty(x.shape) for x in call.results]
        call.job = call.start([*(x.data if isinstance(x, Residues) else x for x in call.operands), *outputs])
        for x, data in zip(call.results, outputs, strict=True):
            x.__dict__["data"] = data
            self._early.append((call.number, ref(x)))
        self._ready.remove(call.number)
        heapq.heapify(self._ready)
        self._running.append(call)
        return call

    def _end(self, call: _Call) -> None:
        for x in call.results:
            x.__dict__["call"] = None
        for later in call.followers:
            later.missing -= 1
            if not later.missing:
                heapq.heappush(self._ready, later.number)
        self._running.remove(call)
        del self._open[call.number]
        self._held -= call.held
        call.operands, call.results, call.followers, call.job = [], [], [], None

    def _recruit(self) -> None:
        places = len(self._ready) + sum(max(each.most_threads - each.threads, 0) for each in self._running)
        for _ in range(min(places, self._threads - 1 - self._team.helpers)):
            self._team.helpers += 1
            threads.workers().submit(self._help)

    def _help(self) -> None:
        try:
            # The caller comes to the same call in turn, and reports the error if it is still there.
            with suppress(DeviceError):
                while self._team.helpers < self._threads and self._work():
                    pass
        finally:
            with self._lock:
                self._team.helpers -= 1


@contextmanager
def queueing(nbytes: int) -> Iterator[None]:
    """This thread's calls of CPU kernels go through a queue of so many bytes meanwhile. All have run at the end."""
    token = current_queue.set(queue := KernelQueue(nbytes, team := threads.Team()))
    try:
        with threads.leading(team):
            yield
            queue.finish()
    finally:
        queue.close()
        current_queue.reset(token)
