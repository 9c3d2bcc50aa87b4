"""Makes small ONNX models, and holds their translations and circuits to onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import torch

import ringloom as rl
from ringloom.compile.frontends.onnx.models import OfTensors, read_graph
from ringloom.support.trees import leaves


def model_of(body, shape, opset=17, outputs="y", dtype="float", **constants):
    """A model from its nodes in ONNX's text form. Its input is `x`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} g ({dtype}{list(shape)} x) => () {{ {body} }}")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype("f4") if array.dtype == "f8" and dtype == "float" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def samples_for(model, count):
    (value,) = read_graph(model).inputs
    shape = [size.dim_value for size in value.type.tensor_type.shape.dim]
    return normal(count, *shape).astype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def by_onnxruntime(model, x):
    """The results for the first input."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {model.graph.input[0].name: np.asarray(x)})


def assert_translates(model, x=None):
    """The translation, in plain PyTorch, gives what onnxruntime does."""
    x = samples_for(model, 1)[0] if x is None else x
    module = OfTensors(read_graph(model))
    results = leaves(module(torch.from_numpy(x)))
    for found, labels, wanted in zip(results, module.labels, by_onnxruntime(model, x), strict=True):
        if labels:
            assert np.array(labels)[found].tolist() == wanted.tolist()
        else:
            torch.testing.assert_close(found, torch.from_numpy(wanted), rtol=1e-4, atol=1e-5)


def assert_builds(model, samples=None, judge=None, tolerance=1e-2):
    """The circuit, in simulation, gives on a sample what onnxruntime does."""
    samples = torch.from_numpy(samples_for(model, 32) if samples is None else samples)
    calibration = [(x,) for x in samples]
    circuit = rl.build(model, samples[0], calibration=calibration, tolerance=tolerance, security=None)
    expected = [by_onnxruntime(judge or model, x) for x in samples]
    for at, found in enumerate(leaves(circuit.simulate(samples[0]))):
        largest = max(np.abs(each[at].astype(float)).max() for each in expected)
        assert found.shape == expected[0][at].shape
        assert np.abs(found.double().numpy() - expected[0][at]).max() <= tolerance * largest
