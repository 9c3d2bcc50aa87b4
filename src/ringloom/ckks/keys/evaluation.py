"""The keys that a server may hold, and the description of a set of them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ringloom.ckks.encoding import Values
from ringloom.ckks.keys import encryption
from ringloom.ckks.parameters.config import CkksConfig, Switching
from ringloom.ckks.values import Ciphertext
from ringloom.rns.sampling import SEED_BYTES
from ringloom.storage import Saveable, packed_bytes
from ringloom.support.arrays import Array, showing_tensors
from ringloom.support.errors import InputError, MissingKeyError, SecurityError

KEY_ID_BYTES = 16
KeyName = int | str
"""A shift from 1 to slots - 1, for that rotation; one of `NAMED_KEYS`; or the name of a `small_key`."""
NAMED_KEYS = ("relinearization", "conjugation", "to_sparse", "from_sparse")
"""The last two lead into and out of a bootstrap's sparse secret."""
_SMALL = "from_sparse."


def small_key(shift: int) -> str:
    """The key from the sparse secret, rotated by `shift`, for a ciphertext whose coefficients are still below q_0."""
    return f"{_SMALL}{shift}"


def small_shift(name: KeyName) -> int | None:
    """The shift of a small key, and None for any other."""
    found = re.fullmatch(re.escape(_SMALL) + "(0|[1-9][0-9]{0,5})", str(name))
    return None if found is None else int(found[1])


def small_keys_fit(config: CkksConfig) -> bool:
    return len(config.special_primes) > config.chain.levels[-1].specials


def is_key(config: CkksConfig, name: KeyName) -> bool:
    if (shift := small_shift(name)) is not None:
        return shift < config.slots and small_keys_fit(config)
    return 0 < name < config.slots if isinstance(name, int) else name in NAMED_KEYS


def is_sparse(name: KeyName) -> bool:
    """Whether the key leads to or from the sparse secret."""
    return str(name).startswith(("to_sparse", "from_sparse"))


def switching_for(config: CkksConfig, name: KeyName, depth: int) -> Switching:
    """The digits and limbs of a key. A small one has one digit, the special primes that cover q_0, and one more."""
    if small_shift(name) is None:
        return config.switching(depth)
    modulus = config.basis(depth)
    return Switching(range(modulus.start - config.chain.levels[-1].specials - 1, modulus.stop), modulus, (modulus,), 1)


def _order(entry: tuple[KeyName, int]) -> tuple[bool, str, int]:
    name = entry[0]
    return (True, "", name) if isinstance(name, int) else (False, name, 0)


@dataclass(frozen=True)
class KeyRequest:
    """Switching keys by name, each with the shallowest depth of its use. Build one with `of`, and join two with `|`."""

    depths: tuple[tuple[KeyName, int], ...] = ()

    @classmethod
    def of(cls, depths: Mapping[KeyName, int]) -> "KeyRequest":
        return cls(tuple(sorted(depths.items(), key=_order)))

    def __iter__(self) -> Iterator[tuple[KeyName, int]]:
        return iter(self.depths)

    def __or__(self, other: "KeyRequest") -> "KeyRequest":
        depths = dict(self.depths)
        for name, depth in other:
            depths[name] = min(depth, depths.get(name, depth))
        return KeyRequest.of(depths)

    @property
    def rotations(self) -> tuple[int, ...]:
        return tuple(name for name, _ in self if isinstance(name, int))

    def has(self, name: KeyName, depth: int) -> bool:
        return dict(self.depths).get(name, math.inf) <= depth

    def lacks(self, needed: "KeyRequest") -> "KeyRequest":
        """The keys of `needed` that are absent here, or do not reach up to their depth."""
        depths = dict(self.depths)
        return KeyRequest(tuple((name, depth) for name, depth in needed if depths.get(name, math.inf) > depth))

    def covers(self, needed: "KeyRequest") -> bool:
        return not self.lacks(needed).depths

    def check(self, config: CkksConfig) -> None:
        """A request may come from a server. One for `to_sparse` above the last depth would expose the sparse secret."""
        for name, depth in self:
            if not is_key(config, name) or depth not in config.depths:
                raise InputError(f"{config} has no key {name!r} at depth {depth}.")
            if is_sparse(name) and config.bootstrap_levels is None:
                raise SecurityError(f"{config} does not bootstrap, so it has no key {name!r}.")
            if name == "to_sparse" and depth != config.depths[-1]:
                raise SecurityError("The key to the sparse secret is secure only at the last depth.")

    def saved_bytes(self, config: CkksConfig, public_depth: int = 0) -> int:
        """The size of the evaluation keys' file, but for its header."""
        parts = [(switching.basis, len(switching.digits)) for switching in self._halves(config)]
        parts.append((encryption.public_basis(config, public_depth), 1))
        moduli = config.ring.moduli
        return sum(count * (packed_bytes(config.n, moduli[b.start : b.stop]) + SEED_BYTES) for b, count in parts)

    def memory_bytes(self, config: CkksConfig) -> int:
        """Of the stored halves. The uniform halves take as much again while an evaluator keeps them."""
        return sum(8 * config.n * len(switching.digits) * len(switching.basis) for switching in self._halves(config))

    def _halves(self, config: CkksConfig) -> list[Switching]:
        """The shape of each stored half."""
        unseeded = [(name, depth) for name, depth in self if name == "relinearization" and config.parties]
        return [switching_for(config, name, depth) for name, depth in (*self, *unseeded)]


