import numpy as np
import pytest

from ringloom.kernels.cpu.gathering import Gatherer, Separable


def test_every_finite_half_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.where(np.isfinite(halves), halves, 0).astype(np.float16)
    places, zero = np.arange(1 << 16)[None], np.zeros(1, np.int64)
    ones = Separable(np.ones(places.shape), np.ones((1, 1)))
    found = Gatherer(ones, [Separable(places, zero, None, halves)])((zero, zero), (zero, zero), 1 << 16)
    assert np.array_equal(found[0], halves.astype(np.float64))


@pytest.mark.parametrize("count", [0, 1, 2, 37])
def test_limits_keys_and_runs_that_wrap(count):
    draw = np.random.default_rng(count)
    factors = Separable(draw.random((3, 16)), draw.random((2, 4)))
    keys, weights = np.sort(draw.choice(60, count, replace=False)) * 2**33, draw.random(count, np.float32)
    limited = Separable(draw.integers(-3, 9, (3, 16)), draw.integers(-3, 3, (2, 4)), 7)
    sparse = Separable(
        draw.integers(-5, 40, (3, 16)) * 2**33, draw.integers(0, 30, (2, 4)) * 2**33, None, weights, keys
    )
    starts = [draw.integers(0, size, 20) for size in (3, 16, 2, 4)]
    found, entries = (
        Gatherer(factors, [limited, sparse])(starts[:2], starts[2:], 8),
        dict(zip(keys, weights, strict=True)),
    )
    for row, (output, end, source, start) in zip(found, zip(*starts, strict=True), strict=True):
        for run, value in enumerate(row):
            down, across = (output, (end + run) % 16), (source, (start + run) % 4)
            weight = float(entries.get(sparse.rows[down] + sparse.columns[across], 0))
            is_within = 0 <= limited.rows[down] + limited.columns[across] < 7
            assert value == factors.rows[down] * factors.columns[across] * weight * is_within


def test_a_start_outside_the_tables_is_refused():
    gatherer, zero = Gatherer(Separable(np.ones((2, 4)), np.ones((1, 4))), []), np.zeros(1, np.int64)
    with pytest.raises(ValueError, match="invalid entry"):
        gatherer((zero + 2, zero), (zero, zero), 4)
