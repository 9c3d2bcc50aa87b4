"""What parties send each other, and the checks that a round has exactly one message from each."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

from ringloom.ckks import CkksConfig, PublicKey
from ringloom.ckks.keys import joint
from ringloom.ckks.keys.evaluation import KEY_ID_BYTES
from ringloom.ckks.keys.flooding import digest
from ringloom.client import identity
from ringloom.storage import Saveable
from ringloom.support.errors import InputError, KeyMismatchError, SecurityError

if TYPE_CHECKING:
    from ringloom.client.interface import Interface

_LONGEST_NAME = 200


def check_name(group: object) -> str:
    if not isinstance(group, str) or not 0 < len(group) <= _LONGEST_NAME or not group.isprintable():
        raise InputError(f'A group\'s name is a line of 1 to {_LONGEST_NAME} characters, such as "trial 7".')
    return group


def setting_of(interface: Interface, group: str) -> joint.Setting:
    """Its seed is a digest, so that nobody chooses the common polynomials. Saved parties depend on this very text."""
    text = f"ringloom parties 1\n{interface.identity.hex()}\n{identity.chain_and_keys(interface)}\n{group}"
    return joint.Setting(interface.config, interface.keys, hashlib.sha256(text.encode()).digest())


@dataclass(frozen=True, eq=False, repr=False)
class Message:
    """From the party `index` of the group of that name. It holds no secret."""

    noun: ClassVar[str]
    group: str
    index: int

    def __repr__(self) -> str:
        return f"{type(self).__name__}(party {self.index} of {self.group!r})"

    @property
    def title(self) -> str:
        return f"The {self.noun} of party {self.index}"


@dataclass(frozen=True, eq=False, repr=False)
class Commitment(Message, Saveable):
    """Binds a party to its first message before it has seen any other. `digest` has 32 bytes."""

    noun = "commitment"
    digest: bytes


def commitment_to(interface: Interface, group: str, index: int, message: bytes) -> Commitment:
    """To the first message of that digest. Saved parties depend on this very text."""
    text = f"ringloom commitment 1\n{identity.whole_digest(interface).hex()}\n{group}\n{index}\n{message.hex()}"
    return Commitment(group, index, hashlib.sha256(text.encode()).digest())


@dataclass(frozen=True, eq=False, repr=False)
class FirstMessage(Message, Saveable):
    """A party's part of the public key and of each rotation key, and its first step to the relinearization key."""

    noun = "first message"
    interface: Interface
    parts: joint.Parts

    @cached_property
    def digest(self) -> bytes:
        return digest(self.parts)


@dataclass(frozen=True, eq=False, repr=False)
class SecondMessage(Message, Saveable):
    """A party's part of the relinearization key, if there is one. `transcript` names the first messages that it saw."""

    noun = "second message"
    config: CkksConfig
    transcript: bytes
    depths: Mapping[str, int | None]
    parts: joint.Parts


@dataclass(frozen=True, eq=False, repr=False)
class DecryptionShare(Message, Saveable):
    """A party's part of the decryption of one result: a depth and a polynomial for the name of each ciphertext."""

    noun = "decryption share"
    config: CkksConfig
    key_id: bytes
    parts: Mapping[bytes, tuple[int, joint.Words]]


M = TypeVar("M", bound=Message)


