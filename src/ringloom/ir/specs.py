"""`InputSpec`: how a captured function's input is declared, and how a program records that."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from xdsl.ir import SSAValue

from ringloom.ir.descriptors import Json, decode_literal, dump_json, encode_literal, load_json
from ringloom.ir.types import EncryptedType, MessageType, OpenType, PlaintextType, state_of
from ringloom.support.errors import FormatError, InputError

InputRole = Literal["encrypted", "message", "plaintext", "static"]


@dataclass(frozen=True)
class InputSpec:
    """The role of an input, as `encrypted`, `message`, `plaintext` and `static` make it."""

    role: InputRole
    level: int = 0
    scale: float | None = None
    slots: int | Literal["full"] = "full"
    batch_mode: Literal["none", "any"] = "none"
    static_value: object = None

    def __post_init__(self) -> None:
        scale_fits = self.scale is None or (type(self.scale) in (int, float) and 1 <= self.scale < math.inf)
        for name, fits, wanted in (
            ("role", self.role in ("encrypted", "message", "plaintext", "static"), "one of the four roles"),
            ("level", type(self.level) is int and self.level >= 0, "an integer from 0 up"),
            ("scale", scale_fits, "None or a finite number from 1 up"),
            ("slots", self.slots == "full" or (type(self.slots) is int and self.slots > 0), '"full" or a length'),
            ("batch_mode", self.batch_mode in ("none", "any"), '"none" or "any"'),
        ):
            if not fits:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        try:
            encode_literal(self.static_value)
        except TypeError as error:
            raise InputError(f"A static value is a scalar, and {error}. Declare a tensor with message().") from None

    def to_json(self) -> Json:
        return {**vars(self), "static_value": encode_literal(self.static_value)}

    def argument_type(self) -> OpenType:
        """The type of the entry block's argument."""
        text = dump_json(self.to_json())
        if self.role == "message":
            return MessageType.of(input_spec=text, role="message")
        return (EncryptedType if self.role == "encrypted" else PlaintextType).of(input_spec=text)


def encrypted(
    *,
    level: int = 0,
    scale: float | None = None,
    slots: int | Literal["full"] = "full",
    batch_mode: Literal["none", "any"] = "none",
) -> InputSpec:
    """Declares an input of `capture` as encrypted: a ciphertext, or a tensor to encrypt when the program runs.

    `level` is the depth already used, and `scale=None` means the configuration's scale. `slots` is the length of the
    last axis, and `batch_mode="any"` allows leading axes.
    """
    return InputSpec("encrypted", level, scale, slots, batch_mode)


def message() -> InputSpec:
    """Declares an input of `capture` as a public tensor or number, which is given on each call."""
    return InputSpec("message")


def plaintext() -> InputSpec:
    """Declares an input of `capture` as a `Plaintext` that the caller has encoded."""
    return InputSpec("plaintext")


def static(value: object) -> InputSpec:
    """Declares an input of `capture` as a fixed scalar. The program does not take it as an argument."""
    return InputSpec("static", static_value=value)


def input_spec_of(argument: SSAValue) -> InputSpec | None:
    """The declaration in an argument's type, if it has one. Raises `FormatError` if that is malformed."""
    text = state_of(argument).get("input_spec")
    return None if text is None else _read_spec(text)


@lru_cache(maxsize=256)
def _read_spec(text: str) -> InputSpec:
    fields = load_json(text)
    try:
        return InputSpec(**{**fields, "static_value": decode_literal(fields["static_value"])})
    except (TypeError, KeyError, InputError) as error:
        raise FormatError(f"malformed input_spec ({error})") from None
