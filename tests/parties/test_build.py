"""Circuits for several parties: their results, their plans and their limits."""

import pickle
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.compile.planning.plan import Noisy
from tests.parties.groups import X, Y, assert_right, circuit_for, form, function


@pytest.mark.parametrize("parties", [2, 3, 32])
def test_results_keep_the_reported_error(parties):
    circuit = circuit_for(parties)
    values, report = form(circuit).compute(), circuit.report()
    for name, error, allowed in zip(values, report.errors, report.allowed, strict=True):
        assert (values[name] - function(X, Y)[name]).abs().max() <= error <= allowed
    assert f"{parties} parties" in str(report) and "30 bits of statistical security over 1024 decryptions" in str(
        report
    )


def test_at_full_security_with_the_sizes_that_the_report_states():
    circuit = rl.build(function, (X, Y), ranges=(-1, 1), parties=3)
    formed, report = form(circuit), circuit.report()
    assert circuit.config.security == 128
    assert_right(formed.compute(), atol=max(report.errors))
    assert len(formed.group.evaluation_keys.to_bytes()) == pytest.approx(report.key_bytes, rel=0.01)
    assert sum(len(x.to_bytes()) for x in formed.group.encrypt(X, Y)) == pytest.approx(report.input_bytes, rel=0.01)


def test_simulation_has_the_flooding_of_all_parties():
    x = torch.rand(2000, dtype=torch.float64)
    circuit = rl.build(lambda x: 2 * x, x, ranges=(0, 1), security=None, parties=9)
    real, simulated = form(circuit).compute(x) - 2 * x, circuit.simulate(x) - 2 * x
    assert 0.9 < real.std() / simulated.std() < 1.1


@pytest.mark.parametrize("guard", [True, False])
def test_a_circuit_that_would_need_a_guard_is_refused(guard):
    def model(a, b):
        return torch.tanh((a * b).sum())

    samples = [tuple(torch.randn(2, 6, dtype=torch.float64) / 3) for _ in range(100)]
    options = {"security": None, "parties": 2, "guard": guard}
    with pytest.raises(rl.PlanningError, match=r"tanh.*shares of parties .* Give ranges that prove"):
        rl.build(model, (X, Y), calibration=samples, **options)
    with pytest.raises(rl.PlanningError, match=r"comparison of computed floats .* shares of parties"):
        rl.build(lambda a, b: a.sum() > b.sum(), (X, Y), ranges=(-1, 1), **options)
    circuit, full = rl.build(model, (X, Y), ranges=(-1, 1), **options), torch.full_like(X, 0.8)
    assert circuit.guard is None
    assert_right(form(circuit).compute(full, full), model(full, full), 1e-3)


def test_parties_compare_their_inputs_exactly():
    circuit, y = rl.build(torch.gt, (X, Y), ranges=(-1, 1), security=None, parties=2), X.nextafter(Y)
    assert torch.equal(form(circuit).compute(X, y), y < X)


