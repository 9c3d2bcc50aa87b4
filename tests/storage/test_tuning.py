"""No tuning orphans a saved file."""

import sys

import pytest

import ringloom as rl
from ringloom.ckks import saved
from ringloom.ckks.costs import tally
from ringloom.ckks.parameters import config
from ringloom.ckks.parameters.released import digits, primes
from ringloom.storage import open_file
from tests.storage.specimens import FOLDERS, SAMPLES, SHIFT, X, configuration, save_all
from tests.storage.test_samples import assert_computes, load_all

FROZEN = [f"ringloom.ckks.parameters.{name}" for name in ("config", "chain", "security")] + [
    f"ringloom.ckks.parameters.released.{name}" for name in ("derivation", "primes", "digits", "bootstrap_levels")
]


def forget_chains():
    for cache in (config._derived, saved._with_chain, saved._with_derived_chain):
        cache.cache_clear()


@pytest.fixture
def tune(monkeypatch):
    def tune(module, name, value):
        monkeypatch.setattr(module, name, value)
        forget_chains()

    yield tune
    forget_chains()


def retune_the_derivation(tune):
    """What the first release would have needed for other kernels, and what must now never happen."""
    arguments = {"log_n": 4, "max_depth": 4, "scale_bits": 30, "security": None, "digits": 2}
    before = rl.CkksConfig(**arguments)
    tune(digits, "_TRANSFORM_COSTS", {41: 1.0, 46: 1.1})
    tune(digits, "_KEY_COST", 3.0)
    tune(digits, "MARGIN_BITS", 20)
    tune(primes, "_HEADROOM", 2.0**40)
    assert rl.CkksConfig(**arguments).special_primes != before.special_primes


def version_of(folder):
    with open_file(folder / "circuit") as reader:
        return reader.version


def test_the_derivation_runs_no_code_outside_the_frozen_modules():
    """So nothing in a cost model or a kernel can reach it."""
    modules = set()
    forget_chains()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        config.CkksConfig(15, 15), config.CkksConfig.for_bootstrapping()
    finally:
        sys.setprofile(None)
    assert {name for name in modules if name.startswith("ringloom.")} - {"ringloom.support.bits"} == {
        *FROZEN,
        "ringloom.rns.ring",
    }


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_file_outlives_a_retuned_cost_model(folder, tune):
    weights = [name for name, value in vars(tally).items() if name.isupper() and isinstance(value, float)]
    assert weights
    for number, name in enumerate(weights):
        tune(tally, name, getattr(tally, name) * 5.0 ** (number % 2 * 2 - 1))
    assert_computes(load_all(folder))


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if version_of(folder) > 1], ids=lambda f: f.name)
def test_files_with_explicit_primes_outlive_even_another_derivation(folder, tune):
    before = rl.load(folder / "interface").config.chain
    retune_the_derivation(tune)
    samples = load_all(folder)
    assert samples["interface"].config.chain == before
    assert_computes(samples)


def test_a_file_of_version_1_is_never_read_with_other_primes(tune):
    retune_the_derivation(tune)
    with pytest.raises(rl.FormatError, match="other primes"):
        rl.from_bytes((SAMPLES / "secret-key").read_bytes())


def test_files_from_another_tuning_work_here_and_do_not_mix(tmp_path, tune, monkeypatch):
    retune_the_derivation(tune)
    save_all(tmp_path / "tuned", configuration())
    monkeypatch.undo()
    forget_chains()
    tuned, ours = load_all(tmp_path / "tuned"), load_all(SAMPLES)
    assert tuned["interface"].config != ours["interface"].config == configuration()
    assert_computes(tuned)
    with pytest.raises(rl.KeyMismatchError, match="its own primes"):
        ours["circuit"].server(tuned["evaluation keys"])
    with pytest.raises(rl.KeyMismatchError):
        ours["circuit"].server(ours["evaluation keys"])(tuned["client"].encrypt(X), SHIFT)
