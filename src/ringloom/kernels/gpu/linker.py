"""Lays a plan out as grid launches and one table of records.

Equal kernels that do not depend on each other become one launch, so the transforms of all digits and all limbs fill
the grid together. No address is part of a launch: word i of the table is `offsets[i] + bases[homes[i]]`, worked out on
the device before each run, which lets one recorded graph serve any arguments.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from ringloom.kernels import language as lang
from ringloom.kernels import tables
from ringloom.kernels.gpu.fusion import Fused, Montgomery, Slot, Twiddles, fuse
from ringloom.kernels.gpu.kernel import Kernel, Tiling, prime_constants
from ringloom.kernels.plan import Plan
from ringloom.kernels.selection import Limb, Reciprocal, Scratch

# The bases that precede the plan's arguments. The workspace is the plan's arena, followed by scratch limbs.
ZERO, WORKSPACE = range(2)
_ALIGNMENT = 16  # words: a cache line


@dataclass(frozen=True)
class GridLaunch:
    """A kernel over `jobs` consecutive records from word `start` of the table, and as many again for each further one
    of `entries`, which lie `stride` words apart."""

    kernel: Kernel
    start: int
    jobs: int
    stride: int
    entries: int = 1


@dataclass(frozen=True, eq=False)
class LaunchTables:
    """Launches in order, with the table of one batch entry. `owned` is the memory that it has fixed addresses of."""

    launches: tuple[GridLaunch, ...]
    homes: torch.Tensor
    offsets: torch.Tensor
    workspace_words: int
    outputs: int  # so many of the last arguments are written
    owned: tuple[object, ...]


@lru_cache(maxsize=512)
def _twiddle_table(device: torch.device, log_n: int, q: int, inverse: bool) -> torch.Tensor:
    """[N, 2]: each twiddle w beside floor(w·2^64 / q)."""
    twiddles = tables.twiddles(q, log_n, inverse=inverse)
    leading = tables.shoup_quotients(twiddles, q)
    quotients = (leading << 12) + (((twiddles << 52) - leading * q) << 12) // q
    return torch.from_numpy(np.stack([twiddles, quotients], axis=1)).to(device)


def aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT


def link(plan: Plan, tiling: Tiling, device: torch.device) -> LaunchTables:
    return _Linker(plan, device).link(tiling)


class _Linker:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._device = plan, device
        self._bases = {x: WORKSPACE + index for index, x in enumerate((plan.arena, *plan.inputs, *plan.outputs))}
        self._twiddles: dict[tuple[int, bool], torch.Tensor] = {}
        self._arena_words = self._workspace_words = aligned(plan.arena.width)

    def link(self, tiling: Tiling) -> LaunchTables:
        plan = self._plan
        grids_in_order: list[tuple[Kernel, int, int]] = []
        words: list[tuple[int, int]] = []
        heads = [[(ZERO, word) for word in prime_constants(q)] for q in plan.moduli]
        for phase in plan.phases:
            work = [(fused, launch.rows) for launch in phase for fused in fuse(launch, plan.log_n, tiling)]
            work.sort(key=lambda item: item[0].wave)
            scratch = self._place_scratch(work)
            grids: dict[tuple[int, Kernel], list[tuple[int, Fused]]] = defaultdict(list)
            for fused, rows in work:
                grids[fused.wave, fused.kernel] += [(row, fused) for row in rows]
            for (_, kernel), jobs in grids.items():
                grids_in_order.append((kernel, len(words), len(jobs)))
                # Jobs of one row are neighbours in the grid, and find its twiddles and shared operands in cache.
                for row, fused in sorted(jobs, key=lambda job: job[0]):
                    words += [*heads[row], *(self._word(slot, row, scratch) for slot in fused.slots)]
        columns = np.array(words, np.uint64).view(np.int64).reshape(-1, 2).T.copy()
        homes, offsets = torch.from_numpy(columns).to(self._device)
        launches = tuple(GridLaunch(*grid, stride=len(words)) for grid in grids_in_order)
        owned = tuple(self._twiddles.values())
        return LaunchTables(launches, homes, offsets, self._workspace_words, len(plan.outputs), owned)

    def _place_scratch(self, work: Sequence[tuple[Fused, range]]) -> dict[tuple[Scratch, int], int]:
        """The workspace offset of each scratch limb on each row. A place is free after its last reader's wave."""
        lives: dict[Scratch, tuple[range, int, int]] = {}
        for fused, rows in work:
            for slot in fused.slots:
                if isinstance(slot, Scratch):
                    lives[slot] = (rows, lives[slot][1] if slot in lives else fused.wave, fused.wave)
        n, end, wave = 1 << self._plan.log_n, self._arena_words, 0
        places: dict[tuple[Scratch, int], int] = {}
        free: list[int] = []
        freed_after: dict[int, list[int]] = defaultdict(list)
        for value, (rows, first, last) in lives.items():
            while wave < first:
                free += freed_after[wave]
                wave += 1
            for row in rows:
                if not free:
                    free.append(end)
                    end += n
                places[value, row] = free.pop()
                freed_after[last].append(places[value, row])
        self._workspace_words = max(self._workspace_words, end)
        return places

    def _word(self, slot: Slot, row: int, scratch: dict[tuple[Scratch, int], int]) -> tuple[int, int]:
        """(base, what to add to it)."""
        q = self._plan.moduli[row]
        match slot:
            case Limb():
                buffer, offset, stride = self._plan.address(slot)
                return self._bases[buffer], 8 * (offset + row * stride)
            case Scratch():
                return WORKSPACE, 8 * scratch[slot, row]
            case lang.Permutation():
                return self._bases[slot], 0
            case lang.Constant(rows, values):
                return ZERO, values[row - rows.start]
            case Montgomery(constant):
                return ZERO, (constant.values[row - constant.rows.start] << 64) % q
            case Reciprocal(divisor):
                return ZERO, struct.unpack("Q", struct.pack("d", 1 / divisor))[0]
            case Twiddles(inverse):
                if (q, inverse) not in self._twiddles:
                    self._twiddles[q, inverse] = _twiddle_table(self._device, self._plan.log_n, q, inverse)
                return ZERO, self._twiddles[q, inverse].data_ptr()
