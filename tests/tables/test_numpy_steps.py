"""NumPy and pandas code inside a step, against those libraries themselves on rows that the build has not seen."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted, validate_data

import ringloom as rl
from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, built, own, reading


def people(seed, count):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "income": random.lognormal(10.5, 0.9, count).round(2),
            "debt": random.uniform(0, 30_000, count).round(),
            "age": random.integers(18, 80, count),
            "kids": random.integers(0, 4, count),
            "score": np.where(random.random(count) < 0.2, np.nan, random.normal(20, 9, count)),
            "ratio": random.uniform(-1, 1, count).astype(np.float32),
            "home": random.choice(["rent", "own", "other"], count),
            "member": random.random(count) < 0.5,
        }
    )


SEEN, UNSEEN = people(0, 250), people(1, 40)
NUMBERS = ["income", "debt", "age"]
WEIGHTS = np.array([[1e-4, 2e-5], [-1e-4, 0.0], [0.1, -0.2]])
MEANS = SEEN[NUMBERS].mean()


def target(frame):
    return np.log(frame.income) - frame.debt / 2e4 + frame.age / 50


def assert_read(method, seen=SEEN, unseen=UNSEEN):
    model = reading(method, seen)
    expected = own(method, unseen)
    expected = expected if model.labels[0] else expected.astype(float)
    found = as_read(model, unseen)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    else:
        assert_same(found, expected)
    return model


def edited(d):
    d = d[["income", "age", "score"]].copy()
    d.loc[d.age > 60, "income"] = 0.0
    d.loc[d.score.isna(), "score"] = -1
    d.loc[d.age < 30, "young"] = 1.0
    d["young"] = d["young"].fillna(0)
    d["age"] += 0.5
    d.columns = [name.upper() for name in d.columns]
    d.insert(0, "one", 1.0)
    d["twice"] = d.pop("AGE") * 2
    d.drop(columns="one", inplace=True)
    return d


def from_nothing(d):
    out = pd.DataFrame(index=d.index)
    for name in d.select_dtypes("int64"):
        out[name + "_log"] = np.log1p(d[name])
    return out if isinstance(d, pd.DataFrame) and len(d) > 0 else None


def filled_in(d):
    x = np.asarray(d[NUMBERS], dtype=float)
    out = np.zeros((len(x), 3))
    out[:, 0] = x[:, 0] / 1000
    view = out[:, 1:]
    view += x[:, 1:]
    out[out > 50] = 50
    return out


OF_FRAMES = {
    "arithmetic": lambda d: np.log1p(d.income) - d.debt / d.income + 2 ** -d.kids.astype(float) - (3 - d.age) ** 2,
    "curves": lambda d: np.c_[np.sqrt(d.debt), np.sin(d.age), special.expit(d.ratio), d.ratio.abs(), np.sign(d.ratio)],
    "assign": lambda d: d.assign(r=d.debt / d.income, s=lambda e: e.r * 2).drop(columns=["home", "score"]),
    "indexers": lambda d: pd.concat([d.loc[:, "income":"age"], d.iloc[:, 3], d.ratio.rename("r").to_frame()], axis=1),
    "edits": edited,
    "empty frame": from_nothing,
    "zeros": filled_in,
    "frame": lambda d: pd.DataFrame({"a": d.age * 2, "b": d["debt"].values, "c": 1}),
    "by name": lambda d: (d[NUMBERS[::-1]] - MEANS) / MEANS,
    "by rows": lambda d: d[NUMBERS].div(d[NUMBERS].sum(axis=1), axis=0),
    "missing": lambda d: np.c_[d.score.fillna(3), d.score.isna(), d.score.fillna(d.age), np.nan_to_num(d.score)],
    "fills by name": lambda d: d[["score", "age"]].fillna({"score": 1.5}),
    "clip": lambda d: np.c_[d.income.clip(2e4, 9e4), np.clip(d.ratio, -0.1, None), (d.debt / d.income).clip(upper=1)],
    "where": lambda d: np.c_[d.age.where(d.member, 0), d.debt.mask(d.debt > 9e3, 1), np.where(d.kids, d.age, -1)],
    "select": lambda d: np.select([d.age < 30, d.age.between(30, 50)], [1.0, d.ratio], 7),
    "comparisons": lambda d: np.c_[
        d.score <= 20, np.less(40, d.age), d.kids != 2, d.ratio >= 0.1, d.income > d.debt * 3
    ],
    "whole numbers": lambda d: np.c_[d.age + d.kids >= 50, d.age == d.kids + 30, d.age < d.kids * 20],
    "logic": lambda d: (((d.age > 60) | ~d.member) ^ (d.home == "own")).astype(int),
    "sets": lambda d: np.c_[d.home.isin(["own", "boat"]), d.kids.isin([0, 3]), np.isin(d.age, [20, 30])],
    "map": lambda d: d.home.map({"own": 2, "rent": 0.5}).fillna(-1) * d.age,
    "replace": lambda d: (d.age / d.kids.replace(0, np.nan)).replace([np.inf, -np.inf], np.nan).fillna(0),
    "replace text": lambda d: d.replace({"home": {"other": "own"}}).home == "own",
    "reductions": lambda d: np.c_[d[["score", "age"]].sum(axis=1), d[NUMBERS].max(axis=1), d[NUMBERS].std(axis=1)],
    "NumPy's reductions": lambda d: np.c_[np.std(d[NUMBERS], axis=1), np.linalg.norm(d[NUMBERS], axis=1)],
    "any": lambda d: np.c_[(d[NUMBERS] > 9e3).all(axis=1), np.any(d[["age", "kids"]].values < 2, axis=1)],
    "apply": lambda d: d[NUMBERS].apply(np.log1p).apply(lambda row: row.income - row["age"], axis=1),
    "products": lambda d: np.hstack(
        [np.tanh(d[NUMBERS] @ WEIGHTS), np.einsum("ni,ij->nj", d[NUMBERS].values, WEIGHTS)]
    ),
    "softmax": lambda d: special.softmax(d[NUMBERS].to_numpy().dot(WEIGHTS), axis=1),
    "transposed": lambda d: np.array([d.age, d.debt * 2]).T.reshape(len(d), -1)[:, ::-1],
    "bins": lambda d: np.c_[pd.cut(d.age, [0, 30, 50, 200], labels=False), np.digitize(d.income, [2e4, 5e4])],
    "masked division": lambda d: np.divide(d.age.values, d.kids.values, out=np.zeros(len(d)), where=d.kids.values > 0),
    "guarded division": lambda d: np.where(d.kids > 0, 1 + d.debt / d.kids, 0) + (1 / d.kids).where(d.kids != 0, 2),
    "guarded logarithm": lambda d: np.where(d.ratio <= 0, -1, np.log(d.ratio) * d.age),
    "guarded gap": lambda d: np.where(d.score.isna(), d.age, d.score * d.kids),
    "cube root": lambda d: np.cbrt(d.ratio),
    "interp": lambda d: np.interp(d.age, [20, 40, 70], [0.0, 3.0, 1.0]) + np.polyval([1, 2, 3], d.ratio),
}


@pytest.mark.parametrize("name", OF_FRAMES)
def test_a_function_of_a_frame_matches_pandas(name):
    assert_read(FunctionTransformer(OF_FRAMES[name]).transform)


def test_text_that_a_function_makes_can_be_encoded():
    def groups(d):
        ages = pd.cut(d.age, [0, 30, 50, 200], labels=["young", "middle", "old"])
        return pd.DataFrame({"ages": ages, "rich": np.where(d.income > 5e4, "yes", "no")})

    assert_read(make_pipeline(FunctionTransformer(groups), OneHotEncoder()).fit(SEEN).transform)


def test_a_sparse_matrix_may_be_made_dense():
    pipeline = make_pipeline(OneHotEncoder(), FunctionTransformer(lambda x: x.toarray() * 2)).fit(SEEN[["home"]])
    assert_read(pipeline.transform, SEEN[["home"]], UNSEEN[["home"]])


def test_a_reading_that_gives_no_number_is_refused():
    with pytest.raises(rl.CaptureError, match="another result"):
        reading(
            FunctionTransformer(lambda d: np.where(d.age > d.kids * 20, np.sqrt(d.age - d.kids * 20), 0)).transform,
            SEEN,
        )


def test_a_missing_value_passes_through_to_an_imputer():
    step = FunctionTransformer(lambda d: np.c_[np.exp(d.score / 10), d.score * d.age, d.score.clip(0, 30)])
    assert_read(make_pipeline(step, SimpleImputer()).fit(SEEN).transform)


def test_an_undefined_value_that_nothing_rules_out_is_refused():
    with pytest.raises(rl.CaptureError, match=r"column 'kids'.*undefined.*np\.where"):
        reading(FunctionTransformer(lambda d: (d.age / d.kids).clip(0, 99)).transform, SEEN)
    guarded = FunctionTransformer(lambda d: np.where(d.kids != 0, np.log(d.kids), 0))
    with pytest.raises(rl.InputError, match="where the model is defined"):
        as_read(reading(guarded.transform, SEEN), SEEN.assign(kids=-1))


def test_a_tree_may_follow_the_logarithm_of_a_ratio():
    step = FunctionTransformer(lambda d: np.log(d.debt / d.income).to_frame())
    assert_read(make_pipeline(step, DecisionTreeRegressor(max_depth=3)).fit(SEEN, target(SEEN)).predict)


def test_options_reach_the_function():
    step = FunctionTransformer(lambda x, power: x[:, :2] ** power, validate=True, kw_args={"power": 0.5})
    assert_read(step.fit(SEEN[NUMBERS]).transform, SEEN[NUMBERS], UNSEEN[NUMBERS])


def test_an_inverse_function_is_traced():
    class Undoing(TransformerMixin, BaseEstimator):
        def fit(self, x, y=None):
            self.step_ = FunctionTransformer(np.log1p, lambda y, by: np.expm1(y) * by, inv_kw_args={"by": 1}).fit(x)
            return self

        def transform(self, x):
            return self.step_.inverse_transform(self.step_.transform(x) / 2)

    assert_read(Undoing().fit(SEEN[NUMBERS]).transform, SEEN[NUMBERS], UNSEEN[NUMBERS])


class Winsorizer(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None):
        self.low_, self.high_ = np.quantile(validate_data(self, x), [0.05, 0.95], axis=0)
        return self

    @staticmethod
    def _copied(x):
        return np.array(x)

    def _clipped(self, x):
        return np.clip(self._copied(x), self.low_, self.high_)

    def transform(self, x):
        check_is_fitted(self)
        return self._clipped(validate_data(self, x, reset=False))


class Wrapper(ClassifierMixin, BaseEstimator):
    def fit(self, x, y):
        self.scalers_ = {name: StandardScaler().fit(x[[name]]) for name in NUMBERS}
        self.model_ = LogisticRegression().fit(self._features(x), y)
        self.classes_ = self.model_.classes_
        return self

    def _features(self, x):
        return np.hstack([scaler.transform(x[[name]]) for name, scaler in self.scalers_.items()])

    def predict_proba(self, x):
        return self.model_.predict_proba(self._features(x)) * 0.9 + 0.05

    def predict(self, x):
        return self.model_.predict(self._features(x))


def test_a_class_of_the_users_is_traced_and_left_as_it_was():
    columns = make_column_transformer((Winsorizer(), NUMBERS))
    model = make_pipeline(columns, Ridge()).fit(SEEN, target(SEEN))
    before = dict(vars(step := columns.transformers_[0][1]))
    assert_read(model.predict)
    assert vars(step).keys() == before.keys()


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_a_class_of_the_users_may_call_the_steps_that_it_holds(method):
    assert_read(getattr(Wrapper().fit(SEEN, np.where(target(SEEN) > 10.7, "yes", "no")), method))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda d: d.age - d.age.mean(), "mean with axis=0 mixes rows"),
        (lambda d: d.age.values / np.max(d.age.values), "max with axis=None mixes rows"),
        (lambda d: d.age.shift(fill_value=0), "shift mixes rows"),
        (lambda d: d.age.rank(), "rank mixes rows"),
        (lambda d: d.age / len(d), "depends on their number"),
        (lambda d: d.age * (2 if d.shape[0] > 5000 else 1), "depends on their number"),
        (lambda d: d.age.values - np.roll(d.age.values, 1), "mixes rows"),
        (lambda d: d.age - d.age.iloc[0], "mixes rows"),
        (lambda d: d.age.values[:5000], "a slice of the rows"),
        (lambda d: d.age[d.age > 0], "computed mask.*np.where"),
        (lambda d: d.age.apply(lambda age: 1 if age > 30 else 0), "np.where in place of `if`"),
        (lambda d: d.home.str.len(), "str of pandas is not supported"),
        (lambda d: pd.get_dummies(d.home), "get_dummies is not supported"),
        (lambda d: pd.cut(d.age, 3, labels=False), "a list of edges"),
        (lambda d: d.kids.astype(str) == "1", "numbers into text"),
        (lambda d: special.gamma(d.age), "gamma is not supported"),
        (lambda d: d.kids.astype(np.uint8), "may wrap around"),
        (lambda d: d.income == d.debt, "only for whole numbers"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, words):
    with pytest.raises(rl.CaptureError, match=words) as caught:
        reading(FunctionTransformer(function).transform, SEEN)
    assert f"{__file__}:{function.__code__.co_firstlineno}: " in str(caught.value)


@pytest.mark.parametrize(
    ("function", "value"), [(np.log, 0.0), (np.log1p, -1.0), (np.sqrt, -1e-9), (lambda x: 1 / x, 0.0)]
)
def test_a_value_outside_the_domain_is_refused(function, value):
    model = reading(FunctionTransformer(function).transform, SEEN[["income"]])
    with pytest.raises(rl.InputError, match="where the model is defined"):
        as_read(model, pd.DataFrame({"income": [value]}))


def test_categories_come_from_the_code_alone():
    model = assert_read(FunctionTransformer(lambda d: (d.home == "own") + d.kids.map({1: 2.0}).fillna(0)).transform)
    assert {column.name: column.categories for column in model.columns} == {"kids": (1,), "home": ("own",)}


@pytest.mark.parametrize(
    "function",
    [np.log1p, lambda x: x.clip(2e4, 9e4), lambda x: (x - 4e4) ** 2, lambda x: x // 5000, np.float32(1).__add__],
)
def test_a_tree_behind_a_function_of_one_column_has_no_gap(function):
    seen = SEEN[["income"]]
    pipeline = make_pipeline(FunctionTransformer(function), DecisionTreeRegressor(max_depth=4)).fit(seen, target(SEEN))
    model = reading(pipeline.predict, seen)
    assert [(column.plain, column.compared) for column in model.columns] == [(False, True)]
    (edges,) = model.steps.edges.values()
    near = pd.DataFrame({"income": [*edges, *np.nextafter(edges, np.inf)]})
    assert_same(as_read(model, near), pipeline.predict(near), 1e-12)


@pytest.fixture(params=[Ridge(), DecisionTreeRegressor(max_depth=3, random_state=0)], ids=["linear", "tree"])
def last(request):
    return request.param


@pytest.fixture(
    params=[np.log1p, lambda d: (d.debt / d.income).to_frame(), lambda d: d.clip(1e4, 8e4)],
    ids=["log1p", "ratio", "clip"],
)
def everyday(request, last):
    step = FunctionTransformer(request.param)
    columns = make_column_transformer((step, ["income", "debt"]), ("passthrough", ["age"]))
    return make_pipeline(columns, last).fit(SEEN, target(SEEN))


def test_everyday_steps_match(everyday):
    assert_read(everyday.predict)


@pytest.mark.slow
def test_everyday_steps_run_encrypted(everyday):
    assert_same(run(built(everyday, SEEN, rows=8), UNSEEN.head(8)), everyday.predict(UNSEEN.head(8)))


@pytest.mark.slow
def test_the_logarithm_of_a_long_tail_with_zeros_runs_encrypted():
    seen, unseen = ((d[["income"]] ** 2 / 3e4).where(d.kids > 0, 0, axis=0) for d in (SEEN, UNSEEN.head(8)))
    assert seen.income.max() > 1e6 and (unseen.income == 0).any()
    assert_same(run(built(FunctionTransformer(np.log1p).transform, seen, rows=8), unseen), np.log1p(unseen.to_numpy()))


def test_no_income_is_in_the_interface():
    columns = make_column_transformer((FunctionTransformer(np.log1p), ["income"]), ("passthrough", ["age"]))
    pipeline = make_pipeline(columns, Ridge()).fit(SEEN, target(SEEN))
    circuit = built(pipeline, SEEN, rows=8)
    assert_same(run(circuit, UNSEEN.head(8)), pipeline.predict(UNSEEN.head(8)))
    data = circuit.interface.to_bytes()
    assert not any(form in data for x in SEEN.income for form in (repr(x).encode(), np.float64(x).tobytes()))


def test_a_rule_holds_where_no_row_of_the_calibration_meets_it():
    frame = pd.DataFrame({"age": SEEN.age, "score": SEEN.score.fillna(35)})
    rule = FunctionTransformer(lambda x: x.assign(r=((x.age > 60) & (x.score > 30)) * 1.0))
    is_met = (frame.age > 60) & (frame.score > 30)
    pipeline = make_pipeline(rule, Ridge(1e-6)).fit(frame, frame.age / 100 + is_met)
    new = pd.DataFrame({"age": [61, 60], "score": [31.0, 31.0]})
    assert_same(run(built(pipeline, frame[~is_met], rows=2), new), np.array([1.61, 0.6]))


def test_a_pandas_function_builds_by_itself():
    def function(d):
        return pd.DataFrame({"risk": np.log1p(d.income) - d.debt / d.income, "owns": (d.home == "own") * 1.0})

    circuit = built(function, SEEN, rows=8)
    assert [column.name for column in circuit.interface.columns] == ["income", "debt", "home"]
    assert circuit.interface.outputs[0].names == ("risk", "owns")
    assert_same(run(circuit, UNSEEN.head(8)), function(UNSEEN.head(8)).to_numpy())


def test_a_function_of_arrays_takes_a_frame_as_its_example():
    circuit = built(lambda x: np.square(x[:, 2]), SEEN[NUMBERS], rows=2)
    assert_same(run(circuit, UNSEEN.head(2)), UNSEEN.age.head(2).to_numpy(float) ** 2)


def test_a_mistyped_column_is_named():
    with pytest.raises(rl.CaptureError, match="dbt"):
        built(lambda d: d.income - d.dbt, SEEN)
