"""Reads a table of numbers from CSV as people and spreadsheets save it. What is ambiguous is refused, not guessed."""

import codecs
import csv
import io
import re
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.errors import FormatError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAMPLE_LINES = 1000
_TYPOGRAPHY = {
    **str.maketrans("−’\xa0\u202f\u2009", "-'   ", "\ufeff\x1a"),
    **{code + 0xFEE0: code for code in b"0123456789+-."},  # full-width forms
}
_COMMENT = re.compile(r"^ *+(#(?![A-Z/0]+[!?]?([,;\t|]|$)).*)?$", re.MULTILINE)  # but not #N/A or #DIV/0!
_NUMERIC_LINE = re.compile(r"""[-+.,;|'"\s]*[0-9][-+.,;|'"\s0-9eE]*""")
# A number, a number with a slip or a unit, or a spelling of "no value": nothing that names a column.
_DATUM = re.compile(
    r"[-+($€£]* ?[.,]?[0-9][^a-z]*+(e[-+]?[0-9]+|[a-z]?[^a-z]*+)|[a-z ]+ [0-9]+[.,][0-9]+"
    r"|[-?]*|[-+]?inf(inity)?|nan?|n/a|null|none|#.*",
    re.IGNORECASE,
)
_CLEAN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class CsvOptions:
    """What the user states in place of detection: the decimal mark, the rows above the data, the columns to use."""

    decimal: str | None = None
    skip_rows: int | None = None
    columns: str | None = None


class Table(NamedTuple):
    values: NDArray[np.float64]
    first_row: int


class _Row(NamedTuple):
    number: int
    cells: list[str]


def read_table(data: bytes, name: str, options: CsvOptions, width: int | None = None) -> Table:
    """The numbers below any titles and header. The expected `width` only settles what `1,5` means."""
    try:
        text = _decode(data)
        if options.columns:
            delimiter, rows, columns = _named_columns(text, options.columns)
        else:
            delimiter, columns = _find_delimiter(text, options, width), None
            rows = _split(text, delimiter)
            rows = _below_header(rows) if options.skip_rows is None else rows
        rows = [row for row in rows if row.number > (options.skip_rows or 0)]
        if not rows:
            raise FormatError("it holds no row of numbers. Check that it is the right file")
        return Table(_convert(rows, columns, delimiter, options.decimal), rows[0].number)
    except FormatError as error:
        raise FormatError(f"{name}: {error}.") from None


