"""One small object of every kind that has a file. `python -m tests.storage.specimens` saves them as the samples.

The samples stand for files that users already have: replace them only together with a new format version.
"""

from pathlib import Path

import torch

import ringloom as rl
from ringloom.circuit.saved.encrypted import save_nested

SAMPLES = Path(__file__).parent / "samples"
X = torch.tensor([[0.5, -1.0, 0.25], [0.0, 1.0, -0.75]])
SHIFT = torch.tensor([0.125, -0.25])
_WEIGHT = torch.tensor([[0.4375, -0.3125, 0.21875], [0.15625, 0.28125, -0.40625]])


def function(x, shift):
    hidden = x @ _WEIGHT.T + shift
    return {"square": hidden * hidden, "gate": torch.sigmoid(hidden)}


# So that the saved source locations do not depend on where the checkout lies.
function.__code__ = function.__code__.replace(co_filename="specimens.py")


def build():
    config = rl.CkksConfig(log_n=4, max_depth=4, scale_bits=30, security=None, digits=2)
    return rl.build(function, (X, SHIFT), ranges=(-1, 1), public=[1], tolerance=1e-2, security=None, config=config)


def save_all(folder):
    circuit = build()
    client = circuit.new_client()
    encrypted = client.encrypt(X)
    objects = {
        "circuit": circuit,
        "interface": circuit.interface,
        "client": client,
        "encryptor": client.encryptor(),
        "evaluation-keys": client.evaluation_keys,
        "encrypted-tensor": encrypted,
        "secret-key": client.secret,
        "public-key": client.secret.public_key(),
        "ciphertext": client.secret.encrypt(X),
    }
    for name, value in objects.items():
        value.save(folder / name, force=True)
    save_nested(circuit.server(client.evaluation_keys)(encrypted, SHIFT), folder / "encrypted-tensors")


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    save_all(SAMPLES)
