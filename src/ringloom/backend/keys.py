"""Runs whole the operations that have their keys as operands."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from ringloom.backend import ckks
from ringloom.backend.context import ExecutionContext
from ringloom.backend.registry import Implementation, Step
from ringloom.ckks import CkksEngine, EvaluationKeys
from ringloom.ckks.kernel_evaluator import KernelEvaluator
from ringloom.errors import InputError, KeyMismatchError
from ringloom.ir.key_operands import KEYED
from ringloom.ir.operations import Op

_WHOLE = {implementation.operation: implementation for implementation in ckks.IMPLEMENTATIONS}


def prepare_on(evaluator: object, op: Op, context: ExecutionContext) -> Step:
    """The built-in step of a `ckks` operation on another engine or evaluator. It takes no key operands."""
    other = copy(context)
    other.engine = evaluator
    return _WHOLE[op.name].prepare(op, other)


def evaluator_with(evaluator: KernelEvaluator, operands: Sequence[object]) -> KernelEvaluator:
    """An evaluator like the given one, whose keys are those of the operands."""
    sets = [keys for keys in operands if isinstance(keys, EvaluationKeys)]
    if len(sets) < len(operands):
        raise InputError("The material of a key must be bound to EvaluationKeys that hold it.")
    for keys in sets:
        if keys.key_id != sets[0].key_id or (keys.config is not evaluator.config and keys.config != evaluator.config):
            raise KeyMismatchError(f"The keys must be of one secret, and for {evaluator.config}.")
    keys = sets[0]
    if len(sets) > 1:
        keys = EvaluationKeys(keys.public, {name: key for each in sets for name, key in each.switching.items()})
    return type(evaluator)(evaluator.config, keys, evaluator.runner, evaluator.cache)


def _keyed(op: Op, context: ExecutionContext) -> Step:
    if not isinstance(context.engine, CkksEngine):
        keyless = prepare_on(context.engine, op, context)
        return lambda x, *keys: keyless(x)

    def step(x: Any, *keys: object) -> Any:
        engine = copy(context.engine)
        engine.evaluator = evaluator_with(engine.evaluator, keys)
        engine.keys = engine.evaluator.keys
        return prepare_on(engine, op, context)(x)

    return step


IMPLEMENTATIONS = tuple(Implementation(cls.name, _keyed, supports=lambda op: len(op.operands) > 1) for cls in KEYED)
