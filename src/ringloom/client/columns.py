"""Tables as inputs: columns are matched by name, checked, and encoded as up to three tensors.

The *numbers* are the values that the model computes with, zero where missing. The *flags* are zeros and ones, for each
category and for "missing". The *keys* are the values that it compares with thresholds, which go in digits.
"""

import math
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from ringloom.client.choices import Label
from ringloom.errors import InputError

Floats = NDArray[np.float64]
LARGEST_KEY = 1e30
"""The largest magnitude that a cell may have. Its negative is the key of a missing value."""
RANGE_SLACK = 2.0**-22
"""A range admits values this share beyond it, so that a bound written as 0.1 admits the float32 nearest to that."""
OUT_OF_RANGE = "Clamp the input, or build with wider `ranges` or with calibration inputs like this one"

_WORDS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Column:
    """`dtype` is NumPy's name for the example's values, or "category". Booleans have two `categories`.

    It may have `missing` values. It is among the numbers if `plain`, and among the keys if `compared`. A column with
    categories that is not `plain` has a flag for each.
    """

    name: str
    dtype: Literal["float32", "float64", "int64", "bool", "category"]
    categories: tuple[Label, ...] = ()
    missing: bool = False
    plain: bool = True
    compared: bool = False

    @property
    def flags(self) -> int:
        return len(self.categories) * (not self.plain) + self.missing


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
                x.to_numpy() if isinstance(x.dtype, np.dtype) else x.to_numpy(object, na_value=None) for x in cells
            ]
            is_numbered = list(table.columns) == list(range(len(cells)))
            return cls(None if is_numbered else list(map(str, table.columns)), arrays, table.index)
        try:
            if isinstance(table, Mapping):
                arrays = [np.array(column, object, ndmin=1) for column in table.values()]
                return cls(list(map(str, table)), arrays, range(np.stack(arrays).shape[1]))
            array = np.asarray(table.detach().cpu().double() if hasattr(table, "detach") else table)
        except (ValueError, TypeError, RuntimeError):
            raise InputError("The table's rows or columns differ in length. Give a value in every place.") from None
        if array.ndim != 2 or np.ma.is_masked(table):
            raise InputError(f"The circuit takes a DataFrame or a plain array of rows, not one of shape {array.shape}.")
        return cls(None, list(array.T), range(len(array)))

    def refuse(self, wrong: NDArray[np.bool_], columns: Sequence[Column], fault: Callable[[int, int], str]) -> NoReturn:
        """`wrong` is [rows, columns], and `fault` describes one of its cells."""
        places = [(int(row), int(at)) for row, at in np.argwhere(wrong)]
        row, at = places[0]
        more = f" {len(places) - 1:,} more values are refused too." * (len(places) > 1)
        column = repr(columns[at].name) if columns[at].name else at
        raise InputError(
            f"{self.source}, row {self.rows[row]}, column {column}: {fault(row, at)}.{more}", places[:1000]
        )


def is_frame(table: object) -> bool:
    return hasattr(table, "iloc") and hasattr(table, "columns")


def is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def _composed(text: str) -> str:
    """Unicode spells é as one character or as two, which look the same."""
    return unicodedata.normalize("NFC", text)


def places_of(columns: Sequence[Column], sheet: Sheet) -> list[int]:
    """Where each column stands. Case, outer spaces and Unicode form count only where they tell columns apart."""
    if sheet.names is None or not all(column.name for column in columns):
        if len(sheet.cells) != len(columns):
            wanted = reprlib.repr([column.name for column in columns]) if columns[0].name else "in the example's order"
            raise InputError(f"{sheet.source} has {len(sheet.cells)} columns, and needs {len(columns)}: {wanted}.")
        return list(range(len(columns)))
    folded = [_composed(name).strip().casefold() for name in sheet.names]
    found = [
        [at for at, name in enumerate(sheet.names) if name == column.name]
        or [at for at, name in enumerate(folded) if name == _composed(column.name).strip().casefold()]
        for column in columns
    ]
    by_name = {column.name: places for column, places in zip(columns, found, strict=True)}
    takers = Counter(at for places in by_name.values() for at in places)
    if wrong := [name for name, places in by_name.items() if len(places) != 1 or takers[places[0]] > 1]:
        raise InputError(
            f"{sheet.source} needs each of these columns exactly once: {wrong}. It has {list(sheet.names)}. Rename "
            "its columns, or leave out the header to match them by position."
        )
    return [at for (at,) in found]


