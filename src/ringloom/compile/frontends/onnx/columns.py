"""Reads the nodes at the start of an ONNX graph that work column by column, so that trees behind them stay exact."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from ringloom.compile.frontends.onnx.graph import Graph, attributes_of
from ringloom.compile.frontends.tables import algebra
from ringloom.compile.frontends.tables.algebra import Features
from ringloom.compile.frontends.tables.features import Exact

# A node that only rearranges is run on the numbers of the features, in so many rows.
_ROWS = 3
_REARRANGING = "ArrayFeatureExtractor Concat Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze"


class Row(NamedTuple):
    """A value of the graph: the features of each of its rows, in their shape, and its element type."""

    features: NDArray[np.object_]
    dtype: np.dtype

    @classmethod
    def of(cls, features: Features, shape: Sequence[int], dtype: Any) -> "Row":
        return cls(np.array(features, object).reshape(shape), np.dtype(dtype))

    @property
    def flat(self) -> list[Any]:
        return self.features.ravel().tolist()

    def like(self, features: Features, dtype: Any = None) -> "Row":
        return self.of(features, self.features.shape, dtype or self.dtype)


def read_node(graph: Graph, node: onnx.NodeProto, inputs: Sequence[Row | NDArray[Any] | None]) -> Row | None:
    """The node's result, or None if the server has to compute it on tensors."""
    if node.op_type in _REARRANGING.split():
        return _rearranged(graph, node, inputs)
    return _READERS[node.op_type](*inputs, **attributes_of(node)) if node.op_type in _READERS else None


