"""An imitation of an array, a Series or a DataFrame whose rows hold features.

It keeps two real ones of a few rows. The *sample* has real values, and so gives each result's shape, names and dtypes.
The *cells* have features in their place, each with the number of its row. What only moves values runs on the cells as
it is, and shows there whether it mixes rows.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from ringloom.compile.frontends.arrays import elementwise
from ringloom.compile.frontends.arrays.imitation import MASKED, Imitation, unsupported
from ringloom.compile.frontends.arrays.rebinding import is_estimator
from ringloom.compile.frontends.tables.algebra import Features
from ringloom.compile.frontends.tables.features import Feature, are_same
from ringloom.compile.frontends.tables.reading import Data, read
from ringloom.compile.frontends.tables.table import dense
from ringloom.support import trees
from ringloom.support.errors import CaptureError

_ROWS = 7
_OVER_ROWS = "shift diff rank rolling expanding ewm groupby pct_change ffill bfill interpolate dropna size"
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""By a function's name, what takes it and its arguments. `functions.py` enters them."""
ATTRIBUTES: dict[str, Callable[["FeatureArray"], Any]] = {}
"""What gives an attribute of a Series or a DataFrame. `frames.py` enters them."""


def mixing(what: str = "it") -> CaptureError:
    return CaptureError(
        f"{what} mixes rows or depends on their number, and each row has to stand for itself. Work along axis=1, and "
        "take statistics from the training data, as a fitted step does"
    )


@dataclass(frozen=True, eq=False)
class _Cell:
    value: object
    row: int


class _RowCount:
    """It serves in a shape, and in a test for no rows at all."""

    def _refuse(self, *_: object) -> NoReturn:
        raise mixing()

    def __eq__(self, other: object) -> bool:
        return other is self or (other != 0 and self._refuse())

    def __gt__(self, other: object) -> bool:
        return other == 0 or self._refuse()

    __lt__ = __le__ = __ge__ = __index__ = __array__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = _refuse


_ROW_COUNT = _RowCount()


