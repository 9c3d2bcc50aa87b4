"""Rewrites logical operations as CKKS operations at the levels that placement chose.

Every value that rests at depth d has that depth's own scale S[d], where S[d + 1] = S[d]² / (the primes of depth d).
So any two values of one depth add, and their product rescales to the next depth's scale. A product stays *pending*,
at S[d]² and perhaps with three components, through the sums that alone use it: they pay for one rescale in all.
"""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import Group, LevelGraph
from ringloom.compile.planning.levels import Levels
from ringloom.compile.planning.operations import encrypted_operands, is_free_factor, is_relabelling
from ringloom.ir import Builder, state_of
from ringloom.ir.attributes import Value
from ringloom.ir.dialects import ckks, logical
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import erase, replace
from ringloom.ir.types import ENCRYPTED, PLAINTEXT, EncryptedType, is_encrypted, retype


def lower(graph: LevelGraph, levels: Levels, costs: Costs) -> list[Operation]:
    """Rewrites the graph's function in place, and returns the operations that it replaced."""
    for op in list(filter(is_relabelling, graph.function.walk())):
        replace(op, op.operands)
    return _Lowering(graph, levels, costs).run()


def _depth(value: SSAValue) -> int:
    return state_of(value)["depth"]


class _Lowering:
    def __init__(self, graph: LevelGraph, levels: Levels, costs: Costs) -> None:
        self._graph, self._levels, self._costs, self._config = graph, levels, costs, costs.config
        self._lowered: dict[SSAValue, SSAValue] = {}
        self._pending: set[SSAValue] = set()
        self._restored: dict[SSAValue, SSAValue] = {}
        self._dropped: dict[tuple[SSAValue, int, float], SSAValue] = {}
        self._shared = {value for value in graph.group_of if len({use.operation for use in value.uses}) > 1}
        self._replaced: list[Operation] = []
        self._rules: dict[type, Callable[[Op, int], Sequence[SSAValue]]] = {
            logical.Add: self._sum,
            logical.Subtract: self._sum,
            logical.Negate: self._negate,
            logical.Multiply: self._multiply,
            logical.Rotate: self._rotate,
            logical.BlockTransform: self._transform,
            logical.Polynomial: self._polynomial,
        }

    def run(self) -> list[Operation]:
        self._lower_block(self._graph.function.body.block)
        for op in reversed(self._replaced):
            erase(op)
        return self._replaced

    def _lower_block(self, block: Block) -> None:
        self._supply(block.args)
        for op in list(block.ops):
            if isinstance(op, Op) and (rule := self._rules.get(type(op))):
                number = self._graph.group_of[op.result]
                results = rule(op, self._depth_of(number) - self._graph.groups[number].levels)
                self._lowered.update(zip(op.results, results, strict=True))
                self._replaced.append(op)
                continue
            for index, operand in enumerate(op.operands):
                if is_encrypted(operand):
                    op.operands[index] = self._at(operand, self._depth_of(self._graph.demand_of[op, index]), op)
            if isinstance(op, scf.IfOp | scf.ForOp | scf.WhileOp):
                for inner in (inner for region in op.regions for inner in region.blocks):
                    self._lower_block(inner)
                self._supply(op.results)

    def _supply(self, values: Sequence[SSAValue]) -> None:
        for value in filter(is_encrypted, values):
            retype(value, self._type(self._depth_of(self._graph.group_of[value])))
            self._lowered[value] = value

    def _depth_of(self, number: int) -> int:
        group = self._graph.groups[number]
        if group.argument is not None and group.argument in self._levels.input_depths:
            return self._levels.input_depths[group.argument]
        level = self._levels.placement.levels[number] if group.carry is None else self._levels.carried[group.carry]
        return self._config.max_depth - level

    def _type(self, depth: int, scale: float | None = None, components: int = 2) -> EncryptedType:
        return ENCRYPTED.refine(depth=depth, scale=scale or self._config.scale_at(depth), components=components)

    # Operands

    def _at(self, value: SSAValue, depth: int, user: Operation, any_scale: bool = False) -> SSAValue:
        """The value at rest at a depth. A user that takes `any_scale` saves the product that corrects the scale."""
        builder = self._builder(value, user)
        x = self._settled(value, builder)
        if _depth(x) > depth:
            x = self._restored.get(value) or self._bootstrap(value, builder)
        if _depth(x) == depth:
            return x
        scale = state_of(x)["scale"] if any_scale else self._config.scale_at(depth)
        if (x, depth, scale) not in self._dropped:
            kind = self._type(depth, scale)
            self._dropped[x, depth, scale] = builder.emit(ckks.DropTo, x, type=kind, depth=depth, scale=scale)
        return self._dropped[x, depth, scale]

    def _builder(self, value: SSAValue, user: Operation) -> Builder:
        """Builds in the value's own block, so that what is done to it there serves every user, and once for a loop."""
        block = value.owner if isinstance(value.owner, Block) else value.owner.parent
        assert block is not None
        location = (value.owner if isinstance(value.owner, Operation) else user).location
        return Builder(block, block.find_ancestor_op_in_block(user), location)

    def _settled(self, value: SSAValue, builder: Builder) -> SSAValue:
        x = self._lowered[value]
        if x in self._pending:
            depth, state = _depth(x), state_of(x)
            if state["components"] == 3:
                x = builder.emit(ckks.Relinearize, x, type=self._type(depth, state["scale"]))
            x = self._lowered[value] = builder.emit(ckks.Rescale, x, type=self._type(depth + 1), condition="always")
        return x

    def _still_pending(self, value: SSAValue, depth: int) -> SSAValue | None:
        """The value before its rescale to `depth`, if no other operation needs it rescaled."""
        x = self._lowered[value]
        return x if x in self._pending and _depth(x) + 1 == depth and value not in self._shared else None

    def _bootstrap(self, value: SSAValue, builder: Builder) -> SSAValue:
        """Restores a value, together with another of its group where a pair is cheaper."""
        number = self._graph.group_of[value]
        group = self._graph.groups[number]
        depth = self._config.max_depth - self._levels.placement.restored[number]
        values = [value, *self._partner(value, group)] if self._costs.pairs(group.period, depth) else [value]
        attributes = {"bound": group.magnitude or 1.0, "depth": depth, "slots": group.period, "real": True}
        operands = [self._settled(each, builder) for each in values]
        op = builder.create(ckks.Bootstrap, operands, [self._type(depth)] * len(values), attributes)
        self._restored.update(zip(values, op.results, strict=True))
        return op.results[0]

    def _partner(self, value: SSAValue, group: Group) -> list[SSAValue]:
        ready = (v for v in group.values if v is not value and v in self._lowered and v not in self._restored)
        return [partner] if (partner := next(ready, None)) else []

    def _encode(self, op: Op, depth: int, scale: float) -> SSAValue:
        (public,) = (operand for operand in op.operands if not is_encrypted(operand))
        kind = PLAINTEXT.refine(depth=depth, scale=scale)
        return self._builder(public, op).emit(ckks.Encode, public, type=kind, depth=depth, scale=scale, repeat=True)

    def _emit(self, op: Op, cls: type[Op], *operands: SSAValue, **attributes: Value) -> SSAValue:
        """An operation that keeps the depth and scale of its operands."""
        widest = max(filter(is_encrypted, operands), key=lambda operand: state_of(operand)["components"])
        result = Builder.before(op).emit(cls, *operands, type=widest.type, **attributes)
        if widest in self._pending:
            self._pending.add(result)
        return result

    # Rules: each takes a logical operation and the depth of its operands.

    def _sum(self, op: Op, depth: int) -> list[SSAValue]:
        operands, subtracts = encrypted_operands(op), isinstance(op, logical.Subtract)
        if len(operands) == 2:
            pending = [x for operand in operands if (x := self._still_pending(operand, depth))]
            pair = pending if len(pending) == 2 else [self._at(operand, depth, op) for operand in operands]
            return [self._emit(op, ckks.Subtract if subtracts else ckks.Add, *pair)]
        x = self._at(operands[0], depth, op)
        x = self._emit(op, ckks.Negate, x) if subtracts else x
        x = self._emit(op, ckks.AddPlaintext, x, self._encode(op, depth, self._config.scale_at(depth)))
        return [self._emit(op, ckks.Negate, x) if subtracts and is_encrypted(op.operands[0]) else x]

    def _negate(self, op: Op, depth: int) -> list[SSAValue]:
        (value,) = op.operands
        return [self._emit(op, ckks.Negate, self._still_pending(value, depth) or self._at(value, depth, op))]

    def _multiply(self, op: Op, depth: int) -> list[SSAValue]:
        operands = encrypted_operands(op)
        if any(is_free_factor(operand, self._graph.materials) for operand in op.operands):
            x = self._still_pending(operands[0], depth) or self._at(operands[0], depth, op)
            return [self._emit(op, ckks.MultiplyPlaintext, x, self._encode(op, _depth(x), 1.0))]
        scale, builder = self._config.scale_at(depth) ** 2, Builder.before(op)
        if len(operands) == 2:
            pair = [self._at(operand, depth, op) for operand in operands]
            product = builder.emit(ckks.Multiply, *pair, type=self._type(depth, scale, 3))
        else:
            x = self._at(operands[0], depth, op, any_scale=True)
            plaintext = self._encode(op, depth, scale / state_of(x)["scale"])
            product = builder.emit(ckks.MultiplyPlaintext, x, plaintext, type=self._type(depth, scale))
        self._pending.add(product)
        return [product]

    def _rotate(self, op: Op, depth: int) -> list[SSAValue]:
        return [self._emit(op, ckks.Rotate, self._at(op.operands[0], depth, op), shift=op.get("shift"))]

    def _transform(self, op: Op, depth: int) -> Sequence[SSAValue]:
        *values, matrix = op.operands
        alike = len({self._graph.group_of[value] for value in values}) == 1
        operands = [*(self._at(value, depth, op, any_scale=alike) for value in values), matrix]
        types, attributes = [self._type(depth + 1)] * len(op.results), {"scale": self._config.scale_at(depth + 1)}
        return Builder.before(op).create(ckks.BlockTransform, operands, types, attributes).results

    def _polynomial(self, op: Op, depth: int) -> list[SSAValue]:
        x, kind = self._at(op.operands[0], depth, op), self._type(self._depth_of(self._graph.group_of[op.result]))
        attributes = {name: op.get(name) for name in ("coefficients", "basis", "interval")}
        return [Builder.before(op).emit(ckks.Polynomial, x, type=kind, scale=kind.state["scale"], **attributes)]
