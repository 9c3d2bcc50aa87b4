"""What a result asks of the parties: a share for each of its ciphertexts, and so much of their budget."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ringloom.ckks import Ciphertext
from ringloom.ckks.keys.joint import DecryptionRequest
from ringloom.client.decryption import check_result
from ringloom.client.parties.ledger import entry_of
from ringloom.client.validity import evidence_flooding
from ringloom.errors import InputError, StateError
from ringloom.trees import leaves

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


class Requests(NamedTuple):
    """The request of each ciphertext under its flooding, and the ledger's entry for each run behind the result."""

    of: dict[tuple[Ciphertext, float], DecryptionRequest]
    entries: frozenset[bytes]


def requests_of(interface: Interface, key_id: bytes, holder: str, result: object) -> Requests:
    """Raises unless `result` is what a server returns for that interface and key, whole or in part."""
    found: dict[tuple[Ciphertext, float], DecryptionRequest] = {}
    entries = set()
    for position, flooding, chunk in _chunks(interface, key_id, holder, result):
        for x in chunk:
            if (x, flooding) not in found:
                found[x, flooding] = DecryptionRequest.of(_checked(x), flooding)
        entries.add(entry_of(position, [found[x, flooding].name for x in chunk]))
    if not found:
        raise InputError("There is nothing to decrypt here. Give what the server returned.")
    return Requests(found, frozenset(entries))


def _chunks(
    interface: Interface, key_id: bytes, holder: str, result: object
) -> Iterator[tuple[int, float, tuple[Ciphertext, ...]]]:
    """The guard's evidence counts as one more position, after those of the results."""
    for leaf in leaves(result):
        tensor = check_result(interface, key_id, holder, leaf)
        for chunk in tensor.chunks:
            yield tensor.position, interface.outputs[tensor.position].flooding, chunk
        for chunk in tensor.evidence.chunks if tensor.evidence else ():
            yield len(interface.outputs), evidence_flooding(interface.parties), chunk


def _checked(x: Ciphertext) -> Ciphertext:
    if x.components != 2 or not x.state.ntt or not math.isclose(x.scale, x.config.scale_at(x.depth)):
        raise StateError(f"No circuit returns a {x!r}. The result is damaged: ask the server for it again.")
    return x
