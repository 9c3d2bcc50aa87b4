"""Lays a plan out as the tables that the driver reads, with the machine code and twiddles that they point to."""

from functools import cache, lru_cache
from itertools import zip_longest

import numpy as np

from ringloom.kernels import language as lang
from ringloom.kernels import tables
from ringloom.kernels.cpu import memory
from ringloom.kernels.cpu.arithmetic import arithmetic_of, bits_of
from ringloom.kernels.cpu.compiler import load_function
from ringloom.kernels.cpu.driver import FIXED, MAX_OPERANDS
from ringloom.kernels.cpu.emitter import lane_pattern
from ringloom.kernels.cpu.ntt import NttSchedule, render_ntt
from ringloom.kernels.cpu.render import LOOKAHEAD, RECORD_CONSTANTS, RECORD_WORDS, render_step
from ringloom.kernels.cpu.targets import Target
from ringloom.kernels.cpu.tiling import (
    Places,
    TaskStage,
    fetched_by_draws,
    gangs,
    place_scratch,
    row_spans,
    task_stages,
    tile_size,
)
from ringloom.kernels.cpu.words import in_doubles, word_buffers
from ringloom.kernels.plan import Launch, Plan
from ringloom.kernels.selection import (
    Dot,
    Form,
    Instruction,
    Limb,
    Location,
    Reciprocal,
    Scratch,
    StepSource,
    Transform,
)
from ringloom.support.arrays import Array, address, on_host
from ringloom.support.bits import floor_log2
from ringloom.support.collector import collector_paused

# The bases that precede the plan's arguments.
SCRATCH, CONSTANTS, ARENA = range(3)
# In a smaller ring, a gang takes longer to compile than it will ever save.
_LEAST_GANG_RING = 1 << 13
_Operand = tuple[int, int, int, int]


@cache
def _step_function(target: Target, instruction: Instruction, bits: int, gang: int) -> int:
    return load_function(target, render_step(target, instruction, bits, gang))


@cache
def _ntt_function(target: Target, log_n: int, bits: int, inverse: bool, schedule: NttSchedule) -> int:
    return load_function(target, render_ntt(target, log_n, bits, inverse, schedule))


@lru_cache(maxsize=256)
def _twiddle_table(target: Target, log_n: int, q: int, inverse: bool) -> Array:
    planes = arithmetic_of(target).twiddle_planes(tables.twiddles(q, log_n, inverse=inverse), q, inverse)
    table = memory.empty((len(planes), 1 << log_n))
    np.stack(planes, out=on_host(table))
    return table


def permutation_table(target: Target, log_n: int, galois: int) -> Array:
    """The pattern of lanes that goes with each first lane, then the source of each vector's first lane, padded."""
    lanes = target.lanes
    indices = tables.automorphism_indices(log_n, galois).reshape(-1, lanes)
    patterns = np.zeros((lanes, lanes), np.int64)
    patterns[indices[:, 0] % lanes] = indices % lanes
    words = np.array([lane_pattern(target, lane) for lane in range(lanes)])[patterns]
    return np.concatenate([words.ravel(), indices[:, 0], np.zeros(LOOKAHEAD, np.int64)])


