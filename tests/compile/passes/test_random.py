"""Each pass keeps the results of random programs, their text, and their source locations."""

from functools import cache

import numpy as np
import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom import jit
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.compile.pass_text import built_in_passes
from ringloom.ir import Program, analyze_requirements, state_of
from ringloom.ir.locations import source_of
from ringloom.support.errors import StateError
from tests.ir.random_programs import SLOTS, SOURCE, PlainEvaluator, random_arguments, random_program

# The last two once broke a pass.
SEEDS = (*range(18), 182, 190)
CONFIG = rl.CkksConfig(log_n=5, max_depth=40, scale_bits=45, security=None)
LOWERING = (*jit.default_pipeline().passes[1:], fc.AssignCkksStatesPass(), fc.LowerMessagePreparationPass())
OPTIMISATIONS = tuple(dict.fromkeys(fc.default_optimization_pipeline().passes))
# After lowering, these have something left to do. The others must still do no harm.
USEFUL_WHEN_LOWERED = ("eliminate-dead-values", "reuse-intermediates", "hoist-invariants", "merge-rotations")


def run(program, *passes):
    return fc.Pipeline(passes).run(fc.Compilation(program, {rl.CkksConfig: CONFIG}))


@cache
def staged(seed, stage):
    """The program after that many lowering passes."""
    return random_program(seed) if stage == 0 else run(staged(seed, stage - 1), LOWERING[stage - 1]).program


@cache
def expected(seed, rounds):
    evaluator = PlainEvaluator(staged(seed, 0))
    with np.errstate(all="ignore"):
        return evaluator(*random_arguments(seed)[:3], rounds), evaluator.peak


def assert_same_results(seed, program):
    for rounds in (0, 2, 3):
        wanted, peak = expected(seed, rounds)
        if peak < 1e30:
            found = PlainEvaluator(program)(*random_arguments(seed)[:3], rounds)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-11 * peak, err_msg=f"seed {seed}")


def check_pass(step, stage, seeds=SEEDS):
    """Returns the share of the programs that the pass changed."""
    changed = 0
    for seed in seeds:
        source = staged(seed, stage)
        result = run(source, step)
        assert_same_results(seed, result.program)
        assert {source_of(op).file for op in list(result.program.walk())[1:]} == {SOURCE}
        text, stats = result.program.to_text(), result.reports[0].stats
        assert (text != source.to_text()) == bool(stats.transformed or stats.inserted or stats.removed), seed
        assert stats.inserted - stats.removed == len(list(result.program.walk())) - len(list(source.walk()))
        changed += stats.transformed > 0
        if seed % 10 == 0:
            assert Program.parse(text).to_text() == text
    return changed / len(seeds)


@pytest.mark.parametrize("stage", range(len(LOWERING)), ids=[step.name for step in LOWERING])
def test_lowering_pass(stage):
    assert check_pass(LOWERING[stage], stage) >= 0.2


@pytest.mark.parametrize("step", OPTIMISATIONS, ids=lambda step: step.name)
def test_optimisation(step):
    assert check_pass(step, 0) >= 0.2


@pytest.mark.parametrize("step", OPTIMISATIONS, ids=lambda step: step.name)
def test_optimisation_after_lowering(step):
    assert check_pass(step, len(LOWERING), SEEDS[:5]) > 0 or step.name not in USEFUL_WHEN_LOWERED


def test_every_transforming_pass_of_these_families_is_covered():
    families = tuple(f"ringloom.compile.passes.{name}" for name in ("program", "ckks", "control", "algebra"))
    names = {name for name, cls in built_in_passes().items() if cls.__module__.startswith(families)}
    assert names - {step.name for step in (*LOWERING, *OPTIMISATIONS)} == {
        "validate-cipher-states",
        "validate-executable-graph",
    }


@pytest.mark.parametrize("options", [{}, {"generic": True}, {"locations": True}], ids=str)
def test_text_round_trips(options):
    for seed in SEEDS[:3]:
        text = staged(seed, len(LOWERING)).to_text(**options)
        assert Program.parse(text).to_text(**options) == text


def compare_under_encryption(seeds, passes):
    """Returns how many of the programs stay within the modulus and the depth, and were compared."""
    secret, compared = rl.SecretKey.generate(CONFIG), 0
    engine = rl.CkksEngine(CONFIG, keys=secret.evaluation_keys(rotations=range(1, SLOTS)))
    for seed in seeds:
        x, y, w, rounds = random_arguments(seed)
        wanted, peak = expected(seed, rounds)
        clear = ClearEvaluator(CONFIG, noisy=False)
        try:
            plain = run(staged(seed, 0), *LOWERING[:6]).program
            plain.run(clear.encrypt(x), clear.encrypt(y), w, rounds, workspace={"engine": clear})
        except StateError as error:
            assert "max_depth" in str(error)
            continue
        if peak > 100:
            continue
        program = run(staged(seed, 0), *passes).program
        results = program.run(secret.encrypt(x), secret.encrypt(y), w, rounds, workspace={"engine": engine})
        for result, value, returned in zip(results, wanted, program.function().get_return_op().operands, strict=True):
            np.testing.assert_allclose(secret.decrypt(result), value, atol=1e-6 * peak, err_msg=f"seed {seed}")
            for fact in ("depth", "scale", "components"):
                assert state_of(returned).get(fact) in (None, getattr(result, fact)), (seed, fact)
        assert engine.keys.covers(analyze_requirements(program, config=CONFIG).keys)
        compared += 1
    return compared


def test_lowered_programs_run_under_encryption_in_the_states_assigned():
    assert compare_under_encryption(SEEDS[:10], LOWERING) >= 5


def test_optimised_programs_run_under_encryption():
    passes = (*fc.default_optimization_pipeline().passes, *LOWERING, *OPTIMISATIONS)
    assert compare_under_encryption(SEEDS[10:20], passes) >= 5


@pytest.mark.slow
def test_many_more_programs():
    seeds = range(100, 200)
    for stage, step in enumerate(LOWERING):
        check_pass(step, stage, seeds)
    for step in OPTIMISATIONS:
        check_pass(step, 0, seeds)
    assert compare_under_encryption(seeds, (*fc.default_optimization_pipeline().passes, *LOWERING, *OPTIMISATIONS)) > 50
