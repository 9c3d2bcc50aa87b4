import pytest
import torch

from ringloom.kernels.gpu.kernel import INTERPRETER_TILING, Tiling
from ringloom.kernels.gpu.runtime import CudaDevice, InterpretedDevice

pytest.importorskip("triton", reason="the gpu extra is not installed")


def _device(kind, interpreter_tiling):
    if kind == "interpreter":
        return InterpretedDevice(interpreter_tiling)
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
    return CudaDevice(0)


@pytest.fixture(params=["interpreter", "cuda"])
def device(request):
    return _device(request.param, INTERPRETER_TILING)


@pytest.fixture(params=["interpreter", "cuda"])
def tiled_device(request):
    """Runs the very text that a GPU compiles, which the interpreter does slowly."""
    return _device(request.param, Tiling())


@pytest.fixture(params=["interpreter", "cuda"])
def cuda(request, monkeypatch):
    """Makes the name "cuda" stand for the interpreter or a GPU, and fails a test that starts no kernel there."""
    kind = type(_device(request.param, INTERPRETER_TILING))
    monkeypatch.setenv("TRITON_INTERPRET", "1" if kind is InterpretedDevice else "0")
    runs, run = [], kind.run
    monkeypatch.setattr(kind, "run", lambda *arguments: (runs.append(None), run(*arguments))[1])
    yield "cuda"
    assert runs
