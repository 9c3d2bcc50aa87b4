"""Makes the public key and the switching keys of a secret: a whole one, or one party's share of it."""

import math

from ringloom.ckks import operations
from ringloom.ckks.keys.encryption import public_basis
from ringloom.ckks.keys.evaluation import (
    EvaluationKeys,
    KeyName,
    KeyRequest,
    PublicKey,
    SwitchingKey,
    galois_element,
    small_shift,
    switching_for,
)
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.parameters.security import SPARSE_KEY_BITS, SPARSE_WEIGHT
from ringloom.kernels.cpu.memory import pool
from ringloom.rns import Automorphism, Residues, Runner, sampling
from ringloom.rns.sampling import Seeds
from ringloom.support.arrays import Array, on_host
from ringloom.support.errors import SecurityError
from ringloom.support.progress import progress

PUBLIC = "public"
"""Names the public key among the switching keys."""


def digit_seeds(seeds: Seeds, name: KeyName, count: int) -> tuple[bytes, ...]:
    """One for each digit of the key of that name."""
    return tuple(seeds(f"key {name}, digit {digit}") for digit in range(count))


def _check_sparse_key(config: CkksConfig, request: KeyRequest) -> None:
    """Not a part of `KeyRequest.check`, which readers use: keys that exist already still open."""
    depth = dict(request).get("to_sparse")
    if depth is None or config.security is None:
        return
    bits = config.ring.product(config.switching(depth).basis).bit_length()
    if bits > SPARSE_KEY_BITS:
        raise SecurityError(
            f"{config} puts {bits} bits under the bootstrap's sparse secret, and no key is made for more than "
            f"{SPARSE_KEY_BITS}. Use the primes that CkksConfig.for_bootstrapping() derives, or ask for a circuit "
            "that was built with them."
        )


class KeyMaker:
    """`uniform` gives the published seeds of the keys' second halves, and `errors` the secret seeds of their errors."""

    def __init__(self, config: CkksConfig, uniform: Seeds = sampling.fresh, errors: Seeds = sampling.fresh) -> None:
        self._config, self._runner, self._uniform, self._errors = config, Runner(config.ring), uniform, errors

    def keys(self, secret: Residues, key_id: bytes, request: KeyRequest, public_depth: int = 0) -> EvaluationKeys:
        config, runner = self._config, self._runner
        request.check(config)
        _check_sparse_key(config, request)
        pool.require(request.memory_bytes(config), "the evaluation keys")
        # The sparse secret lives only here. It encrypts nothing but the last depth's key.
        weight = min(SPARSE_WEIGHT, config.n // 2)
        coefficients = sampling.sparse_ternary(sampling.fresh_seed(), config.n, weight)
        sparse = runner.from_integers(coefficients[None], secret.basis)

        def source_and_target(name: KeyName) -> tuple[Residues, Residues]:
            if name == "relinearization":
                return runner.run(operations.multiply, secret, secret, secret.basis), secret
            if name in ("to_sparse", "from_sparse"):
                return (secret, sparse) if name == "to_sparse" else (sparse, secret)
            source, rotation = (secret, name) if (shift := small_shift(name)) is None else (sparse, shift)
            return runner.run(operations.automorphism, source, Automorphism(galois_element(config, rotation))), secret

        keys = {}
        with progress("Generating keys", request.memory_bytes(config)) as advance:
            for name, depth in request:
                keys[name] = self.switching_key(name, *source_and_target(name), depth)
                advance(keys[name].data.nbytes)
        return EvaluationKeys(self.public_key(secret, key_id, public_depth), keys)

    def public_key(self, secret: Residues, key_id: bytes, depth: int) -> PublicKey:
        runner, basis = self._runner, public_basis(self._config, depth)
        (seed,), (error,) = digit_seeds(self._uniform, PUBLIC, 1), digit_seeds(self._errors, PUBLIC, 1)
        data = self.digit(error, runner.uniform(seed, basis), secret, secret, runner.constant(0, basis))
        return PublicKey(self._config, key_id, depth, data, seed)

    def switching_key(self, name: KeyName, source: Residues, target: Residues, depth: int) -> SwitchingKey:
        """Digit j encrypts P·source under `target` on its own limbs, and zero on all others.

        In a small key, P leaves out the first special prime, and so the digit has that one too.
        """
        config, runner, switching = self._config, self._runner, switching_for(self._config, name, depth)
        basis, count = switching.basis, len(switching.digits)
        seeds, errors = digit_seeds(self._uniform, name, count), digit_seeds(self._errors, name, count)
        data = runner.empty((count, len(basis), config.n))
        for row, seed, error, digit in zip(data, seeds, errors, switching.digits, strict=True):
            own = config.ring.product(digit)
            others = config.ring.product(basis) // own
            whole = math.prod(config.special_primes) * others * pow(others, -1, own)
            weight = runner.constant(
                whole if small_shift(name) is None else others // config.ring.moduli[basis[0]], basis
            )
            on_host(row)[:] = on_host(self.digit(error, runner.uniform(seed, basis), target, source, weight))[0]
        return SwitchingKey(depth, data, seeds)

    def digit(self, error: bytes, uniform: Residues, target: Residues, source: Residues, weight: Residues) -> Array:
        """e - uniform·target + weight·source, for the error e of that seed."""
        small = self._runner.from_integers(sampling.gaussian(error, (1, self._config.n)), uniform.basis, ntt=False)
        data: Array = self._runner.run(operations.key_digit, small, uniform, target, source, weight).data
        return data
