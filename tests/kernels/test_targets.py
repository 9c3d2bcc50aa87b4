from dataclasses import replace

import pytest
import torch

from ringloom.kernels import open_device
from ringloom.kernels.cpu.compiler import object_code
from ringloom.kernels.cpu.ntt import NttSchedule, render_ntt
from ringloom.kernels.cpu.render import render_step
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.kernels.cpu.targets import TARGETS, runnable_targets
from ringloom.rns import Runner
from ringloom.support.errors import DeviceError
from tests.rns import integers as z
from tests.rns.rotation import rotate, rotation_arguments

RING = z.ring_of(12, 50, 47, 50, 44, 30)


@pytest.mark.parametrize("name", TARGETS)
def test_every_target_compiles_on_any_machine(name):
    target, plan = TARGETS[name], Runner(RING).plan(rotate, *rotation_arguments(RING, 2))
    instructions = {step.instruction for launch in plan.launches for step in launch.steps}
    texts = [render_step(target, instruction) for instruction in instructions]
    texts += [render_ntt(target, 8, bits, inverse, NttSchedule()) for bits in (44, 50) for inverse in (0, 1)]
    for code in (object_code(target, text) for text in texts):
        if code.startswith(b"\x7fELF") and target.architecture:
            assert int.from_bytes(code[18:20], "little") == {"x86_64": 62, "aarch64": 183}[target.architecture]
        assert b"entry" in code


def test_other_lanes_and_schedules_give_the_same_bits():
    """NEON's two lanes of doubles, and IFMA's eight of integers, run on whatever instructions this machine has."""
    host = runnable_targets()[0]
    devices = [CpuDevice(host, NttSchedule(4, 1)), CpuDevice(host, NttSchedule(2, 3))]
    devices.append(CpuDevice(replace(TARGETS["generic"], lanes=8), NttSchedule(2, 1)))
    if host.architecture:
        devices.append(CpuDevice(replace(TARGETS["neon"], architecture=host.architecture, features=host.features)))
    arguments = rotation_arguments(RING, 2)
    expected = Runner(RING, CpuDevice(TARGETS["generic"])).run(rotate, *arguments)
    for device in devices:
        assert torch.equal(Runner(RING, device).run(rotate, *arguments).data, expected.data)


def test_the_environment_chooses_the_target(monkeypatch):
    monkeypatch.setenv("RINGLOOM_TARGET", "generic")
    assert open_device("cpu").target.name == "generic"
    foreign = next(name for name, target in TARGETS.items() if target not in runnable_targets())
    for name, problem in ((foreign, "cannot run"), ("sse", "not a target")):
        monkeypatch.setenv("RINGLOOM_TARGET", name)
        with pytest.raises(DeviceError, match=f"{problem}.*generic"):
            open_device("cpu")
    with pytest.raises(DeviceError, match="'tpu'"):
        open_device("tpu")
