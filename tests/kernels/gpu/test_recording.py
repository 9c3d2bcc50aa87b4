"""Many plans merge into one, which replays on other inputs."""

import gc
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom.rns import Residues, Runner
from tests.kernels.gpu.test_operations import moved
from tests.rns import integers as z
from tests.rns.test_operations import arithmetic, divide, dot, forward

RING, BASIS = z.ring_of(4, 50, 40, 30), range(3)


def chain(runner, weights, tensors):
    """Views, a broadcast batch, a constant, and temporaries that die along the way."""
    x, y = (Residues(data, BASIS) for data in tensors)
    for _ in range(6):
        six = runner.run(arithmetic, x).data
        x = Residues(six[..., 2:4, :, :], BASIS)
        y = runner.run(forward, runner.run(dot, Residues(six[..., ::5, :, :], BASIS), weights[0]))
    return [runner.run(divide, y, range(2)).data, x.data[1], x.data]


def inputs(seed):
    return [z.random_residues(RING, BASIS, 2, seed, batch=(3,)).data, z.random_residues(RING, BASIS, 1, seed).data]


def test_a_replay_follows_its_inputs_and_leaves_earlier_results_alone(device):
    weights, runner = z.random_residues(RING, BASIS, 2, 99), Runner(RING, device)
    own = [moved(Residues(weights.data.clone(), BASIS), device)]
    given = [[x.to(runner.device) for x in inputs(seed)] for seed in range(5)]
    first, replay = device.record(lambda tensors: chain(runner, own, tensors), given[0])
    # The graph alone now holds the weights.
    own.clear()
    gc.collect()
    for seed, results in enumerate([first, *map(replay, given[1:])]):
        expected = chain(Runner(RING), [weights], inputs(seed))
        assert all(torch.equal(a.cpu(), b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda y, x: y + 0,
        lambda y, x: y.flip(0),
        lambda y, x: y[..., ::2].contiguous(),
        lambda y, x: y if y.cpu().numpy().any() else x,
        lambda y, x: y.copy_(x),
        lambda y, x: torch.zeros(y.shape, dtype=y.dtype, device=y.device),
    ],
)
def test_work_other_than_plans_leaves_no_graph(device, meddle):
    runner = Runner(RING, device)

    def function(tensors):
        y = meddle(runner.run(forward, Residues(tensors[0], BASIS)).data, tensors[0])
        return [runner.run(forward, Residues(y, BASIS)).data]

    x = [inputs(0)[0].to(runner.device)]
    (result,), replay = device.record(function, x)
    assert replay is None
    assert torch.equal(result, function(x)[0])


def test_inputs_that_share_memory_or_come_back_leave_no_graph(device):
    runner, x = Runner(RING, device), inputs(0)[0].to(device.torch_device)

    def function(tensors):
        return [runner.run(dot, *(Residues(data, BASIS) for data in tensors)).data]

    assert device.record(function, [x[0], x[1].clone()])[1] is not None
    assert device.record(function, [x[0], x[1]])[1] is None
    assert device.record(lambda tensors: [*function(tensors), tensors[0]], [x[0], x[1].clone()])[1] is None


def test_a_product_with_i_does_not_keep_a_program_from_being_one_graph(device):
    config = rl.CkksConfig(log_n=5, max_depth=1, scale_bits=40, security=None)
    secret, evaluator = rl.SecretKey.generate(config), rl.CkksEngine(config, device=device).evaluator
    x, y = (secret.encrypt(torch.rand(config.slots)) for _ in range(2))

    def times_i(tensors):
        return [evaluator.multiply_by_i(replace(x, residues=Residues(*tensors, x.residues.basis), seeds=None)).data]

    first, second = ([each.data.to(device.torch_device)] for each in (x, y))
    expected = times_i(second)
    _, replay = device.record(times_i, first)
    assert torch.equal(*replay(second), *expected)
