"""Forms of operators that ONNX's own node tests leave out, each held to onnxruntime."""

import itertools

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom.compile.frontends.onnx.models import OfTensors, read_graph
from tests.tables.onnx_models import assert_builds, assert_translates, by_onnxruntime, model_of, normal

# The largest value of a row is positive, negative or zero, and is not always the largest in magnitude.
ROWS = np.array([[1, -3], [-1, -2], [0.1, 0.2], [0, 0], [2.5, 1], [-2, 3], [0.7, -0.1]], "f4")
KERNEL = "kernel_params = [0.5, 1.0, 2.0]"
VECTORS = f"{KERNEL}, support_vectors = [1.0, 0.0, 0.2, 1.0]"
TWO, THREE = "classlabels_ints = [5, 7]", 'classlabels_strings = ["a", "b", "c"]'
STUMP = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""
REGRESSORS = [
    "LinearRegressor<coefficients = [0.3, -0.2], intercepts = [0.1]",
    "LinearRegressor<coefficients = [0.3, -0.2, 0.5, 0.1], targets = 2, intercepts = [0.1, 0.2]",
    "LinearRegressor<coefficients = [0.3, -0.2, 0.5, 0.1], targets = 2, intercepts = [0.1]",
    f"SVMRegressor<coefficients = [0.3, -0.2], rho = [0.1], {KERNEL}",
    f"SVMRegressor<coefficients = [0.3, -0.2], rho = [0.1], {KERNEL}, one_class = 1",
    *(
        f'SVMRegressor<coefficients = [0.3, -0.2], rho = [0.1], {VECTORS}, n_supports = 2, kernel_type = "{kind}"'
        for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    f"""TreeEnsembleRegressor<{STUMP}, n_targets = 1, target_treeids = [0, 0], target_nodeids = [1, 2],
        target_ids = [0, 0], target_weights = [0.3, -0.8]""",
]
CLASSIFIERS = [
    f"LinearClassifier<coefficients = [0.3, -0.2], intercepts = [0.1], {TWO}",
    'LinearClassifier<coefficients = [0.3, -0.2], intercepts = [0.1], classlabels_strings = ["no", "yes"]',
    f"LinearClassifier<coefficients = [0.3, -0.2, 0.5, 0.1], intercepts = [0.1, 0.0], {TWO}",
    f"LinearClassifier<coefficients = [0.3, -0.2, 0.5, 0.1, -1.0, 0.4], intercepts = [0.1, 0.0, 0.2], {THREE}",
    f"SVMClassifier<coefficients = [0.3, -0.2, -0.5, 0.1], rho = [0.1], {KERNEL}, {TWO}",
    f"SVMClassifier<coefficients = [0.3, 0.2, 0.1, 0.1], rho = [0.1], {KERNEL}, {TWO}",
    f"SVMClassifier<coefficients = [0.3, -0.2, 0.5, 0.1, -1.0, 0.4], rho = [0.1], {KERNEL}, {THREE}",
    f"SVMClassifier<coefficients = [0.3, -0.2], rho = [0.1], {VECTORS}, vectors_per_class = [1, 1], {TWO}",
    f"SVMClassifier<coefficients = [0.3, 0.2], rho = [0.1], {VECTORS}, vectors_per_class = [1, 1], {TWO}",
    f"""SVMClassifier<coefficients = [0.3, -0.2, -0.4, 0.5, 0.6, -0.7], rho = [0.1, -0.1, 0.2], {KERNEL}, {THREE},
        support_vectors = [1.0, 0.0, 0.2, 1.0, -1.0, 0.5], vectors_per_class = [1, 1, 1], kernel_type = "RBF" """,
    f"""TreeEnsembleClassifier<{STUMP}, classlabels_int64s = [0, 1], class_treeids = [0, 0], class_nodeids = [1, 2],
        class_ids = [0, 0], class_weights = [0.3, -0.8]""",
    f"""TreeEnsembleClassifier<{STUMP}, classlabels_int64s = [0, 1], class_treeids = [0, 0], class_nodeids = [1, 2],
        class_ids = [0, 0], class_weights = [0.3, 0.8]""",
]


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("node", REGRESSORS + CLASSIFIERS, ids=lambda node: node.partition("<")[0])
def test_a_learner(node, transform):
    outputs = "y" if node in REGRESSORS else "label y"
    body = f'{outputs.replace(" ", ", ")} = ai.onnx.ml.{node}, post_transform = "{transform}">(x)'
    assert_translates(model_of(body, ROWS.shape, outputs=outputs), ROWS)


def test_the_probabilities_of_an_svm_are_the_limit_of_onnxruntime_s_iteration():
    body = f"""label, y = ai.onnx.ml.SVMClassifier<coefficients = [0.3, -0.2], rho = [0.1], {VECTORS}, {TWO},
        vectors_per_class = [1, 1], prob_a = [-2.0], prob_b = [0.1]>(x)"""
    model = model_of(body, ROWS.shape, outputs="label y")
    _, found = OfTensors(read_graph(model))(torch.from_numpy(ROWS))
    assert np.allclose(found[:, 0], 1 / (1 + np.exp(-2 * (ROWS @ [0.26, -0.2] + 0.1) + 0.1)), atol=1e-6)
    # Like LIBSVM, it stops at a residual of 0.005 / classes, which for two classes is twice as much in a probability.
    assert np.allclose(found, by_onnxruntime(model, ROWS)[1], atol=0.005)


@pytest.mark.parametrize("shape", [ROWS.shape, (ROWS.size,)])
@pytest.mark.parametrize(
    "node",
    [
        *(f'Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")),
        "Scaler<offset = [0.5], scale = [2.0]>(x)",
        "Binarizer<threshold = 0.1>(x)",
        "FeatureVectorizer<inputdimensions = [1, 3]>(x, x)",
        "ArrayFeatureExtractor(x, at)",
    ],
)
def test_a_preprocessor(node, shape):
    assert_translates(model_of(f"y = ai.onnx.ml.{node}", shape, at=[1, 0, 1]), ROWS.reshape(shape))


def test_a_row_is_divided_by_its_signed_maximum():
    model = model_of('y = ai.onnx.ml.Normalizer<norm = "MAX">(x)', (2, 2))
    assert_builds(model, (np.tanh(normal(32, 2, 2)) / 2 - [1, 3]).astype("f4"))


RECURRENT = [
    ("RNN", 1, 'activations = ["Tanh"]'),
    ("RNN", 1, 'activations = ["LeakyRelu"], activation_alpha = [0.3], clip = 0.5'),
    ("GRU", 3, 'activations = ["Sigmoid", "Tanh"], linear_before_reset = 0, layout = 0'),
    ("GRU", 3, 'activations = ["Sigmoid", "Relu"], linear_before_reset = 1, clip = 0.5, direction = "reverse"'),
    ("LSTM", 4, 'activations = ["Sigmoid", "Tanh", "Tanh"], input_forget = 0, direction = "forward"'),
    ("LSTM", 4, 'activations = ["HardSigmoid", "Tanh", "Relu"], activation_alpha = [0.3], activation_beta = [0.4]'),
    ("LSTM", 4, 'input_forget = 1, direction = "bidirectional"'),
    ("LSTM", 4, "clip = 0.5"),
]


@pytest.mark.parametrize("lengths", [[4, 4], [2, 3]])
@pytest.mark.parametrize(("kind", "gates", "options"), RECURRENT)
def test_a_recurrence(kind, gates, options, lengths):
    sides = 2 if "bidirectional" in options else 1
    weights = {"w": normal(sides, 2 * gates, 3), "r": normal(sides, 2 * gates, 2), "b": normal(sides, 4 * gates)}
    constants = {"n": np.int32(lengths), "h": normal(sides, 2, 2), "p": normal(sides, 6)}
    body = f"y, last = {kind}<hidden_size = 2, {options}>(x, w, r, b, n, h{', h, p' if kind == 'LSTM' else ''})"
    assert_translates(model_of(body, (4, 2, 3), outputs="y last", **weights, **constants))


MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
RESIZINGS = [
    *(
        f'mode = "nearest", nearest_mode = "{way}"'
        for way in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
    *(f'mode = "{mode}", antialias = {antialias}' for mode in ("linear", "cubic") for antialias in (0, 1)),
    'mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5',
]


@pytest.mark.parametrize("options", RESIZINGS)
def test_resize(options):
    for mapping, scales in itertools.product([*MAPPINGS, "tf_crop_and_resize"], ([1.5, 0.6], [1.0, 2.0], [1.1, 1.0])):
        attributes = f'{options}, coordinate_transformation_mode = "{mapping}", extrapolation_value = 3.0'
        constants = {"roi": [0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4], "scales": [1, 1, *scales]}
        assert_translates(model_of(f"y = Resize<{attributes}>(x, roi, scales)", (2, 2, 4, 5), 19, **constants))


IMAGE = (1, 2, 4, 5)
FORMS = [
    (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
    (9, "y = Upsample(x, scales)"),
    (10, 'y = Resize<mode = "linear">(x, scales)'),
    (7, "y = Clip<min = 0.0, max = 3.4028234e38>(x)"),
    (17, 'y = ConvTranspose<auto_pad = "NOTSET", group = 1, pads = [0, 1, 1, 0], strides = [2, 1]>(x, w, b)'),
    *(
        (17, f"y = ConvTranspose<strides = [2, 2], {option}>(x, w, b)")
        for option in ('auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"', "output_shape = [8, 9]")
    ),
    (17, "y = LRN<size = 3, alpha = 0.5>(x)"),
    (17, "y = LpPool<kernel_shape = [2, 3], p = 3, pads = [1, 0, 0, 1]>(x)"),
    (11, "y = Hardmax(x)"),
    (17, "y = MeanVarianceNormalization(x)"),
    (17, "n = IsNaN(x) z = CastLike(zero, x) y = Where(n, z, x)"),
    (17, "s = SplitToSequence<axis = 2>(x) t = SequenceErase(s, zero) u = SequenceInsert(t, x) "
     "y = ConcatFromSequence<axis = 2>(u)"),
    (17, "y = If<then_branch = a () => (float[] p) { p = Neg(x) }, "
     "else_branch = b () => (float[] q) { q = Round(x) }>(yes)"),
    (17, "y = Loop<body = step (int64 i, bool go, float[] a) => (bool on, float[] next) { on = Less(i, two) "
     "f = Cast<to = 1>(i) t = Mul(a, f) next = Add(t, x) }>(nine, yes, x)"),
]  # fmt: skip
CONSTANTS = {"scales": [1, 1, 2, 1.5], "w": normal(2, 2, 3, 3), "b": [1.0, 2.0], "zero": 0, "two": 2, "nine": 9}


@pytest.mark.parametrize(("opset", "body"), FORMS)
def test_a_form_of_an_operator(opset, body):
    assert_translates(model_of(body, IMAGE, opset, yes=True, **CONSTANTS))


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "body"), FORMS)
def test_a_form_of_an_operator_builds(opset, body):
    assert_builds(model_of(body, IMAGE, opset, yes=True, **CONSTANTS))


def test_an_operator_that_onnx_defines_by_others_builds():
    assert_builds(model_of("y = CenterCropPad(x, sizes)", (3, 4), 18, sizes=[2, 6]))


def test_an_attribute_may_spell_out_its_default_and_is_named_if_it_does_not():
    def adding(broadcast):
        return OfTensors(read_graph(model_of(f"y = Add<broadcast = {broadcast}>(x, x)", (2,), 6)))

    assert adding(0)(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(rl.CaptureError, match=r"Add \(node 'y'\) with broadcast=1"):
        adding(1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Resize(x, , x)", "depends on the data; make it an initializer"),
        ("r = RandomNormal<shape = [1]>() y = Add(x, r)", r"cannot run on encrypted data.*\n  RandomNormal"),
        ("r = Reshape(w, nine) y = Add(x, r)", r"Reshape \(node 'r'\) is not supported in this form"),
        ('y = MaxPool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER">(x)', "give the node its pads"),
        ("y = SplitToSequence(x)", "is a sequence; return its tensors one by one"),
        (
            "y = Loop<body = step (int64 i, bool go, float[] a) => (bool on, float[] next) { next = Neg(a) "
            "on = Greater(a, next) }>(nine, yes, x)",
            "its end depends on the data",
        ),
    ],
)
def test_a_refusal_names_its_cause(body, message):
    with pytest.raises(rl.CaptureError, match=message):
        OfTensors(read_graph(model_of(body, (1, 1, 1), yes=True, **CONSTANTS)))(torch.ones(1, 1, 1))
