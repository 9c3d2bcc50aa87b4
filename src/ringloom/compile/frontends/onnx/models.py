"""Reads an ONNX model, and makes of it a function of tensors to capture. `tables.py` does so for a model of a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
import torch
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from torch import Tensor

from ringloom.compile.frontends.model.reference import StandIn
from ringloom.compile.frontends.onnx.graph import Graph, Translation
from ringloom.compile.frontends.onnx.operators.table import dtype_of
from ringloom.support.errors import FormatError, InputError


def _load_external_data(model: onnx.ModelProto, path: Path | None) -> None:
    """Puts all weights into the model, which was read from `path`, if from a file."""
    for tensor in filter(uses_external_data, _tensors(model)):
        if path is None:
            raise FormatError(
                f"The model keeps its weight {tensor.name!r} in another file. Give build the model's path, or load the "
                "model with its external data."
            )
        (location,) = (entry for entry in tensor.external_data if entry.key == "location")
        file = _allowed(path, location.value)
        location.value = file.name
        load_external_data_for_tensor(tensor, str(file.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT


def _allowed(model: Path, location: str) -> Path:
    """The real file at a location. It lies under the model's folder, or beside the file that the model is a link to.

    A model may name no other. The second is how a Hugging Face cache keeps one: both are links into a folder of blobs.
    """
    file = (model.parent / location).resolve()
    is_relative = not PurePath(location).anchor and ".." not in PurePath(location).parts
    if not is_relative or not (file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent):
        raise FormatError(
            f"{model} takes weights from {location!r}, which leads out of the model's folder. If you trust that file, "
            "copy it into the folder, under the name by which the model knows it."
        )
    if not file.is_file():
        raise FormatError(
            f"{model} takes weights from the file {location!r}, which is missing. Put it beside the model."
        )
    return file


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(each)


def read_graph(model: Any) -> Graph:
    try:
        path = None if isinstance(model, onnx.ModelProto) else Path(model)
        loaded = model if path is None else onnx.load(path, load_external_data=False)
        _load_external_data(loaded, path)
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
