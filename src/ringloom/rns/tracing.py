"""Runs a function of polynomials on the expression evaluator, and makes a plan of what it did."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from ringloom.kernels import Plan, make_plan
from ringloom.kernels import language as lang
from ringloom.rns.expressions import ExpressionEvaluator, Limbs, RuntimeAutomorphism
from ringloom.rns.ring import Automorphism, Ring
from ringloom.support.arrays import Array, Place, contiguous, dtype_name, showing_tensors, strides
from ringloom.support.collector import collector_paused

Function = Callable[..., object]
_WORDS, _named = "int64", cache(dtype_name)


@showing_tensors
@dataclass(frozen=True, eq=False)
class Residues:
    """Polynomials in memory: `data` is int64, [*batch, count, len(basis), width], with each word in [0, q).

    `width` is N, or less when the words come in equal runs, of which `data` then holds one word each.
    """

    data: Array
    basis: range

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[:-3])

    @property
    def device(self) -> Place:
        return self.data.device

    def __repr__(self) -> str:
        return f"Residues(shape={tuple(self.data.shape)}, basis={self.basis})"


class Deferred(Residues):
    """Residues whose `data` a subclass computes on first use, from its own `fields`."""

    def __init__(self, basis: range, batch: tuple[int, ...], device: Place, **fields: object) -> None:
        self.__dict__.update(fields, basis=basis, batch=batch, place=device)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.__dict__["batch"]

    @property
    def device(self) -> Place:
        return self.__dict__["place"]

    def __reduce__(self) -> tuple[type, tuple[Array, range]]:
        return Residues, (self.data, self.basis)


class Promised(Deferred):
    """Whole limbs without a batch, in the shape of a buffer. A kernel can be planned on them before they exist."""

    shape: tuple[int, int, int]

    def __init__(self, buffer: lang.Buffer, device: Place, **fields: object) -> None:
        super().__init__(buffer.rows, (), device, shape=(buffer.parts, len(buffer.rows), buffer.width), **fields)


@dataclass(frozen=True, eq=False)
class Compact:
    """Polynomials in as little memory as kernels can read them from. `Runner.compact` makes them.

    `pieces` have consecutive bases, each of which is all among `Ring.packed_rows` or all outside them. If
    `mirrored`, each limb is a palindrome, and they hold its first half.
    """

    pieces: tuple[Residues, ...]
    mirrored: bool

    @property
    def basis(self) -> range:
        return range(self.pieces[0].basis.start, self.pieces[-1].basis.stop)


@dataclass(frozen=True, eq=False)
class Seeded:
    """Uniform polynomials that a kernel draws as it reads them. `Runner.seeded` makes them."""

    sources: Residues


@dataclass(frozen=True, eq=False)
class Inlined:
    """The polynomials `function(evaluator, *arguments)`, which the kernel that reads them computes limb by limb."""

    function: Function
    arguments: tuple[object, ...]


class _Layout(NamedTuple):
    """All that a plan assumes about one `Residues` argument."""

    basis: range
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: Place


class _Pieces(NamedTuple):
    layouts: tuple[Any, ...]
    mirrored: bool


class _Sources(NamedTuple):
    layout: Any


class _Call(NamedTuple):
    function: Function
    arguments: Hashable


class _Nested(NamedTuple):
    kind: type
    items: tuple[Hashable, ...]


def signature(argument: object, operands: list[Residues | Automorphism]) -> Hashable:
    """What a plan may depend on in `argument`. The rest of it is appended to `operands`."""
    if isinstance(argument, Promised):
        operands.append(argument)
        _, rows, width = shape = argument.shape
        return _Layout(argument.basis, shape, (rows * width, width), _WORDS, argument.device)
    if isinstance(argument, Residues):
        if (steps := strides(data := argument.data))[-1] != 1:
            steps, argument = strides(data := contiguous(data)), Residues(data, argument.basis)
        operands.append(argument)
        return _Layout(argument.basis, data.shape[-3:], steps[-3:-1], _named(data.dtype), data.device)
    if isinstance(argument, Compact):
        return _Pieces(tuple([signature(piece, operands) for piece in argument.pieces]), argument.mirrored)
    if isinstance(argument, Seeded):
        return _Sources(signature(argument.sources, operands))
    if isinstance(argument, Inlined):
        return _Call(argument.function, signature(argument.arguments, operands))
    kind = type(argument)
    if kind is tuple or kind is list:
        return _Nested(kind, tuple([signature(item, operands) for item in argument]))  # type: ignore[attr-defined]
    if isinstance(argument, Automorphism):
        operands.append(argument)
        return Automorphism
    return argument


@dataclass(frozen=True)
class TracedPlan:
    """A plan whose inputs are the operands, followed by the automorphisms that the function made for itself."""

    plan: Plan
    automorphisms: tuple[Automorphism, ...]
    returns_list: bool


@collector_paused()
def trace(ring: Ring, device: Place, function: Function, arguments: Hashable) -> TracedPlan:
    """Calls `function(evaluator, *arguments)` on stand-ins for a `signature` of the arguments."""
    evaluator = ExpressionEvaluator(ring)
    inputs: list[lang.Buffer | lang.Permutation] = []
    result = function(evaluator, *_stand_in(evaluator, device, arguments, inputs))
    outputs = []
    for polynomials in result if isinstance(result, list) else [result]:
        if not isinstance(polynomials, tuple) or len({x.basis for x in polynomials}) != 1:
            raise TypeError(f"{function} must return a tuple of polynomials on one basis, or a list of such tuples.")
        outputs.append(lang.Buffer.dense(len(polynomials), polynomials[0].basis, ring.n))
        for part, x in enumerate(polynomials):
            evaluator.store(x, outputs[-1], part)
    fixed = evaluator.fixed_automorphisms
    plan = make_plan(ring.log_n, ring.moduli, [*inputs, *fixed.values()], outputs, evaluator.stores)
    return TracedPlan(plan, tuple(map(Automorphism, fixed)), isinstance(result, list))


def _stand_in(
    evaluator: ExpressionEvaluator, device: Place, entry: Hashable, inputs: list[lang.Buffer | lang.Permutation]
) -> Any:
    ring = evaluator.ring
    if isinstance(entry, _Layout):
        inputs.append(buffer := _buffer(ring, device, entry))
        return tuple(Limbs.of(entry.basis, lang.Load(buffer, part)) for part in range(buffer.parts))
    if isinstance(entry, _Pieces):
        packed = ring.packed_rows(range(entry.layouts[0].basis.start, entry.layouts[-1].basis.stop))
        buffers = [
            replace(_buffer(ring, device, x), mirrored=entry.mirrored, packed=x.basis.start in packed)
            for x in entry.layouts
        ]
        inputs.extend(buffers)
        return tuple(Limbs(tuple((x.rows, lang.Load(x, part)) for x in buffers)) for part in range(buffers[0].parts))
    if isinstance(entry, _Sources):
        basis, (parts, _, width), steps, *_ = entry.layout
        inputs.append(buffer := lang.Buffer(parts, basis, width, *steps))
        weights = evaluator.constant(basis, lambda q: 1), evaluator.constant(basis, lambda q: 1 << 32)
        return tuple(Limbs.of(basis, lang.Uniform(buffer, part, weights)) for part in range(parts))
    if isinstance(entry, _Call):
        return entry.function(evaluator, *_stand_in(evaluator, device, entry.arguments, inputs))
    if isinstance(entry, _Nested):
        return entry.kind([_stand_in(evaluator, device, item, inputs) for item in entry.items])
    if entry is Automorphism:
        inputs.append(permutation := lang.Permutation())
        return RuntimeAutomorphism(0, permutation)
    return entry


def _buffer(ring: Ring, device: Place, layout: _Layout) -> lang.Buffer:
    """Kernels check nothing, so this is the last place to refuse a tensor that they would read past."""
    basis, shape = layout.basis, layout.shape
    if (layout.dtype, layout.device) != (_WORDS, device):
        raise ValueError(f"Residues must be int64 on {device}, not {layout.dtype} on {layout.device}.")
    inside = basis.step == 1 and 0 <= basis.start < basis.stop <= len(ring.moduli)
    if not inside or len(shape) != 3 or shape[1] != len(basis) or not shape[2] or ring.n % shape[2]:
        raise ValueError(f"Residues of shape {tuple(shape)} do not fit the basis {basis} of a ring with N = {ring.n}.")
    part_stride, row_stride = layout.strides
    return lang.Buffer(shape[0], basis, shape[2], part_stride, row_stride)
