"""Each variant of the bootstrap on real ciphertexts, against what the models of noise, work and keys say of it."""

import math
import time
from dataclasses import replace

import numpy as np
import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom.ckks import KeyRequest
from ringloom.ckks.bootstrap import noise
from ringloom.ckks.bootstrap.variant import Variant, request, usual_variant
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.state import fresh
from ringloom.compile.planning.chains import Shape
from ringloom.rns import Runner
from tests.ckks.rigs import make_rig, rms

DERIVED = rl.CkksConfig.for_bootstrapping(9, 16, None, max_depth=5)
GRADED = Shape(9, 5, 28, 38).config(None)
# The fields that differ from the usual variant, the period, and the depth of the result.
CASES = {
    "usual": ({}, None, 0),
    "three full stages": ({"to_slots": (3, 3, 2)}, None, 0),
    "cubic": ({"correction": "cubic", "ratio": 5.5, "surplus": 0}, None, 2),
    "later": ({"correction": "later", "ratio": 3.0}, None, 0),
    "lower": ({"correction": "later", "ratio": 5.0, "surplus": 0}, None, 2),
    "surplus": ({"surplus": 3}, None, 3),
    "two stages down": ({"to_coefficients": (4, 4)}, None, 0),
    "trace on small keys": ({}, 64, 0),
    "one stage each": ({"to_coefficients": (8,), "to_slots": (5,)}, 8, 0),
}


class Counting(Runner):
    """Adds up the transforms and the products of the kernels that really run."""

    transforms = products = 0

    def run(self, function, *arguments):
        work = self.plan(function, *arguments).work
        self.transforms, self.products = self.transforms + work.transforms, self.products + work.products
        return super().run(function, *arguments)


def prepared(config, case, model=fc.CostModel()):  # noqa: B008
    """A real bootstrap with exactly the keys that the counter finds, and what is predicted of it."""
    fields, period, depth = CASES[case] if isinstance(case, str) else case
    variant, counter = replace(usual_variant(config, depth), **fields), CostCounter(config, model)
    state, options = fresh(config, config.max_depth - 2), {"depth": depth, "slots": period, "real": True}
    counter.bootstrap(state, 3.0, variant=variant, **options)
    secret = rl.SecretKey.generate(config)
    ev = KernelEvaluator(config, secret.keys_for(counter.keys), Counting(config.ring))
    asked = request(config, variant, state, 3.0, fresh(config, depth), period)
    return secret, ev, state, asked, counter, lambda x: ev.bootstrap(x, 3.0, variant=variant, **options)


