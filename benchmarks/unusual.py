"""Counts how many fresh rows of light- and heavy-tailed data are refused, flagged, or silently wrong."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import ringloom as rl

COLUMNS, CALIBRATION = 16, 1024
DATA: dict[str, Callable[[int], Tensor]] = {
    "Gaussian": lambda rows: torch.randn(rows, COLUMNS),
    "log-normal": lambda rows: torch.randn(rows, COLUMNS).exp(),
    "Student t(4)": lambda rows: torch.distributions.StudentT(4.0).sample((rows, COLUMNS)),
}
MODELS: dict[str, Callable[[], list[nn.Module]]] = {
    "logistic": lambda: [nn.Linear(COLUMNS, 1), nn.Sigmoid()],
    "ReLU": lambda: [nn.Linear(COLUMNS, 32), nn.ReLU(), nn.Linear(32, 4)],
    "tanh": lambda: [nn.Linear(COLUMNS, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 4)],
    "norm": lambda: [nn.Linear(COLUMNS, 32), nn.LayerNorm(32), nn.Linear(32, 4), nn.Softmax(-1)],
}


def count(model: nn.Module, draw: Callable[[int], Tensor], rows: int, security: int | None) -> tuple[int, int, int]:
    """Simulates all rows, and encrypts each that is flagged or off by more than is allowed."""
    calibration, x = draw(CALIBRATION), draw(rows)
    circuit = rl.build(model, calibration[:1], calibration=calibration, tolerance=1e-2, security=security)
    (low, high), allowed = circuit.interface.ranges[0], circuit.report().allowed[0]
    x = x[((low <= x) & (x <= high)).all(1)]
    suspects = x[~((circuit.simulate(x, invalid="nan") - model(x)).abs() <= allowed).all(1)]
    if not len(suspects):
        return rows - len(x), 0, 0
    client = circuit.new_client()
    results = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(suspects)), invalid="nan")
    wrong = ((results - model(suspects)).abs() > 3 * allowed).any(1)
    return rows - len(x), int(results.isnan().any(1).sum()), int(wrong.sum())


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks unusual", description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--toy", action="store_true", help="use insecure toy rings")
    options = parser.parse_args(arguments)
    print(f"{f'of {options.rows:,} rows':26}{'refused':>9}{'flagged':>9}{'wrong':>9}")
    for name, layers in MODELS.items():
        for kind, draw in DATA.items():
            torch.manual_seed(0)
            model = nn.Sequential(*layers()).eval().requires_grad_(False)
            counts = count(model, draw, options.rows, None if options.toy else 128)
            print(f"{name:10}{kind:16}" + "".join(f"{each:9}" for each in counts), flush=True)
