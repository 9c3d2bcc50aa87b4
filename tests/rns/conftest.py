import pytest

from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.kernels.cpu.targets import runnable_targets


@pytest.fixture(params=runnable_targets(), ids=lambda target: target.name)
def device(request):
    return CpuDevice(request.param)
