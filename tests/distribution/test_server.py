"""Circuits on several ranks: from Python, and from the command line under torchrun."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import ringloom as rl
from benchmarks.loopback import LOOPBACK, results
from ringloom.circuit import ranks
from ringloom.ckks.cache import shared_cache
from tests.distribution.test_partition import FREE, count, partitioned


def linear(seed=0, width=1024):
    torch.manual_seed(seed)
    return nn.Linear(width, width)


@pytest.fixture(scope="module")
def circuit():
    config = rl.CkksConfig(log_n=11, max_depth=2, scale_bits=40, security=None)
    return rl.build(linear(), torch.zeros(1, 1024), ranges=(-1, 1), config=config, security=None)


def bits(tensor):
    return [x.data for chunk in tensor.chunks for x in chunk]


def encoded_bytes(server, x):
    before = shared_cache.nbytes
    return server(x), shared_cache.nbytes - before


@pytest.mark.parametrize("rows", [1, 5])
def test_ranks_give_the_result_of_one_process(circuit, rows):
    client, x = circuit.new_client(), torch.rand(rows, 1024) * 2 - 1
    keys, encrypted = client.evaluation_keys, client.encrypt(x)
    together = results(lambda rank, group: encoded_bytes(circuit.server(keys, group=group), encrypted))
    alone, whole = encoded_bytes(circuit.server(keys), encrypted)
    torch.testing.assert_close(client.decrypt(alone), linear()(x), atol=1e-3, rtol=0)
    for result, held in together:
        torch.testing.assert_close(client.decrypt(result), client.decrypt(alone), atol=1e-6, rtol=0)
        assert all(map(torch.equal, bits(result), bits(together[0][0])))
        assert rows > 1 or 0 < held <= 0.65 * whole


@pytest.mark.parametrize(("size", "shares"), [(3, (2, 1, 1)), (5, (1, 1, 1, 1, 0))])
def test_a_batch_is_dealt_out_in_order(size, shares):
    circuit = rl.build(
        lambda x, w: (x * x * w, x + 1), (torch.zeros(1, 8), torch.zeros(8)), ranges=(-1, 1), public=[1], security=None
    )
    client, x, w = circuit.new_client(), torch.rand(4, 8), torch.rand(8)
    keys, encrypted = client.evaluation_keys, client.encrypt(x)

    def work(rank, group):
        server = circuit.server(keys, group=group)
        whole, runs = server._whole, []
        server._whole = lambda *call: (runs.append(None), whole(*call))[1]
        return server(encrypted, w), len(runs)

    together, runs = zip(*results(work, size), strict=True)
    assert runs == shares
    for result in together:
        torch.testing.assert_close(client.decrypt(result), (x * x * w, x + 1), atol=2e-3, rtol=0)


def test_ranks_with_different_weights_keys_or_inputs_get_an_error():
    def build(seed, **options):
        return rl.build(linear(seed, 8), torch.zeros(1, 8), ranges=(-1, 1), security=None, **options)

    first = build(0)
    circuits, clients = [first, build(1, interface=first.interface)], [first.new_client() for _ in range(2)]
    keys, inputs = (
        [client.evaluation_keys for client in clients],
        [clients[0].encrypt(torch.rand(1, 8)) for _ in range(2)],
    )

    def work(rank, group):
        with pytest.raises(rl.InputError, match="Rank 1 differs from rank 0 in the circuit"):
            circuits[rank].server(keys[0], group=group)
        with pytest.raises(rl.InputError, match="in the evaluation keys"):
            first.server(keys[rank], group=group)
        server = first.server(keys[0], group=group)
        with pytest.raises(rl.InputError, match="in the inputs"):
            server(inputs[rank])
        return server(inputs[0]).shape

    assert results(work) == [(1, 8)] * 2
    with pytest.raises(rl.InputError, match="process group"):
        first.server(keys[0], group=2)


@pytest.fixture
def job(circuit, tmp_path):
    """Files for `ringloom run`, and a function that starts it on two ranks."""
    client, x = circuit.new_client(), torch.rand(1, 1024)
    for name, item in {"circuit": circuit, "keys": client.evaluation_keys, "x": client.encrypt(x)}.items():
        item.save(tmp_path / name)

    def start(*program, options=()):
        launcher = ["torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        command = [sys.executable, "-m", *launcher, *program, "run", "circuit", "keys", "x", "-o", "y", *options]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
        )

    return start, client, x


def test_torchrun(job, tmp_path):
    start, client, x = job
    done = start("-m", "ringloom")
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(client.decrypt(rl.load(tmp_path / "y")), linear()(x), atol=1e-3, rtol=0)


FAULTY = """
import os, time
from ringloom.backend.operations.distributed import Communicator
from ringloom.cli import main

