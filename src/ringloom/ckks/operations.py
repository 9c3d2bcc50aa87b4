"""The CKKS operations on polynomials, written once against any RNS evaluator.

A ciphertext is a tuple of polynomials in the NTT domain, and a plaintext a tuple of one. A key is its two halves, each
a tuple with a polynomial for each digit. A *raised* ciphertext is P times its value, modulo Q·P.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ringloom.ckks.parameters.config import Switching
from ringloom.rns import Automorphism, RnsEvaluator
from ringloom.rns.evaluator import P
from ringloom.rns.key_switching import decompose, key_product

Parts = tuple[P, ...]
Key = tuple[tuple[P, ...], tuple[P, ...]]


def restrict(ev: RnsEvaluator[P], x: Parts[P], basis: range) -> Parts[P]:
    return tuple(part if part.basis == basis else ev.restrict(part, basis) for part in x)


def lift(ev: RnsEvaluator[P], x: Parts[P], basis: range) -> Parts[P]:
    return tuple(part if part.basis == basis else ev.lift(part, basis) for part in x)


def divide(ev: RnsEvaluator[P], x: Parts[P], basis: range) -> Parts[P]:
    """A rescale, the division by P, or both at once."""
    return tuple(part if part.basis == basis else ev.divide(part, basis) for part in x)


def to_ntt(ev: RnsEvaluator[P], x: Parts[P]) -> Parts[P]:
    return tuple(map(ev.ntt, x))


def from_ntt(ev: RnsEvaluator[P], x: Parts[P]) -> Parts[P]:
    return tuple(map(ev.inverse_ntt, x))


def negate(ev: RnsEvaluator[P], x: Parts[P]) -> Parts[P]:
    return tuple(map(ev.negate, x))


def add(ev: RnsEvaluator[P], a: Parts[P], b: Parts[P], basis: range) -> Parts[P]:
    a, b = restrict(ev, a, basis), restrict(ev, b, basis)
    return (*map(ev.add, a, b), *a[len(b) :], *b[len(a) :])


def add_raised(ev: RnsEvaluator[P], a: Parts[P], b: Parts[P]) -> Parts[P]:
    """The sum of two ciphertexts of one depth, raised if either is."""
    basis = max(a[0].basis, b[0].basis, key=len)
    return add(ev, lift(ev, a, basis), lift(ev, b, basis), basis)


def subtract(ev: RnsEvaluator[P], a: Parts[P], b: Parts[P], basis: range) -> Parts[P]:
    a, b = restrict(ev, a, basis), restrict(ev, b, basis)
    return (*map(ev.subtract, a, b), *a[len(b) :], *negate(ev, b[len(a) :]))


def multiply(ev: RnsEvaluator[P], a: Parts[P], b: Parts[P], basis: range) -> Parts[P]:
    """The product of two polynomials in the secret."""
    a, b = restrict(ev, a, basis), restrict(ev, b, basis)
    return tuple(
        reduce(ev.add, (ev.multiply(x, b[power - i]) for i, x in enumerate(a) if 0 <= power - i < len(b)))
        for power in range(len(a) + len(b) - 1)
    )


def adjust(ev: RnsEvaluator[P], x: Parts[P], factor: Parts[P] | None, start: range, basis: range) -> Parts[P]:
    """The limbs of `start`, times an integer, divided down to `basis`."""
    return divide(ev, restrict(ev, x, start) if factor is None else multiply(ev, x, factor, start), basis)


def digits_of(ev: RnsEvaluator[P], x: P, switching: Switching) -> Parts[P]:
    """The digits of x, each modulo Q·P."""
    scaled = x if switching.factor == 1 else ev.multiply_integer(x, switching.factor)
    return decompose(ev, scaled, switching.digits, switching.basis)


def apply_key(ev: RnsEvaluator[P], digits: Parts[P], key: Key[P], rest: Parts[P]) -> Parts[P]:
    """The raised ciphertext of x·s' + rest, from the digits of x. `rest` may be raised already."""
    basis = digits[0].basis
    return add(ev, tuple(key_product(ev, digits, half) for half in key), lift(ev, rest, basis), basis)


