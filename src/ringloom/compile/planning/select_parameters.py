"""The pass that chooses the parameters."""

import math
from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.packing.pack import Layouts, PackPass
from ringloom.compile.planning.search import Search, set_parameters
from ringloom.pipeline import Compilation, DecisionRecord, Pass, PassResult, PassStats

PARAMETERS = "parameters"


@dataclass(frozen=True)
class SelectParametersPass:
    """Tries each ring that may hold a tensor program, and records the parameters that are fastest within the tolerance.

    `stages` are the passes with which it tries them: those that stand between it and "assign-levels". The first runs
    once for each ring, and any others for each set of parameters.
    """

    name: ClassVar[str] = "select-parameters"
    stages: tuple[Pass, ...] = (PackPass(),)

    def run(self, compilation: Compilation, /) -> PassResult:
        compilation.workspace.setdefault(Layouts, Layouts())
        first, *others = Search(compilation, self.stages).run()
        set_parameters(compilation, first.config)
        least = first.levels.placement.seconds or math.inf
        weighed = (f"{option}: {option.levels.placement.seconds / least:.2f} times as long" for option in others)
        decision = DecisionRecord(PARAMETERS, str(first), (str(first), *weighed), "the least estimated time")
        return PassResult(compilation.program, PassStats(matched=1, transformed=1), decisions=(decision,))
