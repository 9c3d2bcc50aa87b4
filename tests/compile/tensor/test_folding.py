"""What the tensor passes save: maps merged, constants folded, chains fused, and values kept near a size of 1."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from xdsl.dialects import scf

import ringloom as rl
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.maps.blocks import Convolution, Ones
from ringloom.compile.tensor.values import encrypted_values, facts_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp, PolynomialOp
from tests.circuit.operation_cases import Residual, trained
from tests.compile.tensor.clear import assert_close, depth, operations, prepare


def checked(function, *inputs, **options):
    compilation = prepare(function, inputs, **options or {"ranges": (-1, 1)})
    assert_close(compilation, function, *inputs)
    return compilation


def blocks(compilation):
    maps = [material_of(op, compilation.material_bindings) for op in operations(compilation, LinearOp)]
    return [[type(factor.block) for factor in linear.factors] for linear in maps]


def test_batch_norm_and_scalings_fold_into_a_convolution_that_stays_one():
    layers = nn.Sequential(
        trained(nn.BatchNorm2d(2)), nn.Conv2d(2, 4, 3, 2, groups=2), trained(nn.BatchNorm2d(4))
    ).eval()
    compilation = checked(lambda x: -layers(x / 3).flatten(1) * 0.7, torch.rand(1, 2, 7, 7))
    assert blocks(compilation) == [[Convolution]]
    assert not operations(compilation, semantic.Multiply)


def test_linear_layers_merge_unless_that_costs_more():
    wide, narrow = (nn.Sequential(nn.Linear(32, inner), nn.Linear(inner, 32)) for inner in (48, 2))
    assert [len(blocks(checked(model, torch.rand(32)))) for model in (wide, narrow)] == [1, 2]


def test_a_long_sum_of_computed_values_stays_a_sum():
    weights = torch.rand(5000)
    assert blocks(checked(lambda x: x.square() @ weights, torch.rand(5000))) == [[Ones]]


def test_a_long_weighted_sum_of_an_input_takes_one_level_and_a_rotation_for_each_halving():
    weights, x = torch.rand(5000), torch.rand(5000)
    assert depth(checked(lambda x: x @ weights, x)) == 1
    report = rl.build(lambda x: x @ weights, x, calibration=[x]).report()
    assert report.depth == 1 and report.rotations <= 13


def test_no_level_goes_to_scaling_around_polynomials_and_shortcuts():
    first, second = nn.Conv2d(2, 2, 3, padding=1), Residual().eval()
    compilation = checked(lambda x: second(F.gelu(first(x))), torch.rand(1, 2, 4, 4))
    multiplications = operations(compilation, semantic.Multiply)
    assert all(isinstance(op.operands[0].owner, LinearOp) and op.next_op.next_op is None for op in multiplications)


@pytest.mark.parametrize(
    "function", [lambda x: x * torch.sigmoid(x), lambda x: 1 / (1 + torch.exp(-3 * x)), lambda x: x.tanh().exp() - x**2]
)
def test_a_chain_on_one_variable_is_one_polynomial(function):
    assert len(operations(checked(function, torch.rand(3)), PolynomialOp)) == 1


def horner(x):
    total = x * 0.3
    for coefficient in (1, -2, 0.5, 3, -1, 2, 1):
        total = (total + coefficient) * x
    return total


@pytest.mark.parametrize(("function", "levels"), [(lambda x: x * x * x * x * x * x * x * x, 3), (horner, 5)])
def test_products_take_the_least_depth(function, levels):
    assert depth(checked(function, torch.rand(3))) <= levels


@pytest.mark.parametrize("factor", [1.0, 0.3])
def test_a_loop_spends_no_level_on_constants(factor):
    def function(x, y):
        return rl.repeat(9, lambda x: x * y * factor + 0.25, x)

    (loop,) = operations(
        checked(function, torch.rand(3), torch.rand(3) / 2, ranges={0: (0, 1), 1: (0, 0.7)}), scf.ForOp
    )
    assert sum(isinstance(op, semantic.Multiply) for op in loop.walk()) == 1


@pytest.mark.parametrize("size", [1e-9, 4000.0, 1e12])
def test_values_of_any_size_are_stored_near_one(size):
    compilation = checked(lambda x, y: x * y + size * x, torch.rand(3) * size, torch.rand(3) * size, ranges=(0, size))
    assert all(
        0.1 < facts_of(value).magnitude < 10 for value in encrypted_values(compilation.program.function().body.block)
    )


def test_columns_of_very_different_sizes_are_equally_exact():
    table = (torch.randn(400, 3, dtype=torch.float64) + 2) * torch.tensor([1e-3, 1, 1e4])
    compilation = checked(lambda x: (x - x.mean(0)) / x.std(0), table, calibration=table)
    facts = map(facts_of, encrypted_values(compilation.program.function().body.block))
    assert max(each.magnitude * each.sensitivity for each in facts) < 1e5
