"""Layers that read one tensor, against PyTorch."""

import pytest
import torch

import ringloom as rl
from ringloom.compile.planning import problem, siblings
from tests.circuit.running import run

X = torch.randn(17, 16, 64, generator=torch.Generator().manual_seed(0))


def three_layers(seed, scaled):
    """Their results have different orders of axes and different gains, and the third is needed a level later."""
    weights = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(seed)) / 8

    def function(x):
        x = x * x * (torch.linspace(0.5, 2, 64) if scaled else 1.0)
        q, k, v = (x @ each for each in weights)
        q, k = q.unflatten(1, (4, 16)).transpose(0, 1), k.unflatten(1, (4, 16)).transpose(0, 1)
        return (q / 3 * k).transpose(0, 1).flatten(1) * v

    return function


def build(function, **options):
    return rl.build(function, X[0], calibration=X[1:], tolerance=1e-3, **(options or {"security": None}))


def is_right(circuit, function):
    return (run(circuit, X[0]) - function(X[0])).abs().max() <= circuit.report().allowed[0]


@pytest.mark.parametrize("scaled", [False, True])
def test_layers_on_one_tensor_take_fewer_rotations_together(scaled, monkeypatch, tmp_path):
    together = build(function := three_layers(0, scaled))
    together.save(tmp_path / "circuit")
    assert is_right(rl.load(tmp_path / "circuit"), function)
    monkeypatch.setattr(problem, "share_baby_steps", lambda *given: False)
    apart = build(function)
    assert together.summary.rotations < 0.9 * apart.summary.rotations
    assert together.summary.seconds < apart.summary.seconds


@pytest.mark.parametrize("was_shared", [True, False])
def test_an_interface_serves_retrained_layers_whether_it_was_made_for_shared_steps_or_not(was_shared, monkeypatch):
    with monkeypatch.context() as patch:
        if not was_shared:
            patch.setattr(problem, "share_baby_steps", lambda *given: False)
        first = build(three_layers(0, False))
    second = build(function := three_layers(1, False), interface=first.interface)
    assert is_right(second, function)
    assert second.summary.rotations <= first.summary.rotations


def test_two_tables_share_the_baby_steps_of_their_look_ups(monkeypatch):
    tables = torch.randn(2, 300, 32, generator=torch.Generator().manual_seed(0))
    ids, stack, stacked = torch.arange(300).reshape(-1, 10), siblings._rewrite, []
    monkeypatch.setattr(siblings, "_rewrite", lambda *given: stacked.append(stack(*given)))

    def function(ids):
        return tables[0][ids] * tables[1][ids]

    circuit = rl.build(function, ids[0], calibration=ids[1:], security=None)
    for result in (run(circuit, ids[0]), circuit.simulate(ids[0])):
        assert (result - function(ids[0])).abs().max() <= circuit.report().allowed[0]
    assert stacked
