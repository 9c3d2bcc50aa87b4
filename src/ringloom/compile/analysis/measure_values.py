"""The pass that records how large every encrypted value gets, and how much noise in it matters."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.analysis.measuring import measure_values
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class MeasureValuesPass(RewritePass):
    """Records for each value its magnitude, and its sensitivity: how far an error in it moves the results.

    It also sets the magnitudes of the results in the signature.
    """

    name: ClassVar[str] = "measure-values"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        rewriter.changed(measure_values(compilation))
