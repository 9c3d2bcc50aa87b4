"""Three parties pool a million rows, and everyone learns only means, variances and a correlation.

Each party holds a share of the key, so nobody can decrypt what another sends. It adds up its own rows, of which it may
have any number up to `LIMIT`, and encrypts those sums and their count. The server pools them, divides and takes the
root. The rows are drawn from a seeded distribution: an age in years and an income.
"""

import time

import torch
from torch import Tensor

import ringloom as rl

PARTIES = 3
LIMIT = 500_000
# The circuit divides by the number of rows, so it needs to know the least that a party has.
LEAST = 50_000
STUDIES = ((500_000, 300_000, 200_000), (120_000, 450_000, 64_001))
LOW, HIGH = torch.tensor([[18.0, 0.0], [90.0, 150_000.0]], dtype=torch.float64)


def sums(rows: Tensor) -> Tensor:
    """What a party encrypts: the sums of 1, age, income, their squares and their product."""
    return torch.cat([torch.ones_like(rows[:, :1]), rows, rows * rows, rows.prod(1, keepdim=True)], 1).sum(0)


def statistics(*contributions: Tensor) -> dict[str, Tensor]:
    total = torch.stack(contributions).sum(0)
    moments = total[1:] / total[0]
    mean = moments[:2]
    variance, covariance = moments[2:4] - mean * mean, moments[4] - mean[0] * mean[1]
    return {"mean": mean, "variance": variance, "correlation": covariance / (variance[0] * variance[1]).sqrt()}


def draw_rows(count: int, age: float, spread: float, slope: float) -> Tensor:
    noise = torch.randn(2, count, dtype=torch.float64)
    ages = age + spread * noise[0]
    return torch.stack([ages, 50_000 + slope * (ages - age) + 1_000 * spread * noise[1]], 1).clamp(LOW, HIGH)


def made_up_study(number: int) -> tuple[Tensor, ...]:
    """It tells the compiler how large the statistics can get. The compiler never sees the real rows."""
    a, b, c = torch.rand(3).tolist()
    counts = ([LEAST] * PARTIES, [LIMIT] * PARTIES, torch.randint(LEAST, LIMIT, (PARTIES,)).tolist())[number % 3]
    return tuple(sums(draw_rows(1000, 38 + 14 * a, 9 + 6 * b, 1200 * c - 300)) * count / 1000 for count in counts)


def main() -> None:
    torch.manual_seed(0)
    samples = [made_up_study(number) for number in range(300)]
    bounds = (LEAST * sums(LOW[None]), LIMIT * sums(HIGH[None]))
    circuit = rl.build(statistics, samples[0], calibration=samples, ranges=bounds, parties=PARTIES)
    print(circuit.report())

    # In earnest each party runs on its own machine, and these lists are the files that they send each other.
    parties = [circuit.interface.new_party(index, group="incomes") for index in range(PARTIES)]
    first = [party.first_message() for party in parties]
    group = rl.Group(first, [party.second_message(first) for party in parties])
    server = circuit.server(group.evaluation_keys)

    for counts in STUDIES:
        held = [draw_rows(count, 44, 13, 500) for count in counts]
        started = time.perf_counter()
        result = server(*[group.encrypt(sums(rows), input=index) for index, rows in enumerate(held)])
        answers = group.decrypt(result, [party.decryption_share(result) for party in parties])
        print(f"{' + '.join(f'{count:,}' for count in counts)} rows in {time.perf_counter() - started:.1f} s")

        table = torch.cat(held)
        clear = {"mean": table.mean(0), "variance": table.var(0, correction=0), "correlation": table.T.corrcoef()[0, 1]}
        for name, expected in clear.items():
            error = ((answers[name] - expected) / expected).abs().max()
            print(f"{name:12}{answers[name].numpy()}, relative error {error:.1e}")


if __name__ == "__main__":
    main()
