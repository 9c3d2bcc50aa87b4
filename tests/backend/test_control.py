"""Loops, branches and calls, lowered, fused and linked."""

import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom.backend import OperationBackend
from tests.backend.toy import assert_decrypts_to, encrypted, names, parsed, ring, values

NESTED = """
func.func private @smooth(%x: CT) -> CT {
  %r = ringloom.ckks.rotate(%x) {shift = 1} : CT
  %s = ringloom.ckks.subtract(%r, %x) : CT
  func.return %s : CT
}
func.func @main(%x: FRESH, %y: FRESH, %n: index, %step: index) -> CT {
  %zero = arith.constant 0 : index
  %two = arith.constant 2 : index
  %w = ringloom.material.ref() {symbol = "w"} : !ringloom.message<{}>
  %start = ringloom.cast(%x) : CT
  %end = scf.for %i = %zero to %n step %step iter_args(%a = %start) -> (CT) {
    %early = arith.cmpi slt, %i, %two : index
    %b = scf.if %early -> (CT) {
      %c = func.call @smooth(%a) : (CT) -> CT
      scf.yield %c : CT
    } else {
      %d = ringloom.ckks.add(%a, %y) : CT
      %e = ringloom.semantic.add(%d, %w) : CT
      scf.yield %e : CT
    }
    scf.yield %b : CT
  }
  func.return %end : CT
}"""
WHILE = """
func.func @main(%x: FRESH, %n: index) -> (CT, index) {
  %one = arith.constant 1 : index
  %start = ringloom.cast(%x) : CT
  %end, %count = scf.while (%a = %start, %i = %one) : (CT, index) -> (CT, index) {
    %more = arith.cmpi slt, %i, %n : index
    scf.condition(%more) %a, %i : CT, index
  } do {
  ^bb0(%b: CT, %j: index):
    %r = ringloom.ckks.rotate(%b) {shift = 2} : CT
    %s = ringloom.ckks.add(%r, %x) : CT
    %k = arith.addi %j, %j : index
    scf.yield %s, %k : CT, index
  }
  func.return %end, %count : CT, index
}"""
DEEPENING = """
func.func @main(%x: FRESH, %n: index) -> CT {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %start = ringloom.cast(%x) : CT
  %end = scf.for %i = %zero to %n step %one iter_args(%a = %start) -> (CT) {
    %p = ringloom.ckks.multiply(%a, %x) : CT
    %q = ringloom.ckks.relinearize(%p) : CT
    %r = ringloom.ckks.rescale(%q) {condition = "always"} : CT
    scf.yield %r : CT
  }
  func.return %end : CT
}"""


def link(text, **materials):
    return OperationBackend().link(fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(parsed(text, **materials)))


@pytest.mark.parametrize(("n", "step"), [(0, 1), (1, 1), (5, 1), (6, 2)])
def test_a_loop_of_branches_and_calls(n, step):
    executable, expected = link(NESTED, w=values(2)), values()
    for index in range(0, n, step):
        expected = expected.roll(1) - expected if index < 2 else expected + values(1) + values(2)
    assert names(executable).count("fusion.region") == 2
    assert_decrypts_to(executable(encrypted(), encrypted(1), n, step), expected)


def test_a_step_of_zero_is_refused():
    with pytest.raises(rl.InputError, match="positive"):
        link(NESTED, w=values(2))(encrypted(), encrypted(1), 3, 0)


def test_a_while_loop():
    executable, x = link(WHILE), values()
    result, count = executable(encrypted(), 4)
    assert (count, "fusion.region" in names(executable)) == (4, True)
    assert_decrypts_to(result, (x.roll(2) + x).roll(2) + x)


def test_a_loop_whose_depth_grows_runs_whole_until_the_levels_end():
    executable = link(DEEPENING)
    assert "fusion.region" not in names(executable)
    assert_decrypts_to(executable(encrypted(), 3), values() ** 4)
    with pytest.raises(rl.StateError, match="depth"):
        executable(encrypted(), 9)


def test_endless_recursion_is_an_error():
    text = "func.func @main(%x: CT) -> CT {\n %y = func.call @main(%x) : (CT) -> CT\n func.return %y : CT\n}"
    with pytest.raises(rl.InputError, match="too deeply"):
        link(text)(encrypted())
