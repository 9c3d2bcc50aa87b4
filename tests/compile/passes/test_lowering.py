"""What the passes of the lower-and-fuse recipe do, and what they leave alone."""

import functools
import weakref
from collections import Counter

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import jit
from ringloom.backend import OperationBackend
from ringloom.backend.running.schedule import observing
from ringloom.compile.passes.lowering import select_ntt_schedule
from ringloom.ir import get_attribute, set_attribute
from ringloom.kernels.cpu.ntt import SCHEDULES
from tests.backend.toy import (
    SHIFTS,
    assert_decrypts_to,
    assert_same_bits,
    encrypted,
    linked,
    lowered,
    names,
    parsed,
    ring,
    values,
)


def plans(executable, *arguments):
    found = []

    def observer(op, run):
        if hasattr(run.func, "plan"):
            found.append(run.func.plan(*run.args))
        return run()

    executable(*arguments)
    with observing(observer):
        executable(*arguments)
    return found


def total(engine, terms):
    result = terms[0]
    for term in terms[1:]:
        result = engine.add(result, term)
    return result


def test_an_elementwise_region_is_one_kernel_with_no_intermediate_that_reads_each_input_once():
    engine = ring().engine
    xs, plaintexts = [encrypted(i) for i in range(32)], [engine.encode(values(40 + i)) for i in range(32)]

    def function(xs, plaintexts):
        return total(engine, [engine.multiply_plaintext(x, p) for x, p in zip(xs, plaintexts, strict=True)])

    executable = linked(function, xs, plaintexts)
    (plan,) = plans(executable, xs, plaintexts)
    (launch,) = plan.launches
    (stage,) = launch.stages
    assert plan.temporaries == []
    assert len(launch.reads) == 3 * 32
    # Within its one pass over a tile, the kernel loads each component once, and each plaintext for both components.
    loads = Counter(source.location for step in stage for source in step.sources if source.location in launch.reads)
    assert sorted(Counter(loads.values()).items()) == [(1, 64), (2, 32)]
    assert plan.work.reductions < plan.work.products / 4
    assert_same_bits(executable(xs, plaintexts), function(xs, plaintexts))


def test_rotations_of_one_value_share_one_decomposition_and_one_division():
    engine, x = ring().engine, encrypted()
    plaintexts = [engine.encode(values(shift + 9)) for shift in SHIFTS]

    def function(x):
        products = [engine.multiply_plaintext(engine.rotate(x, k), p) for k, p in zip(SHIFTS, plaintexts, strict=True)]
        return engine.rescale(total(engine, products))

    executable = linked(function, x)
    (plan,), (single,) = plans(executable, x), plans(linked(lambda x: engine.negate(engine.rotate(x, 1)), x), x)
    assert plan.work.transforms == single.work.transforms
    assert names(executable).count("rns.divide") == 2
    assert_decrypts_to(executable(x), sum(values().roll(k) * values(k + 9) for k in SHIFTS))


def test_a_plaintext_argument_is_extended_once_for_as_long_as_it_lives():
    engine, x, backend = ring().engine, encrypted(), OperationBackend(cache_bytes=1 << 30)

    def function(x, plaintexts):
        return total(engine, [engine.multiply_plaintext(engine.rotate(x, k), p) for k, p in enumerate(plaintexts, 1)])

    first, second = ([engine.encode(values(seed + k)) for k in (1, 2, 3)] for seed in (0, 10))
    executable, sizes = linked(function, x, first, backend=backend), []
    for plaintexts, seed in ((first, 0), (first, 0), (second, 10)):
        assert_decrypts_to(executable(x, plaintexts), sum(values().roll(k) * values(seed + k) for k in (1, 2, 3)))
        sizes.append(backend.cache.nbytes)
    del plaintexts, second
    assert sizes[0] == sizes[1] == backend.cache.nbytes < sizes[2]


def test_a_long_sum_of_key_switches_is_cut_between_them():
    engine, xs = ring().engine, [encrypted(seed) for seed in range(24)]
    executable = linked(lambda xs: functools.reduce(engine.add, (engine.rotate(x, 1) for x in xs)), xs)
    regions = [op for op in executable.program.walk() if op.name == "ringloom.fusion.region"]
    assert len(regions) > 1
    assert max(len(op.results) for op in regions) <= 4
    assert_decrypts_to(executable(xs), sum(values(seed) for seed in range(24)).roll(1))


