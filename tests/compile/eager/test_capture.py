import functools
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.backend import OperationBackend
from ringloom.ir import state_of
from ringloom.ir.locations import source_of
from tests.backend.toy import assert_decrypts_to, assert_same_bits, encrypted, linked, names, ring, values

ENGINE = None
COUNT = 0


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setitem(globals(), "ENGINE", ring().engine)
    return ring().engine


def square(x):
    return ENGINE.rescale(ENGINE.relinearize(ENGINE.multiply(x, x)))


def test_globals_and_closures_are_substituted_in_a_private_copy(engine):
    real = id(engine)

    def function(x):
        assert id(engine) != real != id(ENGINE)
        assert (x.depth, x.levels_left, x.components, x.batch_shape) == (0, 5, 2, ())
        return engine.negate(square(x))

    compilation, x = fc.capture_eager(function, encrypted()), encrypted()
    assert id(engine) == real == id(ENGINE)
    assert [name for name in names(compilation) if "ckks" in name] == [
        "ckks.multiply",
        "ckks.relinearize",
        "ckks.rescale",
        "ckks.negate",
    ]
    product = compilation.program.function().body.block.first_op
    assert source_of(product).line == square.__code__.co_firstlineno + 1
    assert_same_bits(OperationBackend().link(compilation)(x), engine.negate(square(x)))


def test_arguments_keep_independent_states_even_when_they_are_one_object(engine):
    x, deep = encrypted(), encrypted(1, depth=2)
    compilation = fc.capture_eager(lambda a, b, c: engine.add(engine.subtract(a, b), c), x, x, deep)
    assert [state_of(argument)["depth"] for argument in compilation.program.function().args] == [0, 0, 2]
    assert_decrypts_to(OperationBackend().link(compilation)(x, encrypted(2), deep), values() - values(2) + values(1))


def test_keys_are_operands_that_hold_the_engines_own_tensors(engine):
    other = rl.CkksEngine(engine.config, keys=ring().secret.evaluation_keys(rotations=[7]))
    compilation = fc.capture_eager(lambda x: other.rotate(engine.rotate(x, 1), 7), encrypted())
    rotations = [op for op in compilation.program.walk() if op.name.endswith("rotate")]
    for op, holder, shift in zip(rotations, (engine, other), (1, 7), strict=True):
        bound = compilation.material_bindings[op.operands[1].owner.get("symbol")]
        assert bound.switching[shift].data is holder.keys.switching[shift].data
    assert_decrypts_to(OperationBackend().link(compilation)(encrypted()), values().roll(8))


def test_a_missing_key_stays_a_reference(engine):
    keyless = rl.CkksEngine(engine.config)
    compilation = fc.capture_eager(lambda x: keyless.rotate(x, 3), encrypted())
    assert compilation.material_bindings == {}
    with pytest.raises(rl.MissingKeyError, match=r"key\.rotation\.3"):
        OperationBackend().link(compilation)
    supplied = fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(compilation)
    assert_decrypts_to(OperationBackend().link(supplied)(encrypted()), values().roll(3))


def test_scalars_steer_python_and_structures_are_kept(engine):
    def function(xs, options, *, twice):
        total = xs[0]
        for x in xs[1 : options["count"]]:
            total = engine.add(total, x)
        return {"sum": engine.add(total, total) if twice else total, "rest": [xs[-1], (options["count"], None)]}

    xs = [encrypted(seed) for seed in range(3)]
    executable = OperationBackend().link(fc.capture_eager(function, xs, {"count": 2}, twice=True))
    for result in (executable(xs), executable(xs, {"count": 2}, twice=True), executable(*xs)):
        assert_decrypts_to(result["sum"], 2 * (values(0) + values(1)))
        assert result["rest"] == [xs[2], (2, None)]
    with pytest.raises(rl.InputError, match="options differs"):
        executable(xs, {"count": 3}, twice=True)
    with pytest.raises(rl.InputError, match="xs differs"):
        executable(xs[:2])


