"""Runs whole the operations that have their keys as operands."""

from collections.abc import Sequence
from copy import copy

from ringloom.backend.operations import ckks
from ringloom.backend.running.context import ExecutionContext, engine_with
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ckks import CkksEngine, EvaluationKeys
from ringloom.ir.key_operands import KEYED
from ringloom.ir.operations import Op
from ringloom.support.errors import InputError, KeyMismatchError

_WHOLE = {implementation.operation: implementation for implementation in ckks.IMPLEMENTATIONS}


def prepare_on(evaluator: object, op: Op, context: ExecutionContext) -> Step:
    """The built-in step of a `ckks` operation on another engine or evaluator. It takes no key operands."""
    other = copy(context)
    other.engine = evaluator
    return _WHOLE[op.name].prepare(op, other)


def joint_keys(operands: Sequence[object]) -> EvaluationKeys:
    """The keys of the operands, as one set."""
    sets = [keys for keys in operands if isinstance(keys, EvaluationKeys)]
    if len(sets) < len(operands):
        raise InputError("The material of a key must be bound to EvaluationKeys that hold it.")
    first, *others = sets
    if any((keys.key_id, keys.config) != (first.key_id, first.config) for keys in others):
        raise KeyMismatchError(f"The keys must be of one secret, and for {first.config}.")
    switching = {name: key for keys in sets for name, key in keys.switching.items()} if others else None
    return first if switching is None else EvaluationKeys(first.public, switching)


def _keyed(op: Op, context: ExecutionContext) -> Step:
    if not isinstance(context.engine, CkksEngine):
        keyless = prepare_on(context.engine, op, context)
        return lambda x, *keys: keyless(x)

    return lambda x, *keys: prepare_on(engine_with(context.engine, joint_keys(keys)), op, context)(x)


IMPLEMENTATIONS = tuple(Implementation(cls.name, _keyed, supports=lambda op: len(op.operands) > 1) for cls in KEYED)
