"""Adds the guard to a packed program: one more result, the *evidence*, with a number for each row.

It is the sum of the powers of all watched values in that row, through every round of every loop. It stays below 1
unless one of them has passed its limit. Tensors of one layout are added slot by slot, and only then summed by rows.

One number would be one coefficient, which can wrap its modulus and land below 1. So the sum stops while eight copies of
a row still differ, and the client takes their mean. A *ripple* on each watched value keeps equal elements from giving
equal copies: it moves a sound sum by a few hundredths at most, and one that wraps by more than the client accepts.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import torch
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks.layout import Layout
from ringloom.client.validity import partial_bits
from ringloom.compile.checks.watches import Watch
from ringloom.compile.packing.candidates import layouts_after
from ringloom.compile.packing.recipe import PARTIAL, RIPPLE
from ringloom.compile.tensor.emitter import tensor_type
from ringloom.compile.tensor.maps.blocks import Block as MapBlock
from ringloom.compile.tensor.maps.blocks import Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap
from ringloom.compile.tensor.values import Facts, layout_of, returned, set_facts, set_layout, shape_of
from ringloom.ir import Builder, get_attribute, set_attribute
from ringloom.ir.attributes import PlainData
from ringloom.ir.dialects import logical
from ringloom.ir.locations import make_location
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import replace
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation

EVIDENCE = "ringloom.evidence"
"""Marks what belongs to the guard. It is never bootstrapped, as that would fold a large value onto a small one."""
# The least sum that wraps, and how far apart the ripple puts its copies.
_WRAP = 2.0**9.5
_RIPPLE_AT_A_WRAP = 6.0
# Added to a square with fewer squarings left, a ripple would be as large as the powers of typical values.
_SQUARINGS_AFTER_A_RIPPLE = 2
_LOCATION = make_location(layer="guard")


def is_evidence(value: SSAValue) -> bool:
    owner = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
    if owner is None or not owner.regions:
        return owner is not None and EVIDENCE in owner.attributes
    # A loop or a branch says how many of its last values are.
    values = value.owner.results if isinstance(value.owner, Operation) else value.owner.args
    return len(values) - values.index(value) <= get_attribute(owner, EVIDENCE, 0)


def add_guard(
    compilation: Compilation,
    watches: Iterable[Watch],
    axes: Mapping[SSAValue, int],
    rows: int,
    results: int,
    slots: int,
) -> None:
    """`axes` has the axis of each value that holds `rows` rows. Evidence beyond the first `results` is added to."""
    function = compilation.program.function()
    writer = _Writer(compilation, watches, axes, rows, slots)
    total, end = writer.block(function.body.block, None), function.body.block.last_op
    assert total is not None and end is not None
    # Earlier evidence is looked up only now, since the writer replaces the loops that it may come from.
    for earlier in end.operands[results:]:
        total = writer.plus(Builder(function.body.block, end, _LOCATION), earlier, total)
    end.operands = [*end.operands[:results], total]
    function.update_function_type()


def sums_by_rows(
    compilation: Compilation, values: Sequence[SSAValue], axes: Mapping[SSAValue, int], rows: int, slots: int
) -> dict[SSAValue, Operation]:
    """The operation that would sum the powers of each value, outside the program. It binds their materials."""
    writer, sums = _Writer(compilation, (), axes, rows, slots), dict[object, Operation]()
    for value in values:
        if (key := (layout_of(value), axes.get(value))) not in sums:
            block = Block(arg_types=[value.type])
            writer.by_rows(Builder(block), block.args[0], key[1])
            (sums[key],) = block.ops
    return {value: sums[layout_of(value), axes.get(value)] for value in values}


def _sum_by_rows(shape: tuple[int, ...], axis: int | None, rows: int) -> LinearMap:
    """A value without rows counts for them all."""
    factors = [Factor((other,), (), Ones(1, size)) for other, size in enumerate(shape) if other != axis]
    if rows == 1:
        return make_map(shape, (), factors)
    block: MapBlock = Ones(rows, 1)
    if axis is not None:
        index, ones = torch.arange(shape[axis]), torch.ones(shape[axis], dtype=torch.float64)
        block = (
            Identity(rows)
            if shape[axis] == rows
            else Sparse((rows, shape[axis]), index * rows // shape[axis], index, ones)
        )
    return make_map(shape, (rows,), [*factors, Factor(() if axis is None else (axis,), (0,), block)])


class _Writer:
    def __init__(
        self,
        compilation: Compilation,
        watches: Iterable[Watch],
        axes: Mapping[SSAValue, int],
        rows: int,
        slots: int,
    ) -> None:
        first, *_ = returned(compilation.program.function())
        layout = Layout((), (), ())
        if rows > 1:
            # Its rows are then shared out among ciphertexts as those of the result are.
            layout = next(layouts_after(_sum_by_rows(shape_of(first), 0, rows), layout_of(first), slots))
        self._partial = sum(1 << number for number in partial_bits(layout, slots))
        self._compilation, self._axes, self._rows, self._layout = compilation, axes, rows, layout
        self._watches: dict[SSAValue, list[Watch]] = {}
        for watch in watches:
            self._watches.setdefault(watch.value, []).append(watch)
        self._anchor = next(filter(is_encrypted, compilation.program.function().args))

    def block(self, block: Block, total: SSAValue | None) -> SSAValue | None:
        """`total`, plus the evidence of the block's own values."""
        sums: dict[tuple[Layout, int | None], SSAValue] = {}
        inner: SSAValue | None = None

        def watch_all(values: Iterable[SSAValue], before: Operation) -> None:
            builder = Builder(block, before, _LOCATION)
            for watch in (watch for value in values for watch in self._watches.get(value, ())):
                key = layout_of(watch.value), self._axes.get(watch.value)
                sums[key] = self.plus(builder, sums.get(key), self._power(builder, watch))

        ops = list(block.ops)
        watch_all(block.args, ops[0])
        for op, following in pairwise(ops):
            watch_all(op.results, following)
            if op.regions and any(value in self._watches for value in _values_inside(op)):
                inner = self._through(
                    op, inner or self._emit(Builder(block, op, _LOCATION), logical.Zeros, [self._anchor])
                )
        builder = Builder(block, ops[-1], _LOCATION)
        for (_, axis), x in sums.items():
            total = self.plus(builder, total, self.by_rows(builder, x, axis))
        return total if inner is None else self.plus(builder, total, inner)

    def by_rows(self, builder: Builder, x: SSAValue, axis: int | None) -> SSAValue:
        symbol = self._compilation.bind("map", _sum_by_rows(shape_of(x), axis, self._rows))
        return self._emit(builder, logical.Linear, [x], material=symbol, **{PARTIAL: self._partial})

    def _emit(self, builder: Builder, kind: type[Op], operands: list[SSAValue], **attributes: PlainData) -> SSAValue:
        layout = self._layout if kind in (logical.Linear, logical.Zeros) else layout_of(operands[0])
        result = builder.create(kind, operands, [tensor_type(layout.shape, True)], {**attributes, EVIDENCE: 1}).result
        set_layout(result, layout)
        set_facts(result, Facts(1.0, 0.0))
        return result

    def plus(self, builder: Builder, total: SSAValue | None, x: SSAValue) -> SSAValue:
        return x if total is None else self._emit(builder, logical.Add, [total, x])

    def _power(self, builder: Builder, watch: Watch) -> SSAValue:
        """The ripple rides on a constant that the watch has anyway, or on its first square. That takes no level.

        Only a low power spends one on it, and still ends no deeper than a polynomial of degree 4. The constant is the
        ripple's top, so a simulation flags all that `decrypt` does.
        """

        def with_constant(kind: type[Op], x: SSAValue, number: float, ripple: float) -> SSAValue:
            if number + ripple == (1 if kind is logical.Multiply else 0):
                return x
            symbol = self._compilation.bind("constant", torch.tensor(number + ripple, dtype=torch.float64))
            operands = [x, builder.material(symbol, tensor_type((), False))]
            return self._emit(builder, kind, operands, **({RIPPLE: ripple, PARTIAL: self._partial} if ripple else {}))

        power, factor = 2**watch.squarings, 1 / watch.radius
        # The share by which v has to grow, and that |v| at which one power wraps.
        share, size = (_RIPPLE_AT_A_WRAP / _WRAP / power if self._partial else 0.0), _WRAP ** (1 / power)
        of_centre = of_factor = of_square = 0.0
        if watch.of_square:
            of_centre = -share * size * watch.radius
        elif not factor.is_integer() or watch.squarings <= _SQUARINGS_AFTER_A_RIPPLE:
            of_factor = share * factor
        else:
            of_square = 2 * share * size**2
        x = self._emit(builder, logical.Multiply, [watch.value] * 2) if watch.of_square else watch.value
        x = with_constant(logical.Multiply, with_constant(logical.Add, x, -watch.centre, of_centre), factor, of_factor)
        x = with_constant(logical.Add, self._emit(builder, logical.Multiply, [x, x]), 0.0, of_square)
        for _ in range(watch.squarings - 1):
            x = self._emit(builder, logical.Multiply, [x, x])
        return x

    def _through(self, op: Operation, total: SSAValue) -> SSAValue:
        """Makes a loop or a branch carry the total as one more value."""
        carried, is_loop = [], not isinstance(op, scf.IfOp)
        for block in (region.block for region in op.regions):
            carried += [block.insert_arg(total.type, len(block.args))] if is_loop else []
            after, end = self.block(block, carried[-1] if is_loop else total), block.last_op
            assert after is not None and end is not None
            end.operands = [*end.operands, after]
        wider = type(op).create(
            operands=[*op.operands, *[total] * is_loop],
            result_types=[*op.result_types, total.type],
            attributes=op.attributes,
            properties=op.properties,
            regions=[op.detach_region(region) for region in list(op.regions)],
        )
        set_attribute(Builder.before(op).insert(wider), EVIDENCE, 1 + get_attribute(op, EVIDENCE, 0))
        replace(op, wider.results[:-1])
        for value in (*carried, wider.results[-1]):
            set_facts(value, Facts(1.0, 0.0))
        return wider.results[-1]


def _values_inside(op: Operation) -> Iterable[SSAValue]:
    for each in op.walk():
        yield from (argument for region in each.regions for argument in region.block.args)
        yield from each.results if each is not op else ()
