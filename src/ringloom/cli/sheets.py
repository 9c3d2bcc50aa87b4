"""Turns a CSV table into values: an array, the columns that a circuit names, or the frame that an estimator takes."""

import io
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.digits import FLOAT64_WHOLE
from ringloom.cli.cells import fitting_marks, is_gap, is_value, plain, to_float
from ringloom.cli.table import CsvOptions, Row, Table, read_table
from ringloom.client.columns import Column, Sheet, places_of, widths
from ringloom.client.faults import Unreadable
from ringloom.support.errors import FormatError

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


def read_numbers(
    data: bytes,
    source: str,
    options: CsvOptions,
    width: int | None = None,
    takes_names: bool = False,
    defers: bool = False,
) -> tuple[NDArray[Any], list[str] | None]:
    """A table of numbers. It comes with the names of its columns if the caller `takes_names`, and each has its own.

    If it `defers`, a cell that is no number comes as `Unreadable`.
    """
    with _naming(source):
        table = read_table(data, options, options.names, [width] if width else [])
        places = _by_name(table, source, options.names) if options.names else _by_position(table)
        values = _numbers(table, places, options.decimal, may_miss=False, source=source if defers else None)
        _refuse_units(table, places)
        _refuse_summary(table)
    names = options.names or _names(table, places)
    _report(table, source, places, uses_header=bool(options.names or (takes_names and names)))
    return values, names if takes_names else None


def read_sheet(data: bytes, source: str, options: CsvOptions, columns: Sequence[Column], defers: bool = False) -> Sheet:
    """Matches a circuit's columns by the names in the header, or else by position.

    `--columns` gives the file's own names for the circuit's columns, in the circuit's order. If it `defers`, a
    cell that is no number comes as `Unreadable`.
    """
    names = options.names or [column.name for column in columns]
    if len(names) != len(columns):
        raise FormatError(f"--columns has {len(names)} names, and the circuit takes {len(columns)} columns.")
    words = {plain(str(category)) for column in columns if not column.is_numeric for category in column.categories}
    with _naming(source):
        table = read_table(data, options, names, widths(columns), words)
        header = {cell.casefold() for cell in table.header.cells if cell} if table.header else set()
        is_named = bool(options.names) or any(plain(name).casefold() in header for name in names)
        # Among categories, words that name no column may as well be a first row with mistakes.
        is_doubtful = words and table.header and not table.header.is_comment and options.skip_rows is None
        if is_named or (is_doubtful and all(names)):
            places = _by_name(table, source, names)
        else:
            # An empty column at the side is one of missing values if the circuit needs it.
            width = len(table.rows[0].cells)
            filled = range(width) if width in widths(columns) else _by_position(table)
            places = [filled[at] for at in places_of(columns, Sheet(None, [np.zeros(0)] * len(filled), (), source))]
        texts = {at for at, own in zip(places, columns, strict=True) if _has_words(own)}
        _refuse_summary(table, words)
        numeric = [at for at in places if at not in texts]
        numbers = iter(_numbers(table, numeric, options.decimal, may_miss=True, source=source if defers else None).T)
        _refuse_units(table, numeric, words)
    cells = [_words(table, at, own) if at in texts else next(numbers) for at, own in zip(places, columns, strict=True)]
    _report(table, source, places, uses_header=is_named, wanted=[name for name in names if name])
    return Sheet(None, cells, [row.number for row in table.rows], source)


