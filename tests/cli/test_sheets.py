"""CSV for a circuit whose columns have names, categories or missing values."""

from dataclasses import replace

import numpy as np
import pytest

from ringloom import FormatError, InputError
from ringloom.cli.sheets import read_sheet
from ringloom.cli.table import CsvOptions
from ringloom.client import columns
from ringloom.client.columns import Column

NUMBERS = [Column("income", "int64", missing=True), Column("debt", "float64", missing=True)]
PLACE = Column("pr\xe8s", "category", ("caf\xe9", "#red", "none", " bar", "bar"), missing=True, plain=False)
GAP = -1
ROWS = [[48000, 1], [51250, 2], [900, 3]]


def read(text, wanted=NUMBERS, **options):
    sheet = read_sheet(text.encode(), "x.csv", CsvOptions(**options), wanted)
    return np.nan_to_num(columns.read(wanted, sheet), nan=GAP).tolist()


def with_ids(*ids):
    return "id,income,debt\n" + "".join(f"{own},{a},{b}\n" for own, (a, b) in zip(ids, ROWS, strict=True))


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("own", ["#1002", "# 1002", "#", "#N/A", '5" pipe', '"a, ""b"""', '"two\nlines"', "", "debt"])
def test_no_id_costs_a_row(own, place):
    assert read(with_ids(*[own if at == place else "x" for at in range(3)])) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Report on income and debt\nYear,2024\n\n" + with_ids(*"abc"),
        "# income, as declared\n" + with_ids(*"abc") + "# end\n,,\n\n",
        "#" + with_ids(*"abc")[2:],
        "# debt,income\n1,48000\n2,51250\n3,900\n",
        "#debt,income\n1,48000\n2,51250\n3,900\n",
        "# debt income\n1 48000\n2 51250\n3 900\n",
        "# income and debt\n48000,1.0\n51250,2\n900,3\n",
        'income,debt,\n"48,000",1.0,\n"51,250",2,\n900,3,\n',
        "income\tdebt\n48.000\t1,0\n51.250\t2\n900\t3\n",
    ],
)
def test_what_stands_around_the_data(text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_ids("a", '"b', "c"), "row 3: a quote is not closed"),
        (with_ids('"a', '"b', "c"), "row 2: a quote is not closed"),
        (with_ids('"a', "b", 'c"'), "row 2: a quote joins the rows up to 4 into one"),
        (with_ids("a", '"', '"'), "row 3: a quote joins the rows up to 4 into one"),
        ('income,debt,note\n1,2,"a\n' + "3,4,b\n" * 30_000, "row 2: a quote is not closed"),
        ("income,debt\n1,2\n3\n", "row 3: it ends after column 1"),
        ("income,debt,note\n1,2,a\n3,4\n", "row 3: it ends after column 2"),
        ("income,debt\n1,2\n#1002\n", "row 3: it ends after column 1"),
        ("income,debt\n1,2\n48,050,\n", "row 3: it ends after column 3"),
        ("income,debt,\n48,050,1\n", "row 2, column 3: the header has no name for this cell"),
        ("income\tdebt\n48.000\t2\n", "row 2, column 1: '48.000' could have .*--decimal"),
        ("5,6\nincome,debt\n1,2\n", "row 1: this could be data above the header.*--skip-rows 2"),
        ("income,debt\n1,2\nincome,debt\n3,4\n", "row 3, column 1: 'income' is not a number"),
        ("id,income,debt\na,1,2\nTotal,1,2\n", "row 3, column 1: 'Total' marks a summary"),
        ("income,debt\n", "no row of data"),
    ],
    ids=lambda text: text[:60],
)
def test_a_faulty_row_is_named(text, message):
    with pytest.raises(FormatError, match=f"^x.csv: .*{message}"):
        read(text)


def test_thousands_between_tabs_follow_the_decimal_mark():
    assert read("income\tdebt\n48.000\t2\n", decimal=",") == [[48000, 2]]


def test_a_row_of_commas_is_a_row_of_missing_values(capsys):
    assert read("income,debt\n,\n1,2\n,\n3,\n") == [[GAP, GAP], [1, 2], [GAP, GAP], [3, GAP]]
    assert "every value is missing in the rows [2, 4]" in capsys.readouterr().err
    assert read(",\n1,\n") == [[GAP, GAP], [1, GAP]]
    with pytest.raises(InputError, match="row 3, column 'income': the value is missing"):
        read("income,debt\n1,2\n,\n3,4\n", [replace(column, missing=False) for column in NUMBERS])


def test_a_gap_in_a_single_column_has_to_be_written():
    assert read('income\n1\nNA\n""\n\n', NUMBERS[:1]) == [[1], [GAP], [GAP]]
    with pytest.raises(FormatError, match="row 3: a blank line"):
        read("income\n1\n\n2\n", NUMBERS[:1])


def test_categories_and_names_in_any_unicode_form():
    assert read("pre\u0300s\ncafe\u0301\n#red\nnone\nNA\n bar\nbar\n", [PLACE]) == [[0], [1], [2], [GAP], [3], [4]]
    assert read("pr\xe8s\ncaf\xe9\n", [Column("pre\u0300s", "category", ("a", "cafe\u0301"))]) == [[1]]


def test_a_first_row_of_categories_is_no_header():
    assert read("bar\n#red\n", [PLACE]) == [[4], [1]]
    assert read("bar 1\n#red 2\n", [PLACE, NUMBERS[0]]) == [[4, 1], [1, 2]]
    with pytest.raises(InputError, match=r"It has \['baz'\]"):
        read("baz\nbar\n", [PLACE])


@pytest.mark.parametrize(("name", "cause"), [(None, "names none of the columns"), ("", "has no column names")])
def test_a_header_without_the_names_is_passed_over_and_shown(capsys, name, cause):
    wanted = [replace(column, name=column.name if name is None else name) for column in NUMBERS]
    assert read("b,a\n1,\n3,4\n", wanted) == [[1, GAP], [3, 4]]
    note = capsys.readouterr().err.splitlines()[-1]
    assert "the header 'b,a'" in note and cause in note and "by position" in note
