"""Replaces each function of one variable by polynomials, within the tolerance."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ringloom.compile.tensor.budget import Choice, allowed_errors, choose_fits
from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.emitter import Emitter, Traced, formula_of
from ringloom.compile.tensor.ranges import Ranges
from ringloom.compile.tensor.reference import Reference
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class ApproximateFunctionsPass(RewritePass):
    """Sets each result's allowed and approximation error in the `Signature`, and leaves a `Reference` for `check`."""

    name: ClassVar[str] = "approximate-functions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program, materials, workspace = compilation.program, compilation.material_bindings, compilation.workspace
        functions = [op for op in program.walk() if isinstance(op, FunctionOp)]
        ranges = Ranges(compilation)
        allowed = allowed_errors(ranges)
        choice = choose_fits(ranges, functions, allowed) if functions else Choice({}, [0.0] * len(allowed))
        fits = tuple(choice.fits[op] for op in functions)
        workspace[Reference] = Reference(program.to_text(locations=True), used_materials(program, materials), fits)

        signature: Signature = workspace[Signature]
        notes = list(signature.notes)
        for op, fit in zip(functions, fits, strict=True):
            source, formula = source_of(op), formula_of(op)
            on_floats = any(step.name == "step" and not step.parameter for step in formula.steps)
            if on_floats and (gaps := [2 * each.gap for each in fit.breaks if each.jump]):
                notes.append(f"{source}: the comparison is undecided within {max(gaps):.3g} of equality.")
            if ranges.domain(op).trimmed:
                notes.append(f"{source}: {formula} meets the tolerance only on [{fit.low:.4g}, {fit.high:.4g}].")
            rewriter.decisions.append(DecisionRecord(f"{formula} at {source}", f"{fit}, depth {fit.depth}"))
        for op, fit in zip(functions, fits, strict=True):
            value = fit.emit(Traced(Emitter.before(op, materials), op.operands[0]))
            rewriter.replace(op, value.value)
        results = tuple(
            replace(result, allowed=bound, approximation=share * bound)
            for result, bound, share in zip(signature.results, allowed, choice.shares, strict=True)
        )
        workspace[Signature] = replace(signature, results=results, notes=tuple(notes))
