"""Scores every row of scikit-learn's breast cancer table in one encrypted call, then retrains under the same keys."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import ringloom as rl


class Classifier(nn.Module):
    """Logistic regression on the raw table, whose columns run from thousandths to thousands."""

    def __init__(self, table: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.mean, self.deviation = table.mean(0), table.std(0)
        fitted = LogisticRegression().fit((table - self.mean) / self.deviation, labels)
        self.weight, self.bias = torch.tensor(fitted.coef_[0]), float(fitted.intercept_[0])

    def forward(self, table: Tensor) -> Tensor:
        return torch.sigmoid((table - self.mean) / self.deviation @ self.weight + self.bias)


def show(title: str, encrypted: Tensor, clear: Tensor, labels: Tensor) -> None:
    right = ((encrypted > 0.5) == labels).sum()
    print(f"{title}: {right} of {len(labels)} rows right, largest error {(encrypted - clear).abs().max():.1e}")


def main() -> None:
    table, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    model = Classifier(table[:400], labels[:400]).eval()
    circuit = rl.build(model, table, calibration=table)
    print(circuit.report())

    client = circuit.new_client()
    encrypted_table = client.encrypt(table)
    server = circuit.server(client.evaluation_keys)
    show("Trained on 400 rows", client.decrypt(server(encrypted_table)), model(table), labels)

    # Keys and ciphertexts belong to the interface, so the client does nothing when the weights change.
    retrained = Classifier(table, labels).eval()
    update = rl.build(retrained, table, calibration=table, interface=circuit.interface)
    server = update.server(client.evaluation_keys)
    show("Retrained on all rows", client.decrypt(server(encrypted_table)), retrained(table), labels)


if __name__ == "__main__":
    main()
