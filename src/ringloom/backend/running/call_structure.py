"""Between the nested arguments of a Python call and the flat arguments of its program."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from ringloom.backend.running.interface import INPUT_NAMES, argument_names, bind_arguments
from ringloom.ir import Program, get_attribute
from ringloom.ir.descriptors import Json, decode_structure, encode_literal, encode_structure, load_json
from ringloom.support import trees
from ringloom.support.errors import InputError

INPUT_STRUCTURE = "ringloom.input_structure"
OPAQUE_ARGUMENTS = "opaque_arguments"
"""In a workspace: the fixed arguments that are no literals, in order."""


class _Position(int):
    """The position of an argument of the program, as it stands in the record of a call."""


@dataclass(frozen=True)
class _Opaque:
    """A fixed argument that the record cannot spell."""

    item: object


def map_arguments(function: Callable[[Any, str], object], named: Mapping[str, object]) -> dict[str, Any]:
    """The arguments of a call, with `function(leaf, its name)` for each leaf."""

    def visit(leaf: object, path: trees.Path) -> object:
        steps = (f"{step}_" if isinstance(step, trees.Index) else f"_{step}" for step in path)
        return function(leaf, "".join(steps)[1:].removesuffix("_"))

    return {name: trees.map_paths(visit, value, (name,)) for name, value in named.items()}


def describe_arguments(named: Mapping[str, object], is_runtime: Callable[[object], bool]) -> tuple[Json, list[object]]:
    """The record of a call, and the fixed arguments that are no literals. Each of those stands there as `...`."""
    positions, opaque = count(), list[object]()

    def mark(leaf: object, path: str) -> object:
        if is_runtime(leaf):
            return _Position(next(positions))
        with suppress(TypeError):
            if encode_literal(leaf) != encode_literal(...):
                return leaf
        opaque.append(leaf)
        return ...

    marked = map_arguments(mark, named)
    return encode_structure(marked, lambda x: int(x) if isinstance(x, _Position) else None, "operand"), opaque


def call_flattener(
    program: Program, function: FuncOp, opaque: Iterable[object]
) -> Callable[[Sequence[object], Mapping[str, object]], list[object]] | None:
    """The function from a call like the captured one to the program's arguments, while the record fits the program.

    The call may leave out the parameters that were fixed. If it gives them, they must be the same.
    """
    text, arity = get_attribute(program.module, INPUT_STRUCTURE), len(function.args)
    if text is None or function.sym_name.data != "main" or text.count('"kind":"ssa"') != arity:
        return None
    if argument_names(program, function) != get_attribute(program.module, INPUT_NAMES):
        return None
    record = decode_structure(load_json(text), [*map(_Position, range(arity))], "operand")
    if not isinstance(record, dict):
        return None
    left = iter(opaque)
    record = trees.map_leaves(lambda leaf: _Opaque(next(left, ...)) if leaf is ... else leaf, record)
    varying = [name for name, pattern in record.items() if _varies(pattern)]

    def flatten(arguments: Sequence[object], keywords: Mapping[str, object]) -> list[object]:
        names = list(record) if len(arguments) + len(keywords) == len(record) else varying
        flat: list[object] = [None] * arity
        for name, value in zip(names, bind_arguments(names, arguments, keywords), strict=True):
            _match(record[name], value, flat, name)
        return flat

    return flatten


def _varies(pattern: object) -> bool:
    return any(isinstance(leaf, _Position) for leaf in trees.leaves(pattern))


def _is_captured(pattern: object, value: object) -> bool:
    """Whether a value is the fixed one."""
    if isinstance(pattern, _Opaque):
        item = pattern.item
        return value is item or (type(value) is type(item) and isinstance(item, Hashable) and value == item)
    value = value.item() if isinstance(value, np.generic) else value
    return type(value) is type(pattern) and not _varies(pattern) and value == pattern


def _match(pattern: Any, value: Any, flat: list[object], name: str) -> None:
    if isinstance(pattern, _Position):
        flat[pattern] = value
    elif isinstance(pattern, tuple | list) and isinstance(value, tuple | list) and len(value) == len(pattern):
        for inner, item in zip(pattern, value, strict=True):
            _match(inner, item, flat, name)
    elif isinstance(pattern, dict) and isinstance(value, dict) and value.keys() == pattern.keys():
        for key, inner in pattern.items():
            _match(inner, value[key], flat, name)
    elif not _is_captured(pattern, value):
        raise InputError(f"{name} differs from the captured call in its structure or a fixed value. Capture it again.")