@showing_tensors
@dataclass(frozen=True, eq=False, repr=False)
class SwitchingKey:
    """`data` is the stored half, [digits, limbs, N] as `switching_for` has them; `seeds` give the other."""

    depth: int
    data: Array
    seeds: tuple[bytes, ...]


@showing_tensors
@dataclass(frozen=True, eq=False, repr=False)
class UnseededKey(SwitchingKey):
    """A key whose `second` half is stored too, as no seed gives it: the relinearization key of several parties."""

    second: Array


@showing_tensors
@dataclass(frozen=True, eq=False, repr=False)
class PublicKey(Saveable):
    """Encrypts, at `depth` or deeper, and cannot decrypt. `data` is [1, limbs, N], and `seed` gives the other half."""

    config: CkksConfig
    key_id: bytes
    depth: int
    data: Array
    seed: bytes

    @property
    def basis(self) -> range:
        """The positions in `config.ring.moduli` of the key's limbs."""
        return encryption.public_basis(self.config, self.depth)

    def encrypt(self, values: Values, *, depth: int = 0, scale: float | None = None) -> Ciphertext:
        """Encrypts real or complex values. Zeros pad the last axis to `config.slots`; the others are a batch."""
        return encryption.encrypt_public(self, values, depth, scale)

    def __repr__(self) -> str:
        return f"PublicKey({self.config}, key_id={self.key_id.hex()})"


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationKeys(Saveable):
    """All that a server needs to compute: switching keys by name, and the public key. They reveal no secret."""

    public: PublicKey
    switching: Mapping[KeyName, SwitchingKey]

    @property
    def config(self) -> CkksConfig:
        """The parameters."""
        return self.public.config

    @property
    def key_id(self) -> bytes:
        """The name of the secret key that these were made from."""
        return self.public.key_id

    @property
    def request(self) -> KeyRequest:
        """Which keys there are, and for which depths."""
        return KeyRequest.of({name: key.depth for name, key in self.switching.items()})

    @property
    def rotations(self) -> tuple[int, ...]:
        """The shifts that have a key, from -slots/2 to slots/2."""
        return tuple(sorted(signed_shift(self.config, shift) for shift in self.request.rotations))

    def covers(self, needed: KeyRequest) -> bool:
        """Whether every key of `needed` is here."""
        return self.request.covers(needed)

    def __repr__(self) -> str:
        return f"EvaluationKeys({self.config}, key_id={self.key_id.hex()}, {len(self.switching)} switching keys)"


def signed_shift(config: CkksConfig, shift: int) -> int:
    """The shift of least magnitude that has the same effect."""
    shift %= config.slots
    return shift - config.slots if shift > config.slots // 2 else shift


def galois_element(config: CkksConfig, name: KeyName) -> int:
    """Of a rotation, as `torch.roll` shifts, or of the conjugation."""
    return pow(5, -name, 2 * config.n) if isinstance(name, int) else 2 * config.n - 1


def find_key(config: CkksConfig, keys: EvaluationKeys | None, name: KeyName, depth: int) -> SwitchingKey:
    """The key of that name, if it reaches up to `depth`."""
    key = None if keys is None else keys.switching.get(name)
    if key is not None and key.depth <= depth:
        return key
    if is_sparse(name) or not 0 <= depth <= config.max_depth:
        what, option = "bootstrapping", "bootstrap=True"
    elif isinstance(name, int):
        what, option = f"a rotation by {signed_shift(config, name)}", f"rotations=[{signed_shift(config, name)}]"
    else:
        what, option = name, "conjugation=True" if name == "conjugation" else ""
    found = "There is no key" if key is None else f"The key starts at depth {key.depth}, too deep"
    raise MissingKeyError(f"{found} for {what} at depth {depth}. Make it with secret.evaluation_keys({option}).")
