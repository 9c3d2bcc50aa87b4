"""Turns what is not PyTorch's into a function of tensors: a DataFrame as the example, an ONNX model, an estimator."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ringloom.client.columns import Column, Sheet, is_frame
from ringloom.compile.frontends.model.capture import Headers
from ringloom.compile.frontends.model.options import checked_tolerance
from ringloom.compile.frontends.model.tables import Table
from ringloom.errors import CaptureError, InputError


def translate(options: dict[str, Any], earlier: tuple[Column, ...]) -> dict[str, Any]:
    """The arguments of `capture_circuit` that stand for these."""
    function, example = options["function"], options["example"]
    estimator = estimator_of(function)
    is_table = is_frame(example) or isinstance(example, Sheet)
    is_estimator = estimator is not None
    try:
        if isinstance(function, str | os.PathLike) or type(function).__name__ == "ModelProto":
            return options | _of_onnx(options, earlier, is_table)
        if is_estimator:
            return options | _of_estimator(options, estimator, earlier)
    except ModuleNotFoundError as error:
        extra = "sklearn" if is_estimator else "onnx"
        raise CaptureError(f"this model needs {error.name}. Install it with: pip install 'ringloom[{extra}]'") from None
    return options | _of_function(options, earlier) if is_table or earlier else options


def estimator_of(function: object) -> Any:
    """The estimator that this is, or is a method of; or None."""
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "get_params") and hasattr(owner, "fit") else None


def input_dtype(model: object) -> torch.dtype:
    """The dtype of the model's weights, or PyTorch's default if it has none."""
    weights = model.parameters() if isinstance(model, torch.nn.Module | torch.export.ExportedProgram) else ()
    return next((weight.dtype for weight in weights), torch.get_default_dtype())


def _table(options: Mapping[str, Any], earlier: tuple[Column, ...]) -> Table:
    if given := [name for name in ("kwargs", "public", "feedback") if options[name]]:
        raise InputError(f"a model of a table takes that table alone, and no {given[0]}=")
    example = options["example"]
    return Table.of(
        example[0] if isinstance(example, tuple) and len(example) == 1 else example, options["calibration"], earlier
    )


def _of_function(options: Mapping[str, Any], earlier: tuple[Column, ...]) -> dict[str, Any]:
    """The options for a PyTorch function of a table. It gets one tensor, in which a category is its number."""
    table, ranges = _table(options, earlier), options["ranges"]
    if missing := [column.name or at for at, column in enumerate(table.columns) if column.missing]:
        raise InputError(
            f"the columns {missing} have missing values, which a PyTorch function cannot take; fill them in"
        )
    is_named = isinstance(ranges, Mapping) and 0 not in ranges
    return {
        "example": torch.zeros(table.rows, len(table.columns), dtype=input_dtype(options["function"])),
        "calibration": None if options["calibration"] is None else torch.from_numpy(table.values),
        "ranges": tuple(table.ranges(ranges)) if is_named else ranges,
        "headers": Headers(table.columns, are_numbered=table.frame is not None),
    }


def _of_model(model: Any, names: tuple[str, ...] = ()) -> dict[str, Any]:
    headers = Headers(model.columns, names, are_numbered=model.table.frame is not None)
    return {"function": model, "headers": headers, **model.table.options(model.columns, model.ranges)}


def _of_estimator(options: Mapping[str, Any], estimator: Any, earlier: tuple[Column, ...]) -> dict[str, Any]:
    from ringloom.compile.frontends.onnx.estimators import import_estimator

    method = getattr(options["function"], "__name__", "predict")
    tolerance = checked_tolerance(options["tolerance"])
    return _of_model(
        *import_estimator(estimator, method, _table(options, earlier), options["ranges"], earlier, tolerance)
    )


def _of_onnx(options: Mapping[str, Any], earlier: tuple[Column, ...], is_table: bool) -> dict[str, Any]:
    from onnx import TensorProto

    from ringloom.compile.frontends.onnx import models, tables

    graph = models.read_graph(options["function"])
    example = options["example"]
    first = example[0] if isinstance(example, tuple) and len(example) == 1 else example
    if not (is_table or earlier or (tables.is_of_tables(graph) and getattr(first, "ndim", 0) == 2)):
        is_given = options["kwargs"] or not isinstance(example, tuple) or example
        return {"function": models.OfTensors(graph), "example": example if is_given else models.examples_of(graph)}

    def reference(table: Table, values: Any) -> Any:
        return models.run_graph(graph, tables.feeds_of(graph, table)(values))

    def attempt(table: Table) -> tables.OfTable:
        feeds = tables.feeds_of(graph, table)
        return tables.OfTable(graph, feeds, table, options["ranges"], lambda values: reference(table, values))

    table = _table(options, earlier)
    if len(graph.inputs) == 1 and graph.inputs[0].type.tensor_type.elem_type == TensorProto.FLOAT:
        # The model rounds its input, so the client may as well.
        columns = tuple(replace(each, dtype="float32") if each.dtype == "float64" else each for each in table.columns)
        table = replace(table, columns=columns)
    return _of_model(tables.import_table(attempt, reference, table, earlier, checked_tolerance(options["tolerance"])))
