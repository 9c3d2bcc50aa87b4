"""Linked programs, circuits and the command line on device="cuda"."""

from pathlib import Path

import pytest
import torch
from torch import nn

import ringloom as rl
from benchmarks import gpu as benchmark
from ringloom import compile as fc
from ringloom.backend import OperationBackend
from ringloom.cli.run import run
from ringloom.kernels.gpu.linker import LaunchTables
from ringloom.kernels.gpu.runtime import TritonDevice

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_INTERPRET")
CONFIG = rl.CkksConfig(log_n=5, max_depth=3, scale_bits=40, security=None)


@pytest.fixture
def graphs(monkeypatch):
    """The tables of each run on the device. A program that replays as one graph makes one run."""
    runs: list[LaunchTables] = []
    for kind in TritonDevice.__subclasses__():
        monkeypatch.setattr(kind, "run", lambda *a, inner=kind.run: (runs.append(a[1].tables), inner(*a))[1])
    return runs


def linked(function, keys, device, **inputs):
    backend, compilation = OperationBackend(device=device), fc.capture(function, inputs=inputs)
    compilation.workspace[rl.CkksConfig] = CONFIG
    compilation = fc.Pipeline(
        [
            fc.LowerSemanticToLogicalPass(),
            fc.InsertPlaintextPreparationPass(),
            fc.LowerLogicalToCkksPass(),
            fc.InsertRelinearizationPass(),
            fc.InsertRescalePass(),
        ]
    ).run(compilation)
    return backend.link(fc.default_lower_and_fuse_pipeline(backend, keys=keys).run(compilation))


def test_an_executable_replays_as_one_graph_until_a_weight_changes(cuda, graphs):
    secret, weight = rl.SecretKey.generate(CONFIG), torch.rand(CONFIG.slots, dtype=torch.float64)
    keys = secret.evaluation_keys(rotations=[3])

    def function(x):
        return torch.roll(x * weight, 3, -1) * x + x

    on_gpu, on_cpu = (linked(function, keys, device, x=fc.encrypted()) for device in (cuda, "cpu"))
    counts = []
    for call in range(5):
        if call == 4:
            weight.neg_()
        values = torch.rand(CONFIG.slots, dtype=torch.float64)
        x = secret.encrypt(values)
        graphs.clear()
        y = on_gpu(x)
        counts.append(len(graphs))
        assert torch.equal(y.data.cpu(), on_cpu(x).data)
        torch.testing.assert_close(secret.decrypt(y), function(values), atol=1e-6, rtol=0)
    assert counts[2:4] == [1, 1]
    assert counts[4] > 1


def test_a_replayed_result_never_shows_its_values(cuda):
    secret = rl.SecretKey.generate(CONFIG)
    executable = linked(lambda x, y: x - y, secret.evaluation_keys(), cuda, x=fc.encrypted(), y=fc.encrypted())
    x, y = secret.encrypt([1.0]), secret.encrypt([3.0])
    for _ in range(3):
        executable(x, y)
    assert executable(x, x).data[1].any()


def small_cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 3, stride=2), nn.SiLU(), nn.Flatten(), nn.Linear(18, 4)).eval()


@pytest.fixture(scope="module")
def circuit():
    return rl.build(small_cnn(), torch.zeros(1, 1, 8, 8), ranges=(0, 1), tolerance=1e-2, security=None)


def test_a_small_cnn(cuda, circuit, graphs, same_masks):
    client, x = circuit.new_client(), torch.rand(3, 1, 8, 8)
    encrypted = client.encrypt(x)
    on_gpu, on_cpu = (circuit.server(client.evaluation_keys, device)(encrypted) for device in (cuda, "cpu"))
    expected = small_cnn()(x).detach()
    torch.testing.assert_close(client.decrypt(on_gpu), expected, atol=1e-2 * expected.abs().max(), rtol=0)
    assert on_gpu.to_bytes() == on_cpu.to_bytes()
    # The third image is one graph.
    assert len(graphs[-1].launches) > 2 * max(len(tables.launches) for tables in graphs[:-1])


def test_the_command_line(cuda, tmp_path, monkeypatch):
    circuit = rl.build(lambda x: x * x, torch.zeros(4), ranges=(0, 1), security=None)
    client, x = circuit.new_client(), torch.rand(4)
    monkeypatch.chdir(tmp_path)
    for name, item in {"circuit": circuit, "keys": client.evaluation_keys, "x": client.encrypt(x)}.items():
        item.save(name)
    run(Path("circuit"), Path("keys"), [Path("x")], Path("y"), device=cuda)
    torch.testing.assert_close(client.decrypt(rl.load("y")), x * x, atol=1e-3, rtol=0)


def test_the_benchmark_checks_what_it_times(cuda, monkeypatch):
    monkeypatch.setattr(benchmark, "_CALLS", 1)
    monkeypatch.setattr(benchmark, "best_seconds", lambda action: (action(), 1.0)[1])
    secret, values = rl.SecretKey.generate(CONFIG), torch.rand(CONFIG.slots, dtype=torch.float64)
    engine, x = rl.CkksEngine(CONFIG, secret.evaluation_keys(rotations=[-1]), cuda), secret.encrypt(values)
    for name, case in benchmark.operations(values).items():
        _, moved = benchmark.measure(engine, secret, engine.from_ntt(x) if name.startswith("NTT") else x, case)
        assert moved > x.data.nbytes
