"""Runs an ONNX graph on tensors, node by node. What does not depend on them is left to onnxruntime."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from torch import nn

from ringloom.compile.frontends.model.reference import Labelled
from ringloom.compile.frontends.onnx import learners, trees  # noqa: F401 (they enter their operators)
from ringloom.compile.frontends.onnx.operators.table import OPERATORS, Operator, element_type_of, tensor
from ringloom.compile.frontends.onnx.runtime import Runtime, reads, schema_of, subgraphs_of
from ringloom.support.errors import CaptureError

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# These only rearrange or convert, so a `Labelled` passes through them and keeps its labels.
_KEEPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Of one input, these read only the shape or the type. So their results may be constants where that input is not.
_FORM_ONLY = {"CastLike": 1, "EyeLike": 0, "IsInf": 0, "IsNaN": 0, "Shape": 0, "Size": 0}
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} (node {node.name or node.output[0]!r})"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return _values_of(node.attribute)


def _values_of(attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    return {each.name: plain(onnx.helper.get_attribute_value(each)) for each in attributes}


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from _nested(graph.node)


class Graph:
    """A model with its own functions inlined, and its constants as arrays."""

    def __init__(self, model: onnx.ModelProto) -> None:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        self.nodes = list(model.graph.node)
        self.outputs = [value.name for value in model.graph.output]
        self.constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
        self.inputs = [value for value in model.graph.input if value.name not in self.constants]
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self._runtime = Runtime(self.opsets)

    def subgraph(self, graph: onnx.GraphProto) -> "Graph":
        return Graph(self._model_of(graph))

    def definition(self, node: onnx.NodeProto, values: Mapping[str, Any]) -> "Graph":
        """The simpler nodes by which ONNX defines this one. They may depend on the types and shapes of its inputs."""
        call = onnx.NodeProto()
        call.CopyFrom(node)
        # The inliner does not fill in defaults.
        call.attribute.extend(each for each in self.defaults(node) if each.name not in attributes_of(node))
        inputs = [
            onnx.helper.make_tensor_value_info(name, element_type_of(x), list(x.shape)) for name, x in values.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = self._model_of(onnx.helper.make_graph([call], "definition", inputs, outputs))
        graph = Graph(
            onnx.inliner.inline_selected_functions(model, [(node.domain, node.op_type)], inline_schema_functions=True)
        )
        if any(each.op_type == node.op_type for each in graph.nodes):
            raise CaptureError("ONNX does not define it for these inputs")
        return graph

    def _model_of(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        imports = [onnx.helper.make_opsetid(*each) for each in self.opsets.items()]
        return onnx.helper.make_model(graph, opset_imports=imports)

    def has_definition(self, node: onnx.NodeProto) -> bool:
        schema: Any = schema_of(node, self.opsets)  # its stubs lack these fields
        return bool(schema and (schema.has_function or schema.has_context_dependent_function))

    def defaults(self, node: onnx.NodeProto) -> list[onnx.AttributeProto]:
        """The attributes that the node's schema has a default for, with that value."""
        schema = schema_of(node, self.opsets)
        return [each.default_value for each in schema.attributes.values() if each.default_value.name] if schema else []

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
    """A module, so that reports and errors name the node. If it can run only on constants, `obstacle` says why."""

    def __init__(self, node: onnx.NodeProto, graph: Graph) -> None:
        super().__init__()
        self.node, self._graph = node, graph
        self._reads = reads([node])
        self.is_random = any(each.op_type in _RANDOM for each in _nested([node]))
        self.bodies = nn.ModuleDict(
            {each.name: _Body(graph.subgraph(each.g)) for each in node.attribute if each.HasField("g")}
        )
        self.obstacle: str | None = None
        self._function = OPERATORS.get(node.op_type) if node.domain in _DOMAINS else None
        self._attributes = self._arguments(self._function) if self._function else {}
        if self.is_random or not (self._function or graph.has_definition(node)):
            self.obstacle = title(node)

    def _arguments(self, function: Operator) -> dict[str, Any]:
        """What the operator takes by name. It need not take an attribute that spells out the schema's default."""
        is_python = inspect.isfunction(inspect.unwrap(function))
        parameters = inspect.signature(function).parameters.values() if is_python else ()
        names = {each.name for each in parameters}
        defaults = _values_of(self._graph.defaults(self.node))
        attributes = {
            name: value
            for name, value in attributes_of(self.node).items()
            if name in names or name not in defaults or value != defaults[name]
        }
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if refused := [f"{name}={value!r}" for name, value in attributes.items() if not (takes_any or name in names)]:
            self.obstacle = f"{title(self.node)} with {', '.join(refused)}"
        opset = self._graph.opsets.get(self.node.domain, 0)
        facts = {"opset": opset, "outputs": len(self.node.output), "on_arrays": self._on_arrays}
        return attributes | {name: facts[name] for name in names & facts.keys()}

    def _on_arrays(self, *inputs: Any) -> Any:
        """The node's first result on these inputs, which may differ even where the graph gives it one value twice."""
        node = onnx.NodeProto()
        node.CopyFrom(self.node)
        node.input[:] = [name and f"{node.output[0]}/{at}" for at, name in enumerate(node.input)]
        return self._graph.evaluate([node], dict(zip(node.input, inputs, strict=True)), node.output[:1])[0]

    def forward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The node's outputs by name."""
        given = {name: values[name] for name in self._reads}
        outputs = list(filter(None, self.node.output))
        is_constant = all(map(_is_constant, given.values())) and not self.is_random
        if self.obstacle and not is_constant:
            raise _refusal([self.obstacle])
        try:
            results = self._graph.evaluate([self.node], given, outputs) if is_constant else self._translated(given)
        except MemoryError:
            raise
        except Exception as error:  # PyTorch, NumPy and onnxruntime raise many kinds on inputs that do not fit.
            raise CaptureError(f"{title(self.node)} is not supported in this form: {error}") from error
        return dict(zip(outputs, results, strict=True))

    def _translated(self, given: dict[str, Any]) -> list[Any]:
        kind, function = self.node.op_type, self._function
        if function and kind in _KEEPING and isinstance(given[self.node.input[0]], Labelled):
            (index, labels), *others = (given[name] for name in self.node.input if name)
            return [Labelled(index if kind == "Cast" else function(index, *others, **self._attributes), labels)]
        given = {name: x.as_numbers() if isinstance(x, Labelled) else x for name, x in given.items()}
        if not function:
            return _Body(self._graph.definition(self.node, given)).forward({}, *given.values())
        bodies = {name: functools.partial(body, given) for name, body in self.bodies.items()}
        results = function(*map(given.get, self.node.input), **self._attributes | bodies)
        results = results if type(results) is tuple else (results,)
        if any(self.node.output[len(results) :]):
            raise CaptureError(f"it can give only its first {len(results)} of {len(self.node.output)} outputs")
        return [y for name, y in zip(self.node.output, results, strict=False) if name]


