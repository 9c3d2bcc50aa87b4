"""Replays launches as CUDA graphs. This module and `CudaDevice` are the only code that needs a real GPU."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from ringloom.support.errors import DeviceError

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
# PyTorch allows one capture at a time in a process.
_capturing = threading.Lock()


@cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's streams come from a shared pool, so a capture on one of those could record another thread's work."""
    # The driver needs the device's context in this thread, and any call of the runtime sets it.
    torch.cuda.current_stream(device).synchronize()
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise DeviceError(
            f"{device} could not create a stream (CUDA error {status}). Check the driver, or use the CPU."
        )
    return torch.cuda.ExternalStream(handle.value, device)


def _capture(work: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph:
    """Records `work` without running it. Other threads stay free to use the GPU meanwhile."""
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.stream(_own_stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@dataclass
class _Replay:
    bases: torch.Tensor
    table: torch.Tensor
    graph: torch.cuda.CUDAGraph | None = None


class PlanGraphs:
    """One plan's graphs. `issue(bases, table)` starts its kernels, and reads every address from `bases`."""

    def __init__(self, issue: Callable[[torch.Tensor, torch.Tensor], None], table_words: int) -> None:
        self._issue, self._table_words = issue, table_words
        self._replays: dict[tuple[int, int], _Replay] = {}
        self._lock = threading.Lock()

    def run(self, bases: torch.Tensor, device: torch.device) -> None:
        """The first run compiles and loads the kernels, which a capture may not do; the second records them."""
        # A stream orders the runs that share one table, so each stream has its own.
        key = (len(bases), torch.cuda.current_stream(device).cuda_stream)
        # Later runs write to these tensors, which PyTorch forbids for those that were made in inference mode.
        with self._lock, torch.inference_mode(False):
            replay = self._replays.get(key)
            if replay is None:
                replay = _Replay(
                    bases.to(device, copy=True), bases.new_empty((len(bases), self._table_words), device=device)
                )
                self._issue(replay.bases, replay.table)
                self._replays[key] = replay
                return
            if replay.graph is None:
                replay.graph = _capture(lambda: self._issue(replay.bases, replay.table), device)
            # PyTorch holds on to pinned memory until its copy is done.
            replay.bases.copy_(bases.pin_memory(), non_blocking=True)
            replay.graph.replay()
