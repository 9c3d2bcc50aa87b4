"""Joins the other ranks when `torchrun` has started this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from ringloom.support.errors import DeviceError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_TIMEOUT = 300.0


class Place(NamedTuple):
    """Where this process computes. A lone one has no group."""

    device: str
    group: "ProcessGroup | None" = None
    rank: int = 0


@contextmanager
def joined(device: str, timeout: float) -> Iterator[Place]:
    """Each rank takes the GPU of its local rank for "cuda". No wait for another rank lasts past `timeout` seconds."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Place(device)
        return
    import torch
    import torch.distributed as dist

    from ringloom.backend.operations.communicator import BLOCKING_WAIT
    from ringloom.kernels import open_device

    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device
    memory = open_device(device).torch_device
    if memory.type == "cuda":
        torch.cuda.set_device(memory)
        os.environ.setdefault(BLOCKING_WAIT, "1")
    try:
        dist.init_process_group("nccl" if memory.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise DeviceError(
            f"The ranks did not meet within {timeout:g} seconds. Check torchrun's options or raise --timeout. ({error})"
        ) from error
    yield Place(device, dist.group.WORLD, dist.get_rank())
    # After an error this would wait for the lost rank, and the process is about to end anyway.
    dist.destroy_process_group()
