"""Keys of a secret s = Σ s_i that nobody holds (Mouchet, Troncoso-Pastoriza, Bossuat and Hubaux 2021).

All parties take the same uniform polynomials a. A public or rotation key is linear in its secret, so the parties' own
keys add up to that of s. The relinearization key takes two rounds and a second secret u = Σ u_i. For a digit
of weight w:

    first round     h0_i = e - a·u_i + w·s_i        h1_i = e + a·s_i
    second round    b_i = e + s_i·h0 + (u_i - s_i)·h1, for the sums h0 and h1

Then b + h1·s = w·s² + s·e0 + u·e1 + e2, where e0, e1 and e2 are the sums of those errors. So (b, h1) is the key.

For n parties and errors of deviation σ, a coefficient of a joint public or rotation key has the error σ·√n, and one of
the relinearization key σ·n·√(4N/3). A product is relinearized before it is rescaled, which divides that large error
away. A party's share of the decryption of (c0, c1) is c1·s_i, flooded twice: in each coefficient, which hides the
secret, and as widely in each element of the tensor, which its copies cannot average away. The joint flooding, and the
rounding of a rescale or a key switch, grow by √n.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import operations
from ringloom.ckks.encoding import encode_rows, to_slots
from ringloom.ckks.keys import blurring
from ringloom.ckks.keys.encryption import public_basis
from ringloom.ckks.keys.evaluation import (
    EvaluationKeys,
    KeyName,
    KeyRequest,
    PublicKey,
    SwitchingKey,
    UnseededKey,
)
from ringloom.ckks.keys.flooding import coefficient_deviation, digest, flood, mask_name
from ringloom.ckks.keys.generation import PUBLIC, KeyMaker, digit_seeds
from ringloom.ckks.layout import Floats, Layout
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.values import Ciphertext
from ringloom.rns import Residues, Runner, sampling
from ringloom.rns.sampling import Seeds
from ringloom.support.arrays import on_host, shown

Words = NDArray[np.int64]
Parts = Mapping[str, Words]
"""What a party publishes in a round, or the sum of that over the parties: [digits, limbs, N] by name."""

_RELINEARIZATION: KeyName = "relinearization"
_H0, _H1, _B = "h0", "h1", "b"


class Setting(NamedTuple):
    """What the parties agree on beforehand. `seed` is public, and has to depend on all the rest."""

    config: CkksConfig
    request: KeyRequest
    seed: bytes

    @property
    def uniform(self) -> Seeds:
        return sampling.derived(self.seed, "uniform")

    @property
    def linear(self) -> KeyRequest:
        """The switching keys that one round gives."""
        return KeyRequest(tuple(entry for entry in self.request if entry[0] != _RELINEARIZATION))

    @property
    def relinearization_depth(self) -> int | None:
        return dict(self.request).get(_RELINEARIZATION)

    @property
    def first_depths(self) -> dict[str, int | None]:
        """The depth of the key behind each part of the first round. None stands for the public key."""
        depths: dict[str, int | None] = {PUBLIC: None, **{str(name): depth for name, depth in self.linear}}
        return depths | dict.fromkeys(() if (depth := self.relinearization_depth) is None else (_H0, _H1), depth)

    @property
    def second_depths(self) -> dict[str, int | None]:
        return {} if (depth := self.relinearization_depth) is None else {_B: depth}


def extent(config: CkksConfig, depth: int | None) -> tuple[range, int]:
    """The limbs and the digits of a part."""
    if depth is None:
        return public_basis(config, 0), 1
    return config.switching(depth).basis, len(config.switching(depth).digits)


class SecretShare:
    """One party's s_i. All that it publishes is a function of its secret `seed`, the setting and the request alone.

    Two answers with fresh errors would let those be averaged away. Each other request gets independent errors.
    """

    def __init__(self, setting: Setting, seed: bytes) -> None:
        self._setting, self._config, self._runner = setting, setting.config, Runner(setting.config.ring)
        self._seed = sampling.derived(seed, "setting")(setting.seed.hex())

    def _ternary(self, name: str) -> Words:
        return sampling.ternary(sampling.derived(self._seed, "secrets")(name), self._config.n)

    def _residues(self, coefficients: Words) -> Residues:
        return self._runner.from_integers(coefficients[None], range(len(self._config.ring.moduli)))

    @cached_property
    def _secret(self) -> Residues:
        return self._residues(self._ternary("s"))

    def _maker(self, purpose: str) -> KeyMaker:
        return KeyMaker(self._config, self._setting.uniform, sampling.derived(self._seed, f"errors of {purpose}"))

    def first_round(self) -> Parts:
        own = self._maker("linear keys").keys(self._secret, b"", self._setting.linear)
        parts = {PUBLIC: own.public.data, **{str(name): key.data for name, key in own.switching.items()}}
        if (depth := self._setting.relinearization_depth) is not None:
            s, u = self._ternary("s"), self._ternary("u")
            for name, pair in ((_H0, (s, u)), (_H1, (0 * s, -s))):
                source, target = map(self._residues, pair)
                parts[name] = self._maker(name).switching_key(_RELINEARIZATION, source, target, depth).data
        return {name: on_host(data) for name, data in parts.items()}

    def second_round(self, first: Parts) -> Parts:
        """From the sum of the first round. The caller has to see to it that there is never another."""
        if (depth := self._setting.relinearization_depth) is None:
            return {}
        basis, count = extent(self._config, depth)
        errors = digit_seeds(sampling.derived(self._seed, f"errors of {_B}"), digest(first).hex(), count)
        maker, difference = self._maker(_B), self._residues(self._ternary("s") - self._ternary("u"))
        digits = (
            maker.digit(error, Residues(h1[None], basis), difference, self._secret, Residues(h0[None], basis))
            for error, h0, h1 in zip(errors, first[_H0], first[_H1], strict=True)
        )
        return {_B: np.concatenate(list(map(on_host, digits)))}

    def decryption(self, request: "DecryptionRequest", common: Floats) -> Residues:
        """c1·s_i, plus noise that is wide enough by itself to drown the ciphertext's, plus `common` in the slots."""
        runner, mask = self._runner, request.mask
        product = runner.run(operations.multiply, mask, self._secret, mask.basis)
        seeds = sampling.derived(self._seed, f"flooding of {request.name.hex()}")
        flooded = flood(runner, product, request.deviation, seeds)
        encoded = encode_rows(runner, common[None], request.scale, mask.basis)
        share: Residues = runner.run(operations.add, flooded, encoded, mask.basis)
        return share

    def common_noise(self, name: bytes, layout: Layout, flooding: float, blur: Floats | float) -> Floats:
        """[count, period]: Gaussian noise of deviation `flooding`, plus uniform noise within ±blur, for each element.

        `name` has to depend on the other arguments, and on the masks of the tensor's ciphertexts.
        """
        seeds = sampling.derived(self._seed, f"common noise of {name.hex()}")
        return blurring.common_gaussian(seeds, layout, flooding) + blurring.common_uniform(seeds, layout, blur)


