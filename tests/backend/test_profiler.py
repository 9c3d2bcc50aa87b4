import json
import time

import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom.backend import Implementation, OperationBackend
from ringloom.ckks.evaluators.cost import CostCounter
from tests.backend.toy import assert_same_bits, encrypted, linked, ring


def mixed(engine):
    def function(x):
        y = engine.rotate(x, 1)
        z = engine.add(x, y)
        return engine.polynomial(z, [0, 1, 0.5])

    return function, function.__code__.co_firstlineno


def test_time_is_given_by_operation_and_by_line(tmp_path):
    (function, first), x = mixed(ring().engine), encrypted()
    profile = fc.profile(linked(function, x), x)
    assert_same_bits(profile.result, linked(function, x)(x))
    assert set(profile.by_operation) == {"ringloom.fusion.region", "ringloom.ckks.polynomial"}
    rotation, addition, polynomial = (profile.by_line[f"{__file__}:{first + offset}"] for offset in (1, 2, 3))
    assert rotation > addition > 0
    assert rotation + addition == pytest.approx(profile.by_operation["ringloom.fusion.region"])
    assert rotation + addition + polynomial <= profile.seconds
    assert f"test_profiler.py:{first + 3}" in str(profile)

    trace = profile.chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text()) == trace
    earlier, later = trace["traceEvents"]
    assert (earlier["ph"], later["name"]) == ("X", "ringloom.ckks.polynomial")
    assert earlier["ts"] + earlier["dur"] <= later["ts"]


def test_measurements_calibrate_the_cost_model():
    engine, backend, x = ring().engine, OperationBackend(), encrypted()
    backend.register(Implementation("ringloom.ckks.negate", lambda op, context: lambda x: time.sleep(0.02) or x))
    profile = fc.profile(fc.compile(lambda x: engine.negate(x), backend=backend), x)
    counter = CostCounter(ring().config, profile.cost_model())
    counter.negate(x.state)
    assert counter.seconds == pytest.approx(profile.by_operation["ringloom.ckks.negate"])
    assert counter.seconds >= 0.02


def test_a_function_that_runs_no_program_is_refused():
    with pytest.raises(rl.InputError, match="executable"):
        fc.profile(ring().engine.negate, encrypted())
