"""What a FileCheck file cannot set up: operations from outside, keys in the workspace, and decisions."""

import pytest
import torch

from ringloom import compile as fc
from ringloom import ir
from tests.ir.programs import main, module, names, secret_and_keys

OPTIMISE = fc.default_optimization_pipeline()


def run(program, *passes, **workspace):
    return fc.Pipeline(passes).run(fc.Compilation(program, workspace))


@pytest.mark.parametrize(
    ("effects", "unused", "twice", "hoisted"),
    [
        (ir.Effect.NONE, 0, 1, True),
        (ir.Effect.ALLOCATE, 0, 2, False),
        *((ir.Effect[name], 1, 2, False) for name in ("WRITE", "RANDOM", "TRANSFER", "COMMUNICATION", "UNKNOWN")),
    ],
)
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in a pure region"])
def test_effects_decide_removal_reuse_and_motion(effects, unused, twice, hoisted, nested):
    ir.define_operation("test.step", "any -> any", "x", effects=effects)
    ir.define_operation("test.region", "any -> any", "What its block yields")

    def step(name):
        if not nested:
            return f"%{name} = test.step(%x) : !e\n"
        body = "^bb0(%v: !e): %w = test.step(%v) : !e  ringloom.fusion.yield(%w)"
        return f"%{name} = test.region(%x) ({{ {body} }}) : !e\n"

    def optimised(body):
        return names(OPTIMISE.run(fc.Compilation(main("(%x: !e, %n: index) -> !e", body))).program)

    assert optimised(step("a") + "func.return %x : !e").count("test.step") == unused
    both = step("a") + step("b") + "%c = ringloom.ckks.add(%a, %b) : !e\nfunc.return %c : !e"
    assert optimised(both).count("test.step") == twice
    looped = optimised(f"""%one = arith.constant 1 : index
        %many = arith.constant 1000 : index
        %y = scf.for %i = %one to %many step %one iter_args(%u = %x) -> (!e) {{
          {step("a")} %sum = ringloom.ckks.add(%a, %u) : !e
          scf.yield %sum : !e }}
        func.return %y : !e""")
    assert (looped.index("test.step") < looped.index("scf.for")) == hoisted


def test_a_torch_call_that_may_write_keeps_its_place_and_its_operand():
    def f(w):
        first, view = w + 1, (w + 1).view(-1)
        view.mul_(2)
        return first * view

    compilation = OPTIMISE.run(fc.capture(f, inputs={"w": fc.message()}))
    result = compilation.program.run(torch.ones(2), workspace={"torch_handlers": {"mul_": torch.Tensor.mul_}})
    assert result.tolist() == [8, 8]


def test_a_simplification_never_returns_the_callers_own_argument():
    compilation = OPTIMISE.run(fc.capture(lambda x: x * 1, inputs={"x": fc.encrypted()}))
    function = compilation.program.function()
    assert function.get_return_op().operands[0] is not function.args[0]


def test_constants_too_small_to_encode_are_not_formed():
    for function in (lambda x: x * 1e-7 * 1e-7, lambda x: (x * 1e-7) * (x * 1e-7) * x + x):
        program = OPTIMISE.run(fc.capture(function, inputs={"x": fc.encrypted()})).program
        assert {op.get("ringloom.literal") for op in program.walk() if op.name == "ringloom.constant"} == {"1e-07"}


@pytest.mark.parametrize(("rotations", "count"), [([1, 2], 2), ([3], 1)])
def test_rotations_merge_only_into_a_key_that_exists(rotations, count):
    program = fc.capture(lambda x: x.roll(1).roll(2), inputs={"x": fc.encrypted()}).program
    result = run(program, fc.MergeRotationsPass(), evaluation_keys=secret_and_keys()[0].evaluation_keys(rotations))
    assert names(result.program).count("semantic.roll") == count
    assert result.reports[0].stats.skipped == count - 1


def test_inlining_records_its_decisions():
    program = module("""func.func private @again() { func.call @again() : () -> ()  func.return }
        func.func private @small() { func.return }
        func.func @main() { func.call @again() : () -> ()  func.call @small() : () -> ()  func.return }""")
    decisions = run(program, fc.InlineCallsPass()).reports[0].decisions
    assert {(record.subject, record.selected) for record in decisions} == {("@again", "call"), ("@small", "inline")}


def test_a_long_loop_stays_a_loop_of_the_same_size():
    def lowered(rounds):
        body = f"""%one = arith.constant 1 : index
            %end = arith.constant {rounds} : index
            %y = scf.for %i = %one to %end step %one iter_args(%v = %x) -> (!e) {{
              %square = ringloom.semantic.multiply(%v, %v) : !e
              scf.yield %square : !e }}
            func.return %y : !e"""
        return names(OPTIMISE.run(fc.Compilation(main("(%x: !e) -> !e", body))).program)

    assert lowered(100) == lowered(10**9)
    assert "scf.for" not in lowered(4)
