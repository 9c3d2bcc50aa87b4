"""`Party`: one holder of a share of the secret."""

from __future__ import annotations

import hmac
from collections.abc import Iterable
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ringloom.ckks.keys.joint import SecretShare
from ringloom.client import identity
from ringloom.client.ledger import Ledger, LedgerKeeper
from ringloom.client.parties import messages
from ringloom.client.parties.messages import Commitment, DecryptionShare, FirstMessage, SecondMessage
from ringloom.client.parties.requests import requests_of
from ringloom.storage import Saveable
from ringloom.support.arrays import on_host
from ringloom.support.errors import InputError, KeyMismatchError, SecurityError, StateError
from ringloom.support.memory import reports_exhaustion
from ringloom.support.progress import track

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


class Party(LedgerKeeper, Saveable):
    """Holds one share of a group's secret. It gives the same answer whenever it gets the same request.

    A party that was saved or loaded enters each new answer in its file before it returns it. So keep one file for a
    party, and never go back to an older copy: that would forget what it has answered. `to_bytes` gives such a copy.
    Make a backup only after the first message. An earlier one could answer other first messages, and so give the
    secret away.
    """

    _kind = "party"
    _way_out = "Make new parties, and encrypt the inputs for their group."

    def __init__(
        self,
        interface: Interface,
        index: object,
        group: str,
        seed: bytes,
        ledger: Ledger,
        file: str | None = None,
        must_commit: bool = True,
    ) -> None:
        """Only a party that was saved in format 2 need not commit: its first message may be out already."""
        parties = interface.parties
        if parties < 2:
            raise InputError("This interface is for one key holder. Use new_client(), or build with parties=.")
        if isinstance(index, bool) or not isinstance(index, Integral) or not 0 <= int(index) < parties:
            raise InputError(
                f"The circuit is for {parties} parties: an index is from 0 to {parties - 1}, not {index!r}."
            )
        if not interface.floods_enough():
            raise SecurityError(
                "The noise flooding of this interface is too weak: a decryption share would give the secret away. "
                "Ask for one that ringloom.build made."
            )
        self.interface, self.index, self.group = interface, int(index), messages.check_name(group)
        super().__init__(ledger, file)
        self._seed, self._must_commit = seed, must_commit
        self._setting = messages.setting_of(interface, group)
        self._share = SecretShare(self._setting, seed)

    @property
    def key_id(self) -> bytes | None:
        """That of its group's keys, once it has given its second message."""
        return self._ledger.transcript and messages.key_id_of(self._ledger.transcript)

    @property
    def fingerprint(self) -> str | None:
        """That of its group, once it has given its second message. Encrypt only for a group that has the same."""
        key = self._ledger.public_key
        return None if key is None else identity.fingerprint(self.interface, key)

    @reports_exhaustion
    def commitment(self) -> Commitment:
        """To be sent to all other parties, before any first message. So nobody can pick theirs to suit the others."""
        return messages.commitment_to(self.interface, self.group, self.index, self._first_digest)

    @reports_exhaustion
    def first_message(self, commitments: Iterable[Commitment] | None = None) -> FirstMessage:
        """From the commitments of all parties, its own included, in any order. Send it to all the others.

        From then on the party belongs to these, and raises `SecurityError` for any others. They may be left out to
        make the message again.
        """
        message = self._first()
        if commitments is None:
            self._commitments()
            return message
        digests = messages.commitment_round(commitments, self.interface.parties, self.group)
        if digests[self.index] != messages.commitment_to(self.interface, self.group, self.index, message.digest).digest:
            raise self._not_own(Commitment.noun)
        self._enter(Ledger(commitments=digests))
        return message

    @reports_exhaustion
    def second_message(self, first: Iterable[FirstMessage]) -> SecondMessage:
        """From the first messages of all parties, its own included, in any order.

        It raises `SecurityError` for one that its party did not commit to. From then on the party belongs to these.
        """
        heard = messages.first_round(first, self.interface, self.group, "this party is")
        if heard.digests[self.index] != self._first_digest:
            raise self._not_own(FirstMessage.noun)
        if commitments := self._commitments():
            heard.check_openings(commitments)
        self._enter(Ledger(transcript=heard.transcript, public_key=identity.key_digest(heard.public_key)))
        setting, parts = self._setting, self._share.second_round(heard.total)
        return SecondMessage(self.group, self.index, setting.config, heard.transcript, setting.second_depths, parts)

    @reports_exhaustion
    def decryption_share(self, result: Any) -> DecryptionShare:
        """Its part of the decryption of what the server returned, whole or in part. Whoever has all parts reads it.

        Give a share only for a result that you have reason to trust: a party cannot tell what a ciphertext holds.
        It raises `SecurityError` rather than pass its budget. A result that it has answered before costs nothing.
        """
        if (transcript := self._ledger.transcript or self._enter(Ledger()).transcript) is None:
            raise StateError(
                "This party has not given its second message, so it has no group yet. Call second_message first. "
                "If it has, this is an older copy of it: use the file that it was last saved in."
            )
        key_id = messages.key_id_of(transcript)
        requests = requests_of(self.interface, key_id, "this party's group", result)
        self._enter(Ledger(frozenset(request.entry for request in requests), transcript=transcript))
        parts = {}
        for name, request in track(sorted({each.name: each for each in requests}.items()), "Making the share"):
            packed = request.packed
            common = self._share.common_noise(
                name, packed.layout, packed.flooding, packed.blur / self.interface.parties
            )
            for own, x, mask, row in zip(request.names, packed.ciphertexts, request.masks, common, strict=True):
                parts[own] = x.depth, on_host(self._share.decryption(mask, row).data)
        return DecryptionShare(self.group, self.index, self.interface.config, key_id, parts)

    def _first(self) -> FirstMessage:
        return FirstMessage(self.group, self.index, self.interface, self._share.first_round())

    @cached_property
    def _first_digest(self) -> bytes:
        return self._first().digest

    def _commitments(self) -> tuple[bytes, ...] | None:
        """Those that it has answered, here or in another process."""
        commitments = self._ledger.commitments or self._enter(Ledger()).commitments
        if commitments is None and self._must_commit:
            raise StateError(
                "This party has not been given the commitments of all parties. Exchange party.commitment() "
                "(`ringloom party commit`), and give them all to first_message (`ringloom party first`)."
            )
        return commitments

    def _not_own(self, noun: str) -> KeyMismatchError:
        return KeyMismatchError(
            f"The {noun} of party {self.index} is not this party's own. Two parties may have that index, or it may be "
            "of an earlier party. Give the one that this party made."
        )

    def _has_secret_of(self, other: Self) -> bool:
        return hmac.compare_digest(other._seed, self._seed) and other._setting == self._setting

    def __repr__(self) -> str:
        return f"Party({self.index} of {self.interface.parties} in {self.group!r})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SecurityError(
            "A Party holds a share of a secret key, and is neither pickled nor copied. Use save() and ringloom.load()."
        )
