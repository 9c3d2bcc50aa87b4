"""`write FOLDER` saves keys, operands and results on this machine. `check FOLDER` computes the results again on Arm."""

import sys
import warnings
from pathlib import Path

import numpy as np

import ringloom as rl
from ringloom.kernels.cpu.targets import current_target

# Every class of prime, a scale of two primes, and rings with one, two and three passes in a transform.
CONFIGS = [(8, 3, 30), (11, 4, 47), (13, 3, 50), (12, 2, 70), (15, 5, 40)]


def results(keys, x):
    engine = rl.CkksEngine(keys.config, keys=keys)
    square = engine.multiply(x, x)
    yield "sum", engine.add(x, engine.rotate(x, 1))
    yield "product", square
    yield "relinearized", engine.rescale(engine.relinearize(square))
    # At a larger scale the last bits of NumPy's Fourier transform would show, and those depend on the processor.
    yield "weighted", engine.multiply_plaintext(x, engine.encode(np.arange(8) / 8, scale=2.0**24))
    yield "conjugate", engine.conjugate(x)
    yield "polynomial", engine.polynomial(x, [0.5, 0.25, -0.125])
    yield from zip(["left", "right"], engine.rotate_many(x, [-3, 1]), strict=True)


def write(folder, config):
    secret, values = rl.SecretKey.generate(config), np.random.default_rng(0).uniform(-1, 1, config.slots)
    keys = secret.evaluation_keys(rotations=[1, -3], conjugation=True)
    given = {"keys": keys, "x": secret.encrypt(values)}
    for name, each in [("secret", secret), *given.items(), *results(**given)]:
        (folder / name).write_bytes(each.to_bytes())


def check(folder, config):
    assert current_target().name == "neon", current_target()
    secret, keys, x = (rl.load(folder / name) for name in ("secret", "keys", "x"))
    for name, each in results(keys, x):
        assert each.to_bytes() == (folder / name).read_bytes(), f"{name} differs under {config}"
    values = secret.decrypt(x)
    assert np.allclose(values, np.random.default_rng(0).uniform(-1, 1, config.slots), atol=1e-4)
    assert np.allclose(secret.decrypt(secret.encrypt(values)), values, atol=1e-4)
    print(f"The same bytes under {config}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "INSECURE")
    for number, arguments in enumerate(CONFIGS):
        (folder := Path(sys.argv[2], str(number))).mkdir(parents=True, exist_ok=True)
        {"write": write, "check": check}[sys.argv[1]](folder, rl.CkksConfig(*arguments, security=None))
