"""The pass that turns each encrypted tensor into ciphertexts, and its operations into operations on slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.polynomial.chebyshev import chebval
from xdsl.dialects import func
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ringloom.ckks.layout import Layout
from ringloom.compile.packing.axes import is_power_of_two
from ringloom.compile.packing.emission import Binder, Steps, part_facts, part_type
from ringloom.compile.packing.graph import PackingRequest, assign_layouts, may_overflow, returned
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.rows import independent_rows
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.emitter import constant_of, material_of
from ringloom.compile.tensor.linear_map import LinearMap
from ringloom.compile.tensor.maps import reshape_map
from ringloom.compile.tensor.values import MAGNITUDE, SENSITIVITY, Facts, facts_of, set_facts
from ringloom.errors import PlanningError
from ringloom.ir import Builder
from ringloom.ir.dialects import core, logical, packed, semantic, tensor
from ringloom.ir.locations import describe
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import erase, is_terminator
from ringloom.ir.types import MESSAGE, is_encrypted
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter

_ELEMENTWISE: dict[type[Operation], type[Op]] = {
    semantic.Add: logical.Add,
    semantic.Subtract: logical.Subtract,
    semantic.Multiply: logical.Multiply,
    semantic.Negate: logical.Negate,
}
# A polynomial that is nearer to zero than this in an unused slot needs no correction there.
_NEGLIGIBLE = 2.0**-45


@dataclass(frozen=True)
class Packing:
    """The layout of each input, or None for a public one, and of each result.

    `row_inputs` are the inputs whose first axis the program treats row by row. All results then have those rows.
    """

    inputs: tuple[Layout | None, ...]
    results: tuple[Layout, ...]
    row_inputs: tuple[int, ...]


@dataclass(frozen=True)
class Pack(RewritePass):
    """Lays out every encrypted tensor in ciphertexts of `slots` slots, and lowers its operations to `logical` ones.

    It reads a `PackingRequest` from the workspace, if there is one, and leaves a `Packing`. Afterwards each ciphertext
    is a value of its own. Unused slots hold zero, so they stay inside the interval of every polynomial, add nothing to
    a sum, and show nothing in a result.
    """

    name: ClassVar[str] = "pack"
    slots: int = 4096

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        if not is_power_of_two(self.slots):
            raise PlanningError(f"The number of slots is a power of two, not {self.slots}.")
        function = compilation.program.function()
        request = compilation.workspace.get(PackingRequest, PackingRequest())
        keys = None if request.rotations is None else frozenset(shift % self.slots for shift in request.rotations)
        lowering = _Lowering(compilation, function, request, Router(Keys(self.slots, keys)), rewriter)
        rows = independent_rows(function, compilation.material_bindings)
        compilation.workspace[Packing] = Packing(*lowering.run(), rows)


class _Lowering:
    """Writes a new body for the function. An encrypted value maps to its ciphertexts, and any other to its copy."""

    def __init__(
        self,
        compilation: Compilation,
        function: func.FuncOp,
        request: PackingRequest,
        router: Router,
        rewriter: Rewriter,
    ) -> None:
        self._function, self._request, self._router, self._rewriter = function, request, router, rewriter
        self._materials, self._binder = compilation.material_bindings, Binder(compilation)
        self._layouts = assign_layouts(function, self._materials, request, router)
        self._values: dict[SSAValue, Sequence[SSAValue]] = {}
        # Arguments and results of regions, as they were before any conversion.
        self._edges: dict[SSAValue, Sequence[SSAValue]] = {}

    def run(self) -> tuple[tuple[Layout | None, ...], tuple[Layout, ...]]:
        function, request, old = self._function, self._request, self._function.body.block
        inputs = [request.inputs.get(place, self._layouts.get(value)) for place, value in enumerate(old.args)]
        results = [request.results.get(place, self._layouts[value]) for place, value in enumerate(returned(function))]
        new = self._new_block(old, inputs)
        builder = Builder(new, location=function.location)
        for value, layout in zip(old.args, inputs, strict=True):
            if layout is not None:
                self._values[value] = self._convert(builder, value, layout, self._layouts[value])
        self._lower_operations(old, new)
        ends = zip(returned(function), results, strict=True)
        builder.finish(
            *(part for value, to in ends for part in self._convert(builder, value, self._layouts[value], to))
        )

        facts = self._facts_of_parts(old.args)
        function.body.erase_block(old, safe_erase=False)
        function.body.add_block(new)
        function.update_function_type()
        function.arg_attrs = None
        self._replace_facts(function, facts)
        for op in reversed(list(new.walk())):
            if isinstance(op, core.MaterialRef | logical.Multiply) and not op.result.uses:
                erase(op)
        return tuple(inputs), tuple(results)

    def _lower_operations(self, old: Block, new: Block) -> None:
        """All but the function's return."""
        for op in old.ops:
            builder = Builder(new, location=op.location)
            if isinstance(op, func.ReturnOp):
                continue
            if op.regions or is_terminator(op) or not any(map(is_encrypted, (*op.operands, *op.results))):
                self._copy(builder, op)
                continue
            result = op.results[0]
            steps = Steps(builder, self._binder, self._layouts[result])
            if isinstance(op, tensor.LinearOp):
                x, linear = op.operands[0], material_of(op, self._materials)
                ends = (self._layouts[x], self._layouts[result])
                parts = self._linear(steps, linear, x, *ends, may_overflow(op, self._materials))
                self._rewriter.decisions.append(DecisionRecord(describe(op), f"{ends[0]} to {ends[1]}"))
            elif isinstance(op, tensor.PolynomialOp):
                parts = self._polynomial(steps, op)
            elif type(op) in _ELEMENTWISE:
                operands = [self._slots(builder, steps, operand, self._layouts[result], op) for operand in op.operands]
                emit = steps.add if isinstance(op, semantic.Add) else partial(steps.emit, _ELEMENTWISE[type(op)])
                parts = [emit(*each) for each in zip(*operands, strict=True)]
            else:
                raise PlanningError(f"{describe(op)} cannot be packed. Run the tensor passes before {Pack.name!r}.")
            steps.finish(parts, facts_of(result))
            self._values[result] = parts
            self._rewriter.changed()

    def _linear(
        self, steps: Steps, linear: LinearMap, x: SSAValue, source: Layout, target: Layout, may_overflow: bool = False
    ) -> list[SSAValue]:
        route = self._router.route(linear, source, target, may_overflow)
        return steps.linear(route, self._values[x], source, facts_of(x), may_overflow)

    def _convert(self, builder: Builder, x: SSAValue, source: Layout, target: Layout) -> Sequence[SSAValue]:
        if source == target:
            return self._values[x]
        steps = Steps(builder, self._binder, target)
        parts = self._linear(steps, reshape_map(source.shape, source.shape), x, source, target)
        steps.finish(parts, facts_of(x))
        return parts

    def _polynomial(self, steps: Steps, op: Op) -> list[SSAValue]:
        coefficients = tuple(material_of(op, self._materials).tolist())
        at_zero, parts = chebval(0.0, coefficients), []
        for x, elements in zip(self._values[op.operands[0]], self._layouts[op.result].elements, strict=True):
            y = steps.emit(logical.Polynomial, x, coefficients=coefficients, margin=op.get("margin"))
            if abs(at_zero) > _NEGLIGIBLE and (elements < 0).any():
                y = steps.add(y, steps.constant(np.where(elements < 0, -at_zero, 0.0)))
            parts.append(y)
        return parts

    def _slots(
        self, builder: Builder, steps: Steps, value: SSAValue, layout: Layout, op: Operation
    ) -> Sequence[SSAValue]:
        """An operand of an elementwise operation, for each ciphertext."""
        if is_encrypted(value):
            return self._values[value]
        constant = constant_of(value, self._materials)
        if constant is None:
            attributes = {"layout": packed.layout_text(layout)}
            return builder.create(packed.Pack, self._values[value], [MESSAGE] * layout.count, attributes).results
        x = next(filter(is_encrypted, op.operands)).owner
        must_mask = isinstance(x, tensor.LinearOp) and self._overflows(x)
        if constant.numel() == 1 and isinstance(op, semantic.Multiply) and not must_mask:
            return [steps.constant(constant.numpy().reshape(1))] * layout.count
        return [steps.constant(row) for row in layout.pack(np.broadcast_to(constant.numpy(), layout.shape))]

    def _overflows(self, op: Op) -> bool:
        ends = (self._layouts[op.operands[0]], self._layouts[op.result])
        allowed = may_overflow(op, self._materials)
        return allowed and self._router.route(material_of(op, self._materials), *ends, allowed).reduction.overflows

    def _copy(self, builder: Builder, op: Operation) -> None:
        """A public operation, or a loop, branch or terminator with its encrypted values expanded."""
        blocks = [[(old, self._new_block(old)) for old in region.blocks] for region in op.regions]
        for old, new in (pair for pairs in blocks for pair in pairs):
            self._lower_operations(old, new)
        copy = type(op).create(
            operands=[part for operand in op.operands for part in self._values[operand]],
            result_types=[kind for result in op.results for kind in self._types(result, self._layouts.get(result))],
            attributes=op.attributes,
            properties=op.properties,
            regions=[Region([new for _, new in pairs]) for pairs in blocks],
        )
        builder.insert(copy)
        self._bind(op.results, copy.results, [self._layouts.get(result) for result in op.results])
        arguments = [argument for pairs in blocks for old, _ in pairs for argument in old.args]
        self._replace_facts(copy, self._facts_of_parts([*op.results, *arguments]))

    def _new_block(self, old: Block, layouts: Sequence[Layout | None] | None = None) -> Block:
        layouts = [self._layouts.get(value) for value in old.args] if layouts is None else layouts
        new = Block(arg_types=[kind for pair in zip(old.args, layouts, strict=True) for kind in self._types(*pair)])
        self._bind(old.args, new.args, layouts)
        return new

    def _bind(self, old: Sequence[SSAValue], new: Sequence[SSAValue], layouts: Sequence[Layout | None]) -> None:
        rest = iter(new)
        for value, layout in zip(old, layouts, strict=True):
            self._values[value] = self._edges[value] = [next(rest) for _ in range(layout.count if layout else 1)]
            for part in self._values[value]:
                part.name_hint = value.name_hint

    def _facts_of_parts(self, values: Sequence[SSAValue]) -> dict[SSAValue, Facts]:
        edges = {value: self._edges[value] for value in values if is_encrypted(value)}
        return {part: part_facts(facts_of(value), len(parts)) for value, parts in edges.items() for part in parts}

    @staticmethod
    def _types(value: SSAValue, layout: Layout | None) -> list[Attribute]:
        return [part_type(layout)] * layout.count if layout else [value.type]

    @staticmethod
    def _replace_facts(op: Operation, facts: dict[SSAValue, Facts]) -> None:
        op.attributes = {
            name: each for name, each in op.attributes.items() if not name.startswith((MAGNITUDE, SENSITIVITY))
        }
        for value, each in facts.items():
            set_facts(value, each)
