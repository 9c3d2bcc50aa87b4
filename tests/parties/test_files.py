"""Saved parties give the answers that they gave, and no damage to their files gets past a RingloomError."""

import random
import shutil
from contextlib import suppress

import pytest

import ringloom as rl
from ringloom.ckks.saved import load_keys_lazily
from ringloom.cli.description import describe_file
from tests.parties.groups import assert_right, circuit_for
from tests.parties.specimens import SAMPLES
from tests.storage.mutation import mutate_container


@pytest.fixture
def samples(tmp_path):
    return {path.name: rl.load(path) for path in shutil.copytree(SAMPLES, tmp_path / "samples").iterdir()}


def both(samples, kind):
    return [samples[f"{index}.{kind}"] for index in range(2)]


def answers(samples):
    first, result = both(samples, "first"), samples["result"]
    party, group = samples["0.party"], rl.Group(first, both(samples, "second"))
    given = {"0.first": party.first_message(), "0.second": party.second_message(first), "group": group}
    return given | {"0.share": party.decryption_share(result)}, samples["group"].decrypt(result, both(samples, "share"))


def test_a_saved_party_gives_the_very_same_answers(samples):
    """A party that outlives an upgrade must not answer anew. So this fixes every label and every sampler."""
    given, values = answers(samples)
    assert_right(values)
    assert {name: each.to_bytes() for name, each in given.items()} == {name: samples[name].to_bytes() for name in given}


def test_inspect_describes_each_and_tells_which_is_secret():
    facts = {path.name: describe_file(path) for path in SAMPLES.iterdir()}
    assert {name for name, each in facts.items() if each["holds_a_secret"]} == {"0.party", "1.party"}
    assert {each["parties"] for each in facts.values()} == {2}
    assert len({each["key_id"] for name, each in facts.items() if "first" not in name}) == 1
    assert (facts["1.party"]["index"], facts["1.party"]["shares_left"]) == (1, 1023)


def test_joint_keys_load_lazily(formed, tmp_path):
    formed.group.evaluation_keys.save(tmp_path / "keys")
    assert_right(formed._replace(server=circuit_for().server(load_keys_lazily(tmp_path / "keys"))).compute())


@pytest.mark.filterwarnings("ignore:NOT SHAREABLE")
@pytest.mark.parametrize("name", ["0.party", "1.first", "1.second", "1.share", "group", "result"])
def test_mutants_are_refused_or_work(samples, name):
    data, source, loaded = (SAMPLES / name).read_bytes(), random.Random(name), 0
    for _ in range(300):
        with suppress(rl.RingloomError):
            mutant = rl.from_bytes(mutate_container(data, source))
            loaded += 1
            if type(mutant) is type(samples[name]):
                answers(samples | {name: mutant})
    assert 0 < loaded < 150
