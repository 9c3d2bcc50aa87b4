"""Turns what is not PyTorch's into a function of tensors: a DataFrame, NumPy code, an ONNX model, an estimator."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.client.columns import Column, Sheet, is_frame
from ringloom.compile.frontends.arrays.rebinding import is_estimator
from ringloom.compile.frontends.arrays.tensors import OfArrays, on_arrays
from ringloom.compile.frontends.model.capture import Headers, capture_circuit
from ringloom.compile.frontends.model.inputs import flatten_example
from ringloom.compile.frontends.model.options import checked_tolerance
from ringloom.compile.frontends.model.tracing import ValueNeeded, explain, trace
from ringloom.compile.frontends.tables import tensors
from ringloom.compile.frontends.tables.checking import check
from ringloom.compile.frontends.tables.model import Reading, TableModel
from ringloom.compile.frontends.tables.model_files import load_booster
from ringloom.compile.frontends.tables.reading import Refusal, name_of
from ringloom.compile.frontends.tables.table import Table
from ringloom.compile.tensor.request import Request
from ringloom.pipeline import Compilation
from ringloom.support import trees
from ringloom.support.errors import CaptureError, InputError, PlanningError, RingloomError


def capture_any(options: dict[str, Any], earlier: tuple[Column, ...], request: Request) -> Compilation:
    """A function is taken for PyTorch code first, and for NumPy code only if it cannot be traced so."""
    function, example = options["function"], options["example"]
    try:
        return capture_circuit(**translate(options, earlier), request=request)
    except (CaptureError, InputError):
        if estimator_of(function) is not None or (own := _numpy_form(function, example, options["kwargs"])) is None:
            raise
    translated = _of_pandas(options, own, earlier) if is_frame(example) or earlier else {"function": OfArrays(own)}
    return capture_circuit(**options | translated, request=request)


def translate(options: dict[str, Any], earlier: tuple[Column, ...]) -> dict[str, Any]:
    """The arguments of `capture_circuit` that stand for these."""
    if isinstance(path := options["function"], str | os.PathLike) and (booster := load_booster(path)) is not None:
        options = options | {"function": booster}
    function, example = options["function"], options["example"]
    estimator = estimator_of(function)
    is_table = is_frame(example) or isinstance(example, Sheet)
    try:
        if isinstance(function, str | os.PathLike) or type(function).__name__ == "ModelProto":
            return options | _of_onnx(options, earlier, is_table)
        if estimator is not None:
            return options | _of_estimator(options, estimator, earlier)
    except ModuleNotFoundError as error:
        extra = "onnx" if estimator is None else "sklearn"
        raise CaptureError(f"this model needs {error.name}. Install it with: pip install 'ringloom[{extra}]'") from None
    return options | _of_function(options, earlier) if is_table or earlier else options


def estimator_of(function: object) -> Any:
    """The estimator that this is, or is a method of; or None."""
    owner = getattr(function, "__self__", function)
    is_booster = any(base.__name__ == "Booster" for base in type(owner).__mro__)
    return owner if is_booster or is_estimator(owner) else None


def fitted_names(function: object) -> list[str]:
    """The columns that an estimator was fitted on, if it knows them."""
    from ringloom.compile.frontends.tables.steps.boosters import by_name

    return list(getattr(by_name(estimator_of(function)), "feature_names_in_", ()))


@contextmanager
def naming_estimator(function: object) -> Iterator[None]:
    """A failure to build an estimator names it, and a pipeline's last step."""
    try:
        yield
    except (CaptureError, PlanningError) as error:
        if (estimator := estimator_of(function)) is None or isinstance(error, Refusal):
            raise
        last = f" that ends in {name_of(estimator.steps[-1][1])}" if hasattr(estimator, "steps") else ""
        kind = Refusal if isinstance(error, CaptureError) else PlanningError
        raise kind(f"The {name_of(estimator)}{last} cannot be built: {str(error).rstrip('.')}.") from error


def input_dtype(model: object) -> torch.dtype:
    """The dtype of the model's weights, or PyTorch's default if it has none."""
    weights = model.parameters() if isinstance(model, torch.nn.Module | torch.export.ExportedProgram) else ()
    return next((weight.dtype for weight in weights), torch.get_default_dtype())


def _table(options: Mapping[str, Any]) -> Table:
    if given := [name for name in ("kwargs", "public", "feedback") if options[name]]:
        raise InputError(f"a model of a table takes that table alone, and no {given[0]}=")
    example = options["example"]
    return Table.of(example[0] if isinstance(example, tuple) and len(example) == 1 else example, options["calibration"])


