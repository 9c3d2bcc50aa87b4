"""From encrypted results to checked tensors, for a client and for a group of parties alike."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import Ciphertext
from ringloom.ckks.layout import Floats, Layout
from ringloom.client import results, row_flags, tensors, validity
from ringloom.client.encrypted import EncryptedTensor, check_evidence, check_origin
from ringloom.support.errors import InputError
from ringloom.support.trees import leaves, map_leaves

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


class Packed(NamedTuple):
    """The ciphertexts that one run of the circuit gave at one position. The evidence has the one after the results'.

    The row flags of all runs have the next. `flooding` is the deviation that each key holder adds, and `blur` the
    half-width for each element of what they all add together, both in the program's units.
    """

    position: int
    ciphertexts: tuple[Ciphertext, ...]
    layout: Layout
    flooding: float
    blur: Floats

    @property
    def form(self) -> bytes:
        """A digest of the layout and the blur. The noise that a saved key holder adds depends on this very text."""
        text = f"{self.layout.to_json()} {self.blur.shape}"
        return hashlib.sha256(text.encode() + self.blur.astype("<f8").tobytes()).digest()


SlotsOf = Callable[[Packed], list[NDArray[np.complex128]]]
"""Decrypts the ciphertexts of one packed tensor."""


def values_of(interface: Interface, result: EncryptedTensor) -> list[Packed]:
    spec = interface.outputs[result.position]
    return [Packed(result.position, chunk, spec.layout, spec.flooding, spec.slot_blur) for chunk in result.chunks]


def evidence_of(interface: Interface, result: EncryptedTensor) -> list[Packed]:
    if (evidence := result.evidence) is None:
        return []
    position, flooding = len(interface.outputs), validity.evidence_flooding(interface.parties)
    return [Packed(position, chunk, evidence.layout, flooding, np.zeros(())) for chunk in evidence.chunks]


def row_flags_of(interface: Interface, result: EncryptedTensor) -> list[Packed]:
    if not result.row_flags:
        return []
    layout, flooding = row_flags.layout_of(interface, result.shape[0]), row_flags.flooding(interface, result.shape[0])
    return [Packed(len(interface.outputs) + 1, result.row_flags, layout, flooding, np.zeros(()))]


def check_result(interface: Interface, key_id: bytes, holder: str, result: object) -> EncryptedTensor:
    """Raises unless it is one result of that interface under that key, in the form that the circuit gives."""
    if not isinstance(result, EncryptedTensor):
        raise InputError(f"Decryption takes what a server returned, not a {type(result).__name__}.")
    check_origin(result, interface, key_id, "This result", holder)
    if result.role != "result":
        raise InputError(f"This is encrypted input {result.position}, not a result. Give it to the server first.")
    damaged = "It is damaged: ask the server for it again."
    if result.position not in range(len(interface.outputs)):
        raise InputError(f"The circuit has no result {result.position}. {damaged}")
    spec, rows = interface.outputs[result.position], _rows(interface, result)
    shape = spec.shape if rows is None else (max(rows, 1), *spec.shape[1:])
    if result.shape != shape or not result.holds(tensors.count_chunks(interface, rows), spec.layout.count):
        raise InputError(f"{result!r} does not have the form of that result, of shape {spec.shape}. {damaged}")
    check_evidence(result, interface)
    layout = result.evidence and result.evidence.layout
    size = tensors.rows_of_chunk(interface)
    if layout and (
        layout.shape != ((size,) if size > 1 else ()) or layout.gather or layout.period > interface.config.slots
    ):
        raise InputError(f"The evidence of {result!r} does not fit its rows. {damaged}")
    if not row_flags.fit(interface, result):
        raise InputError(f"The row flags of {result!r} do not fit its rows. {damaged}")
    return result


def _rows(interface: Interface, result: EncryptedTensor) -> int | None:
    return result.shape[0] if interface.row_inputs and result.shape else None


def decrypt(interface: Interface, slots_of: SlotsOf, result: Any, invalid: validity.Invalid, numpy: bool) -> Any:
    """Decrypts results into the user's tensors, and screens their rows. Each has to have passed `check_result`."""
    pairs = [_decrypt_one(interface, slots_of, leaf) for leaf in leaves(result)]
    values, flags = [y for y, _ in pairs], [each for _, each in pairs]
    refused = [_refused(interface, slots_of, leaf) for leaf in leaves(result)]
    screened = validity.screen(values, flags, refused, bool(interface.row_inputs), invalid, interface.parties)
    rest = zip(values, screened, strict=True)
    return map_leaves(lambda leaf: results.as_given(interface.outputs[leaf.position], *next(rest), numpy), result)


def _refused(interface: Interface, slots_of: SlotsOf, result: EncryptedTensor) -> NDArray[np.bool_] | None:
    found = [slots_of(each) for each in row_flags_of(interface, result)]
    return row_flags.decode(interface, result.shape[0], np.array(found[0])) if found else None


def _decrypt_one(interface: Interface, slots_of: SlotsOf, result: EncryptedTensor) -> tuple[Floats, validity.Flags]:
    spec, size = interface.outputs[result.position], tensors.rows_of_chunk(interface)
    slots = np.array([slots_of(each) for each in values_of(interface, result)])
    flags = validity.out_of_bounds(spec, slots, size, result.evidence is not None)
    if (evidence := result.evidence) is not None:
        found = np.array([slots_of(each) for each in evidence_of(interface, result)])
        flags |= validity.flagged(evidence.layout, found, size, interface.parties)
    return results.from_chunks(spec, spec.layout.unpack(slots.real), _rows(interface, result)), flags
