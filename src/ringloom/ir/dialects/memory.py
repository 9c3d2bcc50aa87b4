"""Operations on storage. Each has an effect, so no pass merges it or moves anything across it."""

from ringloom.ir.operations import Effect, define_operation, specs_among

_SIGNATURE = "encrypted|plaintext|message -> encrypted|plaintext|message"

Copy = define_operation(
    "ringloom.memory.copy",
    _SIGNATURE,
    "The same value in storage of its own.",
    effects=Effect.ALLOCATE,
    state=lambda op, operands, config: operands[:1],
)
Transfer = define_operation(
    "ringloom.memory.transfer",
    _SIGNATURE,
    "The same value on `device`.",
    attributes={"device": str},
    effects=Effect.TRANSFER,
    aliases=True,
    state=lambda op, operands, config: operands[:1],
)

OPERATION_SPECS = specs_among(globals())
