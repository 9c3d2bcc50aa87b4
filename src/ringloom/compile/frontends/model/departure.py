"""Finds the first call at which a captured program departs from what PyTorch computes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from xdsl.ir import SSAValue

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.frontends.model.lowering import Lowering
from ringloom.compile.frontends.model.program import lower_trace
from ringloom.compile.frontends.model.sources import source_of_node
from ringloom.compile.frontends.model.tracing import Trace, one_at_a_time
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.signature import Argument

# A call departs from PyTorch's own result where it is off by more than this many roundings of its dtype,
_ROUNDINGS = 64
# and by more than this share of the tolerance.
_SHARE = 1 / 16


class _Recording(Interpreter):
    """Keeps a copy of each call's result, as a later call may write to it."""

    values: dict[Node, Tensor]

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, Tensor) and node.op == "call_function" and not result.is_complex():
            self.values[node] = result.detach().to_dense().clone()
        return result


def first_departure(
    trace: Trace, arguments: Sequence[Argument], inputs: Sequence[Tensor], tolerance: float, samples: Sequence[Tensor]
) -> str:
    """A sentence that names the first call that departs on these inputs, and its place in the user's code.

    `samples` are those that the trace was lowered with.
    """
    lowered: dict[Node, Any] = {}

    class Recorded(Lowering):
        def _evaluate(self, node: Node, *others: Any) -> Any:
            lowered[node] = super()._evaluate(node, *others)
            return lowered[node]

    compilation = lower_trace(trace, arguments, samples=samples, kind=Recorded).compilation
    ours: dict[SSAValue, Tensor] = {}

    def keep(value: SSAValue, tensor: Tensor) -> Tensor:
        ours[value] = tensor[0]
        return tensor

    Evaluator(compilation.program, compilation.material_bindings).run([x.double()[None] for x in inputs], keep)
    places = zip(trace.module.graph.find_nodes(op="placeholder"), trace.constants, strict=True)
    dtypes = [node.meta["val"].dtype for node, constant in places if constant is None]
    given = (x.to(dtype, copy=True) for x, dtype in zip(inputs, dtypes, strict=True))
    theirs = _Recording(trace.module)
    theirs.values = {}
    # The markers of a loop have no meaning on real tensors, so the comparison ends at the first.
    with one_at_a_time(), torch.no_grad(), suppress(Exception):
        theirs.run(*(next(given) if constant is None else constant.clone() for constant in trace.constants))
    for node, expected in theirs.values.items():
        got = ours.get(found.value) if isinstance(found := lowered.get(node), Traced) else found
        if isinstance(got, Tensor) and got.shape == expected.shape and (finite := expected.isfinite()).any():
            rounding = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
            error = (got.double() - expected.double())[finite].abs().max()
            size = expected[finite].double().abs().max()
            if not error <= max(_ROUNDINGS * rounding, _SHARE * tolerance) * size:
                place = f" at {source}" if (source := source_of_node(node)) and str(source) else ""
                return f"The first call that departs is {node.target}{place}, by {error:.3g}"
    return "No single call departs, so the function may depend on something besides its tensors, or differ between runs"
