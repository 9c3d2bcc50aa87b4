import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import ringloom as rl
from tests.tables.boosting import (
    HELD_OUT,
    MIXED,
    MIXED_HELD_OUT,
    MIXED_SCORE,
    NUMBERS,
    SCORE,
    TARGETS,
    TRAIN,
    assert_read,
    assert_runs,
    assert_simulated,
    critical,
)
from tests.tables.judging import as_read, reading

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"n_estimators": 4, "num_leaves": 6, "min_child_samples": 5, "learning_rate": 0.4, "n_jobs": 1, "verbose": -1}
CATEGORICAL = SMALL | {"min_data_per_group": 1, "cat_smooth": 1, "min_data_in_bin": 1}
BOOSTERS = {
    "gbdt": {},
    "dart": {"drop_rate": 0.5, "skip_drop": 0},
    "rf": {"bagging_freq": 1, "bagging_fraction": 0.7},
    "goss": {},
}
OBJECTIVES = {
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "number"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "positive"),
    **dict.fromkeys(["cross_entropy", "cross_entropy_lambda"], "share"),
    **dict.fromkeys(["multiclass", "multiclassova", "lambdarank", "rank_xendcg"], "three"),
    "binary": "two",
}


def trained(objective, booster):
    options = {"objective": objective, "boosting": booster, "num_class": 3 if "multi" in objective else 1}
    data = lgb.Dataset(TRAIN, TARGETS[OBJECTIVES[objective]], group=[20] * 12)
    return lgb.train(SMALL | BOOSTERS[booster] | options, data)


def thresholds(model):
    nodes = model.booster_.trees_to_dataframe().dropna(subset="threshold")
    return nodes.threshold.to_numpy(float)


@pytest.mark.parametrize("booster", BOOSTERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_of_a_booster_is_read(objective, booster):
    assert_read(trained(objective, booster).predict)


@pytest.mark.slow
@pytest.mark.parametrize("booster", BOOSTERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_of_a_booster_is_built(objective, booster):
    assert_simulated(trained(objective, booster).predict)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"sigmoid": 2}, "two"),
        ({"objective": "multiclassova", "sigmoid": 2}, "three"),
        ({"objective": "cross_entropy_lambda"}, "two"),
        ({"objective": lambda y, guess: (guess - y, np.ones(len(y)))}, "two"),
        ({"boosting_type": "rf", **BOOSTERS["rf"]}, "three"),
        ({"linear_tree": True}, "two"),
        ({"linear_tree": True}, "three"),
        ({"use_missing": False}, "two"),
    ],
)
def test_a_classifier_is_read(options, target):
    model = lgb.LGBMClassifier(**SMALL, **options).fit(TRAIN, np.array(["c", "a", "b"])[TARGETS[target]])
    for method in (model.predict, model.predict_proba, model.decision_function):
        assert_read(method)


@pytest.mark.parametrize("options", [{"reg_sqrt": True}, {"zero_as_missing": True}, {"linear_tree": True}])
def test_a_regressor_is_read_also_around_zero(options):
    tiny = float(np.float32(1e-35))
    near = [sign * np.nextafter(tiny, to) for sign in (1, -1) for to in (0, tiny, 1)]
    rows = pd.concat([critical(HELD_OUT), *(HELD_OUT.assign(debt=x, **{"net income": x}) for x in near)])
    assert_read(lgb.LGBMRegressor(**SMALL | {"n_estimators": 12}, **options).fit(TRAIN, SCORE).predict, rows=rows)


def test_zero_as_missing():
    x = np.tile([1, 2, np.nan], 10)[:, None]
    options = SMALL | {"n_estimators": 1, "learning_rate": 1}
    model = lgb.LGBMRegressor(**options, zero_as_missing=True).fit(x, np.tile([0, 10, 10], 10))
    assert as_read(reading(model, x), np.array([[0.0], [1.0]])) == pytest.approx([10, 0], abs=1e-5)


def test_categories_have_the_codes_of_the_fitting_and_an_unknown_one_is_missing():
    model = lgb.LGBMRegressor(**CATEGORICAL).fit(MIXED, MIXED_SCORE)
    rows = critical(MIXED_HELD_OUT).astype({"fruit": str, "size": float})
    rows.loc[::7, ["fruit", "size"]], rows.loc[::5, ["fruit", "size"]] = np.nan, ["yam", 40]
    rows = rows.astype({"fruit": "category"}).astype({"size": "Int64"}).astype({"size": "category"})
    few = MIXED[MIXED.fruit != "fig"].astype({"fruit": str})
    for calibration in (MIXED, few.astype({"fruit": "category"}), few.astype({"size": int})):
        assert_read(model.predict, calibration, rows)