def read(columns: Sequence[Column], sheet: Sheet) -> Floats:
    """[rows, columns], with the number of a category, and NaN where a value is missing."""
    cells = [sheet.cells[at] for at in places_of(columns, sheet)]
    if not len(sheet.rows):
        raise InputError(f"{sheet.source} has no rows. Give at least one.")
    table = np.stack([_values(column, own) for column, own in zip(columns, cells, strict=True)], 1)

    def fault(row: int, at: int) -> str:
        column, cell = columns[at], reprlib.repr(np.asarray(cells[at][row]).tolist())
        if np.isnan(table[row, at]):
            return "the value is missing, which the circuit does not take in this column. Fill it in"
        if column.categories:
            return (
                f"{cell} is not among {reprlib.repr(list(column.categories))}. Correct it, or build with this category"
            )
        kind = "a whole number, as the example's were" if column.dtype == "int64" else "a number"
        return f"{cell} is not {kind} within ±{LARGEST_KEY:g}. Correct it"

    is_whole = np.array([column.dtype == "int64" for column in columns])
    wrong = (np.abs(table) > LARGEST_KEY) | (is_whole & (np.abs(table - table.round()) > 0))
    wrong |= np.isnan(table) & ~np.array([column.missing for column in columns])
    if wrong.any():
        sheet.refuse(wrong, columns, fault)
    return table


@np.errstate(over="ignore")
def _values(column: Column, cells: NDArray[Any]) -> Floats:
    """A column's cells as numbers. One that cannot be read becomes far too large, so that `read` refuses it."""
    codes: dict[object, int] = {_composed(str(name)): code for code, name in enumerate(column.categories)}
    codes |= {name: code for code, name in enumerate(column.categories)}

    def number(cell: Any) -> float:
        if is_missing(cell):
            return math.nan
        try:
            if not codes:
                return float(cell)
            cell = _WORDS.get(cell.lower(), cell) if column.dtype == "bool" and isinstance(cell, str) else cell
            cell = _composed(cell) if isinstance(cell, str) and cell not in codes else cell
            return codes[cell if cell in codes else float(cell)]
        except (KeyError, TypeError, ValueError, OverflowError):
            return 2 * LARGEST_KEY

    values = cells if cells.dtype.kind in "biuf" and not codes else np.array([number(cell) for cell in cells])
    values = np.clip(values.astype(np.float64), -2 * LARGEST_KEY, 2 * LARGEST_KEY)
    return values.astype(np.float32).astype(np.float64) if column.dtype == "float32" else values


def encode(columns: Sequence[Column], table: Floats) -> dict[str, Floats]:
    """The numbers, flags and keys of what `read` gave, each only if there are any."""
    own = list(zip(columns, table.T, strict=True))
    parts = {
        "numbers": [np.nan_to_num(x) for column, x in own if column.plain],
        "flags": [
            np.isnan(x) if column.missing and code == column.flags - 1 else x == code
            for column, x in own
            for code in range(column.flags)
        ],
        "keys": [np.nan_to_num(x, nan=-LARGEST_KEY) for column, x in own if column.compared],
    }
    return {name: np.stack(part, 1).astype(np.float64) for name, part in parts.items() if part}


def check_ranges(columns: Sequence[Column], sheet: Sheet, table: Floats, low: Floats, high: Floats) -> None:
    """`low` and `high` are those of the numbers, in each row or in all."""
    is_plain = np.array([column.plain for column in columns])
    ends = np.full((2, *table.shape), [[[-math.inf]], [[math.inf]]])
    for end, bound in zip(ends, (low, high), strict=True):
        end[:, is_plain] = np.resize(bound, (len(table), bound.shape[1]))
    slack = RANGE_SLACK * np.abs(ends).max(0)

    def fault(row: int, at: int) -> str:
        accepted = "[{:.6g}, {:.6g}]".format(*ends[:, row, at])
        return f"{table[row, at]:.6g} is outside the accepted range {accepted}. {OUT_OF_RANGE}"

    if (wrong := (table < ends[0] - slack) | (table > ends[1] + slack)).any():
        sheet.refuse(wrong, columns, fault)
