"""The digests that name an interface, and one with its public key.

Saved tensors carry the first and users compare the second, so neither may ever change for an existing interface.
"""

from __future__ import annotations

import hashlib
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import TYPE_CHECKING

import numpy as np

from ringloom.ckks import CkksConfig, PublicKey
from ringloom.ckks.keys import flooding
from ringloom.support.arrays import dtype_name, is_tensor, on_host

if TYPE_CHECKING:
    from ringloom.client.interface import Interface

_IDENTITY_BYTES = 16
# The fields of file format 1, which count by position. Never add to these: any other field counts by name, and only
# where it differs from its default.
_POSITIONAL = {
    "Interface": ("config", "inputs", "outputs", "structure", "row_inputs", "steps"),
    "Input": ("shape", "dtype", "low", "high", "unit", "layout", "depth"),
    "Output": ("shape", "dtype", "unit", "layout", "bound", "noise", "flooding", "feeds"),
    "Layout": ("shape", "view", "bits", "gather"),
    "Structure": ("kind", "children", "keys"),
}
# A tensor stays valid when the list of keys changes.
_LEFT_OUT = {"Interface": ("keys",)}


def digest(interface: object) -> bytes:
    return hashlib.sha256(repr(_plain(interface)).encode()).digest()[:_IDENTITY_BYTES]


def whole_digest(interface: Interface) -> bytes:
    """At full length, and with what `digest` leaves out: the primes and the list of keys."""
    return hashlib.sha256(f"{_plain(interface)!r}\n{chain_and_keys(interface)}".encode()).digest()


def chain_and_keys(interface: Interface) -> str:
    chain = interface.config.chain
    return f"{(chain.moduli, chain.digits, [level.specials for level in chain.levels])}\n{interface.keys.depths}"


def key_digest(key: PublicKey) -> bytes:
    return flooding.digest({f"{key.key_id.hex()} {key.depth} {key.seed.hex()}": on_host(key.data)})


def fingerprint(interface: Interface, key: bytes) -> str:
    """Of an interface, and the public key that has this `key_digest`."""
    return hashlib.sha256(b"ringloom fingerprint 1\n" + whole_digest(interface) + key).hexdigest()


def _plain(value: object) -> object:
    """`value` as nested lists of numbers and strings, the same for an object and for its loaded copy."""
    if isinstance(value, CkksConfig):
        # Its primes stay out: a tensor's ciphertexts carry those, and are held to them separately.
        return value.call
    if is_tensor(value) or isinstance(value, np.ndarray):
        return [list(on_host(value).shape), hashlib.sha256(on_host(value).astype("<f8").tobytes()).hexdigest()]
    if is_dataclass(value):
        kind = type(value).__name__
        positional = _POSITIONAL.get(kind, ())
        others = (field for field in fields(value) if field.name not in positional + _LEFT_OUT.get(kind, ()))
        named = {field.name: _plain(getattr(value, field.name)) for field in others if _counts(value, field)}
        return [*(_member(value, name) for name in positional), *sorted(named.items())]
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if value is None or isinstance(value, str | bytes) else float(value)  # type: ignore[arg-type]


def _member(record: object, name: str) -> object:
    return f"torch.{dtype_name(getattr(record, name))}" if name == "dtype" else _plain(getattr(record, name))


def _counts(record: object, field: Field[object]) -> bool:
    """Whether a field enters the digest: it does if it differs from its default, unless it has `compare=False`."""
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return field.compare and (default is MISSING or _plain(getattr(record, field.name)) != _plain(default))
