"""Messages that do not belong, and a party's memory of what it has answered."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom.client import ledger
from tests.parties.groups import X, Y, assert_right, circuit_for, first_messages, form, new_parties


def test_messages_and_shares_come_in_any_order(formed):
    group = rl.Group(reversed(formed.first), iter(formed.second[1:] + formed.second[:1]))
    assert group.to_bytes() == formed.group.to_bytes()
    result = formed.run()
    shares = formed.shares(result)[::-1]
    assert_right(group.decrypt(result, shares))
    assert torch.equal(group.decrypt(result["total"], shares), group.decrypt(result, shares)["total"])


@pytest.mark.parametrize("noun", ["commitment", "first message", "second message", "decryption share"])
def test_a_message_that_does_not_belong_is_named(formed, noun):
    def step(each):
        result = each.run()
        return {
            "commitment": ([party.commitment() for party in each.parties], each.parties[0].first_message),
            "first message": (each.first, each.parties[0].second_message),
            "second message": (each.second, lambda given: rl.Group(each.first, given)),
            "decryption share": (each.shares(result), lambda given: each.group.decrypt(result, given)),
        }[noun]

    (own, take), (foreign, _) = step(formed), step(form(name="trial 8"))
    other_round = formed.second[2] if noun == "first message" else formed.first[2]
    for given, kind, text in [
        (own[:2], rl.InputError, f"{noun} of party 2 is missing"),
        (own[1:2], rl.InputError, f"{noun}s of parties 0, 2 are missing"),
        ([*own, own[1]], rl.InputError, f"{noun} of party 1 is repeated"),
        ([*own[:2], foreign[2]], rl.KeyMismatchError, f"{noun} of party 2 is of the group 'trial 8'"),
        ([*own[:2], other_round], rl.InputError, f"message of party 2 stands where a {noun} belongs"),
        ([*own[:2], own[2].to_bytes()], rl.InputError, "from_bytes"),
        (own[0], rl.InputError, "Give a list"),
    ]:
        with pytest.raises(kind, match=text):
            take(given)
    take(own)


def test_those_of_a_namesake_or_another_interface_are_named(formed):
    namesake, result = form(), formed.run()
    with pytest.raises(rl.KeyMismatchError, match="commitment of party 0 is not this party's own"):
        formed.parties[0].first_message(party.commitment() for party in namesake.parties)
    with pytest.raises(rl.InputError, match="commitment of party 2 is of a larger group"):
        new_parties(circuit_for(2))[0].first_message(party.commitment() for party in formed.parties)
    with pytest.raises(rl.KeyMismatchError, match="first message of party 0 is not this party's own"):
        formed.parties[0].second_message(namesake.first)
    with pytest.raises(rl.KeyMismatchError, match="party 2 answers other first messages"):
        rl.Group(formed.first, [*formed.second[:2], namesake.second[2]])
    with pytest.raises(rl.KeyMismatchError, match="party 1 belongs to another interface"):
        rl.Group([formed.first[0], first_messages(new_parties(circuit_for(2)))[1]], formed.second)
    with pytest.raises(rl.KeyMismatchError, match="party 2 is of another group that is also called"):
        formed.group.decrypt(result, [*formed.shares(result)[:2], namesake.shares(namesake.run())[2]])
    with pytest.raises(rl.KeyMismatchError, match="party 2 is for another result"):
        formed.group.decrypt(result, [*formed.shares(result)[:2], formed.shares(formed.run())[2]])
    with pytest.raises(rl.KeyMismatchError, match="another group's key"):
        namesake.parties[0].decryption_share(result)
    with pytest.raises(rl.InputError, match="first messages are missing"):
        rl.Group([], [])


@pytest.mark.parametrize(
    ("index", "name"), [(3, "g"), (-1, "g"), (True, "g"), ("0", "g"), (0, ""), (0, "a\nb"), (0, 7)]
)
def test_a_wrong_index_or_name(index, name):
    with pytest.raises(rl.InputError, match=r"index is from 0 to 2|group's name"):
        circuit_for().interface.new_party(index, group=name, allow_insecure=True)


def test_a_party_answers_only_for_results_and_loses_no_budget_otherwise(formed):
    party, total = formed.parties[0], formed.run()["total"]
    ((x,),) = total.chunks
    rescaled = replace(total, chunks=((replace(x, state=replace(x.state, scale=1.0)),),))
    for given, text in [
        (formed.group.encrypt(X, input=0), "not a result"),
        (x, "what a server returned"),
        ((), "nothing to decrypt"),
        (rescaled, "No circuit returns"),
    ]:
        with pytest.raises(rl.RingloomError, match=text):
            party.decryption_share(given)
    assert party.decryptions_left == 1024
    with pytest.raises(rl.StateError, match="second message"):
        new_parties(circuit_for())[0].decryption_share(total)


def test_one_request_has_one_answer_even_from_the_earliest_copy():
    parties = new_parties(circuit_for())
    earliest = rl.from_bytes(parties[0].to_bytes())
    commitments, first = [party.commitment() for party in parties], first_messages(parties)
    second = [party.second_message(first) for party in parties]
    group = rl.Group(first, second)
    result = circuit_for().server(group.evaluation_keys)(group.encrypt(X, X))
    share = parties[0].decryption_share(result)
    for party in (parties[0], earliest):
        assert party.commitment().to_bytes() == commitments[0].to_bytes()
        assert party.first_message(commitments[::-1]).to_bytes() == first[0].to_bytes()
        assert party.first_message().to_bytes() == first[0].to_bytes()
        assert party.second_message(first[::-1]).to_bytes() == second[0].to_bytes()
        reordered = [rl.from_bytes(result[name].to_bytes()) for name in ("total", "products", "total")]
        assert party.decryption_share(reordered).to_bytes() == share.to_bytes()
        assert party.decryptions_left == 1023


def test_the_same_mask_gets_the_same_share_whatever_its_body(formed):
    total = formed.run()["total"]
    ((x,),) = total.chunks
    shifted = rl.CkksEngine(x.config, keys=formed.group.evaluation_keys).add_plaintext(x, 0.25)
    assert not torch.equal(shifted.data, x.data)
    shares = (formed.parties[0].decryption_share(each) for each in (total, replace(total, chunks=((shifted,),))))
    assert len({share.to_bytes() for share in shares}) == 1


def test_no_first_message_leaves_before_all_have_committed():
    party = new_parties(circuit_for())[0]
    with pytest.raises(rl.StateError, match="commitments of all parties"):
        party.first_message()
    copied = rl.from_bytes(party.to_bytes())
    with pytest.raises(rl.StateError, match="commitments of all parties"):
        party.second_message(first_messages([copied, *new_parties(circuit_for())[1:]]))
    assert len(party.commitment().digest) == 32


def test_a_party_answers_one_set_of_commitments_only_also_after_a_restart(tmp_path):
    parties, late = new_parties(circuit_for()), new_parties(circuit_for())[2]
    parties[0].save(tmp_path / "party")
    early, first = rl.load(tmp_path / "party"), first_messages(parties)
    retry = [party.commitment() for party in (*parties[:2], late)]
    picked = [*first[:2], late.first_message(retry)]
    for party in (parties[0], early, rl.load(tmp_path / "party")):
        with pytest.raises(rl.SecurityError, match="party 2 is not the one that it committed to"):
            party.second_message(picked)
        with pytest.raises(rl.SecurityError, match="already answered other commitments"):
            party.first_message(retry)
        assert party.fingerprint is None
    assert early.second_message(first).to_bytes() == parties[0].second_message(first).to_bytes()


def test_a_commitment_opens_for_its_own_index_only():
    """Otherwise a party could repeat another's commitment, and then its message."""
    parties = new_parties(circuit_for(2))
    own = parties[0].commitment()
    message = parties[0].first_message([own, replace(own, index=1)])
    with pytest.raises(rl.SecurityError, match="party 1 is not the one that it committed to"):
        parties[0].second_message([message, replace(message, index=1)])


