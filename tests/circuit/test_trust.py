"""A circuit is held to the user's own function: at every stage, on every sample, and with an honest error."""

import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir
from ringloom.compile.frontends.model.rules.table import RULES
from ringloom.compile.ops.polynomial import Polynomial
from ringloom.compile.planning.emit import ProgramWriter
from ringloom.ir.dialects import ckks, logical, semantic
from ringloom.support import progress
from tests.circuit.running import assert_within, run

STAGES = fc.default_circuit_pipeline().names


def network():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3), nn.Softmax(-1)).eval()


def negate_result(program):
    """At whatever level the program is."""
    end = program.function().body.block.last_op
    facts = ir.state_of(end.operands[0])
    kind = ckks.Negate if "depth" in facts else logical.Negate if "layout" in facts else semantic.Negate
    end.operands[0] = ir.Builder.before(end).emit(kind, end.operands[0], type=end.operands[0].type)


@dataclass(frozen=True)
class Edit:
    edit: object
    name: str = "my-pass"

    def run(self, compilation):
        self.edit(compilation.program)
        return fc.PassResult.unchanged(compilation.program)


def build(function=None, pipeline=None, samples=None):
    samples = torch.randn(40, 6) if samples is None else samples
    return rl.build(function or network(), samples[:1], calibration=samples, security=None, pipeline=pipeline)


@pytest.mark.parametrize("stage", STAGES)
def test_a_wrong_pass_after_any_stage_is_named(stage):
    with pytest.raises(rl.PlanningError, match="departs from the function after the pass 'my-pass'"):
        build(pipeline=fc.default_circuit_pipeline().after(stage, Edit(negate_result)))


