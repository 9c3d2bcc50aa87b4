"""Generates the loop that fills diagonals from a map's weights, in one pass and without the GIL.

A value joins a place in a table of rows to a place in a table of columns. It is the product of their factors, and of
one weight for each `Separable` that has some, or zero where any of those has no entry.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.kernels.cpu.emitter import ENTRY, LlvmEmitter
from ringloom.kernels.cpu.targets import TARGETS

Array = NDArray[Any]
_TYPES = {"int16": "i16", "int32": "i32", "int64": "i64", "float16": "i16", "float32": "float", "float64": "double"}
_Loop = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)

# The position of the last key that is at most the wanted one, or 0.
_SEARCH = """
define internal i64 @search(ptr %keys, i64 %count, i64 %wanted) nounwind {
start:
  br label %halve
halve:
  %low = phi i64 [0, %start], [%next, %halve]
  %left = phi i64 [%count, %start], [%fewer, %halve]
  %half = lshr i64 %left, 1
  %middle = add i64 %low, %half
  %at = getelementptr i64, ptr %keys, i64 %middle
  %key = load i64, ptr %at
  %reached = icmp sle i64 %key, %wanted
  %next = select i1 %reached, i64 %middle, i64 %low
  %fewer = sub i64 %left, %half
  %more = icmp ugt i64 %fewer, 1
  br i1 %more, label %halve, label %done
done:
  ret i64 %next
}
"""


class Separable(NamedTuple):
    """f(row) + g(column), for the slots of a map's result and of its operand.

    With a `limit`, an entry needs it to be from 0 to below that. With `weights`, it is the position of the entry's
    weight, or if there are sorted `keys`, the key of that position. With neither, the parts are factors.
    """

    rows: Array
    columns: Array
    limit: int | None = None
    weights: Array | None = None
    keys: NDArray[np.int64] | None = None


class _Kind(NamedTuple):
    """The types of a `Separable`'s numbers and weights, which is all that the code depends on."""

    numbers: str
    weights: str | None
    has_keys: bool


class Gatherer:
    """For factors and sums whose tables are [ciphertext, run], with a power of two of runs on each side."""

    def __init__(self, factors: Separable, sums: Sequence[Separable]) -> None:
        self._shapes = factors.rows.shape, factors.columns.shape
        self._arrays: list[Array] = []
        words, kinds = self._tables(factors, np.float64), []
        for each in sums:
            largest = int(np.abs(each.rows).max()) + int(np.abs(each.columns).max())
            dtype = next(kind for kind in (np.int16, np.int32, np.int64) if largest <= np.iinfo(kind).max)
            count = each.limit if each.weights is None else len(each.weights)
            words += [*self._tables(each, dtype), count or 0, self._address(each.weights), self._address(each.keys)]
            weights = None if each.weights is None else each.weights.dtype.name
            kinds.append(_Kind(np.dtype(dtype).name, weights, each.keys is not None))
        self._words, self._loop = np.array(words, np.int64), _compiled(tuple(kinds))

    def _tables(self, each: Separable, dtype: type) -> list[int]:
        pairs = zip(each[:2], self._shapes, strict=True)
        return [self._address(np.broadcast_to(table, shape).astype(dtype, order="C")) for table, shape in pairs]

    def _address(self, array: Array | None) -> int:
        # An absent entry reads the first weight, so there has to be one.
        self._arrays.append(np.zeros(1) if array is None or not array.size else np.ascontiguousarray(array))
        return int(self._arrays[-1].ctypes.data)

    def __call__(self, down: tuple[Array, Array], across: tuple[Array, Array], length: int) -> NDArray[np.float64]:
        """A row of `length` values for each start, which is a ciphertext and a run on either side. Runs wrap around."""
        starts = np.stack([np.ravel_multi_index(*each) for each in zip((down, across), self._shapes, strict=True)], 1)
        values, masks = np.empty((len(starts), length)), (shape[1] - 1 for shape in self._shapes)
        if len(starts):
            self._loop(values.ctypes.data, starts.ctypes.data, self._words.ctypes.data, len(starts), length, *masks)
        return values


