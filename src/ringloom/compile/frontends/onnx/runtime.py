"""Runs ONNX nodes on arrays, with onnxruntime. ONNX's own evaluator takes only a node that onnxruntime cannot load.

That evaluator is wrong for BatchNormalization at opsets 9 to 13, for Softmax before opset 13 and for some pools.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

Runner = Callable[[Mapping[str, Any]], list[Any]]
"""From the values that some nodes read, to the values that are wanted of them."""


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """The definition of a node's operator, if it is one of ONNX's own."""
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 0), node.domain)
    except onnx.defs.SchemaError:
        return None


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def reads(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """The values that these nodes and their subgraphs take from outside."""

    def names(node: onnx.NodeProto) -> Iterator[str]:
        yield from node.input
        for graph in subgraphs_of(node):
            own = {each.name for each in (*graph.input, *graph.initializer)}
            yield from (name for name in reads(graph.node) if name not in own)

    made = {"", *(name for node in nodes for name in node.output)}
    return list(dict.fromkeys(name for node in nodes for name in names(node) if name not in made))


class Runtime:
    """Runs parts of one model, and keeps a session for each."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._runners: dict[tuple[Any, ...], Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy starts its own."""
        return Runtime, (self._opsets,)

    def run(self, nodes: Sequence[onnx.NodeProto], values: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
        """The `wanted` values, which the nodes compute or `values` has."""
        computed = [name for name in dict.fromkeys(wanted) if name not in values]
        # Weights are fed like any input. So no session holds a copy, and protobuf's limit of 2 GB does not apply.
        feeds = {name: _as_feed(values[name]) for name in reads(nodes)}
        key = (*(tuple(node.output) for node in nodes), *computed, *((name, _type_of(x)) for name, x in feeds.items()))
        if computed and key not in self._runners:
            self._runners[key] = self._runner(nodes, feeds, computed)
        results = dict(zip(computed, self._runners[key](feeds), strict=True)) if computed else {}
        return [results[name] if name in results else values[name] for name in wanted]

    def _runner(self, nodes: Sequence[onnx.NodeProto], feeds: Mapping[str, Any], wanted: Sequence[str]) -> Runner:
        inputs = [_declared(name, value) for name, value in feeds.items()]
        graph = helper.make_graph(nodes, "part", inputs, list(map(helper.make_empty_tensor_value_info, wanted)))
        if session := _session(graph, self._oldest_opsets(nodes)):
            return lambda feeds: session.run(wanted, feeds)

        def one_by_one(feeds: Mapping[str, Any]) -> list[Any]:
            values = dict(feeds)
            for node in nodes:
                outputs = list(filter(None, node.output))
                values.update(zip(outputs, self.run([node], values, outputs), strict=True))
            return [values[name] for name in wanted]

        if len(nodes) > 1:
            return one_by_one
        evaluator = ReferenceEvaluator(graph, opsets=dict(self._opsets))
        return np.errstate(all="ignore")(lambda feeds: list(evaluator.run(list(wanted), feeds)))

    def _oldest_opsets(self, nodes: Sequence[onnx.NodeProto]) -> Mapping[str, int]:
        """The oldest opsets in which the nodes mean the same, as onnxruntime refuses one that is newer than itself."""
        if any(map(subgraphs_of, nodes)):
            return self._opsets
        oldest: dict[str, int] = {}
        for node in nodes:
            schema = schema_of(node, self._opsets)
            version = schema.since_version if schema else self._opsets.get(node.domain, 1)
            oldest[node.domain] = max(version, oldest.get(node.domain, 0))
        return oldest


def _as_feed(value: Any) -> Any:
    """An array, or a list of them for a sequence."""
    if isinstance(value, list):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def _type_of(feed: Any) -> tuple[int, int | None]:
    """The element type and the rank. A sequence has no rank."""
    if isinstance(feed, list):
        return _type_of(feed[0])[0] if feed else onnx.TensorProto.FLOAT, None
    return helper.np_dtype_to_tensor_dtype(feed.dtype), feed.ndim


def _declared(name: str, feed: Any) -> onnx.ValueInfoProto:
    element, rank = _type_of(feed)
    if rank is None:
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, element, [None] * rank)


# The newest that every supported onnxruntime reads.
_IR_VERSION = 10
# The types that onnxruntime exchanges with NumPy.
_EXCHANGED = "bool string float16 float double int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def _session(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> Any:
    """A quiet session, or None if onnxruntime cannot run the graph. It has no threads, and so survives a fork."""
    # On import, onnxruntime would start to report its use to its maker.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except MemoryError:
        raise
    except Exception:  # Its errors have no common base.
        return None
    types = {each.type.rpartition("(")[2].rstrip(")") for each in (*session.get_inputs(), *session.get_outputs())}
    return session if types.issubset(_EXCHANGED.split()) else None
