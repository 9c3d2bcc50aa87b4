import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.ir import get_attribute
from ringloom.ir.dialects.core import literal_of
from ringloom.ir.locations import source_of
from tests.ir.programs import CONFIG, main, names, secret_and_keys, toy_workspace

SAMPLES = Path(__file__).parents[1] / "ir" / "samples"
X, Y, W = torch.rand(3, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
ONE = {"x": jit.encrypted()}
GENERATOR = np.random.default_rng(0)


def running_sum(x):
    total = x
    for shift in (1, 2):
        total += torch.roll(x, shift, -1)
    return total


def decrypt(result):
    return secret_and_keys()[0].decrypt(result)


def lower_and_run(captured, *arguments, passes=(), **entries):
    lowered = jit.PassPipeline(passes).then(*jit.default_pipeline().passes).run(captured.program, captured.workspace)
    lowered.workspace.update(toy_workspace(**entries))
    return lowered.program.run(*arguments, workspace=lowered.workspace)


def assert_close(result, wanted):
    torch.testing.assert_close(decrypt(result)[..., : wanted.shape[-1]], wanted.detach().double(), rtol=0, atol=1e-6)


def test_the_module_records_the_capture():
    def scaled(x, reach, w, p):
        return x * w + p + reach

    inputs = {"p": jit.plaintext(), "w": jit.message(), "reach": jit.static(2), "x": jit.encrypted(level=1, slots=8)}
    program = jit.trace(scaled, inputs=inputs).program
    attribute = partial(get_attribute, program.module)
    assert (attribute("ringloom.frontend"), attribute("ringloom.program_name")) == ("torch.fx", "scaled")
    assert attribute("ringloom.input_names") == ("x", "w", "p")
    assert attribute("ringloom.output_structure") == '{"kind":"ssa","result":0}'
    specs = json.loads(attribute("ringloom.input_specs"))
    assert attribute("ringloom.input_specs") == json.dumps(specs, sort_keys=True, separators=(",", ":"))
    assert (specs["reach"]["role"], specs["reach"]["static_value"]) == ("static", 2)
    assert specs["x"] == {
        "role": "encrypted",
        "level": 1,
        "scale": None,
        "slots": 8,
        "batch_mode": "none",
        "static_value": None,
    }
    arguments = program.function().args
    assert [ir.value_role(argument) for argument in arguments] == ["encrypted", "message", "plaintext"]
    assert [json.loads(ir.state_of(argument)["input_spec"]) for argument in arguments] == [specs[n] for n in "xwp"]
    constant = next(op for op in program.walk() if op.name == "ringloom.constant")
    assert (literal_of(constant), ir.state_of(constant.result)["role"]) == (2, "static")


FUNCTIONS = {
    "operators": lambda x, y, w: (x + y) * (x - w) - (w - y) * -x,
    "numbers": lambda x, y, w: 1 - (2 * x - 0.5) / 4 + (0.25 + y) * 3,
    "functions": lambda x, y, w: torch.add(torch.mul(w, x), torch.neg(torch.sub(y, other=x))) + torch.square(y),
    "methods": lambda x, y, w: x.mul(y).add(w).neg().sub(y.square()).div(w + 1),
    "powers": lambda x, y, w: x**7 + y.pow(2) + x**1 * 0.5,
    "rolls": lambda x, y, w: torch.roll(x, 3) + y.roll(shifts=(-2,), dims=(0,)) * torch.roll(w, 1, -1),
    "public work": lambda x, y, w: x * torch.sigmoid(w[[3]] - w.flip(0)).to(torch.float64) + w[2:5].sum() / w.shape[-1],
    "a mask": lambda x, y, w: x * (w > 0.5),
    "different depths": lambda x, y, w: (x + y) * y * y * y + x * w + x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_captured_function_matches_torch_under_encryption(name):
    captured = jit.trace(FUNCTIONS[name], inputs={**ONE, "y": jit.encrypted(), "w": jit.message()})
    assert torch.equal(captured.reference(X, w=W, y=Y), FUNCTIONS[name](X, Y, W))
    assert_close(lower_and_run(captured, X, Y, W), FUNCTIONS[name](X, Y, W))
    optimisations = fc.default_optimization_pipeline().passes
    assert_close(lower_and_run(captured, X, Y, W, passes=optimisations), FUNCTIONS[name](X, Y, W))


@pytest.mark.parametrize(("slots", "shift"), [(5, 2), (5, -1), (7, 14), (1, 1), (16, 3), (15, 20)])
def test_a_roll_wraps_at_the_inputs_own_slots(slots, shift):
    captured = jit.trace(
        lambda x: torch.roll(x + 1, shift, -1), inputs={"x": jit.encrypted(slots=slots, batch_mode="any")}
    )
    batch = torch.stack([X, Y])[:, :slots]
    assert_close(lower_and_run(captured, batch), captured.reference(batch))


def test_a_roll_across_a_batch_stays_a_call():
    for roll in (lambda x: torch.roll(x, 1), lambda x: torch.roll(x, 1, 0)):
        assert "torch.call" in names(jit.trace(roll, inputs={"x": jit.encrypted(batch_mode="any")}).program)


def test_a_roll_without_an_axis_never_meets_a_public_matrix():
    inputs, matrix = {**ONE, "w": jit.message()}, torch.stack([W, Y])
    captured = jit.trace(lambda x, w: torch.roll(x * (w + 1), 1), inputs=inputs)
    assert_close(lower_and_run(captured, X, W), torch.roll(X * (W + 1), 1))
    with pytest.raises(rl.InputError, match="dims=-1"):
        lower_and_run(captured, X, matrix)
    for widen in (lambda w: w * matrix, lambda w: torch.stack([w, w]), lambda w: w[:, None]):
        program = jit.trace(lambda x, w, widen=widen: torch.roll(x * widen(w), 1), inputs=inputs).program
        assert "ringloom.semantic.roll" not in names(program)


def test_static_values_specialise_python_control_flow():
    def f(x, rounds, flip=True, /, *, mode):
        for _ in range(rounds):
            x = x + x
        return -x if flip and mode == "down" else x

    captured = jit.trace(f, inputs={**ONE, "rounds": jit.static(3), "mode": jit.static("down")})
    assert len(captured.program.function().args) == 1
    assert_close(lower_and_run(captured, X), -8 * X)
    assert torch.equal(captured.reference(X), -8 * X)


def test_results_keep_their_structure():
    captured = jit.trace(lambda x: {"a": [x, (-x, None)], 3: ("text", 2.5, x)}, inputs=ONE)
    result = lower_and_run(captured, X)
    assert (type(result["a"]), result["a"][1][1:], result[3][:2]) == (list, (None,), ("text", 2.5))
    assert_close(result["a"][1][0], -X)
    assert_close(result[3][2], X)


def test_captured_tensors_are_live_bindings_and_the_module_is_untouched():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(W.clone())
            self.register_buffer("shift", Y.clone())

        def forward(self, x):
            return x * (self.weight * 2) + self.shift + outside

    outside, model = X.clone(), Model()
    attributes = set(vars(model))
    compilation = fc.capture(model, inputs=ONE)
    assert set(vars(model)) == attributes
    assert {id(tensor) for tensor in compilation.material_bindings.values()} == {
        id(model.weight),
        id(model.shift),
        id(outside),
    }
    assert f"{W[0].item():.3f}"[:4] not in compilation.program.to_text()
    captured = jit.trace(model, inputs=ONE)
    outside += 1
    model.weight.data *= -1
    assert_close(lower_and_run(captured, X), model(X))


@pytest.mark.parametrize(("scale", "depth"), [(None, 1), (1, 0)])
def test_a_callers_plaintext_is_rescaled_unless_its_scale_is_one(scale, depth):
    captured = jit.trace(lambda x, p, q: q - x * p, inputs={**ONE, "p": jit.plaintext(), "q": jit.plaintext()})
    engine = rl.CkksEngine(CONFIG)
    result = lower_and_run(captured, X, engine.encode(3, scale=scale), engine.encode(W))
    assert result.depth == depth
    assert_close(result, W - 3 * X)


def test_other_calls_are_preserved_with_their_kind_target_and_arguments():
    model = torch.nn.Sequential(torch.nn.Tanh())
    model.forward = lambda x: torch.cumsum(model[0](x).relu()[..., 1:5:2], dim=-1, dtype=torch.float32)
    calls = [op for op in jit.trace(model, inputs=ONE).program.walk() if op.name == "torch.call"]
    found = [(op.get("ringloom.call.kind"), op.get("ringloom.call.target")) for op in calls]
    assert found == [
        ("module", "0"),
        ("method", "relu"),
        ("function", "_operator.getitem"),
        ("function", "torch.cumsum"),
    ]
    seen = []
    handlers = {target: lambda *args, **kwargs: seen.append((args[1:], kwargs)) for _, target in found}
    lower_and_run(jit.trace(model, inputs=ONE), X, torch_handlers=handlers)
    assert seen[2:] == [(((..., slice(1, 5, 2)),), {}), ((), {"dim": -1, "dtype": torch.float32})]


@pytest.mark.parametrize(
    "value", [None, True, -3, 2**80, 0.1, "é", 1 - 2j, ..., torch.int8, torch.device("cpu"), torch.strided], ids=repr
)
def test_literals_survive_text(value):
    program = main("() -> !m", '%a = "x.y"() : () -> !m\nfunc.return %a : !m')
    op = program.function().body.block.first_op
    op.results[0].replace_all_uses_with(ir.Builder.before(op).constant(value, op.results[0].type))
    op.detach()
    result = jit.parse(program.to_text()).run()
    assert (result, type(result)) == (value, type(value))


def test_each_operation_knows_its_source_line_after_lowering():
    def f(x):
        square = x * x
        return torch.roll(square, 1)

    program = jit.default_pipeline().run(jit.trace(f, inputs=ONE).program).program
    lines = {op.name.rpartition(".")[2]: source_of(op).line - f.__code__.co_firstlineno for op in program.walk()}
    assert [lines[name] for name in ("multiply", "relinearize", "rescale", "rotate")] == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, ONE, r"test_trace.py:\d+: Python cannot branch"),
        (lambda x: sum(x), ONE, r"test_trace.py:\d+: Python cannot iterate"),
        (lambda x: x * float(x), ONE, r"test_trace.py:\d+: tracing failed with TypeError"),
        (lambda x: x * float("nan"), ONE, r"test_trace.py:\d+: .*not finite"),
        (lambda x: x / 0, ONE, "divides by zero"),
        (lambda x, y: x, ONE, "y is not declared"),
        (lambda x: x, {**ONE, "z": 3}, "z is no parameter; z has no role"),
        (lambda x, y: x + y, {**ONE, "y": jit.encrypted(slots=4)}, "different slots"),
        (lambda x: x * W, {"x": jit.encrypted(slots=1)}, "slots=1 does not broadcast"),
        (lambda x: x + torch.rand(16), ONE, r"test_trace.py:\d+: The function draws"),
        (lambda x: x + np.random.rand(16), ONE, "The function draws"),
        (lambda x: x + random.gauss(), ONE, "The function draws"),
        (lambda x: x + GENERATOR.normal(), ONE, "The function draws"),
        (running_sum, ONE, r"test_trace.py:\d+: this changes a tensor in place"),
        (lambda x: x, [jit.encrypted()], "a role by name"),
        (torch.square, ONE, "no parameters to capture"),
    ],
)
def test_what_cannot_be_captured_is_named(function, inputs, message):
    with pytest.raises(rl.CaptureError, match=message):
        jit.trace(function, inputs=inputs)


