"""Merges consecutive linear maps, and folds multiplications by constants, such as batch norm, into them."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.tensor.scaling.merging import merge_linear_maps
from ringloom.compile.tensor.scaling.patchwork import join_pieces
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class MergeLinearMapsPass(RewritePass):
    """Merges consecutive linear maps, such as a convolution and a batch norm, into one.

    A merge saves a level. It is made unless it multiplies the number of entries by more than `growth`.
    """

    name: ClassVar[str] = "merge-linear-maps"
    growth: float = 1.5

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        rewriter.changed(merge_linear_maps(compilation, self.growth, final=False))
        if joined := join_pieces(compilation.program.function().body.block, compilation.material_bindings):
            rewriter.changed(joined + merge_linear_maps(compilation, self.growth, final=False))
