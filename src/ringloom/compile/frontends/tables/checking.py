"""Holds the reading of a model to the model itself: on the calibration, and on rows of its own critical values.

Those are the numbers on both sides of each edge, each category and marker, an unknown category, zero, the ends of each
range, and the missing value. A result may differ only where rounding decides it.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringloom.client.columns import Column, Floats
from ringloom.compile.frontends.tables.features import Source
from ringloom.compile.frontends.tables.lowering import flagged, is_open
from ringloom.compile.frontends.tables.model import TableModel
from ringloom.compile.frontends.tables.table import Cells
from ringloom.support.errors import CaptureError
from ringloom.support.progress import announce

ROUNDING = 1e-5
"""What a library's float32 arithmetic may lose, as a share of a value."""
# What a library may lose by stopping an iteration early, as LIBSVM does for probabilities.
_ITERATED = 0.01
_LEAST_ROWS = 1024
_ROWS_AT_ONCE = 512
# A column that the model computes with is tried at so many evenly spaced numbers.
_SPACED = 33


def check(model: TableModel, tolerance: float) -> None:
    sheet = model.table.sheet
    model.encode(sheet.cells, sheet.rows)
    own, is_taken = model.own_results(sheet.cells)
    if not is_taken.all():
        row = sheet.rows[int(is_taken.argmin())]
        raise CaptureError(f"it gives no finite result on row {row} of the calibration. Leave such rows out")
    sizes = [float(np.abs(y).max()) if y.dtype.kind in "iuf" else 0.0 for y in own]
    for cells in (sheet.cells, _critical_rows(model)):
        for start in range(0, len(cells[0]), _ROWS_AT_ONCE):
            announce()
            part = [x[start : start + _ROWS_AT_ONCE] for x in cells]
            wrong = _departures(model, part, sizes, tolerance)
            if len(wrong) and cells is not sheet.cells:
                wrong = wrong[_is_defined(model, [x[wrong] for x in part])]
            if len(wrong) and not len(_departures(model, [x[wrong] for x in part], sizes, _ITERATED)):
                raise CaptureError(
                    "its own results lie further than the tolerance from those that its fitted attributes give, as "
                    f"where an iteration stops early. Pass tolerance={_ITERATED}"
                )
            if len(wrong):
                place = (
                    f"row {sheet.rows[start + wrong[0]]} of the calibration"
                    if cells is sheet.cells
                    else "a row made of its own thresholds, categories and missing values"
                )
                raise CaptureError(
                    f"what was read from it gives another result than it does itself, on {place}. One of its options "
                    "is not supported: fit it without the unusual ones, and please report this"
                )


def tied(scores: NDArray[Any]) -> NDArray[np.bool_]:
    """The rows in which the best two scores along the last axis differ only by rounding. One score stands against 0."""
    scores = np.stack([scores, np.zeros_like(scores)], -1) if scores.ndim == 1 else scores
    best = np.sort(scores, -1)[..., -2:]
    size = np.abs(np.nan_to_num(best, posinf=0, neginf=0)).max(initial=0)
    return np.asarray((best[..., -1] - best[..., 0] <= ROUNDING * size).reshape(len(scores), -1).any(1))


def _is_defined(model: TableModel, cells: Cells) -> NDArray[np.bool_]:
    """The rows in which all that the server computes is finite. The guard catches the others, as in log(a − b)."""
    values: list[Tensor] = []
    with ExitStack() as hooks, torch.no_grad():
        for step in model.steps.children():
            hooks.enter_context(step.register_forward_hook(lambda _, __, y: values.append(y)))
        model(*model.encode(cells).values())
    return torch.cat([torch.zeros(len(cells[0]), 1), *values], 1).isfinite().all(1).numpy()


def _critical_rows(model: TableModel) -> Cells:
    """Half the cells of each column are critical, and the others come from the calibration."""
    random, cells = np.random.default_rng(0), list(model.table.sheet.cells)
    critical = {
        source: _critical_cells(model, source, column, ends)
        for source, column, ends in zip(model.sources, model.columns, model.ranges.T, strict=True)
    }
    count = max(_LEAST_ROWS, 2 * max(map(len, critical.values())))
    rows = random.integers(len(cells[0]), size=count)
    cells = [x[rows] for x in cells]
    for source, own in critical.items():
        x = cells[source.place] = cells[source.place].astype(object)
        x[random.permutation(count)[: count // 2]] = np.resize(np.array(own, object), count // 2)
    return cells


def _critical_cells(model: TableModel, source: Source, column: Column, ends: Floats) -> list[Any]:
    cells = [source.blank if cell is None else cell for cell in flagged(column)]
    if not is_open(column):
        return cells
    if not column.is_numeric:
        return [*cells, model.stranger(source)]
    edges = model.steps.edges.get(source, [])
    numbers = np.array([0.0, model.stranger(source), *edges, *map(source.after, edges)])
    numbers = np.append(numbers, np.linspace(ends[0], ends[1], _SPACED) if column.plain else [])
    if source.dtype == "float32":
        nearest = numbers.astype(np.float32)
        numbers = np.concatenate([np.nextafter(nearest, np.float32(to)) for to in (-math.inf, nearest, math.inf)])
    numbers = np.unique(numbers.round() if "int64" in (source.dtype, column.dtype) else numbers).astype(np.float64)
    low, high = ends if column.plain else source.limits
    return [*cells, *source.accepted(numbers[(numbers >= low) & (numbers <= high)].tolist())]


@torch.no_grad()
def _departures(model: TableModel, cells: Cells, sizes: Sequence[float], tolerance: float) -> NDArray[np.intp]:
    """The rows on which the reading departs from the model. `sizes` are those of the results on the calibration."""
    own, is_taken = model.own_results(cells)
    if not is_taken.any():
        return np.zeros(0, np.intp)
    cells = [x[is_taken] for x in cells]
    parts = model.encode(cells)

    def results(**changed: Tensor) -> Sequence[Tensor]:
        found = model(*(parts | changed).values())
        return found if isinstance(found, tuple) else [found]

    def differences(first: Sequence[Tensor], second: Sequence[Tensor]) -> NDArray[np.bool_]:
        """[results, rows]."""
        found = []
        for y, known, size, labels in zip(first, second, sizes, model.labels, strict=True):
            if y.shape != known.shape:
                raise CaptureError(f"its result has rows of the shape {tuple(known.shape[1:])}, which is not supported")
            y, known = (each.double().reshape(len(each), -1) for each in (y, known))
            allowed = 0 if labels else max(tolerance, ROUNDING) * known.abs().amax(1, True).clamp_min(size)
            found.append(~((y - known).abs() <= allowed).all(1).numpy())
        return np.array(found)

    ours = results()
    if not (wrong := differences(ours, model.as_tensors(own))).any():
        return np.zeros(0, np.intp)
    if any(model.labels):
        wrong[np.array(list(map(bool, model.labels)))] &= ~model.reading.ties(cells, model.tensors(*parts.values()))
    if "numbers" in parts:
        # Where the last bits of the numbers move our own result, a computed value lies on a threshold.
        x = parts["numbers"]
        nudge = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) * ROUNDING * x.abs().mean(0)
        is_nan = differences(ours, ours)
        for sign in (1, -1):
            wrong &= is_nan | ~differences(results(numbers=x + sign * nudge), ours)
    return np.asarray(np.flatnonzero(is_taken)[wrong.any(0)])
