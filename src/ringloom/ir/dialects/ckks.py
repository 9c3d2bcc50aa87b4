"""The operations of the CKKS engine, one for one."""

from collections.abc import Callable, Iterator
from typing import Any

from xdsl.ir import Operation

from ringloom.ckks.bootstrap.variant import CORRECTION_LEVELS, Request, Variant, request, usual_variant
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import fresh
from ringloom.ir import ckks_state as equations
from ringloom.ir.attributes import get_attribute
from ringloom.ir.operations import Op, define_operation, specs_among
from ringloom.ir.types import state_of

_UNARY = "encrypted -> encrypted"
_BINARY = "encrypted, encrypted -> encrypted"
_KEYED = "encrypted, material? -> encrypted"
_WITH_PLAINTEXT = "encrypted, plaintext -> encrypted"


def scale_mode(operation: str, source_role: str) -> str:
    """The scale at which a public operand of "add" or "multiply" is prepared."""
    if source_role == "plaintext":
        return "runtime_plaintext_scale"
    return "ciphertext_scale" if operation == "add" else "default_scale"


def _check_source(op: Operation) -> Iterator[str]:
    stated = get_attribute(op, "source_role")
    actual = state_of(op.operands[0]).get("role")
    if stated != "plaintext" and actual in ("message", "static") and actual != stated:
        yield f"source_role is {stated!r}, but the operand is {actual}"


def _define_preparation(operation: str, source_role: str) -> type[Op]:
    mode = scale_mode(operation, source_role)
    modes = (mode, "ciphertext_scale") if (operation, source_role) == ("add", "plaintext") else (mode,)
    return define_operation(
        f"ringloom.ckks.prepare.{operation}.{source_role}",
        f"{'plaintext' if source_role == 'plaintext' else 'message'}, encrypted -> plaintext",
        f"The {source_role} value as a plaintext to {operation}, at the ciphertext's depth and by `scale_mode`",
        attributes={"operation": (operation,), "source_role": (source_role,), "scale_mode": modes, "scale?": float},
        aliases=source_role == "plaintext",
        state=equations.prepare,
        check=_check_source,
    )


def _check_rescale(op: Operation) -> Iterator[str]:
    condition = get_attribute(op, "condition")
    if len(op.operands) != (count := 1 if condition == "always" else 2):
        yield f"the condition {condition!r} takes {count} operands, but there are {len(op.operands)}"


def _check_rotate_many(op: Operation) -> Iterator[str]:
    if not all(type(shift) is int for shift in get_attribute(op, "shifts")):
        yield "shifts must be integers"
    if len(get_attribute(op, "shifts")) != len(op.results):
        yield "there must be one result for each shift"


def _check_bootstrap(op: Operation) -> Iterator[str]:
    if len(op.operands) != len(op.results) or len(op.operands) > 2:
        yield "it takes one operand or two, and has as many results"


VARIANT: dict[str, Any] = {
    "ratio?": float,
    "correction?": tuple(CORRECTION_LEVELS),
    "to_coefficients?": tuple,
    "to_slots?": tuple,
    "doublings?": int,
    "surplus?": int,
}
"""The attributes with which a bootstrap names the fields of its `Variant`."""


def stated_variant(op: Operation) -> dict[str, Any]:
    return {name[:-1]: get_attribute(op, name[:-1]) for name in VARIANT if name[:-1] in op.attributes}


def variant_of(op: Op, config: CkksConfig, has_key: Callable[[KeyName, int], bool] | None = None) -> Variant:
    """What a bootstrap leaves unsaid is as in the usual variant for those keys."""
    return usual_variant(config, op.get("depth", 0), has_key).changed(**stated_variant(op))


def bootstrap_request(op: Op, config: CkksConfig, has_key: Callable[[KeyName, int], bool] | None = None) -> Request:
    """All that decides the work and the keys of a bootstrap."""
    x = fresh(config)
    return request(config, variant_of(op, config, has_key), x, 1.0, fresh(config, op.get("depth", 0)), op.get("slots"))


def _check_polynomial(op: Operation) -> Iterator[str]:
    coefficients, interval = get_attribute(op, "coefficients"), get_attribute(op, "interval", (-1, 1))
    if not coefficients or len(interval) != 2 or not all(type(c) in (int, float) for c in (*coefficients, *interval)):
        yield "coefficients must be numbers, and interval a pair of them"