def relinearize(ev: RnsEvaluator[P], x: Parts[P], key: Key[P], switching: Switching, basis: range) -> Parts[P]:
    """Two components modulo `basis`: Q·P for a raised result, Q, or less than Q to rescale as well."""
    return divide(ev, apply_key(ev, digits_of(ev, x[2], switching), key, x[:2]), basis)


def switch_key(ev: RnsEvaluator[P], x: Parts[P], key: Key[P], switching: Switching) -> Parts[P]:
    """The same message under the key's secret."""
    return divide(ev, apply_key(ev, digits_of(ev, x[1], switching), key, x[:1]), switching.modulus)


def rotate_raised(
    ev: RnsEvaluator[P], x: Parts[P], key: Key[P], by: Automorphism, switching: Switching, addend: Parts[P] = ()
) -> Parts[P]:
    """x(X^galois) + addend, raised. Either may be raised already; only x's second component has to come down."""
    (second,) = divide(ev, x[1:], switching.modulus)
    digits = digits_of(ev, ev.automorphism(second, by), switching)
    rotated = apply_key(ev, digits, key, (ev.automorphism(x[0], by),))
    return add(ev, rotated, lift(ev, addend, switching.basis), switching.basis)


def rotate(
    ev: RnsEvaluator[P],
    x: Parts[P],
    keys: Sequence[Key[P]],
    automorphisms: Sequence[Automorphism],
    switching: Switching,
    basis: range,
) -> list[Parts[P]]:
    """Each automorphism of x, modulo Q or raised. Several share one decomposition (Halevi and Shoup 2018)."""
    if len(keys) == 1:
        return [divide(ev, rotate_raised(ev, x, keys[0], automorphisms[0], switching), basis)]
    return rotate_digits(ev, [x], [second_digits(ev, x, switching)], keys, automorphisms, basis)


def second_digits(ev: RnsEvaluator[P], x: Parts[P], switching: Switching) -> Parts[P]:
    return digits_of(ev, x[1], switching)


def rotate_digits(
    ev: RnsEvaluator[P],
    xs: Sequence[Parts[P]],
    digits: Sequence[Parts[P]],
    keys: Sequence[Key[P]],
    automorphisms: Sequence[Automorphism],
    basis: range,
) -> list[Parts[P]]:
    """For each key in turn, the rotation of each of several ciphertexts, given their `second_digits`."""
    return [
        divide(ev, apply_key(ev, automorphism(ev, own, by), key, automorphism(ev, x[:1], by)), basis)
        for key, by in zip(keys, automorphisms, strict=True)
        for x, own in zip(xs, digits, strict=True)
    ]


def sum_products(
    ev: RnsEvaluator[P],
    operands: Sequence[Parts[P]],
    terms: Sequence[tuple[int, tuple[int, ...]]],
    key: Key[P] | None,
    switching: Switching,
    basis: range,
) -> Parts[P]:
    """Σ integer · Π operands[i] for terms (integer, indices), relinearized if need be and divided down to `basis`."""
    modulus = switching.modulus
    total: Parts[P] = ()
    for integer, indices in terms:
        term = reduce(lambda a, b: multiply(ev, a, b, modulus), (operands[index] for index in indices))
        term = restrict(ev, term, modulus)
        total = add(ev, total, term if integer == 1 else tuple(ev.multiply_integer(x, integer) for x in term), modulus)
    return divide(ev, total, basis) if key is None else relinearize(ev, total, key, switching, basis)


def weighted_sums(
    ev: RnsEvaluator[P], xs: Sequence[Parts[P]], rows: Sequence[Sequence[tuple[int, Parts[P]]]], basis: range
) -> list[Parts[P]]:
    """For each row of pairs (i, plaintext), Σ xs[i]·plaintext modulo `basis`."""
    products = ((multiply(ev, xs[i], weight, basis) for i, weight in row) for row in rows)
    return [reduce(lambda a, b: add(ev, a, b, basis), terms) for terms in products]


class Products(NamedTuple):
    """For each sum, pairs of positions among baby steps and diagonals. Equal ones share a kernel."""

    sums: tuple[tuple[tuple[int, int], ...], ...]


