"""Walks a graph of ATen calls: folds constants, leaves public work to run time, and lowers encrypted work by rule."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ringloom.compile.frontends.model import control
from ringloom.compile.frontends.model.decomposition import decompose
from ringloom.compile.frontends.model.integers import Indices, Wrapping
from ringloom.compile.frontends.model.mutation import Failed, Mutations, functional_form
from ringloom.compile.frontends.model.rules.complex_numbers import lower_complex
from ringloom.compile.frontends.model.rules.elementwise import refuse_rounding
from ringloom.compile.frontends.model.rules.probing import probe_linear
from ringloom.compile.frontends.model.rules.table import RULES, Call, Complex, Unsupported, explain_missing
from ringloom.compile.frontends.model.rules.whole_numbers import may_wrap, note_indices, with_whole_scalars
from ringloom.compile.frontends.model.sources import source_of_node
from ringloom.compile.frontends.model.tracing import Trace
from ringloom.compile.tensor.emitter import Emitter, Traced, is_secret, tensor_type
from ringloom.compile.tensor.maps.constructors import zero_map
from ringloom.compile.tensor.signature import Argument
from ringloom.ir.dialects.torch import audited_target
from ringloom.ir.locations import Source, make_location
from ringloom.ir.operations import DEFINED
from ringloom.support.errors import CaptureError
from ringloom.support.torch_private import OpOverload, pytree, schema

# These read only the shape of their first operand, or always give the same answer on it.
_SHAPE_ONLY = re.compile(r"\w+_like|new_(zeros|ones|full|empty)|sym_(size|numel)|zero")
_IGNORED = ("_assert", "sym_constrain", "_linalg_check")
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Lowering:
    """Lowers one trace. A value is a `Traced`, a constant tensor, a Python literal, or a list of those."""

    def __init__(
        self, emitter: Emitter, inputs: Sequence[Traced], arguments: Sequence[Argument], indices: Indices
    ) -> None:
        self.emitter = emitter
        self.indices = indices
        self.wrapping: Wrapping = {}
        self._inputs = [value.to(argument.dtype) for value, argument in zip(inputs, arguments, strict=True)]
        self._source = Source()
        self._faults: dict[str, None] = {}
        self._weights: set[Node] = set()

    def run(self, trace: Trace) -> list[Traced]:
        """The encrypted results. Raises one `CaptureError` for all that is unsupported."""
        inputs = iter(self._inputs)
        arguments = [next(inputs) if constant is None else _copied(constant) for constant in trace.constants]
        placeholders = trace.module.graph.find_nodes(op="placeholder")
        self._weights = {node for node, data in zip(placeholders, trace.constants, strict=True) if data is not None}
        with torch.no_grad():
            results = self.graph(trace.module, arguments, trace.outputs)
        if self._faults:
            faults = "".join(f"\n  {fault}" for fault in self._faults)
            raise CaptureError(f"the function does what a circuit cannot:{faults}")
        if any(dtype.is_complex for _, dtype in trace.results):
            raise CaptureError("the function returns complex numbers; return torch.view_as_real of them")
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
        self.nodes([node for node in _needed(nodes) if node.op in ("get_attr", "call_function")], frame)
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
                elif isinstance(node.target, OpOverload) and schema(node.target).is_mutable and _name(node)[-1] == "_":
                    frame.write(node, self._evaluate(node, frame))
                else:
                    frame.values[node] = self._evaluate(node, frame)
            except Unsupported as fault:
                if str(fault):
                    self._faults[f"{self._source}: {fault}" if str(self._source) else str(fault)] = None
                frame.values[nodes[end or index]] = Failed()
            self._locate(outer)
            index = (end or index) + 1

    def _locate(self, source: Source) -> None:
        self._source = source
        self.emitter.builder.location = make_location(source.file, source.line, source.layer)

    def check(self, values: object) -> None:
        """Raises `Unsupported` for complex values, and, with no message of its own, for those that an earlier fault
        spoilt.
        """
        if any(isinstance(leaf, Failed) for leaf in pytree.tree_leaves(values)):
            raise Unsupported("")
        if any(isinstance(leaf, Complex) for leaf in pytree.tree_leaves(values)):
            raise Unsupported("a loop or a branch carries complex numbers; carry torch.view_as_real of them")

    def _evaluate(self, node: Node, frame: Mutations) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return _copied(found) if isinstance(found, Tensor) else found
        name = _name(node)
        target: Any = node.target
        args = map_arg(node.args, frame.read)
        kwargs = dict(map_arg(node.kwargs, frame.read))
        if any(isinstance(leaf, Failed) for leaf in pytree.tree_leaves((args, kwargs))):
            return self._evaluate_after_fault(node, args, kwargs)
        if name in control.FORMS:
            return control.FORMS[name](self, *args, **kwargs)
        if isinstance(target, OpOverload):
            return self._call(functional_form(target), node, args, kwargs)
        is_constant = not any(isinstance(leaf, Traced | Complex) for leaf in pytree.tree_leaves(args))
        if target is operator.getitem or is_constant:
            return target(*args, **kwargs)
        raise Unsupported(explain_missing(name))

    def _evaluate_after_fault(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Goes on with stand-ins for the values that failed, where their shapes are known."""

        def stand_in(value: object, source: object) -> object:
            if not isinstance(value, Failed):
                return value
            meta = source.meta.get("val") if isinstance(source, Node) else None
            if not isinstance(meta, Tensor) or meta.is_complex() or not all(isinstance(n, int) for n in meta.shape):
                raise Unsupported("")
            zeros = torch.zeros(meta.shape, dtype=meta.dtype)
            return self.encrypted(zeros) if meta.dtype.is_floating_point or node.args[0] is source else zeros

        if not isinstance(node.target, OpOverload):
            raise Unsupported("")
        args, kwargs = pytree.tree_map(stand_in, (args, kwargs), (node.args, dict(node.kwargs)))
        return self._call(functional_form(node.target), node, args, kwargs)

    def _call(self, op: OpOverload, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (tuple(args), kwargs))
        call = Call(self.emitter, op, node, args, kwargs, self.indices)
        if _SHAPE_ONLY.fullmatch(call.name) and isinstance(args[0], Traced | Complex):
            call = replace(call, args=(torch.zeros(args[0].shape), *args[1:]))
        call.refuse_randomness()
        _refuse_storage(call)
        if all(isinstance(tensor, Tensor) for tensor in call.tensors):
            return _fold(call)
        if not call.has_fixed_shapes:
            raise Unsupported(
                explain_missing(call.name, "gives a result whose size or value Python would have to read")
            )
        if isinstance(call.result, Tensor) and call.result.numel() == 0:
            return torch.zeros(call.shape, dtype=call.result.dtype)
        if any(isinstance(tensor, Complex) or is_secret(tensor) for tensor in call.tensors):
            return self._encrypted_call(call.widened())
        return self._public_call(call)

    def _public_call(self, call: Call) -> Any:
        """Public work is left to run time, in the dtypes that the function gave it."""
        if _has_complex(call):
            raise Unsupported(f"{call.name} makes a public input complex; keep the two parts in two real tensors")
        note_indices(call)
        own = _with_finite_literals(call.converted(call.dtypes))
        if own is not None and call.result is not None and audited_target("function", str(call.op)):
            if isinstance(call.result, Tensor):
                result = self.emitter.call(str(call.op), call.shape, *own.args, **own.kwargs)
                # A 16-bit result may be the work of autocast, which does not apply at run time.
                if call.result.element_size() != 2:
                    self.emitter.dtypes[result.value] = call.result.dtype
                if any(isinstance(x, float) and math.isinf(x) for x in call.named.values()):
                    self.emitter.infinite.add(result.value)
                return result
            whole = self.emitter.call(str(call.op), (), *own.args, **own.kwargs)
            parts = enumerate(call.result)
            return [self.emitter.call("_operator.getitem", part.shape, whole, at) for at, part in parts]
        result = _by_rule(call.widened(), encrypted=False)
        result = self._decomposed(call, encrypted=False) if result is NotImplemented else result
        if result is NotImplemented:
            raise Unsupported(explain_missing(call.name, "is not among the calls allowed on public inputs"))
        return result

    def _encrypted_call(self, call: Call) -> Any:
        ways: tuple[Callable[[Call], Any], ...] = (_by_definition, _by_rule, self._decomposed, probe_linear)
        if _has_complex(call):
            ways = (lower_complex, probe_linear, self._decomposed)
        elif any(isinstance(tensor, Tensor) and tensor.layout != torch.strided for tensor in call.tensors):
            ways = (probe_linear, lambda call: self._encrypted_call(call.mapped(Tensor, Tensor.to_dense)))
        else:
            if isinstance(dtype := call.named.get("dtype"), torch.dtype) and call.name not in ("to", "_to_copy"):
                refuse_rounding(call.dtypes[0], dtype)
            call = with_whole_scalars(call)
            note_indices(call)
        for way in ways:
            if (result := way(call)) is not NotImplemented:
                if is_secret(result) and isinstance(call.result, Tensor) and call.result.dtype == torch.bool:
                    self.emitter.binary.add(result.value)
                if is_secret(result) and may_wrap(call):
                    self.wrapping[result.value] = call.result.dtype, f"{self._source}: {call.name}"
                return result
        raise Unsupported(explain_missing(call.name))

    def _decomposed(self, call: Call, encrypted: bool = True) -> Any:
        if (decomposed := decompose(call, encrypted)) is None:
            return NotImplemented
        known = len(self._faults)
        result = self.graph(decomposed, call.tensors)
        failed = any(isinstance(leaf, Failed) for leaf in pytree.tree_leaves(result))
        if len(self._faults) == known and not failed:
            return result
        self._faults = dict.fromkeys(list(self._faults)[:known])
        return NotImplemented


