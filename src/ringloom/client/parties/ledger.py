"""What a party has answered so far, and the lock under which its file keeps that."""

import fcntl
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ringloom.ckks.keys.flooding import DECRYPTIONS
from ringloom.errors import InputError, SecurityError

_POSITION_BYTES = 4
_DIGEST_BYTES = 32
ENTRY_BYTES = _POSITION_BYTES + _DIGEST_BYTES


def entry_of(position: int, names: Iterable[bytes]) -> bytes:
    """For the ciphertexts that one run of the circuit gave at that position among its results."""
    return position.to_bytes(_POSITION_BYTES) + hashlib.sha256(b"".join(names)).digest()


@dataclass(frozen=True)
class Ledger:
    """`transcript` names the first messages that the party has answered, and `entries` the results."""

    transcript: bytes | None = None
    entries: frozenset[bytes] = frozenset()

    @property
    def spent(self) -> int:
        """The flooding covers all results of a run together, so the position that was asked for most often counts."""
        return max(Counter(entry[:_POSITION_BYTES] for entry in self.entries).values(), default=0)

    def __or__(self, other: "Ledger") -> "Ledger":
        if self.transcript and other.transcript and self.transcript != other.transcript:
            raise SecurityError(
                "This party has already answered other first messages, and a second answer would give its secret away. "
                "Give it the same ones again. If a party was lost, all have to start again with new parties."
            )
        return Ledger(self.transcript or other.transcript, self.entries | other.entries)

    def allowing(self, asked: "Ledger") -> "Ledger":
        """With that too. Raises `SecurityError` if it may not be answered."""
        after = self | asked
        if after.spent > max(DECRYPTIONS, self.spent):
            raise SecurityError(
                f"This party has given shares for {self.spent:,} results, and this request would bring that to "
                f"{after.spent:,}. Its flooding hides the secret over {DECRYPTIONS:,}, where each batch of the "
                "example's size counts as one. Make new parties, and encrypt the inputs for their group."
            )
        return after


@contextmanager
def locked(path: str) -> Iterator[None]:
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


def sync_folder(path: str) -> None:
    """So that a power cut cannot bring back the file that `path` replaced. Not every file system can do it."""
    with suppress(OSError):
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
