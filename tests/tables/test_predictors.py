"""Classifiers, regressors and clusterers with other settings than their defaults."""

from functools import partial

import numpy as np
import pytest
from sklearn import cluster, mixture, naive_bayes, neighbors, svm
from sklearn import linear_model as lines
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import KBinsDiscretizer, MinMaxScaler, OrdinalEncoder
from sklearn.semi_supervised import LabelSpreading

import ringloom as rl
from tests.tables.customers import HELD_OUT, ROWS, SPENDING, TARGETS, TRAIN, assert_read, assert_runs, fitted, prepared
from tests.tables.judging import as_read, assert_same, built, reading

slow = partial(pytest.param, marks=pytest.mark.slow)
small = partial(MLPClassifier, (5, 4), max_iter=30, learning_rate_init=0.05)
process = partial(GaussianProcessRegressor, alpha=0.1, optimizer=None)


def name(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (lines.LogisticRegression(), "two"),
        (lines.RidgeClassifier(), "flags"),
        (lines.Ridge(fit_intercept=False), "numbers"),
        (lines.SGDClassifier("log_loss"), "three"),
        (lines.SGDClassifier("modified_huber"), "two"),
        (lines.SGDClassifier("modified_huber", alpha=0.1), "three"),
        (lines.SGDOneClassSVM(), "number"),
        (lines.TweedieRegressor(power=1.5), "number"),
        (LinearDiscriminantAnalysis("eigen", "auto", n_components=1), "two"),
        (QuadraticDiscriminantAnalysis(reg_param=0.1), "two"),
        (PLSRegression(3, scale=False), "numbers"),
        (naive_bayes.BernoulliNB(binarize=0.4), "two"),
        (naive_bayes.GaussianNB(priors=[0.9, 0.1]), "two"),
        (neighbors.NearestCentroid("manhattan", priors="empirical"), "three"),
        (neighbors.NearestCentroid("manhattan"), "two"),
        (neighbors.NearestCentroid(shrink_threshold=0.5, priors=[0.2, 0.8]), "two"),
        (neighbors.KNeighborsClassifier(4), "two"),
        (neighbors.KNeighborsRegressor(1), "numbers"),
        (neighbors.RadiusNeighborsClassifier(1.3, outlier_label="most_frequent"), "three"),
        (neighbors.RadiusNeighborsClassifier(1.3, outlier_label="alone"), "three"),
        (LabelSpreading("knn"), "three"),
        (small(activation="tanh"), "two"),
        (small(activation="logistic"), "flags"),
        (MLPRegressor("poisson", (4,), "identity", max_iter=30), "number"),
        (svm.SVC(), "two"),
        (svm.SVC(kernel="poly", degree=2, coef0=1, decision_function_shape="ovo"), "three"),
        (svm.SVC(kernel="linear", break_ties=True), "three"),
        (svm.NuSVR(kernel="sigmoid"), "number"),
        (svm.OneClassSVM(), "number"),
        (KernelRidge(kernel="laplacian"), "numbers"),
        (process(2 * kernels.RBF(np.arange(1.0, 7)) + kernels.WhiteKernel(), normalize_y=True), "numbers"),
        (process(kernels.Matern(2, nu=0.5) + kernels.Matern(nu=1.5) * kernels.Matern(3, nu=2.5)), "number"),
        (process(kernels.RationalQuadratic(2, 3) + kernels.ExpSineSquared(3, 40)), "number"),
        (GaussianProcessClassifier(kernels.DotProduct() ** 2 + kernels.WhiteKernel(), optimizer=None), "two"),
        *((mixture.GaussianMixture(3, covariance_type=each), "number") for each in ("full", "tied", "diag")),
        (mixture.BayesianGaussianMixture(n_components=2, covariance_type="spherical"), "number"),
        (cluster.KMeans(4), "number"),
        (cluster.AffinityPropagation(), "number"),
    ],
    ids=name,
)
def test_each_method_is_read_as_it_is(estimator, target):
    assert_read(fitted(prepared(estimator), target))


def test_categorical_naive_bayes_takes_the_codes_that_it_has_seen_with_no_comparison():
    model = naive_bayes.CategoricalNB().fit(TRAIN[["visits"]], TARGETS["three"])
    read = reading(model.predict_proba, TRAIN[["visits"]])
    assert not read.columns[0].compared
    assert np.allclose(as_read(read, ROWS[["visits"]]), model.predict_proba(ROWS[["visits"]]))
    with pytest.raises(rl.InputError, match="visits"):
        as_read(read, ROWS[["visits"]] + 1)


def test_categorical_naive_bayes_cuts_off_fractions():
    model = naive_bayes.CategoricalNB().fit(TRAIN[["age"]] / 10, TARGETS["three"])
    rows = TRAIN[["age"]].head(6).assign(age=[-0.5, 0.999, 1, 1.001, 4.5, 5.999])
    assert np.allclose(as_read(reading(model.predict_proba, TRAIN[["age"]] / 10), rows), model.predict_proba(rows))


