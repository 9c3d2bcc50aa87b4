"""A retrained model behind an earlier interface."""

import pytest
import torch
from torch import nn

import ringloom as rl
from tests.circuit.running import assert_within


def network(seed, width=12, activation=nn.SiLU):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, width), activation(), nn.Linear(width, 3)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def first():
    rows = torch.rand(64, 10)
    return rl.build(network(0), rows[:4], calibration=rows, ranges=(0, 1), security=None), rows


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_old_keys_and_old_inputs_serve_a_retrained_model(first, seed):
    circuit, rows = first
    client = circuit.new_client()
    keys, x = client.evaluation_keys, client.encrypt(rows)
    interface = rl.from_bytes(circuit.interface.to_bytes())
    retrained = rl.build(network(seed), rows[:4], calibration=rows, interface=interface)
    assert_within(client.decrypt(retrained.server(keys)(x)), network(seed)(rows))


def test_a_model_that_the_interface_cannot_serve_is_refused(first):
    circuit, rows = first
    model = network(1)
    unfit = {
        "levels": lambda x: model(x).tanh().sigmoid() * model(x).tanh(),
        "shapes": lambda x: model(x)[:, :2],
        "mixes its rows|keys": lambda x: x[:, :3] + x[:, :3].mean(0),
        "as large": lambda x: 1000 * x[:, :3],
        "structure": lambda x: [model(x)],
    }
    for message, function in unfit.items():
        with pytest.raises(rl.PlanningError, match=message):
            rl.build(function, rows[:4], calibration=rows, interface=circuit.interface)
