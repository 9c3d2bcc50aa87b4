import argparse
import copy
import os
import pickle
import subprocess
import sys
import time
from collections import ChainMap, UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.backend import Implementation, OperationBackend
from ringloom.backend.operations import control, fusion
from ringloom.compile.callable import function as callable_module
from ringloom.compile.callable import tiers
from tests.backend.toy import assert_decrypts_to, assert_same_bits, encrypted, names, parsed, ring, values

SETTINGS = SimpleNamespace(shift=1)


def test_it_compiles_on_the_first_call_and_again_for_each_signature():
    engine = ring().engine

    @fc.compile
    def square(x, shift=0):
        """Squares."""
        return engine.rotate(engine.rescale(engine.relinearize(engine.multiply(x, x))), shift)

    assert (square.__name__, square.__doc__, square.stats.compile_seconds) == ("square", "Squares.", 0)
    calls = [
        (encrypted(0), {}, 1),
        (encrypted(1), {}, 1),
        (encrypted(depth=1), {}, 2),
        (encrypted(scale=2.0**41), {}, 3),
        (encrypted(0, 2), {}, 4),
        (engine.from_ntt(encrypted()), {}, 5),
        (encrypted(), {"shift": 1}, 6),
        (encrypted(), {"shift": 2}, 7),
        (encrypted(2), {}, 7),
    ]
    for x, keywords, count in calls:
        assert_same_bits(square(x, **keywords), square.__wrapped__(x, **keywords))
        assert square.stats.specializations == count
    stats = square.stats
    assert (stats.calls, stats.tiers, stats.guard_failures) == (9, {"baseline": 0, "optimized": 9}, 6)
    assert stats.compile_seconds > 0
    assert "fusion.region" in names(square.executable_for(encrypted()))


def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(callable_module, "MAX_SPECIALIZATIONS", 2)
    scaled, x = fc.compile(ring().engine.multiply_plaintext), encrypted()
    for factor, count in [(1.0, 1), (2.0, 2), (1.0, 2), (3.0, 3), (1.0, 3), (2.0, 4)]:
        assert_decrypts_to(scaled(x, factor), factor * values())
        assert scaled.stats.specializations == count


def test_whatever_the_function_refers_to_is_guarded(monkeypatch):
    engine, gain, weights, bias, array, switch = ring().engine, 2.0, values(1), [0.5], np.ones(32), torch.ones(())

    def function(x):
        y = engine.multiply_plaintext(engine.rotate(x, SETTINGS.shift), weights * gain)
        y = engine.add_plaintext(engine.add_plaintext(y, bias), array)
        return engine.negate(y) if switch > 0 else y

    compiled, x = fc.compile(function), encrypted()

    def check():
        assert_decrypts_to(compiled(x), ring().secret.decrypt(function(x)))

    check()
    gain = 3.0
    check()
    weights = values(2)
    check()
    weights.mul_(2)
    check()
    bias.append(1.0)
    check()
    array[3] = 7
    check()
    switch.zero_()
    check()
    monkeypatch.setattr(SETTINGS, "shift", 2)
    check()
    monkeypatch.setitem(globals(), "SETTINGS", SimpleNamespace(shift=3))
    check()
    check()
    assert compiled.stats.guard_failures == 8


@dataclass(slots=True)
class Slotted:
    shift: int


@pytest.mark.parametrize(
    ("holder", "read", "change"),
    [
        (argparse.Namespace(shift=1), lambda h: h.shift, lambda h: setattr(h, "shift", 2)),
        (
            argparse.Namespace(all=argparse.Namespace(shifts=[1])),
            lambda h: h.all.shifts[-1],
            lambda h: h.all.shifts.append(2),
        ),
        (Slotted(1), lambda h: h.shift, lambda h: setattr(h, "shift", 2)),
        (deque([1]), lambda h: h[0], lambda h: h.appendleft(2)),
        (UserDict(shift=1), lambda h: h["shift"], lambda h: h.update(shift=2)),
        (ChainMap({"shift": 1}), lambda h: h["shift"], lambda h: h.update(shift=2)),
        (torch.tensor(1), lambda h: h, lambda h: h.add_(1)),
    ],
    ids=["library", "nested", "slots", "deque", "UserDict", "ChainMap", "tensor"],
)
def test_a_shift_is_guarded_in_any_holder(holder, read, change):
    engine = ring().engine
    rotated = fc.compile(lambda x: engine.rotate(x, read(holder)))
    for _ in range(2):
        assert_decrypts_to(rotated(encrypted()), values().roll(1))
    change(holder)
    assert_decrypts_to(rotated(encrypted()), values().roll(2))
    assert rotated.stats.specializations == 2


def test_an_attribute_that_the_code_never_names_is_not_guarded():
    engine, options = ring().engine, argparse.Namespace(shift=1, epoch=0)
    rotated = fc.compile(lambda x: engine.rotate(x, options.shift))
    for options.epoch in range(3):
        rotated(encrypted())
    assert rotated.stats.specializations == 1


