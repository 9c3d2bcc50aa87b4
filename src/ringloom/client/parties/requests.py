"""What a result asks of the parties: a share for each of its ciphertexts, and so much of their budget."""

from __future__ import annotations

import hashlib
import math
from typing import TYPE_CHECKING, NamedTuple

from ringloom.ckks import Ciphertext
from ringloom.ckks.keys.joint import DecryptionRequest
from ringloom.client.decryption import Packed, check_result, evidence_of, row_flags_of, values_of
from ringloom.client.ledger import entry_of
from ringloom.support.errors import InputError, StateError
from ringloom.support.trees import leaves

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


class Request(NamedTuple):
    """For the shares of one packed tensor, which has one of the `masks` for each of its ciphertexts."""

    packed: Packed
    masks: tuple[DecryptionRequest, ...]

    @property
    def name(self) -> bytes:
        """A digest of all that the shares depend on. So a tensor gets the same in whatever file or order it comes."""
        return hashlib.sha256(b"".join((*(mask.name for mask in self.masks), self.packed.form))).digest()

    @property
    def names(self) -> list[bytes]:
        """Of the share of each ciphertext."""
        name = self.name
        return [hashlib.sha256(name + number.to_bytes(4)).digest() for number in range(len(self.masks))]

    @property
    def entry(self) -> bytes:
        return entry_of(self.packed.position, [mask.name for mask in self.masks])


def request_of(packed: Packed) -> Request:
    return Request(packed, tuple(DecryptionRequest.of(_checked(x), packed.flooding) for x in packed.ciphertexts))


def requests_of(interface: Interface, key_id: bytes, holder: str, result: object) -> list[Request]:
    """Raises unless `result` is what a server returns for that interface and key, whole or in part."""
    tensors = [check_result(interface, key_id, holder, leaf) for leaf in leaves(result)]
    if not tensors:
        raise InputError("There is nothing to decrypt here. Give what the server returned.")
    parts = (values_of, evidence_of, row_flags_of)
    return [request_of(each) for y in tensors for part_of in parts for each in part_of(interface, y)]


def _checked(x: Ciphertext) -> Ciphertext:
    if x.components != 2 or not x.state.ntt or not math.isclose(x.scale, x.config.scale_at(x.depth)):
        raise StateError(f"No circuit returns a {x!r}. The result is damaged: ask the server for it again.")
    return x
