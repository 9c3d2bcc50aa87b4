"""The saved forms of a party, of its messages and shares, and of a group."""

from collections.abc import Mapping
from typing import Any

from ringloom.ckks import CkksConfig
from ringloom.ckks import saved as ckks
from ringloom.ckks.keys import joint
from ringloom.ckks.keys.evaluation import KEY_ID_BYTES
from ringloom.client.ledger import Ledger
from ringloom.client.parties.group import Group
from ringloom.client.parties.messages import (
    Commitment,
    DecryptionShare,
    FirstMessage,
    Message,
    SecondMessage,
    check_name,
    setting_of,
)
from ringloom.client.parties.party import Party
from ringloom.client.saved.interface import INTERFACE, read_answered, write_answered
from ringloom.rns.sampling import SEED_BYTES
from ringloom.storage import Fields, Format, Reader, Stream, Tensors
from ringloom.support.errors import FormatError, InputError

_DIGEST_BYTES = 32


def _write_sender(sender: Message | Party) -> dict[str, object]:
    return {"group": sender.group, "index": sender.index}


def _read_name(fields: Fields) -> str:
    try:
        return check_name(fields["group"].text())
    except InputError:
        fields["group"].refuse("the name of a group")


def _require_parties(config: CkksConfig) -> None:
    if config.parties is None:
        raise FormatError("its parameters are for one key holder")


def _read_sender(fields: Fields, config: CkksConfig) -> tuple[str, int]:
    _require_parties(config)
    return _read_name(fields), fields["index"].integer(0, config.holders - 1)


def _read_digest(fields: Fields) -> bytes | None:
    return fields.hexadecimal(_DIGEST_BYTES) if fields else None


def _write_commitment(commitment: Commitment, tensors: Tensors) -> dict[str, object]:
    return {**_write_sender(commitment), "digest": commitment.digest.hex()}


def _read_commitment(fields: Fields, reader: Reader) -> Commitment:
    return Commitment(_read_name(fields), fields["index"].integer(), fields["digest"].hexadecimal(_DIGEST_BYTES))


def _write_parts(config: CkksConfig, depths: Mapping[str, int | None], parts: joint.Parts, tensors: Tensors) -> None:
    for name, depth in depths.items():
        tensors[f"part.{name}"] = ckks.write_polynomials(config, joint.extent(config, depth)[0], parts[name])


def _read_parts(config: CkksConfig, depths: Mapping[str, int | None], reader: Reader) -> joint.Parts:
    return {
        name: ckks.read_polynomials(reader, f"part.{name}", config, *joint.extent(config, depth))
        for name, depth in depths.items()
    }


def _write_first(message: FirstMessage, tensors: Tensors) -> dict[str, object]:
    interface, setting = INTERFACE.write(message.interface, tensors), setting_of(message.interface, message.group)
    _write_parts(setting.config, setting.first_depths, message.parts, tensors)
    return {**_write_sender(message), "interface": interface}


def _read_first(fields: Fields, reader: Reader) -> FirstMessage:
    interface = INTERFACE.read(fields["interface"], reader)
    group, index = _read_sender(fields, interface.config)
    parts = _read_parts(interface.config, setting_of(interface, group).first_depths, reader)
    return FirstMessage(group, index, interface, parts)


def _write_second(message: SecondMessage, tensors: Tensors) -> dict[str, object]:
    _write_parts(message.config, message.depths, message.parts, tensors)
    own = {"transcript": message.transcript.hex(), "depths": dict(message.depths)}
    return {**_write_sender(message), "config": ckks.write_config(message.config), **own}


def _read_second(fields: Fields, reader: Reader) -> SecondMessage:
    config = ckks.read_config(fields["config"])
    depths = {name: depth.integer(0, config.max_depth) for name, depth in fields["depths"].members().items()}
    sender, transcript = _read_sender(fields, config), fields["transcript"].hexadecimal(_DIGEST_BYTES)
    return SecondMessage(*sender, config, transcript, depths, _read_parts(config, depths, reader))


