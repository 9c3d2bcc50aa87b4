"""Rules for sums of products: a linear map with a constant operand, a contraction of two encrypted matrices, and
else a broadcast, a product and a sum."""

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.model.pieces import mapped_from, numbered
from ringloom.compile.frontends.model.rules.table import Call, Value, rule
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.compile.tensor.maps.blocks import Dense, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import make_map, matrix_block
from ringloom.compile.tensor.maps.linear_map import Factor

Labels = Sequence[Any]

# A weighted sum longer than this keeps its sum apart, which takes a logarithmic number of rotations.
_LONG_SUM = 1024
# A product with a side shorter than this has too few diagonals for baby and giant steps, and its broadcasts are small.
# So it is written out at once, which lets them leave loops, be shared, and merge with the maps around them.
_SHORTEST_SIDE = 16


def contract(x: Value, left: Labels, y: Value, right: Labels, output: Labels) -> Value:
    """`einsum` of two operands, neither of which repeats a label. An axis of length 1 broadcasts."""
    sizes: dict[Any, int] = {}
    for label, size in (*zip(left, x.shape, strict=True), *zip(right, y.shape, strict=True)):
        sizes[label] = max(size, sizes.get(label, 1))
    if isinstance(x, Tensor):
        x, left, y, right = y, right, x, left
    if isinstance(y, Tensor) and not y.any():
        return torch.zeros([sizes[label] for label in output], dtype=torch.float64)
    (x, left), (y, right) = _untransposed(x, left), _untransposed(y, right)
    own, other = (
        [label for label, size in zip(*pair, strict=True) if size > 1] for pair in ((left, x.shape), (right, y.shape))
    )
    summed = [label for label in sizes if label not in output]
    new = [label for label in other if label not in own and label in output]
    if is_secret(x) and isinstance(y, Tensor) and (new or 1 < math.prod(sizes[label] for label in summed) <= _LONG_SUM):
        weight = y.double().reshape([sizes[label] for label in other])
        return _weigh(x, list(left), own, weight, other, list(output), sizes)
    free = [label for label in own if label not in other and label in output]
    inner = [label for label in own if label in other and label not in output]
    shortest = min(math.prod(sizes[label] for label in side) for side in (free, inner, new))
    if is_secret(x) and is_secret(y) and shortest >= _SHORTEST_SIDE:
        x, y = (
            v.sum([at for at, label in enumerate(term) if label in summed and label not in inner], True)
            for v, term in ((x, left), (y, right))
        )
        letters = dict(zip([label for label in (*output, *inner) if sizes[label] > 1], ascii_letters, strict=False))
        terms = ("".join(letters.get(label, "") for label in term) for term in (own, other, output))
        return x.contract(y, "{},{}->{}".format(*terms), tuple(sizes[label] for label in output))
    # The operands keep the order of the larger one's axes, so that it needs no rearrangement.
    larger = left if math.prod(x.shape) >= math.prod(y.shape) else right
    order = [*larger, *(label for label in sizes if label not in larger)]
    product = _spread(x, left, order) * _spread(y, right, order)
    return reduce_to(product, order, output)


def _untransposed(x: Value, labels: Labels) -> tuple[Value, Labels]:
    """The tensor behind a permutation of axes, so that x and its transpose are multiplied in the same layout."""
    if not isinstance(x, Traced) or (mapped := mapped_from(x)) is None:
        return x, labels
    source, linear = mapped
    moves = {
        f.inputs[0]: f.outputs[0]
        for f in linear.factors
        if isinstance(f.block, Identity) and len(f.inputs + f.outputs) == 2
    }
    if linear.gain != 1 or not len(moves) == len(linear.input_shape) == x.ndim:
        return x, labels
    return source, [labels[moves[axis]] for axis in range(x.ndim)]


def _spread(x: Value, labels: Labels, order: Labels) -> Value:
    x = x.double().permute([labels.index(label) for label in order if label in labels])
    sizes = iter(x.shape)
    return x.reshape([next(sizes) if label in labels else 1 for label in order])