def inner_sums(
    ev: RnsEvaluator[P],
    babies: Sequence[Parts[P]],
    blocks: Sequence[Parts[P]],
    products: Products,
    earlier: Sequence[Parts[P]],
    basis: range,
) -> list[Parts[P]]:
    """For each list of pairs (i, j), its `earlier` sum + Σ babies[i]·diagonals[j] modulo `basis`, which may be Q·P.

    The diagonals are the polynomials of all the `blocks`.
    """
    steps, diagonals = [lift(ev, baby, basis) for baby in babies], [(x,) for block in blocks for x in block]
    sums = []
    for pairs, total in zip(products.sums, earlier, strict=True):
        for i, j in pairs:
            total = add(ev, total, multiply(ev, steps[i], diagonals[j], basis), basis)
        sums.append(total)
    return sums


def rotated_sums(
    ev: RnsEvaluator[P],
    x: Parts[P],
    keys: Sequence[Key[P]],
    automorphisms: Sequence[Automorphism],
    switching: Switching,
    blocks: Sequence[Parts[P]],
    products: Products,
    earlier: Sequence[Parts[P]],
) -> list[Parts[P]]:
    """`inner_sums` of x and its raised rotations, in that order. Those are never stored: each limb is used at once."""
    babies = [x, *rotate(ev, x, keys, automorphisms, switching, switching.basis)]
    return inner_sums(ev, babies, blocks, products, earlier, switching.basis)


def raise_modulus(ev: RnsEvaluator[P], x: Parts[P], basis: range) -> Parts[P]:
    """The same small coefficients modulo more primes. The message gains a small multiple of the old modulus."""
    return tuple(ev.extend(part, basis, exact=True) for part in x)


def small_stage(
    ev: RnsEvaluator[P],
    x: Parts[P],
    keys: Sequence[Key[P]],
    automorphisms: Sequence[Automorphism],
    blocks: Sequence[Parts[P]],
    numbers: tuple[int, ...],
    special: int,
    total: Parts[P],
) -> Parts[P]:
    """total + Σ diagonals[number] · (σ(x_1)·key + special·σ(x_0)), for a ciphertext whose modulus was just raised.

    x_1 is below q_0, and so its own digit. The diagonals are the polynomials of all the `blocks`.
    """
    basis, diagonals, sums = x[0].basis, [part for block in blocks for part in block], dict[int, Parts[P]]()
    first = ev.keep(ev.multiply_integer(x[0], special))
    for key, by, number in zip(keys, automorphisms, numbers, strict=True):
        term = apply_key(ev, (ev.automorphism(x[1], by),), key, (ev.automorphism(first, by),))
        sums[number] = add(ev, sums.get(number, ()), term, basis)
    for number, term in sums.items():
        total = add(ev, total, multiply(ev, term, (diagonals[number],), basis), basis)
    return total


def mask(ev: RnsEvaluator[P], body: Parts[P], uniform: Parts[P], secret: Parts[P]) -> Parts[P]:
    """(body - a·s, a), for a body in the coefficient domain."""
    basis = uniform[0].basis
    return (*subtract(ev, to_ntt(ev, body), multiply(ev, uniform, secret, basis), basis), *uniform)


def key_digit(
    ev: RnsEvaluator[P], error: Parts[P], uniform: Parts[P], secret: Parts[P], source: Parts[P], weight: Parts[P]
) -> Parts[P]:
    """e - a·s + weight·s', for an error in the coefficient domain."""
    basis = uniform[0].basis
    return add(ev, mask(ev, error, uniform, secret)[:1], multiply(ev, source, weight, basis), basis)


def automorphism(ev: RnsEvaluator[P], x: Parts[P], by: Automorphism) -> Parts[P]:
    return tuple(ev.automorphism(part, by) for part in x)


def encrypt_zero(ev: RnsEvaluator[P], small: Parts[P], key: Key[P], basis: range) -> Parts[P]:
    """(u·b + e_0, u·a + e_1), divided down to `basis`, for small = (u, e_0, e_1)."""
    wide = small[0].basis
    return divide(ev, add(ev, multiply(ev, (*key[0], *key[1]), small[:1], wide), small[1:], wide), basis)


def decrypt(ev: RnsEvaluator[P], x: Parts[P], secret: Parts[P]) -> Parts[P]:
    """Σ x_i·s^i."""
    (s,) = restrict(ev, secret, x[0].basis)
    return (reduce(lambda total, part: ev.add(ev.multiply(total, s), part), reversed(x)),)