if os.environ["RANK"] == "1":
    Communicator.broadcast = Communicator.all_reduce = Communicator.send = lambda *arguments: {fault}
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["os._exit(9)", "time.sleep(600)"])
def test_a_lost_rank_ends_the_job_without_output(job, tmp_path, fault):
    (tmp_path / "faulty.py").write_text(FAULTY.format(fault=fault))
    before, done = set(tmp_path.iterdir()), job[0]("faulty.py", options=["--timeout", "15"])
    assert done.returncode == 1
    assert ("exitcode  : 9" if "exit" in fault else "has not answered within the timeout") in done.stderr
    assert set(tmp_path.iterdir()) == before


def wide(x, w):
    return torch.tanh(x * w).mean(0)


def looped(x, w):
    return rl.repeat(10, lambda y: y * y * 0.5 + w.flip(0) * 0.25, x)


@pytest.mark.parametrize(("function", "operation"), [(wide, "polynomial"), (looped, "bootstrap")])
def test_the_ciphertexts_of_a_large_tensor_go_to_different_ranks(function, operation, monkeypatch):
    # A toy ring has too little work to repay a real network.
    monkeypatch.setattr(ranks, "PartitionPass", partial(ranks.PartitionPass, **FREE))
    config = rl.CkksConfig.for_bootstrapping(log_n=8, precision_bits=20, security=None, max_depth=6)
    x, w = torch.rand(64, 8), torch.rand(8)
    circuit = rl.build(function, (x, w), ranges=(0, 1), public=[1], config=config, security=None)
    client = circuit.new_client()
    keys, encrypted = client.evaluation_keys, client.encrypt(x)
    whole = count(circuit.compilation, operation)
    assert [count(partitioned(circuit.compilation, rank, 2, **FREE), operation) for rank in range(2)] == [whole / 2] * 2
    assert whole
    for result in results(lambda rank, group: circuit.server(keys, group=group)(encrypted, w)):
        torch.testing.assert_close(client.decrypt(result), function(x, w), atol=1e-3, rtol=0)


def test_ranks_share_a_look_up_and_attention_with_a_mask(monkeypatch):
    monkeypatch.setattr(ranks, "PartitionPass", partial(ranks.PartitionPass, **FREE))
    torch.manual_seed(0)
    table, config = nn.Embedding(600, 8).requires_grad_(False), rl.CkksConfig(8, 24, 40, None)

    def function(ids, mask):
        x = table(ids) / 2
        return nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None])

    ids, masks = torch.randint(600, (65, 16)), torch.arange(16) < torch.randint(4, 17, (65, 1))
    options = {"calibration": (ids[1:], masks[1:]), "tolerance": 2e-2, "config": config, "security": None}
    circuit = rl.build(function, (ids[:1], masks[:1]), **options)
    client = circuit.new_client()
    keys, encrypted = client.evaluation_keys, client.encrypt(ids[:1], masks[:1])
    assert (
        0 < count(partitioned(circuit.compilation, 1, 2, **FREE), "multiply") < count(circuit.compilation, "multiply")
    )
    for result in results(lambda rank, group: circuit.server(keys, group=group)(encrypted)):
        assert (client.decrypt(result) - function(ids[:1], masks[:1])).abs().max() <= circuit.report().allowed[0]