@pytest.mark.parametrize("config", [DERIVED, GRADED], ids=["derived", "graded"])
@pytest.mark.parametrize("case", CASES)
def test_the_noise_and_the_work_are_as_predicted(config, case):
    secret, ev, state, asked, counter, bootstrap = prepared(config, case)
    z = np.tile(np.random.default_rng(0).uniform(-1, 1, (4096 // asked.period // 4, asked.period)), 256 // asked.period)
    result = bootstrap(secret.encrypt(3 * z, depth=state.depth))
    angle = 2 * math.pi / 2**asked.variant.ratio
    sine = np.sin(angle * z)
    expected = {"none": sine / angle, "later": sine / math.sin(angle), "cubic": z}[asked.variant.correction]
    error = secret.slots_of(result).real / 3 - expected
    if asked.variant.correction == "cubic":
        assert np.abs(error).max() < noise.bias(asked.variant) + 10 * noise.deviation(config, state, asked)
        error = secret.slots_of(result).real / 3 - asked.variant.response(z)
    assert result.state == asked.result
    assert 0.6 < rms(error) / noise.deviation(config, state, asked) < 1.4

    ev.runner.transforms = ev.runner.products = 0
    bootstrap(secret.encrypt(3 * z[0], depth=state.depth))
    assert ev.runner.transforms == pytest.approx(counter.transforms, rel=0.1)
    assert ev.runner.products == pytest.approx(counter.products, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ({}, None, 0),
        ({"to_slots": (5, 5, 4)}, None, 0),
        ({"correction": "cubic", "ratio": 5.0, "surplus": 0}, None, 2),
        ({"correction": "later", "ratio": 5.0, "surplus": 0, "to_coefficients": (7, 7)}, None, 2),
        ({}, 64, 0),
    ],
)
def test_the_time_is_as_a_measured_model_predicts(case):
    secret, ev, state, _, counter, bootstrap = prepared(Shape(15, 7, 30, 42).config(128), case, fc.CostModel.measure())
    ev.runner, x, times = Runner(ev.config.ring), secret.encrypt([0.0], depth=state.depth), []
    for _ in range(4):
        started = time.process_time()
        bootstrap(x)
        times.append(time.process_time() - started)
    assert 1 / 2 < counter.seconds / min(times) < 2


def test_the_planners_chains_keep_their_stated_precision_under_the_engine():
    rig = make_rig(GRADED, bootstrap=True)
    values = rig.values()
    result = rig.engine.bootstrap(rig.secret.encrypt(values, depth=GRADED.max_depth - 2))
    assert np.abs(rig.error(result, values)).mean() < 2.0**-GRADED.precision_bits
    with pytest.raises(rl.StateError, match="2 more levels"):
        rig.engine.bootstrap(rig.secret.encrypt(values, depth=GRADED.max_depth))


@pytest.mark.parametrize("log_n", [16, 17])
@pytest.mark.parametrize("precision", [16, 20, 24, 26])
@pytest.mark.parametrize("period", [None, 1024, 16])
def test_the_stage_on_small_keys_costs_no_precision(log_n, precision, period):
    config = rl.CkksConfig.for_bootstrapping(log_n, precision)
    usual, state = usual_variant(config), fresh(config)
    small, full = (
        noise.upward_deviation(config, request(config, variant, state, 1.0, state, period))
        for variant in (usual, replace(usual, to_slots=usual.to_coefficients))
    )
    assert sum(usual.to_slots) < log_n - 1
    assert small < max(1.2 * full, 2.0 ** -(precision + 2))


def test_keys_without_small_ones_get_three_full_stages():
    secret, counter = rl.SecretKey.generate(DERIVED), CostCounter(DERIVED)
    counter.bootstrap(fresh(DERIVED), variant=replace(usual_variant(DERIVED), to_slots=(3, 3, 2)))
    assert "from_sparse" in dict(counter.keys) and "from_sparse.0" not in dict(counter.keys)
    values = np.linspace(-1, 1, 256)
    result = rl.CkksEngine(DERIVED, secret.keys_for(counter.keys)).bootstrap(secret.encrypt(values))
    assert np.abs(secret.slots_of(result) - values).mean() < 2.0**-16


def test_small_keys_are_saved_and_have_one_digit():
    keys = make_rig(DERIVED, bootstrap=True).engine.keys
    loaded = rl.from_bytes(data := keys.to_bytes())
    assert loaded.request == keys.request
    assert len(data) == pytest.approx(keys.request.saved_bytes(DERIVED), rel=0.02)
    assert loaded.switching["from_sparse.64"].data.shape == (1, len(DERIVED.primes) + 2, DERIVED.n)


@pytest.mark.parametrize("name", ["from_sparse.256", "from_sparse.-1", "from_sparse.01", "from_sparse.", "to_sparse.0"])
def test_a_request_for_another_key_of_the_sparse_secret_is_refused(name):
    with pytest.raises(rl.InputError, match="has no key"):
        rl.SecretKey.generate(DERIVED).keys_for(KeyRequest.of({name: 0}))


def test_only_parameters_that_bootstrap_have_small_keys():
    with pytest.raises(rl.SecurityError, match="does not bootstrap"):
        rl.SecretKey.generate(rl.CkksConfig(9, 6, security=None)).keys_for(KeyRequest.of({"from_sparse.0": 0}))


@pytest.mark.parametrize(
    "fields",
    [
        {"ratio": 2.0},
        {"to_coefficients": (4, 3)},
        {"to_slots": (5, 5)},
        {"doublings": 2},
        {"correction": "x"},
        {"surplus": -1},
    ],
)
def test_a_variant_that_is_none_is_refused(fields):
    variant = replace(Variant(8.0, (4, 4), (3, 2)), **fields)
    with pytest.raises(rl.InputError, match="is no bootstrap"):
        CostCounter(DERIVED).bootstrap(fresh(DERIVED), variant=variant)


def test_a_cubic_cannot_return_to_the_top():
    with pytest.raises(rl.StateError, match="cannot return above depth 2"):
        CostCounter(DERIVED).bootstrap(fresh(DERIVED), variant=replace(usual_variant(DERIVED), correction="cubic"))


def test_the_engine_takes_a_ratio_and_a_correction_also_in_a_compiled_function():
    secret = rl.SecretKey.generate(GRADED)
    engine = rl.CkksEngine(GRADED, keys=secret.evaluation_keys(bootstrap=True))
    values = np.random.default_rng(0).uniform(-1, 1, GRADED.slots)
    x = secret.encrypt(values, depth=2)

    def cubic(x):
        return engine.bootstrap(x, depth=2, ratio=6, correction="cubic")

    def error(y):
        return rms(secret.decrypt(y).numpy() - values)

    usual = error(engine.bootstrap(x, depth=2))
    assert error(cubic(x)) < usual / 2
    assert error(fc.compile(cubic)(x)) < usual / 2
    with pytest.raises(rl.InputError, match=r"The ratio is from 2\.5 to 32"):
        engine.bootstrap(x, ratio="low")
