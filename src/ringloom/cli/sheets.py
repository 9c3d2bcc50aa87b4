"""Reads CSV for a circuit whose columns have names, categories or missing values."""

import sys
from collections.abc import Sequence

import numpy as np

from ringloom.cli import table
from ringloom.cli.table import CsvOptions, Row
from ringloom.client.columns import Column, Sheet, places_of
from ringloom.errors import FormatError

_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>")


def read_sheet(data: bytes, source: str, options: CsvOptions, columns: Sequence[Column]) -> Sheet:
    """Reads CSV and matches its columns by the names in the header, or else by position.

    `--columns` gives the file's own names for the circuit's columns, in the circuit's order.
    """
    names = [name.strip() for name in options.columns.split(",")] if options.columns else [c.name for c in columns]
    if len(names) != len(columns):
        raise FormatError(f"--columns has {len(names)} names, and the circuit takes {len(columns)} columns.")
    try:
        text = table.decode(data)
        delimiter, header = _find_header(text, names)
        if header is None and (options.columns or not any(column.categories or column.missing for column in columns)):
            return _by_position(data, source, options, names)
        rows = table.split_rows(text, delimiter)
        rows = [row for row in rows if row.number > max(header.number if header else 0, options.skip_rows or 0)]
        cells = header.cells if header else names
        wanted = [Column(_plain(name), "float64") for name in names]
        places = places_of(wanted, Sheet(cells if header else None, [np.zeros(0)] * len(cells), (), source))
        for long in (row for row in rows if len(row.cells) > len(cells)):
            raise table.fault_at(long, len(cells), f"the row has more than the {len(cells)} cells of the table")
        table.refuse_total(rows)
        rows = [Row(number, own + [""] * (len(cells) - len(own))) for number, own in rows]
        return Sheet(None, _cells(rows, places, columns, delimiter, options), [row.number for row in rows], source)
    except FormatError as error:
        raise FormatError(str(error) if str(error).startswith(source) else f"{source}: {error}.") from None


def _plain(text: object) -> str:
    return str(text).translate(table.TYPOGRAPHY).strip()


def _find_header(text: str, names: Sequence[str]) -> tuple[str, Row | None]:
    """The delimiter and the row that show the most names. Without any, the delimiter that gives as many cells."""
    wanted = {_plain(name).casefold() for name in names if name}
    head = text.split("\n", table.SAMPLE_LINES)
    found = [
        (len(wanted & {cell.casefold() for cell in row.cells}), len(row.cells) == len(names), -row.number, mark, row)
        for mark in ";|\t, "
        for row in table.split_rows("\n".join(head[: table.SAMPLE_LINES]), mark)
    ]
    matches, *_, delimiter, row = max(found, key=lambda each: each[:3], default=(0, False, 0, ",", None))
    return delimiter, row if matches else None


def _by_position(data: bytes, source: str, options: CsvOptions, names: Sequence[str]) -> Sheet:
    read = table.read_table(data, source, options, len(names))
    if read.names and not options.columns and all(names):
        print(f"warning: {source} names none of the columns {list(names)}, so they go by position.", file=sys.stderr)
    return Sheet(None, list(read.values.T), read.rows, source)


def _cells(
    rows: list[Row], places: Sequence[int], columns: Sequence[Column], delimiter: str, options: CsvOptions
) -> list[np.ndarray]:
    if not rows:
        raise FormatError("it holds no row below its header. Check that it is the right file")
    absent = np.array([[cell.casefold() in _MISSING for cell in row.cells] for row in rows])
    is_text = {
        at: any(isinstance(c, str | bool) for c in own.categories) for at, own in zip(places, columns, strict=True)
    }
    filled = [Row(row.number, np.where(gaps, "0", row.cells).tolist()) for row, gaps in zip(rows, absent, strict=True)]
    numbers = iter(table.to_numbers(filled, [at for at in places if not is_text[at]], delimiter, options.decimal).T)
    cells = []
    for at, column in zip(places, columns, strict=True):
        if is_text[at]:
            known = {_plain(category): category for category in column.categories}
            own = zip((row.cells[at] for row in rows), absent[:, at], strict=True)
            cells.append(np.array([known.get(cell, None if gap else cell) for cell, gap in own], object))
        else:
            cells.append(np.where(absent[:, at], np.nan, next(numbers)))
    return cells
