"""Orders a launch's work for the caches: which rows share a task, and where their scratch limbs lie."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ringloom.bits import ceil_log2
from ringloom.kernels.plan import STAGGER, Launch
from ringloom.kernels.selection import Access, Form, KernelStep, Limb, Scratch, Stage

# Words that the steps of a stage work through before moving on, so that what they share stays in the inner caches.
TILE = 4096
# In a smaller tile, finding the addresses of a step takes as long as its arithmetic.
_LEAST_TILE = 256
_CACHE_WORDS = 1 << 17  # what one core keeps close: a megabyte
_MOST_ROWS = 16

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


def tile_size(stage: TaskStage, n: int) -> int:
    """Smaller where the limbs that several steps read would not stay in the core's cache."""
    if len(stage) == 1:
        return n
    reads = Counter(x.location for _, step in stage for x in step.sources if x.access == Access(Form.RESIDUE))
    shared = sum(count > 1 for count in reads.values())
    return min(n, TILE, max(_CACHE_WORDS // 2 >> ceil_log2(max(shared, 1)), _LEAST_TILE))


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
