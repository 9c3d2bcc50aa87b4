"""Trains logistic regression on the encrypted breast cancer table: 30 steps in one call, with no decryption between."""

import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import Tensor

import ringloom as rl

STEPS, RATE, HELD_OUT = 30, 0.5, 114


def loss(weights: Tensor, table: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(table @ weights, labels)


def train(table: Tensor, labels: Tensor) -> Tensor:
    def step(weights: Tensor) -> Tensor:
        return weights - RATE * torch.func.grad(loss)(weights, table, labels)

    return rl.repeat(STEPS, step, torch.zeros(table.shape[1]))


def load_table() -> tuple[Tensor, Tensor]:
    """Shuffled, standardised rows with a last column of ones for the intercept, and their labels."""
    table, labels = (torch.tensor(part, dtype=torch.float32) for part in load_breast_cancer(return_X_y=True))
    order = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
    return F.pad((table - table.mean(0)) / table.std(0), (0, 1), value=1.0)[order], labels[order]


def main() -> None:
    table, labels = load_table()
    training = table[HELD_OUT:], labels[HELD_OUT:]
    # A server that may not see the table calibrates on a public one like it.
    circuit = rl.build(train, training, calibration=[training])
    print(circuit.report())

    client = circuit.new_client()
    server, request = circuit.server(client.evaluation_keys), client.encrypt(*training)
    started = time.perf_counter()
    result = server(request)
    print(f"{STEPS} steps in {time.perf_counter() - started:.0f} s")

    encrypted, clear = client.decrypt(result), train(*training)
    print(f"Largest error in a weight: {(encrypted - clear).abs().max() / clear.abs().max():.1e} of the largest weight")
    for title, weights in (("PyTorch", clear), ("Encrypted", encrypted)):
        right = ((table[:HELD_OUT] @ weights > 0) == labels[:HELD_OUT]).sum()
        print(f"{title}: {right} of {HELD_OUT} held-out rows right")


if __name__ == "__main__":
    main()
