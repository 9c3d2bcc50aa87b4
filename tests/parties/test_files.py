"""Saved parties give the answers that they gave, and no damage to their files gets past a RingloomError."""

import random
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import ringloom as rl
from ringloom.ckks.keys.joint import DecryptionRequest, joint_slots
from ringloom.ckks.saved import load_keys_lazily
from ringloom.cli.description import describe_file
from tests.parties.groups import X, Y, assert_right, circuit_for, function
from tests.parties.specimens import SAMPLES, SAMPLES_3, WHOLE
from tests.storage.mutation import mutate_container


def load_all(folder, tmp_path):
    copies = list(shutil.copytree(folder, tmp_path / folder.name).iterdir())
    for path in copies:
        path.chmod(0o600)
    return {path.name: rl.load(path) for path in copies}


def both(samples, kind):
    return [samples[f"{index}.{kind}"] for index in range(2)]


def answers(samples):
    """Party 0's messages and the group, that party's share, and the values from the saved shares."""
    first, result, party = both(samples, "first"), samples["result"], samples["0.party"]
    commitments = both(samples, "commitment") if "0.commitment" in samples else None
    given = {"0.first": party.first_message(commitments), "0.second": party.second_message(first)}
    given |= {"group": rl.Group(first, both(samples, "second"))}
    given |= {"0.commitment": party.commitment()} if commitments else {}
    return given, party.decryption_share(result), samples["group"].decrypt(result, both(samples, "share"))


def difference(x, share, other):
    """The slots by which two shares of x differ."""
    primes = np.array(x.config.ring.moduli[x.residues.basis.start : x.residues.basis.stop])[:, None]
    return joint_slots(x, [share, primes - other, primes - x.data[:1].numpy()])


@pytest.mark.parametrize(("folder", "inputs"), [(SAMPLES, (X, Y)), (SAMPLES_3, WHOLE)], ids=["format 2", "format 3"])
def test_a_saved_party_gives_the_very_same_messages(folder, inputs, tmp_path):
    """A party that outlives an upgrade must not answer anew. So these tests fix every label and every sampler."""
    samples = load_all(folder, tmp_path)
    given, _, values = answers(samples)
    assert_right(values, function(*inputs))
    assert {name: each.to_bytes() for name, each in given.items()} == {name: samples[name].to_bytes() for name in given}
    assert rl.load(tmp_path / folder.name / "0.party").fingerprint == samples["group"].fingerprint


def test_a_saved_party_gives_the_same_share_but_for_the_rounding_of_floats(tmp_path):
    samples = load_all(SAMPLES_3, tmp_path)
    for tensor in samples["result"].values():
        ((name, (_, share)),) = samples["0.party"].decryption_share(tensor).parts.items()
        assert np.abs(difference(tensor.chunks[0][0], share, samples["0.share"].parts[name][1])).max() < 1e-14


def test_a_party_of_format_2_keeps_its_flooding_and_its_count_and_adds_the_common_noise(tmp_path):
    samples = load_all(SAMPLES, tmp_path)
    party, result = samples["0.party"], samples["result"]
    assert_right(samples["group"].decrypt(result, [party.decryption_share(result), samples["1.share"]]))
    assert party.decryptions_left == 1023
    ((x,),), flooding = result["total"].chunks, party.interface.outputs[1].flooding
    ((_, share),) = party.decryption_share(result["total"]).parts.values()
    added = difference(x, share, samples["0.share"].parts[DecryptionRequest.of(x, flooding).name][1])
    assert np.abs(added - added[0].real).max() < 1e-14 and flooding / 100 < abs(added[0]) < 5 * flooding


def test_a_party_of_format_2_goes_on_without_commitments_even_when_saved_again(tmp_path):
    samples = load_all(SAMPLES, tmp_path)
    party, first = rl.from_bytes(samples["0.party"].to_bytes()), both(samples, "first")
    assert party.first_message().digest == first[0].digest
    other = replace(first[1], parts={**first[1].parts, "public": first[0].parts["public"]})
    with pytest.raises(rl.SecurityError, match="already answered other first messages"):
        party.second_message([first[0], other])


def test_inspect_describes_each_and_tells_which_is_secret(tmp_path):
    samples = load_all(SAMPLES_3, tmp_path)
    facts = {name: describe_file(tmp_path / SAMPLES_3.name / name) for name in samples}
    for index in range(2):
        commitment = facts.pop(f"{index}.commitment")
        assert (commitment["index"], commitment["holds_a_secret"]) == (index, False)
    assert {name for name, each in facts.items() if each["holds_a_secret"]} == {"0.party", "1.party"}
    assert {each["parties"] for each in facts.values()} == {2}
    assert len({each["key_id"] for name, each in facts.items() if "first" not in name}) == 1
    assert (facts["1.party"]["index"], facts["1.party"]["shares_left"]) == (1, 1023)


def test_joint_keys_load_lazily(formed, tmp_path):
    formed.group.evaluation_keys.save(tmp_path / "keys")
    assert_right(formed._replace(server=circuit_for().server(load_keys_lazily(tmp_path / "keys"))).compute())


@pytest.mark.filterwarnings("ignore:NOT SHAREABLE")
@pytest.mark.parametrize("name", ["0.party", "1.commitment", "1.first", "1.second", "1.share", "group", "result"])
def test_mutants_are_refused_or_work(name, tmp_path):
    samples = load_all(SAMPLES_3, tmp_path)
    data, source, loaded = (SAMPLES_3 / name).read_bytes(), random.Random(name), 0
    for _ in range(300):
        with suppress(rl.RingloomError):
            mutant = rl.from_bytes(mutate_container(data, source))
            loaded += 1
            if type(mutant) is type(samples[name]):
                answers(samples | {name: mutant})
    assert 0 < loaded < 150
