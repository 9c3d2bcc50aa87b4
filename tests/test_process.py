"""Forks, exits and the end of memory, each in a process of its own."""

import resource
import subprocess
import sys
import textwrap

import pytest
import torch

import ringloom as rl
from ringloom.support import memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(source):
    command = [sys.executable, "-c", "import os, sys, torch, ringloom as rl\n" + textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


@linux
def test_a_forked_child_encrypts_after_its_parent_has_used_two_threads():
    done = python("""
        import signal
        torch.set_num_threads(2)
        x = torch.rand(4096, 16)
        circuit = rl.build(lambda x: x + 1, x, ranges=(0, 1))
        client = circuit.new_client()
        server = circuit.server(client.evaluation_keys)
        work = lambda: float((client.decrypt(server(client.encrypt(x))) - x - 1).abs().max()) < 2e-3
        assert work()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(0 if work() and torch.get_num_threads() == 2 else 1)
        print(os.waitpid(child, 0)[1], work())
    """)
    assert done.stdout.split() == ["0", "True"]


def test_a_ciphertext_that_outlives_the_modules_goes_silently():
    """IPython keeps its namespace alive until the modules' names have been cleared."""
    done = python("""
        os.kept = rl.SecretKey.generate(rl.CkksConfig(13, 2)).encrypt([1.0]), list(sys.modules.values())
    """)
    assert done.stderr == ""


@pytest.fixture
def little_memory(monkeypatch):
    """The system would still grant more, as Linux does before it kills."""
    monkeypatch.setattr(memory, "available", lambda: 300e6)


def test_what_can_be_foreseen_is_refused_before_the_work(little_memory):
    config = rl.CkksConfig(13, 2)
    secret = rl.SecretKey.generate(config)
    engine, row, column = rl.CkksEngine(config), secret.encrypt(torch.ones(80, 1)), secret.encrypt(torch.ones(80, 1, 1))
    circuit = rl.build(lambda x: x * x, torch.rand(1, 2), ranges=(0, 1))
    for what, work in {
        "batch of shape": lambda: engine.add(row, column),
        "evaluation keys": lambda: secret.evaluation_keys(range(4096)),
        "encrypting 10,000": lambda: secret.public_key().encrypt(torch.ones(10_000, 1)),
        "encrypting 50,000": lambda: circuit.new_client().encrypt(torch.rand(50_000, 2)),
    }.items():
        with pytest.raises(rl.DeviceError, match=f"{what}.* 300 MB are left"):
            work()


def test_operands_are_not_broadcast_before_a_refusal(little_memory, monkeypatch):
    secret = rl.SecretKey.generate(config := rl.CkksConfig(13, 2))
    row, column = secret.encrypt(torch.ones(80, 1)), secret.encrypt(torch.ones(80, 1, 1))
    monkeypatch.setattr("ringloom.rns.runner._flatten_batch", lambda *_: pytest.fail("copied"))
    with pytest.raises(rl.DeviceError, match="batch of shape"):
        rl.CkksEngine(config).add(row, column)


def test_a_failed_allocation_of_numpy_or_pytorch_is_a_device_error():
    config = rl.CkksConfig(6, 2, security=None)
    with pytest.raises(rl.DeviceError, match="Out of memory"):
        rl.CkksEngine(config).encode(torch.ones(1, 1).expand(1 << 44, 1))
    with pytest.raises(rl.DeviceError, match="Out of memory in capture_model"):
        rl.build(lambda x: x + torch.ones(1 << 46).sum(), torch.rand(2), ranges=(0, 1))


@linux
def test_a_build_cannot_take_more_than_is_available(little_memory):
    before, x = resource.getrlimit(resource.RLIMIT_DATA), torch.rand(12_000)
    with pytest.raises(rl.DeviceError, match="Out of memory"):
        rl.build(lambda x: (x[:, None] * x[None, :]).sum(), x, ranges=(0, 1))
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@linux
def test_the_available_memory_follows_a_limit_on_the_process():
    done = python("""
        import resource
        from ringloom.support import memory
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 10**8, -1))
        print(memory.available())
    """)
    assert 0.9e8 < float(done.stdout) <= 1e8
