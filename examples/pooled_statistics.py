"""Three parties pool a million rows, and everyone learns only means, variances and a correlation.

Each party holds a share of the key, so nobody can decrypt the rows. A party may have any number of rows up to `LIMIT`:
it pads them with zeros, and encrypts their number too. The rows are drawn from a seeded distribution: an age in years
and an income.
"""

import time

import torch
from torch import Tensor

import ringloom as rl

PARTIES = 3
LIMIT = 500_000
STUDIES = ((500_000, 300_000, 200_000), (120_000, 450_000, 64_001))
LARGEST = torch.tensor([90.0, 150_000.0], dtype=torch.float64)


def statistics(*inputs: Tensor) -> dict[str, Tensor]:
    """The inputs are each party's padded rows and their number, in turn. Rows of zeros add nothing to a sum."""
    tables, count = inputs[::2], sum(inputs[1::2])
    weight = 1 / count
    mean = sum(table.sum(0) for table in tables) * weight
    variance = sum((table * table).sum(0) for table in tables) * weight - mean * mean
    covariance = sum((table[:, 0] * table[:, 1]).sum() for table in tables) * weight - mean[0] * mean[1]
    return {"mean": mean, "variance": variance, "correlation": covariance / (variance[0] * variance[1]).sqrt()}


def padded(rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([rows, rows.new_zeros(LIMIT - len(rows), 2)]), rows.new_tensor(len(rows))


def draw_rows(seed: int, counts: tuple[int, ...], age: float, spread: float, slope: float) -> tuple[Tensor, ...]:
    noise = torch.randn(2, sum(counts), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    ages = (age + spread * noise[0]).clamp(18, 90)
    incomes = (50_000 + slope * (ages - age) + 1_000 * spread * noise[1]).clamp(0, 150_000)
    return torch.stack([ages, incomes], 1).split(counts)


def build() -> rl.Circuit:
    # Made-up populations tell the compiler how large the statistics can get. It never sees the real rows.
    populations = [
        draw_rows(1, (200_000,) * PARTIES, 38, 9, -300),
        draw_rows(2, (350_000,) * PARTIES, 45, 12, 300),
        draw_rows(3, (LIMIT,) * PARTIES, 52, 15, 900),
    ]
    samples = [tuple(x for rows in population for x in padded(rows)) for population in populations]
    ranges = dict(enumerate([(0, LARGEST), (0, LIMIT)] * PARTIES))
    return rl.build(statistics, samples[0], calibration=samples, ranges=ranges, parties=PARTIES)


def main() -> None:
    circuit = build()
    print(circuit.report())

    # In earnest each party runs on its own machine, and these lists are the files that they send each other.
    parties = [circuit.interface.new_party(index, group="incomes") for index in range(PARTIES)]
    first = [party.first_message() for party in parties]
    group = rl.Group(first, [party.second_message(first) for party in parties])
    server = circuit.server(group.evaluation_keys)

    for counts in STUDIES:
        held = draw_rows(0, counts, 44, 13, 500)
        started = time.perf_counter()
        inputs = (x for rows in held for x in padded(rows))
        result = server(*[group.encrypt(x, input=position) for position, x in enumerate(inputs)])
        answers = group.decrypt(result, [party.decryption_share(result) for party in parties])
        print(f"{' + '.join(f'{count:,}' for count in counts)} rows in {time.perf_counter() - started:.1f} s")

        table = torch.cat(held)
        clear = {"mean": table.mean(0), "variance": table.var(0, correction=0), "correlation": table.T.corrcoef()[0, 1]}
        for name, expected in clear.items():
            error = ((answers[name] - expected) / expected).abs().max()
            print(f"{name:12}{answers[name].numpy()}, relative error {error:.1e}")


if __name__ == "__main__":
    main()
