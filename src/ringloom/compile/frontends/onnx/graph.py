"""Runs an ONNX graph on tensors, node by node. What does not depend on them is left to onnxruntime."""

import inspect
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from torch import nn

from ringloom.compile.frontends.model.reference import Labelled
from ringloom.compile.frontends.onnx import learners, trees  # noqa: F401 (they enter their operators)
from ringloom.compile.frontends.onnx.operators.table import OPERATORS, tensor
from ringloom.compile.frontends.onnx.runtime import Runtime, reads
from ringloom.errors import CaptureError

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# These only rearrange or convert, so a `Labelled` passes through them and keeps its labels.
_KEEPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} (node {node.name or node.output[0]!r})"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    return {each.name: plain(onnx.helper.get_attribute_value(each)) for each in node.attribute}


class Graph:
    """A model with its functions inlined, and its constants as arrays."""

    def __init__(self, model: onnx.ModelProto) -> None:
        unknown = {(node.domain, node.op_type) for node in model.graph.node if node.op_type not in OPERATORS}
        if unknown:
            own = [(function.domain, function.name) for function in model.functions]
            model = onnx.inliner.inline_selected_functions(model, [*unknown, *own], inline_schema_functions=True)
        self.nodes = list(model.graph.node)
        self.outputs = [value.name for value in model.graph.output]
        self.constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
        self.inputs = [value for value in model.graph.input if value.name not in self.constants]
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self._runtime = Runtime(self.opsets)

    def needed(self, wanted: Sequence[str], given: Collection[str]) -> list[onnx.NodeProto]:
        """The nodes that lead from the `given` values to the `wanted`, in order."""
        names, nodes = set(wanted), []
        for node in reversed(self.nodes):
            if names.intersection(node.output).difference(given):
                nodes.append(node)
                names.update(reads([node]))
        return nodes[::-1]

    def evaluate(self, nodes: Sequence[onnx.NodeProto], given: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
        """Runs these nodes on arrays."""
        return self._runtime.run(nodes, ChainMap(dict(given), self.constants), wanted)


class _Node(nn.Module):
    """A module, so that reports and errors name the node."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        super().__init__()
        self.node = node
        self.function = OPERATORS[node.op_type]
        self.attributes = attributes_of(node)
        # An operator gets these too, if it has a parameter of that name.
        facts = {"opset": opset, "outputs": len(node.output)}
        if inspect.isfunction(inspect.unwrap(self.function)):
            self.attributes |= {
                name: facts[name] for name in inspect.signature(self.function).parameters if name in facts
            }

    def forward(self, *inputs: Any) -> Sequence[Any]:
        kind = self.node.op_type
        if kind in _KEEPING and isinstance(inputs[0], Labelled):
            index, labels = inputs[0]
            return [Labelled(index if kind == "Cast" else self.function(index, *inputs[1:], **self.attributes), labels)]
        try:
            inputs = tuple(x.as_numbers() if isinstance(x, Labelled) else x for x in inputs)
            results = self.function(*inputs, **self.attributes)
        except (CaptureError, TypeError, LookupError, ValueError, AttributeError) as error:
            raise CaptureError(f"{title(self.node)} is not supported in this form: {error}") from error
        results = results if type(results) is tuple else (results,)
        if any(self.node.output[len(results) :]):
            raise CaptureError(f"{title(self.node)} is supported only with its first {len(results)} outputs")
        return results


class Translation(nn.Module):
    """The part of a graph from the `given` values to the `wanted`. Raises one `CaptureError` for all unknown nodes."""

    def __init__(self, graph: Graph, given: Collection[str], wanted: Sequence[str]) -> None:
        super().__init__()
        self._graph, self._wanted = graph, wanted
        self._steps: list[tuple[onnx.NodeProto, str]] = []
        varying, unknown = set(given), []
        for number, node in enumerate(graph.needed(wanted, given)):
            is_known = node.op_type in OPERATORS and node.domain in _DOMAINS
            name = f"{node.op_type.replace('.', '_')}_{number}"
            self._steps.append((node, name))
            if is_known:
                self.add_module(name, _Node(node, graph.opsets.get(node.domain, 0)))
            has_subgraph = any(each.HasField("g") for each in node.attribute)
            if varying.intersection(node.input) or has_subgraph or "Random" in name:
                if node.op_type not in ("Shape", "Size"):
                    varying.update(node.output)
                if not is_known:
                    unknown.append(title(node))
        if unknown:
            listed = "".join(f"\n  {each}" for each in unknown)
            raise CaptureError(
                f"these ONNX nodes cannot run on encrypted data; docs/tables.md lists those that can:{listed}"
            )

    def forward(self, given: Mapping[str, Any]) -> list[Any]:
        values = {"": None, **self._graph.constants, **given}
        for node, name in self._steps:
            inputs = [values[each] for each in node.input]
            outputs = list(filter(None, node.output))
            if all(isinstance(x, np.ndarray | np.generic | None) for x in inputs):
                arrays = {each: values[each] for each in node.input if each}
                values.update(zip(outputs, self._graph.evaluate([node], arrays, outputs), strict=True))
            else:
                values.update(pair for pair in zip(node.output, getattr(self, name)(*inputs), strict=False) if pair[0])
        return [tensor(values[name]) for name in self._wanted]
