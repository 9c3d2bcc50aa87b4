"""Steps that run a user's own NumPy or pandas code."""

from typing import Any

from ringloom.compile.frontends.tables.algebra import Features
from ringloom.compile.frontends.tables.reading import Data, reads
from ringloom.errors import CaptureError


@reads("FunctionTransformer")
def _forward(step: Any, x: Data) -> Features:
    return _through(step.func, x)


@reads("FunctionTransformer", "inverse_transform")
def _backward(step: Any, x: Data) -> Features:
    return _through(step.inverse_func, x)


def _through(function: Any, x: Data) -> Features:
    if function is not None:
        raise CaptureError("its function is not supported. Have the client apply it before encrypt")
    return x.features
