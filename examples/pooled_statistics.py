"""Three parties pool a million rows, and everyone learns only sums over all of them, from which statistics follow.

Each party holds a share of the key, so nobody can decrypt what another sends. It adds up its own rows, of which it may
have any number up to `LIMIT`, and encrypts those sums and their count. The server adds them. Division and root come
after decryption, as parties take only functions whose intervals the ranges prove. The rows are drawn from a seeded
distribution: an age in years and an income.
"""

import time

import torch
from torch import Tensor

import ringloom as rl

PARTIES = 3
LIMIT = 500_000
STUDIES = ((500_000, 300_000, 200_000), (120_000, 450_000, 64_001))
LOW, HIGH = torch.tensor([[18.0, 0.0], [90.0, 150_000.0]], dtype=torch.float64)
# Sums are taken about a typical row that all know, so that a variance is no small difference of large numbers.
CENTRE = torch.tensor([45.0, 50_000.0], dtype=torch.float64)


def terms(rows: Tensor) -> Tensor:
    """A party encrypts the sum of each of these over its rows."""
    x, y = (rows - CENTRE).T
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y])


def pool(*sums: Tensor) -> Tensor:
    return torch.stack(sums).sum(0)


def statistics(pooled: Tensor) -> dict[str, Tensor]:
    x, y, xx, yy, xy = pooled[1:] / pooled[0]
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


def main() -> None:
    torch.manual_seed(0)
    # No sum exceeds that of `LIMIT` rows in the farthest corner.
    most = LIMIT * terms(HIGH[None])[:, 0]
    circuit = rl.build(pool, (most,) * PARTIES, ranges=(-most, most), atol=1e-5 * most, parties=PARTIES)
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
        result = server(*[group.encrypt(terms(rows).sum(1), input=index) for index, rows in enumerate(held)])
        answers = statistics(group.decrypt(result, [party.decryption_share(result) for party in parties]))
        print(f"{' + '.join(f'{count:,}' for count in counts)} rows in {time.perf_counter() - started:.1f} s")

        table = torch.cat(held)
        clear = (*table.mean(0), *table.var(0, correction=0), table.T.corrcoef()[0, 1])
        for (name, answer), expected in zip(answers.items(), clear, strict=True):
            print(f"{name:20}{answer:12.6g}, relative error {abs(answer / expected - 1):.1e}")


if __name__ == "__main__":
    main()
