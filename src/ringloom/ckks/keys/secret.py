"""The secret key: it encrypts, decrypts, and makes every other key."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import operations
from ringloom.ckks.algorithms.diagonals import as_shift
from ringloom.ckks.capturing import refuse_in_capture
from ringloom.ckks.encoding import Values, to_slots
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.keys import encryption
from ringloom.ckks.keys.evaluation import (
    KEY_ID_BYTES,
    EvaluationKeys,
    KeyName,
    KeyRequest,
    PublicKey,
)
from ringloom.ckks.keys.flooding import coefficient_deviation, flood
from ringloom.ckks.keys.generation import KeyMaker
from ringloom.ckks.operands import as_shifts
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import fresh
from ringloom.ckks.values import Ciphertext, check_ciphertext
from ringloom.rns import Residues, Runner, sampling
from ringloom.rns.sampling import Seeds
from ringloom.storage import Saveable
from ringloom.support.arrays import Array, for_user, on_host, showing_tensors
from ringloom.support.errors import InputError, SecurityError
from ringloom.support.memory import reports_exhaustion


def bootstrap_keys(config: CkksConfig) -> KeyRequest:
    """For a bootstrap of any period, and of any shorter vector that has zeros after it."""
    counter = CostCounter(config)
    for bits in range(1, config.log_n):
        counter.bootstrap(fresh(config), slots=1 << bits, real=True)
        counter.bootstrap(fresh(config), length=1 << bits, real=True)
    return counter.keys


@showing_tensors
@dataclass(frozen=True, eq=False, repr=False)
class SecretKey(Saveable):
    """A dense ternary secret. It cannot be pickled or copied by accident; `save` writes it on purpose."""

    config: CkksConfig
    key_id: bytes
    coefficients: Array

    @classmethod
    def generate(cls, config: CkksConfig) -> "SecretKey":
        """A new key, from the operating system's randomness."""
        refuse_in_capture("Key generation")
        if not isinstance(config, CkksConfig):
            raise InputError(f"A secret key is generated from a CkksConfig, not from {type(config).__name__}.")
        if config.parties:
            raise InputError(
                f"These parameters are for {config.parties} parties, and nobody may hold their whole secret. "
                "Each takes its share from interface.new_party(index, group=...), or from `ringloom party new`."
            )
        coefficients = sampling.ternary(sampling.fresh_seed(), config.n).astype(np.int8)
        return cls(config, sampling.fresh_seed()[:KEY_ID_BYTES], coefficients)

    def __repr__(self) -> str:
        return f"SecretKey({self.config}, key_id={self.key_id.hex()})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SecurityError("A secret key is not pickled or copied. Use save() or to_bytes() to store it on purpose.")

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.config.ring)

    @cached_property
    def _residues(self) -> Residues:
        coefficients = on_host(self.coefficients).astype(np.int64)
        return self._runner.from_integers(coefficients[None], range(len(self.config.ring.moduli)))

    def _seeds(self, purpose: str) -> Seeds:
        """Those that follow from the secret. A saved key has to give the same ones for good."""
        secret = hashlib.sha256(self.key_id + on_host(self.coefficients).astype(np.int8).tobytes()).digest()
        return sampling.derived(secret, purpose)

    def encrypt(self, values: Values, *, depth: int = 0, scale: float | None = None) -> Ciphertext:
        """Encrypts real or complex values. Zeros pad the last axis to `config.slots`; the others are a batch."""
        return encryption.encrypt_secret(self.config, self.key_id, self._residues, values, depth, scale)

    @reports_exhaustion
    def decrypt(self, x: Ciphertext, *, complex: bool = False, flooding: float = 0.0) -> Array:
        """The slots, [*batch, config.slots], as float64, or with `complex` as complex128.

        `flooding` adds fresh Gaussian noise of at least that standard deviation to each slot, to drown the
        ciphertext's own noise in a result that others will see.
        """
        slots = self.slots_of(x, flooding)
        return for_user(slots if complex else slots.real.copy())

    def slots_of(self, x: Ciphertext, flooding: float = 0.0, name: bytes | None = None) -> NDArray[np.complex128]:
        """As `decrypt` with `complex`, in a NumPy array.

        With a `name`, which has to depend on x's mask and the flooding, the noise is the same whenever the name is.
        """
        refuse_in_capture("Decryption")
        check_ciphertext(x, self.config, self.key_id, "this secret key")
        if not (isinstance(flooding, int | float) and 0 <= flooding < math.inf):
            raise InputError(f"flooding must be a standard deviation, not {flooding!r}.")
        if 0 in x.batch_shape:
            return np.zeros((*x.batch_shape, self.config.slots), np.complex128)
        runner, residues = self._runner, Residues(on_host(x.residues.data), x.residues.basis)
        residues = residues if x.state.ntt else runner.run(operations.to_ntt, residues)
        message = runner.run(operations.decrypt, residues, self._residues)
        if flooding:
            seeds = sampling.fresh if name is None else self._seeds(f"flooding of {name.hex()}")
            message = flood(runner, message, coefficient_deviation(self.config, x.scale, flooding), seeds)
        return to_slots(runner.to_floats(message)[..., 0, :], x.scale)

    @reports_exhaustion
    def public_key(self, depth: int = 0) -> PublicKey:
        """A key with which others can encrypt, at `depth` or deeper. It is the same key each time."""
        refuse_in_capture("Key generation")
        maker = KeyMaker(self.config, self._seeds("public key, uniform"), self._seeds("public key, errors"))
        return maker.public_key(self._residues, self.key_id, fresh(self.config, depth).depth)

    def evaluation_keys(
        self, rotations: Iterable[int] | Mapping[int, int] = (), *, conjugation: bool = False, bootstrap: bool = False
    ) -> EvaluationKeys:
        """The keys for a server, always with the relinearization key and a public key.

        `rotations` lists shifts, or maps each to the shallowest depth of its use: a deeper key is smaller.
        """
        config = self.config
        wanted: dict[KeyName, int] = {"relinearization": 0, **({"conjugation": 0} if conjugation else {})}
        depths = rotations if isinstance(rotations, Mapping) else dict.fromkeys(as_shifts(rotations), 0)
        for shift, depth in depths.items():
            if wrapped := as_shift(shift) % config.slots:
                depth = fresh(config, depth, 1).depth
                wanted[wrapped] = min(depth, wanted.get(wrapped, depth))
        request = KeyRequest.of(wanted)
        return self.keys_for(request | bootstrap_keys(config) if bootstrap else request)

    @reports_exhaustion
    def keys_for(self, request: KeyRequest, public_depth: int = 0) -> EvaluationKeys:
        """Exactly the keys of a request, and a public key."""
        refuse_in_capture("Key generation")
        return KeyMaker(self.config).keys(self._residues, self.key_id, request, public_depth)
