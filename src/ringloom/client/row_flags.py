"""The encrypted list of the rows that `encrypt` refused, which the server hands on to every result.

It has a slot for each row, at the last depth: zero, or the *mark* for a refused row. The server adds up the flags of
a call's inputs, so a result holds at most one mark for each input and each step of feedback. That many marks fill a
quarter of the modulus, and so never wrap. Decryption tells only whether a slot is nearer to zero than to a mark.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import Ciphertext, PublicKey, SecretKey, State, noise
from ringloom.ckks.keys.flooding import hiding_factor, joint_deviation, shared_elements
from ringloom.ckks.layout import Layout
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.client.encrypted import EncryptedTensor
    from ringloom.client.interface import Interface

# No slot's noise passes so many of its deviations. That of a public key's encryption is Laplace-distributed.
_DEVIATIONS = 24


def layout_of(interface: Interface, rows: int) -> Layout:
    return Layout.row_major((rows,), interface.config.slots)


def _most_marks(interface: Interface) -> int:
    return (1 if interface.columns else len(interface.row_inputs)) * (interface.steps + 1)


def _mark(interface: Interface) -> float:
    config = interface.config
    return config.modulus(config.max_depth) / config.scale_at(config.max_depth) / 4 / _most_marks(interface)


def flooding(interface: Interface, rows: int) -> float:
    """The deviation that each party adds to its share: as much as a mark can bear. One key holder adds none.

    Raises `InputError` if a mark would not stand out from the noise, or the flooding would not hide that noise.
    """
    config, parties = interface.config, interface.parties
    each = max(noise.fresh(config), noise.rounding(config)) / config.scale_at(config.max_depth)
    needed, room = _DEVIATIONS * each * _most_marks(interface), _mark(interface) / 2
    if parties > 1:
        needed *= hiding_factor(shared_elements(config, layout_of(interface, rows).count))
        room /= _DEVIATIONS * joint_deviation(parties)
    if needed > room:
        raise InputError(
            "This circuit's last level has too few bits to carry which rows were refused. Leave those rows out and "
            'encrypt without invalid="nan", or build with a smaller tolerance or fewer steps.'
        )
    return room if parties > 1 else 0.0


def encrypt(interface: Interface, key: SecretKey | PublicKey, refused: NDArray[np.bool_]) -> tuple[Ciphertext, ...]:
    config = interface.config
    flooding(interface, len(refused))
    slots = layout_of(interface, len(refused)).pack(refused * _mark(interface), config.slots)
    return tuple(key.encrypt(part, depth=config.max_depth) for part in slots)


def decode(interface: Interface, rows: int, slots: NDArray[np.complex128]) -> NDArray[np.bool_]:
    """Whether each row was refused, from [ciphertexts, slots]."""
    return ~(layout_of(interface, rows).unpack(np.abs(slots)) < _mark(interface) / 2)


def fit(interface: Interface, x: EncryptedTensor) -> bool:
    """Whether the tensor has no flags, or just those that `encrypt` gives for its rows."""
    if not x.row_flags:
        return True
    config = interface.config
    state = State(config.max_depth, config.scale_at(config.max_depth))
    return (
        bool(interface.row_inputs and x.shape)
        and len(x.row_flags) == math.ceil(x.shape[0] / config.slots)
        and all(part.state == state and not part.batch_shape for part in x.row_flags)
    )
