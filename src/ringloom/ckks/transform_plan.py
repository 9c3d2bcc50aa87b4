"""The order of work in a linear transform, which the kernel evaluator follows and the cost counter prices."""

import weakref
from itertools import groupby
from typing import NamedTuple

from ringloom.ckks.block_matrix import BlockMatrix, chain_steps
from ringloom.ckks.costs.model import DEFAULT_COSTS
from ringloom.ckks.parameters.config import Switching

# One kernel reads each of its baby steps once, however many sums use it. Larger kernels take longer to compile.
_TERMS_PER_KERNEL = 64


class Batch(NamedTuple):
    """Inner sums for one kernel. `sums` has pairs of positions in `babies`, (input, shift), and in `numbers`.

    After each sum comes its entry of `steps`: the output that it belongs to, and the rotation that follows, if any.
    """

    babies: tuple[tuple[int, int], ...]
    numbers: tuple[int, ...]
    sums: tuple[tuple[tuple[int, int], ...], ...]
    steps: tuple[tuple[int, int | None], ...]


class TransformPlan(NamedTuple):
    """`babies` has the shifts of each input, `numbers` the diagonals in use, and `width` their share of the slots.

    A giant step rotates the running total if `chained`, and else one sum.
    """

    babies: tuple[tuple[int, ...], ...]
    batches: tuple[Batch, ...]
    chained: bool
    giant_shifts: tuple[int, ...]
    numbers: tuple[int, ...]
    products: int
    sums: int
    width: float

    @property
    def baby_steps(self) -> int:
        return sum(map(len, self.babies))

    def stays_raised(self, switching: Switching) -> bool:
        """Whether the baby steps stay modulo Q·P (double hoisting, Bossuat et al. 2021).

        That saves their divisions, and costs the special limbs in every product and a division in every giant step.
        The default costs decide, so that a result has the same bits on every machine.
        """
        specials = len(switching.basis) - len(switching.modulus)
        saved = (2 * self.baby_steps - len(self.giant_shifts)) * len(switching.basis) * DEFAULT_COSTS.transform
        return saved > (2 * DEFAULT_COSTS.product + DEFAULT_COSTS.transfer * self.width) * self.products * specials


_plans: weakref.WeakKeyDictionary[BlockMatrix, dict[int, TransformPlan]] = weakref.WeakKeyDictionary()
_Sum = tuple[list[tuple[tuple[int, int], int]], tuple[int, int | None]]


def _batch(sums: list[_Sum]) -> Batch:
    babies = {baby: None for terms, _ in sums for baby, _ in terms}
    numbers = {number: None for terms, _ in sums for _, number in terms}
    baby_at, number_at = ({key: index for index, key in enumerate(keys)} for keys in (babies, numbers))
    pairs = tuple(tuple((baby_at[baby], number_at[number]) for baby, number in terms) for terms, _ in sums)
    return Batch(tuple(babies), tuple(numbers), pairs, tuple(step for _, step in sums))


def _sums(matrix: BlockMatrix, slots: int) -> list[_Sum]:
    """A sum too long for a kernel comes in pieces, and only the last has a step."""
    found: list[_Sum] = []
    for output, rows in groupby(matrix.terms.tolist(), key=lambda row: row[0]):
        by_giant: dict[int, list[tuple[tuple[int, int], int]]] = {}
        for _, giant, source, baby, number in rows:
            by_giant.setdefault(giant % slots, []).append(((source, baby % slots), number))
        direct = [(giant, giant) for giant in by_giant]
        for giant, shift in chain_steps(by_giant) if matrix.chained else direct:
            terms = by_giant[giant]
            for start in range(0, len(terms), _TERMS_PER_KERNEL):
                stop = start + _TERMS_PER_KERNEL
                found.append((terms[start:stop], (output, shift if stop >= len(terms) else None)))
    return found


def plan_transform(matrix: BlockMatrix, slots: int) -> TransformPlan:
    plans = _plans.setdefault(matrix, {})
    if slots not in plans:
        sums = _sums(matrix, slots)
        groups: list[list[_Sum]] = []
        room = 0
        for entry in sums:
            if len(entry[0]) > room:
                groups.append([])
                room = _TERMS_PER_KERNEL
            groups[-1].append(entry)
            room -= len(entry[0])
        shifts: list[list[int]] = [[] for _ in range(matrix.inputs)]
        for source, shift in sorted({baby for terms, _ in sums for baby, _ in terms if baby[1]}):
            shifts[source].append(shift)
        plans[slots] = TransformPlan(
            tuple(map(tuple, shifts)),
            tuple(map(_batch, groups)),
            matrix.chained,
            tuple(shift for _, (_, shift) in sums if shift),
            tuple(sorted(set(matrix.terms[:, 4].tolist()))),
            len(matrix.terms),
            len(sums),
            matrix.period / slots,
        )
    return plans[slots]
