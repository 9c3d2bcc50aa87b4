"""Rescales a sum once, in place of each of its terms."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.passes.ckks.sums import SumSinker
from ringloom.ir.dialects import ckks
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class LateRescalePass(RewritePass):
    """Moves unconditional rescales behind sums, differences, negations and added messages."""

    name: ClassVar[str] = "late-rescale"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        SumSinker(compilation, ckks.Rescale).run(rewriter)
