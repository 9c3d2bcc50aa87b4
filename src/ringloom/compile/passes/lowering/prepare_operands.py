"""Binds the operands that have no data yet, from the keys and the resources that a caller supplies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ringloom.backend.running.interface import argument_check
from ringloom.ckks import CkksConfig, CkksEngine, EvaluationKeys
from ringloom.ckks.values import Value
from ringloom.ir import set_attribute, state_of, value_role
from ringloom.ir.analysis.state import config_in
from ringloom.ir.dialects import core
from ringloom.ir.key_operands import key_of, single_key
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import InputError


@dataclass(frozen=True, eq=False)
class PrepareOperandsPass(RewritePass):
    """Binds references to keys from `keys`, and other references from `resources`, by symbol. The rest stays unbound.

    The type of a reference describes its material: data must fit it, and clear values are encoded for a plaintext.
    A binding that exists stays. Only the key of another secret gives way, under a new symbol: the compilations that
    share the bindings keep theirs.
    """

    resources: Mapping[str, Any] | None = field(default=None, repr=False)
    keys: EvaluationKeys | None = None
    name: ClassVar[str] = "prepare-operands"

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
