"""Reads an ONNX model of a table: its first nodes as features, and the rest as tensor code."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ringloom.client.faults import is_missing
from ringloom.compile.frontends.onnx.columns import Row, converted, read_node
from ringloom.compile.frontends.onnx.graph import Graph, Translation, attributes_of, title
from ringloom.compile.frontends.onnx.models import numpy_type, run_graph
from ringloom.compile.frontends.onnx.trees import TREES, forest_of
from ringloom.compile.frontends.tables import algebra
from ringloom.compile.frontends.tables.checking import tied
from ringloom.compile.frontends.tables.features import Source, feature_of
from ringloom.compile.frontends.tables.model import Reading
from ringloom.compile.frontends.tables.table import Cells, Table
from ringloom.support.errors import CaptureError, InputError

_ENCODERS = ("CategoryMapper", "Imputer", "LabelEncoder", "OneHotEncoder")


def is_of_tables(graph: Graph) -> bool:
    """Whether it has trees or encoders, or looks for missing values in an input."""
    inputs = {value.name for value in graph.inputs}
    return any(
        node.op_type in (*TREES, *_ENCODERS) or (node.op_type == "IsNaN" and node.input[0] in inputs)
        for node in graph.nodes
    )


def read_table_model(graph: Graph, table: Table) -> Reading:
    sources, places = table.sources(), _places(graph, table)
    rows = {
        value.name: _input(value, [sources[at] for at in own]) for value, own in zip(graph.inputs, places, strict=True)
    }
    rest, ends = _cut(graph, rows)

    def original(cells: Cells) -> list[NDArray[Any]]:
        given = zip(graph.inputs, places, strict=True)
        return run_graph(graph, {value.name: _feed(value, [sources[at] for at in own], cells) for value, own in given})

    def ties(cells: Cells, _: Sequence[Tensor]) -> NDArray[np.bool_]:
        scores = [y for y in original(cells) if y.dtype.kind == "f" and y.ndim == 2 and y.shape[1] > 1]
        return np.any([np.zeros(len(cells[0]), bool), *map(tied, scores)], 0)

    try:
        original([x[:1] for x in table.sheet.cells])
    except Exception as error:  # It is another library's code, and may raise anything.
        raise CaptureError(f"the ONNX model fails on the first row of the calibration: {error}") from error
    return Reading(sources, [x.flat for x in ends.values()], _Rest(rest, ends), original, ties)


def _places(graph: Graph, table: Table) -> list[list[int]]:
    """The columns of each input.

    A single input takes all the columns. Of several, each takes the column of its name, or else the next columns in
    order.
    """
    names = {re.sub(r"\W", "_", name).casefold(): at for at, name in enumerate(table.names)}
    places, start = [], 0
    for value in graph.inputs:
        sizes = value.type.tensor_type.shape.dim
        name = re.sub(r"\W", "_", value.name).casefold()
        # skl2onnx puts an underscore before a leading digit.
        name = name if name in names else name.removeprefix("_")
        width = (sizes[1].dim_value if len(sizes) > 1 else 1) or len(table.names)
        if name in names and width == 1:
            places.append([names[name]])
        else:
            places.append(list(range(start, start + width)))
            start += width
    if start not in (0, len(table.names)):
        inputs = [value.name for value in graph.inputs]
        raise InputError(
            f"the ONNX model's inputs {inputs} do not fit the {len(table.names)} columns of the example. Give it a "
            "column of each input's name, or just the inputs' columns in their order"
        )
    return places


def _input(value: onnx.ValueInfoProto, sources: Sequence[Source]) -> Row:
    dtype = numpy_type(value)
    for source in sources:
        if dtype.kind == "O":
            source.dtype = "category"
        elif source.dtype.startswith("float") and dtype != np.float64:
            # The model rounds its input, so the client may as well.
            source.dtype = "float32" if dtype.kind == "f" else "int64"
    features = list(map(feature_of, sources))
    if dtype.kind in "biu":
        algebra.require_present(features)
    x = Row.of(features, [-1] * (len(value.type.tensor_type.shape.dim) > 1), dtype)
    return converted(x._replace(dtype=np.dtype(np.float64)), dtype) or x


def _feed(value: onnx.ValueInfoProto, sources: Sequence[Source], cells: Cells) -> NDArray[Any]:
    x, dtype = np.stack([cells[source.place].astype(object) for source in sources], 1), numpy_type(value)
    blanks = [source.blank_text if dtype.kind == "O" else np.nan for source in sources]
    x = np.where(np.vectorize(is_missing)(x), blanks, x)
    x = x.astype(str).astype(object) if dtype.kind == "O" else x.astype(dtype)
    return x if len(value.type.tensor_type.shape.dim) > 1 else x[:, 0]


def _cut(graph: Graph, inputs: dict[str, Row]) -> tuple[Graph, dict[str, Row]]:
    """The graph of the nodes that cannot be read as features, and the values that it takes."""
    rows, rest = dict(inputs), copy.copy(graph)
    known: dict[str, Any] = {"": None, **graph.constants}
    rest.nodes = []
    for node in graph.needed(graph.outputs, inputs):
        found = None
        try:
            if node.op_type in TREES and node.input[0] in rows:
                outcomes = forest_of(attributes_of(node)).outcomes(rows[node.input[0]].flat)
                node = copy.deepcopy(node)
                node.input[0] = f"tests of {node.output[0]}"
                node.attribute.append(onnx.helper.make_attribute("tested", 1))
                rows[node.input[0]] = Row.of(outcomes, [-1], np.float64)
            elif node.op_type == "Constant" or (node.input and all(name in known for name in node.input)):
                given = {name: known[name] for name in node.input if name}
                known.update(zip(node.output, graph.evaluate([node], given, node.output), strict=True))
            elif all(name in known or name in rows for name in node.input):
                found = read_node(graph, node, [rows.get(name, known.get(name)) for name in node.input])
        except CaptureError as error:
            raise CaptureError(f"{title(node)} is not supported in this form: {error}") from error
        if found is None:
            rest.nodes.append(node)
        else:
            rows[node.output[0]] = found
    taken = {*graph.outputs, *(name for node in rest.nodes for name in node.input)}
    return rest, {name: x for name, x in rows.items() if name in taken}


class _Rest(nn.Module):
    """From a tensor of each end's features to the graph's outputs. Whole numbers stay floats."""

    def __init__(self, graph: Graph, ends: dict[str, Row]) -> None:
        super().__init__()
        self.graph = Translation(graph, ends, graph.outputs)
        self._forms = {name: (x.features.shape, x.dtype == np.float32) for name, x in ends.items()}

    def forward(self, *ends: Tensor) -> Any:
        pairs = zip(self._forms.items(), ends, strict=True)
        return self.graph(
            {name: x.reshape(-1, *shape).to(torch.float32 if short else x.dtype) for (name, (shape, short)), x in pairs}
        )
