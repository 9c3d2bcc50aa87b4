import json

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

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
SMALL = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1, "random_state": 0}
BOOSTERS = {"gbtree": {}, "dart": {"rate_drop": 0.5}, "gblinear": {}}
OBJECTIVES = {
    **dict.fromkeys(["reg:squarederror", "reg:pseudohubererror", "reg:absoluteerror", "reg:quantileerror"], "number"),
    **dict.fromkeys(["reg:squaredlogerror", "count:poisson", "reg:gamma", "reg:tweedie"], "positive"),
    **dict.fromkeys(["survival:cox", "survival:aft"], "positive"),
    **dict.fromkeys(["binary:logistic", "binary:logitraw", "binary:hinge", "rank:map"], "two"),
    **dict.fromkeys(["multi:softprob", "multi:softmax", "rank:pairwise", "rank:ndcg"], "three"),
    "reg:logistic": "share",
}


def trained(objective, booster):
    y = TARGETS[OBJECTIVES[objective]]
    options = {"objective": objective, "booster": booster, "max_depth": 3, "nthread": 1, **BOOSTERS[booster]}
    options |= {"num_class": 3} if objective.startswith("multi") else {"quantile_alpha": [0.2, 0.7]}
    return xgb.train(options, xgb.DMatrix(TRAIN, y, label_lower_bound=y, label_upper_bound=y), 4)


def judge_of(booster):
    return lambda rows: booster.predict(xgb.DMatrix(rows, enable_categorical=True))


