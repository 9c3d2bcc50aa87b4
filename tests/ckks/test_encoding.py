import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom.ckks.encoding import to_coefficients, to_slots
from tests.ckks.rigs import make_rig


@pytest.mark.parametrize("period", [1, 2, 8, 64])
def test_slots_are_the_polynomial_at_the_powers_of_five(period):
    values = np.random.default_rng(0).normal(size=(period, 2)) @ [1, 1j]
    coefficients = to_coefficients(values, 2.0**45)
    roots = np.exp(0.5j * np.pi * np.array([pow(5, j, 4 * period) for j in range(period)]) / period)
    np.testing.assert_allclose(np.polyval(coefficients[::-1], roots) / 2.0**45, values, atol=1e-11)
    np.testing.assert_allclose(to_slots(coefficients, 2.0**45), values, atol=1e-11)


@pytest.mark.parametrize("period", [2, 16, 64])
def test_real_values_give_a_polynomial_that_is_exactly_its_own_conjugate(period):
    """At this scale the last bits of a float count, and one coefficient off by one would spoil a mirrored limb."""
    coefficients = to_coefficients(np.random.default_rng(0).normal(size=(50, period)), 1.1 * 2.0**70)
    assert (coefficients[:, 1:] == -coefficients[:, :0:-1]).all()


@pytest.mark.parametrize("period", [1, 2, 8, 16, 32])
def test_repeating_plaintexts_are_narrow_and_fill_the_slots(period):
    rig = make_rig()
    values, pattern = rig.values(), rig.values()[:period]
    plaintext, filled = rig.engine.encode(pattern, repeat=True), np.resize(pattern, 32)
    assert plaintext.data.shape[-1] == 2 * max(period, 8)
    rig.check(rig.engine.multiply_plaintext(rig.secret.encrypt(values), plaintext), values * filled)
    rig.check(rig.engine.add_plaintext(rig.secret.encrypt(values, depth=2), plaintext), values + filled)


@pytest.mark.parametrize(
    "given",
    [[1, 2, 3], (1.0, 2.0, 3.0), np.arange(1, 4), torch.tensor([1.0, 2, 3], dtype=torch.bfloat16, requires_grad=True)],
)
def test_short_inputs_of_any_kind_are_padded(given):
    rig = make_rig()
    for key in (rig.secret, rig.secret.public_key()):
        result = rig.secret.decrypt(key.encrypt(given))
        assert (result.dtype, result.shape) == (torch.float64, (32,))
        np.testing.assert_allclose(result, np.pad([1, 2, 3], (0, 29)), atol=1e-8)


@pytest.mark.parametrize("batch", [(0,), (1,), (2, 3)])
def test_leading_axes_are_a_batch(batch):
    rig = make_rig()
    values = rig.values(*batch, complex=True)
    for key in (rig.secret, rig.secret.public_key()):
        x = rig.engine.add(key.encrypt(values), key.encrypt([0.0]))
        np.testing.assert_allclose(rig.secret.decrypt(x, complex=True), values, atol=1e-8)


def test_encryption_leaves_its_argument_alone():
    rig = make_rig()
    values = rig.values(complex=True)
    kept = values.copy()
    rig.secret.encrypt(values)
    rig.engine.encode(values)
    assert np.array_equal(values, kept)


def test_large_values_survive_while_the_modulus_holds_them():
    rig = make_rig()
    rig.check(rig.secret.encrypt(np.full(32, 1e30)), 1e30, 1e16)
    rig.check(rig.secret.encrypt(np.full(32, 500.0), depth=6), 500)
    with pytest.raises(rl.InputError, match="too large") as caught:
        rig.secret.encrypt([0, 600.0], depth=6)
    assert caught.value.indices == ((1,),)


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 1e306])
def test_values_that_cannot_be_encoded_are_named_by_position(wrong):
    rig = make_rig()
    x = rig.secret.encrypt([1.0])
    uses = (rig.secret.encrypt, rig.engine.encode, lambda values: rig.engine.add_plaintext(x, values))
    for use in (*uses, lambda values: rig.engine.multiply_plaintext(x, values)):
        with pytest.raises(rl.InputError, match=r"position \(1, 0\)") as caught:
            use([[1.0, 2.0], [wrong, 3.0]])
        assert caught.value.indices == ((1, 0),)
        with pytest.raises(rl.InputError):
            use(wrong)


@pytest.mark.parametrize("wrong", ["1", None, [[1], [2, 3]], np.zeros(33), {"a": 1}])
def test_other_things_are_refused(wrong):
    with pytest.raises(rl.InputError):
        make_rig().secret.encrypt(wrong)