def test_the_current_interface_is_authoritative_once_a_pass_has_changed_it(engine):
    compilation = fc.capture_eager(lambda xs: engine.negate(xs[0]), [encrypted(), encrypted(1)])
    function = compilation.program.function()
    function.body.block.erase_arg(function.args[1])
    function.update_function_type()
    assert_decrypts_to(OperationBackend().link(compilation)(encrypted()), -values())


def test_work_on_tensors_and_encoding_become_operations(engine):
    table = torch.stack([values(5), values(6)])

    def function(x, w):
        low, high = (1 - w.flip(0) ** 2).chunk(2)
        mixed = torch.cat([high, low]) / table.T[:, 1].abs().add(1) + torch.arange(len(w)) / w.shape[-1]
        y = engine.multiply_plaintext(x, engine.encode(2 / (3 + mixed)))
        return engine.add_plaintext(engine.add_plaintext(y, [1, 2]), np.float64(0.5))

    executable, x = linked(function, encrypted(), values(1)), encrypted()
    assert {"torch.call", "ckks.encode"} <= set(names(executable))
    table.mul_(0.5)
    assert_same_bits(executable(x, values(2)), function(x, values(2)))


def test_engines_are_found_in_containers_objects_partials_and_arguments(engine):
    class Model:
        def __init__(self):
            self.parts = SimpleNamespace(engines={"main": [engine]})

        @property
        def engine(self):
            return self.parts.engines["main"][0]

        def __call__(self, x, given):
            return given.add(turn(self.step(x)), self.engine.negate(x))

        def step(self, x):
            return square(x)

    turn, x = functools.partial(engine.rotate, shift=1), encrypted()
    assert_same_bits(OperationBackend().link(fc.capture_eager(Model(), x, engine))(x), Model()(x, engine))
    assert_same_bits(OperationBackend().link(fc.capture_eager(engine.negate, x))(x), engine.negate(x))


def test_a_librarys_decorator_is_seen_through(engine):
    assert "ckks.multiply" in names(fc.capture_eager(torch.no_grad()(square), encrypted()))


def test_a_compiled_helper_is_inlined_from_its_source(engine):
    helper = fc.compile(square)
    compilation = fc.capture_eager(lambda x: helper(helper(x)), encrypted())
    assert names(compilation).count("ckks.multiply") == 2
    assert helper.stats.calls == helper.stats.specializations == 0
    arithmetic = fc.compile(lambda x: x + x, inputs={"x": fc.encrypted()})
    assert names(fc.capture(lambda x: -arithmetic(x), inputs={"x": fc.encrypted()})).count("semantic.add") == 1


def test_repeat_stays_a_loop_once_the_states_return(engine):
    def function(x, y, rounds):
        return rl.repeat(rounds, lambda s: (engine.add(engine.rotate(s[0], 1), y), s[0]), (x, x))[0]

    x, y = encrypted(), encrypted(1, depth=1)
    sizes = [len(names(fc.capture_eager(function, x, y, rounds))) for rounds in (10, 1000)]
    assert sizes[0] == sizes[1]
    assert_decrypts_to(linked(function, x, y, 10)(x, y), ring().secret.decrypt(function(x, y, 10)))
    deepening = fc.capture_eager(lambda x: rl.repeat(4, square, x), x)
    assert names(deepening).count("ckks.multiply") == 4


def store(x):
    global COUNT
    COUNT += 1
    return x


def outside_the_subset():
    secret, engine, log, weights = ring().secret, ring().engine, [], values()
    return {
        "branch on encrypted": lambda x, w: x if x else engine.negate(x),
        "branch on encrypted data": lambda x, w: x if x > 0 else w,
        "data of an encrypted value": lambda x, w: x if x.data[0, 0, 0] > 0 else w,
        "data of a tensor argument": lambda x, w: x if w.sum() > 0 else w,
        "Encryption": lambda x, w: engine.add(x, secret.encrypt([1.0])),
        "Encryption cannot": lambda x, w: engine.add(x, engine.keys.public.encrypt([1.0])),
        "Decryption": lambda x, w: secret.decrypt(x),
        "Key generation": lambda x, w: rl.SecretKey.generate(engine.config),
        "Key generation cannot": lambda x, w: secret.evaluation_keys(rotations=[1]),
        "in place": lambda x, w: weights.add_(1),
        "changes a list": lambda x, w: log.append(1),
        "random numbers": lambda x, w: engine.multiply_plaintext(x, torch.rand(4)),
        "draws random": lambda x, w: engine.multiply_plaintext(x, random.random()),
        "random numbers, which": lambda x, w: engine.multiply_plaintext(x, np.random.rand(4)),
        "no operators": lambda x, w: x * w,
        "returns what a program cannot": lambda x, w: object(),
        "ZeroDivisionError": lambda x, w: 1 / 0,
    }


