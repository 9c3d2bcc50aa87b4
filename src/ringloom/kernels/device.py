"""What a device offers, and how one is chosen by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Protocol

from ringloom.kernels.plan import Plan
from ringloom.support.arrays import Array, Place
from ringloom.support.errors import DeviceError

_RUNTIMES = {"cpu": "ringloom.kernels.cpu.runtime", "cuda": "ringloom.kernels.gpu.runtime"}


class LinkedPlan(Protocol):
    def __call__(self, arguments: Sequence[Array], batch: int) -> None:
        """Runs the plan on its inputs followed by its outputs, once for each of `batch` entries.

        An argument with four axes has its entries along the first; any other serves every entry.
        """


class SharedPlan(ABC):
    """A linked plan that threads of the host run. Its work repays up to `most_threads`."""

    most_threads: int

    @abstractmethod
    def starter(self, count: int) -> Callable[[Sequence[Array]], Callable[[], None]]:
        """From the arguments of one entry to a job for `count` threads. Each that calls it returns when all is done."""


class Device(Protocol):
    """Memory and kernels in one place. Equal devices run the same code."""

    def __hash__(self) -> int: ...

    @property
    def torch_device(self) -> Place: ...

    def empty(self, shape: Sequence[int]) -> Array:
        """An int64 tensor with undefined contents."""

    def permutation(self, log_n: int, galois: int) -> Array:
        """The argument that a `Permutation` takes for X → X^galois."""

    def drawing_lanes(self, log_n: int) -> int:
        """The words of a `Uniform` that one instruction works on, or 0 if no plan in such a ring may have one."""

    def link(self, make: Callable[[], Plan]) -> LinkedPlan:
        """A plan is thousands of objects, so a device does not hold it, and calls `make` whenever it needs it."""


def open_device(name: Place) -> Device:
    """The device "cpu", "cuda" or "cuda:INDEX"."""
    runtime = _RUNTIMES.get(str(name).partition(":")[0])
    if runtime is None:
        raise DeviceError(f"There is no device {str(name)!r}. Use 'cpu' or 'cuda'.")
    device: Device = import_module(runtime).open_device(str(name))
    return device
