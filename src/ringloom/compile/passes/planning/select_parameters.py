"""The pass that chooses the parameters, and packs the program for them."""

import math
from dataclasses import dataclass
from typing import ClassVar

from ringloom.ckks import CkksConfig
from ringloom.compile.planning.problem import require_workspace
from ringloom.compile.planning.search import Search
from ringloom.pipeline import Compilation, DecisionRecord, PassResult, PassStats

PARAMETERS = "parameters"


@dataclass(frozen=True)
class SelectParametersPass:
    """Packs a tensor program for each ring that may hold it, and keeps the one that is fastest within the tolerance.

    It obeys the workspace's `PlanRequest`, and leaves a logical program, its `Packing` and the `CkksConfig`.
    """

    name: ClassVar[str] = "select-parameters"

    def run(self, compilation: Compilation, /) -> PassResult:
        require_workspace(compilation, self.name)
        options = Search(compilation).run()
        chosen = options[0].compilation
        compilation.workspace.update(chosen.workspace)
        compilation.workspace[CkksConfig] = options[0].config
        compilation.material_bindings.update(chosen.material_bindings)
        first, *others = options
        least = first.levels.placement.seconds or math.inf
        weighed = (f"{option}: {option.levels.placement.seconds / least:.2f} times as long" for option in others)
        decision = DecisionRecord(PARAMETERS, str(first), (str(first), *weighed), "the least estimated time")
        layouts = (each for report in chosen.reports for each in report.decisions)
        return PassResult(chosen.program, PassStats(matched=1, transformed=1), decisions=(decision, *layouts))
