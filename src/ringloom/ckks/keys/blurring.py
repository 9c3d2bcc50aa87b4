"""Noise on values, which has to stand up to their copies.

A small tensor fills a ciphertext with thousands of copies of each element. Noise that is drawn for each coefficient is
independent in each of those, so that their mean has next to none. Noise that the copies have in common stays.
"""

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.layout import Floats, Layout
from ringloom.rns import sampling
from ringloom.rns.sampling import Seeds

_FLOAT_STEPS = 1 << 53
_TABLE_SIGMA = 64.0
# The part of a server's blur that each slot draws for itself.
_OWN_PART = 1 / 16


def _uniform(seed: bytes, shape: tuple[int, ...]) -> Floats:
    """From -1 to 1."""
    words = np.empty(shape, np.uint64)
    sampling.fill_uniform(words.reshape(-1), seed, _FLOAT_STEPS)
    return np.asarray((words & np.uint64(_FLOAT_STEPS - 1)) * (2 / _FLOAT_STEPS) - 1)


def common_gaussian(seeds: Seeds, layout: Layout, deviation: float) -> Floats:
    """[count, period]: one draw for each element, in all its copies, and one for each unused slot in all of its."""
    count = int(layout.originals.max()) + 1
    # The mean of many copies is fine enough to show the steps of a discrete Gaussian, so a uniform draw fills those.
    steps = sampling.gaussian(seeds("steps"), count, _TABLE_SIGMA) + _uniform(seeds("within a step"), (count,)) / 2
    return np.asarray(steps[layout.originals] * (deviation / _TABLE_SIGMA))


def common_uniform(seeds: Seeds, layout: Layout, widths: Floats | float) -> Floats:
    """[count, period]: one draw within ±width for each element, in all its copies. Unused slots get zero."""
    return layout.pack(widths * _uniform(seeds("elements"), layout.shape))


def blur(seeds: Seeds, layout: Layout, widths: Floats | float, slots: int) -> NDArray[np.complex128]:
    """[count, slots]: noise within ±width for each element, where nothing floods the coefficients.

    Nearly all of it is common to the copies. The rest is each slot's own, in both of its parts. It covers the spread
    of the ciphertext's noise over the copies, which would show the slope of a polynomial at its operand.
    """
    widest = layout.pack(np.broadcast_to(widths, layout.shape), slots)
    own = _uniform(seeds("slots"), (layout.count, 2 * slots)).view(np.complex128)
    common = np.tile(common_uniform(seeds, layout, widths), slots // layout.period)
    return np.asarray((1 - _OWN_PART) * common + _OWN_PART * widest * own)
