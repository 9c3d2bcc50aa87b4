import itertools
import math

import numpy as np
import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.ir.analysis.constants import Constants
from ringloom.ir.analysis.state import CkksStates
from tests.ir.programs import CONFIG, main, module, secret_and_keys, toy_workspace

FULL = f"!ringloom.encrypted<{{depth = 0, components = 2, scale = {CONFIG.scale}}}>"


def by_name(facts):
    return {value.name_hint: fact for value, fact in facts.items()}


def test_states_without_a_configuration_hold_only_what_follows():
    program = main(
        "(%x: !fresh, %u: !e)",
        """%square = ringloom.ckks.multiply(%x, %x) : !e
        %low = ringloom.ckks.rescale(%square) {condition = "always"} : !e
        %mixed = ringloom.ckks.add(%x, %u) : !e
        func.return""",
    )
    states = by_name(CkksStates().solve(program))
    assert states["square"] == {"depth": 0, "components": 3, "domain": "ntt"}
    assert states["low"] == {"depth": 1, "components": 3, "domain": "ntt"}
    assert states["mixed"] == {"domain": "ntt"}


def test_a_rescale_divides_the_actual_scale_by_a_whole_group_of_primes():
    config = rl.CkksConfig(log_n=5, max_depth=2, scale_bits=80, security=None)
    captured = jit.trace(lambda x: x * x, inputs={"x": jit.encrypted(scale=3 * 2.0**78)})
    program = jit.default_pipeline().run(captured.program).program
    state = CkksStates(config).solve(program)[program.function().get_return_op().operands[0]]
    dropped = config.ring.moduli[config.basis(1).stop : config.basis(0).stop]
    assert len(dropped) == 2
    assert state["scale"] == pytest.approx(9 * 2**156 / math.prod(dropped), rel=1e-15)


LOOP = """
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %a, %b = scf.for %i = %zero to %n step %one iter_args(%steady = %start, %sinking = %start) -> (!e, !e) {
      %turned = ringloom.ckks.rotate(%steady) {shift = 1} : !e
      %low = ringloom.ckks.polynomial(%sinking) {coefficients = [0.0, 0.5]} : !e
      scf.yield %turned, %low : !e, !e
    }
    func.return"""


def test_states_reach_a_fixed_point_over_a_loop():
    program = main(f"(%x: {FULL}, %n: index)", f"%start = ringloom.ckks.to_ntt(%x) : !e {LOOP}")
    states = by_name(CkksStates(CONFIG).solve(program))
    assert states["a"] == states["steady"] == {"depth": 0, "scale": CONFIG.scale, "components": 2, "domain": "ntt"}
    assert states["b"] == states["sinking"] == {"components": 2, "domain": "ntt"}


def test_states_follow_calls_into_private_functions_only():
    functions = """func.func {} @g(%inner: !e) -> !e {{ func.return %inner : !e }}
        func.func @main(%x: !fresh) {{
          %y = ringloom.cast(%x) : !e
          %z = func.call @g(%y) : (!e) -> !e
          func.return }}"""
    assert by_name(CkksStates().solve(module(functions.format("private"))))["z"] == {"depth": 0, "components": 2}
    assert by_name(CkksStates().solve(module(functions.format(""))))["z"] == {}


class Halvings(ir.ForwardAnalysis):
    """How many polynomials a value may have passed through."""

    def initial(self, value):
        return 0

    def transfer(self, op, facts):
        return [max(facts, default=0) + op.name.endswith("polynomial")] * len(op.results)

    def join(self, a, b):
        return max(a, b)


class WidenedHalvings(Halvings):
    def widen(self, old, new):
        return math.inf


def test_a_users_analysis_ends_by_widening_or_is_told_that_it_does_not():
    program = main("(%start: !e, %n: index)", LOOP)
    facts = by_name(WidenedHalvings().solve(program))
    assert (facts["a"], facts["b"]) == (0, math.inf)
    with pytest.raises(rl.RingloomError, match="Halvings reaches no fixed point"):
        Halvings().solve(program)


class NeedsRotation(ir.BackwardAnalysis):
    def initial(self, value):
        return False

    def transfer(self, op, facts):
        return [op.name.endswith("rotate") or (any(facts) and not op.regions)] * len(op.operands)

    def join(self, a, b):
        return a or b


def test_a_backward_analysis_goes_around_a_loop():
    facts = by_name(NeedsRotation().solve(main("(%start: !e, %n: index)", LOOP)))
    assert [facts[name] for name in ("start", "turned", "sinking", "low")] == [True, True, False, False]


