"""The operands that come from outside a program: their facts, the references to keys, and their data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ringloom.backend.running.interface import argument_check
from ringloom.ckks import CkksConfig, CkksEngine, EvaluationKeys
from ringloom.ckks.values import Value
from ringloom.ir import Builder, set_attribute, state_of, value_role
from ringloom.ir.analysis.state import config_in
from ringloom.ir.blocks import executed_operations
from ringloom.ir.ckks_state import state_facts
from ringloom.ir.dialects import ckks, core
from ringloom.ir.key_operands import KEYED, emit_key, key_names, key_of, single_key
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import open_operations
from ringloom.ir.types import refine
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import InputError, KeyMismatchError


@dataclass(frozen=True)
class ResolveTensorFactsPass(RewritePass):
    """Gives each reference the shape and dtype of its tensor, or the state of its plaintext or ciphertext.

    `keys` become the workspace's `evaluation_keys`, and so give it a configuration if it has none.
    """

    keys: EvaluationKeys | None = None
    name = "resolve-tensor-facts"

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


@dataclass(frozen=True)
class ResolveKeyOperandsPass(RewritePass):
    """Gives each rotation and conjugation a reference to its key, whether or not that is bound yet.

    So does a relinearization of a value that is known to have three components.
    """

    name = "resolve-key-operands"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = config_in(compilation.workspace)
        for op in executed_operations(compilation.program):
            if not isinstance(op, KEYED) or op.spec.problems(op):
                continue
            if config is None:
                rewriter.skip(op, "it awaits a configuration: set workspace[CkksConfig]")
            elif len(op.operands) > 1 or not (names := key_names(op, config)) or _may_need_none(op):
                rewriter.kept()
            else:
                op.operands = [op.operands[0], *(emit_key(Builder.before(op), name).result for name in names)]
                rewriter.changed()


def _may_need_none(op: Op) -> bool:
    return isinstance(op, ckks.Relinearize) and state_of(op.operands[0]).get("components") is None


@dataclass(frozen=True, eq=False)
class PrepareOperandsPass(RewritePass):
    """Binds references to keys from `keys`, and other references from `resources`, by symbol. The rest stays unbound.

    The type of a reference describes its material: data must fit it, and clear values are encoded for a plaintext.
    A binding that exists stays. Only the key of another secret gives way, under a new symbol: the compilations that
    share the bindings keep theirs.
    """

    resources: Mapping[str, Any] | None = field(default=None, repr=False)
    keys: EvaluationKeys | None = None
    name = "prepare-operands"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        renamed: dict[str, str] = {}
        config = config_in(compilation.workspace)
        for op in compilation.program.walk():
            if not isinstance(op, core.MaterialRef | core.ResourceRef) or op.spec.problems(op):
                continue
            symbol, name = op.get("symbol"), key_of(op)
            is_material = isinstance(op, core.MaterialRef)
            bindings = (
                compilation.material_bindings if is_material else compilation.workspace.setdefault("resources", {})
            )
            supplied = None if name is None else single_key(self.keys, name)
            if symbol in bindings:
                if supplied is None or getattr(bindings[symbol], "key_id", None) == supplied.key_id:
                    rewriter.kept()
                    continue
                if symbol not in renamed:
                    renamed[symbol] = compilation.bind(symbol, supplied)
                set_attribute(op, "symbol", renamed[symbol])
            elif supplied is not None or symbol in (self.resources or ()):
                bindings[symbol] = supplied or _as_described(op, (self.resources or {})[symbol], config)
            else:
                rewriter.skip(op, f"nothing was supplied for {symbol!r}")
                continue
            rewriter.changed()


def _as_described(op: Op, data: Any, config: CkksConfig | None) -> Any:
    facts = state_of(op.result)
    role = value_role(op.result)
    name = f"The material {op.get('symbol')!r}"
    if role is None or op.get("kind") == "encoded":
        return data
    if role == "plaintext" and not isinstance(data, Value):
        if config is None or "depth" not in facts:
            raise InputError(f"{name} needs a Plaintext, or else a depth in its type and workspace[CkksConfig].")
        data = CkksEngine(config).encode(data, depth=facts["depth"], scale=facts.get("scale"))
    if role == "message" and "shape" in facts and (shape := tuple(np.shape(data))) != facts["shape"]:
        raise InputError(f"{name} has the shape {shape}, but the program declares {facts['shape']}.")
    return argument_check(name, op.result, config)(data)
