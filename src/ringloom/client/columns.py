"""Tables as inputs: columns are matched by name, checked, and encoded as up to three tensors.

The *numbers* are the values that the model computes with, unless a flag is set. The *flags* are zeros and ones,
for each category and for "missing". The *keys* are the values that it compares with thresholds, which go in digits.
"""

import math
import reprlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ringloom.client.choices import Label
from ringloom.client.faults import Fault, Refuse, Unreadable, as_number, each_cell, fail, first_of, is_missing
from ringloom.support.errors import InputError

Floats = NDArray[np.float64]
LARGEST_KEY = 1e30
"""The largest magnitude that a cell may have. Its negative is the key of a missing value."""
RANGE_SLACK = 2.0**-22
"""A range admits values this share beyond it, so that a bound written as 0.1 admits the float32 nearest to that."""
OUT_OF_RANGE = "Clamp the input, or build with wider `ranges` or with calibration inputs like this one"

_UNREADABLE = 2 * LARGEST_KEY
_WORDS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Column:
    """`dtype` is NumPy's name for the example's values, or "category". Booleans have two `categories`.

    It may have `missing` values. It is among the numbers if `plain`, and among the keys if `compared`. It has a flag
    for each category, unless it is a `plain` column of the dtype "category" or "bool", and a last one for "missing".
    The categories of a column of numbers are codes, or markers such as -999.
    """

    name: str
    dtype: Literal["float32", "float64", "int64", "bool", "category"]
    categories: tuple[Label, ...] = ()
    missing: bool = False
    plain: bool = True
    compared: bool = False
    others: bool = field(default=False, metadata={"since": 4})
    """Whether values outside the `categories` are accepted. They set no flag."""
    limits: tuple[float, ...] = field(default=(), metadata={"since": 4})
    """The lowest and highest number at which the model is defined, if it has such. The `categories` are exempt."""
    place: tuple[int, ...] = field(default=(), metadata={"since": 4})
    """Its position in the example and the number of the example's columns, if the interface leaves some out."""
    filler: float = field(default=0.0, metadata={"since": 4})
    """Its number where one of its flags is set: the one in its range that is nearest to zero."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in ("bool", "category")

    @property
    def flags(self) -> int:
        return len(self.categories) * (self.is_numeric or not self.plain) + self.missing


@dataclass(frozen=True)
class Sheet:
    """A table as the user has it. `names` are None without a header, and `rows` are what messages call the rows."""

    names: Sequence[str] | None
    cells: Sequence[NDArray[Any]]
    rows: Sequence[object]
    source: str = "The table"

    @classmethod
    def of(cls, table: Any) -> "Sheet":
        """From a DataFrame, a mapping of columns, or an array or tensor of rows."""
        if isinstance(table, Sheet):
            return table
        if is_frame(table):
            cells = [table.iloc[:, at] for at in range(table.shape[1])]
            arrays = [
                x.to_numpy() if isinstance(x.dtype, np.dtype) else x.to_numpy(object, na_value=math.nan) for x in cells
            ]
            is_numbered = list(table.columns) == list(range(len(cells)))
            return cls(None if is_numbered else list(map(str, table.columns)), arrays, table.index)
        try:
            if isinstance(table, Mapping):
                arrays = [np.array(column, object, ndmin=1) for column in table.values()]
                return cls(list(map(str, table)), arrays, range(np.stack(arrays).shape[1]))
            array = np.asarray(table.detach().cpu().double() if hasattr(table, "detach") else table)
            # Beside a word, NumPy would make words of the numbers and of NaN too.
            array = np.asarray(table, object) if array.dtype.kind == "U" else array
        except (ValueError, TypeError, RuntimeError):
            raise InputError("The table's rows or columns differ in length. Give a value in every place.") from None
        if array.ndim != 2 or np.ma.is_masked(table):
            raise InputError(f"The circuit takes a DataFrame or a plain array of rows, not one of shape {array.shape}.")
        return cls(None, list(array.T), range(len(array)))

    def fault(self, wrong: NDArray[np.bool_], columns: Sequence[Column], cause: str) -> Fault:
        """`wrong` is [rows, columns], and `cause` describes the first of its cells."""
        row, at = first_of(wrong)
        column = repr(columns[at].name) if columns[at].name else places_of(columns, self)[at]
        return Fault(wrong, f"{self.source}, row {self.rows[row]}, column {column}: {cause}.")


def is_frame(table: object) -> bool:
    return hasattr(table, "iloc") and hasattr(table, "columns")


def _composed(text: str) -> str:
    """Unicode spells é as one character or as two, which look the same."""
    return unicodedata.normalize("NFC", text)


def _folded(name: str) -> str:
    return _composed(name).strip().casefold()


def widths(columns: Sequence[Column]) -> tuple[int, ...]:
    """How many columns a table without names may have: the example's number, or just these."""
    return (*columns[0].place[1:], len(columns))


