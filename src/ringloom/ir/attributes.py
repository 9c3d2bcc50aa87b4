"""Converts between Python values and xDSL attributes, so that passes read and write plain values."""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from immutabledict import immutabledict
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

# What an attribute or a fact holds depends on its name: a number, a string, a tuple, a mapping or an xDSL attribute.
PlainData = Any


def freeze(value: PlainData) -> PlainData:
    """The hashable form of a value, equal to what `to_python(to_attribute(value))` gives."""
    if value is None or type(value) in (bool, int, float) or isinstance(value, str):
        return value
    if isinstance(value, Attribute):
        return to_python(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping):
        return immutabledict({key: freeze(item) for key, item in value.items()})
    if hasattr(value, "tolist"):
        return freeze(value.tolist())
    if isinstance(value, tuple | list | range):
        return tuple(freeze(item) for item in value)
    raise TypeError(f"a {type(value).__name__} cannot stand in program text; bind it as a material")


def to_attribute(value: PlainData) -> Attribute:
    """The attribute for a Boolean, number, string, sequence or mapping. An attribute is returned as it is."""
    if isinstance(value, Attribute):
        return value
    value = freeze(value)
    if isinstance(value, tuple):
        return builtin.ArrayAttr([to_attribute(item) for item in value])
    if isinstance(value, Mapping):
        return builtin.DictionaryAttr({key: to_attribute(item) for key, item in value.items()})
    return _scalar_attribute(value)


@lru_cache(maxsize=4096, typed=True)
def _scalar_attribute(value: bool | int | float | str | None) -> Attribute:
    if value is None:
        return builtin.UnitAttr()
    if isinstance(value, bool):
        return builtin.IntegerAttr.from_bool(value)
    if isinstance(value, int):
        return builtin.IntegerAttr(value, _width(value))
    if isinstance(value, float):
        return builtin.FloatAttr(value + 0.0, builtin.f64)
    return builtin.StringAttr(value)


def _width(value: int) -> int:
    return 64 * (value.bit_length() // 64 + 1)


def to_python(attribute: Attribute) -> PlainData:
    """The inverse of `to_attribute`, with tuples for arrays. Other attributes are returned as they are."""
    convert = _CONVERTERS.get(type(attribute))
    return attribute if convert is None else convert(attribute)


_CONVERTERS: dict[type, Any] = {
    builtin.StringAttr: lambda a: a.data,
    builtin.IntegerAttr: lambda a: bool(a.value.data) if a.type == builtin.i1 else a.value.data,
    builtin.FloatAttr: lambda a: a.value.data,
    builtin.ArrayAttr: lambda a: tuple(to_python(item) for item in a.data),
    builtin.DictionaryAttr: lambda a: immutabledict({key: to_python(item) for key, item in a.data.items()}),
    builtin.UnitAttr: lambda a: None,
}


def own_name(name: str) -> str:
    """The name of an operation, a type or an attribute, with `ringloom.` for the prefix `fhelium.`."""
    return "ringloom" + name[len("fhelium") :] if name.startswith("fhelium.") else name


def get_attribute(op: Operation, name: str, default: PlainData = None) -> PlainData:
    """An attribute or property of any operation, as a Python value."""
    attribute = op.attributes.get(name)
    if attribute is None:
        attribute = op.properties.get(name)
    return default if attribute is None else to_python(attribute)


def set_attribute(op: Operation, name: str, value: PlainData) -> None:
    """Sets an attribute from a Python value. `None` removes it."""
    if value is None:
        op.attributes.pop(name, None)
    else:
        op.attributes[name] = to_attribute(value)


def print_value(printer: Printer, value: PlainData) -> None:
    """Prints a value or an attribute as MLIR reads it, leaving out the default types i64 and f64."""
    if isinstance(value, builtin.IntegerAttr | builtin.FloatAttr) and value.type in (builtin.i64, builtin.f64):
        value = value.value.data
    elif isinstance(value, builtin.ArrayAttr | builtin.DictionaryAttr):
        value = value.data
    if isinstance(value, float):
        printer.print_string(_float_text(value))
    elif type(value) is int and _width(value) == 64:
        printer.print_string(str(value))
    elif isinstance(value, tuple):
        with printer.in_square_brackets():
            printer.print_list(value, lambda item: print_value(printer, item))
    elif isinstance(value, Mapping):
        with printer.in_braces():
            printer.print_list(value.items(), lambda entry: _print_entry(printer, *entry))
    else:
        printer.print_attribute(to_attribute(value))


def _print_entry(printer: Printer, key: str, value: PlainData) -> None:
    printer.print_identifier_or_string_literal(key)
    printer.print_string(" = ")
    print_value(printer, value)


def _float_text(value: float) -> str:
    if not math.isfinite(value):
        return f"0x{struct.pack('>d', value).hex().upper()} : f64"
    text = repr(value)
    return text if "." in text else text.replace("e", ".0e")
