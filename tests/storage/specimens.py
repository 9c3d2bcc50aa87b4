"""One small object of every kind that has a file.

`python -m tests.storage.specimens FOLDER [bootstrapping]` saves them in a new folder of samples. The samples stand for
files that users already have, so never replace one: add folders with each new format version.
"""

import shutil
import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.ckks.parameters.chain import Chain
from ringloom.ckks.parameters.config import with_chain
from ringloom.client.saved.encrypted import save_nested
from ringloom.rns import primes_below

SAMPLES = Path(__file__).parent / "samples"
FOLDERS = sorted(SAMPLES.parent.glob("samples*"))
X = torch.tensor([[0.5, -1.0, 0.25], [0.0, 1.0, -0.75]])
SHIFT = torch.tensor([0.125, -0.25])
_WEIGHT = torch.tensor([[0.4375, -0.3125, 0.21875], [0.15625, 0.28125, -0.40625]])


def copy_samples(target, folder=SAMPLES):
    """Git checks files out for everyone to read, and a secret with that mode does not load."""
    for path in shutil.copytree(folder, target, dirs_exist_ok=True).iterdir():
        if (folder / path.name).exists():
            path.chmod(0o600)
    return target


def function(x, shift):
    hidden = x @ _WEIGHT.T + shift
    return {"square": hidden * hidden, "gate": torch.sigmoid(hidden)}


# So that the saved source locations do not depend on where the checkout lies.
function.__code__ = function.__code__.replace(co_filename="specimens.py")


def retuned(config):
    """The same arguments as a tuning might serve them: other special primes, other digits and another q_0."""
    *upper, last = config.chain.levels
    taken, count = config.chain.moduli, len(config.primes)
    specials = tuple(islice(primes_below(2**49, config.log_n, taken), 7))
    first = tuple(islice(primes_below(min(last.primes), config.log_n, taken + specials), len(last.primes)))
    levels = tuple(level._replace(specials=7) for level in (*upper, last._replace(primes=first)))
    digits = (1, *(min(6, count - start) for start in range(1, count, 6)))
    return with_chain(Chain(specials, levels, digits), **asdict(config))


def configuration(bootstrapping=False):
    if bootstrapping:
        return retuned(rl.CkksConfig.for_bootstrapping(log_n=4, security=None, max_depth=3))
    return rl.CkksConfig(log_n=4, max_depth=4, scale_bits=30, security=None, digits=2)


def build(config=None, step=rl.build, **options):
    options |= {"ranges": (-1, 1), "public": [1], "tolerance": 1e-2, "security": None}
    return step(function, (X, SHIFT), config=config or configuration(), **options)


def packed_compilation(config=None):
    """Stopped before the last two passes."""
    shares = torch.linspace(-1, 1, 9)
    captured = build(config, fc.capture_model, calibration=[(X * share, SHIFT * -share) for share in shares])
    return fc.Pipeline(fc.default_circuit_pipeline().passes[:-2]).run(captured)


def save_all(folder, config=None):
    folder.mkdir()
    circuit = build(config)
    client = circuit.new_client()
    encrypted = client.encrypt(X, invalid="nan")
    objects = {
        "circuit": circuit,
        "compilation": packed_compilation(config),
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
    save_all(Path(sys.argv[1]), configuration("bootstrapping" in sys.argv[2:]))
