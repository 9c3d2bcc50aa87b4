"""Each operation against PyTorch under real encryption, on toy rings and inputs that calibration did not see."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ringloom as rl
from tests.circuit.matching import assert_matches_torch
from tests.circuit.operation_cases import CASES

# Many levels each, and made of parts that other cases cover.
DEEP = {"extremes", "max pooling padded", "hard activations", "gru", "lstm", "other norms", "attention module", "norms"}
SLOTS = 64
CONFIG = rl.CkksConfig(log_n=7, max_depth=12, scale_bits=40, security=None)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in DEEP)) for name in CASES])
def test_operation(name):
    case = CASES[name]
    calibration = [case.draw(seed) for seed in range(1, 33)]
    assert_matches_torch(case.function, *case.draw(), calibration=calibration, public=case.public)


@pytest.mark.parametrize("size", [1, 31, SLOTS + 1])
def test_awkward_sizes(size):
    linear, convolution = nn.Linear(size, 3), nn.Conv1d(2, 3, 3, padding=1)

    def function(x, y):
        return (
            linear(x * y),
            convolution(x),
            (x @ y).square(),
            x.sum(1, keepdim=True) * y,
            torch.cat([y, x[1]]).roll(2).cumsum(0),
            F.silu(x.T),
        )

    assert_matches_torch(function, torch.rand(2, size) * 2 - 1, torch.rand(size), ranges=(-1, 1), config=CONFIG)