def test_ordered_categories_are_compared_by_their_codes():
    train = MIXED.assign(size=MIXED["size"].cat.as_ordered())
    model = lgb.LGBMRegressor(**CATEGORICAL).fit(train, MIXED_SCORE)
    assert_read(model.predict, train, train)
    with pytest.raises(rl.CaptureError, match=r"2 columns of the type `category`"):
        reading(model, train.astype({"size": int}))


def with_codes(dtype):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"code": np.tile(np.arange(700), 5).astype(dtype), "x": random.normal(size=3500)})
    y = np.tile(random.normal(size=700), 5) + x.x / 4
    return lgb.LGBMRegressor(**CATEGORICAL).fit(x, y, categorical_feature=["code"]), x


@pytest.mark.parametrize("dtype", [int, float])
def test_seven_hundred_codes(dtype):
    model, x = with_codes(dtype)
    assert_read(model.predict, x.head(50), x.head(720).assign(code=[np.nan, *range(-9, 710)]))
    with pytest.raises(rl.InputError, match="not a whole number"):
        as_read(reading(model, x.head(50)), x.head(1).assign(code=3.5))


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
def test_it_follows_other_steps(encoder):
    columns = make_column_transformer((encoder, ["fruit"]), (StandardScaler(), NUMBERS[:3]), sparse_threshold=1)
    model = make_pipeline(columns, lgb.LGBMRegressor(**CATEGORICAL))
    model.fit(MIXED, MIXED_SCORE, lgbmregressor__categorical_feature=[0])
    assert_read(model.predict, MIXED, critical(MIXED_HELD_OUT))


def with_timestamps(form):
    x = 1_700_000_000 + np.arange(0, 2000, 10)[:, None]
    return lgb.LGBMRegressor(**SMALL).fit(form(x), np.sin(np.arange(200) / 9)), x


@pytest.mark.parametrize("form", [pd.DataFrame, np.float64, np.int64])
def test_timestamps_whose_thresholds_collide_in_float32(form):
    model, x = with_timestamps(form)
    assert_read(model.predict, form(x), form(x[0] + np.arange(2000)[:, None]))


def test_a_float32_example_takes_float64_inputs_on_its_thresholds():
    x = np.random.default_rng(0).normal(size=(200, 1)).astype(np.float32)
    model = lgb.LGBMRegressor(**SMALL).fit(x, np.sin(3 * x[:, 0]))
    rows = np.concatenate([np.nextafter(thresholds(model), thresholds(model) + step) for step in (-1, 0, 1)])
    assert_read(model.predict, x, rows[:, None])


def test_it_stops_at_the_best_iteration():
    data = lgb.Dataset(TRAIN, SCORE)
    stopping = {"valid_sets": [lgb.Dataset(TRAIN, SCORE[::-1])], "callbacks": [lgb.early_stopping(2, verbose=False)]}
    model = lgb.train(SMALL, data, keep_training_booster=True, **stopping)
    assert model.best_iteration < model.num_trees()
    assert_read(model.predict)


def test_early_stopping_of_predictions_is_refused():
    model = lgb.LGBMClassifier(**SMALL, pred_early_stop=True).fit(TRAIN, TARGETS["two"])
    with pytest.raises(rl.CaptureError, match=r"LGBMClassifier.*pred_early_stop=False"):
        reading(model, TRAIN)


@pytest.mark.slow
def test_it_runs_under_encryption():
    model = lgb.LGBMRegressor(**CATEGORICAL, zero_as_missing=True).fit(MIXED, MIXED_SCORE)
    assert_runs(model.predict, MIXED, critical(MIXED_HELD_OUT)[::4])


@pytest.mark.slow
def test_linear_trees_run_under_encryption():
    assert_runs(lgb.LGBMClassifier(**SMALL, linear_tree=True).fit(TRAIN, TARGETS["two"]).predict_proba)


@pytest.mark.slow
def test_codes_and_timestamps_run_under_encryption():
    model, x = with_codes(int)
    assert_runs(model.predict, x.head(200), x.iloc[300:700:25])
    model, x = with_timestamps(pd.DataFrame)
    rows = np.r_[thresholds(model), thresholds(model) + 1].astype(int)
    assert_runs(model.predict, pd.DataFrame(x), pd.DataFrame(rows))
