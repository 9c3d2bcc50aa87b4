"""Reads a table of numbers from CSV as people and spreadsheets save it. What is ambiguous is refused, not guessed."""

import csv
import io
import math
import re
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from ringloom.errors import FormatError

# Digits are the same in every legacy code page.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
SAMPLE_LINES = 1000
TYPOGRAPHY = {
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
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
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
    """`rows` are the numbers of the file's rows, and `names` are those of a header with one for each column."""

    values: NDArray[np.float64]
    rows: list[int]
    names: list[str] | None = None

    @property
    def first_row(self) -> int:
        return self.rows[0]


class Row(NamedTuple):
    number: int
    cells: list[str]


def read_table(data: bytes, name: str, options: CsvOptions, width: int | None = None) -> Table:
    """The numbers below any titles and header. The expected `width` only settles what `1,5` means."""
    try:
        text = decode(data)
        if options.columns:
            delimiter, rows, columns = _named_columns(text, options.columns)
            header = [name.strip() for name in options.columns.split(",")]
        else:
            delimiter, columns = _find_delimiter(text, options, width), None
            every = split_rows(text, delimiter)
            rows = _below_header(every) if options.skip_rows is None else every
            above = [row for row in every if row.number <= (options.skip_rows or 0)] or every[: len(every) - len(rows)]
            header = above[-1].cells if above else []
        rows = [row for row in rows if row.number > (options.skip_rows or 0)]
        if not rows:
            raise FormatError("it holds no row of numbers. Check that it is the right file")
        values = to_numbers(rows, columns, delimiter, options.decimal)
        names = header[-values.shape[1] :] if not any(header[: -values.shape[1]]) else []
        is_named = len(set(names)) == values.shape[1] and not any(map(_is_number, names))
        return Table(values, [row.number for row in rows], names if is_named else None)
    except FormatError as error:
        raise FormatError(f"{name}: {error}.") from None


def as_text(data: bytes) -> str:
    """The characters of a file in any common encoding, without a byte-order mark."""
    if data.startswith(_WORKBOOKS):
        raise FormatError("this is a workbook or an archive. Save a sheet as CSV, and an array or a tensor as .npy")
    text = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best() or "")
    if "\0" in text:
        raise FormatError("this is not text. Give CSV, .npy or .safetensors")
    return text.removeprefix("\ufeff")


def decode(data: bytes) -> str:
    """The text of a file with plain signs, spaces and line ends, and with its comments blanked."""
    return _COMMENT.sub("", as_text(data).translate(TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n"))


def _find_delimiter(text: str, options: CsvOptions, expected_width: int | None) -> str:
    """Commas and spaces come last, because they also occur inside numbers. A single column reads as split at `;`."""
    if declared := re.match(r'"?sep=([,;|\t])', text):
        return declared[1]
    head = text.split("\n", SAMPLE_LINES)[options.skip_rows or 0 : SAMPLE_LINES]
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


def split_rows(text: str, delimiter: str) -> list[Row]:
    """The rows that are not blank, without empty cells at their ends. A lone `""` is a missing value."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            while stripped and not stripped[-1]:
                stripped.pop()
            if stripped or cells == [""]:
                rows.append(Row(reader.line_num, stripped or cells))
    except csv.Error as error:
        raise FormatError(f"row {reader.line_num}: {error}. Look for a quote that is not closed") from None
    return rows


def _named_columns(text: str, wanted: str) -> tuple[str, list[Row], list[int]]:
    """The delimiter, the rows below the first that has all the names, and the place of each name."""
    names = [name.strip() for name in wanted.split(",")]
    for delimiter in ";|\t, ":
        for index, row in enumerate(split_rows("\n".join(text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]), delimiter)):
            if all(row.cells.count(name) == 1 for name in names):
                rows = split_rows(text, delimiter)[index + 1 :]
                for long in (other for other in rows if len(other.cells) > len(row.cells)):
                    raise fault_at(long, len(row.cells), "the row has more cells than the header")
                refuse_total(rows)
                return delimiter, rows, [row.cells.index(name) for name in names]
    raise FormatError(f"no row names each of the columns {names} once. Check the spelling in --columns")


def refuse_total(rows: list[Row]) -> None:
    """A spreadsheet's last row may add up the others, with its label in a column that is not read."""
    label = next((cell for cell in rows[-1].cells if cell), "") if rows else ""
    if _TOTAL.fullmatch(label) and not any(label in row.cells for row in rows[:-1]):
        raise fault_at(
            rows[-1], rows[-1].cells.index(label), f"{label!r} marks a summary, which is not data", way="Remove it"
        )


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def _below_header(rows: list[Row]) -> list[Row]:
    """Drops all up to the last row of words that precedes the first full row of numbers."""
    widths = Counter(len(row.cells) for row in rows[:SAMPLE_LINES] if _is_number(row.cells[-1]))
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
        raise fault_at(rows[start], len(rows[start].cells), f"the cell is empty, under {reprlib.repr(header[-1])}")
    return rows[start:]


def to_numbers(rows: list[Row], columns: list[int] | None, delimiter: str, decimal: str | None) -> NDArray[np.float64]:
    width = None
    if columns is None:
        margin = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in rows)
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
        columns = list(range(margin, width))
    marks = decimal or ".,"
    for row in rows:
        if width not in (None, len(row.cells)):
            cause = f"the row ends after column {len(row.cells)}, and others after column {width}"
            raise fault_at(row, min(columns[-1] + 1, len(row.cells)), cause, first=row is rows[0])
        for column in columns:
            cell = row.cells[column] if column < len(row.cells) else ""
            if not (fitting := "".join(mark for mark in marks if _NUMBER[mark].fullmatch(cell))):
                raise fault_at(row, column, _fault(cell, marks), first=row is rows[0])
            marks = fitting
    if len(marks) > 1:
        _refuse_ambiguous(rows, columns, ",." if delimiter == ";" and len(rows[0].cells) > 1 else ",")
    clean = _CLEAN[marks[0]]
    values = np.array([[float(row.cells[column].translate(clean)) for column in columns] for row in rows])
    for index, place in np.argwhere(np.isinf(values)):
        raise fault_at(rows[index], columns[place], "the number is too large")
    return values


def _fault(cell: str, marks: str) -> str:
    if _is_number(cell):
        return f"{reprlib.repr(cell)} does not have the decimal mark {marks!r} of the other numbers"
    return f"{reprlib.repr(cell)} is not a number" if cell else "the cell is empty"


def _refuse_ambiguous(rows: list[Row], columns: list[int], doubtful: str) -> None:
    """Every cell reads both ways, like 1,234. A point counts as a decimal point unless semicolons suggest otherwise."""
    for row in rows:
        for column in columns:
            cell = row.cells[column]
            if any(mark in cell for mark in doubtful):
                raise FormatError(
                    f"row {row.number}, column {column + 1}: {reprlib.repr(cell)} could have a decimal mark or a "
                    "thousands separator. Name the decimal mark with --decimal"
                )


def fault_at(row: Row, column: int, cause: str, first: bool = False, way: str = "Correct it") -> FormatError:
    options = f", name the columns to use with --columns, or pass --skip-rows {row.number} if this row is a heading"
    return FormatError(f"row {row.number}, column {column + 1}: {cause}. {way}{options if first else ''}")
