"""A CUDA GPU as a device, and Triton's interpreter as its stand-in on a machine without one."""

import importlib.util
import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from ringloom.kernels import tables
from ringloom.kernels.gpu import graphs, linker, recording
from ringloom.kernels.gpu.kernel import INTERPRETER_TILING, Kernel, Tiling
from ringloom.kernels.gpu.linker import WORKSPACE, GridLaunch, LaunchTables
from ringloom.kernels.plan import Plan
from ringloom.support.bits import ceil_log2
from ringloom.support.errors import DeviceError

# A batch runs in pieces whose workspace and table stay within this many words: 1 GiB.
_PIECE_WORDS = 1 << 27
_MIN_CAPABILITY = (8, 0)
_interpreter_lock = threading.Lock()


@lru_cache(maxsize=1024)
def _permutation(device: torch.device, log_n: int, galois: int) -> torch.Tensor:
    return torch.from_numpy(tables.automorphism_indices(log_n, galois).astype(np.int32)).to(device)


class TritonDevice(ABC):
    """All that a GPU and the interpreter share, which is everything but how a kernel starts."""

    tiling: Tiling

    @property
    @abstractmethod
    def torch_device(self) -> torch.device: ...

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        try:
            return torch.empty(tuple(shape), dtype=torch.int64, device=self.torch_device)
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                f"{self.torch_device} is out of memory. Use a smaller batch, more ranks or device='cpu'. {error}"
            ) from error

    def permutation(self, log_n: int, galois: int) -> torch.Tensor:
        return _permutation(self.torch_device, log_n, galois)

    def drawing_lanes(self, log_n: int) -> int:
        return 0

    def link(self, make: Callable[[], Plan]) -> "_LinkedPlan":
        return _LinkedPlan(self, linker.link(make(), self.tiling, self.torch_device))

    def record(
        self, function: recording.Function, inputs: Sequence[torch.Tensor]
    ) -> tuple[Sequence[torch.Tensor], recording.Function | None]:
        """`function(inputs)`, and one graph that does the same for any inputs of their shapes and strides.

        There is no graph if the function does anything with its inputs but run plans on views of them.
        """
        results, merged = recording.record(function, inputs)
        if merged is None:
            return results, None
        linked = _LinkedPlan(self, merged.tables)

        def replay(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            outputs = [self.empty((words,)) for words in merged.output_words]
            linked([*tensors, *outputs], 1)
            return [outputs[index].as_strided(*view) for index, view in merged.results]

        return results, replay

    def issue(self, linked: LaunchTables, bases: torch.Tensor, table: torch.Tensor) -> None:
        """Fills `table` from each entry's `bases`, and starts every kernel. It allocates nothing."""
        torch.index_select(bases, 1, linked.homes, out=table)
        table += linked.offsets
        for launch in linked.launches:
            self._launch(
                launch, table, (launch.start, launch.jobs, launch.stride, len(table) * launch.entries * launch.jobs)
            )

    @abstractmethod
    def _launch(self, launch: GridLaunch, table: torch.Tensor, numbers: tuple[int, int, int, int]) -> None: ...

    @abstractmethod
    def run(self, plan: "_LinkedPlan", bases: torch.Tensor) -> None:
        """Runs a plan on the addresses in `bases`, a host tensor with a row for each batch entry."""


class _LinkedPlan:
    def __init__(self, device: TritonDevice, linked: LaunchTables) -> None:
        self.device, self.tables = device, linked
        self.graphs = graphs.PlanGraphs(lambda bases, table: device.issue(linked, bases, table), len(linked.offsets))
        self._piece = max(1, _PIECE_WORDS // max(1, linked.workspace_words + len(linked.offsets)))

    def __call__(self, arguments: Sequence[torch.Tensor], batch: int) -> None:
        words = self.tables.workspace_words
        workspace = self.device.empty((min(batch, self._piece), words))
        addresses = np.array([0, workspace.data_ptr(), *(x.data_ptr() for x in arguments)], np.int64)
        strides = np.array([0, 8 * words, *(8 * x.stride(0) if x.ndim == 4 else 0 for x in arguments)], np.int64)
        for first in range(0, batch, self._piece):
            bases = addresses + strides * np.arange(first, min(batch, first + self._piece))[:, None]
            bases[:, WORKSPACE] -= first * strides[WORKSPACE]
            recording.note(self.tables, [workspace, *arguments], bases)
            self.device.run(self, torch.from_numpy(bases))


@cache
def _loaded_kernel(kernel: Kernel, index: int) -> Any:
    """Triton loads a compiled kernel on the GPU where it first runs, so each GPU gets its own."""
    from ringloom.kernels.gpu.compiler import compile_kernel

    major, minor = torch.cuda.get_device_capability(index)
    return compile_kernel(kernel, 10 * major + minor)


@dataclass(frozen=True)
class CudaDevice(TritonDevice):
    index: int
    tiling: Tiling = field(default_factory=Tiling)

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", self.index)

    def _launch(self, launch: GridLaunch, table: torch.Tensor, numbers: tuple[int, int, int, int]) -> None:
        kernel = launch.kernel
        _loaded_kernel(kernel, self.index)[numbers[-1], 1 << (kernel.log_n - kernel.log_tile), 1](table, *numbers)

    def run(self, plan: _LinkedPlan, bases: torch.Tensor) -> None:
        with torch.cuda.device(self.index):
            plan.graphs.run(bases, self.torch_device)


@dataclass(frozen=True)
class InterpretedDevice(TritonDevice):
    """The same kernels and tables, run by Triton's interpreter on tensors in host memory."""

    tiling: Tiling = INTERPRETER_TILING

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def _launch(self, launch: GridLaunch, table: torch.Tensor, numbers: tuple[int, int, int, int]) -> None:
        from ringloom.kernels.gpu.compiler import interpreted_kernel

        kernel, count = launch.kernel, numbers[-1]
        together = 1 << min(max(0, self.tiling.block - kernel.log_tile), ceil_log2(count))
        grid = (-(-count // together), 1 << (kernel.log_n - kernel.log_tile), 1)
        # The interpreter patches Triton's modules while it runs. Words wrap around on purpose.
        with _interpreter_lock, np.errstate(over="ignore"):
            interpreted_kernel(kernel, together)[grid](table, *numbers)

    def run(self, plan: _LinkedPlan, bases: torch.Tensor) -> None:
        self.issue(plan.tables, bases, self.empty((len(bases), len(plan.tables.offsets))))


def open_device(name: str) -> CudaDevice | InterpretedDevice:
    _, colon, number = name.partition(":")
    if colon and not (number.isascii() and number.isdigit()):
        raise DeviceError(f"There is no device {name!r}. Use 'cuda' or 'cuda:INDEX'.")
    if importlib.util.find_spec("triton") is None:
        raise DeviceError(f"The device {name!r} needs Triton. Install it with `pip install 'ringloom[gpu]'`.")
    if os.environ.get("TRITON_INTERPRET") == "1":
        warnings.warn("TRITON_INTERPRET=1: 'cuda' kernels run in Triton's interpreter, on the CPU.", stacklevel=1)
        return InterpretedDevice()
    if torch.version.cuda is None:
        raise DeviceError(
            f"The device {name!r} needs a CUDA build of PyTorch, and {torch.__version__} is not one. "
            "Install one, or use device='cpu'."
        )
    if not torch.cuda.is_available():
        raise DeviceError(f"The device {name!r} needs an NVIDIA GPU and its driver; none was found. Use device='cpu'.")
    index = int(number) if colon else torch.cuda.current_device()
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"There is no device {name!r}: the last GPU is 'cuda:{count - 1}'.")
    if (capability := torch.cuda.get_device_capability(index)) < _MIN_CAPABILITY:
        raise DeviceError(
            f"The device {name!r} has compute capability {capability[0]}.{capability[1]}, and the kernels need 8.0 "
            "or later. Use another GPU, or device='cpu'."
        )
    return CudaDevice(index)
