"""What a column accepts, and the numbers, flags and keys that it becomes."""

import math

import numpy as np
import pytest

import ringloom as rl
from ringloom.cli.sheets import read_sheet
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import LARGEST_KEY, Column, Sheet, check_ranges, encode, read


def parts(column, *cells):
    table = read([column], Sheet.of({column.name: list(cells)}))
    return {name: part.tolist() for name, part in encode([column], table).items()}


def test_another_category_sets_no_flag():
    column = Column("home", "category", ("own", "rent"), missing=True, plain=False, others=True)
    assert read([column], Sheet.of({"home": ["rent", "boat"]})).tolist() == [[1], [2]]
    assert parts(column, "rent", "boat", None) == {"flags": [[0, 1, 0], [0, 0, 0], [0, 0, 1]]}


def test_a_marker_has_a_flag_and_is_zero_among_the_numbers():
    column = Column("x", "float32", (-999, 0.1), missing=True, compared=True, others=True, limits=(1, math.inf))
    assert parts(column, -999, 0.1, 1, None) == {
        "numbers": [[0], [0], [1], [0]],
        "flags": [[1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 1]],
        "keys": [[-999], [float(np.float32(0.1))], [1], [-LARGEST_KEY]],
    }
    sheet = Sheet.of({"x": [-999, 5]})
    check_ranges([column], sheet, read([column], sheet), np.array([[0.0]]), np.array([[5.0]]))


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (Column("x", "float64", limits=(0, 9)), -1, r"-1 is outside \[0, 9\], where the model is defined"),
        (Column("x", "int64", (3, 7)), 4, r"4 is not among \[3, 7\]"),
        (Column("x", "int64", (3, 7), others=True), "four", "'four' is not a whole number"),
        (Column("x", "category", ("a",), others=True), None, "the value is missing"),
        (Column("x", "category", ("a",)), {}, "{} is not among"),
    ],
)
def test_a_refused_cell_is_explained(column, cell, message):
    with pytest.raises(rl.InputError, match=message):
        parts(column, cell)


def test_a_table_without_names_has_all_columns_or_those_that_are_read():
    columns = [Column("b", "float64", place=(1, 4)), Column("d", "float64", place=(3, 4))]
    for rows in ([["Ada", 1, None, 2]], [[1, 2]]):
        assert read(columns, Sheet.of(rows)).tolist() == [[1, 2]]
    with pytest.raises(rl.InputError, match="has 3 columns, and needs the example's 4, or only the 2"):
        read(columns, Sheet.of([[1, 2, 3]]))


def test_ten_thousand_categories_each_get_their_flag():
    names = tuple(f"town {number}" for number in range(10_000))
    column = Column("town", "category", names, plain=False)
    flags = encode([column], read([column], Sheet.of({"town": names[::100]})))["flags"]
    assert np.argwhere(flags).tolist() == [[row, 100 * row] for row in range(100)]


@pytest.mark.parametrize("text", ["Ada,1,?,2\nBob,3,,4\n", "1,2\n3,4\n"])
def test_a_file_without_a_header_has_all_columns_or_those_that_are_read(text):
    columns = [Column("b", "float64", place=(1, 4)), Column("d", "float64", place=(3, 4))]
    assert read(columns, read_sheet(text.encode(), "new.csv", CsvOptions(), columns)).tolist() == [[1, 2], [3, 4]]