def of_kind(messages: Iterable[object], kind: type[M]) -> Iterator[M]:
    """Raises `InputError` at the first that is something else."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes):
        raise InputError(f"Give a list with the {kind.noun} of each party, not a {type(messages).__name__}.")
    for message in messages.values() if isinstance(messages, Mapping) else messages:
        if isinstance(message, Message) and not isinstance(message, kind):
            raise InputError(f"{message.title} stands where a {kind.noun} belongs. Give those of the right round.")
        if not isinstance(message, kind):
            way_out = " Read it with ringloom.from_bytes or ringloom.load." * isinstance(message, str | bytes)
            raise InputError(f"A {kind.noun} is needed here, not a {type(message).__name__}.{way_out}")
        yield message


class RollCall:
    """Takes note of who has been heard in one round. `owner` is whose group the messages have to be of."""

    def __init__(self, kind: type[Message], parties: int, group: str, owner: str) -> None:
        self._noun, self._parties, self._group, self._owner = kind.noun, parties, group, owner
        self._missing = list(range(parties))

    def check_group(self, message: Message) -> None:
        if message.group != self._group:
            raise KeyMismatchError(
                f"{message.title} is of the group {message.group!r}, and {self._owner} of {self._group!r}. "
                "Use the messages of one group."
            )

    def hear(self, message: Message) -> None:
        if message.index >= self._parties:
            raise InputError(f"{message.title} is of a larger group than this one of {self._parties}. Leave it out.")
        if message.index not in self._missing:
            raise InputError(
                f"{message.title} is repeated. Give one from each party, and let no two parties have the same index."
            )
        self._missing.remove(message.index)

    def close(self) -> None:
        if missing := self._missing:
            listed = ", ".join(map(str, missing))
            subject = f"s of parties {listed} are" if len(missing) > 1 else f" of party {listed} is"
            raise InputError(f"The {self._noun}{subject} missing. Every party has to give one.")


def commitment_round(commitments: Iterable[Commitment], parties: int, group: str) -> tuple[bytes, ...]:
    """Checks the commitments, in any order, and gives their digests by index."""
    roll, digests = RollCall(Commitment, parties, group, "this party is"), {}
    for commitment in of_kind(commitments, Commitment):
        roll.check_group(commitment)
        roll.hear(commitment)
        digests[commitment.index] = commitment.digest
    roll.close()
    return tuple(digests[index] for index in range(parties))


class FirstRound(NamedTuple):
    """The sum of all first messages, and the digest of each by its party's index."""

    interface: Interface
    group: str
    total: joint.Parts
    digests: tuple[bytes, ...]

    @property
    def transcript(self) -> bytes:
        return hashlib.sha256(b"".join((setting_of(self.interface, self.group).seed, *self.digests))).digest()

    @property
    def public_key(self) -> PublicKey:
        return joint.joint_public_key(setting_of(self.interface, self.group), key_id_of(self.transcript), self.total)

    def check_openings(self, commitments: tuple[bytes, ...]) -> None:
        for index, (message, committed) in enumerate(zip(self.digests, commitments, strict=True)):
            if commitment_to(self.interface, self.group, index, message).digest != committed:
                raise SecurityError(
                    f"The first message of party {index} is not the one that it committed to. One that was picked "
                    "after the others could let its sender decrypt alone. Ask for the right one, or start again with "
                    "new parties."
                )


def key_id_of(transcript: bytes) -> bytes:
    return transcript[:KEY_ID_BYTES]


def first_round(messages: Iterable[FirstMessage], interface: Interface, group: str, owner: str) -> FirstRound:
    """Checks and adds the first messages, in any order."""
    setting, roll, digests = setting_of(interface, group), RollCall(FirstMessage, interface.parties, group, owner), {}
    total = joint.Sum(setting.config, setting.first_depths)
    for message in of_kind(messages, FirstMessage):
        roll.check_group(message)
        if setting_of(message.interface, group) != setting:
            raise KeyMismatchError(
                f"{message.title} belongs to another interface ({message.interface.identity.hex()[:8]}) than {owner} "
                f"({interface.identity.hex()[:8]}), or to other keys. All parties have to start from the same file."
            )
        roll.hear(message)
        total.add(message.parts)
        digests[message.index] = message.digest
    roll.close()
    return FirstRound(interface, group, total.total(), tuple(digests[index] for index in sorted(digests)))


def second_round(messages: Iterable[SecondMessage], first: FirstRound) -> joint.Parts:
    """Checks and adds the second messages, in any order."""
    setting, transcript = setting_of(first.interface, first.group), first.transcript
    roll = RollCall(SecondMessage, first.interface.parties, first.group, "the first messages are")
    total = joint.Sum(setting.config, setting.second_depths)
    for message in of_kind(messages, SecondMessage):
        roll.check_group(message)
        if (message.transcript, message.config, message.depths) != (transcript, setting.config, setting.second_depths):
            raise KeyMismatchError(
                f"{message.title} answers other first messages than these. Give the very ones that it was made from. "
                "If the parties saw different ones, all have to start again with new parties."
            )
        roll.hear(message)
        total.add(message.parts)
    roll.close()
    return total.total()
