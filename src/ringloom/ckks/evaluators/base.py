"""The CKKS operations, for any kind of value.

An operation takes its result's state from the state equations, and leaves the arithmetic to a few primitives. The
evaluators supply those: on ciphertexts (`KernelEvaluator`), on clear vectors (`ClearEvaluator`), on variances, and on
states alone, to count the work and the keys (`CostCounter`). The algorithms are written against this class.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeGuard, TypeVar

import numpy as np

from ringloom.ckks import state as equations
from ringloom.ckks.algorithms import diagonals, polynomials
from ringloom.ckks.algorithms.polynomials import Terms
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.bootstrap.steps import refresh
from ringloom.ckks.bootstrap.variant import Request, Variant, request, usual_variant
from ringloom.ckks.encoding import Slots, Values, as_slots, check_fits
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import Adjustment, State
from ringloom.support.errors import InputError

V = TypeVar("V")


class CkksEvaluator(ABC, Generic[V]):
    """A value of type V is a ciphertext, or with one component a plaintext. No method changes its arguments."""

    def __init__(self, config: CkksConfig) -> None:
        self.config = config

    # The primitives. They check nothing, and also work at the depths that belong to a bootstrap.

    @abstractmethod
    def state(self, x: V) -> State: ...

    @abstractmethod
    def is_value(self, x: object) -> TypeGuard[V]: ...

    @abstractmethod
    def with_state(self, x: V, state: State) -> V:
        """The same residues, at the same depth: another scale gives them another meaning."""

    @abstractmethod
    def encode_at(self, slots: Slots, state: State) -> V: ...

    @abstractmethod
    def adjusted(self, x: V, adjustment: Adjustment) -> V: ...

    @abstractmethod
    def sum_products(self, terms: Terms[V], result: State) -> V:
        """Σ integer · Π factors, with one relinearization and one rescale for the whole sum.

        The factors of a term lie at `result.depth - 1` or shallower, and their scales multiply to
        `result.scale` times that depth's group. At most two are ciphertexts.
        """

    @abstractmethod
    def transform(self, inputs: Sequence[V], matrix: BlockMatrix, diagonal_scale: float, result: State) -> list[V]:
        """The matrix times inputs of one state, divided down to `result.depth`."""

    @abstractmethod
    def raise_modulus(self, x: V, matrix: BlockMatrix | None, diagonal_scale: float, result: State) -> V:
        """From the last depth to `result.depth`, under the sparse secret. The coefficients gain multiples of q_0.

        A matrix of baby steps is applied on the way back to the dense secret, and a special prime rescales it.
        """

    @abstractmethod
    def _sum(self, a: V, b: V, subtract: bool, result: State) -> V:
        """Here and in `_product`, an operand may have limbs to spare."""

    @abstractmethod
    def _product(self, a: V, b: V, result: State) -> V: ...

    @abstractmethod
    def _negate(self, x: V) -> V: ...

    @abstractmethod
    def _relinearize(self, x: V, result: State) -> V: ...

    @abstractmethod
    def _automorphisms(self, x: V, names: Sequence[KeyName]) -> list[V]: ...

    def _change_domain(self, x: V, result: State) -> V:
        return self.with_state(x, result)

    def weighted_sums(self, sums: Sequence[Terms[V]], depth: int) -> Sequence[Terms[V]]:
        """Terms with constants for several `sum_products` at a depth. An evaluator may add some of them up ahead."""
        return sums

    def has_key(self, name: KeyName, depth: int) -> bool:
        return True

    # The operations.

    def to_ntt(self, x: V) -> V:
        state = self.state(x)
        return x if state.ntt else self._change_domain(x, replace(state, ntt=True))

    def from_ntt(self, x: V) -> V:
        state = self.state(x)
        return self._change_domain(x, replace(state, ntt=False)) if state.ntt else x

    def encode(self, values: Values, *, depth: int = 0, scale: float | None = None, repeat: bool = False) -> V:
        """With `repeat`, the values fill the slots over and over; without, zeros follow them."""
        return self._encode_given(values, equations.fresh(self.config, depth, scale, components=1), repeat)

    def _encode_given(self, values: object, state: State, repeat: bool = False) -> V:
        slots = as_slots(self.config, values, repeat=repeat)
        check_fits(self.config, slots, state)
        return self.encode_at(slots, state)

    def _aligned(self, x: V, adjustment: Adjustment) -> V:
        """x at the adjustment's scale. Limbs that only have to be left out are still there."""
        x = self.to_ntt(x)
        if adjustment.factor == 1 and adjustment.depth == adjustment.result.depth:
            return x
        return self.adjusted(x, adjustment)

    def _add(self, a: V, b: V, subtract: bool) -> V:
        first, second = equations.align_sum(self.config, self.state(a), self.state(b))
        result = max(first.result, second.result, key=lambda state: state.components)
        return self._sum(self._aligned(a, first), self._aligned(b, second), subtract, result)

    def add(self, a: V, b: V) -> V:
        return self._add(a, b, subtract=False)

    def subtract(self, a: V, b: V) -> V:
        return self._add(a, b, subtract=True)

    def negate(self, x: V) -> V:
        return self._negate(self.to_ntt(x))

    def _factors(self, a: V, b: V) -> tuple[V, V, State]:
        result = equations.multiply(self.config, self.state(a), self.state(b))
        first, second = equations.align_product(self.config, self.state(a), self.state(b))
        return self._aligned(a, first), self._aligned(b, second), result

    def multiply(self, a: V, b: V) -> V:
        return self._product(*self._factors(a, b))

    def multiply_rescale(self, a: V, b: V) -> V:
        """rescale(relinearize(multiply(a, b))) in one step. `b` may be a plaintext."""
        a, b, product = self._factors(a, b)
        return self.sum_products([(1, (a, b))], equations.rescale(self.config, equations.relinearize(product)))

    def add_plaintext(self, x: V, plaintext: V | Values) -> V:
        if self.is_value(plaintext):
            return self.add(x, plaintext)
        return self.add(x, self._encode_given(plaintext, equations.plaintext_for_sum(self.state(x))))

    def multiply_plaintext(self, x: V, plaintext: V | Values, *, scale: float | None = None) -> V:
        """`scale` is that at which values are encoded. The default leads to the next depth's usual scale."""
        if self.is_value(plaintext):
            return self.multiply(x, plaintext)
        state = equations.plaintext_for_product(self.config, self.state(x), scale)
        equations.multiply(self.config, self.state(x), state)
        return self.multiply(x, self._encode_given(plaintext, state))

    def multiply_by_i(self, x: V) -> V:
        """Exact, and at no level: i in every slot is the monomial X^(N/2)."""
        state = self.state(x)
        return self._product(x, self.encode_at(np.array(1j), State(state.depth, 1.0, 1)), state)

    def relinearize(self, x: V) -> V:
        x = self.to_ntt(x)
        return self._relinearize(x, equations.relinearize(self.state(x))) if self.state(x).components > 2 else x

    def rescale(self, x: V) -> V:
        state = self.state(x)
        return self.adjusted(self.to_ntt(x), Adjustment(state.depth, 1, equations.rescale(self.config, state)))

    def drop_to(self, x: V, depth: int, scale: float | None = None) -> V:
        return self._brought(x, equations.adjust(self.config, self.state(x), depth, scale))

    def _brought(self, x: V, adjustment: Adjustment) -> V:
        x = self.to_ntt(x)
        return (
            self.adjusted(x, adjustment) if adjustment.changes(self.state(x)) else self.with_state(x, adjustment.result)
        )

    def align(self, values: Sequence[V]) -> list[V]:
        """The values at one depth and scale, by the rules of a sum."""
        common = self.state(values[0])
        for x in values[1:]:
            common = equations.add(self.config, common, self.state(x))
        return [self.drop_to(x, common.depth, common.scale) for x in values]

    def rotate(self, x: V, shift: int) -> V:
        return self.rotate_many(x, [shift])[0]

    def rotate_many(self, x: V, shifts: Sequence[int]) -> list[V]:
        equations.rotate(self.state(x))
        x, wrapped = self.to_ntt(x), [shift % self.config.slots for shift in shifts]
        names = [shift for shift in dict.fromkeys(wrapped) if shift]
        rotated = {0: x, **dict(zip(names, self._automorphisms(x, names) if names else (), strict=True))}
        return [rotated[shift] for shift in wrapped]

    def conjugate(self, x: V) -> V:
        equations.rotate(self.state(x))
        return self._automorphisms(self.to_ntt(x), ["conjugation"])[0]

    def join(self, a: V, b: V) -> V:
        """2·(Re a + i·Re b), exactly but for one key switch. So the noise in an imaginary part reaches nothing."""
        b = self.multiply_by_i(b)
        return self.add(self.add(a, b), self.conjugate(self.subtract(a, b)))

    def split(self, x: V, count: int) -> list[V]:
        """2·Re x, and for a `count` of two, 2·Im x."""
        mirror = self.conjugate(x)
        return [self.add(x, mirror), *(self.multiply_by_i(self.subtract(mirror, x)) for _ in range(1, count))]

    def block_transform(
        self, inputs: Sequence[V], matrix: BlockMatrix, scale: float | None = None, *, rescale: bool = True
    ) -> list[V]:
        """The matrix times several ciphertexts, one level deeper and at `scale`.

        Without `rescale`, the results still await the rescale that takes them there, so that several can share it.
        """
        if len(inputs) != matrix.inputs or self.config.slots % matrix.period:
            raise InputError(
                f"A matrix for {matrix.inputs} ciphertexts of period {matrix.period} "
                f"cannot take {len(inputs)} of {self.config.slots} slots."
            )
        inputs = self.align(inputs)
        source = max(map(self.state, inputs), key=lambda state: state.components)
        result = equations.linear_transform(self.config, source, scale)
        group = self.config.group(source.depth)
        unrescaled = State(source.depth, result.scale * group)
        return self.transform(inputs, matrix, result.scale / source.scale * group, result if rescale else unrescaled)

    def linear_transform(self, x: V, by_shift: Mapping[int, Values], scale: float | None = None) -> V:
        """Σ by_shift[k] · rotate(x, k), in the cheapest baby and giant steps that the keys allow."""
        depth = self.state(x).depth
        matrix = diagonals.matrix_for_keys(self.config, by_shift, lambda shift: self.has_key(shift, depth))
        check_fits(
            self.config, np.abs(matrix.values).max(), equations.plaintext_for_product(self.config, self.state(x))
        )
        return self.block_transform([x], matrix, scale)[0]

    def polynomial(
        self,
        x: V,
        coefficients: Values,
        *,
        basis: str = "chebyshev",
        interval: Sequence[float] = (-1, 1),
        scale: float | None = None,
    ) -> V:
        """Σ coefficients[k] · B_k(x), in `polynomials.levels(...)` levels and at `scale`."""
        return polynomials.evaluate(self, self.to_ntt(x), coefficients, basis, interval, scale)

    def bootstrap(
        self,
        x: V,
        bound: float = 1.0,
        *,
        depth: int = 0,
        scale: float | None = None,
        slots: int | None = None,
        length: int | None = None,
        real: bool = False,
        variant: Variant | None = None,
        **changes: Any,
    ) -> V:
        """x, whose real and imaginary parts lie within ±bound, back at `depth`.

        It costs less if the values repeat every `slots`, or are zero from `length` on, or if they are `real`.
        `changes` are fields of the variant, or None.
        """
        asked = self._request(x, bound, depth, scale, variant, slots, length, **changes)
        first, *second = self._bootstrap_parts(self.to_ntt(x), asked, 1 if real else 2)
        return first if real else self.add(first, self.multiply_by_i(second[0]))

    def bootstrap_pair(
        self,
        a: V,
        b: V,
        bound: float = 1.0,
        *,
        depth: int = 0,
        scale: float | None = None,
        slots: int | None = None,
        variant: Variant | None = None,
    ) -> list[V]:
        """Two real ciphertexts as the real and the imaginary part of one bootstrap."""
        a, b = self.align([a, b])
        packed = self.add(a, self.multiply_by_i(b))
        return self._bootstrap_parts(packed, self._request(packed, bound, depth, scale, variant, slots, None), 2)

    def _request(
        self,
        x: V,
        bound: float,
        depth: int,
        scale: float | None,
        variant: Variant | None,
        *extent: int | None,
        **changes: Any,
    ) -> Request:
        result = equations.bootstrap(self.config, self.state(x), depth, scale)
        variant = (variant or usual_variant(self.config, result.depth, self.has_key)).changed(**changes)
        return request(self.config, variant, self.state(x), bound, result, *extent)

    def _bootstrap_parts(self, x: V, asked: Request, parts: int) -> list[V]:
        return refresh(self, x, asked, parts)
