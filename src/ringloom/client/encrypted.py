"""A tensor under encryption."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ringloom.ckks import Ciphertext
from ringloom.ckks.layout import Layout
from ringloom.errors import KeyMismatchError
from ringloom.storage import Saveable

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


Chunks = tuple[tuple[Ciphertext, ...], ...]


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the guard has to say of each row of a result, under the same key."""

    layout: Layout
    chunks: Chunks


@dataclass(frozen=True, eq=False, repr=False)
class EncryptedTensor(Saveable):
    """An encrypted input or result of a circuit. It may span many ciphertexts.

    `chunks` has one entry for each run of the program: several when the first axis is longer than the example's.
    `interface` is the identity of the interface, `position` numbers its inputs or results, and `steps` counts the
    feedback steps behind a result. A result of a circuit with a guard has its `evidence`.
    """

    shape: tuple[int, ...]
    chunks: Chunks
    interface: bytes
    role: Literal["input", "result"]
    position: int
    steps: int = 0
    evidence: Evidence | None = None

    def __repr__(self) -> str:
        count = sum(map(len, self.chunks))
        return f"EncryptedTensor({self.role} {self.position}, shape={self.shape}, ciphertexts={count})"

    def holds(self, chunks: int, count: int) -> bool:
        """Whether it has so many chunks, each of `count` single ciphertexts."""
        parts = [(self.chunks, count), *([(self.evidence.chunks, self.evidence.layout.count)] if self.evidence else [])]
        return all(
            len(own) == chunks and all(len(chunk) == size and not any(x.batch_shape for x in chunk) for chunk in own)
            for own, size in parts
        )

    @property
    def ciphertexts(self) -> list[Ciphertext]:
        return [x for chunk in (*self.chunks, *(self.evidence.chunks if self.evidence else ())) for x in chunk]


def check_origin(tensor: EncryptedTensor, interface: Interface, key_id: bytes, subject: str, holder: str) -> None:
    """Raises `KeyMismatchError` unless the tensor belongs to that interface and that secret key."""
    ciphertexts = tensor.ciphertexts
    if tensor.interface != interface.identity or any(x.config != interface.config for x in ciphertexts):
        raise KeyMismatchError(
            f"{subject} belongs to another interface ({tensor.interface.hex()[:8]}) than {holder} "
            f"({interface.identity.hex()[:8]}). Use the circuit that it was made for, or build with interface=."
        )
    if other := next((x.key_id for x in ciphertexts if x.key_id != key_id), None):
        raise KeyMismatchError(
            f"{subject} is encrypted for another client's key ({other.hex()[:8]}) than that of {holder} "
            f"({key_id.hex()[:8]}). Each client needs a server made from its own evaluation keys."
        )
