"""Relinearizes a sum once, in place of each of its terms."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.passes.ckks.sums import SumSinker
from ringloom.ir.dialects import ckks
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class LateRelinearizationPass(RewritePass):
    """Moves relinearizations behind sums. Run it after `late-rescale`, which brings them next to the sums."""

    name: ClassVar[str] = "late-relinearization"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        SumSinker(compilation, ckks.Relinearize).run(rewriter)
