"""Rescales each product."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.passes.ckks.obligations import RESCALE, debtors, follow, forget_states
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.dialects import ckks
from ringloom.ir.types import OPEN
from ringloom.pipeline import Compilation, RewritePass, Rewriter

_AT_A_LEVELS_SCALE = (ckks.PREPARE["multiply", "message"], ckks.PREPARE["multiply", "static"])


@dataclass(frozen=True)
class InsertRescalePass(RewritePass):
    """Follows a product, or its relinearization, with `rescale` if it owes one or if none comes later.

    The rescale after a plaintext whose scale is known only at run time is conditional on that scale.
    """

    name: ClassVar[str] = "insert-rescale"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates().solve(compilation.program)
        products = debtors(
            compilation.program, RESCALE, (ckks.Multiply, ckks.MultiplyPlaintext), ckks.Rescale, rewriter
        )
        for product in products:
            value, factor = product.result, product.operands[1]
            if isinstance(user := value.get_user_of_unique_use(), ckks.Relinearize) and len(user.results) == 1:
                value = user.result
            scale = states.get(factor, OPEN).get("scale")
            if isinstance(product, ckks.MultiplyPlaintext) and scale == 1:
                rewriter.kept()
                continue
            if isinstance(product, ckks.Multiply) or scale is not None or isinstance(factor.owner, _AT_A_LEVELS_SCALE):
                follow(value, ckks.Rescale, "rescaled", condition="always")
            else:
                follow(value, ckks.Rescale, "rescaled", factor, condition="plaintext_scale_not_one")
            rewriter.changed()
        if products:
            forget_states(compilation.program)
