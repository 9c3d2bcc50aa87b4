"""Steps that run a user's own NumPy or pandas code, which is traced."""

from collections.abc import Callable
from typing import Any

from sklearn.utils import check_array

from ringloom.compile.frontends.arrays import frames, functions  # noqa: F401 (they enter what an imitation can do)
from ringloom.compile.frontends.arrays.features import FeatureArray, features_of, imitate
from ringloom.compile.frontends.arrays.rebinding import method_of, rebound
from ringloom.compile.frontends.model.tracing import explain
from ringloom.compile.frontends.tables.algebra import Features
from ringloom.compile.frontends.tables.reading import ANY, Data, reads
from ringloom.support.errors import CaptureError


@reads("FunctionTransformer")
def _forward(step: Any, x: Data) -> Data | Features:
    return _through(step.func, step.kw_args, step.validate, x)


@reads("FunctionTransformer", "inverse_transform")
def _backward(step: Any, x: Data) -> Data | Features:
    return _through(step.inverse_func, step.inv_kw_args, step.validate, x)


@reads(ANY, ANY)
def _users(step: Any, x: Data, method: str) -> Data | Features:
    return _traced(method_of(FeatureArray, getattr(step, method)), x)


def _through(function: Any, options: dict[str, Any] | None, validates: bool, x: Data) -> Data | Features:
    if function is None and not validates:
        return x.features

    def call(table: FeatureArray) -> Any:
        table = FeatureArray.dispatching(check_array)(table) if validates else table
        return table if function is None else rebound(FeatureArray, function)(table, **options or {})

    return _traced(call, x)


def _traced(function: Callable[[FeatureArray], Any], x: Data) -> Data | Features:
    """The labels of a fitted classifier that the function calls stay as they were read."""
    if x.classes:
        raise CaptureError("it computes with class labels. Use the probabilities, or finish after decrypt")
    try:
        result = function(imitate(x))
        if not isinstance(result, Data | FeatureArray):
            raise CaptureError(f"it has to return one array, Series or DataFrame, not a {type(result).__name__}")
        return result if isinstance(result, Data) else features_of(result)
    except MemoryError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        raise explain(error) from error