def reduce_to(x: Value, labels: Labels, output: Labels) -> Value:
    """Sums the axes that the output lacks, and puts the others in its order."""
    if summed := [axis for axis, label in enumerate(labels) if label not in output]:
        x = x.sum(summed)
    kept = [label for label in labels if label in output]
    return x.permute([kept.index(label) for label in output])


def _weigh(
    x: Traced,
    left: list[Any],
    own: list[Any],
    weight: Tensor,
    right: list[Any],
    output: list[Any],
    sizes: dict[Any, int],
) -> Traced:
    shared = [label for label in own if label in right and label in output]
    summed = [label for label in own if label in right and label not in output]
    new = [label for label in output if label in right and label not in own]
    counts = [math.prod(sizes[label] for label in group) for group in (shared, new, summed)]
    stack = reduce_to(weight, right, [*shared, *new, *summed]).reshape(counts)
    block = matrix_block(stack[0])
    if shared:
        rows, columns, values = Dense(stack.flatten(0, 1)).entries()
        block = Sparse(
            (counts[0] * counts[1], counts[0] * counts[2]), rows, rows // counts[1] * counts[2] + columns, values
        )
    factors = [Factor(tuple(map(left.index, shared + summed)), tuple(map(output.index, shared + new)), block)]
    for label in own:
        if label not in right:
            axes = (output.index(label),) if label in output else ()
            factors.append(
                Factor((left.index(label),), axes, Identity(sizes[label]) if axes else Ones(1, sizes[label]))
            )
    return x.linear(make_map(x.shape, [sizes[label] for label in output], factors))


def matmul(x: Value, y: Value) -> Value:
    left = [*range(2 - x.ndim, 0), "row", "inner"][-x.ndim :]
    right = ["inner"] if y.ndim == 1 else [*range(2 - y.ndim, 0), "inner", "column"]
    output = [*range(2 - max(x.ndim, y.ndim), 0), *(label for label in ("row", "column") if label in left + right)]
    return contract(x, left, y, right, output)


@rule("matmul mm bmm mv dot vdot")
def _matmul(call: Call, x: Value, y: Value) -> Value:
    return matmul(x, y)


@rule("addmm addmv addbmm baddbmm")
def _add_matmul(call: Call, bias: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = matmul(x, y).sum([0]) if call.name == "addbmm" else matmul(x, y)
    return product * alpha + bias * beta if beta else product * alpha


@rule("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value = None) -> Value:
    rows = list(range(x.ndim - 1))
    right = ["column", "inner"][-weight.ndim :]
    product = contract(x, [*rows, "inner"], weight, right, rows + right[:-1])
    return product if bias is None else product + bias


@rule("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Value], path: object = None) -> Value:
    terms, arrow, result = equation.replace(" ", "").partition("->")

    def labels(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]

    inputs = [labels(term, operand.ndim) for term, operand in zip(terms.split(","), operands, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    output = labels(result, len(call.shape))
    pairs = [_take_diagonals(operand, term) for operand, term in zip(operands, inputs, strict=True)]
    x, left = pairs[0]
    for place, (y, right) in enumerate(pairs[1:], 2):
        needed = {*output, *(label for _, term in pairs[place:] for label in term)}
        kept = output if place == len(pairs) else [label for label in dict.fromkeys(left + right) if label in needed]
        x, left = contract(x, left, y, right, kept), kept
    return reduce_to(x, left, output) if len(pairs) == 1 else x


def _take_diagonals(x: Value, labels: list[Any]) -> tuple[Value, list[Any]]:
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == len(labels):
        return x, labels
    numbers = x if isinstance(x, Tensor) else numbered(x)
    taken = torch.einsum(numbers, [distinct.index(label) for label in labels], list(range(len(distinct))))
    return taken if isinstance(x, Tensor) else x.gather(taken), distinct
