"""Takes a softmax's scores apart into the scores themselves and a mask, however the function has put them together.

PyTorch masks by adding or filling in a very low number, which no polynomial can span. A circuit multiplies the
exponentials by zeros and ones instead.
"""

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from ringloom.compile.frontends.model.pieces import mapped_from, numbered
from ringloom.compile.frontends.model.rules.table import Value
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import MASKED
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects import torch as calls
from ringloom.ir.rewriting import producer
from ringloom.support.torch_private import pytree

# Before a softmax, no bias is this low. Masks of -1e4 are common too, and are told from a bias by having two values.
_CERTAINLY_MASKED = -1e8


def is_masking(value: object) -> bool:
    """Whether it is one number, of the kind that a mask fills in."""
    if isinstance(value, Tensor) and value.numel() and bool((value == value.flatten()[0]).all()):
        value = value.flatten()[0].item()
    return isinstance(value, int | float) and (value == MASKED or value <= _CERTAINLY_MASKED)


def without_mask(x: Value) -> tuple[Value, Value]:
    """The finite part of a value, and 1 where that counts or 0 where it is masked. The second is None for no mask."""
    if not isinstance(x, Traced):
        return _of_constant(torch.as_tensor(x, dtype=torch.float64))
    if (filled := x.emitter.filled.get(x.value)) is not None:
        inner, mask = without_mask(filled[0])
        return inner, _both(mask, filled[1])
    if not x.encrypted:
        if not _may_mask(x.value, x.emitter):
            return x, None
        mask = x.emitter.call("torch.gt", x.shape, x, MASKED).double()
        return x.emitter.call("torch.clamp", x.shape, x.double(), MASKED) * mask, mask
    if (mapped := mapped_from(x)) is not None:
        return _of_rearranged(x, *mapped)
    if not isinstance(op := x.value.owner, semantic.Add | semantic.Multiply):
        return x, None
    first, second = map(x.emitter.wrap, op.operands)
    if isinstance(op, semantic.Multiply):
        if isinstance(first, Traced) and is_masking(second) and _is_whole(first.value, x.emitter):
            return torch.zeros(()), 1 - first
        inner, mask = without_mask(first) if isinstance(second, Tensor) and (second > 0).all() else (x, None)
        return (x, None) if mask is None else (inner * second, mask)
    (left, left_mask), (right, right_mask) = map(without_mask, (first, second))
    return (x, None) if left_mask is None and right_mask is None else (left + right, _both(left_mask, right_mask))


def _both(first: Value, second: Value) -> Value:
    return second if first is None else first if second is None else first * second


def _of_constant(constant: Tensor) -> tuple[Tensor, Tensor | None]:
    low = constant <= (MASKED if constant.max() == 0 and len(constant.unique()) == 2 else _CERTAINLY_MASKED)
    return (constant, None) if low.all() or not low.any() else (constant.where(~low, 0), (~low).double())


def _of_rearranged(x: Traced, source: Traced, linear: LinearMap) -> tuple[Value, Value]:
    inner, mask = without_mask(source) if linear.is_gather and linear.gain == 1 else (x, None)
    if mask is None:
        return x, None
    places = linear.apply(numbered(source).double() + 1).long() - 1

    def moved(value: Value) -> Value:
        value = value.expand(source.shape)
        if isinstance(value, Tensor):
            return linear.apply(value.double())
        return value.linear(linear) if value.encrypted else value.gather(places)

    return moved(inner), moved(mask) + (places < 0)


def _is_whole(value: SSAValue, emitter: Emitter) -> bool:
    """Whether it follows from zeros and ones by sums, products and rearrangements."""
    if (constant := constant_of(value, emitter.materials)) is not None:
        return bool((constant == constant.double().round()).all())
    if (op := producer(value)) is None:
        return value in emitter.binary
    mapped = mapped_from(Traced(emitter, value))
    keeps_whole = (
        mapped[1].is_gather if mapped else isinstance(op, semantic.Add | semantic.Subtract | semantic.Multiply)
    )
    return value in emitter.binary or (keeps_whole and all(_is_whole(operand, emitter) for operand in op.operands))


def _may_mask(value: SSAValue, emitter: Emitter) -> bool:
    """Whether a very low number enters a public value."""
    seen, waiting = {value}, [value]
    while waiting:
        if (op := producer(current := waiting.pop())) is None:
            continue
        numbers = [constant_of(current, emitter.materials)]
        numbers += pytree.tree_leaves(calls.call_arguments(op, op.operands)) if isinstance(op, calls.Call) else []
        if any(is_masking(x.double().min() if isinstance(x, Tensor) and x.numel() else x) for x in numbers):
            return True
        waiting += set(op.operands) - seen
        seen.update(op.operands)
    return False