def test_a_module_that_the_function_imports_is_guarded(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("shift = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    engine = ring().engine

    @fc.compile
    def rotated(x):
        from late_settings import shift

        return engine.rotate(x, shift)

    assert_decrypts_to(rotated(encrypted()), values().roll(1))
    sys.modules["late_settings"].shift = 2
    assert_decrypts_to(rotated(encrypted()), values().roll(2))


def test_any_array_of_numbers_is_an_argument():
    shifted = fc.compile(ring().engine.add_plaintext)
    assert_decrypts_to(shifted(encrypted(), values().numpy()[::-1]), values() + values().flip(0))
    with pytest.raises(rl.InputError, match="An array among the arguments"):
        shifted(encrypted(), np.array(["one"]))


def test_the_users_modules_are_guarded_and_unrelated_globals_are_not(monkeypatch):
    package, x = ModuleType("a_users_package"), encrypted()
    package.settings = ModuleType("a_users_package.settings")
    vars(package.settings).update(engine=ring().engine, shift=1, package=package)
    compiled = fc.compile(lambda x: package.settings.engine.rotate(x, package.settings.shift))
    for shift in (1, 2, 2):
        package.settings.shift = shift
        monkeypatch.setitem(globals(), "rotate", object())
        assert_decrypts_to(compiled(x), values().roll(shift))
    assert compiled.stats.specializations == 2


@fc.compile
def negated(engine, x):
    return engine.negate(x)


def test_compiled_functions_pickle_and_copy():
    assert pickle.loads(pickle.dumps(negated)) is negated
    original = fc.compile(negated, tiered=True)
    original(ring().engine, encrypted())
    duplicate = copy.deepcopy(original)
    assert duplicate.stats.calls == 0
    assert_decrypts_to(duplicate(ring().engine, encrypted()), -values())


def test_weights_that_change_in_place_need_no_new_code():
    engine, weights, x = ring().engine, values(1), encrypted()
    compiled = fc.compile(lambda x: engine.multiply_plaintext(x, weights))
    for _ in range(3):
        assert_decrypts_to(compiled(x), values() * weights)
        weights.add_(1)
    assert compiled.stats.specializations == 1


def test_methods_compile_for_each_object():
    class Layer:
        def __init__(self, gain):
            self.engine, self.gain = ring().engine, gain

        @fc.compile
        def apply(self, x):
            return self.engine.multiply_plaintext(x, self.gain)

    first, second = Layer(2.0), Layer(3.0)
    for layer in (first, second, first):
        assert_decrypts_to(layer.apply(encrypted()), layer.gain * values())
        layer.gain += 1


def test_tensor_arithmetic_with_declared_inputs():
    bias = values(3)
    inputs = {"x": fc.encrypted(), "w": fc.message(), "shift": fc.static(3)}

    @fc.compile(inputs=inputs, pipeline=fc.default_lower_and_fuse_pipeline(keys=ring().keys))
    def function(x, w, shift):
        return torch.roll(x * w, shift, -1) + x + bias * 2

    reference = function.__wrapped__
    assert_decrypts_to(function(encrypted(), values(1)), reference(values(), values(1), 3))
    assert_decrypts_to(function(encrypted(depth=2), values(1), 1), reference(values(), values(1), 1))
    for w in (0.5, 0.25):
        assert_decrypts_to(function(w=w, x=encrypted()), reference(values(), w, 3))
    assert function.stats.specializations == 3
    bias.zero_()
    assert_decrypts_to(function(encrypted(), 0.5), reference(values(), 0.5, 3))
    with pytest.raises(rl.InputError, match="role encrypted"):
        function(values(), values())


def test_a_function_of_the_signature_picks_the_pipeline():
    engine, seen = ring().engine, []

    def pick(signature):
        seen.append(signature)
        return fc.Pipeline(()) if signature.arguments[0].depth else fc.default_lower_and_fuse_pipeline()

    compiled = fc.compile(lambda x, w, k: engine.rotate(engine.add_plaintext(x, w), k), pipeline=pick)
    for depth, fused in ((0, True), (1, False)):
        assert ("fusion.region" in names(compiled.executable_for(encrypted(depth=depth), values(), 2))) == fused
    x, w, k = seen[0].arguments
    assert (x.name, x.role, x.scale, seen[0].config) == ("x", "encrypted", engine.config.scale, engine.config)
    assert (w.role, w.shape, w.dtype, k.role, k.value) == ("message", (32,), torch.float64, "static", 2)
    with pytest.raises(rl.InputError, match="must return a Pipeline"):
        fc.compile(engine.negate, pipeline=lambda signature: "fast")(encrypted())


def test_a_program_is_specialised_to_the_states_of_its_arguments():
    text = """func.func @main(%x: CT) -> CT {
      %a = ringloom.ckks.add(%x, %x) : CT
      %b = ringloom.ckks.negate(%a) : CT
      func.return %b : CT
    }"""
    compiled = fc.compile(parsed(text).program)
    for depth in (0, 2):
        assert_decrypts_to(compiled(encrypted(depth=depth)), -2 * values())
        assert "fusion.region" in names(compiled.executable_for(encrypted(depth=depth)))


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when it is read, a millisecond each time, so that the decisions repeat."""
    ticks = iter(range(10**9))
    for module in (tiers, control):
        monkeypatch.setattr(module, "perf_counter", lambda: next(ticks) / 1000)


def test_tiers_start_unfused_and_optimise_once_that_would_have_paid(clock):
    engine = ring().engine

    def summed(x):
        total = x
        for _ in range(12):
            total = engine.subtract(x, engine.negate(total))
        return total

    compiled, x = fc.compile(summed, tiered=True), encrypted()
    assert "fusion.region" not in names(compiled.executable_for(x))
    history = []
    for _ in range(25):
        assert_same_bits(compiled(x), summed(x))
        history.append(compiled.stats.tiers["optimized"])
    # 24 operations of 1 ms save 7.2 ms a call, against 122 ms expected for compiling.
    assert history.index(1) == 17
    assert "fusion.region" in names(compiled.executable_for(x))
    assert (compiled.stats.tiers, compiled.stats.break_even) == ({"baseline": 17, "optimized": 8}, 1)

    deeper = encrypted(depth=1)
    assert_same_bits(compiled(deeper), summed(deeper))
    assert (compiled.stats.guard_failures, compiled.stats.tiers["baseline"], compiled.stats.break_even) == (1, 18, None)
    compiled(x)
    assert compiled.stats.tiers["optimized"] == 9


def test_nothing_is_optimised_where_nothing_can_be_saved(clock):
    compiled, x = fc.compile(ring().engine.negate, tiered=True), encrypted()
    for _ in range(300):
        compiled(x)
    assert compiled.stats.tiers == {"baseline": 300, "optimized": 0}


def test_optimised_code_that_proves_slower_is_left(monkeypatch):
    monkeypatch.setattr(tiers, "_EXPECTED_SHARE", 1e9)
    backend, engine, x = OperationBackend(), ring().engine, encrypted()
    fused = next(found for found in fusion.IMPLEMENTATIONS if found.operation == "ringloom.fusion.region")

    def slow(op, context):
        step = fused.prepare(op, context)
        return lambda *operands: time.sleep(0.05) or step(*operands)

    backend.register(Implementation("ringloom.fusion.region", slow))
    compiled = fc.compile(lambda x: engine.negate(engine.add(x, x)), backend=backend, tiered=True)
    for _ in range(10):
        assert_decrypts_to(compiled(x), -2 * values())
    assert (compiled.stats.tiers, compiled.stats.break_even) == ({"baseline": 6, "optimized": 4}, None)


@pytest.mark.parametrize(("rounds", "transfers"), [(5, 0), (400, 1)])
def test_a_long_loop_moves_to_optimised_code_between_two_rounds(clock, monkeypatch, rounds, transfers):
    engine, weights, x, y = ring().engine, values(1) / 100, encrypted(), encrypted(2)

    def function(x, y):
        return rl.repeat(rounds, lambda a: engine.add_plaintext(engine.subtract(engine.rotate(a, 1), y), weights), x)

    expected, whole, subtract = function(x, y), [], rl.CkksEngine.subtract
    monkeypatch.setattr(rl.CkksEngine, "subtract", lambda *given: whole.append(1) or subtract(*given))
    compiled = fc.compile(function, tiered=True)
    assert_same_bits(compiled(x, y), expected)
    assert (compiled.stats.loop_transfers, len(whole)) == (transfers, 2 if transfers else rounds)


def test_threads_that_start_together_compile_once():
    engine, inputs = ring().engine, [encrypted(seed) for seed in range(16)]
    compiled = fc.compile(lambda x: engine.negate(engine.add(x, x)))
    with ThreadPoolExecutor(4) as workers:
        for seed, result in enumerate(workers.map(compiled, inputs)):
            assert_decrypts_to(result, -2 * values(seed))
    assert (compiled.stats.calls, compiled.stats.specializations) == (16, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fc.compile(3),
        lambda: fc.compile(abs, pipeline="fast"),
        lambda: fc.compile(abs, backend="cpu"),
        lambda: fc.compile(lambda x: x, inputs={"y": fc.encrypted()}),
        lambda: fc.compile(lambda x: x)(encrypted(), 1),
    ],
)
def test_wrong_use_is_named(call):
    with pytest.raises(rl.RingloomError):
        call()


SECOND_PROCESS = """
import ringloom as rl
from ringloom import compile as fc
from ringloom.kernels.cpu.compiler import statistics

config = rl.CkksConfig(13, 1)
secret = rl.SecretKey.generate(config)
engine = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=[1, 2]))
f = fc.compile(lambda x: engine.add(engine.rotate(x, 1), engine.multiply_plaintext(engine.rotate(x, 2), 2, scale=1)))
assert abs(secret.decrypt(f(secret.encrypt([1.0])))[2] - 2) < 1e-5
print(statistics.compiled)
"""


def test_a_second_process_with_a_warm_disk_cache_compiles_no_kernel(tmp_path):
    environment = {**os.environ, "RINGLOOM_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", SECOND_PROCESS]
    first, second = (int(subprocess.check_output(command, env=environment)) for _ in range(2))
    assert first > 0 == second
