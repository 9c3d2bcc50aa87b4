"""Finds the header and the rows of a CSV file. A row that could be data is kept or refused, and never dropped."""

import csv
import math
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from charset_normalizer import from_bytes

from ringloom.cli.cells import fitting_marks, is_value, plain
from ringloom.support.errors import FormatError

# Digits are the same in every legacy code page.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAMPLE_LINES = 1000
_COMMENT = re.compile(r" *#+( |$)")
_DECLARATION = re.compile(r'"?sep=([,;|\t])')
_NUMERIC_LINE = re.compile(r"""[-+.,;|'"\s]*[0-9][-+.,;|'"\s0-9eE]*""")


@dataclass(frozen=True)
class CsvOptions:
    """What the user states in place of detection: the decimal mark, the rows above the data, the columns to use."""

    decimal: str | None = None
    skip_rows: int | None = None
    columns: str | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.columns.split(",")] if self.columns else []


@dataclass(frozen=True)
class Row:
    """`number` is the line on which the row starts, and `cells` are the plain forms of what is `written` there."""

    number: int
    written: list[str]
    cells: list[str]
    is_comment: bool

    @property
    def extent(self) -> int:
        """The number of cells up to the last that is not empty."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell), default=0)

    def fault(self, cause: str, column: int | None = None) -> FormatError:
        place = "" if column is None else f", column {column + 1}"
        return FormatError(f"row {self.number}{place}: {cause}")


@dataclass(frozen=True)
class Table:
    """The `rows` have equal lengths. All other rows that are not blank lines are `skipped`, apart from the header."""

    header: Row | None
    rows: list[Row]
    skipped: list[Row]
    delimiter: str


def read_table(
    data: bytes,
    options: CsvOptions,
    names: Sequence[str] = (),
    widths: Collection[int] = (),
    words: Collection[str] = (),
) -> Table:
    """The header is the row with the most of `names`, or else the words above the first row of values.

    `words` are values too, as categories are. The expected `widths` only settle what `1,5` means.
    """
    lines = _lines(data)
    preamble = list(takewhile(lambda line: _COMMENT.match(line) or _DECLARATION.match(line) or not line, lines))
    top = max(options.skip_rows or 0, len(preamble) if any(preamble) else 0)
    delimiter, named = _find_names(lines, names) or (_find_delimiter(lines, top, options.decimal, widths), None)
    above = [row for row in _split(lines[:top], 1, delimiter, strict=False) if row.cells]
    rows = list(_split(lines[top:], top + 1, delimiter, strict=True))
    if named:
        start = sum(row.number <= named.number for row in rows)
    else:
        start = 0 if options.skip_rows is not None else _first_of_data(rows, words)
    titles, rows = rows[:start], rows[start:]
    header = named or _header_of([row for row in titles if row.extent and not row.is_comment], above, rows, delimiter)
    extent = header.extent if header else 0
    for row in titles:
        if row.extent == extent and row != header and _has_values(row, words):
            raise row.fault(f"this could be data above the header. Move it, or pass --skip-rows {titles[-1].number}")
    kept = _body(rows, header, delimiter)
    used = {row.number for row in (*kept, header) if row}
    return Table(header, kept, [r for r in (*above, *titles, *rows) if r.cells and r.number not in used], delimiter)


def _lines(data: bytes) -> list[str]:
    if data.startswith(_WORKBOOKS):
        raise FormatError("this is a workbook or an archive. Save a sheet as CSV, and an array or a tensor as .npy")
    text = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False).best() or "")
    if "\0" in text:
        raise FormatError("this is not text. Give CSV, .npy or .safetensors")
    return re.split(r"\r?\r?\n|\r", text.removeprefix("\ufeff").removesuffix("\x1a"))


def _split(lines: Sequence[str], first: int, delimiter: str, strict: bool) -> Iterator[Row]:
    """The rows of these lines, which count from `first`. A blank line is a row of no cells."""
    csv.field_size_limit(2**31 - 1)
    blanks = " \t".replace(delimiter, "")
    texts = [line.strip() if delimiter == " " else line if line.strip(blanks) else "" for line in lines]
    # A space may belong to a category, unless it stands between cells or before a quote.
    is_padded = delimiter == " " or any(f'{delimiter} "' in line for line in lines)
    reader = csv.reader((text + "\n" for text in texts), delimiter=delimiter, skipinitialspace=is_padded, strict=strict)
    at = 0
    try:
        for cells in reader:
            row = Row(first + at, cells, list(map(plain, cells)), bool(_COMMENT.match(lines[at])))
            # Two stray quotes in one column make a valid cell of the rows between them.
            for cell in cells if strict and reader.line_num > at + 1 else ():
                if 0 < cell.count(delimiter) == len(re.findall("\n+", cell)) * (len(cells) - 1):
                    last = first + reader.line_num - 1
                    raise row.fault(f"a quote joins the rows up to {last} into one. Remove it, or the line breaks")
            yield row
            at = reader.line_num
    except csv.Error:
        raise FormatError(
            f"row {first + at}: a quote is not closed at the end of its cell. Close or remove it, "
            'and write a quote inside quotes as ""'
        ) from None


def _find_names(lines: Sequence[str], names: Sequence[str]) -> tuple[str, Row] | None:
    """The delimiter and the first row that show the most names. Spaces come last, because titles have them too."""
    wanted = {plain(name).casefold() for name in names if name}
    found = [
        ((count, delimiter != " ", len(row.cells), -row.number), delimiter, row)
        for delimiter in (";|\t, " if wanted else "")
        for row in _split(lines[:_SAMPLE_LINES], 1, delimiter, strict=False)
        if (count := len(wanted.intersection(map(str.casefold, row.cells))))
        if not row.is_comment or row.cells[0].casefold() in wanted
    ]
    return max(found, key=lambda each: each[0])[1:] if found else None


def _find_delimiter(lines: Sequence[str], top: int, decimal: str | None, widths: Collection[int]) -> str:
    """Commas and spaces come last, because they also occur inside numbers. A single column reads as split at `;`."""
    if declared := _DECLARATION.match(lines[0]):
        return declared[1]
    head = [line for line in map(plain, lines[top : top + _SAMPLE_LINES]) if line and not _COMMENT.match(line)]
    numeric = [line for line in head if _NUMERIC_LINE.fullmatch(line)]
    unquoted = [re.sub('"[^"]*"', "0", line) for line in numeric or head]
    for delimiter in ";|\t":
        if 2 * sum(delimiter in line for line in unquoted) >= len(unquoted):
            return delimiter
    spaced = any(re.search(r"[0-9.] +[-+.0-9]", line) for line in unquoted)
    has_words = not numeric and max(widths, default=1) > 1
    delimiter = "," if any("," in line for line in unquoted) else " " if spaced or has_words else ";"
    if delimiter == ";" or not any(all(fitting_marks(line, mark) for line in unquoted) for mark in decimal or ".,"):
        return " " if spaced and not any(re.search(r"^,|,$|, |,.*\.|\..*,", line) for line in unquoted) else delimiter
    if decimal == delimiter:
        return ";"
    width = len(unquoted[0].split(delimiter))
    if decimal or (width in widths and 1 not in widths):
        return delimiter
    if header := head[: head.index((numeric or head)[0])]:
        return delimiter if len(header[-1].split(delimiter)) == width > 1 else ";"
    example = next(line for line in unquoted if delimiter in line)
    raise FormatError(
        f"{reprlib.repr(example)} could be one number or several. "
        "Add a header row, or pass --decimal . for several columns or --decimal , for a decimal comma"
    )


def _has_values(row: Row, words: Collection[str]) -> bool:
    return not row.is_comment and any(is_value(cell) or cell in words for cell in row.cells)


def _first_of_data(rows: Sequence[Row], words: Collection[str]) -> int:
    """The place below the last row of words that precedes the first full row of values."""
    extents = {at: row.extent for at, row in enumerate(rows[:_SAMPLE_LINES]) if _has_values(row, words)}
    if not extents:
        raise FormatError("it holds no row of numbers. Check that it is the right file")
    counts = Counter(extents.values())
    width = max(counts, key=lambda extent: (counts[extent], extent))
    first = min(at for at in extents if extents[at] == width)
    headings = [at for at, row in enumerate(rows[:first]) if row.extent and not row.is_comment and at not in extents]
    if not headings:
        if width > 1 and len(extents) > 1 and rows[first].cells == list(map(str, range(width))):
            raise rows[first].fault(
                "this could be data, or a header that numbers the columns. "
                f"Pass --skip-rows 0 to keep it, or --skip-rows {rows[first].number} to drop it"
            )
        return 0
    last = rows[headings[-1]]
    if any(row.extent == width for row in takewhile(lambda row: row.extent, reversed(rows[: headings[-1]]))):
        raise last.fault(f"this could be data or a second header. Correct it, or pass --skip-rows {last.number}")
    return headings[-1] + 1


def _header_of(headings: Sequence[Row], above: Sequence[Row], rows: Sequence[Row], delimiter: str) -> Row | None:
    """The last heading, unless it is a title of one cell; or else a last skipped row or comment of the right length."""
    if headings:
        return headings[-1] if headings[-1].extent > 1 or all(row.extent <= 1 for row in rows) else None
    if not above or _DECLARATION.match(delimiter.join(above[-1].written)):
        return None
    last, cells = above[-1], above[-1].cells
    if last.is_comment:
        cells = cells[1:] if delimiter == " " else [cells[0].lstrip("# "), *cells[1:]]
    width = next((len(row.cells) for row in rows if row.cells), 0)
    return Row(last.number, cells, cells, last.is_comment) if len(cells) == width else None


def _body(rows: Sequence[Row], header: Row | None, delimiter: str) -> list[Row]:
    """The rows without comments, blank lines, and the rows of empty cells that spreadsheets leave at the end."""
    lengths = Counter(len(row.cells) for row in rows if row.extent and not row.is_comment)
    width = len(header.cells) if header else max(lengths, key=lengths.__getitem__, default=0)
    rows = [row for row in rows if not row.is_comment or (len(row.cells) == width > 1 and delimiter != " ")]
    while rows and not rows[-1].extent and rows[-1].cells != [""]:
        rows.pop()
    if not rows:
        raise FormatError("it holds no row of data. Check that it is the right file")
    for row in rows:
        if not row.cells and width == 1:
            raise row.fault("a blank line in a single column could be a missing value. Remove it, or write the value")
        if row.cells and len(row.cells) != width:
            others = f"the header in row {header.number}" if header else "other rows"
            way = "Complete the row, or remove it"
            if len(row.cells) > width:
                way = f"Remove the extra cells, or put quotes around a cell that holds {delimiter!r}"
            if row is rows[0] and header:
                way += f". If row {header.number} is a title, pass --skip-rows {header.number}"
            raise row.fault(f"it ends after column {len(row.cells)}, and {others} after column {width}. {way}")
    return [row for row in rows if row.cells]
