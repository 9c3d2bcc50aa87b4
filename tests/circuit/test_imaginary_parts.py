"""Linear maps that use the imaginary parts, or that slide, under encryption."""

import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.ckks.block_matrix import BlockMatrix
from tests.circuit.running import assert_within, run

CONFIG = rl.CkksConfig(12, 3, 30, None, first_bits=45)
CASES = {
    "partners": (lambda: nn.Linear(500, 400), (4, 500)),
    "neighbours": (lambda: nn.Linear(120, 120), (64, 120)),
    "sliding": (lambda: nn.Conv2d(16, 16, 3, padding=1), (1, 16, 14, 14)),
}


def built(name, seed=0, **options):
    """The layer follows a square, so that the client cannot pack its operand to suit it."""
    torch.manual_seed(seed)
    layer, x = CASES[name][0]().double().requires_grad_(False), torch.rand(CASES[name][1], dtype=torch.float64)

    def function(x):
        return layer(x * x) * 2

    return rl.build(function, x, **(options or {"ranges": (0, 1), "config": CONFIG})), function, x


@pytest.mark.parametrize("name", CASES)
def test_a_saved_circuit_is_right_and_as_noisy_as_its_simulation(name, tmp_path):
    circuit, function, x = built(name)
    assert "conjugation" in dict(circuit.interface.keys)
    circuit.save(tmp_path / "circuit")
    circuit = rl.load(tmp_path / "circuit")
    matrices = [each for each in circuit.compilation.material_bindings.values() if isinstance(each, BlockMatrix)]
    assert not any(each.is_real for each in matrices)
    assert name != "sliding" or all(each.period <= 16 for each in matrices)
    assert_within(found := run(circuit, x), function(x))
    real, simulated = ((y - function(x)).std() for y in (found, circuit.simulate(x)))
    assert 0.5 * simulated < real < 1.2 * simulated


def test_a_retrained_layer_keeps_the_keys():
    first, _, x = built("partners")
    client = first.new_client()
    second, function, _ = built("partners", seed=1, interface=first.interface)
    assert_within(client.decrypt(second.server(client.evaluation_keys)(client.encrypt(x))), function(x))
