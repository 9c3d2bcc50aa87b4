"""Records on every encrypted value how large it gets, and how much noise in it matters."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.evaluate import encrypted_values
from ringloom.compile.tensor.ranges import Ranges
from ringloom.compile.tensor.request import Samples
from ringloom.compile.tensor.sensitivity import Guard, probe
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.trials import Trials
from ringloom.compile.tensor.values import Facts, set_facts
from ringloom.ir.dialects.tensor import PolynomialOp
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation, RewritePass, Rewriter

_SAMPLES, _CANDIDATES = 8, 64
# Noise must not push a polynomial's operand out of [−1, 1]: not past the slack that its interval has, nor, where a
# root allows none, further than some times 1 / degree², beyond which it explodes.
_SLACK, _OVERSHOOT = 0.01, 16


@dataclass(frozen=True)
class MeasureValuesPass(RewritePass):
    """Sets the `Facts` of values and the magnitudes of the `Signature`, and leaves `Samples` to confirm a plan on."""

    name: ClassVar[str] = "measure-values"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        program, materials, workspace = compilation.program, compilation.material_bindings, compilation.workspace
        ranges = Ranges(compilation)
        trials, signature = ranges.trials, ranges.trials.signature
        polynomials = [op for op in program.walk() if isinstance(op, PolynomialOp)]
        margins = {op.operands[0]: Guard(op.get("margin") / 2) for op in polynomials if op.get("margin") is not None}
        norms = probe(trials, [result.allowed - result.approximation for result in signature.results], margins).norms
        operands = {op.operands[0] for op in polynomials}
        for op in polynomials:
            floor = max(1 / _SLACK, len(material_of(op, materials)) ** 2 / _OVERSHOOT)
            norms[op.operands[0]] = max(norms[op.operands[0]], floor)
        values = encrypted_values(trials.block)
        typical = max((norms[value] * ranges.peak(value) for value in values if value in ranges.seen), default=0.0)
        for value in values:
            magnitude = 1.0 if value in operands else max(map(abs, ranges.bounds(value)))
            # A branch that no sample took counts as much as the most delicate value that one did.
            sensitivity = norms[value] if value in ranges.seen else typical / (magnitude or 1.0)
            set_facts(value, Facts(magnitude, sensitivity))
        rewriter.changed(len(values))

        assert trials.block.last_op is not None
        results = tuple(
            replace(result, magnitude=result.unit * max(map(abs, ranges.bounds(value))) + result.allowed)
            for value, result in zip(trials.block.last_op.operands, signature.results, strict=True)
        )
        workspace[Signature] = replace(signature, results=results)
        workspace[Samples] = _decisive_samples(trials, [op for op in polynomials if op.get("margin") is not None])
        kept = used_materials(program, materials)
        materials.clear()
        materials.update(kept)


def _decisive_samples(trials: Trials, steps: list[Op]) -> Samples:
    """The samples with the largest results, without those on which noise could tip a comparison."""
    margins = {op.operands[0]: op.get("margin") for op in steps}
    scores: dict[int, float] = {}
    for numbers in trials.pieces(2**23, _CANDIDATES):
        undecided = torch.zeros(len(numbers), dtype=torch.bool)

        def watch(value: SSAValue, tensor: Tensor, undecided: Tensor = undecided) -> Tensor:
            if value in margins:
                undecided |= (tensor.abs() < 2 * margins[value]).reshape(len(tensor), -1).any(1)
            return tensor

        pairs = zip(trials.run(numbers, watch), trials.signature.results, strict=True)
        sizes = torch.stack([(value / result.allowed).abs().flatten(1).amax(1) for value, result in pairs]).amax(0)
        scores |= dict(zip(numbers[~undecided].tolist(), sizes[~undecided].tolist(), strict=True))
    chosen = sorted(scores, key=scores.__getitem__, reverse=True)[:_SAMPLES]
    return Samples(tuple(tuple(samples[number] for samples in trials.request.samples) for number in chosen))
