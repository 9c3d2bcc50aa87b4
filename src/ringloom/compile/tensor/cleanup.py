"""Tidies a tensor-level program after a rewrite: what is unused, incomplete or held twice."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, Operation

from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.records import PREFIX
from ringloom.ir import Builder, Program, get_attribute, set_attribute, state_of
from ringloom.ir.dialects import core
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import erase, reconcile_types, replace
from ringloom.ir.types import MESSAGE, is_encrypted, retype
from ringloom.pipeline import Compilation

# The masks of single rows differ in few elements, so a fingerprint has to read this many to tell them apart.
_READ = 1024


def remove_dead_operations(block: Block, keeping: Collection[Operation] = ()) -> None:
    """Tensor-level operations have no effects, so whatever has only unused results can go."""
    for op in reversed(list(block.ops)):
        if op.results and op not in keeping and not any(result.uses for result in op.results):
            erase(op)
        else:
            for region in op.regions:
                remove_dead_operations(region.block)


def complete_operations(compilation: Compilation) -> None:
    """Lets a pass write arithmetic simply: with a number as a factor or term on either side, and with open types."""
    for op in list(compilation.program.walk()):
        if isinstance(op, core.Constant) and isinstance(number := core.literal_of(op), int | float):
            symbol = compilation.bind("constant", torch.tensor(number, dtype=torch.float64))
            replace(op, [Builder.before(op).material(symbol, MESSAGE.refine(shape=()))])
        elif not op.regions and (first := next(filter(is_encrypted, op.operands), None)) is not None:
            if isinstance(op, Op) and op.spec.commutative and not is_encrypted(op.operands[0]):
                op.operands = list(reversed(op.operands))
            for result in op.results:
                if is_encrypted(result) and "shape" not in state_of(result):
                    retype(result, first.type)
    reconcile_types(compilation.program)


def used_materials(program: Program, materials: Mapping[str, Any]) -> dict[str, Any]:
    """The materials that the program's operations name, by symbol."""
    symbols = (get_attribute(op, name) for op in program.walk() for name in ("symbol", "material"))
    return {symbol: materials[symbol] for symbol in symbols if symbol is not None}


def forget_unused_materials(compilation: Compilation) -> None:
    materials = compilation.material_bindings
    used = used_materials(compilation.program, materials)
    for symbol in [symbol for symbol in materials if symbol not in used and not symbol.startswith(PREFIX)]:
        del materials[symbol]


def share_equal_materials(compilation: Compilation) -> None:
    """Gives equal constants, maps and coefficients one symbol, by which value numbering knows them to be equal."""
    materials = compilation.material_bindings
    firsts = defaultdict[Hashable, list[str]](list)
    for op in compilation.program.walk():
        name = "symbol" if isinstance(op, core.MaterialRef) else "material"
        if isinstance(data := materials.get(symbol := get_attribute(op, name)), Tensor | LinearMap):
            alike = firsts[_fingerprint(data)]
            equals = data.equal if isinstance(data, Tensor) else data.equals
            if (first := next((each for each in alike if each == symbol or equals(materials[each])), None)) is None:
                alike.append(symbol)
            else:
                set_attribute(op, name, first)


def _fingerprint(data: Any) -> Hashable:
    """Equal for equal data. It reads only some elements of a large tensor, evenly spread."""
    if isinstance(data, Tensor):
        return data.shape, data.dtype, *data.flatten()[:: (data.numel() // _READ) | 1].tolist()
    if is_dataclass(data):
        data = tuple(getattr(data, field.name) for field in fields(data))
    return tuple(map(_fingerprint, data)) if isinstance(data, tuple) else data
