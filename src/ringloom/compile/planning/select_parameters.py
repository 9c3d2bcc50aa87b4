"""The pass that chooses the parameters."""

import math
from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.packing.pack import Packing, PackPass
from ringloom.compile.planning.choice import Choice
from ringloom.compile.planning.search import Search, set_parameters
from ringloom.compile.tensor import records
from ringloom.pipeline import Compilation, DecisionRecord, Pass, PassResult, PassStats

PARAMETERS = "parameters"


@dataclass(frozen=True)
class SelectParametersPass:
    """Tries each ring that may hold a tensor program, and records the cheapest parameters within the tolerance.

    `stages` are the passes with which it tries them: those that stand between it and "assign-levels". The first runs
    once for each ring, and any others for each set of parameters.
    """

    name: ClassVar[str] = "select-parameters"
    stages: tuple[Pass, ...] = (PackPass(),)

    def run(self, compilation: Compilation, /) -> PassResult:
        choice, (first, *others) = Search(compilation, self.stages).run()
        set_parameters(compilation, choice.config)
        records.write(compilation, choice.aim)
        compilation.workspace.update({Choice: choice, Packing: choice.packing})
        least = first.price.seconds or math.inf
        weighed = (
            f"{each}: {each.price.seconds / least:.2f} times as long, "
            f"{each.price.key_bytes / first.price.key_bytes:.2f} times the keys"
            for each in others
        )
        decision = DecisionRecord(
            PARAMETERS, str(first), (str(first), *weighed), "the least price of time, memory and keys"
        )
        return PassResult(compilation.program, PassStats(matched=1, transformed=1), decisions=(decision,))
