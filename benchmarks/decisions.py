"""Counts the wrong and the flagged decisions on fresh rows: in simulation, and for each suspect under encryption."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import ringloom as rl

TOLERANCE = 1e-3
CALIBRATION = 512
BATCH = 250
# A row is a suspect if its operands are within this many gaps of each other.
SUSPECT = 4
DATA: dict[str, Callable[[Tensor], Tensor]] = {"Gaussian": lambda z: z, "log-normal": lambda z: (7 + 1.5 * z).exp()}


class Case(NamedTuple):
    """`margin` is how far a row is from another decision, or None if the decision is exact."""

    model: Any
    margin: Callable[[Tensor], Tensor] | None
    distances: Callable[[Tensor], Tensor] | None = None
    """Those whose median sets the gap, if they are not the margins."""


class Counts(NamedTuple):
    """`wrong` are beyond the gap and `in_gap` within. `flagged` include the rows that `encrypt` refuses."""

    wrong: int
    in_gap: int
    flagged: int
    encrypted: int
    seconds: float


def _difference(x: Tensor) -> Tensor:
    return x[:, 0] + x[:, 2] - 2 * x[:, 1]


def _logistic(x: Tensor) -> Case:
    noise = torch.randn(len(x), generator=torch.Generator().manual_seed(2)) * _difference(x).abs().median()
    model = LogisticRegression().fit(x.numpy(), (_difference(x) + noise > 0).numpy())
    return Case(model, lambda x: torch.from_numpy(model.decision_function(x.numpy())))


CASES: dict[str, Callable[[Tensor], Case]] = {
    "inputs >": lambda _: Case(lambda x: x[:, 0] > x[:, 1], None),
    "computed >": lambda _: Case(lambda x: x[:, 0] + x[:, 2] > 2 * x[:, 1], _difference),
    "sign": lambda _: Case(lambda x: _difference(x).sign(), _difference),
    "where": lambda _: Case(lambda x: torch.where(x[:, 0] + x[:, 2] > 2 * x[:, 1], 1000.0, 0.0), _difference),
    "argmax": lambda _: Case(
        lambda x: x.argmax(1), lambda x: x.topk(2).values.diff()[:, 0], lambda x: x - x.roll(1, 1)
    ),
    "logistic predict": _logistic,
}


def judge(name: str, data: str, rows: int, security: int | None = 128) -> Counts:
    normal = torch.randn(CALIBRATION + rows, 3, generator=torch.Generator().manual_seed(1))
    calibration, x = DATA[data](normal).split([CALIBRATION, rows])
    model, margin, distances = CASES[name](calibration)
    circuit = rl.build(model, calibration[:BATCH], calibration=calibration, tolerance=TOLERANCE, security=security)
    low, high = circuit.interface.ranges[0]
    x = x[((low <= x) & (x <= high)).all(1)]
    expected = torch.as_tensor(model(x) if callable(model) else model.predict(x.numpy())).double()
    gaps = torch.full((len(x),), torch.inf)
    if margin is not None:
        gaps = margin(x).abs() / (TOLERANCE * (distances or margin)(calibration).abs().median())

    def errs(y: Tensor, at: Any = slice(None)) -> Tensor:
        return (y - expected[at]).abs() > TOLERANCE * expected.abs().max()

    y = circuit.simulate(x, invalid="nan").double()
    suspects = (y.isnan() | errs(y) | (gaps < SUSPECT)).nonzero().flatten()
    # Each suspect runs among ordinary rows, which it must not take with it.
    chosen = torch.cat([suspects, torch.arange(BATCH - len(suspects) % BATCH)])
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(x[chosen]))
    real = client.decrypt(result, invalid="nan").double()
    flagged, wrong = y.isnan(), errs(y)
    flagged[chosen] |= real.isnan()
    wrong[chosen] |= errs(real, chosen)
    counts = (wrong & (gaps >= 1)).sum(), (wrong & (gaps < 1)).sum(), flagged.sum() + rows - len(x)
    return Counts(*map(int, counts), len(suspects), circuit.summary.seconds)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks decisions", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args(arguments)
    print(f"{'':30}{'wrong':>8}{'in gap':>8}{'flagged':>9}{'suspects':>10}{'estimate':>10}   ({options.rows:,} rows)")
    for name in options.cases:
        for data in DATA:
            wrong, in_gap, flagged, encrypted, seconds = judge(name, data, options.rows)
            print(f"{name:18}{data:12}{wrong:8}{in_gap:8}{flagged:9}{encrypted:10}{seconds:8.2f} s", flush=True)
