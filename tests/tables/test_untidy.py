"""Ordinary pipelines on untidy frames, held to the pipeline itself."""

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, PowerTransformer

import ringloom as rl
from ringloom.cli.sheets import read_sheet
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import Column, Sheet, read
from tests.tables.judging import as_read, assert_same, built, reading

ROWS = 24
TARGET = np.arange(ROWS) % 4 * 1.5 + np.arange(ROWS) % 3


def frame(dtype=object, **columns):
    return pd.DataFrame(
        {name: pd.Series(list(np.resize(np.array(x, object), ROWS)), dtype=dtype) for name, x in columns.items()}
    )


def fitted(table, *steps):
    return make_pipeline(*steps, Ridge()).fit(table, TARGET)


def one_hot():
    return OneHotEncoder(handle_unknown="ignore")


def assert_read(pipeline, table, calibration=None):
    model = reading(pipeline.predict, table if calibration is None else calibration)
    assert_same(as_read(model, table), pipeline.predict(table))


@pytest.mark.parametrize("blank", [np.nan, None])
@pytest.mark.parametrize("strategy", [None, "most_frequent", "constant"])
def test_a_column_of_objects_keeps_its_own_missing_value(blank, strategy):
    table = frame(port=["S", blank, "C", "S"], deck=[blank, blank, "A"])
    imputer = SimpleImputer(strategy=strategy) if strategy else "passthrough"
    assert_read(fitted(table, imputer, one_hot()), table)


def test_none_among_numbers_is_imputed():
    table = frame(age=[1.5, None, 4.0, 2.0])
    assert_read(fitted(table, SimpleImputer(add_indicator=True)), table)


def test_the_missing_value_of_pandas_is_missing_outside_a_frame_too():
    columns = [Column("port", "category", ("S",), missing=True, others=True), Column("age", "float64", missing=True)]
    assert np.isnan(read(columns, Sheet.of({"port": [pd.NA], "age": [pd.NA]}))).all()


def test_a_column_of_text_may_be_empty_in_the_calibration():
    table = frame("str", port=["S", np.nan, "C", "S"])
    pipeline = fitted(table, SimpleImputer(strategy="most_frequent"), one_hot())
    model = reading(pipeline.predict, table.assign(port=np.nan))
    assert_same(as_read(model, table), pipeline.predict(table))


def test_markers_of_both_kinds_are_replaced_in_all_columns():
    table = frame(None, job=["a", "?", "b", "a"], hours=[40.0, -999.0, 20.0])
    cleaning = FunctionTransformer(lambda x: x.replace({"?": np.nan, -999: np.nan}))
    columns = make_column_transformer((one_hot(), ["job"]), (SimpleImputer(), ["hours"]))
    assert_read(fitted(table, cleaning, columns), table)


def test_booleans_are_mapped():
    table = frame(bool, alone=[True, False, False, False])
    assert_read(
        fitted(table, FunctionTransformer(lambda x: x.alone.map({True: 5, False: 2}).to_frame().fillna(0))), table
    )


@pytest.mark.parametrize(("category", "cell"), [("1", 1), ("01", 1.0), ("True", True)])
def test_a_code_that_was_read_as_a_number_is_no_unknown_category(category, cell):
    columns = [Column("zip", "category", (category, "x"), plain=False, others=True)]
    assert read(columns, Sheet.of({"zip": [category, "001", 7]})).ravel().tolist() == [0, 2, 2]
    with pytest.raises(rl.InputError, match="Read it as text"):
        read(columns, Sheet.of({"zip": [cell]}))


def test_a_map_of_codes_refuses_a_calibration_that_has_them_as_numbers():
    table = frame("str", code=["1", "2"])
    pipeline = fitted(table, FunctionTransformer(lambda x: x.code.map({"1": 5, "2": 7}).to_frame().fillna(0)))
    with pytest.raises(rl.CaptureError, match="as text in the calibration"):
        reading(pipeline.predict, table.astype(int))


def test_a_file_keeps_long_codes_apart_and_may_have_any_text_where_only_gaps_count():
    columns = [
        Column("id", "category", (2**60, 2**60 + 1), plain=False, others=True),
        Column("cabin", "category", missing=True, plain=False, others=True),
    ]
    data = f"id,cabin\n{2**60},C85\n{2**60 + 1},\n{2**60 + 2},E46\n".encode()
    found = read(columns, read_sheet(data, "rows.csv", CsvOptions(), columns))
    np.testing.assert_array_equal(found, [[0, 0], [1, np.nan], [2, 0]])


def test_a_missing_value_does_not_stretch_the_range_to_zero():
    table = frame(float, year=[1990, np.nan, 2005, 2010])
    pipeline = fitted(table, SimpleImputer())
    circuit = built(pipeline, table, 4, ranges={"year": (1900, 2030)})
    assert_same(circuit.simulate(table), pipeline.predict(table))
    interface = rl.from_bytes(circuit.interface.to_bytes())
    assert_same(built(pipeline, table, 4, interface=interface).simulate(table), pipeline.predict(table))
    with pytest.raises(rl.InputError, match=r"outside the accepted range \[1900, 2030\]"):
        circuit.simulate(pd.DataFrame({"year": [207.0]}))


def test_a_power_transform_takes_a_long_tail_beside_a_count():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"fare": random.lognormal(3, 1.2, 200), "kin": random.poisson(0.7, 200)})
    table["gain"] = random.normal(size=200)
    step = PowerTransformer().fit(table)
    assert_same(built(step.transform, table, 8).simulate(table.head(32)), step.transform(table.head(32)))


@pytest.mark.parametrize(
    ("blank", "steps"),
    [
        (np.nan, [one_hot()]),
        (np.nan, [OrdinalEncoder(encoded_missing_value=7)]),
        ("", [SimpleImputer(missing_values="", strategy="constant", fill_value="S"), one_hot()]),
    ],
)
def test_an_onnx_file_has_the_missing_text_of_its_pipeline(blank, steps):
    table = frame(port=["S", blank, "C", "S"]).assign(**{"2ndFloor": np.arange(ROWS, dtype=np.float32)})
    pipeline = fitted(table, make_column_transformer((make_pipeline(*steps), ["port"])))
    model = reading(to_onnx(pipeline, table.head(1)), table)
    assert_same(as_read(model, table).ravel(), pipeline.predict(table))