class FeatureArray(Imitation):
    _sample: Any
    _cells: Any

    def __init__(self, sample: Any, cells: Any) -> None:
        is_plain = any(dtype.kind != "O" or not isinstance(dtype, np.dtype) for dtype in _own_dtypes(cells))
        vars(self).update(_sample=sample, _cells=cells.astype(object) if is_plain else cells)

    __class__ = property(lambda self: type(self._sample))

    @classmethod
    def _takes(cls, function: Any, leaves: Sequence[Any]) -> bool:
        """A frame that starts without columns is about to get some."""
        is_empty = function is pd.DataFrame and all(isinstance(leaf, pd.RangeIndex) for leaf in leaves)
        return is_empty or any(isinstance(leaf, cls | _RowCount) for leaf in leaves)

    @classmethod
    def _call(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = function.__name__
        if is_estimator(getattr(function, "__self__", None)):
            result = read(function.__self__, name, Data(features_of(*args, **kwargs), args[0]._sample))
            return result if result.classes else imitate(result)
        if name in FUNCTIONS:
            return FUNCTIONS[name](function, *args, **kwargs)
        if isinstance(function, np.ufunc):
            return by_items(sample_of(function, *args), args, function)
        raise unsupported(name)

    @property
    def shape(self) -> tuple[Any, ...]:
        features_of(self)
        return (_ROW_COUNT, *self._sample.shape[1:])

    def _as_array(self) -> Any:
        return moved(np.asarray, self) if is_pandas(self) else self

    def _updated(self, values: Any) -> Any:
        if not is_pandas(self):
            return super()._updated(values)
        vars(self).update(vars(values))
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("ndim", "dtype", "dtypes", "columns", "keys", "index", "name", "empty"):
            return getattr(self._sample, name)
        if name in ("toarray", "todense") and not is_pandas(self):
            # A sparse matrix is imitated as a dense one.
            return self.copy
        if name.startswith("_") or not is_pandas(self):
            return super().__getattr__(name)
        if name in ATTRIBUTES and hasattr(type(self._sample), name):
            return ATTRIBUTES[name](self)
        if hasattr(type(self._sample), name):
            raise mixing(name) if name in _OVER_ROWS.split() else unsupported(f"{name} of pandas")
        if name not in getattr(self._sample, "columns", ()):
            raise AttributeError(f"there is no column {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        moved(setattr, self, name, value)

    def __len__(self) -> NoReturn:
        raise mixing("len")

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self, pd.Series):
            raise mixing("a loop over a column")
        return iter(self._sample) if is_pandas(self) else (self[at] for at in range(len(self._sample)))

    def __getitem__(self, key: Any) -> Any:
        return Indexer(self)[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        Indexer(self)[key] = values

    def __delitem__(self, key: Any) -> None:
        moved(operator.delitem, self, key)


@dataclass(frozen=True, eq=False)
class Indexer:
    """The brackets of an imitation itself, or those of its `loc` or `iloc`."""

    owner: FeatureArray
    name: str = ""

    def _parts(self, key: Any) -> tuple[Any, ...]:
        parts = key if isinstance(key, tuple) else (key,)
        if isinstance(parts[0], slice) and parts[0] != slice(None):
            raise mixing("a slice of the rows")
        return parts

    def _of(self, real: Any) -> Any:
        return getattr(real, self.name) if self.name else real

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(part, Imitation) for part in self._parts(key)):
            raise CaptureError(MASKED)
        return moved(lambda real: self._of(real)[key], self.owner)

    def __setitem__(self, key: Any, values: Any) -> None:
        x, (mask, *rest) = self.owner, self._parts(key)
        if not is_pandas(x):
            values = (values._as_array() if isinstance(values, Imitation) else np.asarray(values)).astype(x.dtype)

        def assign(real: Any, key: Any, values: Any) -> None:
            self._of(real)[key] = values

        if any(isinstance(part, Imitation) for part in rest):
            raise mixing("a computed choice of columns")
        if not isinstance(mask, FeatureArray):
            moved(assign, x, key, values)
            return
        if any(dtype.kind != "b" for dtype in _own_dtypes(mask._sample)):
            raise mixing("a computed index")
        # The values are assigned in all rows of a copy, and the mask chooses between that and what was there.
        sample_of(assign, x, key, values)
        after, everywhere = x._cells.copy(), (mask._sample | True)
        assign(after, (everywhere, *rest) if rest else everywhere, _real("_cells", values))
        before = x._cells.reindex(columns=after.columns) if isinstance(x, pd.DataFrame) else x._cells
        operands = [FeatureArray(x._sample, cells) for cells in (after, before)]
        chosen = by_items(
            x._sample,
            [mask if is_pandas(x) or mask.ndim == x.ndim else mask[:, None], *operands],
            elementwise.choose,
            0,
        )
        if is_pandas(x):
            x._updated(chosen)
        else:
            x._cells[...] = chosen._cells


def is_pandas(x: object) -> bool:
    return isinstance(x, pd.Series | pd.DataFrame)


def imitate(x: Data) -> FeatureArray:
    rows = np.arange(_ROWS) % x.sample.shape[0]
    sample = x.sample.iloc[rows].reset_index(drop=True) if is_pandas(x.sample) else dense(x.sample)[rows]
    return holding(sample, x.features)


def holding(sample: Any, features: Features) -> FeatureArray:
    """An imitation of a sample, with these features in each row."""
    if np.shape(sample)[:1] != (_ROWS,):
        raise mixing()
    rows = [[x if elementwise.is_constant(x) else _Cell(x, row) for x in features] for row in range(_ROWS)]
    cells = np.array(rows, object).reshape(sample.shape)
    if isinstance(sample, pd.Series):
        return FeatureArray(sample, pd.Series(cells, sample.index, object, sample.name))
    return FeatureArray(
        sample, pd.DataFrame(cells, sample.index, sample.columns, object) if is_pandas(sample) else cells
    )


def plain(value: Any) -> Any:
    """A constant as a feature."""
    if isinstance(value, str):
        return str(value)
    if pd.isna(value):
        return math.nan
    if not isinstance(value, int | float | np.number | np.bool_):
        raise CaptureError(f"it makes values of the type {type(value).__name__}. Use numbers or strings")
    return float(value)


def features_of(x: Any) -> list[Feature]:
    """Those that each row of an imitation has."""
    return list(map(elementwise.defined, _in_each_row(_real("_cells", x))))


def _in_each_row(cells: Any) -> list[Any]:
    if np.shape(cells)[:1] != (_ROWS,):
        raise mixing()
    values = []
    for column in np.asarray(cells, object).reshape(_ROWS, -1).T:
        if any(isinstance(each, _Cell) and each.row != row for row, each in enumerate(column)):
            raise mixing()
        own: list[Any] = [each.value if isinstance(each, _Cell) else plain(each) for each in column]
        if not all(are_same(each, own[0]) for each in own):
            raise mixing()
        values.append(own[0])
    return values


def _real(part: str, tree: Any) -> Any:
    """With the sample or the cells in place of each imitation."""

    def real(x: Any) -> Any:
        if x is _ROW_COUNT:
            raise mixing()
        return vars(x)[part] if isinstance(x, FeatureArray) else x

    return trees.map_leaves(real, tree)


def counted(shape: Any) -> Any:
    return trees.map_leaves(lambda size: _ROWS if size is _ROW_COUNT else size, shape)


def sample_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*_real("_sample", args), **_real("_sample", kwargs))


