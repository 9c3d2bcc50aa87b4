"""The order of work in a linear transform, which the kernel evaluator follows and the cost counter prices.

The inner sums are a product of two matrices: one of plaintexts, with a row for each sum, and a column of baby steps.
It runs in tiles, each one kernel that reads its baby steps once for all its sums.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ringloom.ckks.block_matrix import BlockMatrix, chain_steps
from ringloom.ckks.bootstrap.fourier import FourierStage
from ringloom.ckks.costs.model import DEFAULT_COSTS
from ringloom.ckks.operations import Products
from ringloom.ckks.parameters.config import Switching

# A tile has at most this many sums and baby steps. A larger one takes long to compile, and leaves the cache.
_MOST_SUMS = 16
_MOST_BABIES = 64
# A tile that rotates its own input takes at most this many keys.
_MOST_KEYS = 32
# It reads at most this many plaintexts that fill the ring, as they are all in memory at once.
_MOST_PLAINTEXTS = 64
# A tile that they limit has about this many baby steps.
_FEW_BABIES = 16
# So many plaintexts that fill the ring may wait for a later tile.
_MOST_AWAITED = 256
# Diagonals are encoded together up to this many values, which stay in the cache.
_VALUES_IN_A_BLOCK = 1 << 16
# Weights of so many values take 32 MB for each limb. A model has several such layers, which do not all stay in memory.
_TOO_MANY_TO_KEEP = 1 << 21

Baby = tuple[int, int]
"""An input and a shift."""
Block = tuple[int, ...]
"""The numbers of diagonals that are encoded as one array."""


class Tile(NamedTuple):
    """It adds its `products` to the sums at the positions `rows` of its band."""

    babies: tuple[Baby, ...]
    blocks: tuple[Block, ...]
    rows: tuple[int, ...]
    products: Products


class Band(NamedTuple):
    """Some inner sums. `steps` has the output of each, and the rotation that follows it."""

    tiles: tuple[Tile, ...]
    steps: tuple[tuple[int, int], ...]


class Visit(NamedTuple):
    """One tile of a band. No later tile reads the inputs that are `spent`, and the bands that are `done` are whole."""

    band: int
    tile: Tile
    spent: tuple[int, ...]
    done: range


@dataclass(frozen=True)
class TransformPlan:
    """`babies` has the shifts of each input, `blocks` the diagonals in use, and `width` their share of the slots.

    A giant step rotates the running total if `chained`, and else one sum.
    """

    babies: tuple[tuple[int, ...], ...]
    bands: tuple[Band, ...]
    chained: bool
    giant_shifts: tuple[int, ...]
    blocks: tuple[Block, ...]
    products: int
    width: float
    is_encoded_on_use: bool

    @property
    def baby_steps(self) -> int:
        return sum(map(len, self.babies))

    @property
    def tiles(self) -> list[Tile]:
        return [tile for band in self.bands for tile in band.tiles]

    @cached_property
    def visits(self) -> tuple[Visit, ...]:
        """Band by band, which holds all the baby steps, or input by input, which holds all the sums: what is less."""
        by_band = [(number, tile) for number, band in enumerate(self.bands) for tile in band.tiles]
        by_input = sorted(by_band, key=lambda pair: pair[1].babies[0][0])
        return min(_visits(by_band), _visits(by_input), key=self._most_held)

    @cached_property
    def held(self) -> int:
        """The most baby steps and sums that are in memory at once."""
        return self._most_held(self.visits)

    def _most_held(self, visits: tuple[Visit, ...]) -> int:
        inputs: dict[int, int] = {}
        sums: dict[int, int] = {}
        most = 0
        for band, tile, spent, done in visits:
            inputs |= {source: len(self.babies[source]) for source, _ in tile.babies}
            replaced, sums[band] = len(tile.rows) * (band in sums), len(self.bands[band].steps)
            most = max(most, sum(inputs.values()) + sum(sums.values()) + replaced)
            for source in spent:
                del inputs[source]
            for number in done:
                del sums[number]
        return most

    def alike(self, sources: Iterable[int], most: int) -> Iterator[tuple[tuple[int, ...], list[int]]]:
        """The inputs in groups of up to `most` that have the same baby steps, each after those."""
        for shifts, group in groupby(sorted(sorted(sources), key=self.babies.__getitem__), self.babies.__getitem__):
            same = list(group)
            yield from ((shifts, same[start : start + most]) for start in range(0, len(same), most))

    def has_all_steps(self, tile: Tile) -> bool:
        """Whether a tile reads one input alone, with all its baby steps, whose keys are few enough to hold at once."""
        shifts = self.babies[tile.babies[0][0]]
        return tile.babies[-1][0] == tile.babies[0][0] and 1 < len(shifts) <= min(len(tile.babies), _MOST_KEYS)

    def products_by_step(self, tile: Tile) -> Products:
        """Those of a tile that has all the steps, with the input itself as step 0 whether it is read or not."""
        skipped = int(tile.babies[0][1] != 0)
        return Products(tuple(tuple((i + skipped, j) for i, j in pairs) for pairs in tile.products.sums))

    @cached_property
    def traffic(self) -> tuple[int, int, int, int]:
        """The number of tiles, and of the baby steps, sums and plaintexts of them all."""
        tiles = self.tiles
        babies, sums = sum(len(tile.babies) for tile in tiles), sum(len(tile.rows) for tile in tiles)
        return len(tiles), babies, sums, sum(len(block) for tile in tiles for block in tile.blocks)

    @cached_property
    def plaintexts(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def reads_each_once(self) -> bool:
        """Whether no two tiles share a plaintext."""
        return self.traffic[3] == self.plaintexts

    @cached_property
    def _most_awaited(self) -> int:
        """The most plaintexts in memory at once, if each stays from its first tile to its last."""
        left, live, most = Counter(block for tile in self.tiles for block in tile.blocks), set[Block](), 0
        for visit in self.visits:
            most = max(most, sum(map(len, live := live.union(visit.tile.blocks))))
            left.subtract(visit.tile.blocks)
            live -= {block for block in visit.tile.blocks if not left[block]}
        return most

    @property
    def holds_shared(self) -> bool:
        """Whether plaintexts wait for later tiles, so that a matrix for several ciphertexts is encoded once."""
        return not self.reads_each_once and self._most_awaited * self.width <= _MOST_AWAITED

    @cached_property
    def plaintexts_held(self) -> int:
        """The most that are in memory at once, where no cache keeps them."""
        return self._most_awaited if self.holds_shared else max(sum(map(len, tile.blocks)) for tile in self.tiles)

    def stays_raised(self, switching: Switching) -> bool:
        """Whether the baby steps stay modulo Q·P (double hoisting, Bossuat et al. 2021).

        That saves their divisions, and costs the special limbs in every product and a division in every giant step.
        The default costs decide, so that a result has the same bits on every machine.
        """
        specials = len(switching.basis) - len(switching.modulus)
        saved = (2 * self.baby_steps - len(self.giant_shifts)) * len(switching.basis) * DEFAULT_COSTS.transform
        each = DEFAULT_COSTS.transfer + (DEFAULT_COSTS.transform + 2 * DEFAULT_COSTS.transfer) * self.is_encoded_on_use
        return saved > (2 * DEFAULT_COSTS.product + each * self.width) * self.products * specials


def _visits(tiles: list[tuple[int, Tile]]) -> tuple[Visit, ...]:
    """Bands are done in their own order, which a chain of giant steps needs."""
    last_of_input = {source: at for at, (_, tile) in enumerate(tiles) for source, _ in tile.babies}
    last_of_band = {band: at for at, (band, _) in enumerate(tiles)}
    visits, stop = [], 0
    for at, (band, tile) in enumerate(tiles):
        start = stop
        while last_of_band.get(stop, len(tiles)) <= at:
            stop += 1
        spent = {source for source, _ in tile.babies if last_of_input[source] == at}
        visits.append(Visit(band, tile, tuple(spent), range(start, stop)))
    return tuple(visits)


_plans: weakref.WeakKeyDictionary[BlockMatrix, dict[int, TransformPlan]] = weakref.WeakKeyDictionary()
_Terms = list[tuple[Baby, int]]


def _sums(matrix: BlockMatrix, slots: int) -> Iterator[tuple[_Terms, tuple[int, int]]]:
    for output, rows in groupby(matrix.terms.tolist(), key=lambda row: row[0]):
        by_giant: dict[int, _Terms] = {}
        for _, giant, source, baby, number in rows:
            by_giant.setdefault(giant % slots, []).append(((source, baby % slots), number))
        for giant, shift in chain_steps(by_giant) if matrix.chained else zip(by_giant, by_giant, strict=True):
            yield by_giant[giant], (output, shift)


def _tiles(sums: list[_Terms], most_diagonals: float, block: int) -> Iterator[Tile]:
    by_baby: dict[Baby, list[tuple[int, int]]] = {}
    for row, terms in enumerate(sums):
        for baby, number in terms:
            by_baby.setdefault(baby, []).append((row, number))
    left, counts = sorted(by_baby, reverse=True), Counter(source for source, _ in by_baby)
    while left:
        babies: list[Baby] = []
        numbers: dict[int, int] = {}
        pairs: dict[int, list[tuple[int, int]]] = {}
        while left and len(babies) < _MOST_BABIES and len(numbers) < most_diagonals:
            # A tile that ended inside the next input would keep the baby steps of both in memory.
            source, is_half_full = left[-1][0], 2 * len(babies) >= _MOST_BABIES
            if is_half_full and source != babies[-1][0] and len(babies) + counts[source] > _MOST_BABIES:
                break
            for row, number in by_baby[left[-1]]:
                pairs.setdefault(row, []).append((len(babies), numbers.setdefault(number, len(numbers))))
            babies.append(left.pop())
        listed, rows = tuple(numbers), tuple(sorted(pairs))
        blocks = tuple(listed[start : start + block] for start in range(0, len(listed), block))
        yield Tile(tuple(babies), blocks, rows, Products(tuple(tuple(pairs[row]) for row in rows)))


def plan_transform(matrix: BlockMatrix, slots: int) -> TransformPlan:
    plans = _plans.setdefault(matrix, {})
    if slots not in plans:
        sums, steps = zip(*_sums(matrix, slots), strict=True)
        width, distinct = matrix.period / slots, len(set(matrix.terms[:, 4].tolist()))
        # A diagonal that several terms share is encoded alone, so that tiles can share it too.
        block = max(_VALUES_IN_A_BLOCK // matrix.period, 1) if 8 * distinct > 7 * len(matrix.terms) else 1
        row_load = min(max(map(len, sums)), _FEW_BABIES) * width * distinct / len(matrix.terms)
        height = int(min(_MOST_PLAINTEXTS / row_load, _MOST_SUMS))
        bands = tuple(
            Band(tuple(_tiles(list(sums[at : at + height]), _MOST_PLAINTEXTS / width, block)), steps[at : at + height])
            for at in range(0, len(sums), height)
        )
        shifts: list[list[int]] = [[] for _ in range(matrix.inputs)]
        for source, shift in sorted({baby for terms in sums for baby, _ in terms if baby[1]}):
            shifts[source].append(shift)
        blocks = tuple(dict.fromkeys(block for band in bands for tile in band.tiles for block in tile.blocks))
        giants = tuple(shift for _, shift in steps if shift)
        values = distinct * matrix.period * (1 if matrix.is_real else 2)
        on_use = not isinstance(matrix, FourierStage) and values >= _TOO_MANY_TO_KEEP
        plans[slots] = TransformPlan(
            tuple(map(tuple, shifts)), bands, matrix.chained, giants, blocks, len(matrix.terms), width, on_use
        )
    return plans[slots]
