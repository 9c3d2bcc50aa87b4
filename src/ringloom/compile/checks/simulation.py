"""Runs a program of CKKS operations on clear vectors, slot by slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.backend.running.context import ExecutionContext
from ringloom.ckks import CkksConfig
from ringloom.ckks.encoding import Slots
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.layout import Floats, Layout
from ringloom.ir import state_of
from ringloom.pipeline import Compilation


class MagnifyingEvaluator(ClearEvaluator):
    """With `gain` times the noise, for noise that is too small to show in a float64."""

    def __init__(self, config: CkksConfig, gain: float, period: int | None = None) -> None:
        super().__init__(config, period=period)
        self._gain = gain

    def _perturbed(self, slots: Slots, deviation: float | Slots, laplace: bool = True) -> Slots:
        return super()._perturbed(slots, deviation * self._gain, laplace)


class SlotSimulator:
    """Takes and gives whole tensors in the program's units. An input's layout is None where it is public."""

    def __init__(
        self,
        compilation: Compilation,
        evaluator: ClearEvaluator,
        inputs: Sequence[Layout | None],
        results: Sequence[Layout | None],
    ) -> None:
        program, workspace = compilation.program, {**compilation.workspace, "engine": evaluator}
        self._evaluator, self._inputs, self._results = evaluator, inputs, list(filter(None, results))
        self._arguments = program.function().args
        context = ExecutionContext(program, workspace, materials=compilation.material_bindings)
        self._run = context.prepare_function("main")

    def __call__(self, inputs: Sequence[Tensor], draws: int = 1) -> list[Floats]:
        """Each result as [draws, *shape], with one entry for each draw of the noise."""
        return [layout.unpack(each) for layout, each in zip(self._results, self.slots(inputs, draws), strict=True)]

    def slots(self, inputs: Sequence[Tensor], draws: int = 1) -> list[Floats]:
        """Each result as [draws, ciphertexts, slots], the unused ones included."""
        with np.errstate(all="ignore"):
            flat = iter(self._run(*self._encrypt(inputs, draws)))
        return [np.stack([next(flat).slots.real for _ in range(layout.count)], axis=-2) for layout in self._results]

    def _encrypt(self, inputs: Sequence[Tensor], draws: int) -> list[Any]:
        """With the noise of the public key, which is the larger."""
        parts: list[Any] = []
        for x, layout in zip(inputs, self._inputs, strict=True):
            if layout is None:
                parts.append(x.to(torch.float64))
                continue
            depth, rows = state_of(self._arguments[len(parts)])["depth"], layout.pack(x.numpy(), self._evaluator.period)
            parts += [self._evaluator.encrypt(np.tile(row, (draws, 1)), depth=depth, public=True) for row in rows]
        return parts
