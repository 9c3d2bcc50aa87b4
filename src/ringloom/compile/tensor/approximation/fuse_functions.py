"""Joins a chain of operations on one variable into one function, which one polynomial then approximates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.tensor.approximation.fits import needed_depth
from ringloom.compile.tensor.approximation.gaps import is_of_order
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, formula_of
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.values import roughness, within
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.ir.rewriting import producer, users
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import PlanningError

_NAMES: dict[type, str] = {semantic.Add: "add", semantic.Subtract: "subtract", semantic.Multiply: "multiply"}
_WITH_NUMBER: dict[type, str] = {semantic.Add: "shift", semantic.Multiply: "scale"}
# The most operations in one formula. It bounds the time that evaluating the formula takes.
_LONGEST = 64
# Plain arithmetic becomes one series only up to this degree, which takes five levels.
_HIGHEST_DEGREE = 31


class Composite(NamedTuple):
    """A value as a formula of `root`, and the operations between the two."""

    root: SSAValue
    formula: Formula
    ops: tuple[Operation, ...]


@dataclass(frozen=True)
class FuseFunctionsPass(RewritePass):
    """Joins elementwise steps on one value into one function, which one polynomial then approximates.

    It does so where the whole needs no more depth than its parts: x · sigmoid(x), a clamp, `where(x > 0, x, 0.1 * x)`.
    """

    name: ClassVar[str] = "fuse-functions"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        ops, materials = list(compilation.program.walk()), compilation.material_bindings
        # A function whose value is needed elsewhere is computed anyway, so what follows starts from it.
        chains = _chains(ops, materials, set())
        chains = _chains(ops, materials, {value for value in _ends(chains) if not chains[value].formula.is_polynomial})
        ranges = None
        replacements = []
        for value in _ends(chains):
            chain = _shortened(chains[value], materials)
            functions = [op for op in chain.ops if isinstance(op, FunctionOp)]
            if not functions and _is_deep_polynomial(chain, materials):
                replacements.append((chain, chain.ops[-1]))
            if not functions or (len(functions) == 1 and not any(_joins(op, materials) for op in chain.ops)):
                continue
            ranges = ranges or Ranges(compilation)
            if _pays(chain, ranges, materials):
                replacements.append((chain, functions[-1]))
            else:
                rewriter.skip(chain.ops[-1], "the parts of the chain are easier to approximate than the whole")
        renamed: dict[SSAValue, SSAValue] = {}
        for chain, function in replacements:
            last = chain.ops[-1]
            emitter = Emitter.before(last, materials)
            emitter.builder.location = function.location
            fused = Traced(emitter, renamed.get(chain.root, chain.root)).apply(chain.formula)
            if bounds := within(last.results[0]):
                fused.within(*bounds)
            renamed[last.results[0]] = fused.value
            rewriter.replace(last, fused.value)
        remove_dead_operations(compilation.program.function().body.block)


def _number(value: SSAValue, materials: Materials) -> float | None:
    constant = constant_of(value, materials)
    return constant.item() if constant is not None and constant.numel() == 1 else None


def _joins(op: Operation, materials: Materials) -> bool:
    """Whether an operation takes two values of the chain."""
    return type(op) in _NAMES and _number(op.operands[1], materials) is None


def _chains(ops: list[Operation], materials: Materials, roots: set[SSAValue]) -> dict[SSAValue, Composite]:
    chains: dict[SSAValue, Composite] = {}

    def chain_of(value: SSAValue, op: Operation) -> Composite:
        known = None if value in roots else chains.get(value)
        usable = known is not None and known.ops[-1].parent is op.parent and len(known.ops) < _LONGEST
        return known if known is not None and usable else Composite(value, Formula(), ())

    for op in ops:
        if not (isinstance(op, FunctionOp) or type(op) in _NAMES) or roughness(op.results[0]) or is_of_order(op):
            continue
        root, formula, before = chain_of(op.operands[0], op)
        if isinstance(op, FunctionOp):
            formula = formula.then(formula_of(op))
        elif (number := _number(op.operands[1], materials)) is not None and type(op) in _WITH_NUMBER:
            formula = formula.then(Formula.of(_WITH_NUMBER[type(op)], number))
        elif (other := chain_of(op.operands[1], op)).root is root:
            formula = formula.combine(_NAMES[type(op)], other.formula)
            before = tuple(dict.fromkeys(before + other.ops))
        else:
            continue
        chains[op.results[0]] = Composite(root, formula, (*before, op))
    return chains


def _ends(chains: dict[SSAValue, Composite]) -> list[SSAValue]:
    """The values that something outside their chain uses."""

    def continues(user: Operation, value: SSAValue) -> bool:
        return bool(user.results) and user.results[0] in chains and value.owner in chains[user.results[0]].ops

    return [value for value in chains if not all(continues(user, value) for user in users(value))]


def _shortened(chain: Composite, materials: Materials) -> Composite:
    """Leaves out leading scalings and shifts, so that the ranges of the function are those of its own operand."""
    while len(chain.ops) > 1:
        first, *rest = chain.ops
        if isinstance(first, FunctionOp) or _joins(first, materials) or any(chain.root in op.operands for op in rest):
            break
        shorter = _chains(rest, materials, set()).get(rest[-1].results[0])
        if shorter is None or shorter.root is not first.results[0]:
            break
        chain = shorter
    return chain


def _depth(chain: Composite, materials: Materials, functions: Mapping[Operation, float]) -> float:
    """The levels of a chain as it stands, given those of its `functions`."""
    depths: dict[Operation | None, float] = {}
    for op in chain.ops:
        own = functions.get(op, isinstance(op, semantic.Multiply) and _joins(op, materials))
        depths[op] = own + max(depths.get(producer(operand), 0) for operand in op.operands)
    return depths[chain.ops[-1]]


def _is_deep_polynomial(chain: Composite, materials: Materials) -> bool:
    """Whether a series, with its scaling, takes fewer levels than the products, as for Horner's rule."""
    degree = chain.formula.degree
    return degree <= _HIGHEST_DEGREE and degree.bit_length() + 1 < _depth(chain, materials, {})


def _pays(chain: Composite, ranges: Ranges, materials: Materials) -> bool:
    accuracy = ranges.runs.request.tolerance / 4

    def depth(formula: Formula, value: SSAValue, op: Operation) -> float:
        try:
            return needed_depth(formula, *ranges.domain_of(formula, value, op)[:2], accuracy)
        except PlanningError:
            return float("inf")

    functions: list[Operation] = [op for op in chain.ops if isinstance(op, FunctionOp)]
    parts = {op: depth(formula_of(op), op.operands[0], op) for op in functions}
    whole = depth(chain.formula, chain.root, chain.ops[-1])
    return whole <= _depth(chain, materials, parts) and whole < float("inf")
