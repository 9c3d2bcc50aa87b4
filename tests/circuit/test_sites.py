"""What the planner chooses for each bootstrap, and that the guard survives every choice."""

import math
from dataclasses import dataclass

import pytest
import torch

import ringloom as rl
from examples import custom_bootstrap
from ringloom import compile as fc
from ringloom import ir
from ringloom.compile.analysis.measuring import heed_samples
from ringloom.compile.planning.assignment import Profile
from ringloom.compile.planning.noise import TAIL
from ringloom.compile.planning.plan import NOISE
from ringloom.compile.planning.problem import Problem
from ringloom.compile.tensor import records
from ringloom.compile.tensor.values import facts_of
from tests.circuit.running import assert_within, run

Bootstrap = ir.create_ir_context().get_op("ringloom.logical.bootstrap")
CONFIG = rl.CkksConfig.for_bootstrapping(6, security=None, max_depth=11)


@dataclass(frozen=True)
class RestoreProducts(fc.RewritePass):
    """Bootstraps the operand of each polynomial, or if there is none each product with the first input."""

    name = "restore-products"
    variant: dict

    def apply(self, compilation, rewriter):
        ops = list(compilation.program.walk())
        polynomials = [op.operands[0] for op in ops if op.name.endswith("polynomial")]
        first = compilation.program.function().args[0]
        products = [op.results[0] for op in ops if op.name.endswith("multiply") and first in op.operands]
        for x in polynomials or products:
            uses, restored = list(x.uses), ir.Builder.after(x).emit(Bootstrap, x, type=x.type, **self.variant)
            for use in uses:
                use.operation.operands[use.index] = restored
            rewriter.changed()


def bootstraps(circuit):
    return [op for op in circuit.program.walk() if op.name == "ringloom.ckks.bootstrap"]


def linear(x, y):
    return x * y + 0.25


def curved(x, y):
    return torch.tanh(x * y)


def two_tensors(x, y):
    return x * y + x * y.flip(1)


def build_with(function, variant, size=4):
    torch.manual_seed(0)
    x, y = torch.rand(2, 300, size, dtype=torch.float64) * 2 - 1
    pipeline = fc.default_circuit_pipeline().after("pack", RestoreProducts(variant))
    options = {"ranges": {0: (-1e4, 1e4), 1: (-1, 1)}, "config": CONFIG, "pipeline": pipeline, "tolerance": 1e-2}
    return rl.build(function, (x[:1], y[:1]), calibration=(x, y), **options)


VARIANTS = {
    "none": (linear, {"correction": "none", "ratio": 7.0}),
    "cubic": (linear, {"correction": "cubic", "ratio": 4.5}),
    "later": (curved, {"correction": "later", "ratio": 3.5}),
    "no small keys": (linear, {"to_slots": (2, 2, 1), "ratio": 8.0}),
    "one stage down": (curved, {"to_coefficients": (5,), "ratio": 5.0}),
    "shared": (two_tensors, {"correction": "cubic", "ratio": 5.0}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_one_element_pushed_to_a_thousand_times_its_bound_is_right_or_flagged(name):
    function, variant = VARIANTS[name]
    circuit = build_with(function, variant)
    (op,) = bootstraps(circuit)
    assert len(op.operands) == 1 + (name == "shared")
    assert {field: ir.get_attribute(op, field) for field in variant} == variant
    # Each row is a call of its own, so that one that wraps costs no other.
    factors = 1.02 ** torch.arange(-30, 380, dtype=torch.float64)
    x, y = torch.full((len(factors), 4), 0.3, dtype=torch.float64), torch.ones(len(factors), 4, dtype=torch.float64)
    x[:, 2] = factors * (-1) ** torch.arange(len(factors))
    client = circuit.new_client()
    result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x, y)), invalid="nan")
    flagged = result.isnan().all(1)
    assert (result - function(x, y))[~flagged].abs().max() <= circuit.report().allowed[0]
    assert not flagged[factors <= 1].any() and flagged[factors > 4].all()


