"""The evaluator on clear vectors, with the noise that encryption would add."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeGuard

import numpy as np

from ringloom.ckks import noise
from ringloom.ckks import state as equations
from ringloom.ckks.algorithms.bootstrapping import BootstrapRequest
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import Slots, Values, as_slots
from ringloom.ckks.evaluators.base import CkksEvaluator
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.transform_plan import plan_transform

# NumPy multiplies by a value for each run of slots faster than by a whole diagonal only if the runs are this long.
_LEAST_GRAIN = 32
# Diagonals are made in batches that stay in the processor's cache.
_VALUES_AT_ONCE = 1 << 16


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

    def _switched(self, slots: Slots, state: State) -> ClearValue:
        return ClearValue(state, self._perturbed(slots, noise.key_switch(self.config, state.depth) / state.scale))

    def _relinearize(self, x: ClearValue, result: State) -> ClearValue:
        return self._switched(x.slots, result)

    def _automorphisms(self, x: ClearValue, names: Sequence[KeyName]) -> list[ClearValue]:
        moved = (np.roll(x.slots, name, -1) if isinstance(name, int) else x.slots.conj() for name in names)
        return [self._switched(slots, x.state) for slots in moved]

    def sum_products(self, terms: Sequence[tuple[int, Sequence[ClearValue]]], result: State) -> ClearValue:
        products = (reduce(np.multiply, (x.slots for x in factors)) * integer for integer, factors in terms)
        return self._rounded(reduce(np.add, products), result)

    def transform(
        self, inputs: Sequence[ClearValue], matrix: BlockMatrix, diagonal_scale: float, result: State
    ) -> list[ClearValue]:
        config, state, period = self.config, inputs[0].state, matrix.period
        plan, depth = plan_transform(matrix, config.slots), state.depth
        raised = plan.stays_raised(config.switching(depth))
        grain = matrix.grain if matrix.grain >= _LEAST_GRAIN else 1
        deviation = (noise.key_error if raised else noise.key_switch)(config, depth) / state.scale
        babies = {}
        for index, (x, shifts) in enumerate(zip(inputs, plan.babies, strict=True)):
            for shift in (0, *shifts):
                rotated = self._perturbed(np.roll(x.slots, shift, -1), deviation) if shift else x.slots
                babies[index, shift] = rotated.reshape(*rotated.shape[:-1], -1, period // grain, grain)

        shape = np.broadcast_shapes(*(baby.shape for baby in babies.values()))
        dtype = np.result_type(matrix.values, *(x.slots for x in inputs))
        totals, inner, product = (np.zeros(shape, dtype) for shape in ((matrix.outputs, *shape), shape, shape))
        rows: list[list[int]] = matrix.terms.tolist()
        numbers, step = matrix.terms[:, 4].tolist(), max(1, _VALUES_AT_ONCE * grain // period)
        make = matrix.runs if grain > 1 else matrix.diagonals
        diagonals = (row for start in range(0, len(numbers), step) for row in make(numbers[start : start + step]))
        for (output, giant, source, baby, _), following, row in zip(rows, [*rows[1:], [-1]], diagonals, strict=True):
            inner += np.multiply(babies[source, baby % config.slots], row[:, None], out=product)
            if following[:2] != [output, giant]:
                totals[output] += np.roll(inner.reshape(*shape[:-3], -1), giant, -1).reshape(shape)
                inner[...] = 0

        results = []
        counts = np.bincount(matrix.terms[:, 0] * len(inputs) + matrix.terms[:, 2], minlength=len(totals) * len(inputs))
        squares = np.stack(np.broadcast_arrays(*(np.mean(np.abs(x.slots) ** 2, -1, keepdims=True) for x in inputs)), -1)
        for total, uses in zip(
            totals.reshape(len(totals), *shape[:-3], -1), counts.reshape(len(totals), -1), strict=True
        ):
            # Each diagonal's rounding meets another slot of its input, so together they meet the input's mean square.
            energy = squares @ uses
            total = self._perturbed(total, np.sqrt(energy) * noise.encoding(period) / diagonal_scale, laplace=False)
            results.append(self._rounded(total, result))
        return results

    def raise_modulus(self, x: ClearValue, result: State) -> ClearValue:
        raise NotImplementedError("Clear vectors have no modulus: their bootstrap is modelled as a whole.")

    def _bootstrap_parts(self, x: ClearValue, request: BootstrapRequest, parts: int) -> list[ClearValue]:
        """bound·sin(θ·z / bound) / θ, for the angle θ of a value at the bound, plus the modelled noise."""
        config, periods = self.config, x.slots.reshape(*x.slots.shape[:-1], -1, request.period)
        kept = np.zeros_like(periods)
        if request.masked:
            kept[..., 0, :] = periods[..., 0, :]
        else:
            kept[...] = periods.mean(axis=-2, keepdims=True)
        angle = 2 * math.pi * 2.0**-request.levels.ratio_bits / request.bound
        deviation = noise.bootstrap(config, request.levels) * request.bound
        sines = (np.sin(angle * part.reshape(x.slots.shape)) / angle for part in (kept.real, kept.imag)[:parts])
        return [self._rounded(self._perturbed(sine, deviation), request.result) for sine in sines]
