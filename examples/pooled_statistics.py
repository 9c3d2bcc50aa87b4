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
# Sums are taken about a typical row that all know, so that a variance is no small difference of large numbers.
CENTRE = torch.tensor([45.0, 50_000.0], dtype=torch.float64)
SUMS = 6


def terms(rows: Tensor) -> Tensor:
    """A party encrypts the sum of each of these over its rows."""
    x, y = (rows - CENTRE).T
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y])


def statistics(*sums: Tensor) -> dict[str, Tensor]:
    """Each party's sums in turn. As inputs of their own, they need no rotation keys."""
    count, *totals = (sum(sums[at::SUMS]) for at in range(SUMS))
    weight = 1 / count
    x, y, xx, yy, xy = (total * weight for total in totals)
    variances = xx - x * x, yy - y * y
    return {
        "mean age": x + CENTRE[0],
        "mean income": y + CENTRE[1],
        "variance of age": variances[0],
        "variance of income": variances[1],
        "correlation": (xy - x * y) / (variances[0] * variances[1]).sqrt(),
    }


def draw_rows(count: int, age: float, spread: float, slope: float) -> Tensor:
    noise = torch.randn(2, count, dtype=torch.float64)
    ages = age + spread * noise[0]
    return torch.stack([ages, 50_000 + slope * (ages - age) + 1_000 * spread * noise[1]], 1).clamp(LOW, HIGH)


def made_up_study(number: int) -> tuple[Tensor, ...]:
    """It tells the compiler how large the statistics can get. The compiler never sees the real rows."""
    a, b, c = torch.rand(3).tolist()
    counts = ([LEAST] * PARTIES, [LIMIT] * PARTIES, torch.randint(LEAST, LIMIT, (PARTIES,)).tolist())[number % 3]
    tables = [draw_rows(1000, 38 + 14 * a, 9 + 6 * b, 1200 * c - 300) for _ in counts]
    return tuple(x for rows, count in zip(tables, counts, strict=True) for x in terms(rows).mean(1) * count)


def main() -> None:
    torch.manual_seed(0)
    samples = [made_up_study(number) for number in range(300)]
    counts_allowed = dict.fromkeys(range(0, PARTIES * SUMS, SUMS), (LEAST, LIMIT))
    circuit = rl.build(statistics, samples[0], calibration=samples, ranges=counts_allowed, parties=PARTIES)
    print(circuit.report())

    # In earnest each party runs on its own machine, and these lists are the files that they send each other.
    parties = [circuit.interface.new_party(index, group="incomes") for index in range(PARTIES)]
    commitments = [party.commitment() for party in parties]
    first = [party.first_message(commitments) for party in parties]
    group = rl.Group(first, [party.second_message(first) for party in parties])
    server = circuit.server(group.evaluation_keys)

    for counts in STUDIES:
        held = [draw_rows(count, 44, 13, 500) for count in counts]
        started = time.perf_counter()
        sums = (x for rows in held for x in terms(rows).sum(1))
        result = server(*[group.encrypt(x, input=position) for position, x in enumerate(sums)])
        answers = group.decrypt(result, [party.decryption_share(result) for party in parties])
        print(f"{' + '.join(f'{count:,}' for count in counts)} rows in {time.perf_counter() - started:.1f} s")

        table = torch.cat(held)
        clear = (*table.mean(0), *table.var(0, correction=0), table.T.corrcoef()[0, 1])
        for (name, answer), expected in zip(answers.items(), clear, strict=True):
            print(f"{name:20}{answer:12.6g}, relative error {abs(answer / expected - 1):.1e}")


if __name__ == "__main__":
    main()
