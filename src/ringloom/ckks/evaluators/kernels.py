"""The evaluator that computes on ciphertexts: each primitive is one or a few calls of a `Runner`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeGuard

import numpy as np

from ringloom.ckks import operations
from ringloom.ckks.algorithms.polynomials import Terms
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.ckks.encoding import Slots, encode_rows
from ringloom.ckks.evaluators import supply
from ringloom.ckks.evaluators.base import CkksEvaluator
from ringloom.ckks.evaluators.supply import Diagonals, KeyHalves
from ringloom.ckks.keys.concealment import conceal
from ringloom.ckks.keys.evaluation import (
    EvaluationKeys,
    KeyName,
    find_key,
    galois_element,
    small_key,
    switching_for,
)
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.transform_plan import Tile, TransformPlan, plan_transform
from ringloom.ckks.values import Ciphertext, Plaintext, Value
from ringloom.rns import Automorphism, Residues, Runner
from ringloom.support.arrays import is_cpu

_ROTATIONS_PER_KERNEL = 16
# In a large ring, the limbs of so few stay in cache until their division, and more kernels share a plan.
_LARGE_ROTATIONS, _LARGE_RING = 4, 1 << 15
# So many inputs of a matrix share the reading of a key. With more, their digits leave the cache.
_TOGETHER = 2
_SMALL_KEYS_PER_KERNEL = 8
# A sum of fewer products gains nothing from being stored before it is rescaled.
_LEAST_WEIGHTED = 7


class KernelEvaluator(CkksEvaluator[Value]):
    """It trusts its operands to be well formed, on its device and of its keys: `CkksEngine` checks that for users."""

    def __init__(
        self, config: CkksConfig, keys: EvaluationKeys | None, runner: Runner | None = None, cache: Cache = shared_cache
    ) -> None:
        super().__init__(config)
        self.keys, self.runner, self.cache = keys, runner or Runner(config.ring), cache

    def state(self, x: Value) -> State:
        return x.state

    def is_value(self, x: object) -> TypeGuard[Value]:
        return isinstance(x, Value)

    def _result(self, state: State, residues: Residues, *operands: Value) -> Value:
        for x in operands:
            if isinstance(x, Ciphertext):
                return Ciphertext(self.config, state, residues, x.key_id)
        return Plaintext(self.config, state, residues)

    def with_state(self, x: Value, state: State) -> Value:
        return x if state == x.state else replace(x, state=state)

    def has_key(self, name: KeyName, depth: int) -> bool:
        key = None if self.keys is None else self.keys.switching.get(name)
        return key is not None and key.depth <= depth

    def key(self, name: KeyName, depth: int) -> KeyHalves:
        return supply.key(self.config, self.keys, self.runner, self.cache, name, depth)

    def encode_at(self, slots: Slots, state: State) -> Value:
        basis = self.config.basis(state.depth)
        if slots.ndim:
            residues = encode_rows(self.runner, slots[..., None, :], state.scale, basis)
        elif slots.imag:
            residues = _complex_constant(self.runner, complex(slots), state.scale, basis)
        else:
            residues = _constant(self.runner, _scaled(float(slots.real), state.scale), basis)
        return Plaintext(self.config, state, residues)

    def adjusted(self, x: Value, adjustment: Adjustment) -> Value:
        start, basis = self.config.basis(adjustment.depth), self.config.basis(adjustment.result.depth)
        factor = None if adjustment.factor == 1 else _constant(self.runner, adjustment.factor, start)
        return self._result(adjustment.result, self.runner.run(operations.adjust, x.residues, factor, start, basis), x)

    def _sum(self, a: Value, b: Value, subtract: bool, result: State) -> Value:
        function = operations.subtract if subtract else operations.add
        residues = self.runner.run(function, a.residues, b.residues, self.config.basis(result.depth))
        return self._result(result, residues, a, b)

    def _product(self, a: Value, b: Value, result: State) -> Value:
        residues = self.runner.run(operations.multiply, a.residues, b.residues, self.config.basis(result.depth))
        return self._result(result, residues, a, b)

    def _negate(self, x: Value) -> Value:
        return self._result(x.state, self.runner.run(operations.negate, x.residues), x)

    def _change_domain(self, x: Value, result: State) -> Value:
        return self._result(
            result, self.runner.run(operations.to_ntt if result.ntt else operations.from_ntt, x.residues), x
        )

    def _relinearize(self, x: Value, result: State) -> Value:
        key, switching = self.key("relinearization", x.depth), self.config.switching(x.depth)
        residues = self.runner.run(operations.relinearize, x.residues, key, switching, switching.modulus)
        return self._result(result, residues, x)

    def _rotated(self, xs: Sequence[Value], names: Sequence[KeyName], basis: range) -> list[list[Residues]]:
        """The same rotations of a few ciphertexts of one depth. A kernel reads or draws each key once for them all."""
        run, depth, cpu = self.runner.run, xs[0].depth, is_cpu(self.runner.device)
        switching, given = self.config.switching(depth), [x.residues for x in xs]
        size = (_LARGE_ROTATIONS if cpu and self.config.n >= _LARGE_RING else _ROTATIONS_PER_KERNEL) // len(xs)
        if len(xs) == 1 and 0 < len(names) <= size:
            return [run(operations.rotate, *given, *self._steps(names, depth), switching, basis)]
        digits, results = [run(operations.second_digits, x, switching) for x in given if names], []
        for start in range(0, len(names), size):
            steps = self._steps(names[start : start + size], depth)
            results += run(operations.rotate_digits, given, digits, *steps, basis)
        return [results[index :: len(xs)] for index in range(len(xs))]

    def _steps(self, names: Sequence[KeyName], depth: int) -> tuple[list[KeyHalves], list[Automorphism]]:
        keys = [self.key(name, depth) for name in names]
        return keys, [Automorphism(galois_element(self.config, name)) for name in names]

    def _automorphisms(self, x: Value, names: Sequence[KeyName]) -> list[Value]:
        return [self._result(x.state, one, x) for one in self._rotated([x], names, self.config.basis(x.depth))[0]]

    def sum_products(self, terms: Terms[Value], result: State) -> Value:
        depth = result.depth - 1
        operands = list(dict.fromkeys(x for _, factors in terms for x in factors))
        pattern = tuple((integer, tuple(map(operands.index, factors))) for integer, factors in terms)
        quadratic = any(sum(x.components - 1 for x in factors) > 1 for _, factors in terms)
        residues = self.runner.run(
            operations.sum_products,
            [x.residues for x in operands],
            pattern,
            self.key("relinearization", depth) if quadratic else None,
            self.config.switching(depth),
            self.config.basis(result.depth),
        )
        return self._result(result, residues, *operands)

    def weighted_sums(self, sums: Sequence[Terms[Value]], depth: int) -> Sequence[Terms[Value]]:
        """One kernel reads each power once for all the sums, where limbs stay in a cache meanwhile."""
        products = [[factors for _, factors in terms if len(factors) == 2] for terms in sums]
        if not self.runner.inlines or len(sums) < 2 or min(map(len, products)) < _LEAST_WEIGHTED:
            return sums
        powers = list(dict.fromkeys(x for pairs in products for x, _ in pairs))
        rows = [[(powers.index(x), weight.residues) for x, weight in pairs] for pairs in products]
        totals = self.runner.run(operations.weighted_sums, [x.residues for x in powers], rows, self.config.basis(depth))
        found = []
        for terms, ((x, weight), *_), total in zip(sums, products, totals, strict=True):
            whole = self._result(State(depth, x.scale * weight.scale), total, x)
            found.append([(1, (whole,)), *(term for term in terms if len(term[1]) < 2)])
        return found

    def raise_modulus(self, x: Value, matrix: BlockMatrix | None, diagonal_scale: float, result: State) -> Value:
        config, run, depth = self.config, self.runner.run, result.depth
        sparse = run(operations.switch_key, x.residues, self.key("to_sparse", x.depth), config.switching(x.depth))
        if matrix is None:
            raised = run(operations.raise_modulus, sparse, config.basis(depth))
            dense = run(operations.switch_key, raised, self.key("from_sparse", depth), config.switching(depth))
            return self._result(result, dense, x)
        wide, modulus, _, _ = switching_for(config, small_key(0), depth)
        raised, total = run(operations.raise_modulus, sparse, wide), ()
        special, diagonals = (
            config.ring.product(range(wide.start + 1, modulus.start)),
            self._diagonals(matrix, diagonal_scale, wide),
        )
        places = {number: block for block in plan_transform(matrix, config.slots).blocks for number in block}
        for start in range(0, len(matrix.terms), _SMALL_KEYS_PER_KERNEL):
            shifts, numbers = matrix.terms[start : start + _SMALL_KEYS_PER_KERNEL, 3:].T.tolist()
            blocks = list(dict.fromkeys(places[number] for number in numbers))
            keys = [self.key(small_key(shift), depth) for shift in shifts]
            moves = [Automorphism(galois_element(config, shift)) for shift in shifts]
            listed = tuple(map(sum(blocks, ()).index, numbers))
            total = run(operations.small_stage, raised, keys, moves, diagonals(blocks), listed, special, total)
        return self._result(result, run(operations.divide, total, modulus), x)

    def _diagonals(self, matrix: BlockMatrix, scale: float, basis: range) -> Diagonals:
        return supply.diagonals(self.config, self.keys, self.runner, self.cache, matrix, scale, basis)

    def transform(
        self, inputs: Sequence[Value], matrix: BlockMatrix, diagonal_scale: float, result: State
    ) -> list[Value]:
        depth, plan = inputs[0].depth, plan_transform(matrix, self.config.slots)
        for shift in {*plan.giant_shifts, *(shift for shifts in plan.babies for shift in shifts)}:
            find_key(self.config, self.keys, shift, depth)
        switching = self.config.switching(depth)
        basis = switching.basis if plan.stays_raised(switching) else switching.modulus
        sums = self._inner_sums(plan, inputs, self._diagonals(matrix, diagonal_scale, basis), basis)
        target = self.config.basis(result.depth)
        totals = self._giant_steps(sums, plan.chained, depth)
        return [self._result(result, self.runner.run(operations.divide, x, target), *inputs) for x in totals]

    def _inner_sums(
        self,
        plan: TransformPlan,
        inputs: Sequence[Value],
        diagonals: Diagonals,
        basis: range,
    ) -> Iterator[tuple[Residues, tuple[int, int]]]:
        """Each sum with its output and its giant step. Baby steps are made when first read, and dropped when last."""
        babies: dict[int, dict[int, Residues]] = {}
        sums: dict[int, list[Any]] = {}
        switching = self.config.switching(inputs[0].depth)

        def add_products(tile: Tile, earlier: list[Residues], spent: Sequence[int]) -> list[Residues]:
            (first, _), *_ = tile.babies
            shifts, blocks = plan.babies[first], diagonals(tile.blocks)
            if basis == switching.basis and first in spent and first not in babies and plan.has_all_steps(tile):
                keys = self._steps(shifts, inputs[first].depth)
                given = inputs[first].residues, *keys, switching, blocks, plan.products_by_step(tile), earlier
                return self.runner.run(operations.rotated_sums, *given)
            for shifts, sources in plan.alike({source for source, _ in tile.babies} - babies.keys(), _TOGETHER):
                xs = [inputs[source] for source in sources]
                for source, x, steps in zip(sources, xs, self._rotated(xs, shifts, basis), strict=True):
                    babies[source] = {0: x.residues, **dict(zip(shifts, steps, strict=True))}
            operands = [babies[source][shift] for source, shift in tile.babies]
            for source in spent:
                del babies[source]
            return self.runner.run(operations.inner_sums, operands, blocks, tile.products, earlier, basis)

        for band, tile, spent, done in plan.visits:
            own = sums.setdefault(band, [()] * len(plan.bands[band].steps))
            for row, total in zip(tile.rows, add_products(tile, [own[row] for row in tile.rows], spent), strict=True):
                own[row] = total
            for number in done:
                yield from zip(sums.pop(number), plan.bands[number].steps, strict=True)

    def _giant_steps(
        self, sums: Iterator[tuple[Residues, tuple[int, int]]], chained: bool, depth: int
    ) -> Iterator[Residues]:
        """Each output before its division. They stay raised from their first rotation on, so each is divided once."""
        run, switching = self.runner.run, self.config.switching(depth)

        def add(a: Residues | None, b: Residues) -> Residues:
            return b if a is None else run(operations.add_raised, a, b)

        def rotate(x: Residues, shift: int, addend: Residues | None) -> Residues:
            by = Automorphism(galois_element(self.config, shift))
            return run(operations.rotate_raised, x, self.key(shift, depth), by, switching, addend or ())

        for _, own in groupby(sums, key=lambda each: each[1][0]):
            # In a chain, the rotation that the total still owes is done together with the addition of the next sum.
            total, owed = None, 0
            for inner, (_, shift) in own:
                if chained:
                    total, owed = inner if total is None else rotate(total, owed, inner), shift
                else:
                    total = rotate(inner, shift, total) if shift else add(total, inner)
            assert total is not None
            yield rotate(total, owed, None) if owed else total

    def conceal(self, x: Ciphertext) -> Ciphertext:
        """x, plus a fresh encryption of zero if it would show its values without the key, as x - x does."""
        return conceal(x, self.runner, None if self.keys is None else self.keys.public)


@lru_cache(maxsize=4096)
def _constant(runner: Runner, integer: int, basis: range) -> Residues:
    """Kept, so that a warm call copies nothing to its device."""
    return runner.constant(integer, basis)


@lru_cache(maxsize=256)
def _complex_constant(runner: Runner, value: complex, scale: float, basis: range) -> Residues:
    return encode_rows(runner, np.full((1, 1), value), scale, basis)


def _scaled(value: float, scale: float) -> int:
    """round(value·scale), also where a float could not hold it."""
    (a, b), (c, d) = value.as_integer_ratio(), scale.as_integer_ratio()
    return (2 * a * c + b * d) // (2 * b * d)
