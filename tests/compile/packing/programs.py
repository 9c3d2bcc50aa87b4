"""Packs functions written in the notation of tensors, and runs the result on NumPy vectors."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebval
from xdsl.dialects import func, scf
from xdsl.ir import Block

from ringloom.compile.passes.packing import Pack, Packing, PackingRequest
from ringloom.compile.tensor.emitter import Emitter, Traced, tensor_type
from ringloom.compile.tensor.values import Facts, set_facts
from ringloom.ir import Builder, Program
from ringloom.ir.dialects import core, logical, packed
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, Pipeline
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


@dataclass
class Run:
    compilation: Compilation
    packing: Packing
    results: list
    clear: Clear
    depth: int


def run(compilation, slots, *inputs, request=None):
    """Checks on the way that polynomials see only [-1, 1], and that results hold nothing but their elements."""
    compilation = Compilation(
        compilation.program, {PackingRequest: request or PackingRequest()}, (), dict(compilation.material_bindings)
    )
    compilation = Pipeline([Pack(slots)]).run(compilation)
    packing, machine = compilation.workspace[Packing], _Machine(compilation.material_bindings, slots)
    arguments = []
    for x, layout in zip(inputs, packing.inputs, strict=True):
        arguments += [(part, 0) for part in layout.pack(x, slots)] if layout else [(np.asarray(x), 0)]
    parts = machine.run(compilation.program.function().body.block, arguments)
    results, rest = [], iter(parts)
    for layout in packing.results:
        vectors = np.stack([next(rest)[0] for _ in range(layout.count)])
        results.append(torch.from_numpy(layout.unpack(vectors)))
        np.testing.assert_allclose(vectors, layout.pack(results[-1], slots), atol=1e-8)
    return Run(compilation, packing, results, machine.clear, max(depth for _, depth in parts))


class _Machine:
    """A value is a vector and the levels that it has taken."""

    def __init__(self, materials, slots):
        self.materials, self.slots, self.clear, self.values = materials, slots, Clear(), {}

    def run(self, block, arguments):
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            if isinstance(op, func.ReturnOp | scf.YieldOp):
                return operands
            if isinstance(op, scf.ForOp):
                results = operands[3:]
                for index in range(*(x for x, _ in operands[:3])):
                    results = self.run(op.body.block, [(index, 0), *results])
            else:
                vectors, levels = self.evaluate(op, *(x for x, _ in operands))
                results = [(x, levels + max((depth for _, depth in operands), default=0)) for x in vectors]
            self.values.update(zip(op.results, results, strict=True))
        raise AssertionError("a block has no terminator")

    def evaluate(self, op, *xs):
        if isinstance(op, logical.Add | logical.Subtract | logical.Multiply):
            x, y = (np.resize(each, self.slots) for each in xs)
            if isinstance(op, logical.Multiply):
                return [x * y], int(np.ndim(xs[1]) > 0 or not float(xs[1]).is_integer())
            return [x + y if isinstance(op, logical.Add) else x - y], 0
        if isinstance(op, core.MaterialRef):
            return [self.materials[op.get("symbol")]], 0
        if isinstance(op, logical.Rotate):
            return [self.clear.rotate(xs[0], op.get("shift"))], 0
        if isinstance(op, logical.BlockTransform):
            return self.clear.transform(xs[:-1], xs[-1]), 1
        if isinstance(op, logical.Polynomial):
            assert np.abs(xs[0]).max() <= 1
            return [chebval(xs[0], op.get("coefficients"))], (len(op.get("coefficients")) - 1).bit_length()
        if isinstance(op, packed.Pack):
            layout = packed.layout_of(op)
            return list(layout.pack(np.broadcast_to(xs[0], layout.shape))), 0
        if op.name == "arith.constant":
            return [op.value.value.data], 0
        assert op.get("ringloom.call.target") == "double"
        return xs, 0
