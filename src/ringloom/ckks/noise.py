"""The noise that each step adds: the standard deviation of a slot's real part, before the division by the scale.

Coefficients of variance v give a slot's real part the variance v·N/2. Noise that is a product with the secret is
Laplace-distributed across the slots, and the rest is Gaussian.

Encryption under the secret key adds 2.3·√N. Encryption under the public key and a rescale add N/6, and a rotation N/6
to N/3; the worst slot is then off by some eight deviations. The tests compare the noise after encryption,
multiplication and rotation with SEAL's, and allow one bit more.
"""

import math

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.rns.sampling import SIGMA


def encoding(period: int) -> float:
    """Of rounding the coefficients of a real plaintext. They come in equal pairs, so all of the error is real too."""
    return math.sqrt(period / 6)


def fresh(config: CkksConfig) -> float:
    """Of an encryption under the secret key, with its encoding."""
    return math.hypot(SIGMA * math.sqrt(config.slots), encoding(config.slots))


def _secret_weight(config: CkksConfig) -> float:
    """The sum of the squares of the secret's coefficients."""
    return config.holders * 2 * config.n / 3


def rounding(config: CkksConfig, components: int = 2) -> float:
    """Of a division: a rescale, the end of a key switch, or an encryption under the public key."""
    weight = _secret_weight(config)
    return math.sqrt(config.slots / 12 * sum((1, weight, 2 * weight**2)[:components]))


def key_coefficient(config: CkksConfig, relinearization: bool = False) -> float:
    """Of a coefficient of a key's error, and not of a slot. That of a joint relinearization key is s·e0 + u·e1 + e2."""
    products = 2 * _secret_weight(config) if relinearization and config.parties else 0
    return SIGMA * math.sqrt(config.holders * (1 + products))


def key_error(config: CkksConfig, depth: int, relinearization: bool = False) -> float:
    """Of the digits times the key's error, over P."""
    switching, ring = config.switching(depth), config.ring
    special = ring.product(range(switching.basis.start, switching.modulus.start))
    digits = sum(len(digit) * (ring.product(digit) / special) ** 2 for digit in switching.digits)
    return key_coefficient(config, relinearization) * math.sqrt(config.slots * config.n * digits / 12)


def key_switch(config: CkksConfig, depth: int, relinearization: bool = False) -> float:
    """Of a rotation, a conjugation or a relinearization."""
    return math.hypot(key_error(config, depth, relinearization), rounding(config))
