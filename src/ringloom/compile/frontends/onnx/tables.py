"""An ONNX model of a table as a function to capture, which takes the parts that encode that table."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.client.columns import Column, Floats
from ringloom.compile.frontends.model.tables import Table, as_tensors
from ringloom.compile.frontends.onnx.front import Front, Mixed
from ringloom.compile.frontends.onnx.graph import Graph, Translation
from ringloom.compile.frontends.onnx.models import Imported, numpy_type
from ringloom.compile.frontends.onnx.trees import TREES
from ringloom.errors import CaptureError, InputError, PlanningError

_ENCODERS = ("CategoryMapper", "Imputer", "IsNaN", "LabelEncoder", "OneHotEncoder")
# The operators that may be part of a front, as they usually work column by column.
_BY_COLUMN = (
    *_ENCODERS,
    *("Add", "And", "Binarizer", "Cast", "Clip", "Div", "Equal", "Greater", "Less", "Mul", "Not", "Or", "Scaler"),
    *("Sub", "Where", "ArrayFeatureExtractor", "Concat", "Constant", "FeatureVectorizer", "Flatten", "Gather"),
    *("Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"),
)
Feeds = Callable[[Floats], dict[str, np.ndarray]]
"""From the values of a table to the graph's inputs."""


def is_of_tables(graph: Graph) -> bool:
    return any(node.op_type in (*TREES, *_ENCODERS) for node in graph.nodes)


def feeds_of(graph: Graph, table: Table) -> Feeds:
    """Matches a table's columns to a graph's inputs.

    A single input takes all the columns. Of several, each takes the column of its name, or else the next columns in
    order.
    """
    names = {re.sub(r"\W", "_", column.name).casefold(): at for at, column in enumerate(table.columns)}
    places, start = [], 0
    for value in graph.inputs:
        sizes = value.type.tensor_type.shape.dim
        name = re.sub(r"\W", "_", value.name).casefold()
        width = (sizes[1].dim_value if len(sizes) > 1 else 1) or len(table.columns)
        if name in names and width == 1:
            places.append([names[name]])
        else:
            places.append(list(range(start, start + width)))
            start += width
    if start not in (0, len(table.columns)):
        inputs = [value.name for value in graph.inputs]
        raise InputError(f"the ONNX model's inputs {inputs} do not fit the {len(table.columns)} columns of the example")

    def feeds(values: Floats) -> dict[str, np.ndarray]:
        cells, fed = table.cells(values), {}
        for value, own in zip(graph.inputs, places, strict=True):
            x = np.stack([cells[at] for at in own], 1)
            if (dtype := numpy_type(value)).kind == "O":
                x = np.where(np.isnan(values[:, own]), "", x).astype(str)
            fed[value.name] = (x if len(value.type.tensor_type.shape.dim) > 1 else x[:, 0]).astype(dtype)
        return fed

    return feeds


