import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import ringloom as rl
from ringloom.support.trees import leaves
from tests.circuit.running import run
from tests.tables.onnx_models import by_onnxruntime
from tests.test_docs import ROOT

NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
net (float[N, 1, 4, 4] x) => (float[N, 2] y)
<float[2, 1, 2, 2] w = {1, -1, 0.5, 0.2, -0.3, 0.8, 0.1, 0.4}, float[2, 2] m = {1, 2, -1, 0.5}> {
    c = Conv<pads = [0, 0, 1, 1]>(x, w)
    t = Tanh(c)
    p = GlobalAveragePool(t)
    f = Flatten(p)
    g = Gemm<transB = 1>(f, m)
    y = Softmax(g)
}"""


def test_a_file_matches_onnxruntime(tmp_path):
    onnx.save(model := onnx.parser.parse_model(NETWORK), tmp_path / "net.onnx")
    samples, x = torch.rand(131, 1, 4, 4, generator=torch.Generator().manual_seed(0)).split([128, 3])
    circuit = rl.build(tmp_path / "net.onnx", samples[:1], calibration=samples, security=None)
    assert np.allclose(run(circuit, x), by_onnxruntime(model, x)[0], atol=1e-3)


def test_a_group_norm_is_compared_with_its_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[N, 4, 3] x) => (float[N, 4, 3] y) <float[4] s = {1, -1, 0.5, 2}, float[4] b = {0, 1, 2, 3}> {
            n = Neg(x)
            y = GroupNormalization<num_groups = 2>(n, s, b)
        }""")
    samples, x = torch.randn(131, 4, 3, generator=torch.Generator().manual_seed(0)).split([128, 3])
    circuit = rl.build(model, samples[:1], calibration=samples, tolerance=1e-2, security=None)
    expected = torch.nn.functional.group_norm(-x, 2, torch.tensor([1, -1, 0.5, 2]), torch.arange(4.0))
    assert torch.allclose(circuit.simulate(x), expected, atol=0.05)


def test_unsupported_nodes_are_all_named_at_once():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (int64[1, K] y) { u = Unique(x) y = NonZero(u) }'
    with pytest.raises(rl.CaptureError, match=r"Unique.*\n.*NonZero"):
        rl.build(onnx.parser.parse_model(text), torch.zeros(3), ranges=(0, 1))


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"not a model")
    with pytest.raises(rl.FormatError, match="no ONNX model"):
        rl.build(tmp_path / "net.onnx", torch.zeros(3), ranges=(0, 1))


def verdict(case):
    """The first input is encrypted, and the others become constants. onnxruntime judges, if it runs the case."""
    model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    arrays = all(
        isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.size for x in [*inputs, *expected]
    )
    if not inputs or not arrays or not all(np.isfinite(x).all() for x in [inputs[0], *expected]):
        return "not finite numbers"
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    with suppress(Exception):
        expected = by_onnxruntime(model, inputs[0])
    try:
        x = torch.from_numpy(np.array(inputs[0]))
        circuit = rl.build(model, x, calibration=[(x,)], tolerance=1e-2, security=None)
    except rl.RingloomError:
        return "refused"
    try:
        results = leaves(circuit.simulate(x))
    except rl.DecryptionError:
        return "stopped"
    for found, wanted in zip(results, expected, strict=True):
        error = np.abs(found.double().numpy() - wanted).max() if found.shape == wanted.shape else np.inf
        if not error <= 2e-2 * (np.abs(wanted.astype(float)).max() or 1):
            return "wrong"
    return "right"


@pytest.mark.slow
def test_each_node_test_of_onnx_is_right_or_refused():
    with warnings.catch_warnings(action="ignore"):
        verdicts = {case.name: verdict(case) for case in collect_testcases() if "expanded" not in case.name}
    assert [name for name, found in verdicts.items() if found == "wrong"] == []
    claim = "{right:,} are right, {refused:,} are refused at build, the guard stops {stopped:,}"
    assert claim.format_map(Counter(verdicts.values())) in (ROOT / "docs" / "tables.md").read_text()
