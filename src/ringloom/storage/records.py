"""Plain data to JSON fields and back, directed by type annotations. A file never names a class."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from ringloom.storage.container import VERSION, Reader, Stream
from ringloom.storage.fields import Fields
from ringloom.storage.saveable import Tensors
from ringloom.support.arrays import DTYPES, Array, DType, dtype_name, loaded_torch, on_host, shown
from ringloom.support.errors import FormatError

T = TypeVar("T")

_MAX_NESTING = 64


class Codec(NamedTuple):
    """The saved form of one type: `write` gives JSON, and may add tensors."""

    write: Callable[[Any, Tensors], object]
    read: Callable[[Fields, Reader], Any]


def _write_tensor(tensor: Array, tensors: Tensors) -> str:
    name = f"t{len(tensors)}"
    tensors[name] = Stream.of_array(on_host(tensor))
    return name


def _write_float(value: float) -> float | str:
    """JSON has no infinity."""
    return str(float(value)) if math.isinf(value) else float(value)


def _read_float(fields: Fields) -> float:
    return float(fields.choice(("inf", "-inf"))) if isinstance(fields.value, str) else fields.number()


def _plain(convert: Callable[[Any], object], read: Callable[[Fields], object]) -> Codec:
    return Codec(lambda value, _: convert(value), lambda fields, _: read(fields))


_BASIC: dict[object, Codec] = {
    bool: _plain(bool, Fields.boolean),
    int: _plain(int, lambda fields: fields.integer(-(2**63))),
    float: _plain(_write_float, _read_float),
    str: _plain(str, Fields.text),
    DType: _plain(dtype_name, lambda fields: _read_dtype(fields)),
    Array: Codec(_write_tensor, lambda fields, reader: shown(reader.array(fields.text()))),
}


def _plain_annotation(annotation: Any) -> Any:
    torch = loaded_torch()
    return {torch.Tensor: Array, torch.dtype: DType}.get(annotation, annotation) if torch else annotation


def _read_dtype(fields: Fields) -> DType:
    name = fields.choice(DTYPES)
    return getattr(loaded_torch(), name, name)


@cache
def _members(record: Any) -> dict[str, Any]:
    hints = get_type_hints(record)
    if not dataclasses.is_dataclass(record):
        return hints
    return {field.name: hints[field.name] for field in dataclasses.fields(record) if field.init}


@cache
def _later(record: Any, version: int) -> frozenset[str]:
    """The members that came after that format version."""
    members = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    return frozenset(member.name for member in members if member.metadata.get("since", 1) > version)


@cache
def _optional(record: Any) -> frozenset[str]:
    parameters = inspect.signature(record).parameters.values()
    return frozenset(parameter.name for parameter in parameters if parameter.default is not parameter.empty)


class Records:
    """Handles dataclasses, named tuples, `tuple[X, ...]`, literals, `X | None`, `str | int`, and the given codecs.

    A member that a file lacks takes its default, so a record can gain members and still read its earlier files.
    A dataclass says when one came, as `field(default=0, metadata={"since": 3})`, and an earlier file may not have it.
    """

    def __init__(self, codecs: Mapping[Any, Codec]) -> None:
        self._codecs = _BASIC | {_plain_annotation(annotation): codec for annotation, codec in codecs.items()}

    def write(self, annotation: Any, value: Any, tensors: Tensors) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if (annotation := _plain_annotation(annotation)) in self._codecs:
            return self._codecs[annotation].write(value, tensors)
        if origin is Literal or value is None:
            return value
        if origin in (Union, UnionType):
            return self.write(type(value) if type(value) in arguments else arguments[0], value, tensors)
        if origin is tuple:
            return [self.write(arguments[0], item, tensors) for item in value]
        return {name: self.write(kind, getattr(value, name), tensors) for name, kind in _members(annotation).items()}

    def read(self, record: type[T], fields: Fields, reader: Reader) -> T:
        """Checks types only: what the values have to satisfy is the caller's to check."""
        value: T = self._read(record, fields, reader, 0)
        return value

    def _read(self, annotation: Any, fields: Fields, reader: Reader, nesting: int) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if nesting > _MAX_NESTING:
            raise FormatError(f"its fields are nested more than {_MAX_NESTING} deep")
        if (annotation := _plain_annotation(annotation)) in self._codecs:
            return self._codecs[annotation].read(fields, reader)
        if origin is Literal:
            return fields.choice(arguments)
        if origin in (Union, UnionType):
            kind = type(fields.value) if type(fields.value) in arguments else arguments[0]
            return None if kind is NoneType else self._read(kind, fields, reader, nesting)
        if origin is tuple:
            return tuple(self._read(arguments[0], entry, reader, nesting + 1) for entry in fields.entries())
        # The records in a program's attributes come from no file.
        version = reader.version if isinstance(reader, Reader) else VERSION
        absent = (_optional(annotation) - fields.members().keys()) | _later(annotation, version)
        members = ((name, kind) for name, kind in _members(annotation).items() if name not in absent)
        values = {name: self._read(kind, fields[name], reader, nesting + 1) for name, kind in members}
        try:
            return annotation(**values)
        except ValueError as error:
            raise FormatError(f"it has an invalid {annotation.__name__}: {error}") from None
