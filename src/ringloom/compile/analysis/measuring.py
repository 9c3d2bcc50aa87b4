"""Measures the `Facts` of a program's values: on all the samples, or by proof."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.analysis.sensitivity import Leeway, probe
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import forget_unused_materials
from ringloom.compile.tensor.values import (
    WATCHED_SENSITIVITY,
    Extent,
    Facts,
    encrypted_values,
    facts_of,
    is_measured,
    set_extent,
    set_facts,
)
from ringloom.ir import get_attribute, set_attribute
from ringloom.ir.dialects.tensor import PolynomialOp
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# Noise must not push a polynomial's operand far out of [−1, 1]. An interval has this much slack at its ends.
_SLACK = 0.01
# A long series bears less: it explodes about this many times 1 / degree² beyond its interval.
_OVERSHOOT = 16


@dataclass(frozen=True)
class MeasureValuesPass(RewritePass):
    """Records for each value its magnitude, and its sensitivity: how far an error in it moves the results.

    It also sets the magnitudes of the results in the signature.
    """

    name: ClassVar[str] = "measure-values"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        rewriter.changed(measure_values(compilation))


def _probe(
    runs: CalibrationRuns, samples: Sequence[int] = ()
) -> tuple[list[Operation], dict[SSAValue, float], dict[SSAValue, float]]:
    """The polynomials, how far beyond [−1, 1] each one's operand may go, and the sensitivities."""
    polynomials = [op for op in runs.block.walk() if meaning_of(op) is PolynomialOp]
    margins = {op.operands[0]: Leeway(size / 2) for op in polynomials if (size := get_attribute(op, "margin"))}
    lengths = {op.operands[0]: len(coefficients_of(op, runs.materials)) for op in polynomials}
    operands = {x: min(_SLACK, _OVERSHOOT / length**2) for x, length in lengths.items()}
    margins = {x: Leeway(low=-1 - beyond, high=1 + beyond) for x, beyond in operands.items()} | margins
    allowed = [result.allowed - result.approximation for result in runs.signature.results]
    return polynomials, operands, probe(runs, allowed, margins, samples=samples).norms


def heed_samples(compilation: Compilation, samples: Sequence[int]) -> None:
    """Raises the sensitivities to what they are on these typical samples. A large program's come from a few others."""
    runs = CalibrationRuns(compilation)
    polynomials, _, norms = _probe(runs, samples)
    for op in polynomials:
        if (watched := get_attribute(op, WATCHED_SENSITIVITY)) is not None:
            set_attribute(op, WATCHED_SENSITIVITY, max(watched, norms[op.operands[0]]))
    for value in encrypted_values(runs.block):
        magnitude, sensitivity = facts_of(value)
        set_facts(value, Facts(magnitude, max(sensitivity, norms[value])))


def measure_values(compilation: Compilation) -> int:
    """Sets the facts of every encrypted value and the magnitudes of the results. Returns the number of values."""
    ranges = Ranges(compilation)
    runs, signature = ranges.runs, ranges.runs.signature
    polynomials, operands, norms = _probe(runs)
    for op in polynomials:
        least, most = ranges.proven[op.operands[0]].extent
        is_watched = runs.request.is_guarded and least < -1 and most > 1 and op.operands[0] in ranges.seen
        set_attribute(op, WATCHED_SENSITIVITY, norms[op.operands[0]] if is_watched else None)
    for x, beyond in operands.items():
        norms[x] = max(norms[x], 1 / beyond)
    values = encrypted_values(runs.block)
    trimmed = {value for op in polynomials if get_attribute(op, "trimmed") for value in (*op.operands, *op.results)}
    typical = max((norms[value] * ranges.peak(value) for value in values if value in ranges.seen), default=0.0)
    for value in values:
        magnitude = 1.0 if value in operands else max(map(abs, ranges.bounds(value)))
        # A branch that no sample took counts as much as the most delicate value that one did.
        sensitivity = norms[value] if value in ranges.seen else typical / (magnitude or 1.0)
        set_facts(value, Facts(magnitude, sensitivity))
        if not runs.request.proven or value in trimmed:
            (least, most), seen = ranges.proven[value].extent, ranges.seen.get(value)
            set_extent(value, Extent(least, *((seen.low, seen.high) if seen else (0.0, 0.0)), most))

    assert runs.block.last_op is not None
    results = tuple(
        replace(result, magnitude=result.unit * max(map(abs, ranges.bounds(value))) + result.allowed)
        for value, result in zip(runs.block.last_op.operands, signature.results, strict=True)
    )
    records.write(compilation, replace(signature, results=results))
    forget_unused_materials(compilation)
    return len(values)


def measure_new_values(compilation: Compilation) -> None:
    """Measures again if a pass has added values since."""
    if not all(map(is_measured, encrypted_values(compilation.program.function().body.block))):
        measure_values(compilation)
