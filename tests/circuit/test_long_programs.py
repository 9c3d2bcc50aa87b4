"""Long sums and tensors of many pieces: depth must not grow with their length, nor work faster than it."""

import random
import sys
from functools import partial

import pytest
import torch

import ringloom as rl
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import FunctionOp, LinearOp, PolynomialOp
from tests.circuit.matching import assert_matches_torch
from tests.compile.tensor.clear import assert_close, depth, operations, prepare
from tests.compile.tensor.clear import run as evaluated


def stacked(rows):
    return torch.stack(list(rows))


def joined(rows):
    return torch.cat(list(rows))


def grown(rows):
    whole, *others = rows
    for row in others:
        whole = torch.cat([whole, row])
    return whole


def assigned(rows):
    rows = list(rows)
    whole = torch.ones(len(rows) + 1, *rows[0].shape)
    for i, row in enumerate(rows):
        whole[i] = row
    return whole


def calls_made(function, example):
    """By one build, to Python functions. It stands for time, and does not depend on the machine."""
    count = 0

    def tick(frame, event, argument):
        nonlocal count
        count += 1

    before = sys.gettrace()
    sys.settrace(tick)
    try:
        rl.build(function, example, ranges=(-1, 1), security=None)
    finally:
        sys.settrace(before)
    return count


def sum_of_products(count):
    shifts = torch.rand(count, 2).tolist()
    return lambda x: sum((x + a) * (x - b) for a, b in shifts), torch.rand(4)


def stack_of_products(count):
    return lambda x: stacked(x[i] * x[i - 1] * (i + 1) for i in range(count)), torch.rand(count, 2)


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (sum_of_products, 6),
        pytest.param(sum_of_products, 100, marks=pytest.mark.slow),
        pytest.param(stack_of_products, 10, marks=pytest.mark.slow),
    ],
)
def test_ten_times_the_length_takes_ten_times_the_work(model, count):
    calls_made(*model(3))
    assert calls_made(*model(10 * count)) <= 11 * calls_made(*model(count))


@pytest.mark.parametrize(("join", "count"), [(stacked, 30), (joined, 30), (grown, 30), (assigned, 30), (stacked, 100)])
def test_scaled_rows_come_together_in_one_level(join, count):
    x = torch.rand(count, 4)
    circuit = assert_matches_torch(lambda x: join(x[i] * (i + 1) for i in range(count)), x, ranges=(0, 1))
    assert circuit.report().depth <= 1


@pytest.mark.parametrize("join", [stacked, joined, grown, assigned])
def test_the_depth_of_computed_rows_does_not_grow_with_their_number(join):
    def function(x):
        return join(x[i] * x[i - 1] * (i + 1.5) + i for i in range(len(x)))

    x = torch.rand(12, 3)
    compilation = prepare(function, x, ranges=(0, 1))
    assert_close(compilation, function, x)
    assert depth(compilation) <= 4


ROW_WEIGHTS = torch.randn(3, 2, generator=torch.Generator().manual_seed(0))
ROW_WORK = {
    "products": lambda x, i: x[i] * x[i - 1] * i + i,
    "elements": lambda x, i: (x[3, i % 3] - x[i, 0] * 2) ** 3,
    "a layer": lambda x, i: torch.tanh(x[i] @ ROW_WEIGHTS + i / 100) * x[0, :2],
}


@pytest.mark.parametrize("name", ROW_WORK)
@pytest.mark.parametrize(
    "join", [torch.stack, pytest.param(lambda rows: torch.hstack(rows) * 2, marks=pytest.mark.slow)]
)
def test_a_loop_over_many_rows_is_done_once(name, join):
    def function(x):
        return join([ROW_WORK[name](x, i) for i in range(len(x))])

    assert assert_matches_torch(function, torch.rand(16, 3), ranges=(0, 1)).report().multiplications < 16


@pytest.mark.parametrize(("largest", "functions"), [(0, 1), (4, 16)])
def test_columns_of_different_sizes_keep_their_own_polynomials(largest, functions):
    def function(x):
        return torch.stack([column.log() for column in x.T], 1)

    x = (torch.rand(65, 16) + 0.5) * torch.logspace(0, largest, 16)
    compilation = capture_circuit(function, x[:1], calibration=x[1:])
    assert len(operations(compilation, FunctionOp)) == functions
    assert torch.allclose(evaluated(compilation, x[:1])[0].float(), function(x[:1]), atol=1e-6)


@pytest.mark.slow
def test_many_stacked_comparisons_stay_exact():
    x = torch.arange(16.0) + torch.tensor([0.0, 1e-5] * 8)
    assert_matches_torch(lambda x: torch.stack([x[i] > i for i in range(16)]), x, ranges=(0, 16))


def test_rows_that_are_updated_in_place_do_not_wait_for_each_other():
    def function(x):
        y = x.clone()
        for i in range(len(x)):
            y[i] = y[i] * y[i] * (i + 1)
        y[:, 1] *= 3
        return y

    assert assert_matches_torch(function, torch.rand(10, 4), ranges=(0, 1)).report().depth <= 3


