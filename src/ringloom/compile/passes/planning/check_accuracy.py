"""The pass that holds a planned program to its tolerance."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.ckks import CkksConfig
from ringloom.compile.planning.accuracy import Accuracy, estimate_accuracy, missed_tolerance
from ringloom.compile.planning.problem import Profile, plan_request, require_workspace
from ringloom.pipeline import Compilation, PassResult


@dataclass(frozen=True)
class CheckAccuracyPass:
    """Simulates a CKKS program with noise, and leaves its `Accuracy` in the workspace or raises `PlanningError`."""

    name: ClassVar[str] = "check-accuracy"

    def run(self, compilation: Compilation, /) -> PassResult:
        require_workspace(compilation, self.name, CkksConfig, Profile)
        accuracy = compilation.workspace[Accuracy] = estimate_accuracy(compilation)
        if not accuracy.share <= 1:
            earlier = plan_request(compilation).bounds is not None
            way = "build without interface= and make new keys" if earlier else "use a larger scale in config="
            advice = f"Allow more with tolerance= or atol=, or {way}."
            raise missed_tolerance(accuracy, compilation.workspace[CkksConfig], advice)
        note = f"noise takes {accuracy.share:.0%} of what approximation leaves of the tolerance"
        return PassResult.unchanged(compilation.program, matched=1, diagnostics=(note,))
