"""Frees the encoding of a message from its ciphertext, so that it can be shared, hoisted and done ahead."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.compile.passes.ckks.plaintext_preparation import PREPARATIONS
from ringloom.ir import Builder
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.dialects import ckks
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.rewriting import leaf_operations
from ringloom.ir.types import OPEN
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class LowerMessagePreparationPass(RewritePass):
    """Turns each preparation whose depth and scale are known into `ckks.encode`."""

    name: ClassVar[str] = "lower-message-preparation"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates(config_in(compilation.workspace)).solve(compilation.program)
        for op in leaf_operations(compilation.program):
            if not isinstance(op, PREPARATIONS) or is_pinned(op):
                continue
            if problems := op.spec.problems(op):
                rewriter.skip(op, problems[0])
            elif op.get("source_role") == "plaintext":
                rewriter.replace(op, op.operands[0])
            elif "depth" in (state := states.get(op.result, OPEN)) and "scale" in state:
                facts = {"depth": state["depth"], "scale": float(state["scale"]), "broadcast": True}
                encoding = Builder.before(op).create(ckks.Encode, op.operands[:1], op.result_types, facts)
                rewriter.replace(op, encoding.result)
            else:
                rewriter.skip(op, "it awaits the depth and the scale of its ciphertext")
