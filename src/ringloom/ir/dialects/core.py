"""Constants, casts, and references to what lies outside a program."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from xdsl.ir import Operation

from ringloom.ir.attributes import get_attribute
from ringloom.ir.descriptors import decode_literal, load_json
from ringloom.ir.operations import define_operation, specs_among
from ringloom.ir.types import EncryptedType, MaterialType, MessageType, PlaintextType, ResourceType, value_role
from ringloom.support.errors import FormatError

LITERAL = "ringloom.literal"
OBLIGATIONS = "ringloom.scheduling_obligations"
REQUESTED = "ringloom.implementation"
# The implementations that the passes request themselves: the built-in one, and the lowering to `rns`.
DEFAULT, LOWERING = "default", "rns"


def is_pinned(op: Operation) -> bool:
    """Whether an operation requests an implementation from outside, which no rewrite may bypass."""
    return REQUESTED in op.attributes and get_attribute(op, REQUESTED) not in (DEFAULT, LOWERING)


def owes(op: Operation) -> bool:
    """Whether an operation has scheduling obligations. Only an empty array says that it has none."""
    return get_attribute(op, OBLIGATIONS, ()) != ()


def literal_of(op: Operation) -> Any:
    """The Python value of a constant."""
    return _read_literal(get_attribute(op, LITERAL))


@lru_cache(maxsize=4096)
def _read_literal(text: str) -> Any:
    return decode_literal(load_json(text))


def _check_literal(op: Operation) -> Iterator[str]:
    try:
        literal_of(op)
    except FormatError as error:
        yield f"{LITERAL}: {error}"


def _check_symbol(op: Operation) -> Iterator[str]:
    if not get_attribute(op, "symbol").strip():
        yield "symbol must not be empty"


def _check_cast(op: Operation) -> Iterator[str]:
    roles = {value_role(op.operands[0]), value_role(op.results[0])}
    if len(roles) > 1 and roles != {"message", None}:
        yield "a cast changes no bytes, so it cannot change the role of a value"


Constant = define_operation(
    "ringloom.constant",
    "-> message",
    "The value of the JSON literal.",
    attributes={LITERAL: str},
    check=_check_literal,
)
MaterialRef = define_operation(
    "ringloom.material.ref",
    "-> any",
    "The data bound to `symbol`.",
    attributes={"symbol": str, "kind?": str},
    check=_check_symbol,
)
ResourceRef = define_operation(
    "ringloom.resource.ref",
    "-> any",
    "The execution resource bound to `symbol`.",
    attributes={"symbol": str, "kind?": str},
    check=_check_symbol,
)
Cast = define_operation(
    "ringloom.cast",
    "any -> any",
    "The same bytes under another type: with other facts, or a message as an `index` or `i1` and back.",
    aliases=True,
    state=lambda op, operands, config: operands[:1],
    check=_check_cast,
)

ATTRIBUTES = (EncryptedType, MessageType, PlaintextType, MaterialType, ResourceType)
OPERATION_SPECS = specs_among(globals())
