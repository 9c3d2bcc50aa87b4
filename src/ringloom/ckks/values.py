"""Ciphertexts and plaintexts."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.rns import Residues
from ringloom.storage import Saveable
from ringloom.support.arrays import Array, for_user
from ringloom.support.errors import InputError, KeyMismatchError, StateError


class Content(NamedTuple):
    """What is known of the slots from shapes and types alone. A bootstrap is cheaper for knowing it.

    `real`: no slot has an imaginary part. `length`: the slots from there on are zero.
    """

    real: bool = False
    length: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Polynomials modulo the primes of a depth. Nothing is checked here: the engine and the file readers do that."""

    config: CkksConfig
    state: State
    residues: Residues
    content: Content = field(default=Content(), kw_only=True)

    @property
    def data(self) -> Array:
        """The residues, as int64 of shape [*batch, components, limbs, N]."""
        return for_user(self.residues.data)

    @property
    def depth(self) -> int:
        """The levels spent: 0 when fresh."""
        return self.state.depth

    @property
    def levels_left(self) -> int:
        """How many more times it can be rescaled."""
        return self.config.max_depth - self.state.depth

    @property
    def scale(self) -> float:
        """The actual factor between the slots' values and the integers that stand for them."""
        return self.state.scale

    @property
    def components(self) -> int:
        """The number of polynomials: 1 in a plaintext, 2 in a ciphertext, 3 in a product not yet relinearized."""
        return self.state.components

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes."""
        return self.residues.batch_shape

    def __repr__(self) -> str:
        batch = f", batch={self.batch_shape}" if self.batch_shape else ""
        kind = next(base for base in type(self).__mro__ if Value in base.__bases__).__name__
        return f"{kind}(depth={self.depth}, scale={self.scale:.6g}, components={self.components}{batch})"


@dataclass(frozen=True, eq=False, repr=False)
class Plaintext(Value):
    """Encoded values, from `CkksEngine.encode`."""


@dataclass(frozen=True, eq=False, repr=False)
class Ciphertext(Value, Saveable):
    """Encrypted values. `key_id` names the secret key that decrypts them.

    A fresh encryption under the secret key has `seeds`: for each entry of the batch, the seed of its second component.
    """

    key_id: bytes
    seeds: tuple[bytes, ...] | None = None


def check_value(x: Value, config: CkksConfig) -> None:
    """Raises unless x belongs to these parameters, and has the limbs of its depth."""
    if x.config is not config and x.config != config:
        raise KeyMismatchError(f"This {type(x).__name__.lower()} was made for {x.config}, not for {config}.")
    if not 0 <= x.depth <= config.max_depth or x.residues.basis != config.basis(x.depth):
        raise StateError(f"This {type(x).__name__.lower()} does not have the limbs of depth {x.depth}.")


def check_ciphertext(x: object, config: CkksConfig, key_id: bytes | None, holder: str) -> None:
    """Raises unless x is a ciphertext of these parameters and, if one is named, of this secret key."""
    if not isinstance(x, Ciphertext):
        raise InputError(
            f"Expected a Ciphertext, not {type(x).__name__}. "
            "Encrypt it first, or use add_plaintext or multiply_plaintext for an operand in the clear."
        )
    check_value(x, config)
    if key_id is not None and x.key_id != key_id:
        raise KeyMismatchError(
            f"This ciphertext was encrypted under key {x.key_id.hex()[:8]}, which does not match {holder} "
            f"({key_id.hex()[:8]}). Use the keys that belong to it."
        )