def _of_function(options: Mapping[str, Any], earlier: tuple[Column, ...]) -> dict[str, Any]:
    table = _table(options)
    own, columns = tensors.options_of(options, table, earlier)
    example = torch.zeros(table.rows, len(columns), dtype=input_dtype(options["function"]))
    return own | {"example": example, "headers": Headers(columns, are_numbered=is_frame(table.example))}


def _of_reading(
    options: Mapping[str, Any], table: Table, earlier: tuple[Column, ...], reading: Reading, names: tuple[str, ...] = ()
) -> dict[str, Any]:
    model = TableModel(reading, table, options["ranges"], earlier)
    check(model, checked_tolerance(options["tolerance"]))
    headers = Headers(model.columns, names, are_numbered=is_frame(table.example))
    return {"function": model, "headers": headers, **model.options()}


def _of_estimator(options: Mapping[str, Any], estimator: Any, earlier: tuple[Column, ...]) -> dict[str, Any]:
    from ringloom.compile.frontends.tables.estimators import read_estimator
    from ringloom.compile.frontends.tables.steps.boosters import by_name

    method, table = getattr(options["function"], "__name__", "predict"), _table(options)
    return _of_reading(options, table, earlier, *read_estimator(by_name(estimator), method, table))


def _of_pandas(options: Mapping[str, Any], function: Any, earlier: tuple[Column, ...]) -> dict[str, Any]:
    """A function of a table is read as the step that would hold it."""
    try:
        from sklearn.preprocessing import FunctionTransformer
    except ModuleNotFoundError:
        raise CaptureError("a NumPy function of a table needs: pip install 'ringloom[sklearn]'") from None
    from ringloom.compile.frontends.tables.estimators import read_estimator

    step, table = FunctionTransformer(function), _table(options)
    step.title = "function"
    reading, _ = read_estimator(step, "transform", table)
    y = function(table.as_given([x[:1] for x in table.sheet.cells]))
    return _of_reading(options, table, earlier, reading, tuple(map(str, y.columns)) if is_frame(y) else ())


def _of_onnx(options: Mapping[str, Any], earlier: tuple[Column, ...], is_table: bool) -> dict[str, Any]:
    from ringloom.compile.frontends.onnx import models, tables

    graph = models.read_graph(options["function"])
    example = options["example"]
    first = example[0] if isinstance(example, tuple) and len(example) == 1 else example
    if not (is_table or earlier or (tables.is_of_tables(graph) and getattr(first, "ndim", 0) == 2)):
        is_given = options["kwargs"] or not isinstance(example, tuple) or example
        return {"function": models.OfTensors(graph), "example": example if is_given else models.examples_of(graph)}
    table = _table(options)
    return _of_reading(options, table, earlier, tables.read_table_model(graph, table))


def _numpy_form(function: Any, example: Any, kwargs: Mapping[str, object] | None) -> Callable[..., Any] | None:
    """The function as one of arrays, or of the DataFrame that is its example. None if it is PyTorch's.

    It is NumPy's if PyTorch cannot trace it, and it runs on arrays.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        return None
    try:
        inputs, form = flatten_example(torch.zeros(example.shape) if is_frame(example) else example, kwargs)
    except InputError:
        return None
    try:
        trace(function, inputs, form)
        return None
    except CaptureError as error:
        cause = error.__cause__
    has_tensors = any(isinstance(leaf, Tensor) for leaf in trees.leaves([example, kwargs]))
    # Such a function has run as PyTorch code, and met a limit of the server's.
    if isinstance(cause, RingloomError | None) or (isinstance(cause, ValueNeeded) and has_tensors):
        return None
    failures = []
    for each in [function, lambda frame: function(frame.to_numpy())] if is_frame(example) else [function]:
        try:
            with warnings.catch_warnings(action="ignore"):
                results = trees.leaves(
                    each(example.copy()) if is_frame(example) else form.call(on_arrays(each), inputs)
                )
        except Exception as error:  # It is the user's code, and may raise anything.
            failures.append(error)
        else:
            return None if any(isinstance(y, Tensor) for y in results) else each
    if isinstance(failures[0], AttributeError) and type(failures[0].obj) is np.ndarray:
        return None
    if ".numpy()" in str(cause) or _names_a_column(function, example):
        raise CaptureError(
            f"{str(explain(failures[0])).rstrip('.')}. It was run as NumPy code, as it hands its input to NumPy or "
            "pandas. Write it in those alone, or in PyTorch alone"
        ) from failures[0]
    return None


def _names_a_column(function: Any, example: Any) -> bool:
    code = getattr(function, "__code__", None)
    words = trees.leaves([code.co_names, code.co_consts]) if code and is_frame(example) else []
    return any(word in example.columns for word in words if isinstance(word, str))
