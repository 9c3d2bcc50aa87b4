"""Keys and engines on toy rings, for the tests of this package."""

from dataclasses import dataclass

import numpy as np

import ringloom as rl


@dataclass
class Rig:
    config: rl.CkksConfig
    secret: rl.SecretKey
    engine: rl.CkksEngine
    random: np.random.Generator

    def values(self, *batch, complex=False):
        real, imaginary = self.random.uniform(-1, 1, (2, *batch, self.config.slots))
        return real + 1j * imaginary if complex else real

    def error(self, x, expected):
        return self.secret.decrypt(x, complex=True).numpy() - expected

    def check(self, x, expected, tolerance=1e-7):
        assert np.abs(self.error(x, expected)).max() < tolerance


def make_rig(config=None, seed=0, cache_bytes=None, **keys):
    config = config or rl.CkksConfig(6, 6, security=None)
    secret = rl.SecretKey.generate(config)
    engine = rl.CkksEngine(config, keys=secret.evaluation_keys(**keys), cache_bytes=cache_bytes)
    return Rig(config, secret, engine, np.random.default_rng(seed))


def product(engine, a, b):
    return engine.rescale(engine.relinearize(engine.multiply(a, b)))


def rms(error):
    return float(np.sqrt(np.mean(np.real(error) ** 2)))
