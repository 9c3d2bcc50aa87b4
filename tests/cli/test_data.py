import io
import random
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch

from ringloom.cli.data import read_data
from ringloom.cli.results import write_results
from ringloom.cli.sheets import read_numbers
from ringloom.cli.table import CsvOptions
from ringloom.support.errors import FormatError, InputError, RingloomError
from tests.storage.mutation import mutate_bytes

TABLE = [[1.5, -2.0], [1234.25, 0.003]]
PLAIN = "a,b\n1.5,-2\n1234.25,3e-3\n"
SAVED = [
    PLAIN,
    PLAIN[4:-1],
    PLAIN.replace("\n", "\r\n"),
    PLAIN.replace("\n", "\r"),
    PLAIN.replace(",", "\t"),
    PLAIN.replace(",", "|"),
    PLAIN.replace(",", "   "),
    PLAIN.replace(",", " , "),
    PLAIN.replace(",", " ").replace("\n", " \n"),
    PLAIN.replace("\n", "\r\r\n"),
    PLAIN.replace("\n", ",,\n\n") + ",,,\n,\n",
    PLAIN.replace("-2\n", "-2\n \t\n# a note\n") + "\x1a",
    'a, b\n1.5, "-2"\n1234.25, "3e-3"\n',
    "Report\n" + PLAIN[4:],
    "Sales, draft\n\n" + PLAIN,
    "#note\n" + PLAIN,
    '# {"rows": 2, "unit": "m"}\n# 2023,2024\n\n' + PLAIN[4:],
    "# a b\n1.5 -2\n1234.25 3e-3\n# the end\n",
    PLAIN.replace("-2", "−２"),
    "1.500000000e+00 -2.0e+00\n1.23425e+03 3.0e-03\n",
    "Quarterly figures; draft,\nYear,2024,final\n\n" + PLAIN,
    "2024\n" + PLAIN,
    "# written by savetxt\n" + PLAIN + "# end\n",
    "sep=;\na;b\n1,5;-2\n1234,25;0,003\n",
    "Länge, cm;Höhe\n1,5;-2\n1.234,25;3,00E-03\n",
    "a\tb\n1,5\t-2\n1\u202f234,25\t0,003\n",
    '"a\n(cm)","b"\n"1.5","-2"\n"1,234.25",.003\n',
    'a,b\n"1,5",-2\n"1234,25","0,003"\n',
    ",a,b\n,1.5,-2\n,1234.25,0.003\n",
]


def read(text, width=None, **options):
    return read_numbers(text.encode(), "x.csv", CsvOptions(**options), width)[0].tolist()


