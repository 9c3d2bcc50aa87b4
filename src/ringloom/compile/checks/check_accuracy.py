"""The pass that holds a planned program to the user's own function."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.checks.checking import check_circuit
from ringloom.compile.tensor import records
from ringloom.pipeline import Compilation, PassResult


@dataclass(frozen=True)
class CheckAccuracyPass:
    """Simulates the plan with noise on every sample, and records its accuracy or raises `PlanningError`."""

    name: ClassVar[str] = "check-accuracy"

    def run(self, compilation: Compilation, /) -> PassResult:
        records.write(compilation, accuracy := check_circuit(compilation))
        note = f"noise takes {accuracy.share:.0%} of what approximation leaves of the tolerance"
        return PassResult.unchanged(compilation.program, matched=1, diagnostics=(note,))
