"""`Plan`: a packed program with its depths and bootstraps, which simulates a circuit on whole tensors, in batches."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig, noise
from ringloom.ckks.evaluators.variance import polynomial_noise
from ringloom.compile.analysis.broadcasts import broadcast_sources
from ringloom.compile.analysis.evaluate import Evaluator, Functions
from ringloom.compile.analysis.runs import Load
from ringloom.compile.analysis.sensitivity import random_signs
from ringloom.compile.ops.one_hot import Indices
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of, tensor_operation
from ringloom.compile.packing.lowerings import has_recipe
from ringloom.compile.tensor.chebyshev import angles
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.values import layout_of
from ringloom.ir import Program, get_attribute, state_of
from ringloom.ir.dialects import logical, semantic, tensor
from ringloom.ir.types import is_encrypted
from ringloom.support.errors import FormatError
from ringloom.support.progress import track

NOISE = "ringloom.noise"
# Tensors of these sizes take their noise from one draw that is so many times as long. Larger ones would keep too much.
_STRETCHED_SIZES = range(2**13, 2**21)
_STRETCHES = 3
_LEAST_DRAWN = 2**18


class Noise(NamedTuple):
    """The deviations of what an operation adds.

    `operands` is for each encrypted operand that has to drop to its depth. The result gets `result`, `of_operand`
    times the root mean square of the first operand, and `of_result` times its own size. For a polynomial, `result`
    is one rounding, which each element gets as often as its place in the interval says.
    """

    operands: tuple[float, ...]
    result: float
    of_operand: float
    of_result: float


@dataclass(frozen=True, eq=False)
class Plan:
    """Each operation in `text` carries its `Noise`. `expanded` is the digest of the CKKS program made from it."""

    text: str
    materials: Materials
    expanded: str = ""

    @classmethod
    def of(cls, program: Program, materials: Materials) -> "Plan":
        """Keeps the program itself, as parsing its text would take longer than running it."""
        plan = cls(program.to_text(locations=True), materials)
        vars(plan)["program"] = program
        return plan

    def expanded_to(self, digest: str) -> "Plan":
        vars(plan := replace(self, expanded=digest))["program"] = self.program
        return plan

    @cached_property
    def program(self) -> Program:
        return Program.parse(self.text)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.program, self.materials)

    def run(self, inputs: Sequence[Tensor], config: CkksConfig, noisy: bool) -> list[Tensor]:
        """Takes and gives tensors in the program's units, each with a leading axis of calls."""
        try:
            return self._run(inputs, config, noisy)
        except (
            ArithmeticError,
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            # `build` has run every plan that it made, so this one came from a file.
            raise FormatError(f"The circuit's plan cannot be run ({str(error)[:200]}). Build it again.") from error

    def _run(self, inputs: Sequence[Tensor], config: CkksConfig, noisy: bool) -> list[Tensor]:
        evaluator = self.evaluator
        size = Load.of(evaluator.block).samples()
        added = Noisy(evaluator, self.materials, config) if noisy else None
        pieces = track(list(zip(*(x.split(size) for x in inputs), strict=True)), "Simulating")
        results = [evaluator.run(piece, *((added.watch, added.functions) if added else ())) for piece in pieces]
        return [torch.cat(each) for each in zip(*results, strict=True)]

    def __getstate__(self) -> dict[str, object]:
        return {"text": self.text, "materials": self.materials, "expanded": self.expanded}


def _copy_numbers(operand: SSAValue, result: SSAValue) -> Tensor:
    """For each element of a broadcast, the copy of the operand that lies in its slot. Each period is one too."""
    source, layout = layout_of(operand), layout_of(result)
    slots = np.broadcast_to(np.arange(layout.period), (layout.count, layout.period))
    return torch.from_numpy(layout.unpack(slots & (source.copies | -source.period))).int()


class Noisy:
    """Stand-ins that add a plan's noise to a run of its evaluator, as `watch` and `functions`.

    With `copies`, the samples come in runs of so many equal ones, of which the first gets no noise. All noise is `gain`
    times its real size.
    """

    def __init__(
        self, evaluator: Evaluator, materials: Materials, config: CkksConfig, copies: int = 1, gain: float = 1.0
    ) -> None:
        self.gain = gain
        self._config, self._copies, self._materials = config, copies, materials
        end = evaluator.block.last_op
        self._encryptions = Counter([*evaluator.block.args, *(() if config.parties or not end else set(end.operands))])
        self._generator = torch.Generator().manual_seed(0)
        self._drawn = torch.empty(0)
        self._operations: dict[Operation, tuple[Any, Noise, Tensor | None]] = {}
        for op in filter(has_recipe, evaluator.block.walk()):
            is_series = meaning_of(op) is tensor.PolynomialOp
            shape = (
                torch.from_numpy(polynomial_noise(tuple(coefficients_of(op, materials).tolist())))
                if is_series
                else None
            )
            self._operations[op] = evaluator.function_of(op), Noise(**get_attribute(op, NOISE)), shape
        sources = broadcast_sources(evaluator.block, materials)
        self._copy_numbers = {y: numbers for y, xs in sources.items() if (numbers := _copy_numbers(xs[0], y)).any()}
        self._copied = {value for y in self._copy_numbers for value in sources[y]}
        self._elementwise = {op for op in self._operations if tensor_operation(op, materials).is_elementwise()}
        self._shared: dict[SSAValue, Tensor] = {}
        """What each of the `_copied` values is without the noise in which its copies differ."""

    @property
    def functions(self) -> Functions:
        """Not kept, as they refer to this object, and the cycle would hold on to its draws."""
        return {op: partial(self._run, op, *rest) for op, rest in self._operations.items()}

    def watch(self, value: SSAValue, x: Tensor) -> Tensor:
        """An input gets the noise of the public key, which is the larger. So does a result, with its fresh mask."""
        if not (count := self._encryptions[value]) or not is_encrypted(value) or "digits" in state_of(value):
            return x
        one = noise.rounding(self._config) / self._config.scale_at(state_of(value)["depth"])
        return self._perturbed(x, math.sqrt(count) * one)

    def _normal(self, like: Tensor) -> Tensor:
        """Drawing takes longer than most operations, so large tensors take stretches of one long draw."""
        if (size := like.numel()) not in _STRETCHED_SIZES:
            return torch.randn(like.shape, generator=self._generator, dtype=torch.float32).double()
        if len(self._drawn) < (wanted := max(_STRETCHES * size, _LEAST_DRAWN)):
            self._drawn = torch.randn(wanted, generator=self._generator, dtype=torch.float32).double()
        start = int(torch.randint(len(self._drawn) - size, (), generator=self._generator))
        return self._drawn[start : start + size].view(like.shape)

    def _perturbed(self, x: Tensor, deviation: Tensor | float) -> Tensor:
        deviation = deviation if self.gain == 1 else deviation * self.gain
        normal = self._normal(x)
        moved = x.addcmul(normal, deviation) if isinstance(deviation, Tensor) else x.add(normal, alpha=deviation)
        if self._copies > 1:
            moved[:: self._copies] = x[:: self._copies]
        return moved

    def _run(self, op: Operation, function: Any, own: Noise, shape: Tensor | None, *given: Any) -> Any:
        if op.results[0] in self._copy_numbers and op.operands[0] in self._shared:
            function = partial(self._from_copies, op, function)
        if op.results[0] in self._copied:
            function = partial(self._noting_shared, op, function)
        return self._with_noise(op, function, own, shape, *given)

    def _noting_shared(self, op: Operation, function: Any, *operands: Any) -> Any:
        y = function(*operands)
        if op in self._elementwise:
            self._shared[op.results[0]] = function(*map(self._shared.get, op.operands, operands))
        elif isinstance(y, Tensor):
            self._shared[op.results[0]] = y
        return y

    def _from_copies(self, op: Operation, function: Any, x: Tensor) -> Tensor:
        """A broadcast whose operand has the error that x shows in each of its copies, with a sign of its own."""
        shared, numbers = self._shared[op.operands[0]], self._copy_numbers[op.results[0]]
        signs = random_signs((len(x), int(numbers.max()) + 1), self._generator)
        return function(shared).addcmul(function(x - shared), signs[:, numbers])

    def _with_noise(self, op: Operation, function: Any, own: Noise, shape: Tensor | None, *given: Any) -> Any:
        if isinstance(op, logical.OneHot):
            hot = function(*given)
            return hot._replace(deviation=own.result) if isinstance(hot, Indices) else self._perturbed(hot, own.result)
        if isinstance(given[0], Indices):
            linear, each = material_of(op, self._materials), math.hypot(given[0].deviation, *own.operands)
            variance = linear.energy * each**2 + own.of_operand**2 / linear.input_shape[-1] + own.result**2
            return self._perturbed(function(*given), math.sqrt(variance))
        drops = iter(own.operands)
        operands = [
            self._perturbed(x, drop) if is_encrypted(value) and (drop := next(drops)) else x
            for value, x in zip(op.operands, given, strict=True)
        ]
        x, y = operands[0], function(*operands)
        if shape is not None:
            place = angles(x).mul_((len(shape) - 1) / math.pi).round_().long()
            return self._perturbed(y, shape.take(place).mul_(own.result))
        deviation: Tensor | float = own.result
        if own.of_operand or own.of_result:
            rms = (torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1) / math.sqrt(x[0].numel())).view(
                -1, *[1] * (y.dim() - 1)
            )
            size = x if meaning_of(op) is semantic.Multiply else rms
            deviation = ((size * own.of_operand).square() + (y * own.of_result).square() + own.result**2).sqrt_()
        return self._perturbed(y, deviation) if any(own[1:]) else y