def _decode(data: bytes) -> str:
    if data.startswith(_WORKBOOKS):
        raise FormatError("this is a workbook or an archive. Save a sheet as CSV, and an array or a tensor as .npy")
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Digits are the same in every legacy code page, and the words of a header are not used.
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise FormatError("this is not text. Give CSV, .npy or .safetensors")
    return _COMMENT.sub("", text.translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n"))


def _find_delimiter(text: str, options: CsvOptions, expected_width: int | None) -> str:
    """Commas and spaces come last, because they also occur inside numbers. A single column reads as split at `;`."""
    if declared := re.match(r'"?sep=([,;|\t])', text):
        return declared[1]
    head = text.split("\n", _SAMPLE_LINES)[options.skip_rows or 0 : _SAMPLE_LINES]
    lines = [stripped for line in head if (stripped := line.strip(" "))]
    numeric = [line for line in lines if _NUMERIC_LINE.fullmatch(line)]
    unquoted = [re.sub('"[^"]*"', "0", line) for line in numeric or lines]
    for delimiter in ";|\t":
        if 2 * sum(delimiter in line.strip("\t") for line in unquoted) >= len(unquoted):
            return delimiter
    spaced = any(re.search(r"[0-9.] +[-+.0-9]", line) for line in unquoted)
    delimiter = "," if any("," in line for line in unquoted) else " " if spaced else ";"
    whole = [mark for mark in options.decimal or ".," if all(_NUMBER[mark].fullmatch(line) for line in unquoted)]
    if delimiter == ";" or not whole:
        return " " if spaced and not any(re.search(r"^,|,$|, |,.*\.|\..*,", line) for line in unquoted) else delimiter
    if options.decimal == delimiter:
        return ";"
    width = len(unquoted[0].split(delimiter))
    header = lines[: lines.index((numeric or lines)[0])][-1:]
    if options.decimal or (width > 1 and expected_width == width):
        return delimiter
    if header:
        return delimiter if len(header[0].split(delimiter)) == width > 1 else ";"
    example = next(line for line in unquoted if delimiter in line)
    raise FormatError(
        f"{reprlib.repr(example)} could be one number or several. "
        "Add a header row, or pass --decimal . for several columns or --decimal , for a decimal comma"
    )


def _split(text: str, delimiter: str) -> list[_Row]:
    """The rows that are not blank, without empty cells at their ends. A lone `""` is a missing value."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            while stripped and not stripped[-1]:
                stripped.pop()
            if stripped or cells == [""]:
                rows.append(_Row(reader.line_num, stripped or cells))
    except csv.Error as error:
        raise FormatError(f"row {reader.line_num}: {error}. Look for a quote that is not closed") from None
    return rows


def _named_columns(text: str, wanted: str) -> tuple[str, list[_Row], list[int]]:
    """The delimiter, the rows below the first that has all the names, and the place of each name."""
    names = [name.strip() for name in wanted.split(",")]
    for delimiter in ";|\t, ":
        for index, row in enumerate(_split("\n".join(text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]), delimiter)):
            if all(row.cells.count(name) == 1 for name in names):
                rows = _split(text, delimiter)[index + 1 :]
                for long in (other for other in rows if len(other.cells) > len(row.cells)):
                    raise _at(long, len(row.cells), "the row has more cells than the header")
                return delimiter, rows, [row.cells.index(name) for name in names]
    raise FormatError(f"no row names each of the columns {names} once. Check the spelling in --columns")


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def _below_header(rows: list[_Row]) -> list[_Row]:
    """Drops all up to the last row of words that precedes the first full row of numbers."""
    widths = Counter(len(row.cells) for row in rows[:_SAMPLE_LINES] if _is_number(row.cells[-1]))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    start = 0
    for index, (_, cells) in enumerate(rows):
        data = sum(bool(_DATUM.fullmatch(cell)) for cell in cells if cell or len(cells) == 1)
        if not data:
            start = index + 1
        elif len(cells) == width and 2 * data > sum(map(bool, cells)):
            break
    first = rows[start].cells if start < len(rows) else []
    if not start and len(first) > 1 and len(rows) > 1 and first == [str(number) for number in range(len(first))]:
        raise FormatError(
            f"row {rows[0].number} could be data, or a header that numbers the columns. "
            f"Pass --skip-rows 0 to keep it, or --skip-rows {rows[0].number} to drop it"
        )
    header = rows[start - 1].cells if start else []
    if start < len(rows) and len(header) > max(len(row.cells) for row in rows[start:]):
        raise _at(rows[start], len(rows[start].cells), f"the cell is empty, under {reprlib.repr(header[-1])}")
    return rows[start:]


def _convert(rows: list[_Row], columns: list[int] | None, delimiter: str, decimal: str | None) -> NDArray[np.float64]:
    width = None
    if columns is None:
        margin = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in rows)
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        columns = list(range(margin, width))
    marks = decimal or ".,"
    for row in rows:
        if width not in (None, len(row.cells)):
            cause = f"the row ends after column {len(row.cells)}, and others after column {width}"
            raise _at(row, min(columns[-1] + 1, len(row.cells)), cause, first=row is rows[0])
        for column in columns:
            cell = row.cells[column] if column < len(row.cells) else ""
            if not (fitting := "".join(mark for mark in marks if _NUMBER[mark].fullmatch(cell))):
                raise _at(row, column, _fault(cell, marks), first=row is rows[0])
            marks = fitting
    if len(marks) > 1:
        _refuse_ambiguous(rows, columns, ",." if delimiter == ";" and len(rows[0].cells) > 1 else ",")
    clean = _CLEAN[marks[0]]
    values = np.array([[float(row.cells[column].translate(clean)) for column in columns] for row in rows])
    for index, place in np.argwhere(np.isinf(values)):
        raise _at(rows[index], columns[place], "the number is too large")
    return values


def _fault(cell: str, marks: str) -> str:
    if _is_number(cell):
        return f"{reprlib.repr(cell)} does not have the decimal mark {marks!r} of the other numbers"
    return f"{reprlib.repr(cell)} is not a number" if cell else "the cell is empty"


def _refuse_ambiguous(rows: list[_Row], columns: list[int], doubtful: str) -> None:
    """Every cell reads both ways, like 1,234. A point counts as a decimal point unless semicolons suggest otherwise."""
    for row in rows:
        for column in columns:
            cell = row.cells[column]
            if any(mark in cell for mark in doubtful):
                raise FormatError(
                    f"row {row.number}, column {column + 1}: {reprlib.repr(cell)} could have a decimal mark or a "
                    "thousands separator. Name the decimal mark with --decimal"
                )


def _at(row: _Row, column: int, cause: str, first: bool = False) -> FormatError:
    options = f", name the columns to use with --columns, or pass --skip-rows {row.number} if this row is a heading"
    return FormatError(f"row {row.number}, column {column + 1}: {cause}. Correct it{options if first else ''}")
