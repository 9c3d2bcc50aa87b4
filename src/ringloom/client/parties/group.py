"""`Group`: the public side of several parties."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import Ciphertext, EvaluationKeys
from ringloom.ckks.keys import joint
from ringloom.client import decryption, validity
from ringloom.client.client import Encryptor, encrypt_inputs
from ringloom.client.parties import messages
from ringloom.client.parties.messages import DecryptionShare, FirstMessage, SecondMessage
from ringloom.client.parties.requests import Requests, requests_of
from ringloom.errors import InputError, KeyMismatchError
from ringloom.memory import reports_exhaustion
from ringloom.storage import Saveable

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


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

    def encryptor(self) -> Encryptor:
        """What is needed to encrypt inputs for this group. Its file is far smaller than the group's."""
        return Encryptor(self.interface, self.evaluation_keys.public)

    @reports_exhaustion
    def encrypt(self, *inputs: object, input: int | str | None = None) -> Any:
        """As `Client.encrypt`."""
        return encrypt_inputs(self.interface, self.evaluation_keys.public, inputs, input)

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
        requests = requests_of(self.interface, self.evaluation_keys.key_id, "this group", result)
        checked = self._checked(shares, requests)

        def slots_of(x: Ciphertext, flooding: float) -> NDArray[np.complex128]:
            return joint.joint_slots(x, [share.parts[requests.of[x, flooding].name][1] for share in checked])

        return decryption.decrypt(self.interface, slots_of, result, invalid, numpy)

    def _checked(self, shares: Iterable[DecryptionShare], requests: Requests) -> list[DecryptionShare]:
        roll = messages.RollCall(DecryptionShare, self.interface.parties, self.name, "the result is")
        needed = {(request.name, x.depth) for (x, _), request in requests.of.items()}
        checked = list(messages.of_kind(shares, DecryptionShare))
        for share in checked:
            roll.check_group(share)
            if (share.key_id, share.config) != (self.evaluation_keys.key_id, self.interface.config):
                raise KeyMismatchError(
                    f"{share.title} is of another group that is also called {self.name!r}. "
                    "Ask the parties whose messages formed this one."
                )
            if not needed <= {(name, depth) for name, (depth, _) in share.parts.items()}:
                raise KeyMismatchError(
                    f"{share.title} is for another result, or for a part of this one only. "
                    "Ask that party for its share of this result."
                )
            roll.hear(share)
        roll.close()
        return checked

    def __repr__(self) -> str:
        return f"Group({self.name!r}, {self.interface.parties} parties, key_id={self.evaluation_keys.key_id.hex()})"
