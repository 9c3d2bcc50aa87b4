"""Bootstraps in straight code, loops, branches and feedback, on toy rings."""

import pytest
import torch

import ringloom as rl
from tests.circuit.running import assert_within, run

CONFIG = rl.CkksConfig.for_bootstrapping(8, 20, None, max_depth=4)


def operations(circuit, name):
    return [op for op in circuit.program.walk() if op.name.endswith(name)]


def step(x, y):
    return x * y + 0.25


def rounds(count):
    return lambda x, y: rl.repeat(count, lambda x: step(x, y), x)


def pair(size=8):
    return torch.rand(size), torch.rand(size) * 0.7


RANGES = {0: (0, 1), 1: (0, 0.7)}


@pytest.mark.parametrize("size", [8, 3 * CONFIG.slots])
def test_a_deep_residual_chain_takes_the_fewest_bootstraps(size):
    def f(x, y):
        for _ in range(6):
            x = (x * y + 0.25) * y - x * 0.25
        return x

    inputs = pair(size)
    circuit = rl.build(f, inputs, ranges=RANGES, config=CONFIG)
    # Twelve levels, four at a time; three ciphertexts go as a pair and one alone.
    assert circuit.report().bootstraps == (2 if size == 8 else 4)
    assert_within(run(circuit, *inputs), f(*inputs))


@pytest.mark.parametrize("count", [1, 3, 9, 14])
def test_one_bootstrap_serves_several_rounds(count):
    inputs = pair()
    circuit = rl.build(rounds(count), inputs, ranges=RANGES, config=CONFIG)
    assert circuit.report().depth == count
    assert circuit.report().bootstraps <= (0 if count <= 4 else -(-count // 4))
    assert_within(run(circuit, *inputs), rounds(count)(*inputs))


def test_a_long_loop_is_no_larger_than_a_short_one():
    short, long = (rl.build(rounds(count), pair(), ranges=RANGES, config=CONFIG) for count in (10, 1000))
    assert len(list(long.program.walk())) <= len(list(short.program.walk()))
    assert long.report().bootstraps == 250


def test_a_loop_that_only_adds_needs_no_bootstrap_and_stays_a_loop():
    def f(x, y):
        return rl.repeat(50, lambda total: total + x * y, x) * y

    inputs = pair()
    circuit = rl.build(f, inputs, ranges=RANGES, security=None)
    assert (circuit.config.max_depth, circuit.report().bootstraps, len(operations(circuit, "scf.for"))) == (2, 0, 1)
    assert_within(run(circuit, *inputs), f(*inputs))


def test_a_short_loop_is_unrolled_where_that_saves_bootstrapping():
    inputs = pair()
    circuit = rl.build(rounds(3), inputs, ranges=RANGES)
    assert (circuit.config.max_depth, circuit.report().bootstraps) == (3, 0)
    assert_within(run(circuit, *inputs), rounds(3)(*inputs))


def test_nested_loops_with_two_carried_values():
    def f(x, y):
        def outer(state):
            x = rl.repeat(5, lambda x: step(x, y), state[0])
            return x * 0.5, state[1] + x

        return rl.repeat(3, outer, (x, y))

    inputs = pair()
    for actual, expected in zip(
        run(rl.build(f, inputs, ranges=RANGES, config=CONFIG), *inputs), f(*inputs), strict=True
    ):
        assert_within(actual, expected)


def test_a_loop_may_start_from_a_free_transpose():
    def f(x):
        return rl.repeat(6, lambda x: x * x.flip(0) + 0.2, x.T)

    x = torch.rand(2, 7) * 0.7
    assert_within(run(rl.build(f, x, ranges=(0, 0.7), config=CONFIG), x), f(x))


def test_the_two_sides_of_a_public_branch_meet_at_one_level():
    def f(x, y, flag):
        deep = lambda x, y: step(step(step(step(step(x, y), y), y), y), y)  # noqa: E731
        return torch.cond(flag.sum() > 0, deep, lambda x, y: x + y, (x, y)) * y

    inputs = pair()
    circuit = rl.build(f, (*inputs, torch.ones(1)), ranges={**RANGES, 2: (-1, 1)}, public=[2], config=CONFIG)
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    assert operations(circuit, "scf.if")
    for flag in (torch.ones(1), -torch.ones(1)):
        assert_within(client.decrypt(server(client.encrypt(*inputs), flag)), f(*inputs, flag), 3e-3)


@pytest.mark.parametrize(("function", "bootstraps"), [(step, 1), (lambda x, y: x + y * y, 0)])
def test_feedback_runs_its_steps_and_no_more(function, bootstraps):
    x, y = pair()
    circuit = rl.build(function, (x, y), ranges=RANGES, feedback={0: 0}, steps=5, security=None)
    assert circuit.report().bootstraps == bootstraps
    client = circuit.new_client()
    server, (state, data) = circuit.server(client.evaluation_keys), client.encrypt(x, y)
    for _ in range(6):
        state, x = rl.from_bytes(server(state, data).to_bytes()), function(x, y)
    assert_within(client.decrypt(state), x, 2e-3)
    with pytest.raises(rl.StateError, match="fed back 5 times"):
        server(state, data)


def test_feedback_that_uses_up_levels_needs_parameters_that_bootstrap():
    with pytest.raises(rl.PlanningError, match="for_bootstrapping"):
        rl.build(step, pair(), ranges=RANGES, feedback={0: 0}, steps=5, config=rl.CkksConfig(8, 10, 40, None))


def test_build_weighs_a_larger_ring_against_bootstrapping():
    report = rl.build(rounds(150), pair(), ranges=RANGES).report()
    assert report.bootstraps > 0
    assert f"Chosen: N = 2^{report.config.log_n}" in str(report)
    report = rl.build(rounds(40), pair(), ranges=RANGES).report()
    assert {"no bootstrapping" in choice for choice in report.choices} == {True, False}


def test_a_while_loop_on_a_public_counter():
    def f(x, y, count):
        body = lambda i, x: (i + 1, step(x, y))  # noqa: E731
        return torch.while_loop(lambda i, x: i < count, body, (torch.zeros_like(count), x))[1]

    inputs = pair()
    circuit = rl.build(f, (*inputs, torch.tensor(3)), ranges={**RANGES, 2: (0, 9)}, public=[2], config=CONFIG)
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    for count in (0, 7):
        assert_within(client.decrypt(server(client.encrypt(*inputs), count)), rounds(count)(*inputs), 3e-3)


@pytest.mark.slow
def test_a_small_ring_is_weighed_at_the_low_precision_that_leaves_it_enough_levels():
    def function(x):
        for _ in range(12):
            x = x.roll(1, 1) + 0.03 * torch.sin(16 * x)
        return x

    x = torch.rand(128, 8192, generator=torch.Generator().manual_seed(0)) * 2 - 1
    circuit = rl.build(function, x[:1], calibration=x, tolerance=1e-2, guard=False)
    assert any(choice.startswith("N = 2^15") and ", bootstrapping" in choice for choice in circuit.report().choices)
