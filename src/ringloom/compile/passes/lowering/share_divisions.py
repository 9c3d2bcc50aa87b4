"""Moves the division by P that ends a key switch past the sums that follow it (Bossuat et al. 2021)."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.analysis.weights import weight_values
from ringloom.ir.blocks import executed_blocks
from ringloom.ir.builder import Builder
from ringloom.ir.ckks_state import NTT
from ringloom.ir.dialects import rns
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.dialects.rns import basis_of, polynomial_type
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import erase, producer, users
from ringloom.ir.types import PlaintextType
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(eq=False)
class _Sum:
    """A tree of linear operations, operands first, and the divisions from the basis `wide` among its leaves."""

    wide: range
    divisions: list[Operation]
    nodes: list[Operation] = field(default_factory=list)

    @property
    def root(self) -> SSAValue:
        return (self.nodes or self.divisions)[-1].results[0]


@dataclass(frozen=True)
class ShareDivisionsPass(RewritePass):
    """Lets several key switches share one division by P, by summing them modulo Q·P first.

    Their products with plaintexts are taken modulo Q·P too, and a rescale that follows joins the same division. Fewer
    roundings remain, so results change within the noise, for the better. Depths and scales stay as they are.
    """

    name = "share-divisions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        weights = weight_values(compilation.program)
        for block in executed_blocks(compilation.program):
            if any(is_pinned(op) and op.name.startswith("ringloom.rns.") for op in block.ops):
                continue
            widened: dict[tuple[SSAValue, range], SSAValue] = {}
            for sums in _families(_find_sums(block)):
                divisions = {op for each in sums for op in each.divisions}
                if (saved := _divisions_saved(sums, divisions, weights)) <= 0:
                    rewriter.kept(len(divisions))
                    continue
                subject = describe(sums[0].divisions[0])
                rewriter.decisions.append(
                    DecisionRecord(subject, "shared", ("shared", "separate"), f"saves {saved:g} divisions")
                )
                for each in sums:
                    _widen(each, widened)
                for op in divisions:
                    if not op.results[0].uses:
                        erase(op)
                rewriter.changed(len(divisions))
            for op in list(block.ops):
                if isinstance(op, rns.Divide) and _is_special_division(inner := producer(op.operands[0])):
                    assert inner is not None
                    if inner.results[0].has_one_use():
                        op.operands[0] = inner.operands[0]
                        rewriter.erase(inner)


def _is_special_division(op: Operation | None) -> bool:
    """Special primes come first, so dividing by them moves the start of a basis only."""
    return isinstance(op, rns.Divide) and basis_of(op.operands[0]).stop == basis_of(op.results[0]).stop


def _small_source(value: SSAValue) -> Operation | None:
    """The constant or the unpacked plaintext behind a value. A rounding error stays small only times one of those."""
    op = producer(value)
    while isinstance(op, rns.Restrict):
        op = producer(op.operands[0])
    small = isinstance(op, rns.Constant) or (
        isinstance(op, rns.Unpack) and isinstance(op.operands[0].type, PlaintextType)
    )
    return op if small else None


def _terms(op: Operation) -> list[SSAValue]:
    """The operands in which an operation is linear with small factors. A `MultiplyInteger` may be by an inverse."""
    if isinstance(op, rns.Add | rns.Subtract | rns.Negate):
        return list(op.operands)
    if isinstance(op, rns.Multiply):
        a, b = op.operands
        return [a] if _small_source(b) else [b] if _small_source(a) else []
    return []


def _find_sums(block: Block) -> list[_Sum]:
    open_sums: dict[SSAValue, _Sum] = {}
    for op in block.ops:
        parts = []
        for value in _terms(op):
            source = producer(value)
            if source is not None and source.parent is block and _is_special_division(source):
                parts.append(_Sum(basis_of(source.operands[0]), [source]))
            elif value in open_sums and value.has_one_use():
                parts.append(open_sums[value])
        if parts and all(part.wide == parts[0].wide for part in parts):
            for part in parts:
                open_sums.pop(part.root, None)
            whole, *rest = sorted(parts, key=lambda part: -len(part.nodes))
            for part in rest:
                whole.divisions += part.divisions
                whole.nodes += part.nodes
            whole.nodes.append(op)
            open_sums[op.results[0]] = whole
    return list(open_sums.values())


def _families(sums: list[_Sum]) -> Iterator[list[_Sum]]:
    """Sums that share a division are decided together: it is saved only when all of them do without it."""
    holders = defaultdict(list)
    for each in sums:
        for op in each.divisions:
            holders[op].append(each)
    seen: set[_Sum] = set()
    for first in sums:
        if first not in seen:
            seen.add(first)
            family = [first]
            for each in family:
                found = [other for op in each.divisions for other in holders.pop(op, ()) if other not in seen]
                seen.update(found)
                family += dict.fromkeys(found)
            yield family


def _divisions_saved(sums: list[_Sum], divisions: set[Operation], weights: Collection[SSAValue]) -> float:
    nodes = {op for each in sums for op in each.nodes}
    removed = sum(nodes.issuperset(users(op.results[0])) for op in divisions)
    added = sum(not (each.root.has_one_use() and isinstance(next(users(each.root)), rns.Divide)) for each in sums)
    # Extending a plaintext costs about one division, and serves both components. A weight is extended only once.
    factors = {x for op in nodes if isinstance(op, rns.Multiply) for x in op.operands if _small_source(x)}
    return removed - added - sum(x not in weights for x in factors) / 2


def _widen(total: _Sum, widened: dict[tuple[SSAValue, range], SSAValue]) -> None:
    kind = polynomial_type(total.wide, NTT)
    wide: dict[SSAValue, SSAValue] = {op.results[0]: op.operands[0] for op in total.divisions}
    for op in total.nodes:
        builder, operands = Builder.before(op), []
        for value in op.operands:
            if value in wide:
                operands.append(wide[value])
            elif isinstance(op, rns.Multiply):
                if (value, total.wide) not in widened:
                    widened[value, total.wide] = _widen_factor(value, total.wide)
                operands.append(widened[value, total.wide])
            else:
                operands.append(builder.emit(rns.Lift, value, type=kind))
        wide[op.results[0]] = builder.create(type(op), operands, [kind], op.attributes).results[0]
    root = total.root
    root.replace_all_uses_with(Builder.before(total.nodes[-1]).emit(rns.Divide, wide[root], type=root.type))
    for op in reversed(total.nodes):
        erase(op)


def _widen_factor(value: SSAValue, wide: range) -> SSAValue:
    builder, source = Builder.after(value), _small_source(value)
    if isinstance(source, rns.Constant):
        return builder.emit(rns.Constant, type=polynomial_type(wide, None), value=source.get("value"))
    return builder.emit(rns.Extend, value, type=polynomial_type(wide, NTT), exact=True)
