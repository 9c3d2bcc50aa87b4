"""Switching keys as operands: references to materials whose type names the key.

Such a material is bound to `EvaluationKeys` that hold that key, so that it can be told whose key it is.
"""

from collections.abc import Iterator

from xdsl.ir import Operation

from ringloom.ckks import CkksConfig, EvaluationKeys
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ir.builder import Builder
from ringloom.ir.dialects import ckks, core
from ringloom.ir.operations import Op
from ringloom.ir.program import Program
from ringloom.ir.types import MaterialType, state_of

KEYED = (ckks.Relinearize, ckks.Rotate, ckks.RotateMany, ckks.Conjugate)


def key_names(op: Op, config: CkksConfig) -> list[KeyName]:
    """The keys that one of the `KEYED` operations switches with."""
    if isinstance(op, ckks.Relinearize):
        return [] if state_of(op.operands[0]).get("components") == 2 else ["relinearization"]
    if isinstance(op, ckks.Conjugate):
        return ["conjugation"]
    shifts = op.get("shifts") if isinstance(op, ckks.RotateMany) else [op.get("shift")]
    return [name for name in dict.fromkeys(shift % config.slots for shift in shifts) if name]


def key_symbol(name: KeyName) -> str:
    return f"key.rotation.{name}" if isinstance(name, int) else f"key.{name}"


def emit_key(builder: Builder, name: KeyName, symbol: str | None = None) -> Op:
    """A reference to a key, under its usual symbol unless another is given."""
    attributes = {"symbol": symbol or key_symbol(name), "kind": "key"}
    reference = builder.create(core.MaterialRef, (), [MaterialType.of(key=name)], attributes)
    reference.result.name_hint = "key"
    return reference


def key_of(op: Operation) -> KeyName | None:
    """The key that an operation refers to, if it is such a reference."""
    return state_of(op.result).get("key") if isinstance(op, core.MaterialRef) and len(op.results) == 1 else None


def key_references(program: Program) -> Iterator[tuple[Op, KeyName]]:
    return ((op, name) for op in program.walk() if isinstance(op, Op) and (name := key_of(op)) is not None)


def single_key(keys: EvaluationKeys | None, name: KeyName) -> EvaluationKeys | None:
    """What the reference to a key is bound to; `None` if there is no such key."""
    key = None if keys is None else keys.switching.get(name)
    return None if keys is None or key is None else EvaluationKeys(keys.public, {name: key})