class TaskTables:
    """A plan in the driver's terms, cut into tasks for some number of threads. It owns all that `tasks` points to."""

    @collector_paused()
    def __init__(self, plan: Plan, target: Target, schedule: NttSchedule, threads: int) -> None:
        self._plan, self._target, self._schedule, self.n = plan, target, schedule, 1 << plan.log_n
        self._bases = {x: ARENA + index for index, x in enumerate((plan.arena, *plan.inputs, *plan.outputs))}
        self._constants: list[int] = []
        self._constant_offsets: dict[Location, int] = {}
        self._records = np.zeros((len(plan.moduli), RECORD_WORDS), np.int64)
        self._owned: list[object] = []
        self._doubles = word_buffers(plan) if target.floating else set()
        self.scratch_words = 0
        tasks: list[tuple[int, int, int, int]] = []
        records = self._records.ctypes.data
        for phase in plan.phases:
            rows = sum(len(launch.rows) for launch in phase)
            most = rows if threads == 1 else max(1, rows // (4 * threads))
            # Kernels of one row run back to back, and find its twiddles in cache.
            by_row = sorted((task for launch in phase for task in self._tasks(launch, most)), key=lambda task: task[1])
            tasks += [(kernel, row, records + 8 * RECORD_WORDS * row, len(tasks)) for kernel, row in by_row]
        self.tasks = np.array(tasks, np.int64)
        self._owned.append(constants := np.array(self._constants, np.int64))
        self.tasks_address, self.constants_address = self.tasks.ctypes.data, constants.ctypes.data
        del self._plan, self._bases, self._constants, self._constant_offsets, self._doubles

    def _tasks(self, launch: Launch, most_rows: int) -> list[tuple[int, int]]:
        self._fill_records(launch)
        spans, sizes = row_spans(launch, self.n, most_rows), arithmetic_of(self._target).sum_classes
        classes = {rows: tuple(self._class(row, sizes) for row in rows) for rows in spans}
        kernels = {bits: self._kernel(launch, bits) for bits in set(classes.values())}
        return [(kernels[bits], rows.start) for rows, bits in classes.items()]

    def _class(self, row: int, classes: tuple[int, ...]) -> int:
        return next(bits for bits in classes if self._plan.moduli[row].bit_length() <= bits)

    def _kernel(self, launch: Launch, classes: tuple[int, ...]) -> int:
        """For consecutive rows whose primes are of these classes."""
        stages = task_stages(launch, len(classes))
        places, scratch_words = place_scratch(stages, self.n)
        self.scratch_words = max(self.scratch_words, scratch_words)
        words = [len(stages)]
        for stage in stages:
            loops = gangs(stage, self._target.gang if self.n >= _LEAST_GANG_RING else 1)
            words += [tile_size(stage, self.n, max(map(len, loops))), len(loops)]
            fetched = {at: [self._operand(x, 0, row, places)] for at, (row, x) in fetched_by_draws(loops).items()}
            for at, gang in enumerate(loops):
                words += self._step(gang, classes, places, fetched.get(at, []))
        kernel = np.array(words, np.int64)
        self._owned.append(kernel)
        return kernel.ctypes.data

    def _step(self, gang: TaskStage, classes: tuple[int, ...], places: Places, last: list[_Operand]) -> list[int]:
        row, leader = gang[0]
        operands: list[_Operand] = []
        for _, step in gang:
            skipped = step.instruction.first_factors if operands and isinstance(step.instruction, Dot) else ()
            operands.append(self._operand(step.destination, 0, row, places))
            for source, skip in zip_longest(step.sources, skipped):
                operands += () if skip else self._source(source, row, places)
        operands += last
        assert len(operands) <= MAX_OPERANDS
        function = _step_function(self._target, in_doubles(leader, self._doubles), classes[row], len(gang))
        return [function, row * RECORD_WORDS, len(operands), *(word for operand in operands for word in operand)]

    def _fill_records(self, launch: Launch) -> None:
        target, log_n = self._target, self._plan.log_n
        directions = {step.instruction.inverse for step in launch.steps if isinstance(step.instruction, Transform)}
        for row in launch.rows:
            q, record = self._plan.moduli[row], self._records[row]
            if not record[0]:
                constants = arithmetic_of(target).constants(q)
                record[: len(constants)] = constants
            for inverse in directions:
                if not record[first := RECORD_CONSTANTS + 2 * inverse]:
                    bits = self._class(row, arithmetic_of(target).prime_classes)
                    table = _twiddle_table(target, log_n, q, inverse)
                    self._owned.append(table)
                    record[first] = _ntt_function(target, log_n, bits, inverse, self._schedule)
                    record[first + 1] = address(table)

    def _source(self, source: StepSource, row: int, places: Places) -> list[_Operand]:
        if source.by is None:
            shift = FIXED if source.access.form is Form.SCALAR or source.access.is_compact else source.access.repeat
            return [self._operand(source.location, shift, row, places)]
        table, lanes = self._bases[source.by], self._target.lanes
        limb = self._operand(source.location, FIXED, row, places)
        return [limb, (table, lanes * lanes, 0, floor_log2(lanes)), (table, 0, 0, FIXED)]

    def _operand(self, location: Location, shift: int, row: int, places: Places) -> _Operand:
        match location:
            case Limb():
                buffer, offset, stride = self._plan.address(location)
                return self._bases[buffer], offset + row * stride, stride, shift
            case Scratch():
                offset, whole = places[row, location]
                return SCRATCH, offset, 0, shift if whole else FIXED
            case lang.Constant(rows, values):
                return CONSTANTS, self._constant(location, values) + row - rows.start, 1, FIXED
            case Reciprocal(divisor):
                return CONSTANTS, self._constant(location, (bits_of(1 / divisor),)), 0, FIXED

    def _constant(self, location: Location, words: tuple[int, ...]) -> int:
        if location not in self._constant_offsets:
            self._constant_offsets[location] = len(self._constants)
            self._constants += words
        return self._constant_offsets[location]
