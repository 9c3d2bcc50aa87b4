"""Runs a tensor-level program in the clear, in float64, on many samples at once. Gradients flow through it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.tensor.chebyshev import Series
from ringloom.compile.tensor.emitter import Materials, formula_of, material_of
from ringloom.compile.tensor.values import shape_of
from ringloom.errors import PlanningError
from ringloom.ir import Program, get_attribute
from ringloom.ir.dialects import core, semantic, tensor
from ringloom.ir.dialects import torch as calls
from ringloom.ir.locations import describe
from ringloom.ir.types import is_encrypted

Watch = Callable[[SSAValue, Tensor], Tensor]
"""Sees each value that depends on an input, each time that it is computed, and returns what takes its place."""
Functions = Mapping[Operation, Callable[[Tensor], Tensor]]
"""Stand-ins for operations of one operand."""
Round = Callable[[list[Tensor]], list[Tensor]]

MAX_ROUNDS = 100_000

_ARITHMETIC: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    semantic.Add: operator.add,
    semantic.Subtract: operator.sub,
    semantic.Multiply: operator.mul,
}


def aligned(value: Tensor, rank: int) -> Tensor:
    """A value with a leading axis of samples, ready to broadcast against tensors of `rank` more axes."""
    return (
        value
        if value.dim() == rank + 1
        else value.reshape(len(value), *[1] * (rank + 1 - value.dim()), *value.shape[1:])
    )


class Evaluator:
    """Each tensor has a leading axis of samples, of length 1 for a constant. With public branches, give one sample."""

    def __init__(self, program: Program, materials: Materials) -> None:
        self.block = program.function().body.block
        self.shortened: dict[scf.ForOp, int] = {}
        """Loops that may stop after fewer rounds, as they have settled by then."""
        self._materials = materials
        self._steps: dict[Block, list[tuple[Operation, Any, tuple[SSAValue, ...], bool]]] = {}

    def run(
        self, inputs: Sequence[Tensor], watch: Watch | None = None, functions: Functions | None = None
    ) -> list[Tensor]:
        return self._block(self.block, inputs, {}, watch or (lambda _, value: value), functions or {})

    def _block(
        self, block: Block, arguments: Sequence[Any], values: dict[SSAValue, Any], watch: Watch, functions: Functions
    ) -> list[Tensor]:
        if block not in self._steps:
            self._steps[block] = [
                (
                    op,
                    self._prepare(op),
                    tuple(op.operands),
                    not isinstance(op, core.MaterialRef | core.Cast | arith.ConstantOp),
                )
                for op in list(block.ops)[:-1]
            ]
        for argument, value in zip(block.args, arguments, strict=True):
            values[argument] = watch(argument, value) if isinstance(value, Tensor) else value
        for op, function, operands, watched in self._steps[block]:
            given = [values[operand] for operand in operands]
            results: Any
            if function is None:
                results = self._control(
                    op, given, lambda inner, state: self._block(inner, state, values, watch, functions)
                )
            else:
                results = functions.get(op, function)(*given)
            for result, value in zip(op.results, results if isinstance(results, list) else (results,), strict=True):
                values[result] = watch(result, value) if watched and isinstance(value, Tensor) else value
        assert block.last_op is not None
        return [values[operand] for operand in block.last_op.operands]

    def _control(
        self, op: Operation, given: list[Any], run: Callable[[Block, Sequence[Any]], list[Tensor]]
    ) -> list[Tensor]:
        if isinstance(op, scf.IfOp):
            return run(op.regions[0 if given[0].any() else 1].block, [])
        if isinstance(op, scf.ForOp):
            rounds = self.shortened.get(op, len(range(*given[:3])))
            # A captured body never reads its index.
            return self._loop(op, rounds, given[3:], lambda state: run(op.body.block, [0, *state]))
        for _ in range(MAX_ROUNDS):
            condition, *state = run(op.regions[0].block, given)
            if not condition.any():
                return state
            given = run(op.regions[1].block, state)
        raise PlanningError(f"{describe(op)} does not end within {MAX_ROUNDS:,} rounds on an input from the ranges")

    def _loop(self, loop: scf.ForOp, rounds: int, state: list[Tensor], advance: Round) -> list[Tensor]:
        for _ in range(rounds):
            state = advance(state)
        return state

    def _prepare(self, op: Operation) -> Callable[..., Any] | None:
        materials = self._materials
        if type(op) in _ARITHMETIC:
            function, rank = _ARITHMETIC[type(op)], len(shape_of(op.results[0]))
            return lambda x, y: function(aligned(x, rank), aligned(y, rank))
        match op:
            case scf.ForOp() | scf.IfOp() | scf.WhileOp():
                return None
            case core.MaterialRef():
                constant = materials[get_attribute(op, "symbol")][None]
                return lambda: constant
            case arith.ConstantOp():
                number = get_attribute(op, "value")
                return lambda: number
            case core.Cast():
                return lambda x: x
            case semantic.Negate():
                return operator.neg
            case tensor.LinearOp():
                return material_of(op, materials).apply
            case tensor.FunctionOp():
                return formula_of(op)
            case tensor.PolynomialOp():
                series = Series(material_of(op, materials))
                # A step function is flat wherever it is defined; its margins say how much noise it bears.
                return series if get_attribute(op, "margin") is None else lambda x: series(x.detach())
            case tensor.SoftmaxOp():
                return lambda x, mask: _softmax(x, mask, 1 + get_attribute(op, "axis"))
            case calls.Call() if (target := calls.audited_callable(op)) is not None:
                return lambda *operands: _each_sample(op, target, operands)
        raise PlanningError(f"{describe(op)} has no meaning among the tensor-level operations of a circuit")


def _softmax(x: Tensor, mask: Tensor, axis: int) -> list[Tensor]:
    scores = x + aligned(mask, x.dim() - 1).log()
    return [scores.softmax(axis), scores.logsumexp(axis, keepdim=True)]


def _each_sample(op: Operation, target: Callable[..., Any], operands: Sequence[Any]) -> Any:
    results = []
    for sample in range(max(map(len, operands))):
        args, kwargs = calls.call_arguments(op, [operand[sample % len(operand)] for operand in operands])
        results.append(target(*args, **kwargs))
    return torch.stack(results) if isinstance(results[0], Tensor) else tuple(results)


def encrypted_values(block: Block) -> list[SSAValue]:
    """Every encrypted argument and result under a block."""
    blocks = [block, *(region.block for op in block.walk() for region in op.regions)]
    values = [*(argument for each in blocks for argument in each.args), *(r for op in block.walk() for r in op.results)]
    return [value for value in values if is_encrypted(value)]