def test_without_the_watch_on_its_operand_a_bootstrap_folds_a_value_back(monkeypatch):
    """So the test above can fail."""
    monkeypatch.setattr("ringloom.compile.planning.problem.fold_radius", lambda *_: 1e9)
    circuit = build_with(*VARIANTS["cubic"])
    turn = ir.get_attribute(bootstraps(circuit)[0], "bound") * 2**4.5
    x, y = torch.tensor([[0.3, 0.3, turn, 0.3]], dtype=torch.float64), torch.ones(1, 4, dtype=torch.float64)
    assert run(circuit, x, y)[0, 2] == pytest.approx(0.25, abs=0.01)


def layers(x):
    for shift in range(8):
        x = torch.tanh(1.5 * x.roll(1) + 0.1 * shift * x)
    return x


def test_the_planner_leaves_the_arcsine_to_the_next_polynomial_and_reports_it():
    torch.manual_seed(0)
    *samples, x = torch.randn(100, 16)
    config = rl.CkksConfig.for_bootstrapping(8, 11, None, scale_bits=30, max_depth=8)
    circuit = rl.from_bytes(rl.build(layers, x, calibration=samples, config=config, tolerance=1e-2).to_bytes())
    assert "later" in {ir.get_attribute(op, "correction") for op in bootstraps(circuit)}
    assert "arcsine in the next polynomial" in str(circuit.report())
    assert_within(run(circuit, x), layers(x), 1e-2)
    assert_within(circuit.simulate(x), layers(x), 1e-2)


def test_a_delicate_value_gets_more_bits_from_the_same_primes():
    def chain(x, y):
        for _ in range(12):
            x = x * y + 0.25
        return x

    config, x = rl.CkksConfig.for_bootstrapping(8, 12, None, max_depth=8), torch.rand(8, dtype=torch.float64)
    for tolerance, correction in ((1e-2, "none"), (2e-5, "cubic")):
        circuit = rl.build(chain, (x, x / 2), ranges={0: (0, 1), 1: (0, 0.9)}, config=config, tolerance=tolerance)
        assert {ir.get_attribute(op, "correction") for op in bootstraps(circuit)} == {correction}
        assert (run(circuit, x, x * 0.9) - chain(x, x * 0.9)).abs().max() <= circuit.report().allowed[0]


def test_tensors_share_a_bootstrap_unless_one_needs_the_other():
    def two_chains(x, y, z):
        for _ in range(9):
            x, y = x * z + 0.25, y * z - 0.25
        return x * y

    config, inputs = rl.CkksConfig.for_bootstrapping(8, security=None, max_depth=4), torch.rand(3, 8) / 2
    circuit = rl.build(two_chains, tuple(inputs), ranges=(0, 0.5), config=config)
    assert [len(op.operands) for op in bootstraps(circuit)] == [2, 2]
    assert_within(run(circuit, *inputs), two_chains(*inputs), 3e-3)


def test_the_plan_of_the_search_is_not_solved_again(monkeypatch):
    config = rl.CkksConfig.for_bootstrapping(8, security=None)
    captured = fc.capture_model(layers, torch.zeros(16), ranges=(-1, 1), config=config, tolerance=1e-2)
    passes = fc.default_circuit_pipeline().passes
    cut = [each.name for each in passes].index("pack")
    chosen = fc.Pipeline(passes[:cut]).run(captured)
    resumed = rl.Circuit.from_compilation(fc.Pipeline(passes[cut:]).run(rl.from_bytes(chosen.to_bytes())))
    monkeypatch.setattr(Problem, "place", lambda *_: pytest.fail("placed again"))
    monkeypatch.setattr("ringloom.compile.packing.pack.assign_layouts", lambda *_: pytest.fail("packed again"))
    monkeypatch.setattr("ringloom.compile.checks.checking.estimate_accuracy", lambda *_: pytest.fail("simulated again"))
    circuit = rl.Circuit.from_compilation(fc.Pipeline(passes[cut:]).run(chosen))
    assert circuit.report().bootstraps and circuit.to_bytes() == resumed.to_bytes()


@pytest.mark.parametrize(
    ("variant", "message"), [({"correction": "later"}, "polynomials alone"), ({"to_slots": (9,)}, "is no bootstrap")]
)
def test_a_variant_that_cannot_be_had_says_why(variant, message):
    with pytest.raises(rl.PlanningError, match=message):
        build_with(linear, variant)


