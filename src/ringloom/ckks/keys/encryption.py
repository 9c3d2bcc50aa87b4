"""Encryption under the secret key or the public key."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import operations
from ringloom.ckks import state as equations
from ringloom.ckks.cache import shared_cache
from ringloom.ckks.capturing import refuse_in_capture
from ringloom.ckks.encoding import Values, as_numbers, as_slots, check_fits, to_coefficients
from ringloom.ckks.operations import Key, Parts
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.ckks.values import Ciphertext, Content
from ringloom.kernels.cpu.memory import pool
from ringloom.rns import Residues, RnsEvaluator, Runner, sampling
from ringloom.rns.evaluator import P
from ringloom.support.arrays import on_device
from ringloom.support.errors import MissingKeyError
from ringloom.support.memory import reports_exhaustion

if TYPE_CHECKING:
    from ringloom.ckks.keys.evaluation import PublicKey

# Below this, float64 holds a message and its error exactly.
_EXACT = 2.0**52
# An error plus this is positive and below every prime, and so its own residue.
_BIAS = 32


def public_basis(config: CkksConfig, depth: int) -> range:
    """Q and one special prime. Dividing by that prime leaves only a rounding error of the encryption's noise."""
    basis = config.basis(depth)
    return range(basis.start - 1, basis.stop)


def require_room(config: CkksConfig, depth: int, count: int, working: int = 0) -> None:
    """Raises `DeviceError` unless so many ciphertexts fit in memory, with `working` more polynomials for each."""
    nbytes = 8 * config.n * len(config.basis(depth)) * (2 + working) * count
    pool.require(nbytes, f"encrypting {count:,} ciphertexts")


def _message(config: CkksConfig, values: Values, state: State) -> tuple[NDArray[np.float64], Content]:
    """[*batch, 1, N] coefficients."""
    given = np.atleast_1d(as_numbers(values))
    require_room(config, state.depth, math.prod(given.shape[:-1]), working=2)
    slots = as_slots(config, given)
    check_fits(config, slots, state)
    content = Content(given.dtype.kind != "c", given.shape[-1] if given.shape[-1] < config.slots else None)
    if not slots.size:
        return np.zeros((*slots.shape[:-1], 1, config.n)), content
    return to_coefficients(slots[..., None, :], state.scale), content


@reports_exhaustion
def encrypt_secret(
    config: CkksConfig, key_id: bytes, secret: Residues, values: Values, depth: int, scale: float | None
) -> Ciphertext:
    """(m + e - a·s, a), with a fresh seed for each a."""
    refuse_in_capture("Encryption")
    state, runner = equations.fresh(config, depth, scale), Runner(config.ring)
    message, content = _message(config, values, state)
    basis, batch = config.basis(depth), message.shape[:-2]
    error = sampling.gaussian(sampling.fresh_seed(), message.shape)
    if max(message.max(initial=0), -message.min(initial=0)) < _EXACT:
        error += message.astype(np.int64)
        body = runner.from_integers(error, basis, ntt=False)
    else:
        parts = (runner.from_integers(part, basis, ntt=False) for part in (message, error))
        body = runner.run(operations.add, *parts, basis)
    seeds = tuple(sampling.fresh_seed() for _ in range(math.prod(batch)))
    mask = Residues(runner.uniform_rows(seeds, basis).reshape(*batch, 1, len(basis), config.n), basis)
    return Ciphertext(config, state, runner.run(operations.mask, body, mask, secret), key_id, seeds, content=content)


def encrypt_zero(
    key: "PublicKey",
    runner: Runner,
    depth: int,
    batch: tuple[int, ...],
    onto: Residues | None = None,
    seeds: sampling.Seeds = sampling.fresh,
) -> Residues:
    """(u·b + e_0, u·a + e_1) over the special prime, for a fresh ternary u; plus `onto`, in the NTT domain."""
    if depth < key.depth:
        raise MissingKeyError(f"This public key encrypts from depth {key.depth} on, not at depth {depth}.")
    n, basis = key.config.n, public_basis(key.config, depth)

    def halves() -> tuple[Residues, Residues]:
        return Residues(on_device(key.data, runner.device), key.basis), runner.uniform(key.seed, key.basis)

    pair = shared_cache.get(key, runner.device, 2 * key.data.nbytes, halves, runner.device) or halves()
    small = np.empty((*batch, 3, len(basis), n), np.int64)
    np.add(sampling.ternary(seeds("u"), math.prod(batch) * n).reshape(*batch, 1, n), _BIAS, out=small[..., 0, :, :])
    np.add(sampling.gaussian(seeds("errors"), (*batch, 2, 1, n)), _BIAS, out=small[..., 1:, :, :])
    biased, bias = Residues(on_device(small, runner.device), basis), runner.constant(_BIAS, basis)
    total: Residues = runner.run(_plus_zero, onto or (), biased, bias, pair, key.config.basis(depth))
    return total


def _plus_zero(
    ev: RnsEvaluator[P], onto: Parts[P], biased: Parts[P], bias: Parts[P], key: Key[P], basis: range
) -> Parts[P]:
    """One kernel for all of it, since a server runs this for every result."""
    small = tuple(ev.ntt(ev.subtract(part, bias[0])) for part in biased)
    return operations.add(ev, onto, operations.encrypt_zero(ev, small, key, basis), basis)


@reports_exhaustion
def encrypt_public(key: "PublicKey", values: Values, depth: int, scale: float | None) -> Ciphertext:
    refuse_in_capture("Encryption")
    config = key.config
    state, runner = equations.fresh(config, depth, scale), Runner(config.ring)
    message, content = _message(config, values, state)
    residues = encrypt_zero(key, runner, depth, message.shape[:-2], runner.from_integers(message, config.basis(depth)))
    return Ciphertext(config, state, residues, key.key_id, content=content)
