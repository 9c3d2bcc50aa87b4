"""Seeded random programs, fused, against the interpreter, the engine and PyTorch."""

import random

import pytest
import torch

from ringloom import compile as fc
from ringloom.backend import OperationBackend
from ringloom.support.errors import StateError
from tests.backend.toy import SHIFTS, assert_same_bits, encrypted, names, ring, values

SEEDS = range(24)


def moves(engine, weights):
    """Each on ciphertexts, and on their values."""
    plain = engine.encode(weights)
    return [
        (lambda a, b, k: engine.add(a, b), lambda a, b, k: a + b),
        (
            lambda a, b, k: engine.add(engine.rotate(a, k), engine.rotate(b, 1)),
            lambda a, b, k: a.roll(k, -1) + b.roll(1, -1),
        ),
        (lambda a, b, k: engine.subtract(a, engine.rotate(a, k)), lambda a, b, k: a - a.roll(k, -1)),
        (
            lambda a, b, k: engine.add(engine.rotate(a, k), engine.rotate(a, 5)),
            lambda a, b, k: a.roll(k, -1) + a.roll(5, -1),
        ),
        (lambda a, b, k: engine.negate(a), lambda a, b, k: -a),
        (lambda a, b, k: engine.multiply(a, b), lambda a, b, k: a * b),
        (lambda a, b, k: engine.rescale(engine.relinearize(engine.multiply(a, b))), lambda a, b, k: a * b),
        (lambda a, b, k: engine.multiply_plaintext(a, weights), lambda a, b, k: a * weights),
        (
            lambda a, b, k: engine.multiply_plaintext(engine.rotate(a, k), plain),
            lambda a, b, k: a.roll(k, -1) * weights,
        ),
        (lambda a, b, k: engine.rescale(engine.multiply_plaintext(a, k / 8)), lambda a, b, k: a * k / 8),
        (lambda a, b, k: engine.add_plaintext(a, k / 4), lambda a, b, k: a + k / 4),
        (lambda a, b, k: engine.relinearize(a), lambda a, b, k: a),
        (lambda a, b, k: engine.rescale(a), lambda a, b, k: a),
        (lambda a, b, k: engine.rotate(a, k), lambda a, b, k: a.roll(k, -1)),
        (lambda a, b, k: engine.rotate_many(a, [0, k, 2])[1], lambda a, b, k: a.roll(k, -1)),
        (lambda a, b, k: engine.conjugate(a), lambda a, b, k: a),
        (lambda a, b, k: engine.from_ntt(a), lambda a, b, k: a),
        (lambda a, b, k: engine.drop_to(a, a.depth + 2), lambda a, b, k: a),
        (lambda a, b, k: engine.polynomial(a, [0.5, 0, 0.25], basis="power"), lambda a, b, k: 0.5 + a * a / 4),
    ]


def generate(seed):
    """A function of three ciphertexts, its arguments, and the values of its results."""
    engine, choose, weights = ring().engine, random.Random(seed), values(99)
    batches = [choose.choice([(), (), (), (2,), (3, 1)]) for _ in range(3)]
    arguments = [encrypted(i, *batch, depth=choose.choice([0, 0, 1])) for i, batch in enumerate(batches)]
    pool, clear, steps = list(arguments), [values(i, *batch) for i, batch in enumerate(batches)], []
    table = moves(engine, weights)
    while len(steps) < 16:
        move, k = choose.randrange(len(table)), choose.choice(SHIFTS)
        a, b = choose.randrange(max(0, len(pool) - 4), len(pool)), choose.randrange(len(pool))
        try:
            result = table[move][0](pool[a], pool[b], k)
        except StateError:
            continue
        expected = table[move][1](clear[a], clear[b], k)
        # A result whose slots are all equal may have been concealed, with randomness of its own.
        if result.scale < 2.0**90 and expected.abs().max() < 20 and expected.std(-1).min() > 1e-6:
            pool, clear, steps = [*pool, result], [*clear, expected], [*steps, (move, a, b, k)]
    outputs = [len(pool) - 1, *choose.sample(range(3, len(pool) - 1), 3)]

    def function(*given):
        known, table = list(given), moves(engine, weights)
        for move, a, b, k in steps:
            known.append(table[move][0](known[a], known[b], k))
        return [known[index] for index in outputs]

    return function, arguments, [clear[index] for index in outputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_results_have_the_interpreters_bits_while_no_rounding_moves(seed):
    function, arguments, _ = generate(seed)
    source, backend = fc.capture_eager(function, *arguments), OperationBackend()
    pipeline = fc.default_lower_and_fuse_pipeline(backend).replace("share-divisions")
    # Small limits cut the regions at every kind of place.
    small = pipeline.replace("form-fusion-regions", fc.FormFusionRegionsPass(7 + seed, 2))
    workspace = {"engine": ring().engine, "materials": source.material_bindings}
    interpreted = source.program.run(*arguments, workspace=workspace)
    for results in (function(*arguments), *(backend.link(each.run(source))(*arguments) for each in (pipeline, small))):
        for result, expected in zip(results, interpreted, strict=True):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_results_are_within_the_noise_elsewhere(seed):
    function, arguments, clear = generate(seed)
    decrypt = ring().secret.decrypt
    for fused, eager, expected in zip(fc.compile(function)(*arguments), function(*arguments), clear, strict=True):
        assert (fused.state, fused.batch_shape) == (eager.state, eager.batch_shape)
        assert (decrypt(fused) - expected).abs().max() < 4 * (decrypt(eager) - expected).abs().max() + 1e-9


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_lowered_programs_print_parse_and_run_in_the_interpreter(seed):
    function, arguments, _ = generate(seed)
    for left_out in (["share-divisions"], ["share-divisions", "form-fusion-regions"]):
        pipeline = fc.default_lower_and_fuse_pipeline()
        for name in left_out:
            pipeline = pipeline.replace(name)
        lowered = pipeline.run(fc.capture_eager(function, *arguments))
        again = type(lowered.program).parse(lowered.program.to_text())
        assert again.to_text() == lowered.program.to_text()
        results = again.run(*arguments, workspace={"engine": ring().engine, "materials": lowered.material_bindings})
        assert all(torch.equal(a.data, b.data) for a, b in zip(results, function(*arguments), strict=True))


def test_each_pass_changes_a_fifth_of_the_programs():
    changed = []
    for seed in SEEDS[:20]:
        function, arguments, _ = generate(seed)
        lowered = fc.default_lower_and_fuse_pipeline().run(fc.capture_eager(function, *arguments))
        assert "fusion.region" in names(lowered)
        changed += [report.name for report in lowered.reports if report.stats.transformed]
    for name in ("hoist-rotations", "lower-ckks-to-rns", "cancel-inverses", "share-divisions", "form-fusion-regions"):
        assert changed.count(name) >= 4, name