@pytest.mark.parametrize("booster", BOOSTERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_of_a_booster_is_read(objective, booster):
    model = trained(objective, booster)
    assert_read(model, judge=judge_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("booster", BOOSTERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_of_a_booster_is_built(objective, booster):
    model = trained(objective, booster)
    assert_simulated(model, judge_of(model))


@pytest.mark.parametrize(
    ("estimator", "options", "target"),
    [
        (xgb.XGBClassifier, {}, "two"),
        (xgb.XGBClassifier, {}, "three"),
        (xgb.XGBClassifier, {}, "labels"),
        (xgb.XGBClassifier, {"objective": "binary:logitraw"}, "two"),
        (xgb.XGBClassifier, {"objective": "reg:logistic", "base_score": 0.2}, "two"),
        (xgb.XGBClassifier, {"objective": "multi:softmax"}, "three"),
        (xgb.XGBClassifier, {"objective": "multi:softprob", "num_class": 2}, "two"),
        (xgb.XGBClassifier, {"multi_strategy": "multi_output_tree"}, "three"),
        (xgb.XGBClassifier, {"booster": "gblinear"}, "three"),
        (xgb.XGBRFClassifier, {}, "three"),
        (xgb.XGBRFRegressor, {}, "number"),
        (xgb.XGBRegressor, {"base_score": 7.5, "tree_method": "exact", "gamma": 5}, "number"),
        (xgb.XGBRegressor, {"objective": "reg:logistic"}, "share"),
        (xgb.XGBRegressor, {"objective": lambda y, guess: (guess - y, np.ones(len(y)))}, "number"),
        (xgb.XGBRegressor, {}, "numbers"),
        (xgb.XGBRegressor, {"multi_strategy": "multi_output_tree"}, "numbers"),
    ],
)
def test_each_estimator_is_read(estimator, options, target):
    model = estimator(**SMALL, **options).fit(TRAIN, TARGETS[target])
    assert_read(model.predict)
    if hasattr(model, "predict_proba"):
        assert_read(model.predict_proba)


def test_a_ranker_is_read():
    assert_read(xgb.XGBRanker(**SMALL).fit(TRAIN, TARGETS["three"], qid=np.arange(len(TRAIN)) // 20).predict)


def test_hinge_gives_labels_only():
    model = xgb.XGBClassifier(**SMALL, objective="binary:hinge").fit(TRAIN, TARGETS["two"])
    assert_read(model.predict)
    with pytest.raises(rl.CaptureError, match=r"XGBClassifier.*binary:hinge.*Build its predict"):
        reading(model.predict_proba, TRAIN)


@pytest.mark.parametrize("booster", BOOSTERS)
@pytest.mark.parametrize("marker", [-999, 0, 0.3])
def test_a_marker_is_missing(marker, booster):
    train, rows = TRAIN.fillna(marker), critical(HELD_OUT)
    model = xgb.XGBRegressor(**SMALL, missing=marker, booster=booster).fit(train, SCORE)
    assert_read(model.predict, train, pd.concat([rows, rows.fillna(marker)]))


def sparse_pipeline(numbers, **options):
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((encoder, ["fruit", "size"]), (numbers, NUMBERS[:3]), sparse_threshold=1)
    return make_pipeline(columns, xgb.XGBRegressor(**SMALL | options)).fit(MIXED, MIXED_SCORE)


@pytest.mark.parametrize("numbers", ["passthrough", StandardScaler(with_mean=False)])
def test_the_zeros_of_a_sparse_matrix_are_missing(numbers):
    assert_read(sparse_pipeline(numbers, n_estimators=12).predict, MIXED, critical(MIXED_HELD_OUT))


def test_it_follows_a_default_one_hot_encoder():
    train, rows = MIXED[["fruit", "size"]], MIXED_HELD_OUT[["fruit", "size"]]
    model = make_pipeline(OneHotEncoder(), xgb.XGBClassifier(**SMALL)).fit(train, MIXED_SCORE > 2)
    assert_read(model.predict_proba, train, rows)


@pytest.mark.parametrize("most", [1, 10])
def test_categories_have_the_codes_of_the_fitting(most):
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True, max_cat_to_onehot=most).fit(MIXED, MIXED_SCORE)
    rows = critical(MIXED_HELD_OUT)
    rows.loc[::7, ["fruit", "size"]] = np.nan
    few = MIXED[MIXED.fruit != "fig"].astype({"fruit": str})
    for calibration in (MIXED, few.astype({"fruit": "category"}), few.astype({"size": int})):
        assert_read(model, calibration, rows, model.predict)
    with pytest.raises(rl.InputError, match="'yam' is not among"):
        as_read(reading(model, MIXED), MIXED_HELD_OUT.assign(fruit="yam"))


def test_categories_that_are_not_ascii_need_their_own_type():
    train = MIXED.assign(fruit=MIXED.fruit.cat.rename_categories({"fig": "açaí"}))
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(train, MIXED_SCORE)
    assert_read(model.predict, train, train)
    with pytest.raises(rl.CaptureError, match="categories of 'fruit', as some are not ASCII"):
        reading(model, train.astype({"fruit": str}))


def test_a_model_that_keeps_no_categories_takes_those_of_the_example():
    model = xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(MIXED, MIXED_SCORE)
    dump = json.loads(model.get_booster().save_raw("json"))
    del dump["learner"]["gradient_booster"]["model"]["cats"]
    assert_read(xgb.Booster(model_file=bytearray(json.dumps(dump), "ascii")), MIXED, MIXED_HELD_OUT, model.predict)


def test_an_array_holds_codes():
    x = np.c_[MIXED.fruit.cat.codes, MIXED.debt]
    options = {"enable_categorical": True, "feature_types": ["c", "q"], "missing": -1}
    model = xgb.XGBRegressor(**SMALL, **options).fit(x, MIXED_SCORE)
    assert_read(model.predict, x, np.r_[x, [[-1, 0], [-2, 0], [np.nan, 0], [9, 0]]])


def test_an_estimator_stops_at_its_best_iteration_and_a_booster_does_not():
    model = xgb.XGBClassifier(**SMALL | {"n_estimators": 30}, early_stopping_rounds=3, num_parallel_tree=2)
    model.fit(TRAIN, TARGETS["three"], eval_set=[(TRAIN, TARGETS["three"][::-1])], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    assert_read(model.predict_proba)
    assert_read(model.get_booster().predict, judge=judge_of(model.get_booster()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"booster": "dart", "rate_drop": 0.5, "missing": -999},
        {"booster": "gblinear"},
        {"booster": "gblinear", "missing": -999},
        {"multi_strategy": "multi_output_tree"},
    ],
)
def test_it_runs_under_encryption(options):
    train, rows = (each.fillna(options.get("missing", np.nan)) for each in (TRAIN, critical(HELD_OUT)[::4]))
    assert_runs(xgb.XGBRegressor(**SMALL, **options).fit(train, TARGETS["numbers"]).predict, train, rows)


@pytest.mark.slow
def test_sparse_input_and_categories_run_under_encryption():
    rows = critical(MIXED_HELD_OUT)[::4]
    assert_runs(sparse_pipeline("passthrough").predict, MIXED, rows)
    model = xgb.XGBClassifier(**SMALL, enable_categorical=True).fit(MIXED, MIXED_SCORE > 2)
    assert_runs(model.predict_proba, MIXED, rows)
