"""Training from an ordinary loss function, with data, labels and weights all encrypted."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ringloom as rl
from tests.circuit.matching import assert_matches_torch


def descend(loss, weights, *data, rate):
    gradients = torch.func.grad(loss)(weights, *data)
    return tuple(weight - rate * gradient for weight, gradient in zip(weights, gradients, strict=True))


def test_a_two_layer_network_trains_as_in_pytorch():
    def loss(weights, x, y):
        first, bias, second = weights
        return F.mse_loss(torch.tanh(F.linear(x, first, bias)) @ second, y)

    def train(x, y, *weights):
        return rl.repeat(4, lambda weights: descend(loss, weights, x, y, rate=0.3), weights)

    x = torch.randn(8, 3)
    y, weights = x[:, 0] * 0.8, (torch.randn(4, 3) / 2, torch.zeros(4), torch.randn(4) / 2)
    assert loss(train(x, y, *weights), x, y) < loss(weights, x, y) / 2
    assert_matches_torch(train, x, y, *weights)


def test_softmax_regression_on_encrypted_class_labels():
    def step(weight, x, labels):
        return descend(lambda weights: F.cross_entropy(x @ weights[0], labels), (weight,), rate=1.0)[0]

    assert_matches_torch(step, torch.randn(2, 3) / 2, torch.randn(5, 2), torch.tensor([0, 2, 1, 1, 0]))


@pytest.mark.slow
def test_the_breast_cancer_example_at_128_bits():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_breast_cancer.py"))
    table, labels = example["load_table"]()
    assert_matches_torch(example["train"], table[example["HELD_OUT"] :], labels[example["HELD_OUT"] :], security=128)
