"""The evaluator on clear vectors, with the noise that encryption would add."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import noise
from ringloom.ckks import state as equations
from ringloom.ckks.algorithms.polynomials import Terms
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.bootstrap.noise import deviation as bootstrap_deviation
from ringloom.ckks.bootstrap.variant import Request
from ringloom.ckks.encoding import Slots, Values, as_slots
from ringloom.ckks.evaluators.base import CkksEvaluator
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.transform_plan import plan_transform

# A transform goes by matrix products if each value of a diagonal meets this many slots, and at least this share of the
# pairs of a baby step and an inner sum have a diagonal.
_LEAST_REUSE, _LEAST_FILLED = 16, 1 / 8
# Diagonals are made in batches of so many values: few enough for the processor's cache, or enough for a matrix product.
_VALUES_AT_ONCE, _VALUES_IN_A_PRODUCT = 1 << 16, 1 << 20


@dataclass(frozen=True, eq=False)
class ClearValue:
    """`slots` is [*batch, slots]; a plaintext's may be a single number."""

    state: State
    slots: Slots


class ClearEvaluator(CkksEvaluator[ClearValue]):
    """With `noisy=False` only the approximations remain. Equal seeds give equal noise. Nothing wraps around.

    Where all values repeat every `period` slots, it can work on one period alone.
    """

    def __init__(self, config: CkksConfig, *, noisy: bool = True, seed: int = 0, period: int | None = None) -> None:
        super().__init__(config)
        self.period = period or config.slots
        self._random = np.random.default_rng(seed) if noisy else None

    def _perturbed(self, slots: Slots, deviation: float | Slots, laplace: bool = True) -> Slots:
        if self._random is None:
            return slots
        shape = (2, *slots.shape) if slots.dtype.kind == "c" else slots.shape
        if laplace:
            draws = self._random.standard_exponential(shape) - self._random.standard_exponential(shape)
            draws *= math.sqrt(0.5)
        else:
            draws = self._random.standard_normal(shape)
        return slots + deviation * (draws[0] + 1j * draws[1] if slots.dtype.kind == "c" else draws)

    def _rounded(self, slots: Slots, state: State) -> ClearValue:
        return ClearValue(state, self._perturbed(slots, noise.rounding(self.config, state.components) / state.scale))

    def encrypt(
        self, values: Values, *, depth: int = 0, scale: float | None = None, public: bool = False
    ) -> ClearValue:
        """As under the secret key, or under the public key."""
        state = equations.fresh(self.config, depth, scale)
        slots = as_slots(self.config, values if np.ndim(values) else [values])[..., : self.period]
        if public:
            return self._rounded(slots, state)
        return ClearValue(state, self._perturbed(slots, noise.fresh(self.config) / state.scale, laplace=False))

    def state(self, x: ClearValue) -> State:
        return x.state

    def is_value(self, x: object) -> TypeGuard[ClearValue]:
        return isinstance(x, ClearValue)

    def with_state(self, x: ClearValue, state: State) -> ClearValue:
        return ClearValue(state, x.slots if state.scale == x.state.scale else x.slots * (x.state.scale / state.scale))

    def encode_at(self, slots: Slots, state: State) -> ClearValue:
        if slots.ndim == 0:
            return ClearValue(state, slots if self._random is None else np.rint(slots * state.scale) / state.scale)
        period = slots.shape[-1]
        rounded = self._perturbed(slots, noise.encoding(period) / state.scale, laplace=False)
        return ClearValue(state, np.tile(rounded, self.period // period))

    def adjusted(self, x: ClearValue, adjustment: Adjustment) -> ClearValue:
        result = adjustment.result
        divisor = self.config.modulus(adjustment.depth) // self.config.modulus(result.depth)
        slots = x.slots * (x.state.scale / result.scale * (adjustment.factor / divisor))
        return ClearValue(result, slots) if divisor == 1 else self._rounded(slots, result)

    def _sum(self, a: ClearValue, b: ClearValue, subtract: bool, result: State) -> ClearValue:
        return ClearValue(result, a.slots - b.slots if subtract else a.slots + b.slots)

    def _product(self, a: ClearValue, b: ClearValue, result: State) -> ClearValue:
        return ClearValue(result, a.slots * b.slots)

    def _negate(self, x: ClearValue) -> ClearValue:
        return ClearValue(x.state, -x.slots)

    def _switched(self, slots: Slots, state: State, relinearization: bool = False) -> ClearValue:
        deviation = noise.key_switch(self.config, state.depth, relinearization)
        return ClearValue(state, self._perturbed(slots, deviation / state.scale))

    def _relinearize(self, x: ClearValue, result: State) -> ClearValue:
        return self._switched(x.slots, result, relinearization=True)

    def _automorphisms(self, x: ClearValue, names: Sequence[KeyName]) -> list[ClearValue]:
        moved = (np.roll(x.slots, name, -1) if isinstance(name, int) else x.slots.conj() for name in names)
        return [self._switched(slots, x.state) for slots in moved]

    def sum_products(self, terms: Terms[ClearValue], result: State) -> ClearValue:
        products = (reduce(np.multiply, (x.slots for x in factors)) * integer for integer, factors in terms)
        return self._rounded(reduce(np.add, products), result)

    def transform(
        self, inputs: Sequence[ClearValue], matrix: BlockMatrix, diagonal_scale: float, result: State
    ) -> list[ClearValue]:
        config, state, period = self.config, inputs[0].state, matrix.period
        plan, depth = plan_transform(matrix, config.slots), state.depth
        raised = plan.stays_raised(config.switching(depth))
        deviation = (noise.key_error if raised else noise.key_switch)(config, depth) / state.scale
        steps, columns = np.unique(
            matrix.terms[:, 2] * config.slots + matrix.terms[:, 3] % config.slots, return_inverse=True
        )
        shape = np.broadcast_shapes(*(x.slots.shape for x in inputs))
        dtype = np.result_type(matrix.values, *(x.slots for x in inputs))
        babies, totals = np.empty((len(steps), *shape), dtype), np.zeros((matrix.outputs, *shape), dtype)
        for baby, step in zip(babies, steps.tolist(), strict=True):
            x, shift = inputs[step // config.slots].slots, step % config.slots
            baby[...] = self._perturbed(np.roll(x, shift, -1), deviation) if shift else x
        starts = np.flatnonzero(np.diff(matrix.terms[:, :2], axis=0, prepend=-1).any(1))
        sums = _inner_sums(matrix, babies, columns, np.append(starts, len(columns)))
        for (output, giant), inner in zip(matrix.terms[starts, :2].tolist(), sums, strict=True):
            totals[output] += np.roll(inner.reshape(shape), giant, -1)

        results = []
        counts = np.bincount(matrix.terms[:, 0] * len(inputs) + matrix.terms[:, 2], minlength=len(totals) * len(inputs))
        squares = np.stack(np.broadcast_arrays(*(np.mean(np.abs(x.slots) ** 2, -1, keepdims=True) for x in inputs)), -1)
        for total, uses in zip(totals, counts.reshape(len(totals), -1), strict=True):
            # Each diagonal's rounding meets another slot of its input, so together they meet the input's mean square.
            energy = squares @ uses
            total = self._perturbed(total, np.sqrt(energy) * noise.encoding(period) / diagonal_scale, laplace=False)
            results.append(self._rounded(total, result))
        return results

    def raise_modulus(
        self, x: ClearValue, matrix: BlockMatrix | None, diagonal_scale: float, result: State
    ) -> ClearValue:
        raise NotImplementedError("Clear vectors have no modulus: their bootstrap is modelled as a whole.")

    def _bootstrap_parts(self, x: ClearValue, asked: Request, parts: int) -> list[ClearValue]:
        """The variant's response, plus the modelled noise."""
        periods = x.slots.reshape(*x.slots.shape[:-1], -1, asked.period)
        kept = np.zeros_like(periods)
        if asked.masked:
            kept[..., 0, :] = periods[..., 0, :]
        else:
            kept[...] = periods.mean(axis=-2, keepdims=True)
        own = asked.bound * bootstrap_deviation(self.config, x.state, asked)
        zs = (part.reshape(x.slots.shape) / asked.bound for part in (kept.real, kept.imag)[:parts])
        return [ClearValue(asked.result, self._perturbed(asked.bound * asked.variant.response(z), own)) for z in zs]


def _inner_sums(
    matrix: BlockMatrix, babies: Slots, columns: NDArray[np.intp], bounds: NDArray[np.intp]
) -> Iterator[Slots]:
    """Σ diagonal · baby step, over the terms between each two of `bounds`. Term t takes `babies[columns[t]]`."""
    numbers, runs, count = matrix.terms[:, 4].tolist(), matrix.period // matrix.grain, len(bounds) - 1
    if babies[0].size < _LEAST_REUSE * runs or len(numbers) < _LEAST_FILLED * count * len(babies):
        step, babies = max(1, _VALUES_AT_ONCE // matrix.period), babies.reshape(len(babies), -1, matrix.period)
        rows = (
            row for start in range(0, len(numbers), step) for row in matrix.diagonals(numbers[start : start + step])
        )
        product = np.empty_like(babies[0])
        for start, stop in pairwise(bounds):
            inner = np.zeros_like(product)
            for column in columns[start:stop]:
                inner += np.multiply(babies[column], next(rows), out=product)
            yield inner
        return
    # For each run of slots, one product of [sums, baby steps] and [baby steps, the slots that share its values].
    right = babies.reshape(len(babies), -1, runs, matrix.grain).transpose(2, 0, 1, 3).reshape(runs, len(babies), -1)
    right = np.ascontiguousarray(right)
    step = max(1, _VALUES_IN_A_PRODUCT // max(runs * len(babies), babies[0].size))
    for first in range(0, count, step):
        own = bounds[first : first + step + 1]
        values, sums = matrix.runs(numbers[own[0] : own[-1]]), len(own) - 1
        left = np.zeros((sums * len(babies), runs), values.dtype)
        places = np.arange(sums).repeat(np.diff(own)) * len(babies) + columns[own[0] : own[-1]]
        if len(np.unique(places)) == len(places):
            left[places] = values
        else:
            np.add.at(left, places, values)
        products = np.ascontiguousarray(left.T).reshape(runs, sums, -1) @ right
        yield from products.reshape(runs, sums, -1, matrix.grain).transpose(1, 2, 0, 3)
