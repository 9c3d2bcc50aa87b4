import ctypes
import gc
import os
import random

import pytest
import torch

from ringloom.rns import sampling

# The suite runs one process on each core. A test of threading asks for its own count.
torch.set_num_threads(1)
# Tests import onnxruntime too, which would report its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A full collection walks all of PyTorch, and by default those take a seventh of the suite's time.
gc.set_threshold(*gc.get_threshold()[:2], 200)


@pytest.fixture(autouse=True, scope="module")
def collected():
    """What outlives a module is mostly cached plans, which later collections then need not walk."""
    yield
    gc.collect()
    gc.freeze()
    # glibc would keep gigabytes that tests have freed, and each forked child would count them again.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@pytest.fixture(autouse=True)
def seeded(request, monkeypatch):
    """Makes keys and noise repeat from run to run, unless the test asks for `system_randomness`."""
    if "system_randomness" not in request.fixturenames:
        monkeypatch.setattr(sampling, "_entropy", random.Random(request.node.nodeid).randbytes)


@pytest.fixture
def system_randomness():
    """Leaves the operating system's randomness in place."""


@pytest.fixture
def same_masks(monkeypatch):
    """Every call of a server adds the same masks, so that results can be compared byte for byte."""
    monkeypatch.setattr("ringloom.circuit.server.Server._fresh_seed", lambda server: bytes(32))


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
