"""`Group`: the public side of several parties."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import EvaluationKeys
from ringloom.ckks.keys import joint
from ringloom.client import decryption, validity
from ringloom.client.client import Encryptor, encrypt_inputs
from ringloom.client.decryption import Packed
from ringloom.client.interface import Interface
from ringloom.client.parties import messages
from ringloom.client.parties.messages import DecryptionShare, FirstMessage, SecondMessage
from ringloom.client.parties.requests import Request, request_of, requests_of
from ringloom.storage import Saveable
from ringloom.support.errors import InputError, KeyMismatchError
from ringloom.support.memory import reports_exhaustion


class Group(Saveable):
    """The joint keys of the parties whose messages it is formed from, in any order. It holds no secret.

    Anyone can form it, and all get the same. A party should encrypt only for a group that it formed itself.
    """

    interface: Interface
    name: str
    evaluation_keys: EvaluationKeys
    """Exactly the keys that the circuit uses. Give them to the server."""

    @reports_exhaustion
    def __init__(self, first: Iterable[FirstMessage], second: Iterable[SecondMessage]) -> None:
        given = messages.of_kind(first, FirstMessage)
        if (one := next(given, None)) is None:
            raise InputError("The first messages are missing. Every party has to give one.")
        self.interface, self.name = one.interface, one.group
        heard = messages.first_round(chain([one], given), one.interface, one.group, f"that of party {one.index} is")
        setting, key_id = messages.setting_of(one.interface, one.group), messages.key_id_of(heard.transcript)
        self.evaluation_keys = joint.joint_keys(setting, key_id, heard.total, messages.second_round(second, heard))

    @classmethod
    def _of(cls, interface: Interface, name: str, keys: EvaluationKeys) -> Self:
        group = cls.__new__(cls)
        group.interface, group.name, group.evaluation_keys = interface, name, keys
        return group

    @property
    def fingerprint(self) -> str:
        """A digest of the interface and the public key. Encrypt only if a party that you trust states the same one."""
        return self.encryptor().fingerprint

    def encryptor(self) -> Encryptor:
        """What is needed to encrypt inputs for this group. Its file is far smaller than the group's."""
        return Encryptor(self.interface, self.evaluation_keys.public)

    @reports_exhaustion
    def encrypt(self, *inputs: object, input: int | str | None = None, invalid: validity.Invalid = "raise") -> Any:
        """As `Client.encrypt`."""
        return encrypt_inputs(self.interface, self.evaluation_keys.public, inputs, input, invalid)

    @reports_exhaustion
    def decrypt(
        self,
        result: Any,
        shares: Iterable[DecryptionShare],
        invalid: validity.Invalid = "raise",
        *,
        numpy: bool = False,
    ) -> Any:
        """As `Client.decrypt`, with every party's share of this result, in any order. The values may be published."""
        validity.check_option(invalid)
        requests = requests_of(self.interface, self.evaluation_keys.key_id, "this group", result)
        checked = self._checked(shares, requests)

        def slots_of(packed: Packed) -> list[NDArray[np.complex128]]:
            request = request_of(packed)
            parts = zip(packed.ciphertexts, *(_parts_for(request, share) for share in checked), strict=True)
            return [joint.joint_slots(x, own) for x, *own in parts]

        return decryption.decrypt(self.interface, slots_of, result, invalid, numpy)

    def _checked(self, shares: Iterable[DecryptionShare], requests: list[Request]) -> list[DecryptionShare]:
        roll = messages.RollCall(DecryptionShare, self.interface.parties, self.name, "the result is")
        checked = list(messages.of_kind(shares, DecryptionShare))
        for share in checked:
            roll.check_group(share)
            if (share.key_id, share.config) != (self.evaluation_keys.key_id, self.interface.config):
                raise KeyMismatchError(
                    f"{share.title} is of another group that is also called {self.name!r}. "
                    "Ask the parties whose messages formed this one."
                )
            for request in requests:
                _parts_for(request, share)
            roll.hear(share)
        roll.close()
        return checked

    def __repr__(self) -> str:
        return f"Group({self.name!r}, {self.interface.parties} parties, key_id={self.evaluation_keys.key_id.hex()})"


def _parts_for(request: Request, share: DecryptionShare) -> list[joint.Words]:
    """One for each ciphertext. A share that was saved in format 2 names them by their masks."""
    parts = []
    for x, name, mask in zip(request.packed.ciphertexts, request.names, request.masks, strict=True):
        found = share.parts.get(name) or share.parts.get(mask.name)
        if found is None or found[0] != x.depth:
            raise KeyMismatchError(
                f"{share.title} is for another result, or for a part of this one only. "
                "Ask that party for its share of this result."
            )
        parts.append(found[1])
    return parts
