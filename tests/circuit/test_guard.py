"""An unusual input comes back right or flagged, row by row, and never as a wrong answer."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import ringloom as rl
from ringloom.cli import app, execute
from ringloom.client.saved.encrypted import save_nested
from tests.circuit.running import run

WIDE = (-1e3, 1e3)
TOY = rl.CkksConfig.for_bootstrapping(8, 18, None, max_depth=5)


def layers(*modules):
    return nn.Sequential(*modules).double().eval().requires_grad_(False)


def squaring_loop(x):
    return rl.repeat(8, lambda y: 0.5 * y * y + 0.1 * x, x * 0.3)


def models():
    torch.manual_seed(1)
    return {
        "logistic": (layers(nn.Linear(6, 1), nn.Sigmoid()), {}),
        "relu": (
            layers(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 2)),
            {"tolerance": 1e-2},
        ),
        "tanh": (layers(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2)), {}),
        "norm": (layers(nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 4), nn.Softmax(-1)), {}),
        "loop": (squaring_loop, {"config": TOY}),
    }


MODELS = models()


def table(rows=256, seed=0):
    return torch.randn(rows, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def build(function, rows=4, **options):
    return rl.build(function, table(rows), calibration=table(), ranges=WIDE, security=None, **options)


def encrypted_run(circuit):
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    return client, lambda *inputs: server(client.encrypt(*inputs))


def pushed(row, step, column):
    """The row, ever further out, until it is 30 times as far; or one column, until that is 300 times as far."""
    factors = step ** torch.arange(int(math.log(30 if column is None else 300, step)))[:, None].double()
    return row * (factors if column is None else factors ** (torch.arange(6) == column))


@pytest.mark.parametrize("column", [None, 2], ids=["row", "column"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("step", [1.07, pytest.param(1.005, marks=pytest.mark.slow)])
def test_a_row_that_is_pushed_outward_is_right_or_flagged(name, column, step):
    function, options = MODELS[name]
    circuit = build(function, **options)
    (client, run), allowed = encrypted_run(circuit), circuit.report().allowed[0]
    x = table(4, seed=1)[None].repeat(len(rows := pushed(table(1, 2).sign() * 1.1, step, column)), 1, 1)
    x[:, 1] = rows
    x = x.flatten(0, 1)
    results = client.decrypt(run(x), invalid="nan")
    flagged = results.isnan().any(1)
    assert (results - function(x))[~flagged].abs().max() <= 3 * allowed
    assert not flagged[:8].any() and flagged[-3]
    # The first rows to be flagged cost no others, unless one step goes past a pole or far up a series of high degree.
    if name != "norm" and (name != "relu" or step < 1.01):
        assert flagged.view(-1, 4)[flagged.view(-1, 4).any(1)][0].tolist() == [False, True, False, False]
    # The simulation flags the same, but for a few at the edges.
    assert (circuit.simulate(x, invalid="nan").isnan().any(1) != flagged).view(-1, 4).any(1).sum() <= 0.05 * len(rows)


def test_a_row_that_is_pulled_towards_a_pole_is_right_or_flagged():
    function = layers(nn.LayerNorm(6))
    circuit = build(function, rows=1)
    client, run = encrypted_run(circuit)
    x = table(1, 3) * 0.9 ** torch.arange(60.0)[:, None]
    results = client.decrypt(run(x), invalid="nan")
    flagged = results.isnan().any(1)
    assert (results - function(x))[~flagged].abs().max() <= 3 * circuit.report().allowed[0]
    assert flagged[-1] and not flagged[0]


@pytest.fixture(scope="module")
def logistic():
    function = MODELS["logistic"][0]
    circuit, x = build(function), table(10, seed=5)
    # Just outside the fitted interval, and past the edge where the blur of the evidence decides.
    steps = pushed(function[0].weight[0].sign(), 1.01, None)
    x[6] = steps[circuit.simulate(steps.repeat_interleave(4, 0), invalid="nan")[::4, 0].isnan()][12]
    return function, circuit, x, *encrypted_run(circuit)


def test_the_error_names_the_rows_and_nan_keeps_the_others(logistic):
    function, circuit, x, client, run = logistic
    for attempt in (lambda: client.decrypt(run(x)), lambda: circuit.simulate(x)):
        with pytest.raises(rl.DecryptionError, match=r"Row 6 .*invalid=.nan.") as caught:
            attempt()
        assert caught.value.rows == pickle.loads(pickle.dumps(caught.value)).rows == (6,)
    results, others = client.decrypt(rl.from_bytes(run(x).to_bytes()), invalid="nan"), torch.arange(10) != 6
    assert results[6].isnan().all() and (results - function(x))[others].abs().max() <= 1e-3
    with pytest.raises(rl.InputError, match="invalid must be"):
        client.decrypt(run(x), invalid="skip")


def test_a_gross_overrun_costs_its_own_ciphertext_and_no_other(logistic):
    function, circuit, x, client, run = logistic
    x = x.clone()
    x[6] = 900 * function[0].weight[0].sign()
    for results in (client.decrypt(run(x), invalid="nan"), circuit.simulate(x, invalid="nan")):
        assert results.isnan().flatten().nonzero().flatten().tolist() == [4, 5, 6, 7]


def test_rows_in_other_ciphertexts_of_one_call_survive():
    x = table(300, 7)[:, :1].clamp(-2, 2)
    options = {"config": rl.CkksConfig(8, 9, 40, None), "ranges": WIDE}
    circuit = rl.build(torch.tanh, x, calibration=table(900)[:, :1], **options)
    client, run = encrypted_run(circuit)
    x[140] = 900
    assert client.decrypt(run(x), invalid="nan").isnan().flatten().nonzero().flatten().tolist() == list(range(128, 256))


def test_a_result_without_rows_is_flagged_whole_and_whole_numbers_come_as_floats():
    circuit = build(lambda x: {"mean": x.tanh().mean(), "count": (x.sum(0) > 0.5).sum()})
    (client, run), x = encrypted_run(circuit), table(4, 1)
    assert client.decrypt(run(x))["count"].dtype == torch.int64
    assert client.decrypt(run(x), invalid="nan")["count"] == (x.sum(0) > 0.5).sum().double()
    x[0, 0] = 9
    with pytest.raises(rl.DecryptionError) as caught:
        client.decrypt(run(x)["count"])
    assert caught.value.rows is None
    assert all(y.isnan() for y in client.decrypt(run(x), invalid="nan").values())


def test_an_overrun_in_an_early_step_of_feedback_is_remembered():
    def step(first, second, x):
        return 0.1 * first + x.tanh(), 0.1 * second + first

    zeros, samples = torch.zeros(6, dtype=torch.float64), table(64)
    options = {"feedback": {0: 0, 1: 1}, "steps": 9, "ranges": {0: (-2, 2), 1: (-2, 2), 2: WIDE}, "security": None}
    circuit = rl.build(step, (zeros, zeros, zeros), calibration=[(zeros, zeros, x) for x in samples], **options)
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    limit = next(
        v
        for v in torch.arange(3, 12, 0.05)
        if circuit.simulate(zeros, zeros, zeros + v * (torch.arange(6) == 3), invalid="nan")[0].isnan().any()
    )
    for overruns in (False, True):
        state = client.encrypt(zeros, zeros, zeros)[:2]
        for number, x in enumerate(samples[:10].clone()):
            x[3] = limit * 1.005 if overruns and number == 1 else x[3]
            state = [rl.from_bytes(y.to_bytes()) for y in server(*state, client.encrypt(x, input=2))]
        assert client.decrypt(state[1], invalid="nan").isnan().tolist() == [False, False, False, overruns, False, False]


@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_a_guard_goes_through_branches_and_while_loops(flag):
    def function(x, flag):
        y = torch.cond(flag > 0.5, lambda x: (2 * x).tanh(), lambda x: x * 0.1, (x,))
        return torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y + x.sin()), (flag * 1, y))[1]

    samples = [
        (x, torch.tensor(float(number % 2), dtype=torch.float64)) for number, x in enumerate(table(24).clamp(-2, 2))
    ]
    circuit = rl.build(
        function, samples[0], calibration=samples, ranges={0: WIDE, 1: (0, 1)}, public=[1], security=None
    )
    client, x, flag = circuit.new_client(), table(1, 9)[0].clamp(-2, 2), torch.tensor(flag, dtype=torch.float64)
    server = circuit.server(client.evaluation_keys)
    assert (
        client.decrypt(server(client.encrypt(x), flag)) - function(x, flag)
    ).abs().max() <= circuit.report().allowed[0]
    for x[4] in (4, 5, 6):
        error = client.decrypt(server(client.encrypt(x), flag), invalid="nan")[4] - function(x, flag)[4]
        assert error.isnan() or error.abs() <= circuit.report().allowed[0]
    assert error.isnan()


def test_the_guard_is_absent_where_it_is_not_needed_or_not_wanted():
    x, options = table(4), {"security": None}
    unguarded = [
        rl.build(torch.tanh, x, ranges=(-3, 3), **options),
        rl.build(torch.tanh, x.clamp(-1, 1), calibration=table().clamp(-1, 1), ranges=(-1, 1), **options),
        build(lambda x: (x * x).sum(1)),
        build(torch.tanh, guard=False),
    ]
    assert [circuit.guard for circuit in unguarded] == [None] * 4
    assert build(torch.tanh).guard is not None


def test_the_guard_at_most_doubles_a_small_result(logistic):
    function, _, x, _, run = logistic
    _, plain = encrypted_run(build(function, guard=False))
    assert len(plain(x[:4]).to_bytes()) < len(run(x[:4]).to_bytes()) <= 2 * len(plain(x[:4]).to_bytes())


def test_an_interface_or_a_config_without_room_for_the_guard_is_refused():
    def built(**options):
        return build(lambda x: (x / 8).tanh(), tolerance=1e-2, **options)

    first = built(guard=False)
    for options in ({"interface": first.interface}, {"config": first.config}):
        with pytest.raises(rl.PlanningError, match=r"too few levels or keys for the guard.*guard=False"):
            built(**options)
        assert built(guard=False, **options).guard is None
    assert built(interface=built().interface).guard is not None


def test_a_comparison_under_ranges_needs_room_for_its_guard_too():
    def function(x):
        return x.sum(1) > 0

    options = {"ranges": (-1, 1), "security": None}
    first = rl.build(function, table(4), guard=False, **options)
    assert first.guard is None and rl.build(function, table(4), **options).guard is not None
    with pytest.raises(rl.PlanningError, match="guard=False"):
        rl.build(function, table(4), config=first.config, **options)


def test_evidence_that_does_not_fit_is_refused(logistic):
    *_, x, client, run = logistic
    result = run(x[:4])
    for evidence in (run(x).evidence, replace(result.evidence, layout=client.interface.inputs[0].layout)):
        with pytest.raises(rl.InputError, match="damaged"):
            client.decrypt(replace(result, evidence=evidence))


def test_the_command_names_the_rows_and_can_write_the_others(logistic, tmp_path, capsys):
    *_, x, client, run = logistic
    client.save(tmp_path / "secret")
    save_nested(run(x), tmp_path / "result")
    command = ["decrypt", str(tmp_path / "secret"), str(tmp_path / "result")]
    refused, written = (CliRunner().invoke(app, command + more) for more in ([], ["--invalid", "nan"]))
    assert refused.exception.rows == (6,)
    with pytest.raises(SystemExit):
        execute(command)
    assert "--invalid nan" in capsys.readouterr().err
    assert "Row 6" in written.stderr
    assert [line == "nan" for line in written.stdout.split()] == [row == 6 for row in range(10)]


@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 1), (4, 1), (16, 1), (1, 6), (1, 128), (2, 64), (4, 128), (4, 5, 7)], ids=str
)
def test_evidence_that_wraps_back_to_a_sound_number_is_flagged(shape):
    """The second result has no polynomial behind it, so only the evidence can tell of the overrun."""
    samples = torch.rand(200, *shape[1:], dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    options = {"calibration": samples, "ranges": WIDE, "config": rl.CkksConfig(8, 9, 50, None)}
    circuit = rl.build(lambda x: (x.tanh(), x / 1e3 + 1), samples[: shape[0]], **options)
    (client, run), ones = encrypted_run(circuit), torch.ones(shape, dtype=torch.float64)

    def opened(size):
        """The result, and the constant coefficient of its evidence: the mean of all slots."""
        result = run(size * ones)[1]
        x = result.evidence.chunks[0][0]
        return result, client.secret.slots_of(x).real.mean(), x.config.modulus(x.depth) / x.scale

    # Equal elements are the worst case, as all their powers are equal too. The evidence grows as a power of their size.
    low = next(size for size in 1.03 ** torch.arange(99.0).double() if opened(size)[1] > 10)
    sizes, means = [low, 1.01 * low], [opened(low)[1], opened(1.01 * low)[1]]
    room = opened(low)[2]
    for _ in range(8):
        power = math.log(means[-1] / means[0]) / math.log(sizes[-1] / sizes[0])
        sizes.append(sizes[-1] * ((room + 0.4) / means[-1]) ** (1 / power))
        result, mean, _ = opened(sizes[-1])
        means.append(mean + room)
    assert 0.2 < mean < 0.6
    assert client.decrypt(result, invalid="nan").isnan().all()
    assert not client.decrypt(run(0.9 * ones)[1]).isnan().any()


def test_a_chain_for_a_kink_is_right_inside_its_interval_and_flagged_outside():
    torch.manual_seed(0)
    weights, samples = torch.randn(4, 8, 8, dtype=torch.float64) / 3, torch.randn(101, 8, dtype=torch.float64)

    def function(x):
        for weight in weights:
            x = (x @ weight).relu()
        return x

    circuit = rl.build(function, samples[0], calibration=samples[1:], ranges=(-40, 40), tolerance=2e-3, security=None)
    assert any(fit.breaks for fit in circuit.reference.fits)
    assert (run(circuit, samples[0]) - function(samples[0])).abs().max() <= circuit.report().allowed[0]
    with pytest.raises(rl.DecryptionError):
        run(circuit, 40 * weights[0, :, 0].sign())