@pytest.mark.parametrize("cause", outside_the_subset())
def test_what_is_outside_the_subset_is_refused_with_its_line(cause):
    function = outside_the_subset()[cause]
    line = re.escape(f"{__file__}:{function.__code__.co_firstlineno}")
    with pytest.raises(rl.CaptureError, match=f"{line}: .*{cause}"):
        fc.capture_eager(function, encrypted(), values())
    assert_decrypts_to(encrypted(), values())


def test_a_refused_change_reaches_nothing_of_the_users():
    with pytest.raises(rl.CaptureError, match="global variable"):
        fc.capture_eager(store, encrypted())
    assert COUNT == 0


def test_the_engines_errors_come_at_capture_with_the_line(engine):
    with pytest.raises(rl.StateError, match=r"test_capture\.py:\d+: .*Relinearize"):
        fc.capture_eager(lambda x: engine.rotate(engine.multiply(x, x), 1), encrypted())
    with pytest.raises(rl.KeyMismatchError):
        fc.capture_eager(engine.negate, encrypted(toy=ring(7)))
    with pytest.raises(rl.InputError, match="slots"):
        fc.capture_eager(engine.add_plaintext, encrypted(), torch.zeros(33))
    with pytest.raises(rl.InputError, match="missing"):
        fc.capture_eager(engine.add, encrypted())


def test_keywords_take_the_order_of_the_parameters(engine):
    compilation = fc.capture_eager(lambda a, b: engine.subtract(a, b), b=encrypted(), a=encrypted())
    assert_decrypts_to(OperationBackend().link(compilation)(encrypted(0), encrypted(1)), values(0) - values(1))


def test_a_call_must_repeat_what_the_capture_fixed(engine):
    x, w = encrypted(), values()

    def function(x, w, shift, finish):
        return finish(engine.add_plaintext(engine.rotate(x, shift), w * (1 / len(w))))

    executable = linked(function, x, w, np.int64(1), engine.negate)
    for call in [(x, w), (x, w.numpy(), np.int64(1), engine.negate), (x, w, 1, engine.negate)]:
        assert_decrypts_to(executable(*call), -(w.roll(1) + w / len(w)))
    for call, message in [
        ((x, w, np.int64(2), engine.negate), "shift differs"),
        ((x, w, 1, engine.conjugate), "finish differs"),
        ((x, w[:4]), r"shape \(4,\), but was captured with \(32,\)"),
    ]:
        with pytest.raises(rl.InputError, match=message):
            executable(*call)


def test_an_overridden_method_of_the_engine_is_not_ignored():
    class Doubling(rl.CkksEngine):
        def negate(self, x):
            return super().negate(self.add(x, x))

    engine = Doubling(ring().config, ring().keys)
    with pytest.raises(rl.CaptureError, match="Doubling overrides negate"):
        fc.capture_eager(lambda x: engine.negate(x), encrypted())


def test_only_an_iterator_among_the_arguments_may_be_advanced(engine):
    shifts = iter([1, 2])
    with pytest.raises(rl.CaptureError, match=r"test_capture.py:\d+: The function advances an iterator"):
        fc.capture_eager(lambda x: engine.rotate(x, next(shifts)), encrypted())
    executable = linked(lambda x, shifts: engine.rotate(x, next(shifts)), encrypted(), shifts)
    assert_decrypts_to(executable(encrypted()), values().roll(1))


def test_an_error_inside_the_standard_library_names_the_users_line(engine):
    with pytest.raises(rl.CaptureError, match=r"test_capture.py:\d+: .*'bond'"):
        fc.capture_eager(lambda x: engine.bootstrap(x, bond=2), encrypted())
