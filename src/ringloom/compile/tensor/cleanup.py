"""Removes what a rewrite of a tensor-level program leaves unused."""

from collections.abc import Mapping
from typing import Any

from xdsl.ir import Block

from ringloom.ir import Program, get_attribute
from ringloom.ir.rewriting import erase


def remove_dead_operations(block: Block) -> None:
    """Tensor-level operations have no effects, so whatever has only unused results can go."""
    for op in reversed(list(block.ops)):
        if op.results and not any(result.uses for result in op.results):
            erase(op)
        else:
            for region in op.regions:
                remove_dead_operations(region.block)


def used_materials(program: Program, materials: Mapping[str, Any]) -> dict[str, Any]:
    symbols = (get_attribute(op, name) for op in program.walk() for name in ("symbol", "material"))
    return {symbol: materials[symbol] for symbol in symbols if symbol is not None}
