"""Reads an ONNX model, and makes of it a function of tensors to capture. `tables.py` does so for a model of a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ringloom.compile.frontends.model.reference import StandIn
from ringloom.compile.frontends.onnx.external import load_external_data
from ringloom.compile.frontends.onnx.graph import Graph, Translation
from ringloom.compile.frontends.onnx.operators.table import dtype_of
from ringloom.support.errors import FormatError, InputError


def read_graph(model: Any) -> Graph:
    try:
        path = None if isinstance(model, onnx.ModelProto) else Path(model)
        loaded = model if path is None else onnx.load(path, load_external_data=False)
        load_external_data(loaded, path)
        return Graph(loaded)
    except (FormatError, MemoryError):
        raise
    except OSError as error:
        raise FormatError(f"Cannot read {model}: {error.strerror}. Check the path and its permissions.") from error
    except Exception as error:  # Protobuf and ONNX raise many kinds on a damaged file.
        name = "The model" if isinstance(model, onnx.ModelProto) else model
        raise FormatError(f"{name} is no ONNX model, or is damaged: {error}. Export it again.") from error


def examples_of(graph: Graph) -> tuple[Tensor, ...]:
    """Zeros of the inputs' shapes, where an open size counts as 1."""
    types = (value.type.tensor_type for value in graph.inputs)
    return tuple(torch.zeros([d.dim_value or 1 for d in t.shape.dim], dtype=dtype_of(t.elem_type)) for t in types)


def numpy_type(value: onnx.ValueInfoProto) -> np.dtype:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def run_graph(graph: Graph, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Runs a graph with onnxruntime. Scores that it would put in a map by class stay a matrix."""
    sources = {node.output[0]: node.input[0] for node in graph.nodes if node.op_type == "ZipMap"}
    wanted = [sources.get(name, name) for name in graph.outputs]
    return graph.evaluate(graph.needed(wanted, feeds), feeds, wanted)


class OfTensors(StandIn):
    """An ONNX model that takes the graph's inputs as tensors, in order or by name."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._inputs = graph, [value.name for value in graph.inputs]
        self.graph = Translation(graph, self._inputs, graph.outputs)

    def _named(self, inputs: Sequence[Tensor], named: dict[str, Tensor]) -> dict[str, Tensor]:
        given = dict(zip([name for name in self._inputs if name not in named], inputs, strict=False)) | named
        if len(inputs) + len(named) != len(given) or given.keys() != set(self._inputs):
            raise InputError(f"the ONNX model takes the inputs {self._inputs}; give each once, in order or in kwargs")
        return {
            value.name: given[value.name].to(dtype_of(value.type.tensor_type.elem_type)) for value in self._graph.inputs
        }

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        return self._results(self.graph(self._named(inputs, named)))

    def original(self, *inputs: Tensor, **named: Tensor) -> Any:
        given = self._named(inputs, named)
        feeds = {value.name: given[value.name].numpy().astype(numpy_type(value)) for value in self._graph.inputs}
        return self.as_tensors(run_graph(self._graph, feeds))
