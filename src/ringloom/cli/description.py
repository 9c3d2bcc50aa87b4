"""The facts that `ringloom inspect` shows of each kind of file, as JSON values."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ringloom.ckks import Ciphertext, CkksConfig, EvaluationKeys, KeyRequest, PublicKey, SecretKey
from ringloom.ckks.keys.evaluation import signed_shift
from ringloom.client.client import Client, Encryptor
from ringloom.client.columns import Column
from ringloom.client.interface import Input, Interface, Output
from ringloom.client.parties.group import Group
from ringloom.client.parties.messages import DecryptionShare, FirstMessage, Message, SecondMessage, key_id_of
from ringloom.client.parties.party import Party
from ringloom.files import read_any
from ringloom.storage import open_file
from ringloom.storage.saveable import SECRET_KINDS
from ringloom.support import trees

if TYPE_CHECKING:
    from ringloom.circuit.circuit import Circuit

Facts = dict[str, object]


def describe_file(path: Path) -> Facts:
    with open_file(path) as reader:
        value = read_any(reader)
    container = {"kind": reader.kind, "format_version": reader.version, "bytes": reader.size}
    return {**container, "holds_a_secret": reader.kind in SECRET_KINDS, **_KINDS[reader.kind](value)}


def _config(config: CkksConfig) -> Facts:
    sizes = {name: getattr(config, name) for name in ("log_n", "max_depth", "scale_bits", "modulus_bits")}
    security = config.security or "none: toy parameters that protect nothing"
    facts: Facts = {"security": security, "parameters": {**sizes, "bootstraps": config.precision_bits is not None}}
    return facts | ({"parties": config.parties} if config.parties else {})


def _owner(value: Ciphertext | SecretKey | PublicKey | EvaluationKeys | DecryptionShare) -> Facts:
    return {**_config(value.config), "key_id": value.key_id.hex()}


def _request(config: CkksConfig, request: KeyRequest) -> Facts:
    rotations = sorted(signed_shift(config, shift) for shift in request.rotations)
    return {"rotations": rotations, "other_keys": [name for name, _ in request if isinstance(name, str)]}


def _state(x: Ciphertext) -> Facts:
    return {"depth": x.depth, "scale": x.scale, "components": x.components}


def _tensor(position: int, spec: Input | Output) -> Facts:
    return {"position": position, "shape": list(spec.shape), "dtype": str(spec.dtype).removeprefix("torch.")}


def _column(column: Column) -> Facts:
    """JSON has no infinity, so a side without a limit is null."""
    limits = [end if math.isfinite(end) else None for end in column.limits]
    return asdict(column) | {"categories": list(column.categories), "limits": limits, "place": list(column.place)}


def _interface(interface: Interface) -> Facts:
    inputs = [
        {
            **_tensor(position, spec),
            **({"name": spec.name} if spec.name else {}),
            "range": [spec.low.min().item(), spec.high.max().item()],
            "public": spec.public,
            "any_rows": position in interface.row_inputs,
        }
        for position, spec in enumerate(interface.inputs)
    ]
    results = [
        {
            **_tensor(position, spec),
            "shareable": interface.floods_enough(),
            **({} if spec.feeds is None else {"feeds": spec.feeds}),
            **({"columns": list(spec.names)} if spec.names else {}),
            **({"labels": list(spec.choice.labels)} if spec.choice and spec.choice.labels else {}),
        }
        for position, spec in enumerate(interface.outputs)
    ]
    return {
        **_config(interface.config),
        "interface": interface.identity.hex(),
        "inputs": inputs,
        **({"columns": list(map(_column, interface.columns))} if interface.columns else {}),
        "results": results,
        **({"guarded": True} if interface.guarded else {}),
        **_request(interface.config, interface.keys),
        "key_bytes": interface.keys.saved_bytes(interface.config),
    }


def _circuit(circuit: "Circuit") -> Facts:
    report = circuit.report()
    costs = {name: getattr(report, name) for name in ("depth", "rotations", "multiplications", "bootstraps")}
    estimates = {"seconds": report.seconds, "memory_bytes": report.memory_bytes, "errors": list(report.errors)}
    return {**_interface(circuit.interface), "costs": costs, "estimates": estimates}


def _client(client: Client) -> Facts:
    facts = _encryptor(client.encryptor())
    return facts | ({"decryptions_left": client.decryptions_left} if client.interface.floods else {})


def _encryptor(encryptor: Encryptor) -> Facts:
    return {**_owner(encryptor.public_key), "fingerprint": encryptor.fingerprint, **_interface(encryptor.interface)}


def _sender(sender: Message | Party) -> Facts:
    return {"group": sender.group, "index": sender.index}


def _party(party: Party) -> Facts:
    known = {"key_id": party.key_id and party.key_id.hex(), "fingerprint": party.fingerprint}
    joined = {name: fact for name, fact in known.items() if fact}
    return {**_sender(party), **joined, "shares_left": party.decryptions_left, **_interface(party.interface)}


def _first(message: FirstMessage) -> Facts:
    return {**_sender(message), **_interface(message.interface)}


def _second(message: SecondMessage) -> Facts:
    return {**_sender(message), **_config(message.config), "key_id": key_id_of(message.transcript).hex()}


def _group(group: Group) -> Facts:
    return {"group": group.name, **_encryptor(group.encryptor())}


def _encrypted(tree: Any) -> Facts:
    leaves = trees.leaves(tree)
    tensors = [
        {
            "role": leaf.role,
            "position": leaf.position,
            "shape": list(leaf.shape),
            "ciphertexts": sum(map(len, leaf.chunks)),
            **_state(leaf.chunks[0][0]),
            **({"row_flags": True} if leaf.row_flags else {}),
        }
        for leaf in leaves
    ]
    return {**_owner(leaves[0].chunks[0][0]), "interface": leaves[0].interface.hex(), "tensors": tensors}


_KINDS: dict[str, Callable[[Any], Facts]] = {
    "circuit": _circuit,
    "compilation": lambda each: {"holds_samples": True, "passes": [report.name for report in each.reports]},
    "interface": _interface,
    "client": _client,
    "encryptor": _encryptor,
    "party": _party,
    "commitment": lambda commitment: {**_sender(commitment), "digest": commitment.digest.hex()},
    "first message": _first,
    "second message": _second,
    "decryption share": lambda share: {**_sender(share), **_owner(share), "ciphertexts": len(share.parts)},
    "group": _group,
    "encrypted tensor": _encrypted,
    "encrypted tensors": _encrypted,
    "secret key": _owner,
    "public key": _owner,
    "evaluation keys": lambda keys: {**_owner(keys), **_request(keys.config, keys.request)},
    "ciphertext": lambda x: {**_owner(x), **_state(x), "batch": list(x.batch_shape)},
}