def _by_definition(call: Call) -> Any:
    """A custom operator `space::name` becomes the operation `space.name`, if the user has defined one to plan."""
    kind = DEFINED.get(f"{call.op.namespace}.{call.name}")
    if kind is None or kind.spec.lower is None:
        return NotImplemented
    if not isinstance(call.result, Tensor) or any(is_secret(x) and x.shape != call.shape for x in call.tensors):
        raise Unsupported(f"{kind.name} has to give one tensor, of the shape of its encrypted operands")
    operands = [call.emitter.unwrap(x) for x in call.named.values() if isinstance(x, Traced | Tensor)]
    attributes = {name: x for name, x in call.named.items() if not isinstance(x, Traced | Tensor)}
    op = call.emitter.builder.create(kind, operands, [tensor_type(call.shape, True)], attributes)
    return Traced(call.emitter, op.result)


def _by_rule(call: Call, encrypted: bool = True) -> Any:
    rule = RULES.get(call.name) if call.op.namespace in ("aten", "prims", "ringloom") else None
    if rule is None or not (encrypted or rule.public):
        return NotImplemented
    result = rule.function(call, *call.args, **call.kwargs)
    return result if result is NotImplemented else call.broadcast(result)


def _fold(call: Call) -> Any:
    """A call on constants, in the dtypes that the function gave them."""
    try:
        result = _copied(call.converted(call.dtypes).run())
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(f"{call.name} fails on the model's constants: {error}") from None
    return result.zero_() if "empty" in call.name.split("_") else result