def _write_share(share: DecryptionShare, tensors: Tensors) -> dict[str, object]:
    tensors["names"] = Stream.of_seeds(tuple(share.parts), _DIGEST_BYTES)
    for number, (depth, data) in enumerate(share.parts.values()):
        tensors[f"part.{number}"] = ckks.write_polynomials(share.config, share.config.basis(depth), data)
    owner = {"config": ckks.write_config(share.config), "key_id": share.key_id.hex()}
    return {**_write_sender(share), **owner, "depths": [depth for depth, _ in share.parts.values()]}


def _read_share(fields: Fields, reader: Reader) -> DecryptionShare:
    config = ckks.read_config(fields["config"])
    sender, key_id = _read_sender(fields, config), fields["key_id"].hexadecimal(KEY_ID_BYTES)
    depths = fields["depths"].integers(0, config.max_depth)
    parts = {
        name: (depth, ckks.read_polynomials(reader, f"part.{number}", config, config.basis(depth), 1))
        for number, (name, depth) in enumerate(
            zip(reader.seeds("names", len(depths), _DIGEST_BYTES), depths, strict=True)
        )
    }
    return DecryptionShare(*sender, config, key_id, parts)


def _write_party(holder: Party, tensors: Tensors) -> dict[str, object]:
    interface, ledger = INTERFACE.write(holder.interface, tensors), holder._ledger
    tensors["seed"] = Stream.of_seeds([holder._seed], SEED_BYTES)
    return {
        **_write_sender(holder),
        "interface": interface,
        "must_commit": holder._must_commit,
        "commitments": ledger.commitments and [digest.hex() for digest in ledger.commitments],
        "transcript": ledger.transcript and ledger.transcript.hex(),
        "public_key": ledger.public_key and ledger.public_key.hex(),
        **write_answered(ledger, tensors),
    }


def _read_party(fields: Fields, reader: Reader) -> Party:
    interface = INTERFACE.read(fields["interface"], reader)
    (group, index), (seed,) = _read_sender(fields, interface.config), reader.seeds("seed", 1, SEED_BYTES)
    ledger, must_commit = Ledger(read_answered(fields, reader), transcript=_read_digest(fields["transcript"])), False
    if reader.version >= 3:
        listed = fields["commitments"].entries(interface.parties, interface.parties) if fields["commitments"] else ()
        commitments = tuple(each.hexadecimal(_DIGEST_BYTES) for each in listed) or None
        ledger |= Ledger(commitments=commitments, public_key=_read_digest(fields["public_key"]))
        must_commit = fields["must_commit"].boolean()
    return Party(interface, index, group, seed, ledger, reader.path, must_commit)


def _write_group(group: Group, tensors: Tensors) -> dict[str, object]:
    interface = INTERFACE.write(group.interface, tensors)
    keys = ckks.EVALUATION_KEYS.write(group.evaluation_keys, tensors)
    return {"group": group.name, "interface": interface, "key": keys}


def _read_group(fields: Fields, reader: Reader) -> Group:
    interface, keys = INTERFACE.read(fields["interface"], reader), ckks.EVALUATION_KEYS.read(fields["key"], reader)
    if keys.config != interface.config or not keys.covers(interface.keys):
        raise FormatError("its keys do not fit its interface")
    _require_parties(interface.config)
    return Group._of(interface, _read_name(fields), keys)


FORMATS: tuple[Format[Any], ...] = (
    Format(Party._kind, "Party", _write_party, _read_party, since=2),
    Format(Commitment.noun, "Commitment", _write_commitment, _read_commitment, since=3),
    Format(FirstMessage.noun, "FirstMessage", _write_first, _read_first, since=2),
    Format(SecondMessage.noun, "SecondMessage", _write_second, _read_second, since=2),
    Format(DecryptionShare.noun, "DecryptionShare", _write_share, _read_share, since=2),
    Format("group", "Group", _write_group, _read_group, since=2),
)