@pytest.mark.parametrize("stage", STAGES)
def test_a_right_pass_after_any_stage_is_taken(stage):
    model, twice = network(), (Edit(lambda program: [negate_result(program) for _ in range(2)]),)
    x = torch.randn(1, 6) / 2
    assert_within(run(build(model, fc.default_circuit_pipeline().after(stage, *twice)), x), model(x).detach(), 2e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_a_wrong_rewrite_inside_any_stage_is_named(stage, monkeypatch):
    kind = type(fc.default_circuit_pipeline().passes[STAGES.index(stage)])
    original = kind.run

    def wrongly(self, compilation):
        result = original(self, compilation)
        negate_result(result.program)
        return result

    monkeypatch.setattr(kind, "run", wrongly)
    with pytest.raises(rl.PlanningError, match=f"departs from the function after the pass '{stage}'"):
        build()


def test_a_pass_that_drops_a_function_is_named():
    def drop_functions(program):
        for op in [op for op in program.walk() if op.name == "ringloom.semantic.function"]:
            op.results[0].replace_all_uses_with(op.operands[0])

    with pytest.raises(rl.PlanningError, match="'my-pass'"):
        build(pipeline=fc.default_circuit_pipeline().before("expand-softmax", Edit(drop_functions)))


def test_a_wrong_recipe_or_expansion_is_caught(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Polynomial, "lower", lambda self, recipe, router, xs: [recipe.multiply(x, x) for x in xs])
        with pytest.raises(rl.PlanningError, match=r"departs .* 'assign-levels'"):
            build()
    rotate = ProgramWriter.rotate
    monkeypatch.setattr(ProgramWriter, "rotate", lambda self, x, shift: rotate(self, x, 1))
    with pytest.raises(rl.PlanningError, match=r"departs .* 'assign-levels'"):
        build(lambda x: (x * x).sum(1))


def test_a_wrong_rule_is_named_with_its_layer(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", RULES["sigmoid"]._replace(function=lambda call, x: x.apply("sigmoid")))
    with pytest.raises(rl.PlanningError, match=r"first call that departs is aten\.tanh.* 1\.Tanh"):
        build()


def test_a_function_that_hides_something_from_the_trace_is_refused():
    counter = iter(range(1, 10**6))
    with pytest.raises(rl.PlanningError, match="besides its tensors"):
        build(lambda x: x * next(counter))


def test_a_pass_that_is_wrong_on_one_sample_in_thousands_is_named():
    samples = torch.rand(3000, 6)
    samples[1777, 2] = -0.5

    def drop_functions(program):
        (op,) = (op for op in program.walk() if op.name == "ringloom.semantic.function")
        op.results[0].replace_all_uses_with(op.operands[0])

    with pytest.raises(rl.PlanningError, match=r"'my-pass'.* on sample 1777"):
        build(torch.relu, fc.default_circuit_pipeline().before("expand-softmax", Edit(drop_functions)), samples)


def test_the_one_large_sample_among_many_wide_ones_sets_the_range():
    samples = torch.rand(1501, 1, 4096) * 0.1
    samples[1234] *= 40
    circuit = rl.build(lambda x: torch.tanh(x.mean(1) * 2), samples[0], calibration=samples, security=None)
    assert circuit.report().samples == 1501
    assert_within(run(circuit, samples[1234] * 0.99), torch.tanh(samples[1234].mean(1) * 1.98))


ROWS = torch.rand(50, 6)


@pytest.mark.parametrize(
    ("rows", "calibration", "count"),
    [(1, ROWS, 50), (8, ROWS, 50), (8, DataLoader(ROWS, batch_size=8), 50), (5, list(ROWS.split(5)), 10)],
)
def test_the_report_counts_samples_as_the_user_does(rows, calibration, count):
    report = rl.build(lambda x: x * x, ROWS[:rows], calibration=calibration, security=None).report()
    assert report.samples == count
    assert f"against the function on {count} inputs" in str(report)


def test_a_long_loader_is_read_whole_and_an_endless_one_says_where_it_stopped():
    rows = torch.rand(12_000, 2)
    options = {"example": rows[:500], "security": None}
    assert rl.build(lambda x: x * x, calibration=DataLoader(rows, batch_size=500), **options).report().samples == 12_000
    endless = iter(lambda: torch.rand(1, 2), None)
    notes = rl.build(lambda x: x.sum(), torch.rand(1, 2), calibration=endless, security=None).report().notes
    assert any("only its first 10,000 inputs" in note for note in notes)


def test_the_report_counts_the_samples_in_a_gap():
    x = torch.linspace(-1, 1, 40).double()[:, None].repeat(1, 2)
    x[[3, 17, 18], 1] = torch.tensor([1e-5, 2e-5, 0]).double()
    x[:, 1] += x[:, 0]
    report = rl.build(lambda x: (x[:, 1] - x[:, 0] > 0).double(), x[:8], calibration=x, security=None).report()
    assert any(note.startswith("2 samples lie in a comparison's gap") for note in report.notes)


def boosted_trees(table, count=20):
    """Of depth 3, with thresholds between two neighbouring values as a library puts them."""
    feature = torch.randint(table.shape[1], (count, 7))
    ordered, place = table.sort(0).values, torch.randint(20, len(table) - 20, (count, 7))
    threshold, leaves = (ordered[place, feature] + ordered[place + 1, feature]) / 2, torch.randn(count, 8) / 2

    def predict(x):
        left = (x[:, feature.flatten()] < threshold.flatten()).to(x.dtype).unflatten(1, (count, 7))
        reach = torch.stack([left[..., 0], 1 - left[..., 0]], -1)
        for nodes in (left[..., 1:3], left[..., 3:]):
            reach = torch.stack([reach * nodes, reach * (1 - nodes)], -1).flatten(-2)
        return (reach * leaves).sum((1, 2))

    return predict


@pytest.mark.parametrize("trees", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_trees_on_a_real_table_are_within_the_reported_error(trees):
    from sklearn.datasets import load_breast_cancer

    table = torch.from_numpy(load_breast_cancer().data)
    predict, rows = boosted_trees(table, trees), 171 if trees == 20 else 16
    circuit = rl.build(predict, table[:rows], calibration=table[171:], tolerance=1e-5, security=None)
    unseen, errors = table[:171].clamp(*circuit.interface.ranges[0])[:rows], circuit.report().errors
    # A row in a gap shows in the simulation without noise too.
    decided = (circuit.simulate(unseen, noise=False) - predict(unseen)).abs() <= errors[0]
    assert decided.float().mean() > 0.9
    assert (run(circuit, unseen) - predict(unseen))[decided].abs().max() <= errors[0] <= circuit.report().allowed[0]


CORNERS = {
    "reciprocal": (lambda x: 1 / (x.mean() + 1e-3), torch.zeros(16), {"ranges": (0, 1)}),
    "product": (lambda x: x.prod(), torch.ones(32), {"ranges": (-1, 1), "atol": 1e-2}),
    "power": (lambda x: x.sum() ** 4, torch.ones(64), {"ranges": (-1, 1)}),
    "alternating": (
        lambda x: (x @ torch.tensor([1.0, -1, -1, 1] * 12).double()) ** 4,
        torch.tensor([1.0, -1, -1, 1] * 12),
        {"ranges": (-1, 1)},
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_the_reported_error_holds_at_the_corners(name):
    function, corner, options = CORNERS[name]
    circuit = rl.build(function, corner.double(), security=None, **options)
    report = circuit.report()
    worst = max((run(circuit, corner.double()) - function(corner.double())).abs() for _ in range(4))
    assert worst <= report.errors[0] <= report.allowed[0]


def test_the_report_says_where_given_parameters_miss_the_corners():
    function, corner, options = CORNERS["power"]
    circuit = rl.build(function, corner.double(), config=rl.CkksConfig(8, 3, 28, None, first_bits=54), **options)
    report = circuit.report()
    assert report.allowed[0] < report.errors[0] >= (run(circuit, corner.double()) - 64**4).abs()
    assert any("not at the extremes" in note for note in report.notes)


@pytest.mark.parametrize("name", ["reciprocal", "product"])
def test_flooding_covers_the_noise_at_the_corners(name):
    function, corner, options = CORNERS[name]
    circuit = rl.build(function, corner.double(), security=None, shareable=True, **{"atol": 3.0, **options})
    client, (output,) = circuit.new_client(), circuit.interface.outputs
    ((result,),) = circuit.server(client.evaluation_keys)(client.encrypt(corner)).chunks
    noise = client.secret.decrypt(result)[0] - replace(circuit, plan=None).simulate(corner, noise=False) / output.unit
    assert noise.abs() <= output.noise
    assert circuit.interface.floods_enough()


def test_flooding_is_refused_where_noise_has_no_bound():
    with pytest.raises(rl.PlanningError, match=r"cannot hide the noise.*undecided within"):
        rl.build(lambda x: (x > 1 - x.flip(0)).float(), torch.zeros(4), ranges=(0, 1), shareable=True, security=None)


def test_a_coarse_dtype_is_allowed_its_own_rounding():
    model, samples = network().bfloat16(), torch.randn(64, 6).bfloat16()
    circuit = build(model, samples=samples)
    assert (run(circuit, samples[:1]).float() - model(samples[:1]).float()).abs().max() <= circuit.report().errors[0]
    assert circuit.check(samples[:4]).ok


def test_check_compares_with_the_function_while_the_circuit_has_it():
    model, x = nn.Linear(6, 2), torch.randn(1, 6) / 4
    circuit = build(model)
    assert circuit.check(x).ok
    with torch.no_grad():
        model.bias += 1
    assert circuit.check(x).errors[0] == pytest.approx(1, abs=0.01)
    for copy in (pickle.loads(pickle.dumps(circuit)), rl.from_bytes(circuit.to_bytes())):
        assert copy.check(x).ok


def normalised(x):
    centred = x - x.mean(1, keepdim=True)
    return centred * (centred.square().mean(1, keepdim=True) + 0.1).rsqrt()


WEIGHTS, KERNEL = torch.randn(24, 9).double(), torch.randn(3, 2, 3, 3).double()
BOOTSTRAPPING = rl.CkksConfig.for_bootstrapping(9, 14, None, max_depth=4)
SIMULATED = {
    "dense": (lambda x: (x * x) @ WEIGHTS, (40, 24), None),
    "convolution": (lambda x: torch.conv2d(x * x, KERNEL, stride=2).square(), (4, 2, 9, 9), None),
    "polynomial": (lambda x: torch.sin(9 * x), (400,), None),
    "broadcast": (normalised, (20, 13), None),
    "long mean": (lambda x: (x * x).mean(1), (64, 500), None),
    "contraction": (lambda x: x @ x.flip(0).mT, (2, 16, 16), None),
    "diagonals": (lambda x: (x * x) @ (x * x * x), (8, 32, 32), rl.CkksConfig(log_n=11, max_depth=6, security=None)),
    "bootstraps": (lambda x: rl.repeat(9, lambda y: y * x * 0.2 + y * 0.7, x), (400,), BOOTSTRAPPING),
}


@pytest.mark.parametrize("name", SIMULATED)
def test_the_simulation_has_the_noise_of_real_encryption(name):
    function, shape, config = SIMULATED[name]
    *samples, x = torch.rand(17, *shape, dtype=torch.float64) * 2 - 1
    circuit = rl.build(function, x, calibration=samples, ranges=(-1, 1), tolerance=1e-2, security=None, config=config)
    client, clean = circuit.new_client(), circuit.simulate(x, noise=False)
    real = client.decrypt(circuit.server(client.evaluation_keys)(client.encryptor().encrypt(x)))
    measured, modelled = ((y - clean).square().mean().sqrt().item() for y in (real, circuit.simulate(x)))
    assert 0.7 * measured <= modelled <= 3 * measured
    slot_by_slot = replace(circuit, plan=None).simulate(x, noise=False)
    assert (slot_by_slot - clean).abs().max() <= modelled * (8 if config is BOOTSTRAPPING else 0.1)


def test_a_terminal_is_shown_the_stage(monkeypatch):
    shown = []
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(progress._Bar, "_open", lambda bar: lambda: shown.append(bar.description))
    build()
    assert {"Building: capture", *(f"Building: {stage}" for stage in STAGES)} <= set(shown)
