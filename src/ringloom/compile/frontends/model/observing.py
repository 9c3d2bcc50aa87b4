"""Runs as much of a newly captured program on the samples as some of its values need."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.analysis.runs import Load
from ringloom.pipeline import Compilation


def observe(
    compilation: Compilation,
    values: Collection[SSAValue],
    samples: Sequence[Tensor],
    keep: Callable[[Tensor], Tensor],
) -> dict[SSAValue, Tensor]:
    """What `keep` makes of each value that the samples reach, joined along the axis of the samples."""
    evaluator = Evaluator(compilation.program, compilation.material_bindings)
    steps, needed = list(evaluator.block.ops), {value.owner for value in values}
    for op in reversed(steps):
        needed.update(x.owner for x in op.operands if op in needed)
    # What a loop or a branch reads is not among its operands.
    skipped: list[Operation] = [] if any(op.regions for op in steps) else [op for op in steps if op not in needed]
    stand_ins: dict[Operation, Any] = {op: lambda *_, op=op: [None] * len(op.results) for op in skipped}
    found: dict[SSAValue, list[Tensor]] = {}

    def watch(value: SSAValue, x: Tensor) -> Tensor:
        if value in values:
            found.setdefault(value, []).append(keep(x))
        return x

    size = Load.of(evaluator.block).samples()
    for start in range(0, len(samples[0]), size):
        evaluator.run([x[start : start + size].double() for x in samples], watch, stand_ins)
    return {value: torch.cat(parts) for value, parts in found.items()}
