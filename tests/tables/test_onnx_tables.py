"""ONNX files of pipelines, held to onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import ringloom as rl
from tests.tables.frames import NUMBERS, cars, run
from tests.tables.judging import as_read, assert_same, built, reading

TRAIN, HELD_OUT, MILES = cars()
TRAIN, HELD_OUT = (x.drop(columns="recent").astype(dict.fromkeys(NUMBERS, "f4")) for x in (TRAIN, HELD_OUT))


def by_runtime(model, table):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in session.get_inputs()]
    feeds = {name: table[[name]].to_numpy() for name in names} if hasattr(table, "columns") else {names[0]: table}
    return session.run(None, feeds)[0]


def converted(numbers, words, last, target=MILES):
    columns = make_column_transformer((make_pipeline(SimpleImputer(), numbers), NUMBERS), (words, ["origin"]))
    return to_onnx(make_pipeline(columns, last).fit(TRAIN, target), TRAIN.head(1))


@pytest.mark.parametrize("words", [pre.OneHotEncoder(handle_unknown="ignore"), pre.OrdinalEncoder()], ids=str)
@pytest.mark.parametrize(
    "numbers",
    [
        pre.StandardScaler(),
        pre.MinMaxScaler(),
        pre.Binarizer(threshold=80),
        pre.KBinsDiscretizer(encode="ordinal"),
        PCA(2),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize(
    ("last", "target"),
    [
        (Ridge(), MILES),
        (GradientBoostingRegressor(n_estimators=4, random_state=0), MILES),
        (RandomForestClassifier(3, max_depth=3, random_state=0), np.where(MILES > 23, "low", "high")),
    ],
    ids=["linear", "boosted", "forest"],
)
def test_a_converted_pipeline_is_read_right_from_part_of_its_categories(numbers, words, last, target):
    model = converted(numbers, words, last, target)
    found = reading(model, TRAIN[TRAIN.origin != "Japan"].dropna())
    assert_same(as_read(found, HELD_OUT), by_runtime(model, HELD_OUT), 1e-4)
    assert all(column.categories == ("Europe", "Japan", "USA") for column in found.columns if column.name == "origin")


def test_trees_behind_a_scaler_are_exact_under_encryption():
    model = converted(pre.StandardScaler(), pre.OneHotEncoder(), DecisionTreeRegressor(max_depth=3, random_state=0))
    circuit = built(model, TRAIN)
    assert not any(column.plain for column in circuit.interface.columns)
    assert_same(run(circuit, HELD_OUT), by_runtime(model, HELD_OUT))


def test_labels_and_probabilities_under_encryption():
    model = converted(pre.StandardScaler(), pre.OneHotEncoder(), LogisticRegression(), np.where(MILES > 23, "a", "b"))
    assert run(built(model, TRAIN), HELD_OUT)[0].tolist() == by_runtime(model, HELD_OUT).tolist()


def test_a_marker_and_a_code_that_the_calibration_lacks():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        g (float[N, 1] x, int64[N, 1] code) => (float[N, 1] y) {
            filled = ai.onnx.ml.Imputer<imputed_value_floats = [2.0], replaced_value_float = -999.0>(x)
            bonus = ai.onnx.ml.LabelEncoder<keys_int64s = [7, 3105], values_floats = [1., 9.], default_float = 4.>(code)
            y = Add(filled, bonus)
        }""")
    circuit = built(model, pd.DataFrame({"x": [1.0, 3.0], "code": [7, 7]}))
    found = circuit.simulate(pd.DataFrame({"x": [-999.0, 1.0], "code": [3105, 8]}))
    assert found.ravel().tolist() == pytest.approx([11, 5], abs=0.02)


def test_text_for_a_number_is_refused():
    model = to_onnx(DecisionTreeRegressor().fit([[0.0], [1.0]], [0, 1]), np.zeros((1, 1), "f4"))
    with pytest.raises(rl.CaptureError, match="column 'size' does not hold numbers"):
        built(model, pd.DataFrame({"size": ["small", "large"]}))


def test_a_model_of_token_ids_that_guards_against_nan_is_no_table():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (int64[N, 2] ids) => (float[N, 2] y) <float[3] table = {0.5, -1, 2}, float zero = {0}> {
            x = Gather(table, ids)
            is_nan = IsNaN(x)
            y = Where(is_nan, zero, x)
        }""")
    circuit = rl.build(model, np.array([[0, 1]]), ranges=(0, 2), security=None)
    assert circuit.simulate(np.array([[2, 0]]))[0].tolist() == pytest.approx([2, 0.5], abs=2e-3)
