"""`Party`: one holder of a share of the secret."""

from __future__ import annotations

import hmac
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

from ringloom.arrays import on_host
from ringloom.ckks.keys.flooding import DECRYPTIONS
from ringloom.ckks.keys.joint import SecretShare
from ringloom.client.parties import messages
from ringloom.client.parties.ledger import Ledger, locked, sync_folder
from ringloom.client.parties.messages import DecryptionShare, FirstMessage, SecondMessage
from ringloom.client.parties.requests import requests_of
from ringloom.errors import FormatError, InputError, KeyMismatchError, SecurityError, StateError
from ringloom.memory import reports_exhaustion
from ringloom.progress import track
from ringloom.storage import Saveable, check_path, kind_of, load_as

if TYPE_CHECKING:
    from ringloom.client.interface import Interface

KIND = "party"


class Party(Saveable):
    """Holds one share of a group's secret. It gives the same answer whenever it gets the same request.

    A party that was saved or loaded enters each new answer in its file before it returns it. So keep one file for a
    party, and never go back to an older copy: that would forget what it has answered. `to_bytes` gives such a copy.
    Make a backup only after the second message. An earlier one could answer other first messages, and so give the
    secret away.
    """

    def __init__(
        self, interface: Interface, index: object, group: str, seed: bytes, ledger: Ledger, file: str | None = None
    ) -> None:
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
        self._seed, self._ledger, self._lock = seed, ledger, threading.RLock()
        self._files = set() if file is None else {os.path.realpath(file)}
        self._setting = messages.setting_of(interface, group)
        self._share = SecretShare(self._setting, seed)
        self._first_digest: bytes | None = None

    @property
    def key_id(self) -> bytes | None:
        """That of its group's keys, once it has given its second message."""
        return self._ledger.transcript and messages.key_id_of(self._ledger.transcript)

    @property
    def decryptions_left(self) -> int:
        """For how many more results it will give a share, as of its last answer."""
        return max(DECRYPTIONS - self._ledger.spent, 0)

    @reports_exhaustion
    def first_message(self) -> FirstMessage:
        """To be sent to all other parties, and to whoever forms the group."""
        message = FirstMessage(self.group, self.index, self.interface, self._share.first_round())
        self._first_digest = message.digest
        return message

    @reports_exhaustion
    def second_message(self, first: Iterable[FirstMessage]) -> SecondMessage:
        """From the first messages of all parties, its own included, in any order.

        From then on the party belongs to these, and raises `SecurityError` for any others.
        """
        heard = messages.first_round(first, self.interface, self.group, "this party is")
        if heard.digests[self.index] != (self._first_digest or self.first_message().digest):
            raise KeyMismatchError(
                f"The first message of party {self.index} is not this party's own. Two parties may have that index, or "
                "the message may be of an earlier party. Give the one that this party made."
            )
        self._enter(Ledger(heard.transcript))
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
        self._enter(Ledger(transcript, requests.entries))
        distinct = {request.name: (x.depth, request) for (x, _), request in requests.of.items()}
        parts = {
            name: (depth, on_host(self._share.decryption(request).data))
            for name, (depth, request) in track(sorted(distinct.items()), "Making the share")
        }
        return DecryptionShare(self.group, self.index, self.interface.config, key_id, parts)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the party with mode 0600, and keeps that file up to date from then on.

        Without `force`, it replaces no file, and no file replaces it.
        """
        check_path(path)
        file = os.path.realpath(path)
        with self._lock:
            with locked(file):
                with suppress(FormatError):
                    self._ledger |= self._ledger_in(file) or Ledger()
                super().save(path, force=force)
            if os.path.isfile(file):
                self._files.add(file)
                self._enter(Ledger())

    def _enter(self, asked: Ledger) -> Ledger:
        """Catches up with its files, where another process may have answered, and enters the request in all of them."""
        with self._lock, ExitStack() as locks:
            saved = {}
            for file in sorted(self._files):
                locks.enter_context(locked(file))
                if (ledger := self._ledger_in(file)) is not None:
                    saved[file] = ledger
            if self._files and not saved:
                # A file that was moved, or whose disk is away, would come back without this answer.
                raise StateError(
                    f"{min(self._files)} no longer holds this party, so it cannot note its answer there and gives "
                    "none. Put the file back, or save the party again and use no earlier copy of it."
                )
            self._files = set(saved)
            self._ledger = reduce(Ledger.__or__, saved.values(), self._ledger)
            self._ledger = self._ledger.allowing(asked)
            for file in (file for file, ledger in saved.items() if ledger != self._ledger):
                super().save(file, force=True)
                sync_folder(file)
            return self._ledger

    def _ledger_in(self, file: str) -> Ledger | None:
        """None unless the file holds this very party."""
        other = load_as(file, Party) if kind_of(file) == KIND else None
        same = other is not None and hmac.compare_digest(other._seed, self._seed) and other._setting == self._setting
        return other._ledger if other is not None and same else None

    def __repr__(self) -> str:
        return f"Party({self.index} of {self.interface.parties} in {self.group!r})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SecurityError(
            "A Party holds a share of a secret key, and is neither pickled nor copied. Use save() and ringloom.load()."
        )