def test_a_division_is_not_moved_past_a_ciphertext_factor_or_where_it_saves_nothing():
    engine, x = ring().engine, encrypted()

    def function(x):
        y = engine.rotate(x, 1)
        return engine.add(engine.multiply(y, x), engine.multiply(engine.rotate(x, 2), x)), engine.add(y, x)

    for result, expected in zip(linked(function, x)(x), function(x), strict=True):
        assert_same_bits(result, expected)


def test_a_chain_of_key_switches_is_right_where_few_special_primes_are_used():
    engine, x = ring(digits=1).engine, encrypted(toy=ring(digits=1), depth=4)
    assert engine.config.switching(4).factor != 1
    result = fc.compile(lambda x: engine.rotate(engine.add(engine.rotate(x, 1), engine.rotate(x, 2)), 3))(x)
    assert_decrypts_to(result, values().roll(4) + values().roll(5), toy=ring(digits=1))


def test_the_work_of_a_chain_grows_linearly():
    engine, x = ring().engine, encrypted()

    def work(length):
        def chain(x):
            for _ in range(length):
                x = engine.add(x, engine.rotate(x, 1))
            return x

        executable = linked(chain, x, without=["share-divisions"])
        launches = [launch for plan in plans(executable, x) for launch in plan.launches]
        return sum(len(launch.rows) * len(step.sources) for launch in launches for step in launch.steps)

    assert work(6) - work(5) == work(4) - work(3)


def test_the_recipe_inserts_no_rescale_and_no_relinearization_unless_asked():
    source = fc.capture(lambda x: x * x, inputs={"x": fc.encrypted()})
    pipeline = fc.default_lower_and_fuse_pipeline(keys=ring().keys)
    plain = OperationBackend().link(pipeline.run(source))(encrypted())
    assert (plain.components, plain.depth) == (3, 0)
    asked = pipeline.before("assign-ckks-states", fc.InsertRelinearizationPass(), fc.InsertRescalePass())
    result = OperationBackend().link(asked.run(source))(encrypted())
    assert (result.components, result.depth) == (2, 1)
    assert_decrypts_to(result, values() ** 2)


def test_without_a_configuration_the_recipe_reports_what_it_awaits_and_can_run_again():
    pipeline = fc.default_lower_and_fuse_pipeline()
    assert pipeline.names.count("eliminate-dead-values") > 1 < pipeline.names.count("prepare-operands")
    partial = pipeline.run(fc.capture(lambda x: torch.roll(x * 2.0, 1, -1), inputs={"x": fc.encrypted()}))
    assert "ckks.rotate" in names(partial)
    assert any("awaits a configuration" in line for report in partial.reports for line in report.diagnostics)
    with pytest.raises(jit.ProgramNotReadyError, match="CkksConfig"):
        OperationBackend().link(partial)
    whole = fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(partial)
    assert len(whole.reports) == 2 * len(pipeline.names)
    assert "fusion.region" in names(whole)
    assert_decrypts_to(OperationBackend().link(whole)(encrypted()), 2 * values().roll(1))


def request(compilation, name, implementation):
    for op in compilation.program.walk():
        if op.name == f"ringloom.ckks.{name}":
            set_attribute(op, "ringloom.implementation", implementation)
    return fc.default_lower_and_fuse_pipeline().run(compilation)


def test_a_whole_key_switch_stands_beside_exposed_arithmetic():
    engine, x = ring().engine, encrypted()

    def function(x):
        return engine.rescale(engine.negate(engine.relinearize(engine.multiply(engine.negate(x), x))))

    compilation = request(fc.capture_eager(function, x), "relinearize", "default")
    assert {"ckks.relinearize", "rns.multiply", "rns.divide"} <= set(names(compilation))
    assert_same_bits(OperationBackend().link(compilation)(x), function(x))


def test_an_operation_with_nothing_to_fuse_with_stays_whole_and_says_why():
    engine = ring().engine
    compilation = lowered(lambda x: engine.rotate(x, 1), encrypted())
    (decision,) = next(report for report in compilation.reports if report.name == "select-execution").decisions
    assert (decision.selected, decision.candidates) == ("default", ("default", "rns"))
    assert "ckks.rotate" in names(compilation)


def test_past_the_budget_the_operations_with_fewest_limbs_stay_whole():
    engine, x, y = ring().engine, encrypted(depth=2), encrypted(1)
    source = fc.capture_eager(lambda x, y: [engine.negate(engine.add(z, z)) for z in (x, y)], x, y)
    pipeline = fc.default_lower_and_fuse_pipeline().replace("select-execution", fc.SelectExecutionPass(budget=2))
    executable = OperationBackend().link(pipeline.run(source))
    deep, fresh = (result.owner.name for result in executable.program.function().get_return_op().operands)
    assert (deep, fresh) == ("ringloom.ckks.negate", "ringloom.fusion.region")
    assert_decrypts_to(executable(x, y)[0], -2 * values())


