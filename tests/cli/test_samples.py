"""The calibration of an estimator, as `ringloom build` reads it from CSV."""

import io

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from ringloom import FormatError
from ringloom.cli.models import read_samples
from ringloom.cli.table import CsvOptions


def calibration(tmp_path, data, model=None, **options):
    (path := tmp_path / "rows.csv").write_bytes(data)
    return read_samples(model or LinearRegression(), (), [], [path], CsvOptions(**options), True)["calibration"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_encoding_of_a_spreadsheet_is_read(tmp_path, encoding):
    frame = calibration(tmp_path, "âge;city\r\n31;Köln\r\n45;Nîmes\r\n".encode(encoding))
    assert frame.to_dict("list") == {"âge": [31, 45], "city": ["Köln", "Nîmes"]}


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2\n3,4\n5,6,7\n", b"a,b\n1,2,3\n4,5\n", b"PK\x03\x04\xff\xfe\x80"])
def test_a_file_that_is_no_table_is_refused_by_name(tmp_path, data):
    with pytest.raises(FormatError, match=r"rows\.csv"):
        calibration(tmp_path, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,a,b\nx,1,2\ny,3\n", "row 3: it ends after column 2"),
        (b"id,a,b\nx,48,050,\ny,3,4\n", "row 2: it ends after column 4"),
        (b'id,a,b\n"x,1,2\ny,3,4\n', "row 2: a quote is not closed"),
        (b"id\ta\tb\nx\t48.000\t2\n", "row 2, column 2: .*--decimal"),
        (b"id,a,b\nx,1,2\nTotal,1,2\n", "row 3, column 1: 'Total' marks a summary"),
    ],
)
def test_a_faulty_row_is_named(tmp_path, data, message):
    model = LinearRegression().fit(pd.DataFrame({"a": [0, 1], "b": [1, 0]}), [0, 1])
    with pytest.raises(FormatError, match=message):
        calibration(tmp_path, data, model)


def test_the_columns_have_the_types_and_words_that_pandas_reads(tmp_path):
    text = "n,x,ok,work,size\n1,1.5,True, d’or,none\n2,,False,NA,1\n3,1e3,True,#2,2\n"
    pd.testing.assert_frame_equal(calibration(tmp_path, text.encode()), pd.read_csv(io.StringIO(text)))


def test_no_row_is_lost(tmp_path):
    assert calibration(tmp_path, b"1.5,2\n3,4\n").to_numpy().tolist() == [[1.5, 2], [3, 4]]
    frame = calibration(tmp_path, b"Report\n\nid;a\n#1;48.000\n;\n#3;1,5\n", columns="a")
    assert frame.a.fillna(-1).tolist() == [48000, -1, 1.5]
    assert calibration(tmp_path, b"2023,2024\n1.5,2\n", skip_rows=1).to_numpy().tolist() == [[1.5, 2]]


@pytest.mark.parametrize("may_be_table", [True, False])
def test_a_header_that_names_no_columns_of_the_circuit_is_reported(tmp_path, capsys, may_be_table):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    read_samples(abs, (), [], [path], CsvOptions(), may_be_table)
    assert ("passed over the header 'a,b'" in capsys.readouterr().err) != may_be_table