class DecryptionRequest(NamedTuple):
    """The second component of a ciphertext, and the width of the flooding. `name` is a digest of the two.

    The flooding of the coefficients depends on nothing else, so that a mask gets the same in whatever result it comes.
    """

    mask: Residues
    scale: float
    deviation: float
    name: bytes

    @classmethod
    def of(cls, x: Ciphertext, flooding: float) -> "DecryptionRequest":
        """For two components in the NTT domain at their depth's own scale, and the deviation that a slot is to get."""
        mask = Residues(on_host(x.residues.data)[1:], x.residues.basis)
        scale = x.config.scale_at(x.depth)
        deviation = coefficient_deviation(x.config, scale, flooding)
        return cls(mask, scale, deviation, mask_name(x, deviation))


def _reduced(config: CkksConfig, basis: range, words: Words) -> Words:
    return np.remainder(words, np.array(config.ring.moduli[basis.start : basis.stop])[:, None], out=words)


class Sum:
    """Adds up a round as its messages come, so that only one need be in memory. An int64 holds 2^13 residues."""

    def __init__(self, config: CkksConfig, depths: Mapping[str, int | None]) -> None:
        self._config, self._extents = config, {name: extent(config, depth) for name, depth in depths.items()}
        self._totals = {
            name: np.zeros((count, len(basis), config.n), np.int64) for name, (basis, count) in self._extents.items()
        }

    def add(self, parts: Parts) -> None:
        for name, total in self._totals.items():
            total += parts[name]

    def total(self) -> Parts:
        return {name: _reduced(self._config, self._extents[name][0], x) for name, x in self._totals.items()}


def joint_public_key(setting: Setting, key_id: bytes, first: Parts) -> PublicKey:
    """From the sum of the first round."""
    (seed,) = digit_seeds(setting.uniform, PUBLIC, 1)
    return PublicKey(setting.config, key_id, 0, first[PUBLIC], seed)


def joint_keys(setting: Setting, key_id: bytes, first: Parts, second: Parts) -> EvaluationKeys:
    """From the sums of both rounds."""
    keys: dict[KeyName, SwitchingKey] = {}
    for name, depth in setting.request:
        if name == _RELINEARIZATION:
            keys[name] = UnseededKey(depth, second[_B], (), first[_H1])
        else:
            data = first[str(name)]
            keys[name] = SwitchingKey(depth, data, digit_seeds(setting.uniform, name, len(data)))
    return EvaluationKeys(joint_public_key(setting, key_id, first), keys)


def joint_slots(x: Ciphertext, shares: list[Words]) -> NDArray[np.complex128]:
    """The slots of c0 + Σ shares."""
    basis = x.residues.basis
    message = _reduced(x.config, basis, sum(shares, on_host(x.residues.data)[:1]))
    return to_slots(Runner(x.config.ring).to_floats(Residues(shown(message), basis))[0], x.scale)
