"""Runs the tensor passes, and then their program in the clear."""

import torch
from torch.utils import _pytree as pytree

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.pipelines.circuit import tensor_passes
from ringloom.compile.tensor import records
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp, PolynomialOp
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Pipeline


def prepare(function, example, **options):
    return Pipeline(tensor_passes()).run(capture_circuit(function, example, **options))


def run(compilation, *inputs):
    signature = records.read(compilation, Signature)
    scaled = [(x.double() / argument.unit)[None] for x, argument in zip(inputs, signature.arguments, strict=True)]
    results = Evaluator(compilation.program, compilation.material_bindings).run(scaled)
    return [value[0] * result.unit for value, result in zip(results, signature.results, strict=True)]


def assert_close(compilation, function, *inputs):
    """The program is within the error that its signature gives for approximation, which is within the allowed one."""
    with torch.no_grad():
        expected = pytree.tree_leaves(function(*(x.clone() for x in inputs)))
    results = records.read(compilation, Signature).results
    for got, want, result in zip(run(compilation, *inputs), expected, results, strict=True):
        assert got.shape == want.shape
        assert (result.approximation < result.allowed).all()
        error = (got - want.double()).abs()
        assert (error <= result.approximation + 0.02 * result.allowed).all(), (error.max(), result)


def operations(compilation, kind):
    return [op for op in compilation.program.walk() if isinstance(op, kind)]


def depth(compilation):
    """Levels along the longest path, with each loop body counted once and each map as one level."""
    depths = {}
    for op in compilation.program.walk():
        cost = int(isinstance(op, LinearOp | semantic.Multiply))
        if isinstance(op, PolynomialOp):
            cost = (len(material_of(op, compilation.material_bindings)) - 1).bit_length()
        start = max((depths.get(operand, 0) for operand in op.operands), default=0)
        depths |= {result: start + cost for result in op.results if is_encrypted(result)}
    return max(depths.values(), default=0)
