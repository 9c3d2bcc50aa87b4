"""Canonical JSON for literals, for the arguments of a preserved call, and for the structure of a function's results."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ringloom.support.errors import FormatError

Json = Any
MAX_DEPTH = 32

# Read from torch's own namespace, so that a name in a text selects among these objects and nothing else.
_NAMED: dict[str, dict[str, object]] = {
    kind: {str(item): item for item in vars(torch).values() if isinstance(item, cls)}
    for kind, cls in (("dtype", torch.dtype), ("layout", torch.layout), ("memory_format", torch.memory_format))
}


def dump_json(value: Json) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def load_json(text: object) -> Json:
    """Reads strict JSON: no NaN and no infinity."""

    def finite(token: str) -> float:
        if not math.isfinite(number := float(token)):
            raise ValueError(f"{token} is not finite")
        return number

    if not isinstance(text, str):
        raise FormatError("a JSON string is expected")
    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"malformed JSON ({error})") from None


def encode_literal(value: object) -> Json:
    """The JSON form of a literal. Raises `TypeError` for anything that has none."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | complex):
        if not (math.isfinite(value.real) and math.isfinite(value.imag)):
            raise TypeError(f"the literal {value} is not finite")
        return float(value) if isinstance(value, float) else {"kind": "complex", "real": value.real, "imag": value.imag}
    if value is Ellipsis:
        return {"kind": "ellipsis"}
    if isinstance(value, torch.device | torch.dtype | torch.layout | torch.memory_format):
        return {"kind": type(value).__name__, "value": str(value)}
    raise TypeError(f"a {type(value).__name__} is not a literal")


def decode_literal(data: Json) -> Any:
    match data:
        case None | bool() | int() | float() | str():
            return data
        case {"kind": "complex", "real": int() | float() as real, "imag": int() | float() as imag}:
            return complex(real, imag)
        case {"kind": "ellipsis"}:
            return ...
        case {"kind": str(kind), "value": str(name)} if name in _NAMED.get(kind, ()):
            return _NAMED[kind][name]
        case {"kind": "device", "value": str(name)}:
            try:
                return torch.device(name)
            except RuntimeError:
                pass
    raise FormatError(f"{dump_json(data)[:80]} is not a literal")


def encode_structure(value: object, index_of: Callable[[Any], int | None], index_key: str) -> Json:
    """Describes nested tuples, lists, mappings and slices.

    `index_of` gives the position of a leaf that is an SSA value, and `None` for a literal.
    `index_key` is "operand" or "result".
    """

    def encode(item: object) -> Json:
        if isinstance(item, tuple | list):
            return {"kind": "list" if isinstance(item, list) else "tuple", "items": [encode(each) for each in item]}
        if isinstance(item, Mapping):
            return {"kind": "mapping", "entries": [[encode_literal(key), encode(each)] for key, each in item.items()]}
        if isinstance(item, slice):
            return {"kind": "slice", "start": encode(item.start), "stop": encode(item.stop), "step": encode(item.step)}
        if (index := index_of(item)) is not None:
            return {"kind": "ssa", index_key: index}
        return {"kind": "literal", "value": encode_literal(item)}

    return encode(value)


def decode_structure(data: Json, values: Sequence[object], index_key: str, depth: int = 0) -> Any:
    """Rebuilds what `encode_structure` described, around `values`. Raises `FormatError` for a malformed descriptor."""

    def decode(item: Json) -> Any:
        return decode_structure(item, values, index_key, depth + 1)

    if depth > MAX_DEPTH:
        raise FormatError(f"a descriptor is nested more than {MAX_DEPTH} deep")
    match data:
        case {"kind": "ssa"} if type(index := data.get(index_key)) is int and 0 <= index < len(values):
            return values[index]
        case {"kind": "literal", "value": value}:
            return decode_literal(value)
        case {"kind": "tuple", "items": list(items)}:
            return tuple(decode(item) for item in items)
        case {"kind": "list", "items": list(items)}:
            return [decode(item) for item in items]
        case {"kind": "mapping", "entries": list(pairs)} if all(isinstance(p, list) and len(p) == 2 for p in pairs):
            return {decode_literal(key): decode(item) for key, item in pairs}
        case {"kind": "slice", "start": start, "stop": stop, "step": step}:
            return slice(decode(start), decode(stop), decode(step))
    raise FormatError(f"{dump_json(data)[:80]} is not a descriptor over {len(values)} {index_key}s")
