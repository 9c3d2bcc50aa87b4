"""Scales the columns of an operand to one size, where its function commutes with scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.intervals import prove
from ringloom.compile.analysis.runs import CalibrationRuns, survey
from ringloom.compile.tensor.emitter import Emitter, Traced, formula_of
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# The elements of one run on samples: 256 MB of float64.
_WORK = 2**25
# With fewer values than this, one column may look smaller than another by chance.
_ENOUGH_VALUES = 16

# f(s · x) from f(x), s and the primitive's parameter.
_RESTORE: dict[str, Callable[[Traced, Tensor, float], Traced]] = {
    "relu": lambda y, scale, _: y * scale,
    "power": lambda y, scale, exponent: y * scale**exponent,
    "log": lambda y, scale, _: y + scale.log(),
    "step": lambda y, scale, _: y,
}


@dataclass(frozen=True)
class EqualizeColumnsPass(RewritePass):
    """Scales the columns of a function's operand to one size, so that one polynomial serves them all.

    It applies where their sizes differ by a factor of more than `spread`, as the variances of a table's columns may.
    """

    name: ClassVar[str] = "equalize-columns"
    spread: float = 16.0

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        ops = [op for op in compilation.program.walk() if isinstance(op, FunctionOp) and _has_columns(op)]
        if not ops:
            return
        runs = CalibrationRuns(compilation)
        squares = runs.observe(runs.pieces(_WORK), {op.operands[0] for op in ops}, lambda x: x.square().flatten(0, -2))
        proven = None
        scales = {}
        for op in ops:
            value, shape = op.operands[0], shape_of(op.operands[0])
            if (table := squares.get(value)) is None:
                continue
            sizes = table.mean(0).sqrt()
            if not self._uneven(sizes):
                rewriter.kept()
                continue
            if len(table) < _ENOUGH_VALUES or runs.request.proven:
                # A few values differ by chance, so the ranges have to bear the difference out.
                proven = proven or prove(runs, compilation.material_bindings, survey(runs, _WORK))
                bounds = proven[value].peaks.expand(shape).reshape(-1, shape[-1]).amax(0)
                if not self._uneven(bounds):
                    rewriter.kept()
                    continue
                sizes = bounds if runs.request.proven else sizes
            scales[op] = sizes.where(sizes > 1e-15 * sizes.max(), sizes.max())
        for op, scale in scales.items():
            formula = formula_of(op)
            x = Traced(Emitter.before(op, compilation.material_bindings), op.operands[0])
            primitive, _, parameter = formula.steps[0]
            # The gap that the report states for a comparison is then that of the largest column.
            scale = scale / scale.max() if primitive == "step" else scale
            order = {name: op.get(name) for name in ("gap", "tournament") if name in op.attributes}
            rewriter.replace(op, _RESTORE[primitive]((x / scale).apply(formula, **order), scale, parameter).value)

    def _uneven(self, sizes: Tensor) -> bool:
        present = sizes[sizes > 1e-15 * sizes.max()]
        return len(present) > 1 and bool(present.max() > self.spread * present.quantile(0.1, interpolation="lower"))


def _has_columns(op: Operation) -> bool:
    steps, shape = formula_of(op).steps, shape_of(op.operands[0])
    # A step on integers has a fixed gap, which scaling would change.
    scalable = len(steps) == 1 and steps[0].name in _RESTORE and not (steps[0].name == "step" and steps[0].parameter)
    return scalable and len(shape) in (1, 2) and shape[-1] > 1
