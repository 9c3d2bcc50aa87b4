"""Walks a graph of ATen calls: folds constants, leaves public work to run time, and lowers encrypted work by rule."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from ringloom.compile.export import control
from ringloom.compile.export.decomposition import decompose
from ringloom.compile.export.mutation import Mutations, functional_form
from ringloom.compile.export.rules import RULES, Call, Unsupported, explain_missing
from ringloom.compile.export.rules.elementwise import refuse_rounding
from ringloom.compile.export.sources import source_of_node
from ringloom.compile.export.tracing import Trace
from ringloom.compile.tensor.emitter import Emitter, Traced, is_secret
from ringloom.compile.tensor.maps import zero_map
from ringloom.errors import CaptureError
from ringloom.ir.dialects.torch import audited_target
from ringloom.ir.locations import Source, make_location

# These read only the shape of their first operand, or always give the same answer on it.
_SHAPE_ONLY = re.compile(r"\w+_like|new_(zeros|ones|full|empty)|sym_(size|numel)|zero")
_IGNORED = ("_assert", "sym_constrain", "_linalg_check")


class _Failed:
    """Stands for a value that could not be lowered, so that the walk can go on to find other faults."""


class Lowering:
    """Lowers one trace. A value is a `Traced`, a constant tensor, a Python literal, or a list of those."""

    def __init__(self, emitter: Emitter, inputs: Sequence[Traced]) -> None:
        self.emitter, self._inputs = emitter, inputs
        self._source = Source()
        self._faults: dict[str, None] = {}
        self._weights: set[Node] = set()

    def run(self, trace: Trace) -> list[Traced]:
        """The encrypted results. Raises one `CaptureError` for all that is unsupported."""
        inputs = iter(self._inputs)
        arguments = [next(inputs) if constant is None else _widened(constant) for constant in trace.constants]
        placeholders = trace.module.graph.find_nodes(op="placeholder")
        self._weights = {node for node, data in zip(placeholders, trace.constants, strict=True) if data is not None}
        with torch.no_grad():
            results = self.graph(trace.module, arguments, trace.outputs)
        if self._faults:
            faults = "".join(f"\n  {fault}" for fault in self._faults)
            raise CaptureError(f"the function does what a circuit cannot:{faults}")
        if any(0 in result.shape for result in results):
            raise CaptureError("the function returns a tensor with no elements; leave it out")
        return [self.encrypted(result) for result in results]

    def encrypted(self, value: Traced | Tensor) -> Traced:
        """The value as an encrypted one, by adding it to encrypted zeros if it is public."""
        if isinstance(value, Traced) and value.encrypted:
            return value
        anchor = next(argument for argument in self._inputs if argument.encrypted)
        shape = tuple(value.shape)
        return (anchor * 0.0 if anchor.shape == shape else anchor.linear(zero_map(anchor.shape, shape))) + value

    def graph(self, module: GraphModule, arguments: Sequence[object], outputs: Any = None) -> Any:
        """Lowers a graph on the given placeholders, and returns its outputs."""
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        frame = Mutations(dict(zip(placeholders, arguments, strict=True)), self._evaluate, self._weights)
        self.nodes([node for node in nodes if node.op in ("get_attr", "call_function")], frame)
        try:
            return map_arg(nodes[-1].args[0] if outputs is None else outputs, frame.read)
        except Unsupported as fault:
            raise CaptureError(str(fault)) from None

    def nodes(self, nodes: Sequence[Node], frame: Mutations) -> None:
        index = 0
        while index < len(nodes):
            node, outer = nodes[index], self._source
            self._locate(source_of_node(node) or outer)
            end = control.end_of_loop(nodes, index)
            try:
                if end is not None:
                    frame.values[nodes[end]] = control.repeat(self, nodes[index : end + 1], frame)
                elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable and _name(node)[-1] == "_":
                    frame.write(node, self._evaluate(node, frame))
                else:
                    frame.values[node] = self._evaluate(node, frame)
            except Unsupported as fault:
                if str(fault):
                    self._faults[f"{self._source}: {fault}" if str(self._source) else str(fault)] = None
                frame.values[nodes[end or index]] = _Failed()
            self._locate(outer)
            index = (end or index) + 1

    def _locate(self, source: Source) -> None:
        self._source = source
        self.emitter.builder.location = make_location(source.file, source.line, source.layer)

    def check(self, values: object) -> None:
        """Gives up, with nothing new to say, on values that follow from an earlier fault."""
        if any(isinstance(leaf, _Failed) for leaf in pytree.tree_leaves(values)):
            raise Unsupported("")

    def _evaluate(self, node: Node, frame: Mutations) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return _widened(found) if isinstance(found, Tensor) else found
        name = _name(node)
        target: Any = node.target
        if name.startswith(_IGNORED):
            return None
        args, kwargs = map_arg(node.args, frame.read), dict(map_arg(node.kwargs, frame.read))
        if any(isinstance(leaf, _Failed) for leaf in pytree.tree_leaves((args, kwargs))):
            return self._evaluate_after_fault(node, args, kwargs)
        if name in control.FORMS:
            return control.FORMS[name](self, *args, **kwargs)
        if isinstance(target, OpOverload):
            return self._call(functional_form(target), node, args, kwargs)
        if target is operator.getitem or not any(isinstance(leaf, Traced) for leaf in pytree.tree_leaves(args)):
            return target(*args, **kwargs)
        raise Unsupported(explain_missing(name))

    def _evaluate_after_fault(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Goes on with stand-ins for the values that failed, where their shapes are known."""

        def stand_in(value: object, source: object) -> object:
            if not isinstance(value, _Failed):
                return value
            meta = source.meta.get("val") if isinstance(source, Node) else None
            if not isinstance(meta, Tensor) or not all(isinstance(size, int) for size in meta.shape):
                raise Unsupported("")
            zeros = torch.zeros(meta.shape, dtype=meta.dtype)
            return self.encrypted(zeros) if meta.dtype.is_floating_point or node.args[0] is source else zeros

        if not isinstance(node.target, OpOverload):
            raise Unsupported("")
        args, kwargs = pytree.tree_map(stand_in, (args, kwargs), (node.args, dict(node.kwargs)))
        return self._call(functional_form(node.target), node, args, kwargs)

    def _call(self, op: OpOverload, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        call = Call(self.emitter, op, node, *pytree.tree_map(_in_float64, (tuple(args), kwargs)))
        if _SHAPE_ONLY.fullmatch(name) and isinstance(args[0], Traced):
            like = torch.zeros(args[0].shape, dtype=_in_float64(node.all_input_nodes[0].meta["val"].dtype))
            call = Call(self.emitter, op, node, (like, *call.args[1:]), call.kwargs)
        call.refuse_randomness()
        traced = [leaf for leaf in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Traced)]
        if not traced:
            try:
                return _widened(op(*call.args, **call.kwargs))
            except (RuntimeError, IndexError) as error:
                raise Unsupported(f"{name} fails on the model's constants: {error}") from None
        secret = any(map(is_secret, traced))
        if not call.has_fixed_shapes:
            raise Unsupported(explain_missing(name, "gives a result whose size or value Python would have to read"))
        if isinstance(call.result, Tensor):
            if call.result.numel() == 0:
                return torch.zeros(call.shape, dtype=torch.float64)
            if call.result.is_complex():
                raise Unsupported(f"{name} gives complex numbers; keep the real and imaginary parts in two tensors")
            if not secret and audited_target("function", str(op)):
                return self.emitter.call(str(op), call.shape, *call.args, **call.kwargs)
        elif call.result is not None and not secret and audited_target("function", str(op)):
            whole = self.emitter.call(str(op), (), *call.args, **call.kwargs)
            return [
                self.emitter.call("_operator.getitem", part.shape, whole, at) for at, part in enumerate(call.result)
            ]
        rule = RULES.get(name) if op.namespace in ("aten", "prims") else None
        if rule is not None and secret and isinstance(dtype := call.named.get("dtype"), torch.dtype):
            refuse_rounding(call.dtypes[0], dtype)
        if rule is not None and (secret or rule.public):
            result = rule.function(call, *call.args, **call.kwargs)
            if result is not NotImplemented:
                return call.broadcast(result)
        decomposed = decompose(call)
        if decomposed is not None:
            known = len(self._faults)
            result = self.graph(decomposed, call.tensors)
            if len(self._faults) == known:
                return result
            self._faults = dict.fromkeys(list(self._faults)[:known])
        raise Unsupported(explain_missing(name, "" if secret else "is not among the calls allowed on public inputs"))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _in_float64(item: Any) -> Any:
    if isinstance(item, torch.device):
        return torch.device("cpu")
    return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item


def _widened(value: Any) -> Any:
    """Constants as float64 or integer tensors of our own, so that the model can change afterwards."""
    return pytree.tree_map_only(Tensor, lambda t: t.detach().to("cpu", _in_float64(t.dtype), copy=True), value)