def _by_position(columns: Sequence[Column], sheet: Sheet) -> list[int]:
    width, whole = len(sheet.cells), widths(columns)[0]
    if columns[0].place and width == whole:
        return [column.place[0] for column in columns]
    if width == len(columns):
        return list(range(width))
    wanted = reprlib.repr([column.name for column in columns]) if columns[0].name else "in the example's order"
    either = f"the example's {whole}, or only the {len(columns)} that the model reads"
    raise InputError(
        f"{sheet.source} has {width} columns, and needs {either if columns[0].place else whole}: {wanted}."
    )


def places_of(columns: Sequence[Column], sheet: Sheet) -> list[int]:
    """Where each column stands. Case, outer spaces and Unicode form count only where they tell columns apart."""
    if sheet.names is None or not all(column.name for column in columns):
        return _by_position(columns, sheet)
    exact, similar = defaultdict(list), defaultdict(list)
    for at, name in enumerate(sheet.names):
        exact[name].append(at)
        similar[_folded(name)].append(at)
    found = [exact[column.name] or similar[_folded(column.name)] for column in columns]
    by_name = {column.name: places for column, places in zip(columns, found, strict=True)}
    takers = Counter(at for places in by_name.values() for at in places)
    if wrong := [name for name, places in by_name.items() if len(places) != 1 or takers[places[0]] > 1]:
        raise InputError(
            f"{sheet.source} needs each of these columns exactly once: {wrong}. It has {list(sheet.names)}. Rename "
            "its columns, or leave out the header to match them by position."
        )
    return [at for (at,) in found]


def read(columns: Sequence[Column], sheet: Sheet, refuse: Refuse = fail) -> Floats:
    """[rows, columns], with NaN where a value is missing. A column of the dtype "category" or "bool" has codes: the
    position among its categories, or their number for any other value.
    """
    cells = [sheet.cells[at] for at in places_of(columns, sheet)]
    if not len(sheet.rows):
        raise InputError(f"{sheet.source} has no rows. Give at least one.")
    table = np.stack([_values(column, own) for column, own in zip(columns, cells, strict=True)], 1)
    wrong = np.stack([_is_refused(column, x) for column, x in zip(columns, table.T, strict=True)], 1)
    if wrong.any():
        row, at = first_of(wrong)
        if isinstance(cell := cells[at][row], Unreadable):
            refuse(Fault(wrong, cell.cause))
        else:
            refuse(sheet.fault(wrong, columns, _cause(columns[at], cell, table[row, at])))
    return table


def _is_refused(column: Column, x: Floats) -> NDArray[np.bool_]:
    wrong = np.abs(x) > LARGEST_KEY
    if column.is_numeric:
        low, high = column.limits or (-math.inf, math.inf)
        is_closed = bool(column.categories) and not column.others
        wrong |= ~np.isin(x, _listed(column)) & (is_closed | (x < low) | (x > high))
        wrong |= (column.dtype == "int64") & (x != x.round())
    return np.where(np.isnan(x), not column.missing, wrong)


def _cause(column: Column, cell: object, value: float) -> str:
    shown = reprlib.repr(cell.item() if isinstance(cell, np.generic) else cell)
    if math.isnan(value):
        return "the value is missing, which the circuit does not take in this column. Fill it in"
    if column.categories and not column.others:
        return f"{shown} is not among {reprlib.repr(list(column.categories))}. Correct it, or build with this category"
    if not column.is_numeric:
        return f"{shown} is not text, as the categories {reprlib.repr(list(column.categories))} are. Read it as text"
    if abs(value) > LARGEST_KEY:
        return f"{shown} is not a {'whole ' * (column.dtype == 'int64')}number within ±{LARGEST_KEY:g}. Correct it"
    if column.dtype == "int64" and value != round(value):
        return f"{shown} is not a whole number, as the example's were. Correct it, or build with floats in this column"
    return "{} is outside [{:.6g}, {:.6g}], where the model is defined. Correct it".format(shown, *column.limits)


