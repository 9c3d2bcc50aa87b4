"""Lets layers that read one tensor share its baby steps, as an attention's queries, keys and values do.

Their weights are stacked into one matrix, whose results lie in different ciphertexts, so that each layer then only
picks its own. They all run at the level of the highest, so this follows placement and is priced at those levels.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from xdsl.ir import Operation

from ringloom.ckks import KeyRequest
from ringloom.ckks.layout import IndexBit, Layout
from ringloom.compile.ops.linear import lower_map
from ringloom.compile.packing.axes import split_view
from ringloom.compile.packing.pack import LEVELS
from ringloom.compile.packing.recipe import PARTIAL, Part, Recipe
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels
from ringloom.compile.tensor.emitter import material_of, tensor_type
from ringloom.compile.tensor.maps.blocks import Dense, Identity, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap
from ringloom.compile.tensor.values import Facts, facts_of, layout_of, set_facts, set_layout
from ringloom.ir import Builder, get_attribute, set_attribute
from ringloom.ir.dialects import logical
from ringloom.pipeline import Compilation

# The stack holds a copy of the weights, which has to repay its memory: it may take this share of their time.
_WORTH_A_COPY = 0.9


class _Layer(NamedTuple):
    """A dense map at a `depth`. `order` has the long axes of its result, in the order of the operand's.

    `layout` is that of the result with those axes, after a first one of length 1.
    """

    op: Operation
    linear: LinearMap
    depth: int
    order: tuple[int, ...]
    layout: Layout

    @property
    def dense(self) -> Dense:
        return next(factor.block for factor in self.linear.factors if isinstance(factor.block, Dense))

    @property
    def form(self) -> Hashable:
        """Equal for the layers that can be stacked, if they have one operand and the same column scales."""
        axes = sorted(
            (inputs, len(outputs), isinstance(block, Dense)) for inputs, outputs, block in self.linear.factors
        )
        return layout_of(self.op.operands[0]), self.layout, tuple(axes)


def share_baby_steps(
    compilation: Compilation, graph: LevelGraph, levels: Levels, costs: Costs, keys: KeyRequest | None
) -> bool:
    """Stacks layers where that is faster, within the `keys` of an interface if there is one. Says whether it did."""
    families: dict[Hashable, list[_Layer]] = defaultdict(list)
    for vertex, level in zip(graph.vertices, levels.placement.levels, strict=True):
        if isinstance(op := vertex.op, logical.Linear) and vertex.levels == 1 and not get_attribute(op, PARTIAL):
            depth = costs.config.max_depth - level - 1
            if layer := _as_layer(op, material_of(op, compilation.material_bindings), depth):
                scale = layer.dense.column_scale
                columns = None if scale is None else scale.numpy().tobytes()
                families[op.operands[0], op.parent, layer.form, columns].append(layer)
    known: dict[Hashable, float] = {}

    def seconds(layers: Sequence[_Layer]) -> float:
        (first, *others), recipe = layers, graph.recipes[layers[0].op]
        if not others:
            return costs.operation(first.op, recipe, first.depth)
        if (key := (first.form, len(layers), first.depth)) not in known:
            (linear, layout), source = _stack(layers), layout_of(first.op.operands[0])
            recipe = Recipe(layout, [[Part() for _ in range(source.count)]])
            recipe.outputs = lower_map(first.op, recipe, graph.recipes.router, recipe.inputs[0], linear, source)
            fits = recipe.levels == 1 and (keys is None or keys.covers(costs.planned_keys(recipe, first.depth)))
            known[key] = costs.operation(first.op, recipe, first.depth) / _WORTH_A_COPY if fits else math.inf
        return known[key]

    chosen: list[list[_Layer]] = []
    for family in (sorted(each, key=lambda layer: layer.depth) for each in families.values() if len(each) > 1):
        by_depth = [list(layers) for _, layers in groupby(family, lambda layer: layer.depth)]
        ways = [[layer] for layer in family], by_depth, [family]
        chosen += [layers for layers in min(ways, key=lambda way: sum(map(seconds, way))) if len(layers) > 1]
    for layers in chosen:
        _rewrite(layers, compilation)
    return bool(chosen)


def _as_layer(op: Operation, linear: LinearMap, depth: int) -> _Layer | None:
    if [type(factor.block) for factor in linear.factors if not isinstance(factor.block, Identity)] != [Dense]:
        return None
    order = tuple(axis for factor in sorted(linear.factors, key=lambda each: each.inputs) for axis in factor.outputs)
    axes = split_view(layout_of(op.results[0]))
    if layout_of(op.operands[0]).gather or (view_axes := axes.within(order)) is None:
        return None
    bits = (IndexBit(1 + view_axes.index(x.axis), x.place) if isinstance(x, IndexBit) else x for x in axes.layout.bits)
    shape, view = (linear.output_shape[axis] for axis in order), (axes.layout.view[axis] for axis in view_axes)
    return _Layer(op, linear, depth, order, Layout((1, *shape), (1, *view), tuple(bits)))


def _stack(layers: Sequence[_Layer]) -> tuple[LinearMap, Layout]:
    first, count = layers[0], len(layers)
    ones = torch.ones(first.dense.shape[0], dtype=torch.float64)
    rows = [(ones if (own := layer.dense.row_scale) is None else own) * layer.linear.gain for layer in layers]
    block = Dense(torch.cat([layer.dense.matrix for layer in layers]), torch.cat(rows), first.dense.column_scale)
    factors = []
    for inputs, outputs, each in first.linear.factors:
        moved = tuple(1 + first.order.index(axis) for axis in outputs)
        factors.append(Factor(inputs, (0, *moved), block) if isinstance(each, Dense) else Factor(inputs, moved, each))
    layout = Layout((count, *first.layout.shape[1:]), (count, *first.layout.view[1:]), first.layout.bits)
    return make_map(first.linear.input_shape, layout.shape, factors), layout


def _rewrite(layers: Sequence[_Layer], compilation: Compilation) -> None:
    (linear, layout), ops = _stack(layers), [layer.op for layer in layers]
    assert ops[0].parent is not None
    earliest = next(op for op in ops[0].parent.ops if op in ops)
    builder = replace(Builder.before(earliest), location=earliest.location)
    kind, symbol = tensor_type(layout.shape, True), compilation.bind("map", linear)
    stacked = builder.create(logical.Linear, earliest.operands, [kind], {"material": symbol, LEVELS: 1}).result
    set_layout(stacked, layout)
    sizes, sensitivities = zip(*(facts_of(op.results[0]) for op in ops), strict=True)
    set_facts(stacked, Facts(max(sizes), math.hypot(*sensitivities)))
    for number, (op, own, _, order, _) in enumerate(layers):
        pick = Sparse((1, len(layers)), torch.tensor([0]), torch.tensor([number]), torch.ones(1, dtype=torch.float64))
        kept = (Factor((1 + at,), (axis,), Identity(own.output_shape[axis])) for at, axis in enumerate(order))
        op.operands[0], picking = stacked, make_map(layout.shape, own.output_shape, [Factor((0,), (), pick), *kept])
        set_attribute(op, "material", compilation.bind("map", picking))
        set_attribute(op, LEVELS, 0)