def test_a_row_may_read_the_one_before():
    def function(x):
        y = torch.zeros(4, 3)
        for i in range(4):
            y[i] = x[i] * (y[i - 1] + 1)
        return y, y.T * 2, y.sum(0)

    assert_matches_torch(function, torch.rand(4, 3), ranges=(0, 1))


def test_a_sum_of_scaled_terms_is_no_deeper_than_a_short_one():
    def function(count, x):
        total = x * x
        for i in range(count):
            total = (x + i / 20) * (x - 1) * (i / 7 + 0.9) + total + 0.1
        return total

    short, long = (assert_matches_torch(partial(function, n), torch.rand(4), ranges=(0, 1)) for n in (2, 20))
    assert long.report().depth == short.report().depth


@pytest.mark.parametrize(
    "function",
    [
        lambda *t: torch.stack(t).mean(0),
        lambda *t: torch.stack(t, 2).sum(2),
        lambda *t: (torch.stack(t) * torch.tensor([0.2, 0.3, 0.5]).view(3, 1, 1, 1, 1) + 1).sum(0),
        lambda *t: torch.stack(t, -1) @ torch.tensor([0.2, 0.3, 0.5]),
    ],
)
def test_a_sum_along_a_stack_moves_nothing(function):
    inputs = tuple(torch.rand(3, 8, 8, 3, 3))
    compilation = prepare(function, inputs, ranges=(0, 1))
    assert_close(compilation, function, *inputs)
    assert not operations(compilation, LinearOp)


def test_the_mean_of_stacked_weights_is_the_circuit_of_their_sum():
    inputs = tuple(torch.rand(3, 64, 64, 3, 3))
    stack, plain = (
        rl.build(function, inputs, calibration=[inputs] * 2)
        for function in (lambda *t: torch.stack(t).mean(0), lambda *t: sum(t) / 3)
    )
    assert [op.name for op in stack.program.walk()] == [op.name for op in plain.program.walk()]


def test_equal_work_is_done_once_and_unequal_work_twice():
    weights = torch.rand(64, 64) / 32
    other = weights.clone()
    other[0, 1] += 1

    def function(x):
        return torch.tanh(x @ weights + 0.5) * torch.tanh(x @ weights + 0.5).flip(0) + torch.tanh(x @ other + 0.5)

    x = torch.rand(64)
    compilation = prepare(function, x, ranges=(0, 1))
    assert_close(compilation, function, x)
    assert len(operations(compilation, PolynomialOp)) == 2


def test_a_product_and_its_mirror_image_are_one():
    compilation = prepare(lambda x, y: x * y + (y * x).flip(0), (torch.rand(4), torch.rand(4)), ranges=(0, 1))
    assert len(operations(compilation, semantic.Multiply)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_terms_that_cancel_exactly(dtype):
    def function(x, y):
        return 0.3 * (x + y) ** 2 - 0.3 * x**2 - 0.6 * x * y - 0.3 * y**2

    assert_matches_torch(function, *torch.rand(2, 4, dtype=dtype), ranges=(-1, 1), atol=1e-3)
    assert_matches_torch(lambda x, y: function(x, y) * y + x, *torch.rand(2, 4, dtype=dtype), ranges=(-1, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * (w.half() == 0.3),
        lambda x, w: x * (w.half() == 0.3).float().flip(0) * 5,
        lambda x, w: x * (w.half() == 0.3).sum(),
        lambda x, w: x * (100 * (w.half() == 0.3) + 1),
    ],
)
def test_a_public_comparison_may_hold_where_no_sample_had_it(function):
    assert_matches_torch(function, torch.rand(4), torch.full((4,), 0.3), ranges=(-1, 1), public=[1], atol=1e-2)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))])
def test_random_piecework_keeps_its_value(seed):
    def function(x):
        draw, pool = random.Random(seed), [x, x * x]
        for _ in range(8):
            a, b, i, j = *draw.choices(pool[-3:], k=2), draw.randrange(4), draw.randrange(4)
            match draw.randrange(6):
                case 0:
                    new = torch.cat([a[:i], b[i:] * (j - 1.5) + 1])
                case 1:
                    new = a.clone()
                    new[i] = b[:, j] * torch.arange(4) - j
                case 2:
                    new = torch.stack([a[i], b[j], -a[j], torch.ones(4)], 1)
                case 3:
                    new = torch.stack([a, b.T, x]).mean(0)
                case 4:
                    new = a.tril() + b.triu(1).flip(0).flip(1).T * 0.5
                case _:
                    new = a * b[i] / 4
            pool.append(new)
        return pool[-1], pool[-2][1], pool[-4].sum(0)

    x = torch.rand(4, 4)
    assert_close(prepare(function, x, calibration=torch.rand(16, 4, 4)), function, x)
