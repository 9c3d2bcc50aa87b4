"""The calibration of an estimator, as `ringloom build` reads it from CSV."""

import pytest
from sklearn.linear_model import LinearRegression

from ringloom import FormatError
from ringloom.cli.samples import read_samples
from ringloom.cli.table import CsvOptions


def calibration(tmp_path, data):
    (path := tmp_path / "rows.csv").write_bytes(data)
    return read_samples(LinearRegression(), (), [], [path], CsvOptions(), True)["calibration"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_encoding_of_a_spreadsheet_is_read(tmp_path, encoding):
    frame = calibration(tmp_path, "âge;city\r\n31;Köln\r\n45;Nîmes\r\n".encode(encoding))
    assert frame.to_dict("list") == {"âge": [31, 45], "city": ["Köln", "Nîmes"]}


@pytest.mark.parametrize("data", [b"", b"a,b\n1,2\n3,4\n5,6,7\n", b"a,b\n1,2,3\n4,5\n", b"PK\x03\x04\xff\xfe\x80"])
def test_a_file_that_is_no_table_is_refused_by_name(tmp_path, data):
    with pytest.raises(FormatError, match=r"rows\.csv"):
        calibration(tmp_path, data)
