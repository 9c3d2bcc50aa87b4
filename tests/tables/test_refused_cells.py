"""Tables with wrong cells, in Python and as CSV, and what the report shows of a table's interface."""

import html
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ringloom as rl
from ringloom import cli
from ringloom.cli.sheets import read_frame
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import Column, Sheet, read
from tests.tables import specimens

HOMES = ["own", "rent", "<b>[red]boat", *(f"flat {number}" for number in range(9))]
FRAME = pd.DataFrame({"home": HOMES * 2, "age": np.linspace(20, 66, 24)})
LABELS = np.where(FRAME.age > 43, "old", "young")


def fitted(last, targets):
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["home"]), remainder="passthrough"), last).fit(
        FRAME, targets
    )


@pytest.fixture(scope="module")
def pipeline():
    return fitted(LogisticRegression(), LABELS)


@pytest.fixture(scope="module")
def circuit(pipeline):
    return rl.build(pipeline, FRAME.head(4), calibration=FRAME, security=None)


@pytest.fixture
def ringloom(circuit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    client = circuit.new_client()
    for name, value in {"circuit": circuit, "secret": client, "keys": client.evaluation_keys}.items():
        value.save(name)

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.execute(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return call


def test_the_first_wrong_row_is_named_and_no_other_is_shown(circuit):
    rows = pd.DataFrame({"home": ["own", "own", "tent", None, "own"], "age": [21, 1e6, 30, 30, "forty"]}, list("abcde"))
    with pytest.warns(UserWarning, match="Refused 4 of 5 rows.*row b, column 'age': 1e.06 is outside") as caught:
        labels = circuit.simulate(rows, invalid="nan")
    assert labels[0] == "young" and pd.isna(labels[1:]).all()
    assert not any(word in str(caught[0].message) for word in ("tent", "forty", "21"))


def test_a_missing_value_is_never_another_category():
    columns = [Column("home", "category", ("own",), missing=True, others=True)]
    for table in ([["own"], [np.nan]], pd.DataFrame({"home": ["own", pd.NA]}, dtype=object)):
        np.testing.assert_equal(read(columns, Sheet.of(table)), [[0], [np.nan]])


def test_a_wrong_cell_of_a_file_costs_its_row(ringloom, tmp_path):
    (tmp_path / "x.csv").write_text("home,age\nown,21\nown,2_1\ntent,30\nrent,\nrent,1e999\nrent,65\n")
    error = ringloom("encrypt secret x.csv -o x", 1).err
    assert "x.csv: row 3, column 2: '2_1' is not a number" in error and "With --invalid nan" in error
    assert "warning: Refused 4 of 6 rows" in ringloom("encrypt secret x.csv --invalid nan -o x").err
    ringloom("run circuit keys x -o y")
    assert "Rows 1, 2, 3, 4" in ringloom("decrypt secret y", 1).err
    assert ringloom("decrypt secret y --invalid nan").out.split()[-6:] == ["young", *["nan"] * 4, "old"]


def test_so_it_does_without_columns(ringloom, tmp_path):
    rl.build(lambda x: x.sum(1), torch.zeros(2, 2), ranges=(0, 9), security=None).new_client().save("plain")
    (tmp_path / "x.csv").write_text("1;2,5\n3;1.5\n;4\n")
    printed = ringloom("encrypt plain x.csv --invalid nan --decimal , -o x").err
    assert "Refused 2 of 3 rows" in printed and "row 2, column 2: '1.5' does not have the decimal mark" in printed
    (tmp_path / "x.csv").write_text("width,age\ncm,years\n1,2\n")
    assert "--skip-rows 2" in ringloom("encrypt plain x.csv --columns width,age --invalid nan -o x", 1).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("home,age\nown,21\nown\n", "row 3: it ends after column 1"),
        ("home,age\nown,21\nage,home\n30,own\n", "row 3, column 2: 'home' is not a number"),
        ("home,age\nown,21\nrent,22\nTotal,43\n", "'Total' marks a summary"),
        ("home;age\nown;21,5\nrent;22.5\n", "does not have the decimal mark"),
    ],
)
def test_a_fault_of_the_file_stays_an_error(ringloom, tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    assert message in ringloom("encrypt secret x.csv --invalid nan -o x", 1).err


def test_the_report_lists_all_that_the_interface_shows(circuit):
    report = rl.from_bytes(circuit.to_bytes()).report()
    for word in map(repr, [*FRAME, *HOMES, "old", "young"]):
        assert word in str(report) and html.escape(word) in report._repr_html_()


def test_inspect_and_a_notebook_show_what_a_column_accepts(circuit, ringloom):
    home, age = circuit.interface.columns
    columns = replace(home, others=True, place=(0, 3)), replace(age, limits=(0, np.inf), place=(2, 3))
    replace(circuit.interface, columns=columns).save("interface")
    home, age = json.loads(ringloom("inspect interface --json").out)["columns"]
    assert (home["others"], age["limits"], age["place"]) == (True, [0, None], [2, 3])
    page = rl.load("interface")._repr_html_()
    assert all(words in page for words in ("or any other", "defined from 0 to inf", "at position 2"))


def test_a_stray_word_in_a_calibration_is_named(capsys):
    data = FRAME.to_csv(index=False).replace("rent,22.0", "rent,unknown").encode()
    cause = "x.csv: row 3, column 2: 'unknown' is not a number"
    with pytest.raises(rl.FormatError, match=cause):
        read_frame(data, "x.csv", CsvOptions(), list(FRAME), fitted(Ridge(), FRAME.age).predict)
    assert read_frame(data, "x.csv", CsvOptions(), list(FRAME), OneHotEncoder().fit).age[1] == "unknown"
    assert cause in capsys.readouterr().err


def test_saved_columns_and_row_flags_keep_their_meaning():
    saved = {path.name: rl.from_bytes(path.read_bytes()) for path in specimens.SAMPLES.iterdir()}
    assert saved["client"].interface.columns == specimens.COLUMNS
    alone = saved["client"].decrypt(saved["result"], "nan")
    jointly = saved["group"].decrypt(saved["joint"], [saved["0.share"], saved["1.share"]], "nan")
    np.testing.assert_allclose([alone, jointly], [specimens.EXPECTED] * 2, atol=1e-2)
