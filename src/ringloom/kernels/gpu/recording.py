"""Merges all the plans that a function runs into one, which then replays as a single CUDA graph.

The function runs as usual while its plans are noted. Each address in their tables is then traced to an input, a
result, a temporary, or memory that was there before, such as keys and weights. Temporaries get places in one
workspace by their lifetimes. Nothing but kernels is ever captured, and a function that does more is left alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ringloom.kernels.gpu.linker import WORKSPACE, ZERO, GridLaunch, LaunchTables, aligned
from ringloom.kernels.plan import first_fit
from ringloom.support.trees import leaves

Function = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]

# Beyond this a table takes more memory than a graph is worth: three copies of 256 MiB.
_MAX_TABLE_WORDS = 1 << 25
# What may be asked of a tensor without reading or writing its words, and what may give a view of it.
_QUERIES = {
    "__get__",
    "__len__",
    "data_ptr",
    "dim",
    "is_contiguous",
    "numel",
    "size",
    "storage_offset",
    "stride",
    "untyped_storage",
}
_VIEWS = {
    "__getitem__",
    "as_strided",
    "contiguous",
    "expand",
    "flatten",
    "reshape",
    "split",
    "squeeze",
    "to",
    "unbind",
    "unsqueeze",
    "view",
}


class Merged(NamedTuple):
    """The arguments of `tables` are the inputs, then flat outputs. A result is (output, (shape, strides, offset))."""

    tables: LaunchTables
    output_words: list[int]
    results: list[tuple[int, tuple[torch.Size, tuple[int, ...], int]]]


@dataclass(eq=False)
class _Memory:
    """An input or the storage of a temporary, with the first and the last run that use it."""

    address: int
    words: int = 0
    first: int = 0
    last: int = 0


class _Run(NamedTuple):
    tables: LaunchTables
    memories: list[_Memory | None]  # for each base after the first; None where the address stays as it is
    bases: NDArray[np.int64]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    """Unlike an address, this is never the same for two storages."""
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(item: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(item) if isinstance(leaf, torch.Tensor))


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = [_Memory(x.data_ptr()) for x in inputs]
        self.memories = dict(zip(map(_storage, inputs), self.inputs, strict=True))
        self.complete = len(self.memories) == len(inputs)
        self.runs: list[_Run] = []
        self.constants: dict[StorageWeakRef, torch.Tensor] = {}
        self._new: set[StorageWeakRef] = set()
        self._table_words = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if self.complete and name not in _QUERIES:
            touched = {_storage(x) for x in _tensors([args, kwargs])}
            new = set(map(_storage, _tensors(result))) - touched
            self._new |= new
            if any(key in self.memories for key in touched) and (new or name not in _VIEWS):
                self._give_up()
        return result

    def _give_up(self) -> None:
        self.complete, self.runs, self.constants = False, [], {}

    def note(self, tables: LaunchTables, tensors: Sequence[torch.Tensor], bases: NDArray[np.int64]) -> None:
        memories, keys = [], list(map(_storage, tensors))
        for position, (key, tensor) in enumerate(zip(keys, tensors, strict=True)):
            written = position == 0 or position >= len(tensors) - tables.outputs
            if written and key not in self.memories:
                storage = tensor.untyped_storage()
                self.memories[key] = _Memory(storage.data_ptr(), storage.nbytes() // 8, len(self.runs))
            memories.append(memory := self.memories.get(key))
            if memory is None:
                self.constants[key] = tensor
            else:
                memory.last = len(self.runs)
        self.runs.append(_Run(tables, memories, bases))
        self._table_words += len(bases) * len(tables.offsets)
        # What was made on the way, such as a weight encoded on use, is not meant to be kept.
        if self._table_words > _MAX_TABLE_WORDS or any(x not in self.memories for x in self._new.intersection(keys)):
            self._give_up()

    def merge(self, results: Sequence[torch.Tensor]) -> Merged | None:
        returned = [self.memories.get(_storage(x)) for x in results]
        outputs = [memory for memory in dict.fromkeys(returned) if memory and memory not in self.inputs]
        if not (self.complete and self.runs) or len(outputs) < len(set(returned)):
            return None
        places = {memory: (base, 0) for base, memory in enumerate([*self.inputs, *outputs], WORKSPACE + 1)}
        lives = {x: (aligned(x.words), x.first, x.last) for x in self.memories.values() if x not in places}
        starts, words = first_fit(lives)
        places.update((memory, (WORKSPACE, 8 * start)) for memory, start in starts.items())

        launches: list[GridLaunch] = []
        homes, offsets, start = [], [], 0
        for tables, memories, bases in self.runs:
            moves = [(places[x][0], places[x][1] - x.address) if x else (ZERO, 0) for x in (None, *memories)]
            home, shift = np.array(moves, np.int64).T
            device = tables.homes.device
            homes.append(torch.tensor(home, device=device)[tables.homes].repeat(len(bases)))
            offsets.append((torch.tensor(bases + shift, device=device)[:, tables.homes] + tables.offsets).flatten())
            launches += [replace(x, start=start + x.start, entries=len(bases)) for x in tables.launches]
            start += len(offsets[-1])
        owned = (*self.constants.values(), *(run.tables.owned for run in self.runs))
        tables = LaunchTables(tuple(launches), torch.cat(homes), torch.cat(offsets), words, len(outputs), owned)
        views = [(x.shape, x.stride(), int(x.storage_offset())) for x in results]
        numbers = [outputs.index(memory) for memory in returned if memory]
        return Merged(tables, [memory.words for memory in outputs], list(zip(numbers, views, strict=True)))


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def note(tables: LaunchTables, tensors: Sequence[torch.Tensor], bases: NDArray[np.int64]) -> None:
    """Tells a recording in this thread of a run on `tensors`, the workspace and the arguments, at `bases`."""
    if (recorder := _recorder.get()) and recorder.complete:
        recorder.note(tables, tensors, bases)


def record(function: Function, inputs: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], Merged | None]:
    recorder = _Recorder(inputs)
    token = _recorder.set(recorder)
    try:
        with recorder:
            results = function(inputs)
    finally:
        _recorder.reset(token)
    return results, recorder.merge(results)
