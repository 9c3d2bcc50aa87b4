"""Runs a planned program on clear vectors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.backend.context import ExecutionContext
from ringloom.ckks import CkksConfig
from ringloom.ckks.clear import ClearEvaluator, ClearValue
from ringloom.ckks.layout import Floats, Layout
from ringloom.ckks.state import fresh
from ringloom.ir import state_of
from ringloom.pipeline import Compilation


class ExactEvaluator(ClearEvaluator):
    """Without noise, and with bootstraps that change nothing, so that their whole error shows against it."""

    def __init__(self, config: CkksConfig) -> None:
        super().__init__(config, noisy=False)

    def bootstrap(self, x: ClearValue, bound: float = 1.0, *, depth: int = 0, **_: Any) -> ClearValue:
        return ClearValue(fresh(self.config, depth), x.slots)

    def bootstrap_pair(self, a: ClearValue, b: ClearValue, bound: float = 1.0, **options: Any) -> list[ClearValue]:
        return [self.bootstrap(x, **options) for x in (a, b)]


class Simulator:
    """Takes and gives whole tensors in the program's units. An input's layout is None where it is public."""

    def __init__(
        self,
        compilation: Compilation,
        evaluator: ClearEvaluator,
        inputs: Sequence[Layout | None],
        results: Sequence[Layout],
    ) -> None:
        program, workspace = compilation.program, {**compilation.workspace, "engine": evaluator}
        self._evaluator, self._inputs, self._results = evaluator, inputs, results
        self._arguments = program.function().args
        self._run = ExecutionContext(program, workspace, materials=compilation.material_bindings).prepare_function(
            "main"
        )

    def steps(
        self, inputs: Sequence[Tensor], feedback: Mapping[int, int], steps: int, draws: int = 1
    ) -> Iterator[list[Floats]]:
        """The results of each of several calls in a row, each [draws, *shape]: one entry for each draw of the noise."""
        parts = self._encrypt(inputs, draws)
        for _ in range(steps):
            with np.errstate(all="ignore"):
                flat = iter(self._run(*(part for each in parts for part in each)))
            results = [[next(flat) for _ in range(layout.count)] for layout in self._results]
            for output, position in feedback.items():
                parts[position] = results[output]
            yield [
                layout.unpack(np.stack([x.slots.real for x in each], axis=-2))
                for layout, each in zip(self._results, results, strict=True)
            ]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Floats]:
        return [result[0] for result in next(self.steps(inputs, {}, 1))]

    def _encrypt(self, inputs: Sequence[Tensor], draws: int) -> list[list[Any]]:
        """With the noise of the public key, which is the larger."""
        parts: list[list[Any]] = []
        for x, layout in zip(inputs, self._inputs, strict=True):
            if layout is None:
                parts.append([x.to(torch.float64)])
                continue
            depth = state_of(self._arguments[sum(map(len, parts))])["depth"]
            rows = layout.pack(x.numpy(), self._evaluator.config.slots)
            parts.append([self._evaluator.encrypt(np.tile(row, (draws, 1)), depth=depth, public=True) for row in rows])
        return parts