def read_frame(
    data: bytes, source: str, options: CsvOptions, names: Sequence[str], model: Callable[[Any], object] | None = None
) -> Any:
    """These columns, or all, with the types that pandas gives them, which is how an estimator will have seen them.

    One word makes text of a column of numbers. That is an error if `model` raises one on the frame, and else a note.
    """
    import pandas as pd

    with _naming(source):
        table = read_table(data, options, names)
        places = _by_name(table, source, names) if names else _by_position(table)
        _refuse_summary(table, [table.rows[-1].cells[at] for at in places])
        written = pd.DataFrame([row.written for row in table.rows]).to_csv(index=False)
        frame = pd.read_csv(io.StringIO(written), skip_blank_lines=False, low_memory=False).rename(columns=int)
        texts = {at: [plain(str(cell)) for cell in frame[at].dropna()] for at in places}
        numeric = [at for at in places if all(fitting_marks(x) or not x for x in texts[at])]
        numbers = _numbers(table, numeric, options.decimal, may_miss=True)
    for at, column in zip(numeric, numbers.T, strict=True):
        if frame[at].dtype != np.int64:
            frame[at] = column
    names = names or _names(table, places) or ()
    _report(table, source, places, uses_header=bool(names))
    frame = frame[places].set_axis(list(names) or range(len(places)), axis=1)
    if strays := [str(fault) for at in places if at not in numeric and (fault := _stray_word(table, at))]:
        try:
            if model is not None:
                model(frame)
        except Exception as error:  # Each library has its own kinds.
            raise FormatError(
                f"{source}: {'; '.join(strays)}. The model does not take that ({type(error).__name__}). "
                "Correct the cell, or leave it empty for a missing value."
            ) from error
        print(*(f"{source}: {stray}" for stray in strays), sep="\n", file=sys.stderr)
    return frame


def _stray_word(table: Table, at: int) -> FormatError | None:
    """The first word in a column that is mostly numbers."""
    rows = [row for row in table.rows if not is_gap(row.cells[at])]
    words = [row for row in rows if not fitting_marks(row.cells[at])]
    if not 0 < 2 * len(words) < len(rows):
        return None
    return words[0].fault(f"{reprlib.repr(words[0].cells[at])} is not a number, and so makes its column text", at)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{source}: {error}.") from None


def _by_name(table: Table, source: str, names: Sequence[str]) -> list[int]:
    if table.header is None:
        raise FormatError(f"no row names the columns {list(names)}. Add a header, or check the spelling")
    header = table.header
    wanted = [Column(plain(name), "float64") for name in names]
    first, *others = header.cells
    titles = [first if any(name.startswith("#") for name in names) else first.removeprefix("#"), *others]
    places = places_of(wanted, Sheet(titles, [np.zeros(0)] * len(titles), (), source))
    extent = header.extent
    for row in table.rows:
        if any(row.cells[extent:]):
            raise row.fault("the header has no name for this cell. Name the column, or correct the row", row.extent - 1)
    return places


def _refuse_units(table: Table, numeric: Sequence[int], words: Collection[str] = ()) -> None:
    """A first row of nothing but words, taken for a wrong row of data, would move every result down by one."""
    first = table.rows[0]
    filled = [at for at in numeric if first.cells[at]]
    if len(filled) > 1 and not any(is_value(cell) or cell in words for cell in first.cells):
        cause = f"{reprlib.repr(first.cells[filled[0]])} is not a number, and the row has no other value"
        raise first.fault(f"{cause}. Correct it, or pass --skip-rows {first.number} if it is a heading", filled[0])


def _refuse_summary(table: Table, words: Collection[str] = ()) -> None:
    """A spreadsheet's last row may add up the others. `words` are categories, which label no such row."""
    last = table.rows[-1]
    at, label = next(((at, cell) for at, cell in enumerate(last.cells) if cell), (0, ""))
    if label not in words and _TOTAL.fullmatch(label) and not any(label in row.cells for row in table.rows[:-1]):
        raise last.fault(f"{label!r} marks a summary, which is not data. Remove it", at)


def _by_position(table: Table) -> list[int]:
    """All columns, apart from those at either side that have neither a name nor a value."""
    rows = [row for row in (table.header, *table.rows) if row]
    filled = [at for at in range(len(rows[0].cells)) if any(row.cells[at] for row in rows)] or [0]
    return list(range(filled[0], filled[-1] + 1))


def _names(table: Table, places: Sequence[int]) -> list[str] | None:
    names = [table.header.cells[at] for at in places] if table.header and not table.header.is_comment else [""]
    return names if all(names) and len(set(names)) == len(places) and not any(map(fitting_marks, names)) else None


def _has_words(column: Column) -> bool:
    """Codes that are too long for a float count as words."""
    are_words = [isinstance(each, str | bool) or abs(each) > FLOAT64_WHOLE for each in column.categories]
    return any(are_words) if are_words else not column.is_numeric