def _is_constant(x: Any) -> bool:
    return all(map(_is_constant, x)) if isinstance(x, list) else isinstance(x, np.ndarray | np.generic)


def _refusal(obstacles: Sequence[str]) -> CaptureError:
    listed = "".join(f"\n  {each}" for each in obstacles)
    return CaptureError(f"these ONNX nodes cannot run on encrypted data; docs/tables.md lists those that can:{listed}")


class _Part(nn.Module):
    """The nodes that lead from the `given` values of a graph to the `wanted`."""

    def __init__(self, graph: Graph, given: Collection[str], wanted: Sequence[str]) -> None:
        super().__init__()
        self._graph, self._wanted = graph, wanted
        self._nodes = [_Node(node, graph) for node in graph.needed(wanted, given)]
        for number, each in enumerate(self._nodes):
            self.add_module(f"{each.node.op_type.replace('.', '_')}_{number}", each)

    def _run(self, given: Mapping[str, Any]) -> list[Any]:
        values = {**self._graph.constants, **given}
        for node in self._nodes:
            values |= node(values)
        return [values[name] for name in self._wanted]


class _Body(_Part):
    """A branch, a loop's body or a definition. A node in it is refused only once it meets encrypted data."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, (), graph.outputs)

    def forward(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        return self._run({**outer, **{value.name: x for value, x in zip(self._graph.inputs, inputs, strict=True)}})


class Translation(_Part):
    """The part of a graph from the `given` values to the `wanted`. Raises one `CaptureError` for all unknown nodes."""

    def __init__(self, graph: Graph, given: Collection[str], wanted: Sequence[str]) -> None:
        super().__init__(graph, given, wanted)
        varying, obstacles = set(given), []
        for each in self._nodes:
            node = each.node
            used = reads([node])
            if node.op_type in _FORM_ONLY:
                used = [name for at, name in enumerate(node.input) if at != _FORM_ONLY[node.op_type]]
            if varying.intersection(used) or each.is_random:
                varying.update(node.output)
                obstacles += [each.obstacle] if each.obstacle else []
        if obstacles:
            raise _refusal(obstacles)

    def forward(self, given: Mapping[str, Any]) -> list[Any]:
        results = [tensor(y) for y in self._run(given)]
        if sequences := [name for name, y in zip(self._wanted, results, strict=True) if isinstance(y, list)]:
            raise CaptureError(f"the ONNX model's output {sequences[0]!r} is a sequence; return its tensors one by one")
        return results
