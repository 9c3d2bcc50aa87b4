"""The saved forms of an interface, and of the client and the encryptor that hold one."""

import math
from typing import Any

import numpy as np

from ringloom.ckks import CkksConfig, KeyRequest
from ringloom.ckks import saved as ckks
from ringloom.ckks.layout import Layout
from ringloom.client.client import Client, Encryptor
from ringloom.client.columns import Column, encode
from ringloom.client.interface import Input, Interface, Output
from ringloom.client.ledger import ENTRY_BYTES, Ledger
from ringloom.storage import Fields, Format, Reader, Stream, Tensors
from ringloom.storage.records import Codec, Records
from ringloom.support.arrays import Array, on_host
from ringloom.support.errors import FormatError
from ringloom.support.trees import Structure

# Limits on what an interface from a file, however small, can make its client allocate.
MAX_ELEMENTS = 1 << 28
MAX_KEY_BYTES = 64 << 30

CODECS = {
    CkksConfig: Codec(lambda config, _: ckks.write_config(config), lambda fields, _: ckks.read_config(fields)),
    Layout: Codec(lambda layout, _: layout.to_json(), lambda fields, _: Layout.from_json(fields)),
}


def _write_interface(interface: Interface, tensors: Tensors) -> dict[str, object]:
    fields: dict[str, object] = _records(interface.config).write(Interface, interface, tensors)
    return fields


def _records(config: CkksConfig) -> Records:
    keys = Codec(lambda request, _: request.depths, lambda fields, _: ckks.read_request(fields, config))
    return Records({**CODECS, KeyRequest: keys})


def _read_interface(fields: Fields, reader: Reader) -> Interface:
    config = ckks.read_config(fields["config"])
    interface = _records(config).read(Interface, fields, reader)
    _require(interface.keys.saved_bytes(config) <= MAX_KEY_BYTES, f"its keys would pass {MAX_KEY_BYTES >> 30} GiB")
    _require(bool(interface.encrypted_positions and interface.outputs), "it lacks encrypted inputs or results")
    _require(count_leaves(interface.structure) == len(interface.outputs), "its structure does not fit its results")
    names = [name for name in interface.names if name is not None]
    _require(len(set(names)) == len(names) and all(n and n.isprintable() for n in names), "an input's name is invalid")
    for spec in interface.inputs:
        _check_tensor(spec, config, spec.low, spec.high)
        _require(bool((spec.low <= spec.high).all()) and 0 <= spec.depth <= config.max_depth, "an input is invalid")
    for output in interface.outputs:
        _require(output.layout.digits is None, "a result is in digits")
        _check_tensor(output, config)
        if choice := output.choice:
            fits = bool(output.shape) and choice.distinct in (None, *range(len(output.shape) - 1))
            _require(fits and len(choice.labels) in (0, output.shape[-1]), "a result's indices do not fit it")
        _require(all(0 <= x < 2.0**500 for x in (output.bound, output.noise, output.flooding)), "a bound is invalid")
        _require(0 <= output.blur < min(0.5, 2.0**500 * float(output.unit.min())), "a blur is invalid")
        _require(output.feeds in (None, *interface.encrypted_positions), "a result feeds an input that is not there")
    _require(set(interface.row_inputs) <= set(range(len(interface.inputs))), "its rows name an absent input")
    if interface.row_inputs:
        shapes = [interface.inputs[at].shape for at in interface.row_inputs] + [out.shape for out in interface.outputs]
        _require(all(shapes) and len({shape[0] for shape in shapes}) == 1, "its rows differ in number")
    if interface.columns:
        _check_columns(interface.columns)
        parts = encode(interface.columns, np.zeros((1, len(interface.columns)))).values()
        shapes = [(*interface.inputs[0].shape[:1], part.shape[1]) for part in parts]
        _require(
            [(x.shape, x.public) for x in interface.inputs] == [(s, False) for s in shapes], "its columns do not fit"
        )
    _require(interface.steps >= 0, "its number of steps is negative")
    return interface


