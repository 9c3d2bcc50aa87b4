"""Seeded random models against PyTorch under real encryption, on inputs that calibration did not see."""

import pytest

from tests.circuit.matching import assert_matches_torch
from tests.circuit.random_models import random_model


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_random_model(seed):
    function, draw = random_model(seed)
    calibration = [draw() for _ in range(64)]
    assert_matches_torch(function, *draw(), calibration=calibration)
