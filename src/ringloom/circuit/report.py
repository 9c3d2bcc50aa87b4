"""What a circuit costs and how exact it is, known before any key exists."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ringloom.circuit import overview
from ringloom.ckks import CkksConfig
from ringloom.support import threads
from ringloom.support.errors import RingloomError
from ringloom.support.markup import Table, as_html, as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Two threads have run large circuits 1.5 to 1.9 times as fast. The limbs of one call are work for about eight.
_THREADS_POWER = 0.75
_MOST_SPEEDUP = 8


@dataclass(frozen=True)
class Layer:
    """The work that comes from one place in the source.

    `depth` is the multiplicative depth from the inputs to its result, and `levels_left` what that result can still
    take. `noise` is the part of the allowed error that the noise of this layer and all earlier ones uses up.
    """

    name: str
    source: str
    depth: int
    levels_left: int
    rotations: int
    multiplications: int
    bootstraps: int
    seconds: float
    noise: float
    memory_bytes: int = field(default=0, metadata={"since": 2})
    """The most that the ciphertexts in memory take while it runs."""


@dataclass(frozen=True, repr=False)
class Report:
    """The costs of one call with inputs of the example's shape. It prints as a table of its layers, grouped if many.

    `multiplications` counts products of two ciphertexts, and `rotations` leaves out those inside bootstraps.
    `key_bytes` and `input_bytes` are sizes as saved. `memory_bytes` (the least that a server needs, keys included),
    `seconds` (of a call on one thread, with its kernels at hand) and `errors` (absolute, one for each result) are
    estimates.
    """

    config: CkksConfig
    layers: tuple[Layer, ...]
    depth: int
    rotations: int
    multiplications: int
    bootstraps: int
    key_bytes: int
    input_bytes: int
    memory_bytes: int
    seconds: float
    errors: tuple[float, ...]
    allowed: tuple[float, ...]
    """The largest error that the tolerance allows in each result."""
    choices: tuple[str, ...] = ()
    """The parameters that were weighed, the chosen ones first."""
    notes: tuple[str, ...] = ()
    samples: int = field(default=0, metadata={"since": 2})
    """The number of inputs on which the plan was compared with the function itself."""
    is_measured: bool = field(default=False, metadata={"since": 2})
    """Whether the times are those of a measured machine, and so need no scaling to this one."""

    bootstrap_kinds: tuple[str, ...] = field(default=(), metadata={"since": 5})
    """A line for each kind of bootstrap: their number, the bits that they keep, and the levels that they leave."""

    def seconds_on(self, threads: int) -> float:
        """`seconds` on so many threads, for a circuit that bootstraps. One that does not may gain less from them."""
        return self.seconds / min(threads**_THREADS_POWER, _MOST_SPEEDUP)

    def __str__(self) -> str:
        return as_text(self._parts())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> list[str | Table]:
        config = self.config
        security = "INSECURE (security=None)" if config.security is None else f"{config.security}-bit security"
        errors = (f"{error:.2g} ({most:.2g} allowed)" for error, most in zip(self.errors, self.allowed, strict=True))
        count = threads.in_all()
        shared = f"Times are for one thread. On {count}, a call takes about {duration(self.seconds_on(count))}."
        return [
            f"N = 2^{config.log_n}, {config.max_depth} levels of {config.scale_bits} bits, "
            f"log2(QP) = {config.modulus_bits}, {security}",
            *self._table(),
            *([shared] if self.bootstraps and count > 1 else ()),
            *(f"Bootstraps: {kind}" for kind in self.bootstrap_kinds),
            f"Keys {_size(self.key_bytes)}, inputs {_size(self.input_bytes)}, server memory {_size(self.memory_bytes)}",
            f"Largest error: {', '.join(errors)}"
            + f", against the function on {self.samples:,} inputs" * (self.samples > 0),
            *(f"{'Weighed' if number else 'Chosen'}: {choice}" for number, choice in enumerate(self.choices)),
            *self.notes,
        ]

    def plot(self) -> Figure:
        """A Matplotlib figure of depth, levels left, noise, time and memory along the model."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise RingloomError("plot() needs Matplotlib. Install it with: pip install 'ringloom[plot]'") from None

        places = range(len(self.layers))
        figure = Figure(figsize=(max(6.0, 0.22 * len(places)), 10), layout="constrained")
        above, below, times, sizes = figure.subplots(4, sharex=True)
        above.step(places, [layer.depth for layer in self.layers], where="mid", label="depth")
        above.step(places, [layer.levels_left for layer in self.layers], where="mid", label="levels left")
        if restored := [(place, layer.levels_left) for place, layer in enumerate(self.layers) if layer.bootstraps]:
            above.plot(*zip(*restored, strict=True), "^", label="bootstrap")
        above.legend()
        below.plot(places, [layer.noise for layer in self.layers], marker=".")
        below.set(ylabel="noise / allowed error", ylim=(0, None))
        times.bar(places, [layer.seconds for layer in self.layers])
        times.set(ylabel="time, s")
        sizes.step(places, [layer.memory_bytes / 1e6 for layer in self.layers], where="mid")
        sizes.set(ylabel="ciphertexts, MB", ylim=(0, None))
        sizes.set_xticks(places, [layer.name or layer.source for layer in self.layers], rotation=90, parse_math=False)
        return figure

    def _table(self) -> list[str | Table]:
        """A long one is grouped. `layers` always has every row."""
        is_long = len(self.layers) > overview.MOST_ROWS
        layers = overview.grouped(self.layers) if is_long else self.layers
        header = ("Layer", "Source", "Depth", "Rotations", "Products", "Bootstraps", "Time", "Share")
        rows = [(layer.name, layer.source, *self._cells(layer)) for layer in layers]
        table = Table(header, rows, ("Total", "", *self._cells(self)))
        return [table, overview.advice(layers[0])] if is_long else [table]

    def _cells(self, part: Layer | Report) -> tuple[object, ...]:
        share = f"{part.seconds / self.seconds:.0%}" if self.seconds else ""
        return part.depth, part.rotations, part.multiplications, part.bootstraps, duration(part.seconds), share


def slowed(report: Report, factor: float) -> Report:
    """The report for a machine on which everything takes `factor` times as long."""
    layers = tuple(replace(layer, seconds=layer.seconds * factor) for layer in report.layers)
    return replace(report, layers=layers, seconds=report.seconds * factor)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _size(count: int) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0] or pair[1] == "kB")
    return f"{count / unit:.3g} {name}"
