"""The source of a circuit as data, with which `check` shows where approximation departs from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.tensor.approximation.fits import Fit
from ringloom.compile.tensor.approximation.gaps import compares_floats, is_of_order
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.ir import Program
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.ir.locations import Source, source_of
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted


@dataclass(frozen=True)
class LayerError:
    """How a layer's output differs once functions are polynomials. `overrun` says which range was left, or is empty."""

    layer: str
    source: str
    error: float
    magnitude: float
    overrun: str


@dataclass(frozen=True, eq=False)
class Reference:
    """A whole-tensor program with exact functions, its materials, and the fit of each function in order."""

    text: str
    materials: dict[str, Tensor | LinearMap]
    fits: tuple[Fit, ...]

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(Program.parse(self.text), self.materials)

    def __getstate__(self) -> dict[str, object]:
        return {"text": self.text, "materials": self.materials, "fits": self.fits}

    def exact(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The source's results in float64, for inputs of the example's shapes."""
        return [result[0] for result in self._evaluator.run(_one_sample(inputs))]

    def compare(self, inputs: Sequence[Tensor]) -> list[LayerError]:
        """One row for each layer, in order."""
        ops = [op for op in self._evaluator.block.walk() if isinstance(op, FunctionOp)]
        exact: dict[SSAValue, list[Tensor]] = {}
        errors: dict[SSAValue, float] = {}
        sizes: dict[SSAValue, float] = {}
        overruns: dict[Source, str] = {}
        fits: dict[Operation, Fit] = dict(zip(ops, self.fits, strict=True))
        operands = {op.operands[0] for op in ops}

        def record(value: SSAValue, tensor: Tensor) -> Tensor:
            if is_encrypted(value):
                exact.setdefault(value, []).append(tensor)
            return tensor

        def compare(value: SSAValue, tensor: Tensor) -> Tensor:
            if is_encrypted(value):
                expected = exact[value].pop()
                errors[value] = max(
                    errors.get(value, 0.0), (tensor - expected).abs().nan_to_num(torch.inf).max().item()
                )
                sizes[value] = max(sizes.get(value, 0.0), expected.abs().max().item())
                for use in value.uses if value in operands else ():
                    if use.operation in fits and (message := _overrun(use.operation, fits[use.operation], expected)):
                        overruns.setdefault(source_of(use.operation), message)
            return tensor

        self._evaluator.run(_one_sample(inputs), record)
        for tensors in exact.values():
            tensors.reverse()
        self._evaluator.run(_one_sample(inputs), compare, fits)
        last: dict[Source, SSAValue] = {}
        for value in errors:
            op: Operation | None = producer(value)
            if op is not None:
                last[source_of(op)] = value
        return [
            LayerError(at.layer, str(Source(at.file, at.line)), errors[value], sizes[value], overruns.get(at, ""))
            for at, value in last.items()
        ]


def _one_sample(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [torch.as_tensor(tensor).detach().double()[None] for tensor in inputs]


def _overrun(op: Operation, fit: Fit, x: Tensor) -> str:
    if compares_floats(op) and not is_of_order(op) and fit.is_undecided(x).any():
        return f"a comparison's operands are within its gap of {2 * max(each.gap for each in fit.breaks):.3g}"
    low, high = x.min().item(), x.max().item()
    if fit.low <= low and high <= fit.high:
        return ""
    return f"values span [{low:.4g}, {high:.4g}], outside the fitted [{fit.low:.4g}, {fit.high:.4g}]"
