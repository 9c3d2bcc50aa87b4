"""Finds out that a call is linear in its encrypted operands, and finds its matrix, by running it in the clear."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.model.rules.table import Call, Complex, Unsupported
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.maps.blocks import Identity, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap
from ringloom.support.torch_private import pytree

# Probing runs an operation once for each input element. These bound the runs, and the elements of all of them.
_MOST_INPUTS = 2**15
_MOST_WORK = 2**30
# A kink or a rounding shows only on values of about its own size, so the trials run from tiny to huge.
_FLOAT_SCALES = [2.0**exponent for exponent in range(-40, 61, 10)]
_INTEGER_SCALES = [2.0**exponent for exponent in range(2, 43, 10)]
# Two results in float64 agree if they differ by less than this share of their size.
_AGREEMENT = 1e-9
# A response below this share of the largest is float64's rounding.
_NEGLIGIBLE = 2.0**-50


class _NotLinear(Exception):
    pass


def probe_linear(call: Call) -> Any:
    """The call as linear maps and constants, or `NotImplemented`. A complex number counts as two real ones."""
    leaves, nesting = pytree.tree_flatten((call.args, call.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Traced | Complex)]
    operands = [leaves[place].parts if isinstance(leaves[place], Complex) else leaves[place] for place in places]
    dtypes = [dtype for leaf, dtype in zip(call.tensors, call.dtypes, strict=True) if not isinstance(leaf, Tensor)]
    if not all(operand.encrypted for operand in operands):
        return NotImplemented
    whole = [not (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes]

    def run(values: Sequence[Tensor]) -> list[Tensor]:
        given = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for place, value, is_whole in zip(places, values, whole, strict=True):
            value = value.to(
                torch.int64 if is_whole else torch.float64, memory_format=torch.contiguous_format, copy=True
            )
            given[place] = torch.view_as_complex(value) if isinstance(leaves[place], Complex) else value
        args, kwargs = pytree.tree_unflatten(given, nesting)
        try:
            results = pytree.tree_leaves(call.op(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            raise _NotLinear from None
        if not all(isinstance(result, Tensor) and result.layout == torch.strided for result in results):
            raise _NotLinear
        return [(torch.view_as_real(r.resolve_conj()) if r.is_complex() else r).double() for r in results]

    try:
        results = _Probe(call.name, run, operands, whole).results()
    except _NotLinear:
        return NotImplemented
    fakes = pytree.tree_leaves(call.result)
    # A result that ignores every trial may still answer to special values, as `isin` does.
    if not any(isinstance(r, Traced) and fake.dtype != torch.bool for r, fake in zip(results, fakes, strict=True)):
        return NotImplemented
    results = [Complex.of(r) if fake.is_complex() else r for r, fake in zip(results, fakes, strict=True)]
    return results[0] if isinstance(call.result, Tensor) else results


class _Probe:
    """`run` takes a float64 tensor for each operand. Those that are `whole` take whole numbers only."""

    def __init__(
        self, name: str, run: Callable[[Sequence[Tensor]], list[Tensor]], operands: list[Traced], whole: list[bool]
    ) -> None:
        self._name, self._run, self._operands, self._whole = name, run, operands, whole
        self._generator = torch.Generator().manual_seed(0)
        self._zeros = [torch.zeros(operand.shape, dtype=torch.float64) for operand in operands]
        self._constants = run(self._zeros)

    def results(self) -> list[Any]:
        """Each result, once its maps have predicted the call on random operands of every size."""
        x, y = self._draw(16), self._draw(16)
        trials = [self._run(operands) for operands in (x, y, [a - 2 * b for a, b in zip(x, y, strict=True)])]
        if not all(_agree(c, a - 2 * (b - zero)) for a, b, c, zero in zip(*trials, self._constants, strict=True)):
            raise _NotLinear
        maps = [
            {place: found for place in range(len(x)) if (found := self._map(place, output))}
            for output in range(len(self._constants))
        ]
        for scale in _INTEGER_SCALES if any(self._whole) else _FLOAT_SCALES:
            for x in (drawn := self._draw(scale), [-each for each in drawn]):
                for result, constant, terms in zip(self._run(x), self._constants, maps, strict=True):
                    if not _agree(result, sum((each.apply(x[place]) for place, each in terms.items()), constant)):
                        raise _NotLinear
        return [
            sum((self._operands[place].linear(each) for place, each in terms.items()), start=constant)
            for constant, terms in zip(self._constants, maps, strict=True)
        ]

    def _random(self, shape: Sequence[int], scale: float, whole: bool) -> Tensor:
        values = torch.randn(tuple(shape), generator=self._generator, dtype=torch.float64) * scale
        return values.round() if whole else values

    def _draw(self, scale: float) -> list[Tensor]:
        return [self._random(zero.shape, scale, whole) for zero, whole in zip(self._zeros, self._whole, strict=True)]

    def _map(self, place: int, output: int) -> LinearMap | None:
        """The map from one operand to one result, if the result depends on it."""
        before, after = self._zeros[place].shape, self._constants[output].shape

        def respond(x: Tensor) -> Tensor:
            return self._run([*self._zeros[:place], x, *self._zeros[place + 1 :]])[output] - self._constants[output]

        x = self._random(before, 2.0**20, self._whole[place])
        if not (y := respond(x)).any():
            return None
        apart = self._untouched_axes(respond, x, y)
        inputs = tuple(axis for axis in range(len(before)) if axis not in apart)
        outputs = tuple(axis for axis in range(len(after)) if axis not in apart.values())
        size = math.prod(before[axis] for axis in inputs)
        if size > _MOST_INPUTS or size * max(x.numel(), y.numel()) > _MOST_WORK:
            raise Unsupported(f"{self._name} mixes {size:,} values, too many to find its matrix; apply it to parts")
        unit = torch.zeros([1 if axis in apart else length for axis, length in enumerate(before)], dtype=torch.float64)
        first = tuple(slice(None) if axis in outputs else 0 for axis in range(len(after)))
        # A large probe keeps the constant's rounding out of the entries.
        height = 2.0 ** math.frexp(1 + self._constants[output].abs().max().item())[1]
        rows, values = [], []
        for element in unit.view(-1):
            element.fill_(height)
            response = respond(unit.expand(before))[first].flatten() / height
            element.zero_()
            rows.append((response.abs() > _NEGLIGIBLE * response.abs().max()).nonzero().flatten())
            values.append(response[rows[-1]])
        columns = torch.arange(size).repeat_interleave(torch.tensor([len(each) for each in rows]))
        block = Sparse((len(response), size), torch.cat(rows), columns, torch.cat(values))
        factors = [Factor((a,), (b,), Identity(before[a])) for a, b in apart.items()]
        return make_map(before, after, [*factors, Factor(inputs, outputs, block)])

    def _untouched_axes(self, respond: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> dict[int, int]:
        """The output axis of each input axis whose slices the call treats apart and alike, such as a batch."""
        apart: dict[int, int] = {}
        for a, length in enumerate(x.shape):
            candidates = [b for b, other in enumerate(y.shape) if other == length > 1 and b not in apart.values()]
            if candidates:
                weights = self._random([length], 2.0**10, whole=True)
                moved = respond((x.movedim(a, -1).roll(1, -1) * weights).movedim(-1, a))
                for b in candidates:
                    if _agree(moved.movedim(b, -1), y.movedim(b, -1).roll(1, -1) * weights):
                        apart[a] = b
                        break
        return apart


def _agree(x: Tensor, y: Tensor) -> bool:
    if x.shape != y.shape or not (x.isfinite().all() and y.isfinite().all()):
        return False
    return not x.numel() or bool((x - y).abs().max() <= _AGREEMENT * x.abs().max())