def test_a_group_and_its_parties_have_one_fingerprint(formed):
    holders = (formed.group, formed.group.encryptor(), *formed.parties)
    assert {each.fingerprint for holder in holders for each in (holder, rl.from_bytes(holder.to_bytes()))} == {
        formed.group.fingerprint
    }
    keys, other = formed.group.evaluation_keys, form().group.evaluation_keys
    swapped = replace(keys, public=replace(other.public, key_id=keys.key_id))
    forged = rl.from_bytes(rl.Group._of(formed.group.interface, formed.group.name, swapped).to_bytes())
    assert forged.evaluation_keys.key_id == keys.key_id and forged.fingerprint != formed.group.fingerprint


def test_the_budget_is_1024_runs_of_the_circuit():
    x = torch.zeros(1, 2)
    config = rl.CkksConfig(4, 0, 56, None, first_bits=70)
    formed = form(rl.build(lambda x: x + 1, x, ranges=(0, 1), config=config, security=None, parties=2))
    party, many, last = formed.parties[0], formed.run(x.expand(1023, 2)), formed.run(x)
    party.decryption_share(many)
    with pytest.raises(rl.SecurityError, match=r"1,023 results.*1,025"):
        party.decryption_share(formed.run(x.expand(2, 2)))
    party.decryption_share(last)
    assert party.decryptions_left == 0
    with pytest.raises(rl.SecurityError, match="new parties"):
        rl.from_bytes(party.to_bytes()).decryption_share(formed.run(x))
    party.decryption_share(last)