def test_constants_are_conditional():
    """The flag stays 1 only because the branch that would change it is taken only if it has changed."""
    program = main(
        "(%n: index)",
        """%one = arith.constant 1 : index
        %end = scf.for %i = %one to %n step %one iter_args(%flag = %one) -> (index) {
          %same = arith.cmpi eq, %flag, %one : index
          %next = scf.if %same -> (index) { scf.yield %flag : index } else {
            %changed = arith.addi %flag, %i : index
            scf.yield %changed : index }
          scf.yield %next : index }
        func.return""",
    )
    facts = by_name(Constants().solve(program))
    assert facts["end"].value == 1
    assert facts["i"] is None
    assert "changed" not in facts


EDGES = (-128, -7, -1, 1, 2, 127)
INTEGER_CASES = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "xori": np.bitwise_xor,
    "remsi": np.fmod,
    "floordivsi": np.floor_divide,
    "divsi": lambda a, b: np.trunc(a / np.float64(b)).astype(np.int64).astype(np.int8),
    "cmpi slt,": np.less,
    "cmpi uge,": lambda a, b: a.view(np.uint8) >= b.view(np.uint8),
}


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integers_wrap_as_numpys_do(name):
    kind = "i1" if name.startswith("cmpi") else "i8"
    program = main(f"(%a: i8, %b: i8) -> {kind}", f"%c = arith.{name} %a, %b : i8\nfunc.return %c : {kind}")
    for a, b in itertools.product(EDGES, EDGES):
        with np.errstate(all="ignore"):
            assert program.run(a, b) == INTEGER_CASES[name](np.int8(a), np.int8(b)), (a, b)


def test_requirements_cover_the_entry_and_its_callees_with_the_depth_of_each_key():
    program = module("""
        func.func private @g(%x: !e) -> !e {
          %y = ringloom.ckks.rotate(%x) {shift = -1} : !e
          func.return %y : !e }
        func.func @other(%x: !e) -> !e {
          %w = ringloom.material.ref() {symbol = "unused"} : !m
          %y = ringloom.ckks.conjugate(%x) : !e
          func.return %y : !e }
        func.func @main(%x: !fresh) -> !e {
          %w = ringloom.material.ref() {symbol = "w"} : !m
          %a, %b = ringloom.ckks.rotate_many(%x) {shifts = [2, 16]} : !e, !e
          %low = ringloom.ckks.drop_to(%a) {depth = 3} : !e
          %y = func.call @g(%low) : (!e) -> !e
          func.return %y : !e }""")
    needs = ir.analyze_requirements(program, config=CONFIG)
    assert dict(needs.keys) == {2: 0, 15: 3}
    assert (needs.materials, needs.needs_engine) == ({"w"}, True)
    secret = secret_and_keys()[0]
    workspace = toy_workspace(evaluation_keys=secret.keys_for(needs.keys), materials={"w": 1})
    result = program.run(secret.encrypt(np.arange(16.0)), workspace=workspace)
    np.testing.assert_allclose(secret.decrypt(result), np.roll(np.arange(16.0), 1), atol=1e-6)


def test_the_keys_of_a_bootstrap_are_exactly_enough():
    config = rl.CkksConfig.for_bootstrapping(log_n=7, security=None, max_depth=2)
    program = main("(%x: !e) -> !e", "%y = ringloom.ckks.bootstrap(%x) {depth = 1} : !e\nfunc.return %y : !e")
    secret, values = rl.SecretKey.generate(config), np.linspace(-1, 1, 64)
    workspace = {"engine": rl.CkksEngine(config, keys=secret.evaluation_keys())}
    assert "missing-bootstrap-keys" in {found.code for found in jit.check_readiness(program, workspace).diagnostics}
    workspace["evaluation_keys"] = secret.keys_for(ir.analyze_requirements(program, config=config).keys)
    result = program.run(secret.encrypt(values, depth=2), workspace=workspace)
    assert result.depth == 1
    np.testing.assert_allclose(secret.decrypt(result), values, atol=1e-3)


def test_a_branch_on_a_constant_goes_with_the_keys_that_only_it_needed():
    program = main(
        "(%x: !e) -> !e",
        """%no = arith.constant false
        %y = scf.if %no -> (!e) {
          %a = ringloom.ckks.rotate(%x) {shift = 5} : !e
          scf.yield %a : !e
        } else {
          %b = ringloom.ckks.rotate(%x) {shift = 1} : !e
          scf.yield %b : !e }
        func.return %y : !e""",
    )
    assert ir.analyze_requirements(program).rotations == (1, 5)
    folded = fc.Pipeline((fc.PropagateConstantsPass(),)).run(fc.Compilation(program)).program
    assert ir.analyze_requirements(folded).rotations == (1,)
