"""Runs each `ckks` operation whole, as one call of the engine, or of any other CKKS evaluator in its place."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step, as_result
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import as_numbers
from ringloom.ckks.engine import CkksEngine
from ringloom.ir.dialects import ckks
from ringloom.ir.locations import describe
from ringloom.ir.operations import Op
from ringloom.support.errors import InputError


def _evaluator(context: ExecutionContext) -> Any:
    """The evaluator behind the engine, for the operations that the engine has no method for."""
    return context.engine.evaluator if isinstance(context.engine, CkksEngine) else context.engine


def _operands(context: ExecutionContext) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """The engine's checks, for the ciphertexts that go straight to its evaluator."""
    return context.engine._operands if isinstance(context.engine, CkksEngine) else list


def _options(op: Op, *names: str) -> dict[str, Any]:
    return {name: op.get(name) for name in names if name in op.attributes}


def _method(name: str, *attributes: str) -> Callable[[Op, ExecutionContext], Step]:
    """The engine's method of that name, with attributes as its keyword arguments."""
    return lambda op, context: partial(getattr(context.engine, name), **_options(op, *attributes))


def _encode_broadcasting(engine: Any, values: Any, **state: Any) -> Any:
    """A last axis of one fills the slots, as it would broadcast in PyTorch."""
    numbers = as_numbers(values)
    return engine.encode(numbers, repeat=np.shape(numbers)[-1:] == (1,), **state)


def _encode(op: Op, context: ExecutionContext) -> Step:
    if op.get("broadcast"):
        return partial(_encode_broadcasting, context.engine, **_options(op, "depth", "scale"))
    return partial(context.engine.encode, **_options(op, "depth", "scale", "repeat"))


def _preparation(op: Op, context: ExecutionContext) -> Step:
    if op.get("source_role") == "plaintext":
        return lambda plaintext, x: plaintext
    engine = context.engine
    state_of = _evaluator(context).state
    stated = op.get("scale")
    follows = op.get("scale_mode") == "ciphertext_scale"

    def step(values: Any, x: Any) -> Any:
        state = state_of(x)
        scale = stated or (state.scale if follows else engine.config.plaintext_scale(state.depth))
        return _encode_broadcasting(engine, values, depth=state.depth, scale=scale)

    return step


def _rescale(op: Op, context: ExecutionContext) -> Step:
    rescale, state_of = context.engine.rescale, _evaluator(context).state
    return rescale if len(op.operands) == 1 else lambda x, factor: x if state_of(factor).scale == 1 else rescale(x)


def _rotate_many(op: Op, context: ExecutionContext) -> Step:
    rotate_many, shifts = context.engine.rotate_many, op.get("shifts")
    return lambda x: as_result(rotate_many(x, shifts))


def _results(context: ExecutionContext) -> Callable[[Sequence[Any]], Any]:
    """What the engine does to its results, for those that come straight from its evaluator."""
    conceal = None if context.conceals_results else getattr(_evaluator(context), "conceal", None)
    return lambda results: as_result([conceal(x) if conceal else x for x in results])


def _block_transform(op: Op, context: ExecutionContext) -> Step:
    evaluator = _evaluator(context)
    checked = _operands(context)
    options = _options(op, "scale", "rescale")
    finish = _results(context)

    def step(*operands: Any) -> Any:
        *inputs, matrix = operands
        if not isinstance(matrix, BlockMatrix) or matrix.outputs != len(op.results):
            raise InputError(f"{describe(op)} needs a BlockMatrix with {len(op.results)} outputs as its material.")
        return finish(evaluator.block_transform(checked(inputs), matrix, **options))

    return step


def _bootstrap(op: Op, context: ExecutionContext) -> Step:
    options, real = _options(op, "bound", "depth", "scale", "slots"), _options(op, "real")
    if len(op.operands) == 1 and not ckks.stated_variant(op):
        return partial(context.engine.bootstrap, **options, **real)
    evaluator = _evaluator(context)
    checked = _operands(context)
    finish = _results(context)
    if ckks.stated_variant(op) and evaluator.config.precision_bits:
        options["variant"] = ckks.variant_of(op, evaluator.config, evaluator.has_key)
    if len(op.operands) == 1:
        return lambda x: finish([evaluator.bootstrap(*checked([x]), **options, **real)])
    return lambda *pair: finish(evaluator.bootstrap_pair(*checked(pair), **options))


def _has_no_key(op: Op) -> bool:
    return len(op.operands) == 1


IMPLEMENTATIONS = (
    *(
        Implementation(cls.name, _method(cls.name.rpartition(".")[2]))
        for cls in (ckks.Add, ckks.Subtract, ckks.Negate, ckks.Multiply, ckks.AddPlaintext, ckks.MultiplyPlaintext)
    ),
    *(Implementation(cls.name, _preparation) for cls in ckks.PREPARE.values()),
    Implementation(ckks.Encode.name, _encode),
    Implementation(ckks.ToNtt.name, _method("to_ntt")),
    Implementation(ckks.FromNtt.name, _method("from_ntt")),
    Implementation(ckks.Rescale.name, _rescale),
    Implementation(ckks.DropTo.name, _method("drop_to", "depth", "scale")),
    Implementation(ckks.Relinearize.name, _method("relinearize"), supports=_has_no_key),
    Implementation(ckks.Rotate.name, _method("rotate", "shift"), supports=_has_no_key),
    Implementation(ckks.RotateMany.name, _rotate_many, supports=_has_no_key),
    Implementation(ckks.Conjugate.name, _method("conjugate"), supports=_has_no_key),
    Implementation(ckks.BlockTransform.name, _block_transform),
    Implementation(ckks.Polynomial.name, _method("polynomial", "coefficients", "basis", "interval", "scale")),
    Implementation(ckks.Bootstrap.name, _bootstrap),
)