def _rearranged(graph: Graph, node: onnx.NodeProto, inputs: Sequence[Any]) -> Row | None:
    moved = inputs if node.op_type == "Concat" else inputs[:1]
    if not all(isinstance(x, Row) for x in moved) or any(isinstance(x, Row) for x in inputs[len(moved) :]):
        return None
    features: list[Any] = []
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    for name, x in zip(node.input, moved, strict=False):
        numbers = len(features) + np.arange(x.features.size).reshape(x.features.shape)
        given[name] = np.stack([numbers * _ROWS + row for row in range(_ROWS)]).astype(np.int64)
        features += x.flat
    try:
        (y,) = graph.evaluate([node], given, node.output)
    except Exception:  # Its shape fits only the example's number of rows.
        return None
    if y.shape[:1] != (_ROWS,) or (y[0] % _ROWS).any() or any((y[row] != y[0] + row).any() for row in range(_ROWS)):
        return None
    return Row.of([features[at] for at in np.ravel(y[0] // _ROWS)], y.shape[1:], moved[0].dtype)


def _broadcast(*inputs: Any) -> list[Row] | None:
    """The inputs in one shape, unless that would mix rows."""
    ranks = {x.features.ndim for x in inputs if isinstance(x, Row)}
    rank = max(ranks)
    if len(ranks) > 1 or any(
        x.ndim > rank + 1 or (x.ndim > rank and len(x) > 1) for x in inputs if not isinstance(x, Row)
    ):
        return None
    rows = [x if isinstance(x, Row) else Row.of(x.ravel().tolist(), x.shape[x.ndim > rank :], x.dtype) for x in inputs]
    return [Row(own, x.dtype) for own, x in zip(np.broadcast_arrays(*(x.features for x in rows)), rows, strict=True)]


def _on_rows(function: Callable[..., Row | None]) -> Callable[..., Row | None]:
    return lambda *inputs: (rows := _broadcast(*inputs)) and function(*rows)  # type: ignore[return-value]


def _numbers(x: Row) -> NDArray[np.float64] | None:
    """The values of a row that is constant."""
    return np.array(x.flat, np.float64) if all(isinstance(each, int | float) for each in x.flat) else None


def _arithmetic(ufunc: np.ufunc) -> Callable[..., Row | None]:
    """With one constant operand."""

    def read(x: Row, y: Row) -> Row | None:
        fixed = [at for at, each in enumerate((x, y)) if _numbers(each) is not None]
        if not fixed or x.dtype.kind != "f":
            return None
        results = algebra.with_constant(ufunc, x.dtype, (x.flat, y.flat), fixed[0])
        return None if results is None else x.like(results)

    return _on_rows(read)


def _comparison(inclusive: bool, is_reversed: bool) -> Callable[..., Row | None]:
    def read(x: Row, y: Row) -> Row | None:
        x, y = (y, x) if is_reversed else (x, y)
        if (bounds := _numbers(y)) is not None:
            return x.like(algebra.above(x.flat, bounds, inclusive), bool)
        if (bounds := _numbers(x)) is not None:
            return x.like(algebra.above(algebra.affine(y.flat, -1), -bounds, inclusive), bool)
        return None

    return _on_rows(read)


def _equal(x: Row, y: Row) -> Row | None:
    for varying, fixed in ((x, y), (y, x)):
        if all(isinstance(each, int | float | str) for each in fixed.flat):
            return x.like(algebra.among(varying.flat, [[each] for each in fixed.flat]), bool)
    return None


def converted(x: Row, dtype: np.dtype) -> Row | None:
    """A column in float32 needs no rounding, as the client has done that."""

    def is_whole(each: Any) -> bool:
        levels: list[Any] = [*each.levels, *each.specials.values()] if isinstance(each, Exact) else [0.5]
        return all(y != y or y == round(y) for y in levels) and (bool(each.levels) or each.source.dtype == "int64")

    def is_float32(each: Any) -> bool:
        return isinstance(each, Exact) and each.is_column and each.source.dtype == "float32"

    if dtype == np.float32 and x.dtype not in (np.float32, bool):
        rounded = algebra.as_float32(x.flat)
        return x.like([old if is_float32(old) else new for old, new in zip(x.flat, rounded, strict=True)], dtype)
    if dtype.kind == "b" and x.dtype.kind in "iu" and all(isinstance(each, Exact) and each.levels for each in x.flat):
        return x.like(algebra.negation(algebra.among(x.flat, [[0]] * len(x.flat))), dtype)
    is_kept = dtype in (x.dtype, np.float64) or (x.dtype == bool and dtype.kind in "iuf")
    is_kept |= dtype == np.int64 and x.dtype.kind in "iuf" and (x.dtype.kind != "f" or all(map(is_whole, x.flat)))
    return Row(x.features, dtype) if is_kept else None


def _scaler(x: Row, offset: Any, scale: Any) -> Row:
    offsets, scales = (np.broadcast_to(np.float32(each), x.features.shape).ravel() for each in (offset, scale))
    dtype = np.float64 if x.dtype == np.float64 else np.float32

    def exact(at: Any, values: Any) -> Any:
        return ((values.astype(dtype) - offsets[at]) * scales[at]).astype(np.float32)

    return x.like(algebra.apply(exact, None, x.flat, line=(scales, -offsets.astype(float) * scales)), np.float32)


def _imputer(x: Row, **attributes: Any) -> Row:
    kind = "float" if x.dtype.kind == "f" else "int64"
    fills = np.broadcast_to(attributes[f"imputed_value_{kind}s"], x.features.shape).ravel().tolist()
    marker = attributes.get(f"replaced_value_{kind}", 0)
    if math.isnan(marker):
        return x.like(algebra.filled(x.flat, fills))
    return x.like(algebra.where(algebra.among(x.flat, [[marker]] * len(fills)), fills, x.flat))


def _looked_up(x: Row, keys: Sequence[Any], values: Sequence[Any], default: Any) -> list[Any]:
    """A missing string reaches the graph as an empty one, unless its keys have only "nan", a fitted NaN."""
    table = dict(zip(keys, values, strict=True))
    blank = next((text for text in ("", "nan") if text in table), "")
    for each in x.flat:
        if isinstance(each, Exact) and each.is_column:
            each.source.blank_text = blank
    absent = next((value for key, value in table.items() if key != key or key == blank), default)
    own = {key: value for key, value in table.items() if key == key}
    return [algebra.look_up(each, own, default, absent) for each in x.flat]


def _one_hot(x: Row, cats_int64s: Any = None, cats_strings: Any = None, zeros: int = 1) -> Row:
    categories = cats_int64s or cats_strings
    for each in x.flat:
        # It cuts off a fraction, so a client may send none.
        if x.dtype.kind == "f" and isinstance(each, Exact) and each.is_column:
            each.source.dtype = "int64"
    codes = _looked_up(x, categories, range(len(categories)), -1 if zeros else math.nan)
    algebra.require_present(codes)
    features = [each for code in codes for each in algebra.one_hot(code, len(categories))]
    return Row.of(features, (*x.features.shape, len(categories)), np.float32)


def _label_encoder(x: Row, **attributes: Any) -> Row:
    def listed(stem: str) -> NDArray[Any]:
        return next(np.ravel(value) for name, value in attributes.items() if name.startswith(stem))

    values = listed("values_")
    kind = {"f": "float", "i": "int64"}.get(values.dtype.kind, "string")
    unstated = {"float": -0.0, "int64": -1, "string": "_Unused"}[kind]
    default = np.ravel(attributes.get("default_tensor", attributes.get(f"default_{kind}", unstated))).item()
    dtype = (
        values.dtype if "values_tensor" in attributes else {"float": np.float32, "int64": np.int64}.get(kind, object)
    )
    return x.like(_looked_up(x, listed("keys_").tolist(), values.tolist(), default), dtype)


def _category_mapper(
    x: Row, cats_int64s: Any, cats_strings: Any, default_int64: int = -1, default_string: str = "_Unused"
) -> Row:
    if x.dtype.kind == "O":
        return x.like(_looked_up(x, cats_strings, cats_int64s, default_int64), np.int64)
    return x.like(_looked_up(x, cats_int64s, cats_strings, default_string), object)


def _vectorized(*xs: Any, inputdimensions: Sequence[int]) -> Row | None:
    if [x.features.size if isinstance(x, Row) else None for x in xs] != list(inputdimensions):
        return None
    rows = [converted(x, np.dtype(np.float32)) or x for x in xs]
    return Row.of([each for x in rows for each in x.flat], [-1], np.float32)


def _clip(x: Row, low: Any = None, high: Any = None, min: float = -math.inf, max: float = math.inf) -> Row | None:
    if not isinstance(x, Row) or isinstance(low, Row) or isinstance(high, Row):
        return None
    ends = (min if low is None else low.item(), max if high is None else high.item())
    finite = [end if math.isfinite(end) else None for end in ends]
    return x.like(algebra.apply(lambda _, y: y.clip(*ends), lambda _, y: y.clamp(*finite), x.flat))


_READERS: dict[str, Callable[..., Row | None]] = {
    "Add": _arithmetic(np.add),
    "Sub": _arithmetic(np.subtract),
    "Mul": _arithmetic(np.multiply),
    "Div": _arithmetic(np.divide),
    "Greater": _comparison(inclusive=False, is_reversed=False),
    "GreaterOrEqual": _comparison(inclusive=True, is_reversed=False),
    "Less": _comparison(inclusive=False, is_reversed=True),
    "LessOrEqual": _comparison(inclusive=True, is_reversed=True),
    "Equal": _on_rows(_equal),
    "And": _on_rows(lambda x, y: x.like(algebra.product(x.flat, y.flat))),
    "Or": _on_rows(lambda x, y: x.like(algebra.either(x.flat, y.flat))),
    "Not": lambda x: x.like(algebra.negation(x.flat)),
    "IsNaN": lambda x: x.like(algebra.missing(x.flat), bool),
    "Where": _on_rows(lambda condition, x, y: x.like(algebra.where(condition.flat, x.flat, y.flat))),
    "Binarizer": lambda x, threshold=0.0: x.like(algebra.above(x.flat, threshold)),
    "Cast": lambda x, to, **_: converted(x, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to))),
    "CategoryMapper": _category_mapper,
    "Clip": _clip,
    "FeatureVectorizer": _vectorized,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "OneHotEncoder": _one_hot,
    "Scaler": _scaler,
}