@pytest.mark.parametrize(
    ("estimator", "copies", "words"),
    [
        (neighbors.KNeighborsRegressor(weights="distance"), 1, "weights='uniform'"),
        (neighbors.KNeighborsRegressor(p=1), 1, "manhattan.*Euclidean"),
        (neighbors.KNeighborsRegressor(), 2, "equal and have different targets"),
        (neighbors.KNeighborsRegressor(), 3, "more than 256 rows"),
        (process(kernels.Matern(nu=2)), 1, "Matern with nu of"),
        (svm.SVR(kernel=lambda x, y: x @ y.T), 1, "its kernel is"),
    ],
    ids=name,
)
def test_a_refusal_names_the_estimator_and_the_cause(estimator, copies, words):
    model = prepared(estimator).fit(TRAIN.iloc[[*range(len(TRAIN))] * copies], np.repeat(SPENDING, copies))
    with pytest.raises(rl.CaptureError, match=f"{name(estimator)} cannot run.*{words}"):
        reading(model, TRAIN)


def test_a_line_with_no_slope_has_nothing_to_encrypt():
    with pytest.raises(rl.CaptureError, match=r"Lasso.*depends on no column"):
        built(fitted(prepared(lines.Lasso(100)), "number"), TRAIN)


@pytest.mark.slow
def test_gaussian_naive_bayes_needs_smoothing_where_a_class_lacks_a_category():
    target = np.where(TRAIN.city == "Oslo", "yes", TARGETS["two"])
    with pytest.raises(rl.CaptureError, match=r"GaussianNB.*var_smoothing=1e-2"):
        reading(fitted(prepared(naive_bayes.GaussianNB()), target), TRAIN)
    function = fitted(prepared(naive_bayes.GaussianNB(var_smoothing=1e-2)), target).predict_proba
    assert_same(built(function, TRAIN, rows=1).simulate(HELD_OUT), function(HELD_OUT))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["two", "three"])
def test_the_probabilities_of_a_support_vector_machine_need_a_looser_tolerance(target):
    function = fitted(prepared(svm.SVC(probability=True)), target).predict_proba
    with pytest.raises(rl.CaptureError, match=r"SVC.*tolerance=0\.01"):
        built(function, TRAIN)
    assert_same(built(function, TRAIN, rows=1, tolerance=0.01).simulate(HELD_OUT), function(HELD_OUT), 0.01)


@pytest.mark.slow
def test_a_row_with_no_neighbour_in_the_radius_is_flagged():
    model = neighbors.RadiusNeighborsClassifier(5).fit(TRAIN[["age"]], TARGETS["two"])
    circuit = rl.build(model, TRAIN[["age"]].head(2), calibration=TRAIN[["age"]], security=None)
    near, alone = circuit.simulate(rows := TRAIN[["age"]].head(2).assign(age=[10.0, 70.0]), invalid="nan")
    assert near == model.predict(rows[:1])[0]
    assert np.isnan(alone)


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (prepared(lines.PoissonRegressor()), "number", "predict"),
        slow(prepared(QuadraticDiscriminantAnalysis()), "two", "predict_proba"),
        slow(prepared(naive_bayes.GaussianNB()), "three", "predict"),
        slow(prepared(naive_bayes.BernoulliNB()), "three", "predict_proba"),
        slow(
            prepared(
                naive_bayes.CategoricalNB(), scaler=KBinsDiscretizer(3, encode="ordinal"), encoder=OrdinalEncoder()
            ),
            "two",
            "predict_proba",
        ),
        slow(prepared(small()), "three", "predict_proba"),
        slow(prepared(svm.SVC()), "three", "predict"),
        slow(prepared(KernelRidge(kernel="rbf")), "number", "predict"),
        slow(prepared(process(kernels.Matern(2, nu=2.5))), "number", "predict"),
        slow(prepared(GaussianProcessClassifier()), "two", "predict_proba"),
        slow(prepared(neighbors.RadiusNeighborsClassifier(3)), "two", "predict_proba"),
        slow(prepared(LabelSpreading(), scaler=MinMaxScaler()), "two", "predict_proba"),
        slow(prepared(cluster.KMeans(3)), "number", "predict"),
    ],
    ids=lambda value: value if isinstance(value, str) else name(value[-1]),
)
def test_it_is_right_under_encryption(model, target, method):
    assert_runs(getattr(fitted(model, target), method), HELD_OUT[:4])


@pytest.mark.slow
def test_nearest_neighbours_are_right_under_encryption():
    assert_runs(fitted(prepared(neighbors.KNeighborsRegressor()), "number").predict, HELD_OUT[:1])