class OfTable(Imported):
    """An ONNX model that takes the parts that encode its `columns`: numbers, flags and keys.

    `reference` gives the original model's results on a table's values.
    """

    def __init__(
        self,
        graph: Graph,
        feeds: Feeds,
        table: Table,
        ranges: object,
        reference: Callable[[Floats], Sequence[Any]],
    ) -> None:
        super().__init__()
        self.table = table
        self.ranges = table.ranges(ranges)
        self._reference = reference
        self._whole = graph
        self._shaping: Callable[[Any], Any] = lambda y: y
        try:
            self._cut(graph, feeds, graph.outputs, _BY_COLUMN)
        except Mixed:
            self._cut(graph, feeds, graph.outputs, ())
        self.columns = self.front.columns

    def _cut(self, graph: Graph, feeds: Feeds, wanted: Sequence[str], kinds: Sequence[str]) -> None:
        """Cuts the graph into a front and the rest. A node of these `kinds` is in the front if all before it are."""
        inputs = [value.name for value in graph.inputs]
        nodes = graph.needed(wanted, inputs)
        varying = set(inputs)
        known = {"", *inputs, *graph.constants}
        for node in nodes:
            if node.op_type in kinds and known.issuperset(node.input):
                known.update(node.output)
                varying.update(node.output if varying.intersection(node.input) else ())
        used = {*wanted, *(name for node in nodes if not known.issuperset(node.output) for name in node.input)}
        self._ends = sorted(varying & used)
        first = graph.needed(self._ends, inputs)

        def function(values: Floats) -> list[np.ndarray]:
            given = feeds(values)
            return graph.evaluate(first, given, self._ends) if first else [given[name] for name in self._ends]

        self.graph = Translation(graph, self._ends, wanted)
        self.front = Front(function, self.table.columns, self.table.values, self.ranges)
        if not self.front.categorical:
            self.graph(dict(zip(self._ends, self.front.values(None, (), 2), strict=True)))

    def choose(self, outputs: Sequence[str], shaping: Callable[[Any], Any]) -> None:
        """From now on the model returns these outputs of the graph, each passed through `shaping`."""
        self.graph, self._shaping = Translation(self._whole, self._ends, outputs), shaping

    def _parts(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(as_tensors(self.columns, self.table.values[:1]), inputs, strict=True))

    def forward(self, *inputs: Tensor) -> Any:
        ends = self.front.values(self._parts(inputs), self.columns, len(inputs[0]))
        return self._results(list(map(self._shaping, self.graph(dict(zip(self._ends, ends, strict=True))))))

    def original(self, *inputs: Tensor) -> Any:
        return self._as_tensors(self._reference(self.table.decode(self.columns, self._parts(inputs))))

    def misses(self, values: Floats, tolerance: float) -> np.ndarray:
        """The rows of a table on which the translation departs from the model itself."""
        with torch.no_grad():
            own = self(*as_tensors(self.columns, values).values())
        wrong = np.zeros(len(values), bool)
        expected = self._as_tensors(self._reference(values))
        for y, known in zip(own if isinstance(own, tuple) else [own], expected, strict=True):
            if y.shape != known.shape or len(y) != len(values):
                return ~wrong
            errors = (y.double() - known.double()).abs().reshape(len(y), -1).amax(1)
            wrong |= ~(errors <= tolerance * known.abs().max() * known.is_floating_point()).numpy()
        return wrong

    def keep_to(self, earlier: Sequence[Column]) -> None:
        """Takes the columns of an interface, which have to offer all that it needs."""
        for new, old in zip(self.columns, earlier, strict=True):
            if (new.plain and not old.plain) or (new.compared and not old.compared):
                raise PlanningError(
                    f"The interface does not send column {old.name!r} as this model needs it. Build without "
                    "interface= and make new keys."
                )
        self.columns = tuple(earlier)


# A column with no missing value in the calibration is tried with one in about this many rows.
_ROWS_WITHOUT = 48
# A class may differ from the model's own in this share of the rows, through ties that rounding decides.
_TIES = 0.02


def import_table(
    attempt: Callable[[Table], OfTable],
    reference: Callable[[Table, Floats], Sequence[Any]],
    table: Table,
    earlier: Sequence[Column],
    tolerance: float,
) -> OfTable:
    """Translates a model of a table by calling `attempt`, and checks the translation against `reference`.

    A column may have missing values if the model accepts them there, and the translation treats them as the model does.
    """

    def without(at: int) -> Floats:
        rows = table.values[:: len(table.values) // _ROWS_WITHOUT + 1].copy()
        rows[:, at] = np.nan
        return rows

    def takes_missing(at: int) -> bool:
        try:
            results = map(np.asarray, reference(table, without(at)[:1]))
        except Exception:  # It is another library's code, and may raise anything.
            return False
        return all(np.isfinite(y).all() for y in results if y.dtype.kind == "f")

    def with_missing(columns: Sequence[Column], places: Sequence[int], missing: bool) -> tuple[Column, ...]:
        return tuple(replace(column, missing=missing) if at in places else column for at, column in enumerate(columns))

    untried = [at for at, column in enumerate(table.columns) if column.dtype.startswith("float") and not column.missing]
    untried = [] if earlier else list(filter(takes_missing, untried))
    table = replace(table, columns=with_missing(table.columns, untried, True))
    if (model := attempt(table)).front.categorical:
        model = attempt(table := table.with_categories(model.front.categorical))
    if earlier:
        model.keep_to(earlier)
    if not as_tensors(model.columns, table.values[:1]):
        raise CaptureError("the model's result depends on no column of the table")
    if untried:
        misread = model.misses(np.concatenate(list(map(without, untried))), tolerance).reshape(len(untried), -1)
        model.columns = with_missing(model.columns, np.array(untried)[misread.any(1)].tolist(), False)
    wrong = np.flatnonzero(model.misses(table.values, tolerance))
    if len(wrong) > _TIES * len(table.values) * any(model.labels):
        raise CaptureError(
            f"The ONNX form of the model departs from the model itself on {len(wrong)} rows of the calibration, "
            f"first on row {wrong[0]} (counted from 0). Its converter may not support one of its options."
        )
    return model
