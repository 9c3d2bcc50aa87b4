"""Runs a function on several forked ranks, which meet through a file and talk over loopback alone."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_LONGEST = 900


def _rank(function, rank, size, folder, timeout):
    os.environ.update(LOOPBACK)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    try:
        outcome = function(rank, dist.group.WORLD)
    except Exception as error:
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


def outcomes(function, size=2, timeout=60, grace=60):
    """What `function(rank, group)` returned or raised on each rank. One that died has None, and so has one that still
    runs `grace` seconds after rank 0 has ended."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        processes = [fork.Process(target=_rank, args=(function, rank, size, folder, timeout)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(_LONGEST if process is processes[0] else grace)
            process.kill()
            process.join()
        files = [folder / str(rank) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def results(function, size=2, timeout=60):
    """What `function(rank, group)` returned on each rank."""
    found = outcomes(function, size, timeout)
    for outcome in found:
        if isinstance(outcome, Exception):
            raise outcome
    return found