@cache
def _compiled(kinds: tuple[_Kind, ...]) -> Callable[..., None]:
    from ringloom.kernels.cpu.compiler import load_function  # here, since it loads LLVM

    out, numbers = LlvmEmitter(TARGETS["generic"]), "i64 %count, i64 %length, i64 %mask0, i64 %mask1"
    with out.function("@diagonal", f"ptr noalias %values, ptr %start, ptr noalias %words, {numbers}"):
        _diagonal(out, kinds)
    with out.function(ENTRY, f"ptr %values, ptr %starts, ptr %words, {numbers}"), out.loop("%count", 1) as number:
        row, start = (
            out.address("%values", out.scalar("mul", number, "%length")),
            out.address("%starts", number, number),
        )
        out.line(f"call void @diagonal(ptr {row}, ptr {start}, ptr %words, {numbers})")
    return _Loop(load_function(out.target, _SEARCH + out.text()))


def _diagonal(out: LlvmEmitter, kinds: Sequence[_Kind]) -> None:
    def read(kind: str, base: str, index: str | int) -> str:
        return out.value(f"load {kind}, ptr {out.value(f'getelementptr {kind}, ptr {base}, i64 {index}')}")

    def both(kind: str, first: int) -> list[str]:
        return [read(kind, out.pointer("%words", first + side), place) for side, place in enumerate(places)]

    starts = [(read("i64", "%start", side), f"%mask{side}") for side in range(2)]
    with out.loop("%length", 1) as run:
        places = [
            out.scalar("xor", start, out.scalar("and", out.scalar("xor", out.scalar("add", start, run), start), mask))
            for start, mask in starts
        ]
        value, present = out.value("fmul double " + ", ".join(both("double", 0))), "true"
        for first, (numbers, weights, has_keys) in zip(range(2, 2 + 5 * len(kinds), 5), kinds, strict=True):
            total = out.value(f"add {_TYPES[numbers]} " + ", ".join(both(_TYPES[numbers], first)))
            total = total if numbers == "int64" else out.value(f"sext {_TYPES[numbers]} {total} to i64")
            count = read("i64", "%words", first + 2)
            if has_keys:
                keys, wanted = out.pointer("%words", first + 4), total
                total = out.value(f"call i64 @search(ptr {keys}, i64 {count}, i64 {wanted})")
                present = out.value(f"and i1 {present}, {out.scalar('icmp eq', read('i64', keys, total), wanted)}")
            # Read as unsigned, a negative sum is past every limit.
            present = out.value(f"and i1 {present}, {out.scalar('icmp ult', total, count)}")
            if weights:
                index = out.value(f"select i1 {present}, i64 {total}, i64 0")
                weight = _widened(out, read(_TYPES[weights], out.pointer("%words", first + 3), index), weights)
                value = out.value(f"fmul double {value}, {weight}")
        kept = out.value(f"select i1 {present}, double {value}, double 0.0")
        out.line(f"store double {kept}, ptr {out.address('%values', run)}")


def _widened(out: LlvmEmitter, x: str, dtype: str) -> str:
    """A finite number as a double. Not every processor converts a half, so that goes by its mantissa and exponent."""
    if dtype != "float16":
        return x if dtype == "float64" else out.value(f"fpext float {x} to double")
    bits = out.value(f"zext i16 {x} to i64")
    exponent = out.scalar("and", out.scalar("lshr", bits, 10), 31)
    is_normal = out.value(f"zext i1 {out.scalar('icmp ne', exponent, 0)} to i64")
    mantissa = out.scalar("or", out.scalar("and", bits, 1023), out.scalar("shl", is_normal, 10))
    power = out.scalar("shl", out.scalar("add", out.scalar("sub", exponent, is_normal), 1023 - 24), 52)
    unit = out.scalar("or", power, out.scalar("shl", out.scalar("lshr", bits, 15), 63))
    factors = out.value(f"sitofp i64 {mantissa} to double"), out.value(f"bitcast i64 {unit} to double")
    return out.value("fmul double " + ", ".join(factors))
