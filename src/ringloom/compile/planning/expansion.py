"""Expands a packed program with depths into CKKS operations, with one value for each ciphertext.

Every value that rests at depth d has that depth's own scale S[d], where S[d + 1] = S[d]² / (the primes of depth d).
So any two values of one depth add, and their product rescales to the next depth's scale. A product stays *pending*,
at S[d]² and perhaps with three components, through the sums that alone use it: they pay for one rescale in all.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ringloom.ckks.layout import Floats
from ringloom.compile.analysis.depths import encrypted_operands
from ringloom.compile.checks.guard import EVIDENCE
from ringloom.compile.packing.lowerings import Recipes, has_recipe
from ringloom.compile.packing.recipe import Part, Public, Spread, Step, shortest
from ringloom.compile.passes.ckks.lower_logical import ckks_form
from ringloom.compile.planning.assignment import depth_of
from ringloom.compile.planning.costs import Costs
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import constant_of
from ringloom.compile.tensor.values import EXTENT, MAGNITUDE, SENSITIVITY, facts_of, layout_of
from ringloom.ir import Builder, state_of
from ringloom.ir.attributes import PlainData
from ringloom.ir.dialects import ckks, logical, packed
from ringloom.ir.types import ENCRYPTED, MESSAGE, PLAINTEXT, is_encrypted
from ringloom.pipeline import Compilation


def expand(compilation: Compilation, recipes: Recipes, costs: Costs) -> None:
    """Gives the entry function a new body."""
    function = compilation.program.function()
    old = function.body.block
    new = _Expansion(compilation, recipes, costs).block(old)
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


@dataclass(eq=False)
class _Ciphertext:
    """A pending one that is `shared` has users that would each have to rescale it, so it is rescaled once for all."""

    value: SSAValue
    pending: bool = False
    shared: bool = False


class _Expansion:
    def __init__(self, compilation: Compilation, recipes: Recipes, costs: Costs) -> None:
        self._compilation, self._recipes, self._costs, self._config = compilation, recipes, costs, costs.config
        self._ciphertexts: dict[SSAValue, list[_Ciphertext]] = {}
        self._public: dict[SSAValue, SSAValue] = {}
        self._dropped: dict[tuple[SSAValue, int, float], SSAValue] = {}
        self._symbols: dict[object, str] = {}
        self._spread: dict[SSAValue, Sequence[SSAValue] | Floats] = {}

    @property
    def _rules(self) -> dict[type, Callable[[Step, list[_Ciphertext], int], Sequence[_Ciphertext]]]:
        return {
            logical.Add: self._sum,
            logical.Subtract: self._sum,
            logical.Negate: self._sum,
            logical.Multiply: self._multiply,
            logical.Rotate: self._rotate,
            logical.BlockTransform: self._transform,
            logical.Polynomial: self._polynomial,
        }

    def block(self, old: Block) -> Block:
        new = Block(arg_types=self._types(old.args))
        self._bind(old.args, new.args)
        for op in old.ops:
            self._builder = Builder(new, location=op.location)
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

    def _type(self, depth: int, scale: float | None = None, components: int = 2) -> Attribute:
        return ENCRYPTED.refine(depth=depth, scale=scale or self._config.scale_at(depth), components=components)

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
        entry = depth_of(op.results[0]) - recipe.levels
        known: dict[Part, _Ciphertext] = {}
        for parts, operand in zip(recipe.inputs, encrypted_operands(op), strict=True):
            known.update(zip(parts, self._ciphertexts[operand], strict=True))
        users = Counter([*(part for step in recipe.steps for part in set(step.operands)), *set(recipe.outputs)])
        for part, x in known.items():
            x.shared |= users[part] > 1
        for step in recipe.steps:
            results = self._rules[step.kind](step, [known[part] for part in step.operands], entry + step.level)
            for part, x in zip(step.results, results, strict=True):
                known[part], x.shared = x, users[part] > 1
        return [known[part] for part in recipe.outputs]

    def _bootstrap(self, op: Operation) -> list[_Ciphertext]:
        """Two ciphertexts go together where that is cheaper."""
        depth, period, given = depth_of(op.results[0]), self._layout.period, self._ciphertexts[op.operands[0]]
        attributes = {"bound": facts_of(op.results[0]).magnitude or 1.0, "depth": depth, "slots": period, "real": True}
        distinct, size = list(dict.fromkeys(given)), 2 if self._costs.pairs(period, depth) else 1
        restored: dict[_Ciphertext, _Ciphertext] = {}
        for start in range(0, len(distinct), size):
            xs = distinct[start : start + size]
            operands = [self._settled(x) for x in xs]
            if len({operand.type for operand in operands}) > 1:
                operands = [self._at(x, max(map(depth_of, operands))) for x in xs]
            results = self._builder.create(ckks.Bootstrap, operands, [self._type(depth)] * len(xs), attributes).results
            restored.update(zip(xs, map(_Ciphertext, results), strict=True))
        return [restored[x] for x in given]

    # Operands

    def _beside(self, value: SSAValue) -> Builder:
        """Builds in the value's own block, so that what is done to it there serves every user, and once for a loop."""
        if isinstance(value.owner, Block):
            return Builder(value.owner, location=self._builder.location)
        assert value.owner.parent is not None
        return Builder(value.owner.parent, location=value.owner.location)

    def _settled(self, x: _Ciphertext) -> SSAValue:
        if x.pending:
            builder, value, state = self._beside(x.value), x.value, state_of(x.value)
            if state["components"] == 3:
                value = builder.emit(ckks.Relinearize, value, type=self._type(state["depth"], state["scale"]))
            x.value = builder.emit(ckks.Rescale, value, type=self._type(state["depth"] + 1), condition="always")
            x.pending = False
        return x.value

    def _at(self, x: _Ciphertext, depth: int, any_scale: bool = False) -> SSAValue:
        """The value at rest at a depth. A user that takes `any_scale` saves the product that corrects the scale."""
        value = self._settled(x)
        if depth_of(value) == depth:
            return value
        scale = state_of(value)["scale"] if any_scale else self._config.scale_at(depth)
        if (key := (value, depth, scale)) not in self._dropped:
            kind = self._type(depth, scale)
            self._dropped[key] = self._beside(value).emit(ckks.DropTo, value, type=kind, depth=depth, scale=scale)
        return self._dropped[key]

    def _lazily(self, xs: Sequence[_Ciphertext], depth: int) -> tuple[list[SSAValue], bool]:
        """The values before their rescale to `depth` if all still await just that, or else at rest; and which it is."""
        pending = all(x.pending and not x.shared and depth_of(x.value) + 1 == depth for x in xs)
        return [x.value if pending else self._at(x, depth) for x in xs], pending

    def _encode(self, public: Public, depth: int, scale: float) -> SSAValue:
        slots = self._slots_of(public) if isinstance(public, Spread) else public
        if not isinstance(slots, SSAValue):
            array = np.asarray(slots)
            symbol = self._symbol("slots", hashlib.sha256(array.tobytes()).digest(), lambda: torch.tensor(array))
            slots = self._builder.material(symbol, MESSAGE)
        kind = PLAINTEXT.refine(depth=depth, scale=scale)
        return self._builder.emit(ckks.Encode, slots, type=kind, depth=depth, scale=scale, repeat=True)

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

    def _symbol(self, stem: str, key: object, material: Callable[[], object]) -> str:
        """Each distinct matrix and vector is bound once."""
        if key not in self._symbols:
            self._symbols[key] = self._compilation.bind(stem, material())
        return self._symbols[key]

    def _emit(
        self, step: Step, *operands: SSAValue, type: Attribute | None = None, **attributes: PlainData
    ) -> SSAValue:
        """Without `type`, it keeps the depth and scale of its operands."""
        widest = max(filter(is_encrypted, operands), key=lambda operand: state_of(operand)["components"])
        kind = ckks_form(step.kind, with_plaintext=not all(map(is_encrypted, operands)))
        assert kind is not None
        return self._builder.emit(kind, *operands, type=type or widest.type, **attributes)

    # Rules: each takes a step, its operands and their depth.

    def _sum(self, step: Step, xs: list[_Ciphertext], depth: int) -> list[_Ciphertext]:
        if step.argument is None:
            operands, pending = self._lazily(xs, depth)
            return [_Ciphertext(self._emit(step, *operands), pending)]
        x = self._at(xs[0], depth)
        return [_Ciphertext(self._emit(step, x, self._encode(step.argument, depth, self._config.scale_at(depth))))]

    def _multiply(self, step: Step, xs: list[_Ciphertext], depth: int) -> list[_Ciphertext]:
        if not step.levels:
            (x,), pending = self._lazily(xs, depth)
            return [_Ciphertext(self._emit(step, x, self._encode(step.argument, depth_of(x), 1.0)), pending)]
        scale = self._config.scale_at(depth) ** 2
        if len(xs) == 2:
            product = self._emit(step, *(self._at(x, depth) for x in xs), type=self._type(depth, scale, 3))
        else:
            x = self._at(xs[0], depth, any_scale=True)
            plaintext = self._encode(step.argument, depth, scale / state_of(x)["scale"])
            product = self._emit(step, x, plaintext, type=self._type(depth, scale))
        return [_Ciphertext(product, pending=True)]

    def _rotate(self, step: Step, xs: list[_Ciphertext], depth: int) -> list[_Ciphertext]:
        return [_Ciphertext(self._emit(step, self._at(xs[0], depth), shift=step.argument))]

    def _transform(self, step: Step, xs: list[_Ciphertext], depth: int) -> list[_Ciphertext]:
        alike = len({self._settled(x).type for x in xs}) == 1
        operands = [self._at(x, depth, any_scale=alike) for x in xs]
        operands.append(self._builder.material(self._symbol("diagonals", step.argument, lambda: step.argument)))
        types, attributes = [self._type(depth + 1)] * len(step.results), {"scale": self._config.scale_at(depth + 1)}
        return list(map(_Ciphertext, self._builder.create(ckks.BlockTransform, operands, types, attributes).results))

    def _polynomial(self, step: Step, xs: list[_Ciphertext], depth: int) -> list[_Ciphertext]:
        x, end = self._at(xs[0], depth), depth + step.levels
        attributes = {"coefficients": step.argument, "scale": self._config.scale_at(end)}
        return [_Ciphertext(self._emit(step, x, type=self._type(end), **attributes))]
