"""Renders one pass of the negacyclic NTT, or of its inverse, over a tile.

The butterflies and their order are the CPU's: Cooley-Tukey forward and Gentleman-Sande back (Longa and Naehrig 2016).
A limb is seen as [blocks, 2^layers, columns], and a tile holds the whole middle axis. For a few layers at a time the
tile is split into one tensor for each input of a butterfly group, so that each thread works in its own registers.
"""

from ringloom.kernels.gpu.arithmetic import TRANSFORMED_BOUND, TritonEmitter, Variable
from ringloom.kernels.gpu.kernel import ButterflyPass, Kernel


def _columns(kernel: Kernel, geometry: ButterflyPass) -> tuple[int, int]:
    """Those of the limb, and those of a tile."""
    columns = 1 << (kernel.log_n - geometry.layers.stop)
    return columns, min(columns, 1 << (kernel.log_tile - len(geometry.layers)))


def positions(kernel: Kernel) -> str:
    """Where in its limb each word of the tile lies."""
    words = 1 << kernel.log_tile
    index = f"tl.arange(0, {words})"
    if geometry := kernel.geometry:
        columns, taken = _columns(kernel, geometry)
        if taken < columns:
            assert geometry.layers.start == 0
            return f"tile * {taken} + {index} // {taken} * {columns} + {index} % {taken}"
    return f"tile * {words} + {index}"


class PassRenderer:
    """`jobs` is the leading shape of every tensor: empty, or the number of jobs in a program."""

    def __init__(
        self, out: TritonEmitter, kernel: Kernel, geometry: ButterflyPass, twiddles: str, jobs: tuple[int, ...]
    ) -> None:
        self._out, self._twiddles, self._jobs = out, twiddles, jobs
        self._geometry, self._step, self._words = geometry, kernel.tiling.register_layers, 1 << kernel.log_tile
        columns, taken = _columns(kernel, geometry)
        self._blocks = self._words // taken >> len(geometry.layers)
        # Twiddles stand in heap order: layer l starts at node 2^l.
        first = 1 << geometry.layers.start
        self._first_node = f"({first} + tile * {self._blocks})" if taken == columns else str(first)

    def render(self, x: Variable) -> Variable:
        count = len(self._geometry.layers)
        rounds = [(layer, min(self._step, count - layer)) for layer in range(0, count, self._step)]
        for layer, layers in reversed(rounds) if self._geometry.inverse else rounds:
            x = self._round(x, layer, layers)
        return x

    def _round(self, x: Variable, layer: int, layers: int) -> Variable:
        out, groups, threads = self._out, self._blocks << layer, self._words >> layers
        node = out.let(f"{self._first_node} * {1 << layer} + tl.arange(0, {threads}) // {threads // groups}")
        whole = self._exchange(x.name, (groups, 1 << layers, threads // groups), (threads, *[2] * layers))
        values = [Variable(name, x.bound) for name in self._split(whole, layers)]
        for depth in reversed(range(layers)) if self._geometry.inverse else range(layers):
            half = len(values) >> (depth + 1)
            pairs = out.let(f"{self._twiddles} + {node} * {2 << depth}")
            for group in range(1 << depth):
                twiddle = out.let(f"tl.load({pairs} + {2 * group})"), out.let(f"tl.load({pairs} + {2 * group + 1})")
                for i in range(2 * half * group, 2 * half * group + half):
                    values[i], values[i + half] = self._butterfly(values[i], values[i + half], twiddle)
        if self._geometry.inverse:
            # Sums double at each layer. Forward, 17 layers add only 34·q, so nothing is ever reduced.
            values = [out.below(value, TRANSFORMED_BOUND) for value in values]
        whole = self._join([value.name for value in values])
        whole = self._exchange(whole, (groups, threads // groups, 1 << layers), (self._words,))
        return Variable(whole, max(value.bound for value in values))

    def _butterfly(self, x: Variable, y: Variable, twiddle: tuple[str, str]) -> tuple[Variable, Variable]:
        out = self._out
        if self._geometry.inverse:
            return out.add(x, y), out.times(out.subtract(x, y), *twiddle)
        y = out.times(y, *twiddle)
        return out.add(x, y), out.subtract(x, y)

    def _exchange(self, name: str, seen_as: tuple[int, int, int], shape: tuple[int, ...]) -> str:
        """Swaps the last two axes of a three-axis view."""
        rank = len(self._jobs) + 3
        swapped = f"tl.permute(tl.reshape({name}, {self._jobs + seen_as}), {(*range(rank - 2), rank - 1, rank - 2)})"
        return self._out.let(f"tl.reshape({swapped}, {self._jobs + shape})")

    def _split(self, name: str, layers: int) -> list[str]:
        if not layers:
            return [name]
        even, odd = (self._split(half, layers - 1) for half in self._out.split(name))
        return [part for pair in zip(even, odd, strict=True) for part in pair]

    def _join(self, names: list[str]) -> str:
        if len(names) == 1:
            return names[0]
        return self._out.let(f"tl.join({self._join(names[::2])}, {self._join(names[1::2])})")
