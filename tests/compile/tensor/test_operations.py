"""Each operation after the tensor passes, in the clear, on inputs that calibration has not seen."""

import pytest

from tests.circuit.operation_cases import CASES
from tests.compile.tensor.clear import assert_close, prepare


@pytest.mark.parametrize("name", CASES)
def test_calibrated(name):
    case = CASES[name]
    calibration = [case.draw(seed) for seed in range(1, 65)]
    compilation = prepare(case.function, case.draw(), calibration=calibration, public=case.public)
    assert_close(compilation, case.function, *case.draw())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_proven(name):
    case = CASES[name]
    compilation = prepare(case.function, case.draw(), ranges=(case.low, case.high), public=case.public)
    assert_close(compilation, case.function, *case.draw())
