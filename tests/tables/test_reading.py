"""Steps are read from the fitted model, so nothing is lost where the calibration happens to lack it."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBRegressor

import ringloom as rl
from ringloom.compile.frontends.tables import reading as registry
from ringloom.compile.frontends.tables.algebra import above, among, linear, total, where
from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, built, reading

RANDOM = np.random.default_rng(0)


def test_a_dropped_column_is_not_in_the_interface():
    people = pd.DataFrame(
        {"email": [f"user{at}@example.org" for at in range(200)], "age": RANDOM.integers(18, 80, 200)}
    )
    people["seen"] = pd.date_range("2020-01-01", periods=200)
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["age"])), Ridge()).fit(people, people.age * 2)
    circuit = built(pipeline, people, 4)
    assert [column.name for column in circuit.interface.columns] == ["age"]
    assert not any(word in circuit.interface.to_bytes() + circuit.to_bytes() for word in (b"example.org", b"email"))
    new = people.head(3).assign(email="new@example.com")
    for table in (new, new[["age"]], new.to_numpy(), new[["age"]].to_numpy()):
        assert_same(circuit.simulate(table), pipeline.predict(new))


def test_a_column_that_a_selector_drops_is_not_in_the_interface():
    table = pd.DataFrame(RANDOM.lognormal(size=(100, 3)), columns=list("abc"))
    pipeline = make_pipeline(PowerTransformer(), SelectKBest(f_regression, k=1), Ridge()).fit(table, table.b)
    assert [column.name for column in reading(pipeline, table).columns] == ["b"]


def test_a_fitted_category_that_the_calibration_lacks():
    codes = pd.DataFrame({"code": [1000, 3105, 9000]})
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression()).fit(codes, [1, 9, 2])
    circuit = built(pipeline, codes.iloc[[0, 2]])
    assert circuit.interface.columns[0].categories == (1000, 3105, 9000)
    assert run(circuit, pd.DataFrame({"code": [3105, 1000, 77]})) == pytest.approx([9, 1, 4], abs=0.01)


def test_a_rare_category_with_a_huge_effect_is_planned_for():
    table = pd.DataFrame({"kind": ["a", "b", "rare"]})
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression(C=1e4)).fit(table, [0, 0, 1])
    assert_same(run(built(pipeline.predict_proba, table.head(2)), table), pipeline.predict_proba(table))


def test_categories_that_the_calibration_lacks_are_planned_for_together():
    table = pd.DataFrame(RANDOM.choice(["usual", "rare"], (400, 5)), columns=list("abcde"))
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(table, (table == "rare").sum(axis=1) > 1)
    circuit = built(pipeline.predict_proba, table.head(20).replace("rare", "usual"))
    assert_same(circuit.simulate(table), pipeline.predict_proba(table))


@pytest.mark.parametrize("last", [DecisionTreeRegressor(), LinearRegression()], ids=str)
def test_a_marker_that_the_calibration_lacks(last):
    x = np.array([[1.0], [2], [3]])
    pipeline = make_pipeline(SimpleImputer(missing_values=-999), last).fit(x, [10, 20, 30])
    circuit = built(pipeline, x)
    assert run(circuit, np.array([[-999.0], [3]])) == pytest.approx([20, 30], abs=0.03)
    with pytest.raises(rl.InputError, match="missing"):
        circuit.simulate(np.array([[np.nan]]))


def test_a_marker_in_the_calibration_does_not_widen_the_range():
    x = np.array([[1.0], [2], [3], [-999], [-999], [-999], [-999]])
    pipeline = make_pipeline(SimpleImputer(missing_values=-999), Ridge()).fit(x, range(7))
    assert np.abs(reading(pipeline, x).ranges).max() < 10


def test_a_marker_that_no_step_fills_in_is_refused_and_not_taken_for_a_number(monkeypatch):
    def blanked(step, data):
        return where(among(data.features, [[-1]]), [np.nan], data.features)

    x = np.array([[0.0], [2], [3]])
    pipeline = make_pipeline(MaxAbsScaler().fit([[1.0]]), Ridge().fit(x, x[:, 0]))
    monkeypatch.setitem(registry._READERS, ("MaxAbsScaler", "transform"), blanked)
    with pytest.raises(rl.InputError, match="where the model is defined"):
        built(pipeline, x).simulate(np.array([[-1.0]]))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_computed_zero_is_missing_where_the_library_says_so(library):
    table = pd.DataFrame(RANDOM.integers(1, 6, (300, 2)), columns=["a", "b"]).assign(kind=["x", "y", "z"] * 100)
    difference = FunctionTransformer(lambda x: (x.a - x.b).to_frame())
    columns = make_column_transformer((difference, ["a", "b"]), (OneHotEncoder(), ["kind"]), sparse_threshold=1)
    options = {"n_estimators": 2, "max_depth": 2, "n_jobs": 1, "learning_rate": 1}
    last = (
        XGBRegressor(**options) if library == "xgboost" else LGBMRegressor(**options, zero_as_missing=True, verbose=-1)
    )
    pipeline = make_pipeline(columns, last).fit(table, ((table.a == table.b) | (table.a - table.b > 2)) * 1.0)
    circuit = built(pipeline, table[table.a != table.b], 8)
    assert_same(circuit.simulate(table), pipeline.predict(table))


def test_seven_hundred_integer_codes():
    codes = pd.DataFrame({"shop": np.arange(700) * 3})
    pipeline = make_pipeline(OneHotEncoder(), Ridge()).fit(codes, RANDOM.normal(size=700))
    circuit = built(pipeline, codes.head(50), 8)
    assert_same(circuit.simulate(codes), pipeline.predict(codes))
    with pytest.raises(rl.InputError, match="1 is not among"):
        circuit.simulate(codes + 1)


def test_codes_that_float64_cannot_tell_apart():
    codes = pd.DataFrame({"id": 2**60 + np.arange(3)})
    pipeline = make_pipeline(OneHotEncoder(), LinearRegression()).fit(codes, [1.0, 5.0, 2.0])
    assert_same(built(pipeline, codes).simulate(codes), np.array([1.0, 5.0, 2.0]))


def test_one_column_as_a_category_a_number_and_a_marker():
    table = pd.DataFrame({"rooms": RANDOM.choice([1, 2, 3, 5, -1], 80)})
    imputed = make_pipeline(SimpleImputer(missing_values=-1), PowerTransformer())
    marks = MissingIndicator(missing_values=-1)
    both = make_union(OneHotEncoder(handle_unknown="ignore"), StandardScaler(), imputed, marks)
    pipeline = make_pipeline(both, Ridge()).fit(table, RANDOM.normal(size=80))
    new = pd.DataFrame({"rooms": [-1, 0, 1, 4, 5, 6]})
    assert_same(as_read(reading(pipeline, table[table.rooms > 1]), new), pipeline.predict(new), 1e-9)


@pytest.mark.parametrize("blank", [None, np.nan])
@pytest.mark.parametrize(
    "encoder",
    [
        OneHotEncoder(drop="first", handle_unknown="ignore"),
        OneHotEncoder(min_frequency=3, handle_unknown="infrequent_if_exist", drop="first"),
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-3, encoded_missing_value=-7, min_frequency=3),
    ],
    ids=["dropping", "infrequent", "ordinal"],
)
def test_unknown_infrequent_and_missing_categories(encoder, blank):
    table = pd.DataFrame({"town": ["b"] * 5 + ["a", "d"] + ["c"] * 4 + [blank] * 3}, dtype=object)
    new = pd.DataFrame({"town": ["a", "b", "c", "d", blank, "new"]}, dtype=object)
    method = encoder.fit(table).transform
    with pytest.warns(UserWarning) if getattr(encoder, "drop", None) else np.errstate():
        expected = method(new)
    assert_same(
        as_read(reading(method, table.head(2)), new), expected.toarray() if hasattr(expected, "nnz") else expected
    )


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "float32", "int8", "object", "category"])
def test_the_types_of_pandas(dtype):
    table = pd.DataFrame({"n": RANDOM.integers(0, 9, 60), "m": RANDOM.integers(0, 9, 60)}).astype(dtype)
    target = RANDOM.normal(size=60)
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), DecisionTreeRegressor()).fit(table, target)
    assert_same(as_read(reading(pipeline, table.head(5)), table), pipeline.predict(table), 1e-9)


def test_an_earlier_interface_serves_a_frame_in_another_order():
    table = pd.DataFrame({"income": RANDOM.uniform(50, 150, 40), "debt": RANDOM.uniform(0, 40, 40)})
    swapped, row = table[["debt", "income"]], pd.DataFrame({"income": [100.0], "debt": [20.0]})
    target = table.income - table.debt
    for first, second in [
        (LinearRegression().fit(table, target), LinearRegression().fit(swapped, target)),
        (lambda x: x[:, 0] - x[:, 1], lambda x: x[:, 1] - x[:, 0]),
    ]:
        circuit = built(second, swapped, 2, interface=built(first, table, 2).interface)
        assert circuit.simulate(row).item() == pytest.approx(80, abs=0.2)


def test_an_earlier_interface_that_lacks_what_the_model_tells_apart_is_refused():
    def fitted(towns):
        table = pd.DataFrame({"town": towns})
        return make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(table, range(len(towns))), table

    interface = built(*fitted(["a", "b", "c"]), 2).interface
    pipeline, table = fitted(["c", "a"])
    new = pd.DataFrame({"town": ["a", "b", "c", "new"]})
    assert_same(built(pipeline, table, 2, interface=interface).simulate(new), pipeline.predict(new))
    with pytest.raises(rl.PlanningError, match="column 'town'"):
        built(*fitted(["a", "b", "d"]), 2, interface=interface)


def test_a_pytorch_function_takes_categories_only_from_their_type():
    def function(x):
        return x[:, 0] + 10 * x[:, 1]

    table = pd.DataFrame({"size": [1.0, 2.0, 3.0], "home": ["rent", "own", "rent"]})
    with pytest.raises(rl.InputError, match=r"column 'home'.*`category`") as refusal:
        built(function, table)
    assert "rent" not in str(refusal.value)
    typed = table.astype({"home": pd.CategoricalDtype(["rent", "own", "other"])})
    circuit = built(function, typed)
    assert circuit.interface.columns[1].categories == ("rent", "own", "other")
    assert torch.allclose(circuit.simulate(table), torch.tensor([1.0, 12, 3]), atol=0.02)
    with pytest.raises(rl.PlanningError, match="categories of 'home'"):
        built(function, table.astype({"home": "category"}), interface=circuit.interface)


def test_a_refusal_names_the_step_and_the_way_out():
    table = pd.DataFrame(RANDOM.normal(size=(30, 2)), columns=["a", "b"])
    pipeline = make_pipeline(make_column_transformer((KNNImputer(), ["a", "b"])), Ridge()).fit(table, table.a)
    with pytest.raises(rl.CaptureError, match=r"The KNNImputer .*before encrypt"):
        built(pipeline, table)


def test_a_subclass_that_changes_the_result_is_not_read_as_its_base():
    class Capped(Ridge):
        def _decision_function(self, x):
            return np.vectorize(lambda y: min(y, 1e9))(super()._decision_function(x))

    x = RANDOM.normal(size=(30, 2))
    with pytest.raises(rl.CaptureError, match="Capped"):
        built(Capped().fit(x, x[:, 0]), x)


def test_a_threshold_that_is_misread_by_one_float_is_found(monkeypatch):
    """No row of the calibration lies near it."""
    x = np.array([[0.0], [1.0]])
    tree = DecisionTreeRegressor().fit(x, [0, 1])
    misread = lambda step, data: above(data.features, step.tree_.threshold[0])  # noqa: E731
    reading(tree, x)
    monkeypatch.setitem(registry._READERS, ("BaseDecisionTree", "predict"), misread)
    with pytest.raises(rl.CaptureError, match=r"DecisionTreeRegressor.*its own thresholds"):
        built(tree, x)


def test_no_share_of_wrong_labels_is_forgiven(monkeypatch):
    x = np.arange(1000.0)[:, None]
    tree = DecisionTreeClassifier().fit(x, x[:, 0] > 500)

    def misread(step, data):
        scores = linear(total(above(data.features, 501.5), [-0.5]), [1])
        return registry.labelled(scores, step.classes_)

    monkeypatch.setitem(registry._READERS, ("BaseDecisionTree", "predict"), misread)
    with pytest.raises(rl.CaptureError, match="row 501 of the calibration"):
        reading(tree, x)
