"""Inputs with names: `kwargs=`, and mappings wherever inputs are given."""

from collections import OrderedDict, UserDict

import pytest
import torch
from torch.utils.data import DataLoader

import ringloom as rl
from tests.circuit.running import assert_within

ROWS = {name: torch.rand(40, 3, generator=torch.Generator().manual_seed(at)) + at for at, name in enumerate("abc")}
UNSEEN = {name: rows[:2].flip(1) for name, rows in reversed(ROWS.items())}
ONE = {name: rows[:1] for name, rows in ROWS.items()}


def function(a, b, c=0.0, double=False):
    return OrderedDict(value=a * b - c * (1 + double), cache=object(), first=a)


def build(**options):
    return rl.build(function, **{"kwargs": ONE, "calibration": ROWS, "security": None, **options})


@pytest.fixture(scope="module")
def circuit():
    shuffled = UserDict(reversed(ROWS.items()))
    return build(kwargs=UserDict(ONE, double=True), calibration=shuffled, public=["b"], ranges={"c": (2, 3)})


def test_mappings_serve_in_any_order_and_after_loading(circuit, tmp_path):
    circuit.save(tmp_path / "circuit")
    circuit, expected = rl.load(tmp_path / "circuit"), function(**UNSEEN, double=True)["value"]
    assert [(x.name, x.public) for x in circuit.interface.inputs] == [("a", False), ("b", True), ("c", False)]
    assert [float(bound) for bound in circuit.interface.ranges[2]] == [2, 3]
    client = circuit.new_client()
    server, b = circuit.server(client.evaluation_keys), UNSEEN["b"]
    apart = {name: client.encrypt(UNSEEN[name], input=name) for name in "ca"}
    for given in [(client.encrypt(UserDict(UNSEEN)), {"b": b}), (client.encrypt(UNSEEN), b), ({"b": b, **apart},)]:
        result = client.decrypt(server(*given))
        assert type(result) is dict
        assert list(result) == ["value", "first"]
        assert_within(result["value"], expected)
    assert_within(circuit.simulate(UNSEEN)["value"], expected)
    assert circuit.check(UNSEEN).ok


def test_the_report_names_what_the_result_leaves_out(circuit):
    assert "leaves out 'cache'" in str(circuit.report())
    assert circuit.check(UNSEEN).ok


def test_positional_and_named_inputs_mix():
    rest = {name: ROWS[name] for name in "cb"}
    loader = DataLoader([(ROWS["a"][at], {name: rows[at] for name, rows in rest.items()}) for at in range(40)], 16)
    for calibration in ((ROWS["a"], rest), loader):
        circuit = build(example=ONE["a"], kwargs={name: ONE[name] for name in "bc"}, calibration=calibration)
        assert circuit.report().samples == 40
        result = circuit.simulate(UNSEEN["a"], {name: UNSEEN[name] for name in "cb"})
        assert_within(result["value"], function(**UNSEEN)["value"])


def test_an_exported_program_takes_its_keywords_by_name():
    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - b

    exported = torch.export.export(Difference(), (), {"a": ONE["a"], "b": ONE["b"]})
    circuit = rl.build(exported, kwargs={"b": ONE["b"], "a": ONE["a"]}, ranges=(0, 2), security=None)
    assert_within(circuit.simulate({"a": ONE["a"], "b": ONE["b"]}), ONE["a"] - ONE["b"], 1e-2)


def test_results_have_names_in_feedback_and_atol():
    options = {"ranges": (0, 1), "feedback": {"next": "x"}, "steps": 1, "atol": {"next": 1e-2}, "security": None}
    circuit = rl.build(lambda y, x: {"same": y, "next": x / 2}, kwargs={"y": ONE["a"], "x": ONE["a"]}, **options)
    assert [output.feeds for output in circuit.interface.outputs] == [None, 1]
    assert circuit.report().allowed[1] == 1e-2


def test_a_kept_interface_fixes_the_order_of_the_names():
    earlier = build().interface
    assert build(kwargs=dict(reversed(ONE.items())), interface=earlier).interface.identity == earlier.identity
    with pytest.raises(rl.PlanningError, match="names of inputs"):
        build(example=tuple(ONE.values()), kwargs=None, calibration=tuple(ROWS.values()), interface=earlier)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public": ["d"]}, r"public names the input 'd'.*\['a', 'b', 'c'\]"),
        ({"ranges": {"a": (0, 1), 0: (0, 1)}}, "both by its name and by its position"),
        ({"calibration": {**ROWS, "labels": ROWS["a"]}}, "calibration entry 0 names the input 'labels'"),
        ({"calibration": {"a": ROWS["a"]}}, "calibration entry 0 lacks the inputs b, c"),
        ({"kwargs": {"a": [[1, 2]]}}, r"kwargs\['a'\] must be a tensor.*return_tensors"),
        ({"kwargs": [ONE]}, "kwargs must be a mapping"),
        ({"example": UserDict(ONE), "kwargs": None}, "pass it as kwargs="),
    ],
)
def test_mistakes_in_a_build_are_named(options, message):
    with pytest.raises(rl.InputError, match=message):
        build(**options)


def test_mistakes_in_a_call_are_named(circuit):
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    for call, message in [
        (lambda: client.encrypt({"a": ONE["a"]}), "lacks the input c"),
        (lambda: client.encrypt({**ONE, "d": ONE["a"]}), "names the input 'd'"),
        (lambda: client.encrypt({**ONE, "c": ONE["c"] * 9}), "Input c: .* outside"),
        (lambda: client.encrypt(ONE, input="b"), "Input 'b' is public"),
        (lambda: circuit.simulate(ONE["a"], ONE), "Give each once"),
        (lambda: server(client.encrypt(ONE)), "lacks the input b"),
        (lambda: server(client.encrypt(ONE), ONE), "Input a has to come from client.encrypt"),
    ]:
        with pytest.raises(rl.InputError, match=message):
            call()
