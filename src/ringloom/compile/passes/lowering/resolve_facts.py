"""Writes into the program what its bound data and its keys already tell."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ringloom.ckks import CkksConfig, EvaluationKeys
from ringloom.ckks.values import Value
from ringloom.ir import value_role
from ringloom.ir.analysis.state import config_in
from ringloom.ir.ckks_state import state_facts
from ringloom.ir.dialects import core
from ringloom.ir.rewriting import open_operations
from ringloom.ir.types import refine
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import KeyMismatchError


@dataclass(frozen=True)
class ResolveTensorFactsPass(RewritePass):
    """Gives each reference the shape and dtype of its tensor, or the state of its plaintext or ciphertext.

    `keys` become the workspace's `evaluation_keys`, and so give it a configuration if it has none.
    """

    keys: EvaluationKeys | None = None
    name: ClassVar[str] = "resolve-tensor-facts"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        if self.keys is not None:
            if (config := config_in(compilation.workspace)) not in (None, self.keys.config):
                raise KeyMismatchError(f"The keys are for {self.keys.config}, but the program is for {config}.")
            compilation.workspace.update({CkksConfig: self.keys.config, "evaluation_keys": self.keys})
        for op in open_operations(compilation.program):
            if not isinstance(op, core.MaterialRef) or op.spec.problems(op) or not (role := value_role(op.result)):
                continue
            data, before = compilation.material_bindings.get(op.get("symbol")), op.result.type
            if isinstance(data, torch.Tensor) and role == "message":
                refine(op.result, shape=tuple(data.shape), dtype=str(data.dtype).removeprefix("torch."))
            elif isinstance(data, Value) and op.get("kind") != "encoded":
                refine(op.result, **state_facts(data.state))
            (rewriter.kept if op.result.type == before else rewriter.changed)()
