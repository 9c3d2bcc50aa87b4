import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import linear_model

import ringloom as rl
from ringloom import cli
from ringloom.client.columns import Column, Sheet, read
from tests.tables.frames import cars, prepared, run, words

TRAIN, HELD_OUT, MILES = cars()
ROWS = HELD_OUT.head(12)


@pytest.fixture(scope="module")
def pipeline():
    return prepared(linear_model.Ridge()).fit(TRAIN, MILES)


@pytest.fixture(scope="module")
def circuit(pipeline):
    return rl.build(pipeline, TRAIN.head(16), calibration=TRAIN, security=None)


def test_columns_are_matched_by_name_also_after_saving(pipeline, circuit):
    columns = {column.name: column for column in rl.from_bytes(circuit.interface.to_bytes()).columns}
    assert list(columns) == list(TRAIN)
    assert (columns["origin"].categories, columns["horsepower"].missing) == (("Europe", "Japan", "USA"), True)
    shuffled = ROWS[ROWS.columns[::-1]].rename(columns=str.upper).assign(note="unused")
    assert np.allclose(run(rl.from_bytes(circuit.to_bytes()), shuffled), pipeline.predict(ROWS), atol=0.05)
    assert np.allclose(circuit.simulate(shuffled), pipeline.predict(ROWS), atol=0.05)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("origin", "Mars", "'Mars' is not among"),
        ("origin", np.nan, "the value is missing"),
        ("weight", 1e7, "outside the accepted range"),
        ("weight", "heavy", "'heavy' is not a number"),
        ("year", 77.5, "not a whole number"),
    ],
)
def test_an_error_names_the_row_and_the_column(circuit, column, value, message):
    rows = ROWS.astype(object)
    rows.loc[rows.index[3], column] = value
    with pytest.raises(rl.InputError, match=f"row {rows.index[3]}, column '{column}': .*{message}"):
        circuit.new_client().encrypt(rows)


def test_a_missing_column_is_named(circuit):
    with pytest.raises(rl.InputError, match=r"exactly once: \['weight'\]"):
        circuit.new_client().encrypt(ROWS.drop(columns="weight"))


@pytest.mark.parametrize(("built", "given"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_names_and_categories_match_in_either_unicode_form(built, given):
    frame = pd.DataFrame({given: ["bar", given]})
    assert read([Column(built, "category", ("bar", built))], Sheet.of(frame)).tolist() == [[0], [1]]
    assert read([Column(built, "category", (given, "bar", built))], Sheet.of(frame)).tolist() == [[1], [0]]


def test_one_column_does_not_stand_for_two():
    with pytest.raises(rl.InputError, match=r"exactly once: \['t', 'T'\]"):
        read([Column("t", "float64"), Column("T", "float64")], Sheet.of({"t": [1.0]}))


def test_many_rows_for_a_circuit_of_one_get_advice():
    circuit = rl.build(lambda x: x.sum(1), torch.zeros(1, 3), ranges=(0, 1), security=None)
    with pytest.warns(UserWarning, match="example of 120 rows"):
        circuit.new_client().encrypt(torch.zeros(120, 3))


@pytest.fixture
def ringloom(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.execute(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return call


def scores(ringloom, data):
    ringloom(f"encrypt me.secret {data} -o x.enc")
    ringloom("run m.circuit me.keys x.enc -o y.enc")
    return ringloom("decrypt me.secret y.enc").splitlines()


def test_the_commands_match_a_csv_to_the_calibration_by_name(ringloom, tmp_path):
    (tmp_path / "m.py").write_text("f = lambda x: x[:, 0] - 10 * x[:, 1]\n")
    (tmp_path / "seen.csv").write_text("age,debt\n20,1\n60,3\n40,2\n")
    ringloom("build m.py:f --calibration seen.csv -o m.circuit --interface i --security none")
    ringloom("keygen i -o me.secret --evaluation-keys me.keys --allow-insecure")
    for text in [
        "Debt;AGE\n1,5;30\n2;50\n",
        ",age,debt\n0,30,1.5\n1,50,2\n",
        "30,1.5\n50,2\n",
        "# debt,age\n1.5,30\n2,50\n",
    ]:
        (tmp_path / "new.csv").write_text(text)
        assert np.allclose(np.loadtxt(scores(ringloom, "new.csv")), [15, 30], atol=0.1)
    for text, options, message in [
        ("Report\n\ndebt,age\n1,30\n2,5000\n", "", "row 5, column 'age': 5000 is outside"),
        ("who,a,b\nAda,30,1\nTotal,30,1\n", "--columns a,b", "row 3, column 1: 'Total'"),
        ("age,loans\n30,1\n", "", "['debt']"),
    ]:
        (tmp_path / "new.csv").write_text(text)
        assert message in ringloom(f"encrypt me.secret new.csv {options} -o x.enc", 1)


def test_the_commands_take_words_and_gaps_and_write_headers(ringloom, tmp_path):
    labels = np.char.add("=", words(MILES))
    pipeline = prepared(linear_model.LogisticRegression()).fit(TRAIN, labels)
    circuit = rl.build(pipeline.predict_proba, TRAIN.head(16), calibration=TRAIN, security=None)
    circuit.save("m.circuit")
    circuit.interface.save("i")
    ringloom("keygen i -o me.secret --evaluation-keys me.keys --allow-insecure")
    rows = pd.concat([ROWS, HELD_OUT[HELD_OUT.horsepower.isna()]])
    rows.to_csv("new.csv", sep=";", decimal=",")
    header, *lines = scores(ringloom, "new.csv")
    assert header == "'=average,'=frugal,'=thirsty"
    assert np.allclose(np.loadtxt(lines, delimiter=","), pipeline.predict_proba(rows), atol=2e-3)


def test_an_estimator_is_built_from_a_spreadsheet_and_every_row_gets_a_result(ringloom, tmp_path, pipeline):
    (tmp_path / "fitted.pickle").write_bytes(pickle.dumps(pipeline))
    (tmp_path / "m.py").write_text(
        "import pathlib, pickle\nf = pickle.loads(pathlib.Path('fitted.pickle').read_bytes())"
    )
    TRAIN.to_csv("seen.csv", sep=";", decimal=",")
    ringloom("build m.py:f --calibration seen.csv --shape 4,8 -o m.circuit --interface i --security none")
    ringloom("keygen i -o me.secret --evaluation-keys me.keys --allow-insecure")
    rows = ROWS.head(4).set_axis(["1001", "#1002", "# 1003", "1004"])
    rows.to_csv("new.csv", index_label="id")
    assert np.allclose(np.loadtxt(scores(ringloom, "new.csv"), skiprows=1), pipeline.predict(rows), atol=0.05)


def test_a_stray_word_in_the_calibration_is_named(ringloom, tmp_path, pipeline):
    (tmp_path / "fitted.pickle").write_bytes(pickle.dumps(pipeline))
    (tmp_path / "m.py").write_text("import pickle\nf = pickle.load(open('fitted.pickle', 'rb'))")
    seen = TRAIN.astype({"weight": object})
    seen.iloc[4, 3] = "heavy"
    seen.to_csv("seen.csv", index=False)
    message = ringloom("build m.py:f --calibration seen.csv -o m.circuit --security none", 1)
    assert "row 6, column 4: 'heavy' is not a number" in message
