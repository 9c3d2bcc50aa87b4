"""The queue of jobs and its workers.

A job that ends while its request is still open is answered there, and never touches the disk. Any other is published
in the state folder, where every replica can follow it, fetch its result or cancel it. All but `_take_turn` and
what it calls runs on the event loop.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from ringloom.service import refusals
from ringloom.service.budget import SPOOL_BYTES
from ringloom.service.computing import Computer
from ringloom.service.folder import StateFolder, new_id
from ringloom.service.monitoring import Metrics
from ringloom.service.refusals import Refusal
from ringloom.storage import Contents
from ringloom.support import threads
from ringloom.support.progress import listening

T = TypeVar("T")
# Seconds between two updates of a published status, and between two looks at one of another replica.
_UPDATE_SECONDS = 0.25
_POLL_SECONDS = 0.05

Outcome = bytes | Path | Refusal
"""A small result, the draft of a large one, or the reason why there is none."""


class Turns(Generic[T]):
    """A queue in which owners take turns, so that one with many jobs does not make the others wait for them all.

    The entries of one owner keep their order. Any thread may use it.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, deque[T]] = {}
        self._lock = threading.Lock()

    def put(self, owner: str, entry: T) -> None:
        with self._lock:
            self._waiting.setdefault(owner, deque()).append(entry)

    def take(self) -> T:
        """The oldest entry of the first owner in line, who then goes to the back. There has to be one."""
        with self._lock:
            owner = next(iter(self._waiting))
            entries = self._waiting.pop(owner)
            entry = entries.popleft()
            if entries:
                self._waiting[owner] = entries
            return entry


@dataclass(eq=False)
class Job:
    owner: str
    keys: str
    request: BinaryIO
    id: str = field(default_factory=new_id)
    state: str = "queued"
    progress: float = 0.0
    cancellation: Refusal | None = None

    @property
    def name(self) -> str:
        return f"{self.owner}-{self.id}"

    def status(self) -> dict[str, Any]:
        return {"id": self.id, "state": self.state, "progress": self.progress}