def moved(function: Callable[..., Any], /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """The result of a function that only moves values."""
    sample = sample_of(function, *args, **kwargs)
    cells = function(*_real("_cells", args), **_real("_cells", kwargs))
    if sample is None:
        # It has worked in place, and may have added a column of plain numbers.
        FeatureArray.__init__(args[0], args[0]._sample, args[0]._cells)
        return None
    if isinstance(sample, list):
        return list(map(FeatureArray, sample, cells))
    if not np.ndim(sample):
        raise mixing("picking a single value")
    result = FeatureArray(sample, cells)
    return result if dtype is None else result.astype(dtype)


def _own_dtypes(real: Any) -> list[Any]:
    return list(real.dtypes) if isinstance(real, pd.DataFrame) else [real.dtype]


def _aligned(x: Any, result: Any, axis: Any) -> list[Any]:
    """An operand's feature for each of a result's. pandas matches columns by name."""
    cells = _real("_cells", x)
    if isinstance(result, pd.DataFrame) and isinstance(cells, pd.Series) and axis in (0, "index"):
        cells = cells.to_numpy(object)[:, None]
    elif isinstance(result, pd.DataFrame) and is_pandas(cells) and not cells.keys().equals(result.columns):
        cells = cells.reindex(result.columns, axis=cells.ndim - 1)
    return _in_each_row(np.broadcast_to(np.asarray(cells, object), np.shape(result)))


def _dtypes(x: Any, result: Any) -> list[Any]:
    """An operand's dtype for each of a result's features. A number of Python's stands for itself, as it adapts."""
    x = _real("_sample", x)
    if isinstance(x, pd.DataFrame) and isinstance(result, pd.DataFrame):
        own = list(x.dtypes if x.columns.equals(result.columns) else x.dtypes.reindex(result.columns))
    elif type(x) in (bool, int, float):
        return [x] * math.prod(result.shape[1:])
    else:
        own = [x.dtype if isinstance(x, pd.Series) else np.asarray(x).dtype] * math.prod(result.shape[1:])
    own = [getattr(each, "numpy_dtype", each) for each in own]
    return [each if isinstance(each, np.dtype) and each.kind in "biuf" else np.dtype(object) for each in own]


def by_items(sample: Any, operands: Sequence[Any], rule: Callable[..., Any], axis: Any = None) -> FeatureArray:
    """An element-wise result. `by_rule` says what a rule is."""
    values = [_aligned(x, sample, axis) for x in operands]
    common = map(np.result_type, *(_dtypes(x, sample) for x in operands))
    groups = defaultdict(list)
    for at, (given, dtype) in enumerate(zip(common, _dtypes(sample, sample), strict=True)):
        # Columns of whole numbers and of floats share one operation where both give floats.
        groups[dtype if isinstance(rule, np.ufunc) and dtype.kind == "f" else given, dtype].append(at)
    results: dict[int, Any] = {}
    for dtypes, places in groups.items():
        found = elementwise.by_rule(rule, *dtypes, *([own[at] for at in places] for own in values))
        results |= zip(places, found, strict=True)
    return holding(sample, [results[at] for at in range(len(results))])
