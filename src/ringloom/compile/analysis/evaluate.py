"""Runs a program of whole tensors, packed or not, in the clear and on many samples at once. Gradients flow."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.ops import one_hot
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.tensor.chebyshev import Series
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.emitter import Materials, formula_of, material_of
from ringloom.compile.tensor.maps.blocks import Convolution, Dense, weights_of
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import Program, get_attribute
from ringloom.ir.blocks import inputs_of
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import core, logical, semantic, tensor
from ringloom.ir.dialects import torch as calls
from ringloom.ir.locations import describe
from ringloom.support.errors import PlanningError

Watch = Callable[[SSAValue, Tensor], Tensor]
"""Sees each value that depends on an input, each time that it is computed, and returns what takes its place."""
Functions = Mapping[Operation, Callable[..., Any]]
"""Stand-ins for operations."""
Round = Callable[[list[Tensor]], list[Tensor]]

# A while loop that runs longer than this is taken to be endless.
MAX_ROUNDS = 100_000

_ARITHMETIC: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    semantic.Add: operator.add,
    semantic.Subtract: operator.sub,
    semantic.Multiply: operator.mul,
}


class _Step(NamedTuple):
    """`function` is None for a loop or a branch. `spent` are the values that nothing reads afterwards."""

    op: Operation
    function: Callable[..., Any] | None
    operands: tuple[SSAValue, ...]
    watched: bool
    spent: list[SSAValue]


def aligned(value: Tensor, rank: int) -> Tensor:
    """A value with a leading axis of samples, ready to broadcast against tensors of `rank` more axes."""
    missing = rank + 1 - value.dim()
    return value.reshape(len(value), *[1] * missing, *value.shape[1:]) if missing else value


class Evaluator:
    """Runs a program on tensors with a leading axis of samples, which has length 1 for a constant.

    A program with public branches takes one sample at a time. With `single`, products with weights of float32 are
    rounded as the model's own are, and run much faster.
    """

    def __init__(self, program: Program, materials: Materials, single: bool = False) -> None:
        self.single = single
        self.block = program.function().body.block
        self.shortened: dict[scf.ForOp, int] = {}
        """Loops that may stop after fewer rounds, as they have converged by then."""
        self._materials = materials
        self._steps: dict[Block, list[_Step]] = {}
        self._functions: dict[Operation, Callable[..., Any] | None] = {}

    def run(
        self, inputs: Sequence[Tensor], watch: Watch | None = None, functions: Functions | None = None
    ) -> list[Tensor]:
        return self._block(self.block, inputs, {}, watch or (lambda _, value: value), functions or {})

    def _block(
        self, block: Block, arguments: Sequence[Any], values: dict[SSAValue, Any], watch: Watch, functions: Functions
    ) -> list[Tensor]:
        if block not in self._steps:
            self._steps[block] = self._prepare_block(block)
        for argument, value in zip(block.args, arguments, strict=True):
            values[argument] = watch(argument, value) if isinstance(value, Tensor) else value
        for op, function, operands, watched, spent in self._steps[block]:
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
            for operand in spent:
                del values[operand]
        assert block.last_op is not None
        return [values[operand] for operand in block.last_op.operands]

    def _prepare_block(self, block: Block) -> list[_Step]:
        last_users = {value: op for op in block.ops for value in inputs_of(op)}
        steps = []
        for op in list(block.ops)[:-1]:
            spent = [x for x in set(inputs_of(op)) if last_users[x] is op and x.owner.parent is block]
            watched = not isinstance(op, core.MaterialRef | arith.ConstantOp)
            steps.append(_Step(op, self.function_of(op), tuple(op.operands), watched, spent))
        return steps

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

    def function_of(self, op: Operation) -> Callable[..., Any] | None:
        """What an operation does to its operands. It is None for a loop or a branch."""
        if op not in self._functions:
            self._functions[op] = self._make_function(op)
        return self._functions[op]

    def _make_function(self, op: Operation) -> Callable[..., Any] | None:
        materials, kind = self._materials, meaning_of(op)
        if kind in _ARITHMETIC:
            function, rank = _ARITHMETIC[kind], len(shape_of(op.results[0]))
            return lambda x, y: function(aligned(x, rank), aligned(y, rank))
        match kind:
            case scf.ForOp | scf.IfOp | scf.WhileOp:
                return None
            case core.MaterialRef:
                constant = materials[get_attribute(op, "symbol")][None]
                return lambda: constant
            case arith.ConstantOp:
                number = get_attribute(op, "value")
                return lambda: number
            case core.Cast:
                return lambda x: x
            case logical.Zeros:
                return lambda x: x.new_zeros(len(x), *shape_of(op.results[0]))
            case semantic.Negate:
                return operator.neg
            case tensor.LinearOp:
                linear = material_of(op, materials)
                return partial(_in_single if self.single and _has_single_weights(linear) else one_hot.apply_map, linear)
            case tensor.OneHotOp:
                is_lazy = one_hot.is_only_looked_up(op.results[0], materials)
                return partial(one_hot.indices_of if is_lazy else one_hot.written_out, one_hot.digits_of(op))
            case tensor.FunctionOp:
                return formula_of(op)
            case tensor.PolynomialOp:
                series = Series(coefficients_of(op, materials))
                # A step function is flat wherever it is defined; its margins say how much noise it bears.
                return series if get_attribute(op, "margin") is None else lambda x: series(x.detach())
            case tensor.SoftmaxOp:
                return lambda x, mask: _softmax(x, mask, 1 + get_attribute(op, "axis"))
            case tensor.NormalizeOp:
                return partial(_normalize, *(get_attribute(op, name) for name in ("axes", "epsilon", "centre")))
            case tensor.ContractOp:
                return Contraction.of(op)
            case calls.Call if (target := calls.audited_callable(op)) is not None:
                return lambda *operands: _each_sample(op, target, operands)
        if (spec := spec_of(op)) is not None and spec.evaluate is not None:
            return partial(spec.evaluate, op)
        raise PlanningError(
            f"{describe(op)} has no meaning on whole tensors. An operation of your own gets one from "
            "define_operation(..., evaluate=, lower=)."
        )


def _has_single_weights(linear: LinearMap) -> bool:
    blocks = (factor.block for factor in linear.factors)
    return any(isinstance(block, Dense | Convolution) and weights_of(block).itemsize < 8 for block in blocks)


def _in_single(linear: LinearMap, x: Tensor | one_hot.Indices) -> Tensor:
    return linear.apply(x.float()).double() if isinstance(x, Tensor) else one_hot.apply_map(linear, x)


def _softmax(x: Tensor, mask: Tensor, axis: int) -> list[Tensor]:
    scores = x.where(aligned(mask, x.dim() - 1) > 0.5, -torch.inf)
    return [scores.softmax(axis), scores.logsumexp(axis, keepdim=True)]


def _normalize(axes: Sequence[int], epsilon: float, centre: bool, x: Tensor) -> list[Tensor]:
    axes = [1 + axis for axis in axes]
    x = x - x.mean(axes, keepdim=True) if centre else x
    scale = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return [x * scale, scale]


def _each_sample(op: Operation, target: Callable[..., Any], operands: Sequence[Any]) -> Any:
    results = []
    for sample in range(max(map(len, operands))):
        args, kwargs = calls.call_arguments(op, [operand[sample % len(operand)] for operand in operands])
        results.append(target(*args, **kwargs))
    return torch.stack(results) if isinstance(results[0], Tensor) else tuple(results)
