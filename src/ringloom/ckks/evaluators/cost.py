"""The evaluator on states alone: it counts the work of each operation, and the keys that it needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from ringloom.ckks.algorithms.polynomials import Terms
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.bootstrap import steps
from ringloom.ckks.bootstrap.variant import Request, stages_of
from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel
from ringloom.ckks.costs.tally import Tally
from ringloom.ckks.encoding import Slots, diagonal_bytes, is_mirrored
from ringloom.ckks.evaluators.base import CkksEvaluator
from ringloom.ckks.keys.evaluation import KeyName, KeyRequest, small_key, switching_for
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State
from ringloom.ckks.transform_plan import plan_transform


class CostCounter(CkksEvaluator[State], Tally):
    """Its values are states, and its fields add up over the operations that it is given.

    `encoded` has the bytes of each matrix that was applied, by matrix and scale, as an evaluator would keep them.
    `encoding` is the work of making those that are not encoded on each use, which `seconds` leaves out. `held_bytes`
    is the most that a transform has in memory beside its inputs.
    """

    def __init__(self, config: CkksConfig, model: CostModel = DEFAULT_COSTS) -> None:
        CkksEvaluator.__init__(self, config)
        Tally.__init__(self, config.log_n)
        self.model = model
        self.rotations = self.multiplications = self.bootstraps = self.held_bytes = 0
        self.encoded: dict[tuple[BlockMatrix, float], int] = {}
        self.encoding = Tally(config.log_n)
        self._keys: dict[int, set[KeyName]] = {}

    @property
    def seconds(self) -> float:
        """With the keys' uniform halves at hand, and the diagonals of all but the largest matrices encoded."""
        return self.model.seconds(self)

    @property
    def keys(self) -> KeyRequest:
        return KeyRequest.of({name: depth for depth in sorted(self._keys, reverse=True) for name in self._keys[depth]})

    @property
    def encoded_bytes(self) -> int:
        return sum(self.encoded.values())

    def _limbs(self, depth: int) -> int:
        return len(self.config.basis(depth))

    def _switch(self, names: Sequence[KeyName], depth: int, kept: int, decompositions: int = 1) -> None:
        """A key product and a division for each of the names, which share so many decompositions."""
        switching = self.config.switching(depth)
        self._keys.setdefault(depth, set()).update(names)
        self.rotations += len(names) - sum(map(names.count, ("relinearization", "to_sparse", "from_sparse")))
        self.count_decomposition(switching, decompositions)
        self.count_key_product(switching, len(names))
        self.count_division(len(switching.basis), kept, 2 * len(names))

    def state(self, x: State) -> State:
        return x

    def is_value(self, x: object) -> TypeGuard[State]:
        return isinstance(x, State)

    def with_state(self, x: State, state: State) -> State:
        return state

    def encode_at(self, slots: Slots, state: State) -> State:
        if slots.ndim:
            self.count_encoding(self._limbs(state.depth), slots.shape[-1] / self.config.slots)
        return state

    def adjusted(self, x: State, adjustment: Adjustment) -> State:
        limbs = self._limbs(adjustment.depth)
        self.count_elementwise(limbs, 2 * x.components)
        self.count_division(limbs, self._limbs(adjustment.result.depth), x.components)
        return adjustment.result

    def _sum(self, a: State, b: State, subtract: bool, result: State) -> State:
        self.count_elementwise(self._limbs(result.depth), a.components + b.components + result.components)
        return result

    def _product(self, a: State, b: State, result: State) -> State:
        self.multiplications += min(a.components, b.components) > 1
        transfers = a.components + b.components + result.components
        self.count_elementwise(self._limbs(result.depth), transfers, 2 * a.components * b.components)
        return result

    def _negate(self, x: State) -> State:
        self.count_elementwise(self._limbs(x.depth), 2 * x.components)
        return x

    def _change_domain(self, x: State, result: State) -> State:
        self.transforms += x.components * self._limbs(x.depth)
        return replace(self._negate(x), ntt=result.ntt)

    def _relinearize(self, x: State, result: State) -> State:
        self._switch(["relinearization"], x.depth, self._limbs(x.depth))
        return result

    def _automorphisms(self, x: State, names: Sequence[KeyName]) -> list[State]:
        self._switch(names, x.depth, self._limbs(x.depth))
        return [x] * len(names)

    def sum_products(self, terms: Terms[State], result: State) -> State:
        limbs, kept = self._limbs(result.depth - 1), self._limbs(result.depth)
        ciphertexts = [sum(x.components > 1 for x in factors) for _, factors in terms]
        self.count_elementwise(limbs, 2 * sum(ciphertexts), 2 * sum(ciphertexts))
        self.multiplications += ciphertexts.count(2)
        if 2 in ciphertexts:
            self._switch(["relinearization"], result.depth - 1, kept)
        else:
            self.count_division(limbs, kept, 2)
        return result

    def transform(
        self, inputs: Sequence[State], matrix: BlockMatrix, diagonal_scale: float, result: State
    ) -> list[State]:
        depth, plan = inputs[0].depth, plan_transform(matrix, self.config.slots)
        switching = self.config.switching(depth)
        wide, narrow = len(switching.basis), len(switching.modulus)
        basis = switching.basis if plan.stays_raised(switching) else switching.modulus
        limbs, stored = len(basis), self._diagonals(matrix, diagonal_scale, basis)
        self._switch(sum(plan.babies, ()), depth, limbs, sum(map(bool, plan.babies)))
        tiles, babies, sums, plaintexts = plan.traffic
        self.calls += tiles + matrix.outputs
        self.products += 2 * (plan.products + sums) * limbs
        self.transfers += plaintexts * stored + 2 * (babies + sums) * limbs
        giants = len(plan.giant_shifts)
        self.count_division(wide if plan.chained else limbs, narrow, giants)
        self._switch(plan.giant_shifts, depth, wide, giants)
        self.transfers += 4 * wide * giants
        self.count_division(wide if plan.giant_shifts else limbs, self._limbs(result.depth), 2 * matrix.outputs)
        # The digits, the temporaries and totals of giant steps, and the results.
        others = (len(switching.digits) + 8) * wide + 2 * matrix.outputs * narrow
        held = 2 * plan.held * limbs + plan.plaintexts_held * stored + others
        self.held_bytes = max(self.held_bytes, int(8 * self.config.n * held))
        return [result] * matrix.outputs

    def raise_modulus(self, x: State, matrix: BlockMatrix | None, diagonal_scale: float, result: State) -> State:
        self.bootstraps += 1
        self._switch(["to_sparse"], x.depth, self._limbs(x.depth))
        if matrix is None:
            self.transforms += 2 * self._limbs(result.depth)
            self._switch(["from_sparse"], result.depth, self._limbs(result.depth))
            return result
        self._keys.setdefault(result.depth, set()).update(map(small_key, matrix.terms[:, 3].tolist()))
        basis, keys, count = (
            switching_for(self.config, small_key(0), result.depth).basis,
            len(matrix.terms),
            matrix.diagonal_count,
        )
        self.transforms += 2 * (limbs := len(basis))
        self.count_elementwise(limbs, keys, 3 * keys + 2 * count)
        self.transfers += 2 * keys * limbs + count * self._diagonals(matrix, diagonal_scale, basis)
        self.count_division(limbs, self._limbs(result.depth), 2)
        return result

    def _diagonals(self, matrix: BlockMatrix, scale: float, basis: range) -> float:
        """Counts their encoding and their memory, and returns the size of one in whole limbs."""
        plan, nbytes = plan_transform(matrix, self.config.slots), diagonal_bytes(self.config.ring, matrix, basis)
        stored, transformed = nbytes / (8 * self.config.n), len(basis) / (2 if is_mirrored(matrix) else 1)
        if plan.is_encoded_on_use:
            self.count_encoding(transformed, plan.plaintexts * plan.width)
            # Writing a limb reads it first.
            self.transfers += 2 * plan.plaintexts * stored
        elif (matrix, scale) not in self.encoded:
            self.encoding.count_encoding(transformed, plan.plaintexts * plan.width)
        self.encoded[matrix, scale] = max(plan.plaintexts * nbytes, self.encoded.get((matrix, scale), 0))
        return stored

    def to_coefficients(self, asked: Request) -> None:
        """Counts the first step of a bootstrap, whose work is the same from any scale and for any bound."""
        steps.to_coefficients(self, self._operand(asked), asked._replace(bound=1.0))

    def refresh(self, asked: Request, parts: int) -> None:
        """Counts a whole bootstrap likewise."""
        steps.refresh(self, self._operand(asked), asked._replace(bound=1.0), parts)

    def _operand(self, asked: Request) -> State:
        return State(self.config.depths[-1] - len(stages_of(asked.variant.to_coefficients, asked.period)), 1.0)