class Jobs:
    """The queue and its workers. Each job takes `each` threads, or without that number its share of the process's.

    If the queue `is_shared` among owners, each may have only as many jobs waiting as there are free places.
    """

    def __init__(
        self,
        computer: Computer,
        folder: StateFolder,
        metrics: Metrics,
        workers: int,
        queue: int,
        each: int | None,
        is_shared: bool,
    ) -> None:
        self._computer, self._folder, self._metrics = computer, folder, metrics
        self._workers, self._places = workers, workers + queue
        self._threads, self._all_threads = each, threads.allowed()
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="job")
        self._active: dict[Job, Future[Outcome]] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._turns: Turns[tuple[Job, Future[Outcome]]] = Turns()
        self._arriving: list[str] = []
        self._is_shared, self._typical_seconds = is_shared, 1.0
        self.is_stopping = False

    def count(self, state: str) -> int:
        return sum(job.state == state for job in list(self._active))

    @contextmanager
    def place(self, owner: str) -> Iterator[None]:
        """Holds a place in the queue while a request's body arrives."""
        if self.is_stopping:
            raise refusals.stopping()
        if not self._has_place(owner):
            seconds = math.ceil(self._typical_seconds / self._workers)
            raise Refusal(429, "busy", "The queue is full. Try again later.", {"Retry-After": str(seconds)})
        self._arriving.append(owner)
        try:
            yield
        finally:
            self._arriving.remove(owner)

    def _has_place(self, owner: str) -> bool:
        owners = [job.owner for job in self._active] + self._arriving
        waiting = min(owners.count(owner), max(len(owners) - self._workers, 0))
        return self._places - len(owners) > (waiting if self._is_shared else 0)

    async def run(self, job: Job, wait: float) -> bytes | None:
        """The result, if it is small and comes within `wait` seconds. Otherwise the job is published."""
        if self.is_stopping:
            job.request.close()
            raise refusals.stopping()
        future = self._active[job] = Future()
        self._turns.put(job.owner, (job, future))
        self._pool.submit(self._take_turn)
        ended = asyncio.wrap_future(future)
        ended.add_done_callback(lambda _: self._retire(job))
        if wait:
            await asyncio.wait([ended], timeout=wait)
        if wait and ended.done() and not isinstance(outcome := _outcome(job, ended), Path):
            if isinstance(outcome, Refusal):
                raise outcome
            return outcome
        try:
            self._folder.add_job(job.name, job.status())
        except OSError as error:
            self._cancel(job, refusals.refusal_for(error))
            raise
        finally:
            self._followers[job.name] = asyncio.create_task(self._follow(job, ended))
        return None

    async def status(self, name: str, wait: float) -> dict[str, Any]:
        """The status of a published job of any replica: as soon as the job has ended, or else after `wait` seconds."""
        deadline = time.monotonic() + wait
        while (status := self._folder.job_status(name))["state"] in ("queued", "running"):
            if (left := deadline - time.monotonic()) <= 0:
                break
            if follower := self._followers.get(name):
                await asyncio.wait([follower], timeout=min(left, _UPDATE_SECONDS))
            else:
                await asyncio.sleep(min(left, _POLL_SECONDS))
        return status

    async def stop(self, grace: float) -> None:
        """Running jobs get `grace` seconds. The clients of all others are told to send them again."""
        self.is_stopping = True
        deadline = time.monotonic() + grace
        while self._active or self._followers:
            for job in list(self._active):
                if job.state == "queued" or time.monotonic() >= deadline:
                    self._cancel(job, refusals.lost())
            await asyncio.sleep(_POLL_SECONDS)
        self._pool.shutdown()

    def _cancel(self, job: Job, reason: Refusal) -> None:
        """Cancels a job. One that is running ends at its next step."""
        job.cancellation = job.cancellation or reason
        if future := self._active.get(job):
            future.cancel()

    def _retire(self, job: Job) -> None:
        del self._active[job]
        job.request.close()

    async def _follow(self, job: Job, ended: "asyncio.Future[Outcome]") -> None:
        """Keeps the published status current, and stores the outcome."""
        try:
            while not (await asyncio.wait([ended], timeout=_UPDATE_SECONDS))[0]:
                with suppress(OSError):
                    if not self._folder.update_job(job.name, job.status()):
                        self._cancel(job, refusals.no_job())
            self._store(job, _outcome(job, ended))
        except OSError as error:
            refusals.refusal_for(error)
            # Its client must not wait for a status that will never change.
            with suppress(Refusal, OSError):
                self._folder.delete_job(job.name)
        finally:
            del self._followers[job.name]

    def _store(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Refusal):
            error = {"status": outcome.status, "code": outcome.code, "detail": outcome.detail}
            self._folder.update_job(job.name, {**job.status(), "state": "failed", "error": error})
            return
        with self._folder.draft() as draft:
            if isinstance(outcome, bytes):
                draft.write_bytes(outcome)
            else:
                outcome.replace(draft)
            self._folder.update_job(job.name, {**job.status(), "state": "done", "progress": 1.0}, draft)

    def _take_turn(self) -> None:
        """Runs once for each job, though not in the order of their arrival."""
        job, future = self._turns.take()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._work(job))
            except BaseException as error:
                future.set_exception(error)

    def _work(self, job: Job) -> Outcome:
        def hear(description: str, share: float) -> None:
            if job.cancellation is not None:
                raise job.cancellation
            if description == "Running":
                job.progress = share
            running = min(len(self._active), self._workers)
            threads.allow(self._threads or max(self._all_threads // max(running, 1), 1))

        job.state, started = "running", time.monotonic()
        try:
            with listening(hear):
                hear("Starting", 0)
                outcome = self._written(self._computer.answer(job.keys, job.request))
        except Exception as error:
            # A new refusal is returned, as a traceback would keep the job's ciphertexts and keys alive.
            cause = refusals.refusal_for(error)
            cause.__traceback__ = None
            self._metrics.jobs.labels("cancelled" if job.cancellation else "failed").inc()
            return Refusal(cause.status, cause.code, cause.detail)
        self._typical_seconds = time.monotonic() - started
        self._metrics.jobs.labels("done").inc()
        self._metrics.job_seconds.observe(self._typical_seconds)
        return outcome

    def _written(self, result: Contents) -> bytes | Path:
        if result.size <= SPOOL_BYTES:
            return b"".join(result.pieces())
        with self._folder.draft() as draft:
            with draft.open("xb") as file:
                result.write(file)
            return draft.rename(draft.with_suffix(".result"))


def _outcome(job: Job, ended: "asyncio.Future[Outcome]") -> Outcome:
    return (job.cancellation or refusals.lost()) if ended.cancelled() else ended.result()
