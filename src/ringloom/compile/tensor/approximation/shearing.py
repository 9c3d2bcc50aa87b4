"""Rewrites an attention on many tokens so that its scores are sheared, which `packing/sheared.py` then runs cheaply.

A softmax does not mind in which order each row has its keys, as long as its mask has the same.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.ckks.layout import width
from ringloom.compile.packing import costs
from ringloom.compile.packing.sheared import ShearedSchemes, batch_of
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation.attention import label_of_axis, scores_of, sum_along
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.contraction import SHEARED_GAIN, Contraction, labelled_axes, shear
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import Builder, get_attribute
from ringloom.ir.dialects.tensor import SoftmaxOp
from ringloom.pipeline import Compilation, Rewriter

# Fewer tokens, or fewer products of two numbers, leave slots to spare, and then a broadcast is faster.
_TOKEN_BITS = range(5, 11)
_LEAST_PRODUCTS = 2**17


def shear_attentions(compilation: Compilation, rewriter: Rewriter) -> None:
    for softmax in [op for op in compilation.program.walk() if isinstance(op, SoftmaxOp)]:
        _shear(softmax, compilation, rewriter)
    remove_dead_operations(compilation.program.function().body.block)


def _shear(softmax: Operation, compilation: Compilation, rewriter: Rewriter) -> None:
    materials, request = compilation.material_bindings, records.read(compilation, Request)
    scores, found = scores_of(softmax, materials), sum_along(softmax, materials)
    if scores is None or found is None or scores.has_bias:
        return
    (last, port), axis = found, get_attribute(softmax, "axis")
    before, after = Contraction.of(scores.product), Contraction.of(last)
    first, second = _sheared(before, before.output, softmax), _sheared(after, (after.left, after.right)[port], softmax)
    if first is None or second is None or not _has_keys(request, first, second):
        return
    queries = labelled_axes(shape_of(softmax.operands[0]), before.output)[first.sheared[0]]
    length = first.sizes[first.sheared[1]]
    shape = tuple(length if at == axis else size for at, size in enumerate(shape_of(softmax.operands[0])))

    def emitter(op: Operation) -> Emitter:
        return Emitter(materials, replace(Builder.before(last), location=op.location))

    def contracted(op: Operation, contraction: Contraction, own: Traced, port: int, shape: tuple[int, ...]) -> Traced:
        """With `own` as that operand, and the other one padded to the full length."""
        other = Traced(emitter(op), op.operands[1 - port])
        at = labelled_axes(other.shape, (contraction.right, contraction.left)[port])[contraction.sheared[1]]
        if other.shape[at] < length:
            numbers = _numbers(other.shape, at, length)
            # Keys are padded with other keys, so that the masked scores lie in the range of the rest.
            other = other.gather(numbers if op is last else numbers.where(numbers >= 0, numbers.roll(length // 2, at)))
        x, y = (other, own) if port else (own, other)
        return x.contract(y, contraction.equation, shape, contraction.sheared) / SHEARED_GAIN

    x = contracted(scores.product, first, Traced(emitter(scores.product), scores.queries), 1 - scores.keys, shape)
    mask = emitter(softmax).wrap(softmax.operands[1])
    sizes = [1] * (len(shape) - mask.ndim) + list(mask.shape)
    numbers = _numbers(tuple(sizes), axis, length, shape_of(softmax.operands[0])[axis])
    numbers = shear(numbers.expand([shape[at] if at == queries else -1 for at in range(len(shape))]), queries, axis)
    mask = mask.gather(numbers) if isinstance(mask, Traced) else mask.flatten()[numbers] * (numbers >= 0)
    shares, _ = Traced(emitter(softmax), (x * scores.gain).value).softmax(axis, mask)
    rewriter.replace(last, contracted(last, second, Traced(emitter(last), shares.value), port, after.shape).value)


def _sheared(contraction: Contraction, term: str, softmax: Operation) -> Contraction | None:
    """With its keys padded to a power of two, if it has one axis each of queries, keys and features, large enough."""
    keys, batch, sizes = label_of_axis(softmax, term), batch_of(contraction), contraction.sizes
    queries = [label for label in term if label not in batch + keys]
    if len(queries) != 1 or len(sizes) != len(batch) + 3 or math.prod(sizes.values()) < _LEAST_PRODUCTS:
        return None
    if (bits := width(sizes[keys])) != width(sizes[queries[0]]) or bits not in _TOKEN_BITS:
        return None
    return replace(contraction, sizes=sizes | {keys: 1 << bits}, sheared=queries[0] + keys)


def _has_keys(request: Request, *contractions: Contraction) -> bool:
    """Given parameters may have too few slots, and a given interface may lack the keys."""
    if request.config is None:
        return True
    keys = Keys.of(request.config.slots, request.rotations, conjugates=request.conjugates)
    for each in contractions:
        shapes, own = (
            [each.lengths(each.left), each.lengths(each.right)],
            replace(each, shape=each.lengths(each.output)),
        )
        if all(scheme.work >= costs.PROHIBITIVE for scheme in ShearedSchemes(own, shapes, keys).likely):
            return False
    return True


def _numbers(shape: tuple[int, ...], axis: int, length: int, used: int | None = None) -> Tensor:
    """The row-major numbers of a tensor's elements, with the `axis` broadcast to `used` and padded with −1."""
    numbers = torch.arange(math.prod(shape)).reshape(shape).movedim(axis, -1)
    numbers = numbers.expand(*numbers.shape[:-1], used or shape[axis])
    return torch.nn.functional.pad(numbers, (0, length - numbers.shape[-1]), value=-1).movedim(-1, axis)
