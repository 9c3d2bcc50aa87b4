"""Asking for a GPU that is not there is an error."""

import importlib.util

import pytest
import torch

from ringloom.kernels import open_device
from ringloom.kernels.gpu.runtime import CudaDevice, InterpretedDevice
from ringloom.support.errors import DeviceError


@pytest.fixture
def machine(monkeypatch):
    """What PyTorch says of a machine with two recent GPUs."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    facts = {"is_available": True, "current_device": 1, "device_count": 2, "get_device_capability": (9, 0)}
    for name in facts:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: facts[name])
    return facts


def test_names_choose_a_gpu(machine):
    assert open_device("cuda") == CudaDevice(1)
    assert open_device(torch.device("cuda", 0)) == CudaDevice(0)


@pytest.mark.parametrize(
    ("name", "facts", "message"),
    [
        ("cuda", {"is_available": False}, "none was found"),
        ("cuda:2", {}, "the last GPU is 'cuda:1'"),
        ("cuda:-1", {}, "cuda:INDEX"),
        ("cuda:", {}, "cuda:INDEX"),
        ("cuda", {"get_device_capability": (7, 5)}, "capability 7.5"),
    ],
)
def test_a_missing_gpu(machine, name, facts, message):
    machine.update(facts)
    with pytest.raises(DeviceError, match=message):
        open_device(name)


def test_a_pytorch_without_cuda(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(DeviceError, match="CUDA build of PyTorch"):
        open_device("cuda")


def test_a_missing_extra(machine, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(DeviceError, match=r"ringloom\[gpu\]"):
        open_device("cuda")


def test_the_interpreter_announces_itself(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.warns(UserWarning, match="on the CPU"):
        assert open_device("cuda") == InterpretedDevice()