@pytest.mark.parametrize("text", SAVED)
def test_csv_as_people_save_it(text):
    assert read(text) == TABLE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(encoding):
    for text in (PLAIN.replace("b", "é"), PLAIN[4:]):
        assert read_numbers(text.encode(encoding), "x.csv", CsvOptions())[0].tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n5,6\n", "row 3, column 2: the cell is empty"),
        ("a,b\n1,2\n\n,4\n", "row 4, column 1: the cell is empty"),
        ("a,b\n1,\n3,\n", "row 2, column 2: the cell is empty"),
        ("a\tb\tc\n1\t\t3\n4\t\t6\n", "row 2, column 2: the cell is empty"),
        ("1.5,oops\n3,4\n5,6\n", "row 1, column 2: 'oops' is not a number"),
        ("NA\n1.5\n2.5\n", "row 1, column 1: 'NA' is not a number"),
        ("a\nabout 1.5\n2.5\n", "row 2, column 1: 'about 1.5' is not a number"),
        ('a\n""\n2.5\n', "row 2, column 1: the cell is empty"),
        ("1.5x\n2.5\n", "row 1, column 1: '1.5x' is not a number"),
        ("a,b\n#N/A,2\n3,4\n", "row 2, column 1: '#N/A' is not a number"),
        ("a,b\n1,2\nTotal,2\n", "row 3, column 1: 'Total' is not a number"),
        ("a,b\nx,y\n1,2\n", "row 2: this could be data or a second header.*--skip-rows 2"),
        ("a\nfive\n2.5\n", "row 2: this could be data or a second header"),
        ("a,b\noops\n1,2\n", "row 2: this could be data or a second header"),
        ("x,2\n3,4\n", "row 1, column 1: 'x' is not a number.*--skip-rows 1"),
        ("7\n1.5,2\n3,4\n", "row 1: it ends after column 1, and other rows after column 2"),
        ("#1,2.5\n3,4\n", "row 1, column 1: '#1' is not a number"),
        ("a,b\n1,2\n# 3,4\n", "row 3, column 1: '# 3' is not a number"),
        ("a\n1\n#2\n", "row 3, column 1: '#2' is not a number"),
        ("a,b\n1,2\n3\n", "row 3: it ends after column 1, and the header in row 1 after column 2"),
        ("a,b\n48,050,\n", "row 2: it ends after column 3.*put quotes around a cell that holds ','"),
        ("1.5,2\n48,050,\n3,4\n", "row 2: it ends after column 3"),
        ("a,b\n48,050,1\n51,250,2\n", "row 2: it ends after column 3.*--skip-rows 1"),
        ("a,b\n1,2\n,\n3,4\n", "row 3, column 1: the cell is empty"),
        ("a,b\n,\n3,4\n", "row 2, column 1: the cell is empty"),
        (",\n3.5,4\n", "row 1, column 1: the cell is empty"),
        ("a\n1\n\n2\n", "row 3: a blank line in a single column"),
        ("a\n\n2\n", "row 2: a blank line in a single column"),
        ("\n1\n2\n", "row 1: a blank line in a single column"),
        ('a,b\n1,2\n"3,4\n5,6\n', "row 3: a quote is not closed"),
        ('a,b\n"1"2,3\n', "row 2: a quote is not closed"),
        ("a\tb\n48.000\t2\n", "row 2, column 1: '48.000' could have.*--decimal"),
        ("a|b\n48.000|2\n", "row 2, column 1: '48.000' could have.*--decimal"),
        ("48.000\n51.250\n", "row 1, column 1: '48.000' could have.*--decimal"),
        ("1.5,2\na,b\n3,4\n", "row 2, column 1: 'a' is not a number"),
        ("a,b\n1,2\n3,1e999\n", "row 3, column 2: the number is too large"),
        ("a;b\n1,5;2\n3.5;4\n", "row 3, column 1: '3.5' does not have the decimal mark ','"),
        ("a;b\n1.234;2\n3;4\n", "row 2, column 1: '1.234' could have a decimal mark or a thousands"),
        ('a,b\n"1,234",2\n', "row 2, column 1: '1,234' could have"),
        ("1,5\n2,25\n", "could be one number or several"),
        ("0,1,2\n0.5,1.5,2.5\n", "row 1: this could be data, or a header"),
        ("a,b\n", "no row of numbers"),
        ("", "no row of numbers"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(FormatError, match=f"^x.csv: .*{message}"):
        read(text)


def test_what_settles_an_ambiguous_table():
    assert read("1,5\n2,25\n", width=2) == read("1,5\n2,25\n", decimal=".") == [[1, 5], [2, 25]]
    assert read("a,b\n1,5\n2,25\n") == [[1, 5], [2, 25]]
    assert read("length\n1,5\n2,25\n") == read("1,5\n2,25\n", decimal=",") == [[1.5], [2.25]]
    assert read("a;b\n1.234;2\n", decimal=",") == [[1234, 2]]
    assert read("a;b\n1.234;2\n", decimal=".") == [[1.234, 2]]
    assert read("0,1,2\n3,4,5\n", skip_rows=1) == [[3, 4, 5]]
    assert read("0,1,2\n3,4,5\n", skip_rows=0) == [[0, 1, 2], [3, 4, 5]]
    assert read("a\tb\n48.000\t2\n", decimal=",") == read("a\tb\n48.000\t2,0\n") == [[48000, 2]]
    assert read("a,b\n1.234,2\n") == read("a\tb\n1.234\t2.0\n") == [[1.234, 2]]
    assert read('"Draft\na,b\nm,kg\n1.5,2\n', skip_rows=3) == [[1.5, 2]]


def test_columns_are_chosen_by_name():
    assert read("Title\nid;b;a\nAda;-2;1,5\nBo;,003;1234,25", columns="a, b") == TABLE
    assert read("id,a\n#1,2\n", columns="a,a") == [[2, 2]]
    with pytest.raises(InputError, match=r"exactly once: \['c'\]"):
        read(PLAIN, columns="a,c")
    with pytest.raises(FormatError, match="no row names the columns"):
        read(PLAIN[4:], columns="a")
    with pytest.raises(FormatError, match="row 2: it ends after column 3"):
        read("a,b\n1,5,2\n", columns="b")


def test_the_header_and_all_else_that_is_passed_over_is_reported(capsys):
    assert read("Report\n\nb,a\n1,2\n# checked\n3,4\n,\n") == [[1, 2], [3, 4]]
    assert capsys.readouterr().err.splitlines() == [
        "x.csv: 2 × 2 values, from row 4 on",
        "x.csv: passed over row 1: 'Report'",
        "x.csv: passed over row 5: '# checked'",
        "x.csv: passed over row 7: ','",
        "x.csv: passed over the header 'b,a': the circuit has no column names, so the columns go by position",
    ]
    read("b,a\n1,2\n", columns="a,b")
    assert "passed over" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "shape", "folded"),
    [
        ((5, 6), (1, 2, 3), (5, 2, 3)),
        ((2, 3), (1, 1, 2, 3), (1, 1, 2, 3)),
        ((7, 1), (4,), (7,)),
        ((1, 7), (4,), (7,)),
        ((1, 1), (), ()),
        ((3, 2), (2, 3), (3, 2)),
    ],
)
def test_rows_fold_to_the_input_and_are_never_reordered(tmp_path, table, shape, folded):
    values = np.arange(np.prod(table)) + 0.5
    np.savetxt(tmp_path / "x.csv", values.reshape(table), delimiter=",")
    found = read_data(tmp_path / "x.csv", shape, CsvOptions())
    assert found.shape == folded and found.ravel().tolist() == values.tolist()


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".csv"])
def test_results_read_back_exactly(tmp_path, suffix):
    values = torch.randn(3, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    write_results({"result": values.numpy()}, path := tmp_path / f"y{suffix}")
    assert np.array_equal(read_data(path, (1, 2, 2), CsvOptions()), values)


def test_npy_in_any_order_and_byte_order_but_never_pickled(tmp_path):
    np.save(path := tmp_path / "x.npy", np.asfortranarray(TABLE).astype(">f8"))
    assert read_data(path, None, CsvOptions()).tolist() == TABLE
    np.save(path, np.array([{}]))
    with pytest.raises(FormatError, match="holds object"):
        read_data(path, None, CsvOptions())


def test_one_of_several_tensors_is_chosen_by_name(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2), "b": torch.zeros(1)}, path := tmp_path / "x.safetensors")
    assert read_data(tmp_path / "x.safetensors:b", None, CsvOptions()).tolist() == [0]
    with pytest.raises(InputError, match=r"\['a', 'b'\].*:NAME"):
        read_data(path, None, CsvOptions())


@pytest.mark.filterwarnings("ignore")
def test_mutated_data_is_read_or_refused(tmp_path):
    np.save(npy := io.BytesIO(), np.array(TABLE))
    binary = [npy.getvalue(), safetensors.torch.save({"x": torch.tensor(TABLE)})]
    source, path, loaded = random.Random(0), tmp_path / "x", 0
    for _ in range(5000):
        path.write_bytes(mutate_bytes(source.choice([text.encode() for text in SAVED] + binary * 4), source))
        options = CsvOptions(
            source.choice((None, None, ".", ",")), source.choice((None, None, 0, 1)), source.choice((None, None, "b"))
        )
        with suppress(RingloomError):
            assert read_data(path, (1, 2), options).dtype == np.float64
            loaded += 1
    assert 250 < loaded < 4500
