"""How much memory the process can still have, and `DeviceError` in place of every other way to run out of it.

A call that runs out of memory raises `DeviceError`. On Linux, keys, batches and buffers of 64 MB or more are compared
beforehand with what the machine, the container and the process's limits have left. The needs of `rl.build` cannot be
foreseen, so it lowers the process's `RLIMIT_DATA` to the available memory while it runs.
"""

import math
import os
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from ringloom.support.errors import DeviceError

P = ParamSpec("P")
T = TypeVar("T")

LARGE = 64 << 20
"""Bytes. Asking the system takes too long to do it for less."""
# For versions 2 and 1 of cgroups: the controller, its folder, the files of limit and use, and the entry of
# `memory.stat` for the part in use that the system can take back.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
# PyTorch has no exception class for the host's memory.
_TORCH_PHRASES = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
_ADVICE = "Free some, or use a smaller batch, example or ring."


def _numbers(path: str | Path) -> dict[str, int]:
    """The lines `name value` or `name: value kB` of one of Linux's tables."""
    rows = (line.replace(":", " ").split() for line in Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) * (1024 if row[-1] == "kB" else 1) for row in rows if row[1:] and row[1].isdigit()}


def _containers() -> Iterator[tuple[int, int]]:
    """The limit and the bytes in use, of each cgroup around this process that has a limit."""
    with suppress(OSError):
        paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, root, limit, use, reclaimable in _CGROUPS:
            own = Path(paths.get(controller, "/").lstrip("/"))
            for folder in (root / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):
                    most, used = (int((folder / name).read_text()) for name in (limit, use))
                    yield most, used - _numbers(folder / "memory.stat")[reclaimable]


def total() -> int:
    """The bytes of the machine, or of the container."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for limit, _ in _containers())])


def available() -> float:
    """The bytes that the machine, the container and the process's limits have left. Infinite where none says."""
    room: list[float] = [math.inf, *(limit - used for limit, used in _containers())]
    with suppress(OSError, KeyError):
        machine, process = _numbers("/proc/meminfo"), _numbers("/proc/self/status")
        room.append(machine["MemAvailable"] + machine["SwapFree"])
        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room.append(limit - process[used])
    return max(min(room), 0)


def require(nbytes: int, what: str) -> None:
    """Raises unless so much is available. The system would grant it anyway, and kill the process that then uses it."""
    if nbytes >= LARGE and nbytes > (left := available()):
        raise DeviceError(
            f"Out of memory: {what} would take {nbytes / 1e6:,.0f} MB, and {left / 1e6:,.0f} MB are left. {_ADVICE}"
        )


def _is_exhaustion(error: BaseException | None) -> bool:
    """Whether a failed allocation is the error or its cause."""
    if error is None:
        return False
    from_torch = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _TORCH_PHRASES)
    return from_torch or isinstance(error, MemoryError) or _is_exhaustion(error.__cause__ or error.__context__)


def reports_exhaustion(function: Callable[P, T]) -> Callable[P, T]:
    """The function, raising `DeviceError` where an allocation of Python, NumPy or PyTorch fails."""

    @wraps(function)
    def reporting(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if isinstance(error, DeviceError) or not _is_exhaustion(error):
                raise
            raise DeviceError(f"Out of memory in {function.__name__}. {_ADVICE}") from error

    return reporting


class _Ceiling:
    """Holds the process to the available memory while any thread is inside, so that an allocation past it fails.

    It is for work whose needs cannot be foreseen, which the system would otherwise end by killing the process.
    """

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._before: tuple[int, int] | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            if self._before is None:
                self._lower()
        try:
            yield
        finally:
            with self._lock:
                self._holders = max(self._holders - 1, 0)
                if not self._holders:
                    self.lift()

    def _lower(self) -> None:
        with suppress(OSError, KeyError, ValueError, OverflowError):
            before = resource.getrlimit(resource.RLIMIT_DATA)
            ceiling = _numbers("/proc/self/status")["VmData"] + int(available())
            if before[0] == resource.RLIM_INFINITY or ceiling < before[0]:
                resource.setrlimit(resource.RLIMIT_DATA, (ceiling, before[1]))
                self._before = before

    def lift(self) -> None:
        if self._before is not None:
            resource.setrlimit(resource.RLIMIT_DATA, self._before)
            self._before = None

    def reset_in_child(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self.lift()


within_available = _Ceiling()
os.register_at_fork(after_in_child=within_available.reset_in_child)
