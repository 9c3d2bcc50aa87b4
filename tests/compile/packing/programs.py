"""Packs functions written in the notation of tensors, and runs the result on NumPy vectors."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebval
from xdsl.dialects import func, scf
from xdsl.ir import Block

from ringloom.compile.analysis.rows import independent_rows
from ringloom.compile.packing.graph import PackingRequest
from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.packing.pack import pack
from ringloom.compile.packing.recipe import Join, Split, Spread
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.emitter import Emitter, Traced, tensor_type
from ringloom.compile.tensor.values import Facts, layout_of, set_facts
from ringloom.ir import Builder, Program
from ringloom.ir.dialects import core, logical
from ringloom.ir.rewriting import reconcile_types
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, Rewriter
from tests.compile.packing.maps import Clear


def trace(function, *shapes, public=()):
    block = Block(arg_types=[tensor_type(shape, place not in public) for place, shape in enumerate(shapes)])
    emitter = Emitter({}, Builder(block))
    results = function(*(Traced(emitter, argument) for argument in block.args))
    emitter.builder.finish(*(result.value for result in (results if isinstance(results, tuple) else [results])))
    program = Program.from_function(block)
    for op in program.walk():
        arguments = [argument for region in op.regions for each in region.blocks for argument in each.args]
        for value in filter(is_encrypted, [*op.results, *arguments]):
            set_facts(value, Facts(1.0, 1.0))
    return Compilation(program, material_bindings=emitter.materials)


@dataclass(frozen=True)
class Packing:
    inputs: tuple
    results: tuple
    row_inputs: tuple


@dataclass
class Run:
    compilation: Compilation
    packing: Packing
    results: list
    clear: Clear
    depth: int


def run(compilation, slots, *inputs, request=None, rotations=None):
    """Checks on the way that polynomials see only [-1, 1], and that results hold nothing but their elements."""
    program, materials = compilation.program.clone(), dict(compilation.material_bindings)
    rows, keys = independent_rows(program.function(), materials), Keys.of(slots, rotations)
    pack(Compilation(program, material_bindings=materials), request or PackingRequest(), keys, Rewriter(program))
    reconcile_types(program)
    # All that the machine learns of the layouts has been through the text.
    program = Program.parse(program.to_text())
    block = program.function().body.block
    layouts = (
        [layout_of(x) if is_encrypted(x) else None for x in side] for side in (block.args, block.last_op.operands)
    )
    packing, machine = Packing(*map(tuple, layouts), rows), _Machine(Recipes(program, materials, keys), slots)
    arguments = [
        [(part, 0) for part in layout.pack(x, slots)] if layout else np.asarray(x)
        for x, layout in zip(inputs, packing.inputs, strict=True)
    ]
    ends, results = machine.run(block, arguments), []
    for layout, parts in zip(packing.results, ends, strict=True):
        vectors = np.stack([vector for vector, _ in parts])
        results.append(torch.from_numpy(layout.unpack(vectors)))
        np.testing.assert_allclose(vectors, layout.pack(results[-1], slots), atol=1e-8)
    depth = max(depth for parts in ends for _, depth in parts)
    return Run(Compilation(program, material_bindings=materials), packing, results, machine.clear, depth)


class _Machine:
    """Follows recipes. A packed tensor is a list of pairs: a vector, and the levels that it has taken."""

    def __init__(self, recipes, slots):
        self.recipes, self.slots, self.clear, self.values = recipes, slots, Clear(), {}

    def run(self, block, arguments):
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            if isinstance(op, func.ReturnOp | scf.YieldOp):
                return operands
            if isinstance(op, scf.ForOp):
                results = operands[3:]
                for index in range(*operands[:3]):
                    results = self.run(op.body.block, [index, *results])
            elif op in self.recipes:
                results = [self.follow(self.recipes[op], [x for x in operands if isinstance(x, list)])]
            elif isinstance(op, core.MaterialRef):
                results = [self.recipes.materials[op.get("symbol")].numpy()]
            else:
                results = [op.value.value.data] if op.name == "arith.constant" else operands
            self.values.update(zip(op.results, results, strict=True))
        raise AssertionError("a block has no terminator")

    def follow(self, recipe, operands):
        known = dict(zip(chain(*recipe.inputs), chain(*operands), strict=True))
        for step in recipe.steps:
            xs, depths = zip(*(known[part] for part in step.operands), strict=True)
            argument = len(step.results) if step.kind is Split else step.argument
            vectors, levels = self.evaluate(step.kind, argument, recipe.layout, *xs)
            assert levels == step.levels
            known.update((part, (x, levels + max(depths))) for part, x in zip(step.results, vectors, strict=True))
        return [known[part] for part in recipe.outputs]

    def evaluate(self, kind, argument, layout, *xs):
        if kind is logical.Rotate:
            return [self.clear.rotate(xs[0], argument)], 0
        if kind is Join:
            return [self.clear.join(*xs)], 0
        if kind is Split:
            return self.clear.split(xs[0], argument), 0
        if kind is logical.BlockTransform:
            return self.clear.transform(xs, argument), 1
        if kind is logical.Polynomial:
            assert np.abs(xs[0]).max() <= 1
            return [chebval(xs[0], argument)], (len(argument) - 1).bit_length()
        if kind is logical.Negate:
            return [-xs[0]], 0
        if isinstance(argument, Spread):
            argument = layout.pack(np.broadcast_to(self.values[argument.value], layout.shape))[argument.number]
        other = xs[1] if argument is None else argument
        x, y = xs[0], np.resize(other, self.slots)
        if kind is logical.Multiply:
            return [x * y], int(np.ndim(other) > 0 or not float(other).is_integer())
        return [x + y if kind is logical.Add else x - y], 0
