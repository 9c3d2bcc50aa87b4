import gc

import numpy as np
import pytest

import ringloom as rl
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import encode_diagonals, encode_rows
from ringloom.ckks.evaluators import supply
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.transform_plan import plan_transform
from tests.ckks.rigs import make_rig

CONFIG = rl.CkksConfig(8, 4, security=None)
SHIFTS = {
    "none": [0],
    "one": [5],
    "band": range(-10, 11),
    "dense": range(128),
    "strided": range(0, 120, 6),
    "window": [row * 16 + column for row in (-1, 0, 1) for column in (-1, 0, 1)],
    "wrapped": [3, 131, -125, 64, -64],
}


@pytest.mark.parametrize("best_keys", [False, True])
@pytest.mark.parametrize("shifts", SHIFTS.values(), ids=SHIFTS)
def test_it_is_the_sum_of_diagonals_times_rotations(shifts, best_keys):
    rig = make_rig(CONFIG, rotations=rl.CkksEngine.rotations_for(CONFIG, shifts) if best_keys else shifts)
    values, diagonals = rig.values(2), {shift: rig.values(complex=shift == 5) for shift in shifts}
    result = rig.engine.linear_transform(rig.secret.encrypt(values, depth=1), diagonals)
    rig.check(result, sum(diagonal * np.roll(values, shift, -1) for shift, diagonal in diagonals.items()))
    assert (result.depth, result.scale, result.components) == (2, CONFIG.scale_at(2), 2)


def test_a_dense_matrix_needs_about_the_square_root_of_its_rotations():
    rotations = rl.CkksEngine.rotations_for(CONFIG, range(128))
    assert len(rotations) <= 17
    rig = make_rig(CONFIG, rotations=[7])
    with pytest.raises(rl.MissingKeyError, match=str(rotations).replace("[", r"\[")):
        rig.engine.linear_transform(rig.secret.encrypt([1.0]), dict.fromkeys(range(128), 1.0))


def test_numbers_short_vectors_and_a_scale_of_ones_choice():
    rig = make_rig(CONFIG, rotations=[1, 2])
    values, pattern = rig.values(), np.tile([1.0, -2.0], 64)
    x = rig.secret.encrypt(values, scale=1.3 * 2**38)
    result = rig.engine.linear_transform(x, {0: 2.0, 1: [3.0], 2: pattern}, scale=1.7 * 2**41)
    rig.check(result, 2 * values + 3 * np.eye(128)[0] * np.roll(values, 1) + pattern * np.roll(values, 2))
    assert result.scale == 1.7 * 2**41


@pytest.mark.parametrize(
    "wrong", [{}, [1.0], {0.5: 1.0}, {0: np.ones((2, 4))}, {0: np.ones(129)}, {0: [np.nan]}, {0: 1e300}]
)
def test_wrong_diagonals_are_refused(wrong):
    rig = make_rig(CONFIG)
    with pytest.raises(rl.InputError):
        rig.engine.linear_transform(rig.secret.encrypt([1.0]), wrong)


def random_matrix(random, inputs, outputs, babies, giants, period, chained):
    grid = [(o, g, i, b) for o in range(outputs) for g in giants for i in range(inputs) for b in babies]
    rows = [(*row, random.integers(20)) for row in grid if row[1:] == grid[0][1:] or random.random() < 0.9]
    return BlockMatrix(inputs, outputs, np.array(rows), random.uniform(-1, 1, (20, period)), chained=chained)


@pytest.mark.parametrize(
    ("shape", "raised"),
    [
        ((1, 1, range(-4, 4), [0, 8], 128, False), True),
        ((2, 3, [0, 1], [-16, 0, 8], 32, False), False),
        ((2, 2, range(6), [8, 16, 40], 4, True), None),
        ((9, 1, range(10), [0, 16], 64, True), True),
        ((3, 2, [0], [0], 1, False), False),
    ],
)
def test_block_matrices_on_all_three_evaluators(shape, raised):
    matrix = random_matrix(np.random.default_rng(0), *shape)
    assert raised in (None, plan_transform(matrix, 128).stays_raised(CONFIG.switching(1)))
    rig = make_rig(CONFIG, rotations=dict.fromkeys(matrix.shifts, 1))
    evaluator, clear, counter = rig.engine.evaluator, ClearEvaluator(CONFIG), CostCounter(CONFIG)
    values = rig.values(matrix.inputs)
    inputs = [rig.secret.encrypt(row, depth=int(index == 0)) for index, row in enumerate(values)]
    results = evaluator.block_transform(inputs, matrix)
    deferred = evaluator.block_transform(inputs, matrix, rescale=False)
    simulated = clear.block_transform([clear.encrypt(row, depth=1) for row in values], matrix)
    for expected, x, later, y in zip(matrix.apply(values), results, deferred, simulated, strict=True):
        rig.check(x, expected)
        rig.check(evaluator.rescale(later), expected)
        np.testing.assert_allclose(y.slots, expected, atol=1e-7)
    assert counter.block_transform([x.state for x in inputs], matrix) == [x.state for x in results]
    assert set(counter.keys.rotations) == {shift % 128 for shift in matrix.shifts}
    assert counter.rotations == matrix.counts.baby_steps + matrix.counts.giant_steps


