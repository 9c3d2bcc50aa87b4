"""Orders a launch's work for the caches: which rows share a task, and where their scratch limbs lie."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ringloom.kernels.plan import STAGGER, Launch
from ringloom.kernels.selection import Access, Dot, Draw, Form, KernelStep, Limb, Location, Scratch, Stage
from ringloom.support.bits import ceil_log2, floor_log2
from ringloom.support.ordering import postorder

# Words that the steps of a stage work through before moving on, so that what they share stays in the inner caches.
TILE = 4096
# In a smaller tile, finding the addresses of a step takes as long as its arithmetic.
_LEAST_TILE = 256
_CACHE_WORDS = 1 << 17  # what one core keeps close: a megabyte
_MOST_ROWS = 16
# Sums share a loop if they have so many factors in common.
_LEAST_SHARED = 4

# The steps of a stage, each with the distance of its row from the task's first.
TaskStage = list[tuple[int, KernelStep]]
# For a scratch value on one of a task's rows: its offset, and whether it has a whole limb there or just a tile.
Places = dict[tuple[int, Scratch], tuple[int, bool]]


def _foreign_limbs(stage: Stage) -> int:
    """How many limbs the stage reads, if they are the same for every row, as in a basis conversion; otherwise none."""
    limbs = [x.location for step in stage for x in step.sources if x.access.form is not Form.SCALAR]
    own = {step.destination for step in stage}
    foreign = [x for x in limbs if isinstance(x, Limb) and x.row is not None]
    return len(foreign) if all(x in own or x in foreign for x in limbs) else 0


def row_spans(launch: Launch, n: int, most: int) -> Iterator[range]:
    """Rows go together, up to `most`, when each would otherwise fetch the same limbs from beyond the core's cache."""
    counts = [count for stage in launch.stages if (count := _foreign_limbs(stage))]
    shared = bool(counts) and max(counts) > 3 and sum(counts) * n > _CACHE_WORDS
    rows = launch.rows
    spans = -(-len(rows) // (min(most, _MOST_ROWS) if shared else 1))
    return (rows[a:b] for a, b in pairwise(len(rows) * k // spans for k in range(spans + 1)))


def task_stages(launch: Launch, rows: int) -> list[TaskStage]:
    """The stages for several rows: first those that read the same tiles for all of them, then row after row."""
    joint = [rows > 1 and _foreign_limbs(stage) > 0 for stage in launch.stages]
    stages = list(zip(launch.stages, joint, strict=True))
    first = [[(row, step) for row in range(rows) for step in stage] for stage, shared in stages if shared]
    return first + [[(row, step) for step in stage] for row in range(rows) for stage, shared in stages if not shared]


def gangs(stage: TaskStage, most: int) -> list[TaskStage]:
    """The steps in an order that can run, with up to `most` sums together whose products have the same first factors.

    One loop computes a gang, and loads those factors once: the register blocking of a matrix product.
    """
    if most == 1 or len(stage) == 1:
        return [[each] for each in stage]
    writers: dict[object, int] = {}
    earlier: list[list[int]] = []
    levels: list[int] = []
    open_gangs: dict[object, list[int]] = {}
    gang_of: list[list[int]] = []
    for index, (row, step) in enumerate(stage):
        earlier.append([writers[row, x.location] for x in step.sources if (row, x.location) in writers])
        levels.append(1 + max((levels[at] for at in earlier[-1]), default=0))
        writers[row, step.destination] = index
        marks = step.instruction.first_factors if isinstance(step.instruction, Dot) else ()
        shared = tuple(x for x, mark in zip(step.sources, marks, strict=False) if mark)
        # Steps of one level do not depend on each other.
        key = (row, levels[-1], step.instruction, shared) if len(shared) >= _LEAST_SHARED else index
        if len(open_gangs.setdefault(key, [])) == most:
            open_gangs[key] = []
        open_gangs[key].append(index)
        gang_of.append(open_gangs[key])
    order = postorder(
        [gang[0] for gang in gang_of], lambda first: (gang_of[at][0] for each in gang_of[first] for at in earlier[each])
    )
    return [[stage[index] for index in gang_of[first]] for first in order]


def fetched_by_draws(loops: list[TaskStage]) -> dict[int, tuple[int, Location]]:
    """For the position of each draw, a row and a limb from memory that the next steps will read, or else its own."""
    draws = {at for at, ((_, step), *_) in enumerate(loops) if isinstance(step.instruction, Draw)}
    if not draws:
        return {}
    found: dict[int, tuple[int, Location]] = {at: (row, step.destination) for at in draws for row, step in loops[at]}
    own, seen, idle = {step.destination for gang in loops for _, step in gang}, set(), []
    for at, gang in enumerate(loops):
        idle += [at] * (at in draws)
        for row, step in gang:
            for limb in (x.location for x in step.sources if x.access == Access(Form.RESIDUE)):
                if idle and isinstance(limb, Limb) and limb not in own and (row, limb) not in seen:
                    found[idle.pop(0)] = row, limb
                seen.add((row, limb))
    return found


def tile_size(stage: TaskStage, n: int, gang: int) -> int:
    """Smaller where the limbs that several steps read would not stay in the core's cache. Gangs read them less.

    It is a power of two, because the driver runs only whole tiles.
    """
    if len(stage) == 1:
        return n
    reads = Counter(x.location for _, step in stage for x in step.sources if x.access == Access(Form.RESIDUE))
    shared = sum(count > 1 for count in reads.values())
    cached = _CACHE_WORDS // 2 << floor_log2(gang) >> ceil_log2(max(shared, 1))
    return min(n, TILE, max(cached, _LEAST_TILE))


def place_scratch(stages: list[TaskStage], n: int) -> tuple[Places, int]:
    """Places each scratch value in a slot that is free for its stages; also the words needed in all."""
    first: dict[tuple[int, Scratch], int] = {}
    last: dict[tuple[int, Scratch], int] = {}
    for index, stage in enumerate(stages):
        for row, step in stage:
            for location in step.locations:
                if isinstance(location, Scratch):
                    first.setdefault((row, location), index)
                    last[row, location] = index
    slots: dict[bool, list[list[int]]] = {True: [], False: []}  # each [offset, last stage of its occupant]
    places, end = {}, 0
    for value, born in first.items():
        whole = last[value] > born
        slot = next((slot for slot in slots[whole] if slot[1] < born), None)
        if slot is None:
            slots[whole].append(slot := [end, 0])
            end += (n if whole else TILE) + STAGGER
        slot[1], places[value] = last[value], (slot[0], whole)
    return places, end
