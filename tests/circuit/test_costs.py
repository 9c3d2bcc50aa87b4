"""`build` plans for the machine that it is given, and never for the one that it runs on."""

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.ckks.costs import measuring
from ringloom.compile.planning.costs import Costs
from tests.circuit.running import run

# Reading a key is nearly all of a rotation here, so baby steps save nothing.
SLOW_MEMORY = fc.CostModel(transfer=0.1)
SLOW_TRANSFORMS = fc.CostModel(transform=0.1)
WEIGHT = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 8
X = torch.linspace(-1, 1, 4 * 64, dtype=torch.float64).reshape(4, 64)


def layers(x):
    return (x @ WEIGHT) ** 2 @ WEIGHT / 100


def build(**options):
    return rl.build(layers, X, ranges=(-1, 1), security=None, **options)


def test_each_machine_gets_the_packing_that_is_fastest_on_it():
    models = (SLOW_MEMORY, SLOW_TRANSFORMS)
    circuits = [build(costs=model, config=rl.CkksConfig(10, 4, security=None)) for model in models]
    assert circuits[0].interface.keys != circuits[1].interface.keys
    for model, own, other in zip(models, circuits, circuits[::-1], strict=True):
        torch.testing.assert_close(run(own, X), layers(X), atol=1e-3, rtol=0)
        assert own.report().seconds == pytest.approx(seconds(own, model))
        assert seconds(own, model) < seconds(other, model)


def seconds(circuit, model):
    costs = Costs(circuit.interface.config, circuit.compilation.material_bindings, model)
    return sum(costs.ckks(op).seconds for op in circuit.program.walk())


def test_a_plan_for_another_machine_keeps_to_the_keys_of_an_interface():
    first = build()
    client, second = first.new_client(), build(costs=SLOW_TRANSFORMS, interface=first.interface)
    result = client.decrypt(second.server(client.evaluation_keys)(client.encrypt(X)))
    torch.testing.assert_close(result, layers(X), atol=1e-3, rtol=0)


def test_the_default_plan_is_the_same_on_any_machine(monkeypatch):
    here = build()
    monkeypatch.setenv("RINGLOOM_TARGET", "generic")
    monkeypatch.setattr(measuring, "_seconds", lambda *_: pytest.fail("build timed the machine"))
    for circuit in (build(), build(costs=fc.CostModel().scaled(4))):
        assert circuit.program.to_text() == here.program.to_text()
        assert circuit.interface.keys == here.interface.keys
