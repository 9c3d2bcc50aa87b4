"""Turns a CSV table into values: an array, the columns that a circuit names, or the frame that an estimator takes."""

import io
import re
import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ringloom.cli.cells import fitting_marks, is_gap, plain, to_float
from ringloom.cli.table import CsvOptions, Table, read_table
from ringloom.client.columns import Column, Floats, Sheet, places_of, widths
from ringloom.errors import FormatError

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


def read_numbers(
    data: bytes, source: str, options: CsvOptions, width: int | None = None, takes_names: bool = False
) -> tuple[Floats, list[str] | None]:
    """A table of numbers. It comes with the names of its columns if the caller `takes_names`, and each has its own."""
    with _naming(source):
        table = read_table(data, options, options.names, [width] if width else [])
        places = _by_name(table, source, options.names) if options.names else _by_position(table)
        values = _numbers(table, places, options.decimal, may_miss=False)
    names = options.names or _names(table, places)
    _report(table, source, places, uses_header=bool(options.names or (takes_names and names)))
    return values, names if takes_names else None


def read_sheet(data: bytes, source: str, options: CsvOptions, columns: Sequence[Column]) -> Sheet:
    """Matches a circuit's columns by the names in the header, or else by position.

    `--columns` gives the file's own names for the circuit's columns, in the circuit's order.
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
        numbers = iter(_numbers(table, [at for at in places if at not in texts], options.decimal, may_miss=True).T)
    cells = [_words(table, at, own) if at in texts else next(numbers) for at, own in zip(places, columns, strict=True)]
    _report(table, source, places, uses_header=is_named, wanted=[name for name in names if name])
    return Sheet(None, cells, [row.number for row in table.rows], source)


def read_frame(data: bytes, source: str, options: CsvOptions, names: Sequence[str]) -> Any:
    """These columns, or all, with the types that pandas gives them, which is how an estimator will have seen them."""
    import pandas as pd

    with _naming(source):
        table = read_table(data, options, names)
        places = _by_name(table, source, names) if names else _by_position(table)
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
    return frame[places].set_axis(list(names) or range(len(places)), axis=1)


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{source}: {error}.") from None


def _by_name(table: Table, source: str, names: Sequence[str]) -> list[int]:
    if table.header is None:
        raise FormatError(f"no row names the columns {list(names)}. Add a header, or check the spelling")
    header, last = table.header, table.rows[-1]
    wanted = [Column(plain(name), "float64") for name in names]
    first, *others = header.cells
    titles = [first if any(name.startswith("#") for name in names) else first.removeprefix("#"), *others]
    places = places_of(wanted, Sheet(titles, [np.zeros(0)] * len(titles), (), source))
    extent = header.extent
    for row in table.rows:
        if any(row.cells[extent:]):
            raise row.fault("the header has no name for this cell. Name the column, or correct the row", row.extent - 1)
    # A spreadsheet's last row may add up the others, with its label in a column that is not read.
    at, label = next(((at, cell) for at, cell in enumerate(last.cells) if cell), (0, ""))
    if at not in places and _TOTAL.fullmatch(label) and not any(label in row.cells for row in table.rows[:-1]):
        raise last.fault(f"{label!r} marks a summary, which is not data. Remove it", at)
    return places


def _by_position(table: Table) -> list[int]:
    """All columns, apart from those at either side that have neither a name nor a value."""
    rows = [row for row in (table.header, *table.rows) if row]
    filled = [at for at in range(len(rows[0].cells)) if any(row.cells[at] for row in rows)] or [0]
    return list(range(filled[0], filled[-1] + 1))


def _names(table: Table, places: Sequence[int]) -> list[str] | None:
    names = [table.header.cells[at] for at in places] if table.header and not table.header.is_comment else [""]
    return names if all(names) and len(set(names)) == len(places) and not any(map(fitting_marks, names)) else None


def _has_words(column: Column) -> bool:
    return any(isinstance(category, str | bool) for category in column.categories)


def _words(table: Table, at: int, column: Column) -> np.ndarray:
    """A category wins over a spelling of "missing", and one that is written exactly wins over a similar one."""
    known = {plain(str(category)): category for category in column.categories}
    known |= {str(category): category for category in column.categories}
    cells = [row.written[at] if row.written[at] in known else row.cells[at] for row in table.rows]
    return np.array([known.get(cell, None if is_gap(cell) else cell) for cell in cells], object)


def _numbers(table: Table, places: Sequence[int], decimal: str | None, may_miss: bool) -> Floats:
    """[rows, places]. One decimal mark has to fit all cells, and no cell may have two readings."""
    marks = decimal or ".,"
    doubt = None
    for row in table.rows:
        for at in places:
            cell = row.cells[at]
            if may_miss and is_gap(cell):
                continue
            if not (fitting := fitting_marks(cell, marks)):
                options = f", name the columns with --columns, or pass --skip-rows {row.number} if it is a heading"
                raise row.fault(f"{_cause(cell, marks)}. Correct it{options if row is table.rows[0] else ''}", at)
            marks = fitting
            # Whoever writes 48.000 for thousands has a decimal comma, and so does not put commas between cells.
            if not doubt and ("," in cell or ("." in cell and table.delimiter != ",")):
                cause = f"{reprlib.repr(cell)} could have a decimal mark or a thousands separator"
                doubt = row.fault(f"{cause}. Name the decimal mark with --decimal", at)
    if doubt and len(marks) > 1:
        raise doubt
    values = np.array([[to_float(row.cells[at], marks[0]) for at in places] for row in table.rows])
    for index, position in np.argwhere(np.isinf(values)):
        raise table.rows[index].fault("the number is too large. Correct it", places[position])
    return values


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
