"""Arithmetic as the source wrote it, on tensors that are encrypted or public."""

from ringloom.ir.operations import define_operation, specs_among

_VALUE = "encrypted|message|plaintext"
_BINARY = f"{_VALUE}, {_VALUE} -> encrypted|message"

Add = define_operation("ringloom.semantic.add", _BINARY, "x + y", commutative=True)
Subtract = define_operation("ringloom.semantic.subtract", _BINARY, "x − y")
Multiply = define_operation("ringloom.semantic.multiply", _BINARY, "x · y, element by element", commutative=True)
Negate = define_operation("ringloom.semantic.negate", "encrypted|message -> encrypted|message", "−x")
Roll = define_operation(
    "ringloom.semantic.roll",
    "encrypted|message -> encrypted|message",
    "torch.roll(x, shift, dimension). The last axis of a ciphertext has the length `slots`, or else fills it.",
    attributes={"shift": int, "dimension?": int, "slots?": int},
)

OPERATION_SPECS = specs_among(globals())