def _has_complex(call: Call) -> bool:
    results = [leaf.dtype for leaf in pytree.tree_leaves(call.result) if leaf is not None]
    return any(dtype.is_complex for dtype in (*call.dtypes, *results))


def _refuse_storage(call: Call) -> None:
    """Strides mean what they do in PyTorch only on a tensor that is all of its storage, in the same order as here."""
    if "storage_offset" in call.named or call.name.startswith(("resize", "set")):
        first = call.node.all_input_nodes[0].meta["val"]
        fills_storage = first.untyped_storage().nbytes() == first.numel() * first.element_size()
        own = call.args[0]
        in_order = own.stride() == first.stride() if isinstance(own, Tensor) else first.is_contiguous()
        if not (in_order and fills_storage) or "storage_offset" not in call.named:
            raise Unsupported(f"{call.name} reads the storage behind a tensor; use slices, unfold or reshape")


def _with_finite_literals(call: Call) -> Call | None:
    """A program holds no infinite literal, so the largest number stands for one. That is wrong for a norm's order."""
    if any(isinstance(value, float) and math.isinf(value) for value in map(call.named.get, ("ord", "p"))):
        return None
    results = [leaf.dtype for leaf in pytree.tree_leaves(call.result) if leaf is not None]
    top = min((torch.finfo(d).max for d in (*call.dtypes, *results) if d.is_floating_point), default=_FLOAT32_MAX)

    def finite(number: float) -> float:
        if math.isnan(number):
            raise Unsupported(f"{call.name} puts NaN in a public value; use a finite number")
        return math.copysign(top, number) if math.isinf(number) else number

    return call.mapped(float, finite)


def _needed(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, less the assertions and less those that have no effect and whose result nothing reads."""
    needed: set[Node] = set()
    for node in reversed(nodes):
        op = node.target
        pure = op is operator.getitem or (
            isinstance(op, OpOverload) and op.namespace != "ringloom" and not schema(op).is_mutable
        )
        if not _name(node).startswith(_IGNORED) and not (pure and needed.isdisjoint(node.users)):
            needed.add(node)
    return [node for node in nodes if node in needed]


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _copied(value: Any) -> Any:
    """Constants as tensors of our own, so that the model can change afterwards."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)
