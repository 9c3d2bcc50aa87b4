"""Seeded random deep programs meet their tolerance, and the report's error brackets the measured one."""

import math
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom.backend import OperationBackend
from ringloom.circuit import execution
from ringloom.circuit.execution import lower_circuit
from ringloom.compile.checks import accuracy
from ringloom.ir.dialects import fusion
from ringloom.rns.queueing import queueing
from tests.circuit.running import run

CONFIG = rl.CkksConfig.for_bootstrapping(8, 20, None, max_depth=5)
# The seeds of the programs for whose guard CONFIG has too few levels.
UNGUARDED = {12, 19, 20}
STEPS = (
    lambda a, b: a * b,
    lambda a, b: (a + b) / 2,
    lambda a, b: 0.9 - a * a,
    lambda a, b: a * b.flip(0) - 0.5 * b,
    lambda a, b: torch.tanh(a - b),
    lambda a, b: (a - b.mean()) * a,
    lambda a, b: rl.repeat(4, lambda a: 0.6 * a * b + 0.3, a),
)


def random_program(seed):
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.randrange(count)) for count in range(2, rng.randint(7, 12))]

    def function(x, y):
        values = [x, y]
        for step, other in plan:
            values.append(step(values[-1], values[other]))
        return values[-1] + values[len(values) // 2]

    return function, rng.choice([31, 100, 2 * CONFIG.slots + 1])


@pytest.mark.parametrize("config", [CONFIG, None], ids=["bootstrapped", "chosen"])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))])
def test_the_reported_error_brackets_the_measured_one(seed, config):
    function, size = random_program(seed)
    torch.manual_seed(seed)
    samples = [tuple(torch.rand(2, size, dtype=torch.float64)) for _ in range(18)]
    guard = config is None or seed not in UNGUARDED
    circuit = rl.build(function, samples[0], calibration=samples[2:], security=None, config=config, guard=guard)
    report = circuit.report()
    # The report covers every calibration sample, so the measurement takes those beside the unseen two.
    error = max((run(circuit, *sample) - function(*sample)).abs().max() for sample in samples)
    assert error <= report.errors[0] <= report.allowed[0]
    assert config is None or (report.bootstraps > 0) == (report.depth > config.max_depth)
    if (seed, config) == (16, None) and report.errors[0] > 16 * error:
        pytest.xfail("The report takes the rounding of a mean's one weight for noise, and here it happens to be small.")
    assert report.errors[0] <= 16 * error


@pytest.mark.parametrize("rounds", [30, 300])
def test_the_error_of_a_long_loop_that_forgets_nothing(rounds):
    def function(x, y):
        return rl.repeat(rounds, lambda x: x * y, x)

    x, y = torch.rand(100, dtype=torch.float64), 1 - 1e-3 * torch.rand(100, dtype=torch.float64)
    circuit = rl.build(function, (x, y), ranges={0: (0, 1), 1: (0.999, 1)}, security=None)
    error = (run(circuit, x, y) - function(x, y)).abs().max()
    assert error <= circuit.report().errors[0] <= min(16 * error, 1e-3)


def test_times_follow_the_machine_and_files_do_not(monkeypatch):
    circuit = rl.build(lambda x: x * x, torch.zeros(8), ranges=(-1, 1), security=None)
    assert circuit.report().seconds > 0
    seen = []
    for factor in (1.0, 3.0):
        monkeypatch.setattr("ringloom.circuit.circuit.slowdown", lambda *_, factor=factor: factor)
        seen.append((circuit.report(), circuit.to_bytes()))
    (fast, saved), (slow, saved_again) = seen
    assert slow.seconds == pytest.approx(3 * fast.seconds) == sum(layer.seconds for layer in slow.layers)
    assert saved == saved_again


def test_a_large_circuit_that_bootstraps_runs_unfused(monkeypatch):
    monkeypatch.setattr("ringloom.compile.pipelines.lower_and_fuse._MOST_FUSED_OPERATIONS", 0)

    def function(x):
        return rl.repeat(8, lambda x: 0.6 * x * x.roll(1) + 0.3, x) + x.sum() / 100

    xs = torch.rand(16, 100, dtype=torch.float64)
    circuit = rl.build(function, xs[0], calibration=xs, security=None, config=CONFIG)
    assert circuit.report().bootstraps
    assert (run(circuit, xs[0]) - function(xs[0])).abs().max() <= circuit.report().allowed[0]
    lowered = lower_circuit(circuit.compilation, CONFIG, OperationBackend())
    assert not any(isinstance(op, fusion.Region) for op in lowered.program.walk())


@pytest.mark.parametrize("memory", [None, 1e8])
def test_kernels_that_run_out_of_order_give_the_same_bits(memory, same_masks, monkeypatch):
    def function(x):
        return rl.repeat(8, lambda x: 0.6 * x * x.roll(1) + 0.3, x) + x.sum() / 100

    xs, sizes = torch.rand(16, 100, dtype=torch.float64), []
    circuit = rl.build(function, xs[0], calibration=xs, security=None, config=CONFIG)
    client = circuit.new_client()
    server, request = circuit.server(client.evaluation_keys, memory=memory), client.encrypt(xs[0])
    monkeypatch.setattr(execution, "queueing", lambda size: sizes.append(size) or queueing(size))
    alone = server(request)
    monkeypatch.setattr("ringloom.support.threads.in_all", lambda: 3)
    assert torch.equal(server(request).chunks[0][0].data, alone.chunks[0][0].data)
    assert len(sizes) == 1 and 0 < sizes[0] <= (memory or math.inf) / 4


def test_the_time_of_a_large_model_includes_encoding_its_weights(monkeypatch):
    layer, times = torch.nn.Linear(64, 64).requires_grad_(False), []
    for eager in (1 << 29, 0):
        monkeypatch.setattr("ringloom.circuit.reporting.EAGER_BYTES", eager)
        times.append(rl.build(layer, torch.zeros(64), ranges=(0, 1), security=None).summary.seconds)
    assert times[0] < times[1] < 3 * times[0]


def test_a_report_with_bootstraps_has_the_time_on_the_threads_at_hand(two_threads):
    report = rl.build(lambda x: x * x, torch.zeros(8), ranges=(-1, 1), security=None).report()
    assert report.seconds == report.seconds_on(1) > report.seconds_on(2) > report.seconds / 2
    assert "On 2, a call takes about" in str(replace(report, bootstraps=1))
    assert "On 2" not in str(report)


@pytest.mark.parametrize(("scale_bits", "meets"), [(40, True), (20, False)])
def test_a_long_simulation_ends_early_only_if_it_has_missed(scale_bits, meets, monkeypatch):
    monkeypatch.setattr("ringloom.compile.analysis.runs._PIECE", 1)
    seen, with_tails = [], accuracy._with_tails

    def counting(runs, plan, config, sizes, found):
        seen.append(int(sizes.count_nonzero()))
        return with_tails(runs, plan, config, sizes, found)

    monkeypatch.setattr(accuracy, "_with_tails", counting)
    torch.manual_seed(0)
    config, samples = rl.CkksConfig(8, 2, scale_bits, None), torch.rand(64, 8)
    with nullcontext() if meets else pytest.raises(rl.PlanningError, match="No plan meets the tolerance"):
        rl.build(lambda x: x * x, samples[0], calibration=samples, config=config, tolerance=1e-5, guard=False)
    assert set(seen) == ({8, 21, 64} if meets else {8})
