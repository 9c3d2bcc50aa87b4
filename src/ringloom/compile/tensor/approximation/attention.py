"""What a softmax can leave to the contractions before and after it, at no level of its own.

A softmax does not change if one vector w is taken from all its keys, as each query q then loses q · w from all its
scores. So w is fitted by least squares to make q · w follow the logarithm of the denominator, which narrows its range.
And a weighted sum of values can be divided by the denominator afterwards, so that the reciprocal runs beside it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.contraction import SHEARED_GAIN, Contraction, labelled_axes
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.maps.blocks import Identity
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import Builder, get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, LinearOp
from ringloom.ir.rewriting import users

# A fit takes at least so many queries for each of its numbers, and this share of their mean square as its ridge.
_QUERIES_PER_NUMBER = 8
_RIDGE = 1e-3


class Scores(NamedTuple):
    """A softmax's operand as `gain` times the `einsum` of a `product`, perhaps plus a bias.

    `keys` is the number of that operand of the product.
    """

    product: Operation
    keys: int
    gain: float
    has_bias: bool

    @property
    def queries(self) -> SSAValue:
        return self.product.operands[1 - self.keys]

    def fit(self, queries: Tensor, logs: Tensor, row_axis: int | None) -> tuple[Tensor, Tensor, Tensor] | None:
        """For each of several `logs` [several, samples, ...]: what to take from the keys, what that leaves of it, and
        what it leaves on samples that a fit has not seen. Rows, along `row_axis` of the queries, share their fit.
        """
        contraction = Contraction.of(self.product)
        own, other = (contraction.left, contraction.right)[:: 1 if self.keys else -1]
        row = [label for label, axis in labelled_axes(shape_of(self.queries), own).items() if axis == row_axis]
        kept = "".join(label for label in contraction.output if label in own)
        heads = "".join(label for label in other if label in kept and label not in row)
        summed = "".join(label for label in other if label in contraction.summed)
        pooled = "".join(label for label in kept if label not in heads)
        x = torch.einsum(f"Z{own}->Z{heads}{pooled}{summed}", queries.reshape(-1, *contraction.lengths(own)))
        y = torch.einsum(f"YZ{kept}->Z{heads}{pooled}Y", logs.reshape(*logs.shape[:2], *contraction.lengths(kept)))
        sizes = [len(y), *(torch.Size(contraction.lengths(term)).numel() for term in (heads, pooled))]
        x, by_label, y = x.reshape(*sizes, -1).double() * self.gain, y.shape, y.reshape(*sizes, -1)
        if len(x) < 4 or sizes[0] * sizes[2] < 2 * _QUERIES_PER_NUMBER * x.shape[-1]:
            return None

        def weights(part: slice) -> Tensor:
            # An offset for each position takes the means.
            a, b = ((z[part] - z[part].mean(0)).transpose(0, 1).flatten(1, 2) for z in (x, y))
            gram = a.mT @ a
            ridge = _RIDGE * gram.diagonal(0, 1, 2).mean(1).clamp_min(1e-30)[:, None, None] * torch.eye(a.shape[2])
            return torch.linalg.solve(gram + ridge, a.mT @ b)

        def like_logs(z: Tensor) -> Tensor:
            return torch.einsum(f"Z{heads}{pooled}Y->YZ{kept}", z.reshape(by_label)).reshape(logs.shape)

        best, unseen, halves = weights(slice(None)), y.clone(), (slice(0, None, 2), slice(1, None, 2))
        for half, rest in (halves, halves[::-1]):
            unseen[half] -= x[half] @ weights(rest)
        order = "".join(label for label in other if label in heads + summed)
        shift = torch.einsum(f"{heads}{summed}Y->Y{order}", best.reshape(*contraction.lengths(heads + summed), -1))
        shape = _with_ones(shape_of(self.product.operands[self.keys]), other, order)
        return shift.reshape(-1, *shape), like_logs(y - x @ best), like_logs(unseen)

    def shift_keys(self, shift: Tensor, materials: Materials) -> None:
        keys = Traced(Emitter.before(self.product, materials), self.product.operands[self.keys])
        self.product.operands[self.keys] = (keys - shift).value


def scores_of(softmax: Operation, materials: Materials) -> Scores | None:
    """None unless the softmax alone reads such a product, and nothing reads its logarithm."""
    value, gain, has_bias = softmax.operands[0], 1.0, False
    while value.has_one_use() and isinstance(op := value.owner, Operation) and not softmax.results[1].uses:
        constant = constant_of(op.operands[1], materials) if len(op.operands) == 2 else None
        if isinstance(op, ContractOp) and op.parent is softmax.parent:
            contraction = Contraction.of(op)
            label = label_of_axis(softmax, contraction.output)
            having = [at for at, term in enumerate((contraction.left, contraction.right)) if label and label in term]
            own = (contraction.right, contraction.left)[having[0]] if len(having) == 1 else ""
            is_attention = own and contraction.summed and set(contraction.output) - set(own) == {label}
            gain *= SHEARED_GAIN if contraction.sheared else 1
            return Scores(op, having[0], gain, has_bias) if is_attention else None
        if isinstance(op, semantic.Multiply) and constant is not None and constant.numel() == 1:
            gain *= constant.item()
        elif isinstance(op, semantic.Add):
            has_bias = True
        elif not _keeps_long_axes(op, materials):
            return None
        value = op.operands[0]
    return None


def sum_along(softmax: Operation, materials: Materials) -> tuple[Operation, int] | None:
    """The contraction that sums along a softmax and no other of its axes, if nothing else reads it; and its port."""
    value = softmax.results[0]
    while value.has_one_use() and _keeps_long_axes(op := next(users(value)), materials):
        value = op.results[0]
    op = next(users(value), softmax)
    if not value.has_one_use() or not isinstance(op, ContractOp) or op.parent is not softmax.parent:
        return None
    contraction, port = Contraction.of(op), int(op.operands[1] is value)
    return (
        (op, port)
        if contraction.summed == label_of_axis(softmax, (contraction.left, contraction.right)[port])
        else None
    )


def divide_later(softmax: Operation, factor: Traced) -> bool:
    """Multiplies by `factor` the contraction that sums along a softmax, and says whether there is one."""
    if (found := sum_along(softmax, materials := factor.emitter.materials)) is None:
        return False
    contraction, result = Contraction.of(found[0]), found[0].results[0]
    term = (contraction.left, contraction.right)[found[1]]
    kept = [label for label in term if label in contraction.output]
    order = sorted(range(len(kept)), key=lambda at: contraction.output.index(kept[at]))
    emitter, uses = Emitter(materials, Builder.after(result)), list(result.uses)
    factor = Traced(emitter, factor.value)
    if order != sorted(order):
        factor = factor.reshape(contraction.lengths("".join(kept))).permute(order)
    divided = Traced(emitter, result) * factor.reshape(_with_ones(contraction.shape, contraction.output, "".join(kept)))
    for use in uses:
        use.operation.operands[use.index] = divided.value
    return True


def label_of_axis(softmax: Operation, term: str) -> str:
    axes = labelled_axes(shape_of(softmax.operands[0]), term)
    return next((label for label, axis in axes.items() if axis == get_attribute(softmax, "axis")), "")


def _with_ones(shape: tuple[int, ...], term: str, kept: str) -> list[int]:
    """The shape that has the labels of `term`, with a length of 1 for all but the `kept` ones."""
    axes = {axis for label, axis in labelled_axes(shape, term).items() if label in kept}
    return [size if axis in axes else 1 for axis, size in enumerate(shape)]


def _keeps_long_axes(op: Operation, materials: Materials) -> bool:
    """Whether it only adds or drops axes of length 1."""
    if not isinstance(op, LinearOp):
        return False
    linear = material_of(op, materials)
    before, after = ([size for size in shape if size > 1] for shape in (linear.input_shape, linear.output_shape))
    factors = sorted(linear.factors, key=lambda factor: factor.inputs)
    ends = [[axis for factor in factors for axis in factor[side]] for side in range(2)]
    is_in_order = all(axes == sorted(axes) for axes in ends)
    return (
        linear.gain == 1
        and before == after
        and is_in_order
        and all(isinstance(factor.block, Identity) for factor in factors)
    )
