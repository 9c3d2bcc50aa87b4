"""Each operation after the tensor passes, in the clear, on inputs that calibration has not seen."""

import pytest

from tests.circuit.operation_cases import CASES
from tests.compile.tensor.clear import assert_close, prepare

pytestmark = pytest.mark.slow

# The ranges alone allow a constant column, whose deviation is zero.
UNPROVABLE = {"correlation", "uneven columns"}


@pytest.mark.parametrize("name", CASES)
def test_calibrated(name):
    case = CASES[name]
    calibration = [case.draw(seed) for seed in range(1, 65)]
    compilation = prepare(case.function, case.draw(), calibration=calibration, public=case.public)
    assert_close(compilation, case.function, *case.draw())


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNPROVABLE])
def test_proven(name):
    case = CASES[name]
    compilation = prepare(case.function, case.draw(), ranges=(case.low, case.high), public=case.public)
    assert_close(compilation, case.function, *case.draw())