def test_polynomials_and_transforms_are_lowered_on_request():
    engine, x = ring().engine, encrypted()
    diagonals = {k: values(k + 9) / 4 for k in (0, 1, 2)}
    cases = {
        "polynomial": lambda x: engine.polynomial(x, [0.1, 0.5, 0.3, -0.2, 0.1]),
        "block_transform": lambda x: engine.linear_transform(x, diagonals),
    }
    for name, function in cases.items():
        assert f"ckks.{name}" in names(lowered(function, x))
        compilation = request(fc.capture_eager(function, x), name, "rns")
        assert f"ckks.{name}" not in names(compilation)
        assert_decrypts_to(OperationBackend().link(compilation)(x), ring().secret.decrypt(function(x)), 1e-8)


@pytest.mark.parametrize("period", [4, 16, 32])
def test_a_lowered_transform_gives_the_bits_of_the_engine(period):
    config = rl.CkksConfig(6, 2, 30, security=None)
    secret = rl.SecretKey.generate(config)
    engine, x = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=[1, 2])), secret.encrypt(values())
    diagonals = {k: values(k + 9)[:period].repeat(32 // period) for k in (0, 1, 2)}
    source = fc.capture_eager(lambda x: engine.linear_transform(x, diagonals), x)
    result = OperationBackend().link(request(source, "block_transform", "rns"))(x)
    assert (result.data == engine.linear_transform(x, diagonals).data).all()


def test_a_bootstrap_is_captured_and_fused():
    config = rl.CkksConfig.for_bootstrapping(6, 16, None, max_depth=1)
    secret = rl.SecretKey.generate(config)
    engine, x = rl.CkksEngine(config, keys=secret.evaluation_keys(bootstrap=True)), secret.encrypt(values(), depth=1)
    source = fc.capture_eager(lambda x: engine.bootstrap(x, real=True), x)
    for compilation in (fc.default_lower_and_fuse_pipeline().run(source), request(source, "bootstrap", "rns")):
        result = OperationBackend().link(compilation)(x)
        assert result.depth == 0
        assert (secret.decrypt(result) - values()).abs().max() < 1e-3
    assert "ckks.bootstrap" not in names(compilation)


def test_a_requested_lowering_that_cannot_be_done_names_what_is_missing():
    text = """func.func @main(%x: CT) -> CT {
      %y = ringloom.ckks.negate(%x) {ringloom.implementation = "rns"} : CT
      func.return %y : CT
    }"""
    with pytest.raises(fc.PassError, match="awaits its depth"):
        fc.default_lower_and_fuse_pipeline().run(parsed(text))


def test_changes_of_domain_are_operations_and_inverse_pairs_cancel():
    engine, x = ring().engine, encrypted()
    there = lowered(lambda x: engine.from_ntt(engine.negate(x)), x)
    assert names(there).count("ntt.inverse") == 2
    back = lowered(lambda x: engine.add(engine.to_ntt(engine.from_ntt(x)), engine.from_ntt(x)), x)
    assert not [name for name in names(back) if "ntt" in name]
    assert_same_bits(OperationBackend().link(back)(x), engine.add(x, x))


def test_a_cast_changes_no_bytes_so_a_false_one_is_caught():
    text = """func.func @main(%x: CT) -> CT {
      %c = ringloom.cast(%x) : FRESH
      %y = ringloom.ckks.negate(%c) : CT
      %z = ringloom.ckks.add(%y, %y) : CT
      func.return %z : CT
    }"""
    executable = OperationBackend().link(fc.default_lower_and_fuse_pipeline().run(parsed(text)))
    assert "fusion.region" in names(executable)
    assert_decrypts_to(executable(encrypted()), -2 * values())
    with pytest.raises(rl.StateError, match="lowered for"):
        executable(encrypted(scale=2.0**35))


EFFECT = """func.func @main(%x: FRESH) -> (CT, CT) {
  %a = ringloom.ckks.rotate(%x) {shift = 1} : CT
  %b = ringloom.ckks.negate(%a) : CT
  BETWEEN
  %c = ringloom.ckks.rotate(%x) {shift = 2} : CT
  %d = ringloom.ckks.add(%b, %c) : CT
  func.return %b, %d : CT, CT
}"""


@pytest.mark.parametrize(
    ("between", "regions"),
    [("", 1), ('%m = ringloom.memory.transfer(%x) {device = "cpu"} : CT', 2), ('"my.log"() : () -> ()', 2)],
)
def test_a_region_keeps_what_outside_users_need_and_crosses_no_effect(between, regions):
    compilation = parsed(EFFECT.replace("BETWEEN", between))
    compilation.workspace["handlers"] = {"my.log": lambda op, operands, workspace: None}
    compilation = fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(compilation)
    outer = [op for op in compilation.program.function().body.ops if not op.name.endswith(("ref", "return"))]
    assert [op.name == "ringloom.fusion.region" for op in outer] == [True, False, True][: 2 * regions - 1]
    assert sum(len(op.results) for op in outer[::2]) == 2
    first, second = OperationBackend().link(compilation)(encrypted())
    assert_decrypts_to(first, -values().roll(1))
    assert_decrypts_to(second, values().roll(2) - values().roll(1))


def test_a_copy_has_storage_of_its_own():
    text = """func.func @main(%x: FRESH) -> (CT, CT) {
      %a = ringloom.memory.copy(%x) : CT
      %b = ringloom.memory.copy(%x) : CT
      func.return %a, %b : CT, CT
    }"""
    x = encrypted()
    a, b = OperationBackend().link(fc.default_lower_and_fuse_pipeline().run(parsed(text)))(x)
    assert len({y.data.data_ptr() for y in (a, b, x)}) == 3
    assert_same_bits(a, x)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ringloom.rns.add(%a, %n) : WIDE", "bases"),
        ("ringloom.ntt.forward(%a) : WIDE", "coefficient domain"),
        ("ringloom.rns.restrict(%n) : WIDE", "bases"),
        ("ringloom.rns.automorphism(%a) {galois = 4} : WIDE", "odd"),
        ("ringloom.rns.negate(%a) : !ringloom.polynomial<{}>", "basis"),
        ('ringloom.rns.lift(%a) : !ringloom.polynomial<{basis = [0, 99], domain = "ntt"}>', "other parameters"),
    ],
)
def test_malformed_arithmetic_never_reaches_a_kernel(line, complaint):
    start, stop = ring().config.basis(0).start, ring().config.basis(0).stop
    text = f"""func.func @main(%x: FRESH) {{
      %a, %b = ringloom.rns.unpack(%x) : WIDE, WIDE
      %n = ringloom.rns.restrict(%a) : !ringloom.polynomial<{{basis = [{start}, {stop - 1}], domain = "ntt"}}>
      %y = {line}
      func.return
    }}""".replace("WIDE", f'!ringloom.polynomial<{{basis = [{start}, {stop}], domain = "ntt"}}>')
    with pytest.raises(rl.RingloomError, match=complaint):
        OperationBackend().link(parsed(text))


