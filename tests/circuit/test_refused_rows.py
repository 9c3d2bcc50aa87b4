"""With `invalid="nan"`, a row that `encrypt` cannot take costs only itself, and never comes back as a number."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ringloom as rl
from benchmarks.loopback import results
from ringloom.client import row_flags
from ringloom.client.admission import admit
from tests.parties.groups import form

pytestmark = pytest.mark.filterwarnings("ignore:Refused")

GOOD = np.random.default_rng(0).uniform(1, 2, (7, 2))


def spoilt(*rows, value=9.0):
    x = GOOD.astype(type(value) if isinstance(value, float) else object)
    x[list(rows), 1] = value
    return x


def assert_lacks(values, rows, expected):
    expected = np.array(expected)
    expected[list(rows)] = np.nan
    np.testing.assert_allclose(values, expected, atol=2e-2)


def build(function, inputs=2, **options):
    return rl.build(function, (torch.ones(3, 2),) * inputs, security=None, **{"ranges": (1, 2)} | options)


def sides(circuit):
    client = circuit.new_client()
    return client, circuit.server(client.evaluation_keys)


@pytest.fixture(scope="module")
def product():
    return build(torch.mul)


@pytest.mark.parametrize(
    ("value", "cause"), [(9.0, "outside the accepted range"), (np.nan, "not a finite"), ("x", "'x'"), (None, "None")]
)
def test_a_refused_row_costs_only_itself(product, value, cause):
    client, server = sides(product)
    x, y = spoilt(4, value=value).tolist(), spoilt(6, value=np.inf)
    with pytest.raises(rl.InputError, match=f'{cause}.*With invalid="nan"'):
        client.encrypt(x, GOOD)
    with pytest.warns(UserWarning, match=f"Refused 2 of 7 rows.*The first: Input 0.*{cause}") as caught:
        encrypted = client.encrypt(x, y, invalid="nan")
    assert [each.filename for each in caught] == [__file__]
    result = rl.from_bytes(server(*(rl.from_bytes(each.to_bytes()) for each in encrypted)).to_bytes())
    assert_lacks(rl.from_bytes(client.to_bytes()).decrypt(result, invalid="nan"), [4, 6], GOOD * GOOD)
    assert_lacks(product.simulate(x, y, invalid="nan"), [4, 6], GOOD * GOOD)
    with pytest.raises(rl.DecryptionError, match=r"Rows 4, 6 .* encrypt refused") as raised:
        client.decrypt(result)
    assert raised.value.rows == (4, 6)


@pytest.mark.parametrize("rows", [(), (0,), (3, 4, 5), range(7)])
def test_the_server_gets_the_same_whichever_rows_are_refused(product, rows):
    client, server = sides(product)
    x, clean = (client.encryptor().encrypt(each, input=0, invalid="nan") for each in (spoilt(*rows), GOOD))
    assert len(x.to_bytes()) == len(clean.to_bytes()) and len(x.row_flags) == 1
    result = server(x, client.encrypt(GOOD, input=1))
    assert_lacks(client.decrypt(result, invalid="nan"), rows, GOOD * GOOD)


def test_more_rows_than_slots(product):
    client, server = sides(product)
    x = np.ones((product.config.slots + 2, 2))
    x[-1] = 0
    assert_lacks(client.decrypt(server(client.encrypt(x, x, invalid="nan")), invalid="nan"), [-1], x)


def test_a_stand_in_keeps_to_the_range_of_its_own_row():
    low = torch.tensor([[1.0], [11.0], [21.0]])
    circuit = build(lambda x: 2 * x, 1, ranges=(low, low + 1))
    x = np.array([[1.5, 1.5], [0, 0], [21.5, 21.5], [0, 0]])
    assert_lacks(circuit.simulate(x, invalid="nan"), [1, 3], 2 * x)


def test_where_a_row_cannot_be_left_out_the_error_says_why():
    mixing, shifting = build(lambda x: x.sum(0), 1), build(torch.add, public=[1])
    shifting = replace(shifting, interface=replace(shifting.interface, row_inputs=(0, 1)))
    scaling = rl.build(torch.mul, (torch.ones(3, 2), torch.ones(2)), ranges=(1, 2), security=None)
    for circuit, inputs, cause in [
        (mixing, [spoilt(1)[:3]], "mixes its rows"),
        (shifting, [GOOD, spoilt(1)], "is public"),
        (scaling, [GOOD, [1, 9]], "the same for all rows"),
    ]:
        with pytest.raises(rl.InputError, match=f"outside the accepted range.*{cause}"):
            circuit.simulate(*inputs, invalid="nan")
        with pytest.raises(rl.InputError, match=r"like this one\.$"):
            circuit.simulate(*inputs)
    assert not mixing.new_client().encrypt(GOOD[:3], invalid="nan").row_flags


def test_feedback_remembers_a_row_of_any_step():
    client, server = sides(build(lambda state, x: (state + x) / 2, feedback={0: 0}, steps=2))
    state, x = client.encrypt(GOOD, input=0), client.encrypt(spoilt(2), input=1, invalid="nan")
    for each in (x, client.encrypt(spoilt(5), input=1, invalid="nan"), x):
        state = server(state, each)
    assert len(state.row_flags) == 1
    assert_lacks(client.decrypt(state, invalid="nan"), [2, 5], GOOD)


def test_flagged_results_of_different_calls_are_not_fed_back_together():
    client, server = sides(build(lambda x, y: ((x + y) / 2, (x + 3 * y) / 4), feedback={0: 0, 1: 1}, steps=1))
    first, second = (server(client.encrypt(spoilt(row), GOOD, invalid="nan")) for row in (1, 2))
    assert_lacks(client.decrypt(server(*first)[1], invalid="nan"), [1], GOOD)
    with pytest.raises(rl.InputError, match="different calls"):
        server(first[0], second[1])


def test_every_rank_hands_the_flags_on(product):
    client = product.new_client()
    keys, inputs = client.evaluation_keys, [client.encrypt(spoilt(at), input=at, invalid="nan") for at in range(2)]
    for result in results(lambda _, group: product.server(keys, group=group)(*inputs)):
        assert_lacks(client.decrypt(result, invalid="nan"), [0, 1], GOOD * GOOD)


def test_the_flags_cost_a_shareable_client_nothing():
    client, server = sides(build(torch.mul, shareable=True))
    left = client.decryptions_left
    result = server(client.encrypt(spoilt(1), GOOD, invalid="nan"))
    assert_lacks(client.decrypt(result, invalid="nan"), [1], GOOD * GOOD)
    assert left - client.decryptions_left == len(result.chunks)


def test_parties_open_the_flags_under_flooding_and_no_copy_of_a_row():
    formed = form(build(torch.mul, parties=2))
    group, interface = formed.group, formed.group.interface
    result = formed.server(*(group.encrypt(spoilt(at + 1), input=at, invalid="nan") for at in range(2)))
    shares = [rl.from_bytes(share.to_bytes()) for share in formed.shares(result)]
    assert_lacks(group.decrypt(result, shares, invalid="nan"), [1, 2], GOOD * GOOD)
    with pytest.raises(rl.DecryptionError, match=r"encrypt refused.*the other rows\.$"):
        group.decrypt(result, shares)
    assert row_flags.flooding(interface, 7) > 0
    assert admit(interface, [spoilt(1)], "nan", [0]).inputs[0][1].tolist() == [1, 1]


def test_a_last_level_without_room_for_the_flags_is_refused(product):
    client = replace(product.interface, steps=10**9).new_client(allow_insecure=True)
    with pytest.raises(rl.InputError, match="too few bits"):
        client.encrypt(GOOD, GOOD, invalid="nan")


def test_flags_that_do_not_fit_are_refused(product):
    client, server = sides(product)
    x, y = client.encrypt(GOOD, GOOD, invalid="nan")
    with pytest.raises(rl.StateError, match="not those that encrypt gives"):
        server(replace(x, row_flags=x.row_flags * 2), y)
    with pytest.raises(rl.KeyMismatchError):
        server(replace(x, row_flags=product.new_client().encrypt(GOOD, input=0, invalid="nan").row_flags), y)
    with pytest.raises(rl.InputError, match=r"row flags .* do not fit"):
        client.decrypt(replace(server(x, y), row_flags=x.chunks[0]))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_whole_numbers_are_inputs(dtype):
    x = np.array([[1, 200], [3, 4]], dtype)
    circuit = rl.from_bytes(rl.build(lambda x: x.float() / 2, x, ranges=(0, 255), security=None).to_bytes())
    np.testing.assert_allclose(circuit.simulate(x), x / 2, atol=0.2)