@pytest.mark.parametrize("options", [{"level": -1}, {"scale": 0.5}, {"slots": 0}, {"batch_mode": "all"}], ids=str)
def test_a_wrong_declaration_is_refused(options):
    with pytest.raises(rl.InputError, match=next(iter(options))):
        jit.encrypted(**options)


def test_a_tensor_is_no_static_value():
    with pytest.raises(rl.InputError, match="message"):
        jit.static(X)


def test_a_sum_of_products_pays_for_one_rescale_and_one_relinearization():
    def f(x, y, w):
        return 0.5 + sum(x.roll(k) * y for k in range(4)) - x * w + y - x * x * y

    captured = jit.trace(f, inputs={**ONE, "y": jit.encrypted(), "w": jit.message()})
    lowered = names(jit.default_pipeline().run(captured.program).program)
    # The second of each belongs to x·x, which is a factor and no term.
    assert (lowered.count("ckks.rescale"), lowered.count("ckks.relinearize")) == (2, 2)
    assert_close(lower_and_run(captured, X, Y, W), f(X, Y, W))


def test_eight_factors_take_three_levels():
    captured = jit.trace(lambda x: x * x * x * x * x * x * x * x, inputs=ONE)
    result = lower_and_run(captured, X, passes=fc.default_optimization_pipeline().passes)
    assert result.depth == 3
    assert_close(result, X**8)


