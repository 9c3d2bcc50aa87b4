"""The last step of a server for one key holder: a fresh mask for each result, with a blur where one is due.

Without it a result's mask is a function of the inputs' masks, so that `x + b` would differ from x by b in the clear.
Several parties get their results as computed, so that each can check a result by running the circuit itself.
"""

from dataclasses import replace

import numpy as np

from ringloom.ckks import Ciphertext, PublicKey, operations
from ringloom.ckks.encoding import Slots, encode_rows
from ringloom.ckks.keys import blurring
from ringloom.ckks.keys.concealment import unconcealed
from ringloom.ckks.keys.encryption import encrypt_zero
from ringloom.ckks.layout import Floats, Layout
from ringloom.ckks.values import Content
from ringloom.client.encrypted import Chunks
from ringloom.rns import Residues, Runner, sampling
from ringloom.rns.sampling import Seeds
from ringloom.support.arrays import on_device


def masked(
    chunks: Chunks, key: PublicKey, seed: bytes, layout: Layout, widths: Floats | float, centre: float = 0.0
) -> Chunks:
    """Each ciphertext plus a fresh encryption, which adds the noise of one rounding.

    What it encrypts is zero, or a blur within centre ± widths for each element. `seed` must serve nothing else.
    """

    def one(number: int, chunk: tuple[Ciphertext, ...]) -> tuple[Ciphertext, ...]:
        blurs: list[Slots | None] = [None] * len(chunk)
        if np.any(widths):
            seeds = sampling.derived(seed, f"blur of {number}")
            blurs = list(centre + blurring.blur(seeds, layout, widths, key.config.slots))
        return tuple(
            _plus_encryption(x, key, sampling.derived(seed, f"mask of {number}, {at}"), blur)
            for at, (x, blur) in enumerate(zip(chunk, blurs, strict=True))
        )

    return tuple(one(number, chunk) for number, chunk in enumerate(chunks))


def _plus_encryption(x: Ciphertext, key: PublicKey, seeds: Seeds, values: Slots | None) -> Ciphertext:
    # The fresh mask also hides a result whose own has cancelled.
    x = unconcealed(x, keyed=True)
    runner, basis = Runner(x.config.ring, x.residues.device), x.residues.basis
    total = Residues(on_device(x.residues.data, runner.device), basis)
    if not x.state.ntt:
        total = runner.run(operations.to_ntt, total)
    if values is not None:
        total = runner.run(operations.add, total, encode_rows(runner, values[None], x.scale, basis), basis)
    total = encrypt_zero(key, runner, x.depth, (), total, seeds)
    state = replace(x.state, ntt=True)
    return Ciphertext(x.config, state, total, x.key_id, content=x.content if values is None else Content())