def test_the_fastest_ntt_schedule_is_chosen_and_every_one_gives_the_same_bits(monkeypatch):
    toy = ring(9, 2, 2)
    engine, x = toy.engine, encrypted(toy=toy)
    source = fc.capture_eager(lambda x: engine.negate(engine.rotate(x, 1)), x)
    pipeline = fc.default_lower_and_fuse_pipeline().replace(
        "select-ntt-schedule", fc.SelectNttSchedulePass(min_log_n=9)
    )
    (decision,) = next(
        report for report in pipeline.run(source).reports if report.name == "select-ntt-schedule"
    ).decisions
    assert decision.reason.count("µs") == len(SCHEDULES)
    for fastest in SCHEDULES:
        seconds = {schedule: 1 - (schedule == fastest) / 2 for schedule in SCHEDULES}
        monkeypatch.setattr(select_ntt_schedule, "schedule_seconds", lambda *given, seconds=seconds: seconds)
        executable = OperationBackend().link(pipeline.run(source))
        assert get_attribute(executable.program.module, "ringloom.ntt_schedule") == fastest
        assert executable.context.engine.evaluator.runner.kernels.schedule == SCHEDULES[fastest]
        assert_same_bits(executable(x), engine.negate(engine.rotate(x, 1)))


def test_scheduling_lowers_the_peak_that_a_run_really_has():
    engine, x = ring().engine, encrypted()

    def function(x):
        return total(engine, [engine.multiply_plaintext(x, float(k)) for k in range(1, 21)])

    def peak(*without):
        executable = linked(function, x, without=["select-execution", "lower-ckks-to-rns", *without])
        alive, counts = weakref.WeakSet(), []

        def observer(op, run):
            if isinstance(result := run(), rl.Ciphertext):
                alive.add(result)
            counts.append(len(alive))
            return result

        with observing(observer):
            assert_same_bits(executable(x), function(x))
        return max(counts)

    assert (peak("schedule-for-memory"), peak()) == (21, 3)
