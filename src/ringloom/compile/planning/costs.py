"""The time and the keys that operations take under one configuration, as `CostCounter` counts them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig, KeyRequest, State
from ringloom.ckks.bootstrap.variant import Request, usual_variant
from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.state import fresh
from ringloom.compile.packing.recipe import Recipe
from ringloom.compile.planning.emit import EmittingEvaluator
from ringloom.compile.planning.replay import Replay
from ringloom.compile.tensor.emitter import Materials, constant_of
from ringloom.ir import Program, state_of
from ringloom.ir.analysis.requirements import analyze_requirements
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import ckks, core
from ringloom.ir.operations import Op
from ringloom.ir.types import is_encrypted

# The raised ciphertexts that a key switch holds at once: its digits, its sum and its result.
_HELD_BY_A_SWITCH = 3
# Those of a bootstrap, where the plaintexts, the inner sums and the keys of a Fourier stage are the most.
_HELD_BY_A_BOOTSTRAP = 40


class Work(NamedTuple):
    """`encoded_bytes` is the memory of the plaintexts that the work keeps, and `working_bytes` of its temporaries.

    `encoding` is the seconds to make those plaintexts again.
    """

    seconds: float = 0.0
    rotations: int = 0
    multiplications: int = 0
    bootstraps: int = 0
    encoded_bytes: int = 0
    working_bytes: int = 0
    encoding: float = 0.0


class _Call(NamedTuple):
    """Equal calls cost the same at one depth. An operand is a matrix, or its power of the scale and its components."""

    kind: type
    operands: tuple[Any, ...]
    levels: int
    nonzero_terms: bytes


class _Calls(EmittingEvaluator[State]):
    """How often a recipe makes each call at each level, and the first level of each shift."""

    def __init__(self, config: CkksConfig, recipe: Recipe) -> None:
        super().__init__(config)
        self.calls: Counter[tuple[_Call, int]] = Counter()
        self.shifts: dict[int, int] = {}
        Replay(self).alone(recipe, fresh(config))

    def state(self, x: State) -> State:
        return x

    def write(
        self, kind: type[Op], operands: Sequence[Any], results: Sequence[State], **attributes: Any
    ) -> list[State]:
        if kind is not ckks.Encode:
            level, scale = operands[0].depth, self.config.scale_at(operands[0].depth)
            forms = [(round(math.log(x.scale, scale)), x.components) if isinstance(x, State) else x for x in operands]
            terms = bytes(map(bool, attributes.get("coefficients", ())))
            self.calls[_Call(kind, tuple(forms), results[0].depth - level, terms), level] += 1
            if shift := attributes.get("shift", 0) % self.config.slots:
                self.shifts[shift] = min(level, self.shifts.get(shift, level))
        return list(results)


# A recipe belongs to one ring, under all of whose configurations its tally holds.
_TALLIES: WeakKeyDictionary[Recipe, _Calls] = WeakKeyDictionary()


class Costs:
    def __init__(self, config: CkksConfig, materials: Materials, model: CostModel = DEFAULT_COSTS) -> None:
        self.config, self._materials, self.model = config, materials, model
        self._seconds: dict[tuple[_Call, int], float] = {}
        self._counted: dict[tuple[_Call, int], CostCounter] = {}

    def operation(self, op: Operation, recipe: Recipe, depth: int) -> float:
        """The seconds of an operation on packed operands at a depth."""
        if (spec := spec_of(op)) is not None and spec.cost is not None:
            return spec.cost(op, self.config, depth)
        total = 0.0
        for (call, level), count in self._tally(recipe).calls.items():
            if (key := (call, depth + level)) not in self._seconds:
                self._seconds[key] = self._call(*key).seconds
            total += count * self._seconds[key]
        return total

    def planned_keys(self, recipe: Recipe, depth: int) -> KeyRequest:
        """The keys of a recipe whose operands lie at a depth."""
        tally = self._tally(recipe)
        keys = KeyRequest.of({shift: depth + level for shift, level in tally.shifts.items()})
        for call, level in tally.calls:
            if call.kind in (ckks.Relinearize, ckks.Conjugate, ckks.Polynomial, ckks.BlockTransform):
                keys |= self._call(call, depth + level).keys
        return keys

    def diagonals(self, recipe: Recipe, depth: int) -> tuple[int, float]:
        """The bytes of the encoded diagonals that a recipe keeps, and the seconds to encode them again.

        A matrix that is encoded on each use counts for neither: `operation` has its seconds.
        """
        counters = [self._call(call, depth + level) for call, level in self._tally(recipe).calls]
        kept = [counter for counter in counters if counter.encoding.calls]
        return sum(each.encoded_bytes for each in kept), sum(self.model.seconds(each.encoding) for each in kept)

    def _tally(self, recipe: Recipe) -> _Calls:
        return _TALLIES.get(recipe) or _TALLIES.setdefault(recipe, _Calls(self.config, recipe))

    def _call(self, call: _Call, depth: int) -> CostCounter:
        if (counter := self._counted.get((call, depth))) is None:
            counter, scale = CostCounter(self.config, self.model), self.config.scale_at(depth)
            operands = [State(depth, scale ** x[0], x[1]) if isinstance(x, tuple) else x for x in call.operands]
            # Equal coefficients would cancel as a Chebyshev series is divided, and leave far less to do.
            series = [is_there / (1 + math.pi * k) for k, is_there in enumerate(call.nonzero_terms)]
            attributes = {"shift": 1, "depth": depth + call.levels, "coefficients": series}
            _COUNTS[call.kind](counter, attributes, *operands)
            self._counted[call, depth] = counter
        return counter

    def product(self, depth: int) -> float:
        """The seconds to multiply two ciphertexts."""
        return self._call(_Call(ckks.Relinearize, ((2, 3),), 0, b""), depth).seconds

    def site(self, asked: Request, count: int) -> float:
        """The seconds to restore so many real ciphertexts, two at a time."""
        alone, pair = (_counted(self.config, self.model, asked, parts).seconds for parts in (1, 2))
        return count // 2 * pair + count % 2 * alone

    def counted(self, requests: Iterable[Request]) -> CostCounter:
        """One of each bootstrap, for the keys and the diagonals that they have between them."""
        counter = CostCounter(self.config, self.model)
        for asked in dict.fromkeys(requests):
            counter.refresh(asked, 1)
        return counter

    @property
    def typical_bootstrap(self) -> float:
        """The seconds of the usual one, to the top."""
        return self.site(Request(usual_variant(self.config), 1.0, self.config.slots, False, fresh(self.config)), 1)

    def ckks(self, op: Operation) -> Work:
        """The work of one operation of a lowered program. That of a bootstrap shows as seconds alone."""
        if isinstance(op, ckks.Bootstrap):
            asked = ckks.bootstrap_request(op, self.config)
            counter = _counted(self.config, self.model, asked, len(op.operands))
            held = _HELD_BY_A_BOOTSTRAP * _ciphertext_bytes(self.config, asked.raised_depth)
            return Work(counter.seconds, 0, 0, 1, counter.encoded_bytes, held)
        if not isinstance(op, Op) or (count := _COUNTS.get(type(op))) is None:
            return Work()
        counter = CostCounter(self.config, self.model)
        operands = [self._operand(value) for value in op.operands]
        count(counter, op, *operands)
        if isinstance(op, ckks.Encode) and isinstance(op.operands[0].owner, core.MaterialRef):
            return Work(encoded_bytes=16 * operands[0].numel() * len(self.config.basis(op.get("depth"))))
        # The powers of a polynomial, or the temporaries of a key switch.
        usual = 2 * math.isqrt(len(op.get("coefficients", ()))) + _HELD_BY_A_SWITCH
        held = counter.held_bytes or usual * _ciphertext_bytes(self.config, state_of(op.operands[0]).get("depth", 0))
        counts, encoding = (counter.rotations, counter.multiplications, 0), self.model.seconds(counter.encoding)
        return Work(counter.seconds, *counts, counter.encoded_bytes, held, encoding)

    def _operand(self, value: SSAValue) -> Any:
        facts = state_of(value)
        if "scale" in facts:
            return State(facts["depth"], facts["scale"], facts["components"] if is_encrypted(value) else 1)
        return constant_of(value, self._materials)

    def keys(self, program: Program) -> KeyRequest:
        """Every key that a lowered program uses, each from the shallowest depth of its use."""
        return analyze_requirements(program, config=self.config, materials=self._materials).keys


@lru_cache(maxsize=1024)
def _counted(config: CkksConfig, model: CostModel, asked: Request, parts: int) -> CostCounter:
    counter = CostCounter(config, model)
    counter.refresh(asked, parts)
    return counter


def _ciphertext_bytes(config: CkksConfig, depth: int) -> int:
    """With the special primes, as inside a key switch."""
    return 16 * config.n * len(config.switching(depth).basis)


def _count_encode(counter: CostCounter, op: Op, values: object) -> None:
    counter.encode_at(np.empty(counter.config.slots), State(op.get("depth"), op.get("scale"), 1))


_COUNTS: dict[type, Callable[..., object]] = {
    ckks.Add: lambda counter, op, a, b: counter.add(a, b),
    ckks.Subtract: lambda counter, op, a, b: counter.add(a, b),
    ckks.AddPlaintext: lambda counter, op, a, b: counter.add(a, b),
    ckks.Multiply: lambda counter, op, a, b: counter.multiply(a, b),
    ckks.MultiplyPlaintext: lambda counter, op, a, b: counter.multiply(a, b),
    ckks.Negate: lambda counter, op, x: counter.negate(x),
    ckks.Relinearize: lambda counter, op, x: counter.relinearize(x),
    ckks.Rescale: lambda counter, op, x: counter.rescale(x),
    ckks.Rotate: lambda counter, op, x: counter.rotate(x, op.get("shift")),
    ckks.Conjugate: lambda counter, op, x: counter.conjugate(x),
    ckks.DropTo: lambda counter, op, x: counter.drop_to(x, op.get("depth"), op.get("scale")),
    ckks.Polynomial: lambda counter, op, x: counter.polynomial(x, op.get("coefficients")),
    ckks.BlockTransform: lambda counter, op, *xs: counter.block_transform(xs[:-1], xs[-1], op.get("scale")),
    ckks.Encode: _count_encode,
}
