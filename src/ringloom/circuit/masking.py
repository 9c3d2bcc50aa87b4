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
from ringloom.client.validity import partial_sums
from ringloom.rns import Residues, Runner, sampling
from ringloom.rns.sampling import Seeds
from ringloom.support.arrays import on_device


def masked(
    chunks: Chunks, key: PublicKey, seed: bytes, layout: Layout, widths: Floats | float, evidence: bool = False
) -> Chunks:
    """Each ciphertext plus a fresh encryption, which adds the noise of one rounding.

    What it encrypts is zero, or a blur within ±widths for each element. `seed` must serve nothing else.
    The blur of `evidence` is never negative, so that it cannot clear a row.
    """

    def one(number: int, chunk: tuple[Ciphertext, ...]) -> tuple[Ciphertext, ...]:
        blurs: list[Slots | None] = [None] * len(chunk)
        if np.any(widths):
            seeds = sampling.derived(seed, f"blur of {number}")
            blur = blurring.blur(seeds, layout, widths, key.config.slots)
            blurs = list(blur + widths + _between_sums(seeds, layout, widths, key.config.slots) if evidence else blur)
        return tuple(
            _plus_encryption(x, key, sampling.derived(seed, f"mask of {number}, {at}"), blur)
            for at, (x, blur) in enumerate(zip(chunk, blurs, strict=True))
        )

    return tuple(one(number, chunk) for number, chunk in enumerate(chunks))


def _between_sums(seeds: Seeds, layout: Layout, width: Floats | float, slots: int) -> Floats:
    """A blur with a mean of zero over a row's partial sums. They are eight times their size, and so is it."""
    sums = partial_sums(layout, slots)
    draws = sums.unpack(blurring.common_uniform(lambda name: seeds(f"partial sums: {name}"), sums, 8 * width))
    return sums.pack(draws - draws.mean(-1, keepdims=True), slots)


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
