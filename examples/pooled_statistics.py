"""Three parties encrypt their share of a million rows, and an analyst learns only means, variances and a correlation.

The rows are drawn from a seeded distribution: an age in years and an income.
"""

import time

import torch
from torch import Tensor

import ringloom as rl

SHARES = (500_000, 300_000, 200_000)


def statistics(*shares: Tensor) -> dict[str, Tensor]:
    table = torch.cat(shares)
    mean, variance = table.mean(0), table.var(0)
    centred = table - mean
    covariance = (centred[:, 0] * centred[:, 1]).sum() / (len(table) - 1)
    return {"mean": mean, "variance": variance, "correlation": covariance / (variance[0] * variance[1]).sqrt()}


def draw_shares(seed: int, age: float, spread: float, slope: float) -> tuple[Tensor, ...]:
    noise = torch.randn(2, sum(SHARES), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    ages = (age + spread * noise[0]).clamp(18, 90)
    incomes = (50_000 + slope * (ages - age) + 1_000 * spread * noise[1]).clamp(0, 150_000)
    return torch.stack([ages, incomes], 1).split(SHARES)


def main() -> None:
    # Made-up populations tell the compiler how large the statistics can get. It never sees the real rows.
    populations = [draw_shares(1, 38, 9, -300), draw_shares(2, 45, 12, 300), draw_shares(3, 52, 15, 900)]
    bounds = (torch.tensor([18.0, 0.0]), torch.tensor([90.0, 150_000.0]))
    circuit = rl.build(statistics, populations[0], calibration=populations, ranges=bounds)
    print(circuit.report())

    analyst = circuit.new_client()
    server = circuit.server(analyst.evaluation_keys)
    shares = draw_shares(0, 44, 13, 500)
    started = time.perf_counter()
    # An encryptor holds the public key alone: a party can add rows, and read nobody's.
    contributions = [analyst.encryptor().encrypt(share, input=party) for party, share in enumerate(shares)]
    answers = analyst.decrypt(server(*contributions))
    print(f"{sum(SHARES):,} rows in {time.perf_counter() - started:.1f} s")

    for name, clear in statistics(*shares).items():
        error = ((answers[name] - clear) / clear).abs().max()
        print(f"{name:12}{answers[name].numpy()}, relative error {error:.1e}")


if __name__ == "__main__":
    main()