def _words(table: Table, at: int, column: Column) -> np.ndarray:
    """A category wins over a spelling of "missing", and one that is written exactly wins over a similar one."""
    known = {plain(str(category)): category for category in column.categories}
    known |= {str(category): category for category in column.categories}
    cells = [row.written[at] if row.written[at] in known else row.cells[at] for row in table.rows]
    return np.array([known.get(cell, None if is_gap(cell) else cell) for cell in cells], object)


def _numbers(
    table: Table, places: Sequence[int], decimal: str | None, may_miss: bool, source: str | None = None
) -> NDArray[Any]:
    """[rows, places]. One decimal mark has to fit all cells, and no cell may have two readings.

    With the file's name as `source`, a cell that is wrong by itself becomes `Unreadable`, and is no error yet.
    """
    marks = decimal or ".,"
    doubt, unreadable = None, {}

    def refuse(index: int, position: int, cause: str) -> None:
        fault = table.rows[index].fault(cause, places[position])
        if source is None:
            raise fault
        unreadable[index, position] = Unreadable(f"{source}: {fault}.")

    for index, row in enumerate(table.rows):
        for position, at in enumerate(places):
            cell = row.cells[at]
            if may_miss and is_gap(cell):
                continue
            if not (fitting := fitting_marks(cell, marks)):
                options = f", name the columns with --columns, or pass --skip-rows {row.number} if it is a heading"
                cause = f"{_cause(cell, marks)}. Correct it{'' if index else options}"
                # Either of two marks may be the wrong one, and below a second header the columns may be others.
                if (fitting_marks(cell) and not decimal) or _repeats_header(table, row):
                    raise row.fault(cause, at)
                refuse(index, position, cause)
                continue
            marks = fitting
            # Whoever writes 48.000 for thousands has a decimal comma, and so does not put commas between cells.
            if not doubt and ("," in cell or ("." in cell and table.delimiter != ",")):
                cause = f"{reprlib.repr(cell)} could have a decimal mark or a thousands separator"
                doubt = row.fault(f"{cause}. Name the decimal mark with --decimal", at)
    if doubt and len(marks) > 1:
        raise doubt
    cells = [[row.cells[at] for at in places] for row in table.rows]
    for index, position in unreadable:
        cells[index][position] = ""
    values = np.array([[to_float(cell, marks[0]) for cell in row] for row in cells])
    for index, position in np.argwhere(np.isinf(values)).tolist():
        refuse(index, position, "the number is too large. Correct it")
    values = values.astype(object) if unreadable else values
    for place, marker in unreadable.items():
        values[place] = marker
    return values


def _repeats_header(table: Table, row: Row) -> bool:
    """Whether most of the row's cells are names from the header, in any order."""
    names = {cell.casefold() for cell in table.header.cells if cell} if table.header else set()
    return 2 * len(names.intersection(map(str.casefold, row.cells))) > len(names)


def _cause(cell: str, marks: str) -> str:
    if fitting_marks(cell):
        return f"{reprlib.repr(cell)} does not have the decimal mark {marks!r} of the other numbers"
    return f"{reprlib.repr(cell)} is not a number" if cell else "the cell is empty"


def _report(table: Table, source: str, places: Sequence[int], uses_header: bool, wanted: Sequence[str] = ()) -> None:
    """Says what was read, and what was not."""
    notes = [f"{len(table.rows)} × {len(places)} values, from row {table.rows[0].number} on"]
    notes += [f"passed over row {r.number}: {table.delimiter.join(r.cells)[:60]!r}" for r in table.skipped[:5]]
    if more := [row.number for row in table.skipped[5:]]:
        notes.append(f"also passed over {len(more)} of the rows {more[0]} to {more[-1]}")
    if table.header and not uses_header:
        cause = f"it names none of the columns {reprlib.repr(wanted)}" if wanted else "the circuit has no column names"
        header = table.delimiter.join(table.header.cells)[:200]
        notes.append(f"passed over the header {header!r}: {cause}, so the columns go by position")
    if empty := [row.number for row in table.rows if not any(row.cells[at] for at in places)]:
        notes.append(f"every value is missing in the rows {reprlib.repr(empty)}")
    for note in notes:
        print(f"{source}: {note}", file=sys.stderr)
