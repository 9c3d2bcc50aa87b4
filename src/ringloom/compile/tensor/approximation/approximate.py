"""Replaces each function of one variable by polynomials, within the tolerance."""

import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.ir import Operation

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.columns import tightened
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation.budget import choose_fits
from ringloom.compile.tensor.approximation.expand_normalizations import expand_normalizations
from ringloom.compile.tensor.approximation.fits import Fit
from ringloom.compile.tensor.approximation.gaps import compares_floats, is_flagging
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.emitter import Emitter, Traced, formula_of
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter

# With fewer calibration inputs, more than about one new input in a hundred may leave a range.
_THIN = 16


@dataclass(frozen=True)
class ApproximateFunctionsPass(RewritePass):
    """Replaces each function that is no polynomial, such as ReLU or exp, by polynomials that meet the tolerance.

    It records each result's error of approximation in the signature, and keeps the program as it was before for
    `Circuit.check`.
    """

    name: ClassVar[str] = "approximate-functions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        expand_normalizations(compilation, rewriter)
        program, materials = compilation.program, compilation.material_bindings
        signature = records.read(compilation, Signature)
        functions = [op for op in program.walk() if isinstance(op, FunctionOp)]
        fits: dict[Operation, Fit] = {}
        shares, doubts, watches = [0.0] * len(signature.results), [], {}
        if functions:
            ranges = Ranges(compilation)
            fits, shares = choose_fits(ranges, functions)
            records.write(compilation, ranges.runs.calibration)
            intervals = {op.operands[0]: (fit.low, fit.high) for op, fit in fits.items() if fit.depth}
            signature = replace(signature, arguments=tightened(ranges.runs, intervals))
            if not ranges.runs.request.proven and (count := ranges.runs.calibration.count) < _THIN:
                note = (
                    f"The calibration has only {count} input{'s' * (count > 1)}, so many new ones may leave the fitted "
                    "ranges. Give 100 or more from the data that the circuit will see, and 1,000 for long tails."
                )
                warnings.warn(note, stacklevel=1)
                signature = replace(signature, notes=(*signature.notes, note))
        text = records.without_records(program).to_text(locations=True)
        records.attach(compilation, Reference(text, used_materials(program, materials), tuple(fits.values())))

        for op, fit in fits.items():
            source, formula, trimmed = source_of(op), formula_of(op), ranges.domain(op).trimmed
            if compares_floats(op) and (gaps := [2 * each.gap for each in fit.breaks if each.jump]):
                doubts.append(f"{source}: the comparison is undecided within {max(gaps):.3g} of equality.")
            if trimmed:
                doubts.append(f"{source}: {formula} meets the tolerance only on [{fit.low:.4g}, {fit.high:.4g}].")
            rewriter.decisions.append(DecisionRecord(f"{formula} at {source}", f"{fit}, depth {fit.depth}"))
            proven = ranges.proven[op.operands[0]].extent
            watched = ranges.runs.request.is_guarded and fit.hides_overruns(formula, *proven)
            watches[op] = {"watched": watched, "flags": is_flagging(op, ranges.runs), "trimmed": trimmed}
        for op, fit in fits.items():
            value = fit.emit(Traced(Emitter.before(op, materials), op.operands[0]), **watches[op])
            rewriter.replace(op, value.value)
        results = tuple(
            replace(result, approximation=share * result.allowed)
            for result, share in zip(signature.results, shares, strict=True)
        )
        notes, doubts = (*signature.notes, *doubts), [*signature.doubts, *doubts]
        records.write(compilation, replace(signature, results=results, notes=notes, doubts=tuple(doubts)))
