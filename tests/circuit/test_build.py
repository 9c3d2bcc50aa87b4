"""The whole path: build, encrypt, run and decrypt."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom import compile as fc
from tests.circuit.running import run


class Square(nn.Module):
    def forward(self, x):
        return x * x


def small_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 7, stride=3), Square(), nn.Flatten(), nn.Linear(256, 64), Square(), nn.Linear(64, 10)
    return nn.Sequential(*layers).eval()


@pytest.fixture(scope="module")
def cnn():
    model, images = small_cnn(), torch.rand(40, 1, 28, 28)
    circuit = rl.build(model, images[:1], calibration=images, ranges=(0, 1))
    client = circuit.new_client()
    return model, images, circuit, client, circuit.server(client.evaluation_keys)


def test_a_cnn_matches_torch_at_128_bits(cnn):
    model, images, circuit, client, server = cnn
    expected = model(images).detach()
    logits = client.decrypt(server(client.encrypt(images[:1])))
    assert circuit.config.security == 128
    assert (logits.shape, logits.dtype) == ((1, 10), torch.float32)
    assert (logits - expected[:1]).abs().max() <= 1e-3 * expected.abs().max()


def test_rows_are_split_and_come_back_in_order(cnn):
    model, images, _, client, server = cnn
    expected = model(images[:3]).detach()
    assert torch.allclose(
        client.decrypt(server(client.encrypt(images[:3]))), expected, atol=1e-3 * expected.abs().max()
    )


def test_simulation_shows_noise_of_the_real_size(cnn):
    model, images, circuit, client, server = cnn
    expected = model(images[:8]).detach()
    real = (client.decrypt(server(client.encrypt(images[:8]))) - expected).std()
    assert real / 3 < (circuit.simulate(images[:8]) - expected).std() < real * 3
    assert (circuit.simulate(images[:8], noise=False) - expected).std() < real / 10


def test_the_report_matches_the_files_and_the_error(cnn):
    model, images, circuit, client, server = cnn
    report = circuit.report()
    assert report.key_bytes == pytest.approx(len(client.evaluation_keys.to_bytes()), rel=0.01)
    assert report.input_bytes == pytest.approx(len(client.encrypt(images[:1]).to_bytes()), rel=0.01)
    error = (client.decrypt(server(client.encrypt(images[:8]))) - model(images[:8])).abs().max()
    assert error <= report.errors[0] <= 16 * error
    assert (report.depth, report.multiplications, report.bootstraps) == (5, 2, 0)
    assert report.key_bytes < 40e6


def test_the_report_names_the_costliest_layer_and_plots(cnn):
    report = cnn[2].report()
    costliest = max(report.layers, key=lambda layer: layer.seconds)
    assert costliest.rotations > 0
    assert any(line.startswith(costliest.name) for line in str(report).splitlines())
    assert sum(layer.seconds for layer in report.layers) == pytest.approx(report.seconds)
    assert list(report.plot().axes[0].lines[0].get_ydata()) == [layer.depth for layer in report.layers]


def test_every_key_is_needed(cnn):
    _, images, circuit, client, _ = cnn
    keys = client.evaluation_keys
    used = set()

    class Watched(dict):
        def get(self, name, default=None):
            used.add(name)
            return super().get(name, default)

    circuit.server(rl.EvaluationKeys(keys.public, Watched(keys.switching)))(client.encrypt(images[:1]))
    assert used == set(keys.switching)


def test_a_used_server_and_its_circuit_pickle_and_copy(cnn, same_masks):
    _, images, circuit, client, server = cnn
    x = client.encrypt(images[:1])
    expected = client.decrypt(server(x))
    for other in (pickle.loads(pickle.dumps(server)), copy.deepcopy(circuit).server(client.evaluation_keys)):
        assert torch.equal(client.decrypt(other(x)), expected)
    with pytest.raises(rl.SecurityError):
        pickle.dumps(client)


def test_a_pickled_circuit_holds_no_calibration_input():
    samples = torch.rand(16, 8, dtype=torch.float64)
    data = pickle.dumps(rl.build(lambda x: x * x, samples[0], calibration=samples, security=None))
    assert not any(value.numpy().tobytes() in data for value in samples.flatten())


def test_results_keep_their_structure_and_public_inputs_stay_clear():
    def f(a, w, b):
        return {"sum": a + b, "parts": [a * w, (b * b).sum()]}

    a, w, b = torch.rand(3, 5).unbind()
    circuit = rl.build(f, (a, w, b), ranges=(0, 1), public=[1], security=None)
    client = circuit.new_client()
    server, pair = circuit.server(client.evaluation_keys), client.encrypt(a.tolist(), b.numpy())
    for result in (server(pair, w), server(pair[0], w, client.encryptor().encrypt(b, input=2))):
        torch.testing.assert_close(client.decrypt(result), f(a, w, b), atol=3e-3, rtol=0)


@pytest.mark.parametrize("security", [128, 192, 256])
def test_the_ring_follows_the_security_level(security):
    config = rl.build(lambda x: x**4, torch.ones(4), ranges=(-1, 1), security=security).config
    assert config.security == security
    assert config.log_n == {128: 13, 192: 13, 256: 14}[security]


@pytest.mark.parametrize("tolerance", [1e-1, 1e-5, 1e-10])
def test_the_scale_follows_the_tolerance(tolerance):
    x = torch.linspace(-1, 1, 50, dtype=torch.float64)
    circuit = rl.build(lambda x: x * x * x, x, ranges=(-1, 1), tolerance=tolerance)
    client = circuit.new_client()
    error = (client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x))) - x**3).abs().max()
    assert error <= circuit.report().errors[0] <= tolerance
    assert error > tolerance / 10_000


def test_an_impossible_tolerance_is_refused():
    config = rl.CkksConfig(10, 2, 24, None)
    with pytest.raises(rl.PlanningError, match=r"times the noise that is allowed, and errors of"):
        rl.build(lambda x: x * x, torch.ones(4), ranges=(-1, 1), tolerance=1e-7, config=config)


def test_float64_limits_the_tolerance():
    x = torch.linspace(-1, 1, 500, dtype=torch.float64)
    circuit = rl.build(lambda x: x * x * x, x, ranges=(-1, 1), tolerance=1e-13)
    assert (run(circuit, x) - x**3).abs().max() <= circuit.report().errors[0] <= 1e-13
    with pytest.raises(rl.PlanningError, match="No plan meets the tolerance"):
        rl.build(lambda x: x * x * x, x, ranges=(-1, 1), tolerance=1e-18)


def test_a_model_too_deep_for_its_parameters_names_its_depth():
    def f(x, y):
        for _ in range(5):
            x = x * y + x.flip(0)
        return x

    with pytest.raises(rl.PlanningError, match="depth of 5"):
        rl.build(f, (torch.ones(4), torch.ones(4)), ranges=(-1, 1), config=rl.CkksConfig(10, 3, 40, None))


def test_a_callers_pipeline_runs_in_place_of_the_default():
    seen = []

    class Watch:
        name = "watch"

        def run(self, compilation):
            seen.extend(op.name for op in compilation.program.walk())
            return fc.PassResult.unchanged(compilation.program)

    pipeline = fc.default_circuit_pipeline().before("assign-levels", Watch())
    circuit = rl.build(
        lambda a, b: a * b, (torch.ones(4), torch.ones(4)), ranges=(0, 1), security=None, pipeline=pipeline
    )
    assert "ringloom.logical.multiply" in seen
    assert [report.name for report in circuit.compilation.reports] == list(pipeline.names)


def test_a_sum_of_products_pays_for_one_relinearization_and_one_rescale():
    example = tuple(torch.ones(4) for _ in range(6))
    circuit = rl.build(lambda a, b, c, d, e, f: a * b + c * d - e * f, example, ranges=(-1, 1), security=None)
    names = [op.name.rpartition(".")[2] for op in circuit.program.walk()]
    assert [names.count(name) for name in ("multiply", "relinearize", "rescale")] == [3, 1, 1]


def test_columns_of_very_different_sizes_keep_their_own_precision():
    sizes = torch.tensor([1e-6, 1.0, 1e9], dtype=torch.float64)
    x = torch.rand(20, 3, dtype=torch.float64) * sizes
    circuit = rl.build(lambda x: (x * x).mean(0), x, ranges=(0, sizes), atol=1e-4 * sizes**2)
    client = circuit.new_client()
    result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x)))
    assert ((result - (x * x).mean(0)).abs() <= 1e-4 * sizes**2).all()
    assert circuit.config.scale_bits < 45
