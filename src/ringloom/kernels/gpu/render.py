"""Renders a kernel as the text of a Triton function (table, start, jobs, stride, count).

`table` has a row of `stride` words for each batch entry, in which this launch's `jobs` records begin at `start`.
The grid's first axis runs over the `count` jobs of all entries, and its second over the tiles of a limb.
"""

import math
from functools import reduce

from ringloom.kernels.gpu import ntt
from ringloom.kernels.gpu.arithmetic import INPUT_BOUND, TRANSFORMED_BOUND, TritonEmitter, Variable
from ringloom.kernels.gpu.kernel import (
    PRIME_CONSTANTS,
    Butterflies,
    Kernel,
    Literal,
    Operand,
    Register,
    RoundedSum,
    StoredLimb,
    Sum,
)
from ringloom.kernels.selection import Form

ENTRY = "ringloom_kernel"
SIGNATURE = {"table": "*i64", "start": "i32", "jobs": "i32", "stride": "i32", "count": "i32"}
_BOUNDS = {
    Form.RESIDUE: 1,
    Form.SCALAR: 1,
    Form.WORD: math.inf,
    Form.TRANSFORM_INPUT: INPUT_BOUND,
    Form.INVERSE_INPUT: INPUT_BOUND,
    Form.TRANSFORMED: TRANSFORMED_BOUND,
}


def render(kernel: Kernel, jobs_per_program: int = 1) -> str:
    body = _Renderer(kernel, jobs_per_program).render()
    return "\n    ".join([f"def {ENTRY}({', '.join(SIGNATURE)}):", *body]) + "\n"


class _Renderer:
    def __init__(self, kernel: Kernel, jobs: int) -> None:
        self.kernel, self.out = kernel, TritonEmitter()
        self.jobs = (jobs,) if jobs > 1 else ()
        self.results: list[Variable] = []

    def render(self) -> list[str]:
        out, job = self.out, "tl.program_id(0)"
        for jobs in self.jobs:
            # The last program does its last job several times over.
            job = f"tl.minimum({job} * {jobs} + tl.arange(0, {jobs}), count - 1)[:, None]"
        out.lines += [
            f"job = {job}",
            "tile = tl.program_id(1)",
            f"position = {ntt.positions(self.kernel)}",
            f"record = table + start + job // jobs * stride + job % jobs * {self.kernel.record_words}",
            *(f"{name} = {self._word(slot)}" for slot, name in enumerate(PRIME_CONSTANTS)),
        ]
        for operation, destination in self.kernel.operations:
            match operation:
                case Sum():
                    self.results.append(self._sum(operation))
                case RoundedSum():
                    self.results.append(self._quotient(operation))
                case Butterflies():
                    self.results.append(self._butterflies(operation))
            if destination is not None:
                out.lines.append(f"tl.store({self._pointer(destination)} + position, {self.results[-1].name})")
        return out.lines

    @staticmethod
    def _word(slot: int, dtype: str = "uint64") -> str:
        return f"tl.load(record + {slot}).to(tl.{dtype}, bitcast=True)"

    def _pointer(self, slot: int, dtype: str = "uint64") -> str:
        return self.out.let(f"tl.load(record + {slot}).to(tl.pointer_type(tl.{dtype}))")

    def _value(self, operand: Operand) -> Variable:
        match operand:
            case Register(index):
                return self.results[index]
            case Literal(slot):
                return Variable(self.out.let(self._word(slot)), 1)
            case StoredLimb(slot, access, permutation):
                at = (
                    f"tl.minimum(position, {(1 << self.kernel.log_n) - 1} - position)"
                    if access.mirrored
                    else "position"
                )
                offset = f" + {at} // {1 << access.repeat}" if access.repeat else f" + {at}"
                if permutation is not None:
                    offset = " + " + self.out.let(f"tl.load({self._pointer(permutation, 'int32')} + position)")
                pointer = self._pointer(slot, "uint32" if access.packed else "uint64")
                words = self.out.let(f"tl.load({pointer}{'' if access.form is Form.SCALAR else offset})")
                if access.packed:
                    words = self.out.let(f"{words}.to(tl.uint64)")
                if access.bits:
                    words = self.out.let(f"{words} >> {access.bits[0]} & {(1 << access.bits[1]) - 1}")
                return Variable(words, _BOUNDS[access.form])

    def _sum(self, operation: Sum) -> Variable:
        out = self.out
        terms = [(negative, [self._value(x) for x in factors]) for negative, factors in operation.terms]
        products = [(negative, xs[0], xs[1]) for negative, xs in terms if len(xs) == 2]
        total = out.products(products, operation.prescaled) if products else None
        for negative, (value, *others) in terms:
            if not others:
                total = out.subtract(total, value) if negative else out.add(total, value) if total else value
        assert total is not None
        total = out.below(total, _BOUNDS[operation.result])
        # A sum of scalars is one word so far.
        return Variable(
            out.let(f"tl.broadcast_to({total.name}, {(*self.jobs, 1 << self.kernel.log_tile)})"), total.bound
        )

    def _quotient(self, operation: RoundedSum) -> Variable:
        """The compiler must not contract these products and sums: each is rounded, as on the CPU."""
        pairs = [(self._value(word).name, self._value(by).name) for word, by in operation.pairs]
        products = [self.out.let(f"{word}.to(tl.float64) * {by}.to(tl.float64, bitcast=True)") for word, by in pairs]
        total = reduce(lambda a, b: self.out.let(f"{a} + {b}"), products)
        # Adding 2^52 leaves the nearest integer in the low bits.
        rounded = self.out.let(f"({total} + {2.0**52}).to(tl.uint64, bitcast=True) & {(1 << 52) - 1}")
        return Variable(rounded, math.inf)

    def _butterflies(self, operation: Butterflies) -> Variable:
        x, geometry = self._value(operation.value), operation.geometry
        if not geometry.inverse:
            x = Variable(x.name, INPUT_BOUND + 2 * geometry.layers.start)
        return ntt.PassRenderer(self.out, self.kernel, geometry, self._pointer(operation.twiddles), self.jobs).render(x)