def test_all_who_load_one_file_share_one_budget(formed, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "DECRYPTIONS", 5)
    formed.parties[0].save(path := tmp_path / "party")

    def answers(party, result):
        try:
            return bool(party.decryption_share(result))
        except rl.SecurityError:
            return False

    results = [formed.run() for _ in range(12)]
    with ThreadPoolExecutor(6) as threads:
        given = list(threads.map(answers, [rl.load(path) for _ in results], results))
    assert sum(given) == 5
    assert [answers(rl.load(path), result) for result in results] == given
    assert path.stat().st_mode & 0o777 == 0o600 and os.listdir(tmp_path) == ["party"]


def test_saving_an_older_copy_over_the_file_forgets_nothing(formed, tmp_path):
    party, path = formed.parties[0], tmp_path / "party"
    older = rl.from_bytes(party.to_bytes())
    party.save(path)
    party.decryption_share(formed.run())
    older.save(path, force=True)
    assert rl.load(path).decryptions_left == 1023


def test_no_answer_leaves_before_it_is_on_disk(formed, tmp_path, monkeypatch):
    party, result = formed.parties[0], formed.run()
    party.save(tmp_path / "party")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for _ in range(2):
            with pytest.raises(rl.DeviceError, match="no room"):
                party.decryption_share(result)
    party.decryption_share(result)
    assert rl.load(tmp_path / "party").decryptions_left == 1023


def test_a_party_whose_file_was_replaced_leaves_the_other_alone(formed, tmp_path):
    formed.parties[0].save(path := tmp_path / "party")
    formed.parties[1].save(path, force=True)
    with pytest.raises(rl.StateError, match="no longer holds this party"):
        formed.parties[0].decryption_share(formed.run())
    assert (rl.load(path).index, rl.load(path).decryptions_left) == (1, 1024)
    formed.parties[0].save(tmp_path / "anew")
    formed.parties[0].decryption_share(formed.run())
    assert rl.load(tmp_path / "anew").decryptions_left == 1023


def test_a_party_gives_no_answer_while_its_file_is_away(tmp_path):
    parties, path = new_parties(circuit_for()), tmp_path / "party"
    first = first_messages(parties)
    parties[0].save(path)
    away = path.rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(rl.StateError, match="Put the file back"):
            parties[0].second_message(first)
    away.rename(path)
    parties[0].second_message(first)
    assert rl.load(path).key_id == parties[0].key_id


def test_a_party_is_guarded_like_a_secret_key(formed, tmp_path):
    party = formed.parties[0]
    party.save(tmp_path / "party")
    for value in (formed.parties[1], formed.first[0]):
        with pytest.raises(rl.InputError, match="secret"):
            value.save(tmp_path / "party")
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(rl.SecurityError):
            duplicate(party)
    public = (*formed.first, *formed.second, formed.group, *formed.shares(formed.run()))
    assert all(party._seed not in each.to_bytes() + pickle.dumps(each) for each in public)


def test_a_damaged_file_stops_the_answers_until_it_is_saved_again(formed, tmp_path):
    party, path, result = formed.parties[0], tmp_path / "party", formed.run()
    party.save(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(rl.FormatError, match="damaged"):
        party.decryption_share(result)
    party.save(path, force=True)
    party.decryption_share(result)
    assert rl.load(path).decryptions_left == 1023


def test_a_party_may_run_the_circuit_itself_and_answer_for_its_own_result(formed):
    inputs = formed.group.encrypt(X, Y)
    own = rl.from_bytes(circuit_for().to_bytes()).server(formed.group.evaluation_keys)(inputs)
    assert_right(formed.group.decrypt(formed.server(inputs), formed.shares(own)))