def test_fhelium_text_runs_before_and_after_its_lowering():
    captured, lowered = (jit.load(SAMPLES / f"fhelium_{stage}.mlir") for stage in ("captured", "lowered"))
    for program in (captured, lowered):
        assert "fhelium." not in program.to_text()
        assert jit.parse(program.to_text()).to_text() == program.to_text()
    result = jit.default_pipeline().run(captured).program.run(X, gain=W, workspace=toy_workspace())
    assert_close(result["rest"][0], 0.75 - X.roll(-3) * W.flip(0))
    assert_close(result["mixed"], (0.75 - X.roll(-3) * W.flip(0)) * X.roll(-3))
    for program in (lowered, jit.default_pipeline().run(lowered).program):
        result = program.run(X, W, workspace=toy_workspace())
        assert result.depth == 2
        assert_close(result, X * W * X.roll(2) - 2)


def test_an_update_in_place_of_a_value_with_one_name():
    def f(x):
        total = x * 2
        total += x
        total *= x
        return total

    assert_close(lower_and_run(jit.trace(f, inputs=ONE), X), f(X))


def test_numpy_constants():
    def f(x, shift):
        return W.numpy() * torch.roll(x, shift, -1) + x * np.float32(0.5)

    captured = jit.trace(f, inputs={**ONE, "shift": jit.static(np.int64(1))})
    assert_close(lower_and_run(captured, X), W * X.roll(1) + X / 2)