@pytest.mark.parametrize("scale_bits", [30, 70])
@pytest.mark.parametrize("period", [8, 16, 128])
def test_compact_diagonals_give_the_bits_of_whole_ones(period, scale_bits, monkeypatch):
    matrix = random_matrix(np.random.default_rng(0), 1, 1, range(-4, 4), [0, 8], period, False)
    rig = make_rig(rl.CkksConfig(8, 2, scale_bits, security=None), cache_bytes=0, rotations=matrix.shifts)
    x = rig.secret.encrypt(rig.values())
    (found,) = rig.engine.evaluator.block_transform([x], matrix)

    def whole(runner, matrix, numbers, scale, basis):
        return encode_rows(runner, matrix.diagonals(numbers), scale, basis)

    monkeypatch.setattr(supply, "encode_diagonals", whole)
    assert (found.data == rig.engine.evaluator.block_transform([x], matrix)[0].data).all()


@pytest.mark.parametrize(
    ("scale_bits", "period", "factor", "nbytes"),
    [(40, 16, 1j, 8 * 32 * 5), (40, 16, 1, 8 * 16 * 5), (30, 16, 1, (8 + 4 * 4) * 16), (30, 2, 1, (8 + 4 * 4) * 16)],
)
def test_diagonals_are_encoded_once_and_go_with_their_matrix(scale_bits, period, factor, nbytes):
    config = rl.CkksConfig(8, 4, scale_bits, security=None)
    matrix = BlockMatrix(1, 1, np.zeros((1, 5), np.int64), np.linspace(-1, 1, period)[None] * factor)
    rig = make_rig(config, cache_bytes=1 << 20)
    evaluator, x, counter = rig.engine.evaluator, rig.secret.encrypt(rig.values()), CostCounter(config)
    for _ in range(2):
        evaluator.block_transform([x], matrix)
        counter.block_transform([x.state], matrix)
        assert evaluator.cache.nbytes == counter.encoded_bytes == nbytes
    pieces = encode_diagonals(evaluator.runner, matrix, [0], 1.0, config.basis(0)).pieces
    assert sum(piece.data.nbytes for piece in pieces) == nbytes
    del matrix, counter
    gc.collect()
    assert evaluator.cache.nbytes == 0


@pytest.mark.filterwarnings("error")
def test_a_diagonal_that_overflows_a_float_is_refused():
    rig = make_rig(CONFIG)
    with pytest.raises(rl.InputError, match="Scale the values down"):
        rig.engine.linear_transform(rig.secret.encrypt([1.0]), {0: [1e305, 1.0]})


@pytest.mark.parametrize("factor", [1, 1j], ids=["real", "complex"])
def test_with_no_cache_a_matrix_for_several_ciphertexts_is_encoded_once(factor, monkeypatch):
    """Its 72 diagonals take several tiles for each ciphertext, and an odd one is left when the inputs go in pairs."""
    steps = [(giant, baby) for giant in range(0, 72, 8) for baby in range(8)]
    terms = [(ct, giant, ct, baby, number) for ct in range(3) for number, (giant, baby) in enumerate(steps)]
    matrix = BlockMatrix(3, 3, np.array(terms), np.random.default_rng(0).uniform(-1, 1, (72, 128)) * factor)
    rig, encoded = make_rig(CONFIG, cache_bytes=0, rotations=matrix.shifts), []

    def counted(runner, matrix, numbers, *rest):
        encoded.extend(numbers)
        return encode_diagonals(runner, matrix, numbers, *rest)

    monkeypatch.setattr(supply, "encode_diagonals", counted)
    values = rig.values(3)
    results = rig.engine.evaluator.block_transform([rig.secret.encrypt(row) for row in values], matrix)
    for x, row in zip(results, values, strict=True):
        diagonals = zip(steps, matrix.values, strict=True)
        rig.check(x, sum(np.roll(diagonal * np.roll(row, baby), giant) for (giant, baby), diagonal in diagonals))
    assert sorted(encoded) == list(range(72))


def test_a_bootstrap_gives_the_same_bits_whatever_is_kept():
    """With no cache its keys are drawn, and its widest diagonals transformed, inside the kernels."""
    config = rl.CkksConfig.for_bootstrapping(log_n=8, security=None)
    rig = make_rig(config, cache_bytes=1 << 28, bootstrap=True)
    x = rig.secret.encrypt(rig.values(), depth=config.max_depth)
    expected = rig.engine.bootstrap(x).data
    for budget in (0, rig.engine.evaluator.cache.nbytes // 20):
        engine = rl.CkksEngine(config, rig.engine.keys, cache_bytes=budget)
        assert all((engine.bootstrap(x).data == expected).all() for _ in range(2))
        assert engine.evaluator.cache.nbytes <= budget