def _values(column: Column, cells: NDArray[Any]) -> Floats:
    """A column's cells as numbers. One that cannot be read becomes far too large, so that `read` refuses it."""
    if not column.is_numeric:
        return each_cell(_coder(column), cells)
    if cells.dtype.kind in "biuf":
        return _in_dtype(column, cells.astype(np.float64))
    return _in_dtype(column, each_cell(lambda cell: as_number(cell, _UNREADABLE), cells))


def _coder(column: Column) -> Callable[[Any], float]:
    codes: dict[object, int] = {_composed(str(name)): code for code, name in enumerate(column.categories)}
    codes |= {name: code for code, name in enumerate(column.categories)}
    # A code that was read as a number, as 1 for "01", is a slip and no unknown category.
    spelled = {as_number(_WORDS.get(x.lower(), x), math.nan) for x in column.categories if isinstance(x, str)}

    def code(cell: Any) -> float:
        if is_missing(cell):
            return math.nan
        try:
            cell = _WORDS.get(cell.lower(), cell) if column.dtype == "bool" and isinstance(cell, str) else cell
            cell = _composed(cell) if isinstance(cell, str) and cell not in codes else cell
            return codes[cell if cell in codes else int(cell) if str(cell).isdecimal() else float(cell)]
        except (KeyError, TypeError, ValueError, OverflowError):
            is_slip = not isinstance(cell, str) and as_number(cell, _UNREADABLE) in spelled
            is_other = column.others and not is_slip and not isinstance(cell, Unreadable)
            return len(column.categories) if is_other else _UNREADABLE

    return code


def _in_dtype(column: Column, numbers: Floats) -> Floats:
    clipped = np.clip(numbers, -_UNREADABLE, _UNREADABLE)
    return clipped.astype(np.float32).astype(np.float64) if column.dtype == "float32" else clipped


def _listed(column: Column) -> Floats:
    """What `read` gives for each category that has a flag."""
    if column.is_numeric:
        return _in_dtype(column, np.array(column.categories, np.float64))
    return np.arange(column.flags - column.missing, dtype=np.float64)


def _is_flagged(column: Column, x: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.isnan(x) | np.isin(x, _listed(column)))


def _flags(column: Column, x: Floats) -> NDArray[np.bool_]:
    """[rows, flags]."""
    return np.hstack([x[:, None] == _listed(column), np.isnan(x)[:, None][:, : int(column.missing)]])


def encode(columns: Sequence[Column], table: Floats) -> dict[str, NDArray[Any]]:
    """The numbers, flags and keys of what `read` gave, each only if there are any. The flags are Booleans."""
    own = list(zip(columns, table.T, strict=True))
    parts: dict[str, list[NDArray[Any]]] = {
        "numbers": [np.where(_is_flagged(column, x), column.filler, x) for column, x in own if column.plain],
        "flags": [_flags(column, x) for column, x in own if column.flags],
        "keys": [np.nan_to_num(x, nan=-LARGEST_KEY) for column, x in own if column.compared],
    }
    return {name: np.column_stack(part) for name, part in parts.items() if part}


def check_ranges(
    columns: Sequence[Column], sheet: Sheet, table: Floats, low: Floats, high: Floats, refuse: Refuse = fail
) -> None:
    """`low` and `high` are those of the numbers, in each row or in all. They do not apply where a flag is set."""
    is_plain = np.array([column.plain for column in columns])
    ends = np.full((2, *table.shape), [[[-math.inf]], [[math.inf]]])
    for end, bound in zip(ends, (low, high), strict=True):
        end[:, is_plain] = np.resize(bound, (len(table), bound.shape[1]))
    slack = RANGE_SLACK * np.abs(ends).max(0)
    is_flagged = np.stack([_is_flagged(column, x) for column, x in zip(columns, table.T, strict=True)], 1)
    if (wrong := ~is_flagged & ((table < ends[0] - slack) | (table > ends[1] + slack))).any():
        row, at = first_of(wrong)
        accepted = "[{:.6g}, {:.6g}]".format(*ends[:, row, at])
        cause = f"{table[row, at]:.6g} is outside the accepted range {accepted}. {OUT_OF_RANGE}"
        refuse(sheet.fault(wrong, columns, cause))
