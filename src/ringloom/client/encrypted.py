"""A tensor under encryption."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Literal

from ringloom.ckks import Ciphertext
from ringloom.ckks.layout import Layout
from ringloom.storage import Saveable
from ringloom.support.errors import InputError, KeyMismatchError

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


Chunks = tuple[tuple[Ciphertext, ...], ...]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The guard's encrypted output, which tells the client the rows of a result that left a fitted range."""

    layout: Layout
    chunks: Chunks


@dataclass(frozen=True, eq=False, repr=False)
class EncryptedTensor(Saveable):
    """An encrypted input or result of a circuit. It may span many ciphertexts.

    `chunks` has one entry for each run of the program: several when the first axis is longer than the example's.
    `interface` is the identity of the interface, `position` numbers its inputs or results, and `steps` counts the
    feedback steps behind a result. A result of a circuit with a guard has its `evidence`. An input that was encrypted
    with `invalid="nan"` has `row_flags`, which say under encryption which rows were refused, and so have its results.
    """

    shape: tuple[int, ...]
    chunks: Chunks
    interface: bytes
    role: Literal["input", "result"]
    position: int
    steps: int = 0
    evidence: Evidence | None = None
    row_flags: tuple[Ciphertext, ...] = ()

    def __repr__(self) -> str:
        count = sum(map(len, self.chunks))
        return f"EncryptedTensor({self.role} {self.position}, shape={self.shape}, ciphertexts={count})"

    def holds(self, chunks: int, count: int) -> bool:
        """Whether it has `chunks` chunks, each of `count` ciphertexts without a batch axis."""
        parts = [(self.chunks, count), *([(self.evidence.chunks, self.evidence.layout.count)] if self.evidence else [])]
        return all(
            len(own) == chunks and all(len(chunk) == size and not any(x.batch_shape for x in chunk) for chunk in own)
            for own, size in parts
        )

    @property
    def ciphertexts(self) -> list[Ciphertext]:
        """All its ciphertexts in order, with those of the guard's evidence and then the row flags last."""
        evidence = self.evidence.chunks if self.evidence else ()
        return [x for chunk in (*self.chunks, *evidence, self.row_flags) for x in chunk]


def joined(interface: Interface, parts: Sequence[EncryptedTensor]) -> EncryptedTensor:
    """One tensor for a table, with the ciphertexts of all the parts that encode it."""
    chunks = tuple(sum(chunk, ()) for chunk in zip(*(part.chunks for part in parts), strict=True))
    return replace(parts[0], shape=(parts[0].shape[0], len(interface.columns)), chunks=chunks)


def split(interface: Interface, table: EncryptedTensor) -> list[EncryptedTensor]:
    """Inverts `joined`. The last part takes all the ciphertexts that are left, so that a surplus shows."""
    starts = [0, *accumulate(spec.layout.count for spec in interface.inputs[:-1] if spec.layout), None]
    return [
        replace(
            table,
            shape=(*table.shape[:1], spec.shape[1]),
            chunks=tuple(each[start:stop] for each in table.chunks),
            position=at,
        )
        for at, (spec, (start, stop)) in enumerate(zip(interface.inputs, pairwise(starts), strict=True))
    ]


def check_evidence(result: EncryptedTensor, interface: Interface) -> None:
    if interface.guarded and result.evidence is None:
        raise InputError(
            f"{result!r} lacks the guard's evidence, which the interface states, so nothing shows that it is right. "
            "It is damaged: ask the server for it again."
        )


def check_origin(tensor: EncryptedTensor, interface: Interface, key_id: bytes, subject: str, holder: str) -> None:
    """Raises `KeyMismatchError` unless the tensor belongs to that interface and that secret key."""
    ciphertexts = tensor.ciphertexts
    if tensor.interface != interface.identity or any(x.config != interface.config for x in ciphertexts):
        raise KeyMismatchError(
            f"{subject} belongs to another interface ({tensor.interface.hex()[:8]}) than {holder} "
            f"({interface.identity.hex()[:8]}). Use the circuit that it was made for, or build with interface=."
        )
    owner = "client" if interface.parties == 1 else "group"
    if other := next((x.key_id for x in ciphertexts if x.key_id != key_id), None):
        raise KeyMismatchError(
            f"{subject} is encrypted for another {owner}'s key ({other.hex()[:8]}) than that of {holder} "
            f"({key_id.hex()[:8]}). Each {owner} needs a server made from its own evaluation keys."
        )