def _check_columns(columns: tuple[Column, ...]) -> None:
    for column in columns:
        limits, codes = column.limits, column.categories if column.is_numeric else ()
        _require(not limits or (len(limits) == 2 and limits[0] <= limits[1]), "a column's limits are invalid")
        _require(math.isfinite(column.filler), "a column's filler is invalid")
        _require(not any(isinstance(code, str) for code in codes), "a column of numbers has a word as a category")
    if any(places := [column.place for column in columns]):
        fit = all(len(place) == 2 and 0 <= place[0] < place[1] == places[0][1] for place in places)
        _require(fit and len(set(places)) == len(places), "the places of its columns are invalid")


def _check_tensor(spec: Input | Output, config: CkksConfig, *bounds: Array) -> None:
    shape, layout = spec.shape, spec.layout
    _require(len(shape) <= 32 and min(shape, default=1) > 0, "a shape is invalid")
    slots = 0 if layout is None else max(layout.count, layout.entries.count) * config.slots
    _require(max(math.prod(shape), slots) <= MAX_ELEMENTS, f"a tensor has more than {MAX_ELEMENTS} elements or slots")
    _require(layout is None or (layout.shape == shape and layout.period <= config.slots), "a layout does not fit")
    for tensor in map(on_host, (spec.unit, *bounds)):
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        _require(tensor.ndim <= len(shape) and all(size in (1, full) for size, full in sizes), "a range does not fit")
        _require(tensor.dtype == np.float64 and bool(np.isfinite(tensor).all()), "a range is not finite")
    _require(bool((spec.unit > 0).all()), "a unit is not positive")
    with np.errstate(over="ignore"):
        fits = all(np.isfinite(on_host(bound) / on_host(spec.unit)).all() for bound in bounds)
    _require(fits, "a unit is too small for its range")


def count_leaves(structure: Structure) -> int:
    """The number of tensors in a structure from a file."""
    kind, children, keys = structure.kind, structure.children, structure.keys
    known = kind in ("tuple", "list", "dict") or (kind in ("tensor", "none") and not children)
    _require(known and len(keys) == len(set(keys)) == len(children) * (kind == "dict"), "its structure is invalid")
    return (kind == "tensor") + sum(map(count_leaves, children))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise FormatError(fault)


INTERFACE = Format("interface", "Interface", _write_interface, _read_interface)


def write_answered(ledger: Ledger, tensors: Tensors) -> dict[str, object]:
    tensors["answered"] = Stream.of_seeds(sorted(ledger.entries), ENTRY_BYTES)
    return {"answered": len(ledger.entries)}


def read_answered(fields: Fields, reader: Reader) -> frozenset[bytes]:
    return frozenset(reader.seeds("answered", fields["answered"].integer(), ENTRY_BYTES))


def _write_client(client: Client, tensors: Tensors) -> dict[str, object]:
    interface, key = INTERFACE.write(client.interface, tensors), ckks.SECRET_KEY.write(client.secret, tensors)
    return {"interface": interface, "key": key, **write_answered(client._ledger, tensors)}


def _read_client(fields: Fields, reader: Reader) -> Client:
    interface, key = INTERFACE.read(fields["interface"], reader), ckks.SECRET_KEY.read(fields["key"], reader)
    return Client(interface, key, Ledger(read_answered(fields, reader)) if reader.version >= 3 else None, reader.path)


def _write_encryptor(encryptor: Encryptor, tensors: Tensors) -> dict[str, object]:
    interface = INTERFACE.write(encryptor.interface, tensors)
    return {"interface": interface, "key": ckks.PUBLIC_KEY.write(encryptor.public_key, tensors)}


def _read_encryptor(fields: Fields, reader: Reader) -> Encryptor:
    return Encryptor(INTERFACE.read(fields["interface"], reader), ckks.PUBLIC_KEY.read(fields["key"], reader))


FORMATS: tuple[Format[Any], ...] = (
    INTERFACE,
    Format(Client._kind, "Client", _write_client, _read_client),
    Format("encryptor", "Encryptor", _write_encryptor, _read_encryptor),
)
