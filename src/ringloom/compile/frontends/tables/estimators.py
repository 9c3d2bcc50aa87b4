"""From a fitted estimator or pipeline to its reading."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError
from torch import Tensor

from ringloom.compile.frontends.model.reference import Labelled
from ringloom.compile.frontends.tables import steps  # noqa: F401 (it enters the readers)
from ringloom.compile.frontends.tables.checking import tied
from ringloom.compile.frontends.tables.features import feature_of
from ringloom.compile.frontends.tables.model import Reading
from ringloom.compile.frontends.tables.reading import Data, read
from ringloom.compile.frontends.tables.table import Cells, Table, dense
from ringloom.support.errors import CaptureError

METHODS = ("predict", "predict_proba", "decision_function", "transform")
_SAMPLE_ROWS = 4


def read_estimator(estimator: Any, method: str, table: Table) -> tuple[Reading, tuple[str, ...]]:
    """The reading of one of its methods, and the names of the result's columns."""
    if method not in METHODS or not hasattr(estimator, method):
        raise CaptureError(
            f"build takes one of the methods {', '.join(METHODS)}, and not {method}. Pass one that it has"
        )

    def call(name: str, cells: Cells) -> NDArray[Any]:
        with warnings.catch_warnings(action="ignore"):
            return _array(getattr(estimator, name)(table.as_given(cells)))

    first = [x[:_SAMPLE_ROWS] for x in table.sheet.cells]
    try:
        known = call(method, table.sheet.cells)
    except CaptureError:
        raise
    except NotFittedError:
        raise CaptureError("it is not fitted. Call fit before build") from None
    except Exception as error:  # It is another library's code, and may raise anything.
        cause = _without_cells(str(error).strip().partition("\n")[0], table)
        raise CaptureError(
            f"its {method} fails on the calibration ({cause}). Give rows like those it was fitted on, in the same types"
        ) from error
    sources = table.sources()
    result = read(estimator, method, Data(list(map(feature_of, sources)), table.as_given(first)))
    classes, tail = np.array(result.classes), known.shape[1:]
    dtype = torch.float32 if known.dtype == np.float32 else torch.float64

    def finish(y: Tensor) -> list[Any]:
        if result.classes:
            return [Labelled(y.reshape(-1, *tail, len(classes)).float().argmax(-1), classes)]
        return [y.reshape(-1, *tail).to(dtype)]

    def original(cells: Cells) -> list[NDArray[Any]]:
        y = call(method, cells)
        return [y if result.classes or y.dtype.kind == "f" else y.astype(np.float64)]

    def ties(cells: Cells, ends: Sequence[Tensor]) -> NDArray[np.bool_]:
        """By its own scores. Where none decides its labels, as with a vote or a threshold, by those that were read."""
        for name in ("decision_function", "predict_proba"):
            with suppress(AttributeError, IndexError, ValueError):
                scores = call(name, cells)
                best = estimator.classes_[scores.argmax(1) if scores.ndim > 1 else (scores > 0).astype(int)]
                if (tied(scores) | (best == call(method, cells))).all():
                    return tied(scores)
        return tied(ends[0].reshape(len(cells[0]), -1, len(classes)).numpy())

    reading = Reading(sources, [result.features], finish, original, ties)
    return reading, _names(estimator, method, known)


def _without_cells(message: str, table: Table) -> str:
    """A library's message may quote a text of the calibration."""
    texts = {cell for x in table.sheet.cells for cell in x.tolist() if isinstance(cell, str)}
    return re.sub(r"([\"'`])(.*?)\1", lambda quote: "…" if quote[2] in texts else quote[0], message)


def _array(x: Any) -> NDArray[Any]:
    if isinstance(x, list):
        raise CaptureError("it returns a list of arrays, one for each target. Build each target's estimator by itself")
    return dense(x)


def _names(estimator: Any, method: str, result: NDArray[Any]) -> tuple[str, ...]:
    if result.ndim == 1:
        return ("prediction" if method == "predict" else "score",)
    width, names = int(np.prod(result.shape[1:])), ()
    with suppress(AttributeError, ValueError):
        names = estimator.get_feature_names_out() if method == "transform" else estimator.classes_
    return tuple(map(str, names if len(names) == width and method != "predict" else range(width)))