def test_one_slot_takes_only_one_public_value():
    captured = jit.trace(lambda x, w: x * (w + 1), inputs={"x": jit.encrypted(slots=1), "w": jit.message()})
    assert_close(lower_and_run(captured, X[:1], W[:1]), X[:1] * (W[:1] + 1))
    with pytest.raises(rl.InputError, match="slots=1 does not broadcast"):
        lower_and_run(captured, X[:1], W)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda program: program.to_svg(entry="other"), "no function @other. It has: @main"),
        (lambda program: program.to_svg(config=14), "must be a CkksConfig"),
        (lambda program: program.run(X, workspace=CONFIG), "A workspace is a mapping"),
        (lambda program: program.save(3), "A path is the name of a file"),
        (lambda program: jit.check_readiness(fc.Compilation(program)), "Expected a Program"),
        (lambda program: jit.parse(program.to_text().encode()), "Program text is a string"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(rl.InputError, match=message):
        call(jit.trace(lambda x: -x, inputs=ONE).program)


def test_a_program_is_not_saved_over_a_secret_key(tmp_path):
    secret = secret_and_keys()[0]
    secret.save(tmp_path / "me")
    with pytest.raises(rl.InputError, match="holds a secret key"):
        jit.trace(lambda x: -x, inputs=ONE).program.save(tmp_path / "me")
    assert rl.load(tmp_path / "me").key_id == secret.key_id
