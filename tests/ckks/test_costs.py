import math

import pytest

import ringloom as rl
from ringloom import compile as fc
from ringloom.ckks.costs import measuring
from ringloom.ckks.costs.model import DEFAULT_COSTS, ratios_of
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.state import fresh


@pytest.mark.parametrize("model", [DEFAULT_COSTS, fc.CostModel(transfer=1e-3), fc.CostModel(product=1e-4, call=0)])
def test_ratios_are_those_of_whole_operations_under_real_parameters(model):
    config = rl.CkksConfig(log_n=15, max_depth=15, scale_bits=40)
    x, ratios = fresh(config, 0), ratios_of(model)

    def seconds(name, *operands):
        getattr(counter := CostCounter(config, model), name)(*operands)
        return counter.seconds

    rotation = seconds("rotate", x, 1)
    assert ratios.addition == pytest.approx(seconds("add", x, x) / rotation, rel=0.05)
    assert ratios.multiplication == pytest.approx(seconds("multiply_rescale", x, x) / rotation, rel=0.1)
    assert ratios_of(model.scaled(7)) == pytest.approx(ratios)


@pytest.mark.parametrize("machine", [DEFAULT_COSTS.scaled(3), fc.CostModel(200e-6, 8e-6, 10e-6, 90e-6)])
def test_a_fit_on_noisy_timings_predicts_work_that_was_not_among_them(machine, monkeypatch):
    timings, errors = measuring.timings, [1.05, 0.95, 1.04, 0.97, 1.05]
    monkeypatch.setattr(measuring, "_seconds", lambda *_: math.nan)
    monkeypatch.setattr(
        "ringloom.ckks.costs.model.timings",
        lambda *where: [
            each._replace(seconds=machine.seconds(each.work) * error)
            for each, error in zip(timings(*where), errors, strict=True)
        ],
    )
    fitted, config = fc.CostModel.measure(), rl.CkksConfig.for_bootstrapping()
    for work in (
        lambda on, x: on.bootstrap(x),
        lambda on, x: on.polynomial(x, [0.1] * 8),
        lambda on, x: on.rotate(x, 1),
    ):
        counter = CostCounter(config)
        work(counter, fresh(config, 0))
        assert fitted.seconds(counter) == pytest.approx(machine.seconds(counter), rel=0.12)
        assert DEFAULT_COSTS.seconds(counter) != pytest.approx(machine.seconds(counter), rel=0.12)


def test_a_measured_model_predicts_an_operation_that_it_did_not_time():
    config = rl.CkksConfig(log_n=14, max_depth=6)
    secret = rl.SecretKey.generate(config)
    engine, x = rl.CkksEngine(config, secret.evaluation_keys()), secret.encrypt([0.5])
    counter = CostCounter(config, fc.CostModel.measure())
    counter.polynomial(x.state, [0.1] * 8)
    series = fc.compile(lambda x: engine.polynomial(x, [0.1] * 8))
    seconds = min(fc.profile(series, x).seconds for _ in range(5))
    assert 1 / 5 < counter.seconds / seconds < 5


@pytest.mark.parametrize("price", [-1e-6, math.nan, math.inf, "fast", None, True, 1j])
@pytest.mark.parametrize("name", ["transform", "product", "transfer", "call"])
def test_a_price_is_a_number_of_seconds(name, price):
    with pytest.raises(rl.InputError, match=f"{name} is a number of seconds"):
        fc.CostModel(**{name: price})


def test_a_machine_takes_some_time_and_exists():
    with pytest.raises(rl.InputError, match="transform"):
        DEFAULT_COSTS.scaled(0)
    with pytest.raises(rl.DeviceError, match="no device 'tpu'"):
        fc.CostModel.measure("tpu")
