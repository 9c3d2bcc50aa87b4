"""Expands a packed program with depths into CKKS operations, with one value for each ciphertext."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ringloom.ckks import CkksConfig, State
from ringloom.ckks.layout import Floats
from ringloom.compile.analysis.depths import encrypted_operands
from ringloom.compile.checks.guard import EVIDENCE
from ringloom.compile.packing.lowerings import Recipes, has_recipe
from ringloom.compile.packing.recipe import Spread, shortest
from ringloom.compile.planning.assignment import depth_of
from ringloom.compile.planning.emit import ProgramWriter, type_of
from ringloom.compile.planning.replay import Lazy, Replay
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import constant_of
from ringloom.compile.tensor.values import EXTENT, MAGNITUDE, SENSITIVITY, layout_of
from ringloom.ir import Builder, get_attribute
from ringloom.ir.dialects import ckks, logical, packed
from ringloom.ir.types import MESSAGE, is_encrypted
from ringloom.pipeline import Compilation


def expand(compilation: Compilation, solved: func.FuncOp, recipes: Recipes, config: CkksConfig) -> None:
    """Gives the entry function a new body, from that of its `solved` copy."""
    function = compilation.program.function()
    old, new = function.body.block, _Expansion(compilation, recipes, config).block(solved.body.block)
    function.body.erase_block(old, safe_erase=False)
    function.body.add_block(new)
    function.arg_attrs, function.attributes = None, _without_facts(function)
    function.update_function_type()
    remove_dead_operations(new)


def _without_facts(op: Operation) -> dict[str, Attribute]:
    return {
        name: each
        for name, each in op.attributes.items()
        if not name.startswith((MAGNITUDE, SENSITIVITY, EXTENT, EVIDENCE))
    }


_Ciphertext = Lazy[SSAValue]


class _Expansion(Replay[SSAValue]):
    def __init__(self, compilation: Compilation, recipes: Recipes, config: CkksConfig) -> None:
        self._writer = ProgramWriter(config, compilation)
        super().__init__(self._writer)
        self._recipes = recipes
        self._shared = [op for op in recipes if isinstance(op, logical.Bootstrap) and "site" in op.attributes]
        self._restored: dict[_Ciphertext, _Ciphertext] = {}
        self._ciphertexts: dict[SSAValue, list[_Ciphertext]] = {}
        self._public: dict[SSAValue, SSAValue] = {}
        self._spread: dict[SSAValue, Sequence[SSAValue] | Floats] = {}

    def block(self, old: Block) -> Block:
        new = Block(arg_types=self._types(old.args))
        self._bind(old.args, new.args)
        for op in old.ops:
            self._builder = self._writer.builder = Builder(new, location=op.location)
            if not has_recipe(op):
                self._copy(op, self._builder)
                continue
            result, self._layout = op.results[0], layout_of(op.results[0])
            parts = self._bootstrap(op) if isinstance(op, logical.Bootstrap) else self._follow(op)
            if len({use.operation for use in result.uses}) > 1 or len(set(parts)) < len(parts):
                for x in parts:
                    x.shared = True
            self._ciphertexts[result] = parts
        return new

    def _types(self, values: Sequence[SSAValue]) -> list[Attribute]:
        return [
            kind
            for value in values
            for kind in (
                [self._type(depth_of(value))] * layout_of(value).count if is_encrypted(value) else [value.type]
            )
        ]

    def _type(self, depth: int) -> Attribute:
        return type_of(State(depth, self._config.scale_at(depth)))

    def _bind(self, old: Sequence[SSAValue], new: Sequence[SSAValue]) -> None:
        rest = iter(new)
        for value in old:
            parts = [next(rest) for _ in range(layout_of(value).count if is_encrypted(value) else 1)]
            for part in parts:
                part.name_hint = value.name_hint
            if is_encrypted(value):
                self._ciphertexts[value] = list(map(_Ciphertext, parts))
            else:
                self._public[value] = parts[0]

    def _copy(self, op: Operation, builder: Builder) -> None:
        """A public operation, or a loop, branch or terminator with its packed tensors expanded."""
        operands = [
            part
            for x in op.operands
            for part in (
                [self._at(c, depth_of(x)) for c in self._ciphertexts[x]] if is_encrypted(x) else [self._public[x]]
            )
        ]
        regions = [Region([self.block(block) for block in region.blocks]) for region in op.regions]
        types, attributes = self._types(op.results), _without_facts(op)
        copy = type(op).create(
            operands=operands, result_types=types, attributes=attributes, properties=op.properties, regions=regions
        )
        self._bind(op.results, builder.insert(copy).results)

    def _follow(self, op: Operation) -> list[_Ciphertext]:
        recipe, self._spread = self._recipes[op], {}
        operands = [self._ciphertexts[operand] for operand in encrypted_operands(op)]
        return self.follow(recipe, operands, depth_of(op.results[0]) - recipe.levels)

    def _bootstrap(self, op: Operation) -> list[_Ciphertext]:
        """Ciphertexts go in pairs. The first operation of a site restores those of the second as well."""
        site, depth = get_attribute(op, "site"), depth_of(op.results[0])
        both = [op] if site is None else [each for each in self._shared if get_attribute(each, "site") == site]
        if op is both[0]:
            distinct = list(dict.fromkeys(x for each in both for x in self._ciphertexts[each.operands[0]]))
            attributes = {name: get_attribute(op, name) for name in ("bound", "slots")} | ckks.stated_variant(op)
            for start in range(0, len(distinct), 2):
                xs = distinct[start : start + 2]
                operands = [self._settled(x) for x in xs]
                if len({operand.type for operand in operands}) > 1:
                    operands = [self._at(x, max(map(depth_of, operands))) for x in xs]
                types = [self._type(depth)] * len(xs)
                new = self._builder.create(
                    ckks.Bootstrap, operands, types, {**attributes, "depth": depth, "real": True}
                )
                self._restored.update(zip(xs, map(Lazy, new.results), strict=True))
        return [self._restored[x] for x in self._ciphertexts[op.operands[0]]]

    def _slots_of(self, public: Spread) -> SSAValue | Floats | float:
        value, layout = public.value, self._layout
        if value not in self._spread:
            if (constant := constant_of(value, self._recipes.materials)) is not None:
                self._spread[value] = layout.pack(np.broadcast_to(constant.double().numpy(), layout.shape))
            else:
                types, attributes = [MESSAGE] * layout.count, {"layout": packed.layout_text(layout)}
                self._spread[value] = self._builder.create(
                    packed.Pack, [self._public[value]], types, attributes
                ).results
        slots = self._spread[value][public.number]
        return slots if isinstance(slots, SSAValue) else shortest(slots)
