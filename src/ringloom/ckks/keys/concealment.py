"""Hides transparent ciphertexts: those whose first component alone shows their values.

Operands that cancel leave a mask, the components after the first, of zero as in x - x, or of mere rounding errors as in
rescale(a·(x + y)) - rescale(a·x) - rescale(a·y). Only the data can tell. So a result is examined when its data is first
read from outside, and a chain of operations neither pays for that nor waits for a GPU.
"""

from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from ringloom.ckks import operations
from ringloom.ckks.keys.encryption import encrypt_zero
from ringloom.ckks.keys.evaluation import PublicKey
from ringloom.ckks.values import Ciphertext
from ringloom.rns import Residues, Runner
from ringloom.rns.tracing import Deferred
from ringloom.support.arrays import Array, is_cpu, on_device, on_host
from ringloom.support.errors import MissingKeyError
from ringloom.support.memory import reports_exhaustion

T = TypeVar("T")

# A mask is small if all its coefficients lie this far below Q. A uniform one never does. One that comes from a
# cancellation brings noise N times its own size, so that above this bound next to nothing is left of the values.
_SMALL_BITS = 12
# `Runner.to_floats` tells no larger magnitudes apart.
_LARGEST_FLOAT = 1 << 899
# So many residues add up within an int64.
_WORDS_PER_SUM = 1 << 12


class _Unexamined(Deferred):
    """The residues of `source`, plus a fresh encryption of zero if it proves transparent when they are first read."""

    source: Ciphertext
    runner: Runner
    key: PublicKey | None

    def __init__(self, source: Ciphertext, runner: Runner, key: PublicKey | None) -> None:
        own = source.residues
        super().__init__(own.basis, own.batch_shape, own.device, source=source, runner=runner, key=key)

    @cached_property
    @reports_exhaustion
    def data(self) -> Array:
        x, runner = self.source, self.runner
        residues = Residues(on_device(x.residues.data, runner.device), self.basis)
        if not _is_transparent(runner, residues, x.state.ntt):
            return x.residues.data
        if self.key is None:
            raise MissingKeyError("This result would show its values. Give the engine keys, so that it can hide them.")
        zero = encrypt_zero(self.key, runner, x.depth, x.batch_shape)
        zero = zero if x.state.ntt else runner.run(operations.from_ntt, zero)
        # Of two threads that get here, both return the same.
        hidden = on_device(runner.run(operations.add, residues, zero, self.basis).data, x.residues.device)
        return self.__dict__.setdefault("data", hidden)


def conceal(x: Ciphertext, runner: Runner, key: PublicKey | None) -> Ciphertext:
    """x, with data that shows nothing without the secret key. Where that takes `key` and it is None, reading raises."""
    if x.seeds is not None or isinstance(x.residues, _Unexamined):
        return x
    residues = _Unexamined(x, runner, key)
    if (key is None or key.depth > x.depth) and is_cpu(x.residues.device):
        # A mask of zero shows at a glance, so that error is raised where it arises.
        leading = on_host(x.residues.data)[..., 1:, 0, :8]
        if not leading.any(axis=(-2, -1)).all():
            _ = residues.data
    return Ciphertext(x.config, x.state, residues, x.key_id, content=x.content)


def unconcealed(x: T, keyed: bool) -> T:
    """x as it was computed, for a caller that conceals its own results, and has a public key for that if `keyed`."""
    if isinstance(x, Ciphertext) and isinstance(x.residues, _Unexamined) and (keyed or x.residues.key is None):
        source = x.residues.source
        same = x.state is source.state and x.content is source.content and x.key_id is source.key_id
        return source if same and x.config is source.config else replace(x, residues=source.residues)  # type: ignore[return-value]
    return x


def _is_transparent(runner: Runner, x: Residues, ntt: bool) -> bool:
    """Whether any ciphertext of the batch has a small mask. One coefficient clears nearly all that have not."""
    ring, basis = runner.ring, x.basis
    modulus = ring.product(basis)
    bound = min(modulus >> _SMALL_BITS, _LARGEST_FLOAT)
    masks = x.data[..., 1:, :, :]
    suspect = (np.abs(_constant_terms(runner, masks, basis, ntt)) <= bound).all(axis=-1)
    return any(
        np.abs(runner.to_floats(Residues(masks[tuple(entry)], basis), ntt)).max() <= bound
        for entry in np.argwhere(suspect)
    )


def _constant_terms(runner: Runner, data: Array, basis: range, ntt: bool) -> np.ndarray:
    """Of each polynomial, as a centred integer. In the NTT domain it is the mean of a limb's words."""
    modulus = runner.ring.product(basis)
    if ntt:
        # PyTorch's threads would spin afterwards, on the cores that the kernels need.
        pieces = data.reshape(
            *data.shape[:-1], -(-data.shape[-1] // _WORDS_PER_SUM), min(data.shape[-1], _WORDS_PER_SUM)
        )
        sums = on_host(pieces).sum(-1) if is_cpu(data.device) else on_host(pieces.sum(-1))
    else:
        sums = on_host(data[..., :1])
    primes, count = runner.ring.moduli[basis.start : basis.stop], data.shape[-1] if ntt else 1
    weights = np.array([modulus // q * pow(modulus // q % q * count, -1, q) for q in primes], object)
    return (sums.astype(object).sum(-1) @ weights + modulus // 2) % modulus - modulus // 2
