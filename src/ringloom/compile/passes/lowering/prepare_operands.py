"""Binds the operands that have no data yet, from the keys and the resources that a caller supplies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ringloom.ckks import EvaluationKeys
from ringloom.ir import set_attribute
from ringloom.ir.dialects import core
from ringloom.ir.key_operands import key_of, single_key
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True, eq=False)
class PrepareOperandsPass(RewritePass):
    """Binds references to keys from `keys`, and other references from `resources`, by symbol. The rest stays unbound.

    A binding that exists stays. Only the key of another secret gives way, under a new symbol: the compilations that
    share the bindings keep theirs.
    """

    resources: Mapping[str, Any] | None = field(default=None, repr=False)
    keys: EvaluationKeys | None = None
    name: ClassVar[str] = "prepare-operands"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        renamed: dict[str, str] = {}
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
                bindings[symbol] = supplied or (self.resources or {})[symbol]
            else:
                rewriter.skip(op, f"nothing was supplied for {symbol!r}")
                continue
            rewriter.changed()
