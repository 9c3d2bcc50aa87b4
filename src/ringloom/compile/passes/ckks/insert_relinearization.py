"""Relinearizes each product of two ciphertexts."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.passes.ckks.obligations import RELINEARIZATION, debtors, follow, forget_states
from ringloom.ir.dialects import ckks
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class InsertRelinearizationPass(RewritePass):
    """Puts `relinearize` after each product that is marked as owing one, or that reaches another product without."""

    name: ClassVar[str] = "insert-relinearization"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        products = debtors(compilation.program, RELINEARIZATION, (ckks.Multiply,), ckks.Relinearize, rewriter)
        for product in products:
            follow(product.result, ckks.Relinearize, "relinearized")
            rewriter.changed()
        if products:
            forget_states(compilation.program)
