"""Each classifier, regressor and transformer of scikit-learn is right, or is refused as docs/tables.md says."""

import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, MinMaxScaler, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import all_estimators, get_tags

import ringloom as rl
from ringloom.compile.frontends.foreign import naming_estimator
from ringloom.compile.frontends.tables.estimators import METHODS
from tests.tables.customers import NUMBERS, ROWS, TRAIN, WORDS, fitted, prepared
from tests.tables.judging import as_read, assert_same, built, own, reading

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PREDICTORS = dict(all_estimators(["classifier", "regressor"]))
ESTIMATORS = PREDICTORS | dict(all_estimators("transformer"))
TOLERANCE = 1e-3
_MANUAL = (Path(__file__).parents[2] / "docs/tables.md").read_text()
_SECTION = _MANUAL.partition("## What is refused\n")[2].partition("\n#")[0]
# The first column of its table has `Name` for all the methods of an estimator, and `Name.method` for one.
REFUSED = {name for cell in re.findall(r"^\|(.*?)\|", _SECTION, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}

_WIDTH = 6
REQUIRED = {
    "transformers": [("scaled", StandardScaler(), [0, 1]), ("kept", "passthrough", [2, 3])],
    "transformer_list": [("scaled", StandardScaler()), ("turned", PCA(2))],
    "dictionary": np.eye(_WIDTH),
}
# Settings without which an estimator cannot be fitted on a table this narrow.
NARROW = {"GaussianRandomProjection": {"n_components": 3}, "SparseRandomProjection": {"n_components": 3}}
POSITIVE = MinMaxScaler((0.1, 1), clip=True)
# For those whose default radius, width or penalty does not suit standardised columns.
SCALERS = {
    **dict.fromkeys(["RadiusNeighborsClassifier", "RadiusNeighborsRegressor"], MinMaxScaler((0, 0.35))),
    **dict.fromkeys(["LabelPropagation", "LabelSpreading"], MinMaxScaler()),
    **dict.fromkeys(["Lasso", "LassoLars", "QuantileRegressor"], "passthrough"),
    **dict.fromkeys(["SkewedChi2Sampler", "TfidfTransformer"], POSITIVE),
}
# What the transformers that take no table are fitted on.
OTHER_INPUTS = {
    "DictVectorizer": TRAIN[WORDS].to_dict("records"),
    "FeatureHasher": TRAIN[["age"]].to_dict("records"),
    "HashingVectorizer": TRAIN.city,
    "LabelBinarizer": TRAIN.city,
    "LabelEncoder": TRAIN.city,
    "MultiLabelBinarizer": TRAIN[["city"]].to_numpy(),
    "PatchExtractor": np.ones((2, 20, 20)),
}


def default(name):
    """With plain members where it needs some."""
    kind = ESTIMATORS[name]
    is_regressor = "Regressor" in name
    base, tree = (Ridge(), DecisionTreeRegressor) if is_regressor else (LogisticRegression(), DecisionTreeClassifier)
    given = REQUIRED | {"estimator": base, "estimators": [("line", base), ("tree", tree(max_depth=2, random_state=0))]}
    parameters = inspect.signature(kind).parameters
    needed = [key for key, each in parameters.items() if each.default is each.empty and key in given]
    needed += ["estimator"] if name in ("SelfTrainingClassifier", "ClassifierChain", "RegressorChain") else []
    return kind(**{key: given[key] for key in needed}, **NARROW.get(name, {}))


def in_pipeline(name, estimator):
    """Behind steps that give it the input that it asks for."""
    tags = get_tags(estimator).input_tags
    if not tags.two_d_array:
        return make_pipeline(make_column_transformer((StandardScaler(), ["age"])), estimator)
    if name == "MissingIndicator" or "Imputer" in name:
        return make_pipeline(make_column_transformer((StandardScaler(), NUMBERS)), estimator)
    if tags.categorical:
        return prepared(estimator, scaler=KBinsDiscretizer(3, encode="ordinal"), encoder=OrdinalEncoder())
    return prepared(estimator, scaler=POSITIVE if tags.positive_only else SCALERS.get(name))


def target_of(name, estimator):
    tags = get_tags(estimator)
    is_several = not tags.target_tags.single_output or name in ("CCA", "PLSCanonical", "PLSSVD")
    if is_classifier(estimator) or name not in PREDICTORS:
        is_binary = tags.classifier_tags and not tags.classifier_tags.multi_class
        return "flags" if is_several else "two" if is_binary else "three"
    # By default, a Gaussian process takes its target to have no noise.
    return "numbers" if is_several else "smooth" if name == "GaussianProcessRegressor" else "number"


def model_of(name, **settings):
    estimator = default(name)
    estimator.set_params(**{key: value for key, value in settings.items() if key in estimator.get_params()})
    if name == "KernelCenterer":
        return make_pipeline(fitted(prepared(), "number"), estimator.fit(np.eye(_WIDTH)))
    if name in OTHER_INPUTS:
        return estimator.fit(OTHER_INPUTS[name])
    return fitted(in_pipeline(name, estimator), target_of(name, estimator))


def methods_of(name, model):
    """Those that the manual does not list as refused. For the others, it asserts the refusal."""
    present = [method for method in METHODS if hasattr(model, method)]
    refused = [method for method in present if {name, f"{name}.{method}"} & REFUSED]
    for method in refused:
        with pytest.raises(rl.RingloomError, match=rf"\b{name}\b"):
            built(getattr(model, method), TRAIN)
    assert present or name in REFUSED
    return [getattr(model, method) for method in present if method not in refused]


def taken(attempt, rows):
    """The rows that the attempt does not refuse."""
    try:
        attempt(rows)
    except (ValueError, rl.InputError):
        half = len(rows) // 2
        return pd.concat([taken(attempt, rows[:half]), taken(attempt, rows[half:])]) if half else rows[:0]
    return rows


def finite_rows(function):
    """Those on which the model itself has a result."""
    rows = taken(lambda rows: own(function, rows), ROWS)
    return rows[~pd.isna(own(function, rows)).reshape(len(rows), -1).any(1)]


def is_in_gap(model, rows, labels):
    """Whether each label's score is within the tolerance, times the scores' median distance, of the best."""

    def scores(table):
        sheet = type(model.table).of(model.table.example, table).sheet
        with torch.no_grad():
            return model.tensors(*model.encode(sheet.cells).values())[0].unflatten(1, (-1, len(classes))).numpy()

    classes = np.array(model.labels[0])
    typical, found = scores(TRAIN), scores(rows)
    distances = np.abs(typical[..., None] - typical[..., None, :])
    is_chosen = labels.reshape(len(rows), -1, 1) == classes
    behind = found.max(-1) - np.where(is_chosen, found, -np.inf).max(-1)
    return (behind <= TOLERANCE * np.median(distances[distances > 0])).reshape(labels.shape)


def assert_right(function, model, rows, found):
    """Nine tenths of all rows have to be answered."""
    is_answered = ~pd.isna(found).reshape(len(rows), -1).any(1)
    rows, found = rows[is_answered], found[is_answered]
    assert len(rows) >= 0.9 * len(ROWS)
    expected = own(function, rows)
    if not model.labels[0]:
        return assert_same(found, expected.astype(float), TOLERANCE, np.abs(own(function, TRAIN)).max())
    assert found.shape == expected.shape
    differs = found != expected
    assert differs.mean() <= 0.02
    assert is_in_gap(model, rows, found)[differs].all()
    return None


@pytest.mark.parametrize(
    "name", [name if name in PREDICTORS else pytest.param(name, marks=pytest.mark.slow) for name in ESTIMATORS]
)
def test_each_estimator_is_read_as_it_is_or_refused_by_name(name):
    for function in methods_of(name, model_of(name, n_estimators=5)):
        with naming_estimator(function):
            model = reading(function, TRAIN)
        rows = taken(lambda rows, model=model: as_read(model, rows), finite_rows(function))
        assert_right(function, model, rows, as_read(model, rows))


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_estimator_is_built_and_right_or_refused_by_name(name):
    for function in methods_of(name, model_of(name)):
        circuit = built(function, TRAIN, rows=4)
        rows = taken(lambda rows, circuit=circuit: circuit.simulate(rows, invalid="nan"), finite_rows(function))
        assert_right(function, reading(function, TRAIN), rows, np.asarray(circuit.simulate(rows, invalid="nan")))


def test_the_manual_refuses_only_estimators_that_exist_and_few_predictors():
    names = {name.partition(".")[0] for name in REFUSED}
    assert names <= ESTIMATORS.keys()
    assert len(PREDICTORS.keys() - names) >= 0.85 * len(PREDICTORS)
