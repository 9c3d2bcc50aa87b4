"""What the text of one CSV cell means: a number under either decimal mark, a missing value, or a word."""

import math
import re
import unicodedata

_TYPOGRAPHY = {
    **str.maketrans("−’\xa0\u202f\u2009", "-'   ", "\ufeff"),
    **{code + 0xFEE0: code for code in b"0123456789+-."},  # full-width forms
}
_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>")
_CLEAN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}
_VALUE = re.compile(
    r"[-+($€£#<>~]* ?[.,]?[0-9][^a-z]*+(e[-+]?[0-9]+|[a-z]?[^a-z]*+)|[a-z ]+ [0-9]+[.,][0-9]+"
    r"|[-?]+|[-+]?inf(inity)?|#[a-z/0]+[!?]",
    re.IGNORECASE,
)


def plain(text: str) -> str:
    """The text with composed accents, ASCII signs and digits, and no outer spaces."""
    return unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).strip()


def is_gap(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_value(cell: str) -> bool:
    """Whether it is a number, one with a slip or a unit, or a spelling of "no value": nothing that names a column."""
    return bool(cell) and (is_gap(cell) or bool(_VALUE.fullmatch(cell)))


def fitting_marks(cell: str, marks: str = ".,") -> str:
    """Those of the decimal marks under which the cell is a number."""
    return "".join(mark for mark in marks if _NUMBER[mark].fullmatch(cell))


def to_float(cell: str, mark: str) -> float:
    return math.nan if is_gap(cell) else float(cell.translate(_CLEAN[mark]))