def test_the_flooding_covers_accepted_inputs_that_are_unlike_the_calibration():
    samples = torch.randn(100, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 30
    circuit = rl.build(lambda x: x**4, X, calibration=samples, ranges=(-1, 1), security=None, parties=2)
    corner, (spec,) = (
        torch.ones(1, 6, dtype=torch.float64) / circuit.interface.inputs[0].unit,
        circuit.interface.outputs,
    )
    # Noise this small shows in a float64 only if it is magnified.
    noisy = Noisy(circuit.plan.evaluator, circuit.plan.materials, circuit.config, gain=2.0**20)
    clean, moved = (circuit.plan.evaluator.run([corner], *how)[0] for how in ((), (noisy.watch, noisy.functions)))
    assert spec.noise / 64 < (moved - clean).abs().max() / noisy.gain < spec.noise


def test_public_inputs_and_results_that_cancel():
    circuit = rl.build(
        lambda x, y: (x - x + y, x * y), (X, Y), ranges=(-1, 1), public=[1], security=None, parties=2, atol=1e-3
    )
    formed = form(circuit)
    result = formed.server(formed.group.encryptor().encrypt(X), Y)
    assert_right(formed.group.decrypt(result, formed.shares(result)), (Y, X * Y), 1e-3)


def test_a_retrained_model_keeps_the_group(formed):
    def changed(x, y):
        return {"products": x * y, "total": (x - y).sum()}

    circuit = rl.build(changed, (X, Y), interface=circuit_for().interface, security=None, atol=2e-2)
    again = formed._replace(server=circuit.server(formed.group.evaluation_keys))
    assert_right(again.compute(), changed(X, Y))
    with pytest.raises(rl.PlanningError, match="has parties=3, not 2"):
        rl.build(changed, (X, Y), interface=circuit_for().interface, security=None, parties=2)


def test_a_saved_compilation_and_a_saved_circuit_keep_their_parties():
    captured = rl.from_bytes(fc.capture_model(function, (X, Y), ranges=(-1, 1), security=None, parties=4).to_bytes())
    circuit = rl.Circuit.from_compilation(fc.default_circuit_pipeline().run(captured))
    formed = form(rl.from_bytes(circuit.to_bytes()))
    assert len(formed.parties) == 4
    assert_right(formed._replace(server=pickle.loads(pickle.dumps(formed.server))).compute())


def _deep(x):
    for _ in range(70):
        x = x * x / 2 + 0.25
    return x


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (_deep, {}),
        (lambda x: x * x, {"feedback": {0: 0}, "steps": 3}),
        (lambda x: x * x, {"config": rl.CkksConfig.for_bootstrapping(8, security=None), "security": None}),
        (lambda x: x**8, {"config": rl.CkksConfig(8, 1, 60, None), "security": None}),
    ],
)
def test_what_needs_a_bootstrap_is_refused(model, options):
    with pytest.raises(rl.PlanningError, match=r"bootstrap.*parties cannot|parties cannot.*bootstrap"):
        rl.build(model, X, ranges=(-1, 1), parties=3, **options)


@pytest.mark.parametrize(("bits", "tolerance"), [(40, 1e-3), (66, 1e-9)])
def test_a_scale_too_small_for_the_flooding_is_refused(bits, tolerance):
    """The second has noise that a float64 would not show."""
    options = {
        "config": rl.CkksConfig(8, 1, bits, None, first_bits=bits + 16),
        "security": None,
        "tolerance": tolerance,
    }
    rl.build(lambda x: x * x + 4, X, ranges=(-1, 1), **options)
    with pytest.raises(rl.PlanningError, match="times the noise"):
        rl.build(lambda x: x * x + 4, X, ranges=(-1, 1), parties=3, **options)


@pytest.mark.parametrize("parties", [0, 33, -1, 2.5, True, "3"])
def test_a_wrong_number_of_parties(parties):
    with pytest.raises(rl.InputError, match="from 2 to 32"):
        rl.build(function, (X, Y), ranges=(-1, 1), parties=parties)


def test_one_holder_and_several_do_not_mix():
    single = circuit_for(1)
    assert single.interface.identity == circuit_for(None).interface.identity
    with pytest.raises(rl.InputError, match="new_client"):
        single.interface.new_party(0, group="g", allow_insecure=True)
    with pytest.raises(rl.InputError, match="new_party"):
        circuit_for().new_client()


def test_a_party_refuses_an_interface_that_protects_too_little():
    interface = circuit_for().interface
    with pytest.raises(rl.SecurityError, match="security=None"):
        interface.new_party(0, group="g")
    weak = replace(interface, outputs=tuple(replace(y, flooding=y.flooding / 2**12) for y in interface.outputs))
    with pytest.raises(rl.SecurityError, match="too weak"):
        weak.new_party(0, group="g", allow_insecure=True)
