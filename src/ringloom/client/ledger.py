"""What the holder of a secret has answered so far, and how its file keeps that: a client's or a party's."""

import fcntl
import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self, TypeVar

from ringloom.ckks.keys.flooding import DECRYPTIONS
from ringloom.storage import Saveable, check_path, kind_of, load_as, sync
from ringloom.support.errors import FormatError, InputError, SecurityError, StateError

T = TypeVar("T")

_POSITION_BYTES = 4
_DIGEST_BYTES = 32
ENTRY_BYTES = _POSITION_BYTES + _DIGEST_BYTES


def entry_of(position: int, names: Iterable[bytes]) -> bytes:
    """For the ciphertexts that one run of the circuit gave at that position among its results."""
    return position.to_bytes(_POSITION_BYTES) + hashlib.sha256(b"".join(names)).digest()


@dataclass(frozen=True)
class Ledger:
    """`entries` name the results that were answered. The rest is a party's, from the rounds that it has answered.

    `commitments` are those of all parties by index, `transcript` names their first messages, and `public_key` is the
    digest of the key that these add up to.
    """

    entries: frozenset[bytes] = frozenset()
    commitments: tuple[bytes, ...] | None = None
    transcript: bytes | None = None
    public_key: bytes | None = None

    @property
    def spent(self) -> int:
        """The flooding covers all results of a run together, so the position that was asked for most often counts."""
        return max(Counter(entry[:_POSITION_BYTES] for entry in self.entries).values(), default=0)

    def __or__(self, other: "Ledger") -> "Ledger":
        return Ledger(
            entries=self.entries | other.entries,
            commitments=_one_of(
                self.commitments, other.commitments, "commitments", "let somebody pick their first message last"
            ),
            transcript=_one_of(self.transcript, other.transcript, "first messages", "give its secret away"),
            public_key=self.public_key or other.public_key,
        )


def _one_of(own: T | None, other: T | None, noun: str, danger: str) -> T | None:
    if own and other and own != other:
        raise SecurityError(
            f"This party has already answered other {noun}, and a second answer would {danger}. "
            "Give it the same ones again. If a party was lost, all have to start again with new parties."
        )
    return own or other


class LedgerKeeper(Saveable, ABC):
    """Holds a secret, and enters each new answer in the files that it was saved in or loaded from."""

    _kind: ClassVar[str]
    """That of its file."""
    _way_out: ClassVar[str]
    """For when its budget is spent."""

    def __init__(self, ledger: Ledger, file: str | None) -> None:
        self._ledger, self._lock = ledger, threading.RLock()
        self._files = set() if file is None else {os.path.realpath(file)}

    @property
    def decryptions_left(self) -> int:
        """For how many more flooded results it will answer, as of its last answer."""
        return max(DECRYPTIONS - self._ledger.spent, 0)

    @abstractmethod
    def _has_secret_of(self, other: Self) -> bool: ...

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the secret with mode 0600, and keeps that file up to date from then on.

        Without `force`, it replaces no file, and no file replaces it.
        """
        check_path(path)
        file = os.path.realpath(path)
        with self._lock:
            with _locked(file):
                earlier = None
                # A file that cannot be loaded may still be replaced.
                with suppress(FormatError, SecurityError):
                    earlier = self._ledger_in(file)
                self._ledger |= earlier or Ledger()
                super().save(path, force=force)
            if os.path.isfile(file):
                self._files.add(file)
                self._enter(Ledger())

    def _enter(self, asked: Ledger) -> Ledger:
        """Catches up with its files, where another process may have answered, and enters the request in all of them.

        Raises `SecurityError` if that may not be answered.
        """
        with self._lock, ExitStack() as locks:
            saved = {}
            for file in sorted(self._files):
                locks.enter_context(_locked(file))
                if (ledger := self._ledger_in(file)) is not None:
                    saved[file] = ledger
            if self._files and not saved:
                # A file that was moved, or whose disk is away, would come back without this answer.
                raise StateError(
                    f"{min(self._files)} no longer holds this {self._kind}, so it cannot note its answer there and "
                    f"gives none. Put the file back, or save the {self._kind} again and use no earlier copy of it."
                )
            self._files = set(saved)
            self._ledger = reduce(Ledger.__or__, saved.values(), self._ledger)
            self._ledger = self._within_budget(self._ledger | asked)
            for file in (file for file, ledger in saved.items() if ledger != self._ledger):
                self._rewrite(file)
            return self._ledger

    def _rewrite(self, file: str) -> None:
        try:
            super().save(file, force=True)
        except InputError as error:
            raise InputError(
                f"This {self._kind} notes each new answer in its file before it gives it. {error}"
            ) from None
        # So that a power cut cannot bring back the file that it replaced. Not every file system can do it.
        with suppress(OSError):
            sync(os.path.dirname(file))

    def _within_budget(self, after: Ledger) -> Ledger:
        if after.spent > max(DECRYPTIONS, spent := self._ledger.spent):
            raise SecurityError(
                f"This {self._kind} has answered for {spent:,} results, and this request would bring that to "
                f"{after.spent:,}. Its flooding hides the secret over {DECRYPTIONS:,}, where each batch of the "
                f"example's size counts as one. {self._way_out}"
            )
        return after

    def _ledger_in(self, file: str) -> Ledger | None:
        """None unless the file holds this very secret."""
        other = load_as(file, type(self)) if kind_of(file) == self._kind else None
        return other._ledger if other is not None and self._has_secret_of(other) else None


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Keeps all others who lock this file waiting. Where there is no file, it does nothing."""
    while os.path.isfile(path):
        try:
            # A network file system locks only what is open for writing.
            descriptor = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot open {path}: {error.strerror}. Check its permissions.") from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The one before may have put a new file in its place.
            if os.path.isfile(path) and os.path.samestat(os.fstat(descriptor), os.stat(path)):
                yield
                return
        finally:
            os.close(descriptor)
    yield
