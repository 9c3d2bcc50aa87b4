"""Tells a function that is written in NumPy or pandas from a PyTorch function that has a fault."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringloom.client.columns import is_frame
from ringloom.compile.frontends.arrays.tensors import on_arrays
from ringloom.compile.frontends.model.inputs import flatten_example
from ringloom.compile.frontends.model.tracing import ValueNeeded, explain, trace
from ringloom.support import trees
from ringloom.support.errors import CaptureError, InputError, RingloomError


def numpy_form(function: Any, example: Any, kwargs: Mapping[str, object] | None) -> Callable[..., Any] | None:
    """The function as one of arrays, or of the DataFrame that is its example. None if it is PyTorch's.

    It is NumPy's if PyTorch cannot trace it, and it runs on arrays.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        return None
    try:
        tensors, form = flatten_example(torch.zeros(example.shape) if is_frame(example) else example, kwargs)
    except InputError:
        return None
    try:
        trace(function, tensors, form)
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
                    each(example.copy()) if is_frame(example) else form.call(on_arrays(each), tensors)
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