PREPARE = {
    (operation, source_role): _define_preparation(operation, source_role)
    for operation in ("add", "multiply")
    for source_role in ("message", "plaintext", "static")
}
Encode = define_operation(
    "ringloom.ckks.encode",
    "message -> plaintext",
    "The values at `depth` and `scale`. With `repeat` they fill the slots, and with `broadcast` a single one does",
    attributes={"depth?": int, "scale?": float, "repeat?": bool, "broadcast?": bool},
    state=equations.encode,
)
Add = define_operation(
    "ringloom.ckks.add", _BINARY, "x + y, at the greater depth", commutative=True, state=equations.add
)
Subtract = define_operation("ringloom.ckks.subtract", _BINARY, "x − y, at the greater depth", state=equations.add)
Negate = define_operation("ringloom.ckks.negate", _UNARY, "−x", state=equations.negate)
Multiply = define_operation(
    "ringloom.ckks.multiply",
    _BINARY,
    "x · y, with three components and the product of the scales",
    commutative=True,
    state=equations.multiply,
)
AddPlaintext = define_operation("ringloom.ckks.add_plaintext", _WITH_PLAINTEXT, "x + p", state=equations.add)
MultiplyPlaintext = define_operation(
    "ringloom.ckks.multiply_plaintext",
    _WITH_PLAINTEXT,
    "x · p, with the product of the scales",
    state=equations.multiply,
)
Relinearize = define_operation(
    "ringloom.ckks.relinearize", _KEYED, "x with two components", state=equations.relinearize
)
Rescale = define_operation(
    "ringloom.ckks.rescale",
    "encrypted, plaintext? -> encrypted",
    "x one level deeper, its scale divided by the product of that level's primes",
    attributes={"condition": ("always", "plaintext_scale_not_one")},
    check=_check_rescale,
    state=equations.rescale,
)
DropTo = define_operation(
    "ringloom.ckks.drop_to",
    _UNARY,
    "x at a greater `depth`",
    aliases=True,
    attributes={"depth": int, "scale?": float},
    state=equations.drop_to,
)
Rotate = define_operation(
    "ringloom.ckks.rotate",
    _KEYED,
    "z[i] = x[(i − shift) mod slots]",
    attributes={"shift": int, "dimension?": (-1,)},
    state=equations.rotate,
)
RotateMany = define_operation(
    "ringloom.ckks.rotate_many",
    "encrypted, material* -> encrypted+",
    "rotate(x, k) for each k in `shifts`, with one decomposition of x",
    attributes={"shifts": tuple},
    check=_check_rotate_many,
    state=equations.rotate,
)
Conjugate = define_operation(
    "ringloom.ckks.conjugate", _KEYED, "The complex conjugate of each slot.", state=equations.rotate
)
ToNtt = define_operation("ringloom.ckks.to_ntt", _UNARY, "x in the NTT domain", aliases=True, state=equations.to_ntt)
FromNtt = define_operation(
    "ringloom.ckks.from_ntt", _UNARY, "x in the coefficient domain", aliases=True, state=equations.from_ntt
)
BlockTransform = define_operation(
    "ringloom.ckks.block_transform",
    "encrypted+, material -> encrypted+",
    "A matrix of diagonals, in blocks of one ciphertext each, applied to the operands and rescaled",
    attributes={"scale?": float, "rescale?": bool},
    state=equations.block_transform,
)
Polynomial = define_operation(
    "ringloom.ckks.polynomial",
    _UNARY,
    "Σ coefficients[k] · B_k(x) in `basis` on `interval`, relinearized and rescaled",
    attributes={"coefficients": tuple, "basis?": ("chebyshev", "power"), "interval?": tuple, "scale?": float},
    check=_check_polynomial,
    state=equations.polynomial,
)
Bootstrap = define_operation(
    "ringloom.ckks.bootstrap",
    "encrypted+ -> encrypted+",
    "x, within ±`bound` and repeating every `slots`, back at `depth`; two `real` operands share the work. "
    "The other attributes name its [variant](bootstrapping.md#variants)",
    attributes={"bound?": float, "depth?": int, "slots?": int, "scale?": float, "real?": bool, **VARIANT},
    state=equations.bootstrap,
    check=_check_bootstrap,
)

OPERATION_SPECS = (*(cls.spec for cls in PREPARE.values()), *specs_among(globals()))