def test_a_variant_of_ones_own_is_kept(capsys):
    custom_bootstrap.main()
    lines = capsys.readouterr().out.splitlines()
    assert "no correction" in lines[1] and "cubic" in lines[2] and "next polynomial" in lines[3]


@dataclass(frozen=True)
class RestoreActivation(fc.RewritePass):
    """Bootstraps the operand or the result of the one polynomial."""

    name = "restore-activation"
    side: str = "results"
    ratio: float = 12.0

    def apply(self, compilation, rewriter):
        (x,) = (getattr(op, self.side)[0] for op in compilation.program.walk() if op.name.endswith("polynomial"))
        uses = list(x.uses)
        restored = ir.Builder.after(x).emit(Bootstrap, x, type=x.type, ratio=self.ratio, correction="none")
        for use in uses:
            use.operation.operands[use.index] = restored


@pytest.mark.parametrize("side", ["operands", "results"])
def test_the_copies_of_a_short_vector_err_apart_where_one_error_would_cancel(side):
    def function(x, y):
        factor = torch.tanh(x.sum(-1, keepdim=True))
        return (factor * (y - y.mean(-1, keepdim=True) + 0.005)).sum(-1)

    torch.manual_seed(0)
    *samples, given = map(tuple, torch.rand(20, 2, 64, 4, dtype=torch.float64) * 2 - 1)
    config = rl.CkksConfig.for_bootstrapping(9, 14, None, max_depth=12)
    captured = fc.capture_model(function, given, calibration=samples, config=config, tolerance=1e-2, guard=False)
    built = fc.default_circuit_pipeline().after("pack", RestoreActivation(side, 7.0)).run(captured)
    circuit = rl.Circuit.from_compilation(built)
    clean = circuit.simulate(*given, noise=False)
    real, simulated = ((y - clean).std() for y in (run(circuit, *given), circuit.simulate(*given)))
    assert 0.7 * real < simulated < 3 * real
    assert records.read(built, Profile).bootstrap_share > 3 * real / circuit.report().allowed[0]


def test_noise_that_a_later_sum_gathers_from_unused_slots_counts_at_its_bootstrap():
    """Spreading a row's number over the row adds up the empty slots beside it, and their noise."""

    def attention(x):
        scores = x @ x.transpose(-1, -2)
        return (scores * torch.tanh(scores.sum(-1, keepdim=True) / 16)) @ x

    torch.manual_seed(0)
    *samples, x = torch.randn(20, 1, 2, 16, 4, dtype=torch.float64)
    config = rl.CkksConfig.for_bootstrapping(9, 14, None, max_depth=12)
    captured = fc.capture_model(attention, x, calibration=samples, config=config, tolerance=1e-2, guard=False)
    built = fc.default_circuit_pipeline().after("pack", RestoreActivation()).run(captured)
    # The simulation's noise is followed forwards, and the share of a site backwards.
    ops = [op for op in rl.Circuit.from_compilation(built).plan.program.walk() if NOISE in op.attributes]
    shares = [TAIL * ir.get_attribute(op, NOISE)["result"] * facts_of(op.results[0]).sensitivity for op in ops]
    assert max(shares) < 0.85 * math.hypot(*shares)
    assert records.read(built, Profile).bootstrap_share == pytest.approx(math.hypot(*shares), rel=0.1)


def test_a_sample_that_the_probe_passed_over_raises_the_sensitivities(monkeypatch):
    monkeypatch.setattr("ringloom.compile.analysis.sensitivity._SAMPLES", 3)
    x, y = torch.full((2, 30, 4), 0.01, dtype=torch.float64)
    y[7] = 1.0
    measured = fc.MeasureValuesPass().run(captured := fc.capture_model(torch.mul, (x[0], y[0]), calibration=(x, y)))
    first = measured.program.function().args[0]
    before = facts_of(first).sensitivity
    heed_samples(captured, [7])
    assert facts_of(first).sensitivity == pytest.approx(100 * before)
