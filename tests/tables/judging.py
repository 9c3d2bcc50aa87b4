"""Holds a model of a table to its own library, on rows that the build has not seen."""

import warnings

import numpy as np
import torch

import ringloom as rl
from ringloom.compile.frontends.foreign import translate


def head(table, rows):
    return table.head(rows) if hasattr(table, "head") else table[:rows]


def built(method, calibration, rows=32, **options):
    return rl.build(method, head(calibration, rows), calibration=calibration, security=None, **options)


def reading(method, calibration):
    """The model as it was read and checked, with no plan. That takes a fraction of a build's time."""
    unset = dict.fromkeys(["kwargs", "public", "feedback", "ranges"])
    options = {"function": method, "example": head(calibration, 1), "calibration": calibration, "tolerance": 1e-3}
    return translate(unset | options, ())["function"]


def as_read(model, table):
    """What a `reading` gives on a table, in the clear."""
    sheet = type(model.table).of(model.table.example, table).sheet
    with torch.no_grad():
        y = model(*model.encode(sheet.cells).values())
    y = (y[0] if isinstance(y, tuple) else y).numpy()
    return np.array(model.labels[0])[y] if model.labels[0] else y


def own(method, table):
    with warnings.catch_warnings(action="ignore"):
        y = method(table)
    return np.asarray(y.toarray() if hasattr(y, "toarray") else y)


def assert_same(found, expected, tolerance=1e-3, size=0):
    """Labels have to be equal, and numbers within a share of the largest of them, or of `size`."""
    found = np.asarray(found)
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        assert np.abs(found - expected).max() <= tolerance * max(np.abs(expected).max(), size)
    else:
        assert found.tolist() == expected.tolist()
