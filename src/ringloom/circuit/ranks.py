"""A server that is one of several ranks, which all make the same calls and share the work of each."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed import ProcessGroup

from ringloom.backend.operations.distributed import Communicator
from ringloom.circuit.execution import link_circuit
from ringloom.circuit.server import Server
from ringloom.ckks import Ciphertext, EvaluationKeys
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.compile.distribution.partition import PartitionPass
from ringloom.ir.dialects.distributed import GROUP
from ringloom.kernels import open_device
from ringloom.pipeline import Compilation, Pipeline
from ringloom.rns import Residues
from ringloom.support.errors import InputError
from ringloom.support.progress import track

if TYPE_CHECKING:
    from ringloom.circuit.circuit import Circuit

Call = Callable[..., Sequence[Ciphertext]]
# The servers of one circuit and group share this rank's program, and so its encoded weights.
_shares: weakref.WeakKeyDictionary[Compilation, dict[ProcessGroup, Compilation]] = weakref.WeakKeyDictionary()


class DistributedServer(Server):
    """Every rank gives all the inputs and gets all the results. Threads take turns.

    A batch of several runs of the program is dealt out whole. One run, or too few for the ranks, goes through the
    partitioned program. Each of the two is linked on first use, so a rank encodes only the weights that it needs.
    """

    def __init__(
        self,
        circuit: Circuit,
        evaluation_keys: EvaluationKeys,
        device: str | torch.device,
        group: ProcessGroup,
        memory: float | None,
    ) -> None:
        self._group, self._lock = group, threading.Lock()
        super().__init__(circuit, evaluation_keys, device, memory=memory)

    def __call__(self, *inputs: object) -> Any:
        with self._lock:
            return super().__call__(*inputs)

    def __reduce__(self) -> Any:
        raise TypeError("A server of several ranks belongs to its process group, and cannot be copied or pickled.")

    def _link(self) -> None:
        self._ranks = Communicator(self._group, self.circuit.config, open_device(self.device).torch_device)
        self._partition = PartitionPass(self._ranks.rank, self._ranks.size)
        compilation = self.circuit.compilation
        program = (self._interface.identity, str(compilation.program), *compilation.material_bindings.values())
        self._agree("the circuit", program)
        self._agree("the evaluation keys", [self.evaluation_keys.key_id])
        alone, together = (each.schedule(compilation) for each in (PartitionPass(0, 1), self._partition))
        self._agree("its partition, and so probably in its version of ringloom", together.outline())
        self._speedup = alone.seconds / together.seconds if together.seconds else 1.0

    def _agree(self, subject: str, parts: Iterable[object]) -> None:
        """Partial results of different weights or inputs would add up to a wrong answer without any other sign."""
        digests = self._ranks.share(f"a check of {subject}", _digest(parts))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise InputError(f"Rank {others[0]} differs from rank 0 in {subject}. Give every rank the same.")

    @cached_property
    def _whole(self) -> Call:
        return link_circuit(self.circuit.compilation, self.evaluation_keys, self.device, self._cache)

    @cached_property
    def _share(self) -> Call:
        whole = self.circuit.compilation
        by_group = _shares.setdefault(self.circuit.compilation, {})
        if self._group not in by_group:
            workspace = {**whole.workspace, "resources": {**whole.workspace.get("resources", {}), GROUP: self._group}}
            own = Compilation(whole.program, workspace, material_bindings=dict(whole.material_bindings))
            by_group[self._group] = Pipeline((self._partition,)).run(own)
        return link_circuit(by_group[self._group], self.evaluation_keys, self.device, self._cache)

    def _fresh_seed(self) -> bytes:
        """That of rank 0, so that all ranks hold the same results and can feed them back."""
        return bytes.fromhex(self._ranks.share("the masks of the results", super()._fresh_seed().hex())[0])

    def _run_calls(self, calls: Sequence[Sequence[Any]]) -> list[Sequence[Ciphertext]]:
        rank, size = self._ranks.rank, self._ranks.size
        shown = (lambda items: track(items, "Running")) if rank == 0 else iter
        self._agree("the inputs", [x for call in calls for x in call])
        if len(calls) < 2 or len(calls) / self._speedup < -(-len(calls) // size):
            return [self._share(*call) for call in shown(calls)]
        start, stop = (-(-len(calls) * k // size) for k in (rank, rank + 1))
        own = [self._whole(*call) for call in shown(calls[start:stop])]
        count = len(self.circuit.program.function().function_type.outputs)
        gathered = [self._ranks.all_gather(_stacked([run[index] for run in own])) for index in range(count)]
        return [[_holding(x, x.data[number]) for x in gathered] for number in range(len(calls))]


def _holding(x: Ciphertext, data: torch.Tensor) -> Ciphertext:
    return Ciphertext(x.config, x.state, Residues(data, x.residues.basis), x.key_id)


def _stacked(results: Sequence[Ciphertext]) -> Ciphertext | None:
    """One result of several runs, as a batch. The program gives it the same state each time."""
    return _holding(results[0], torch.stack([x.data for x in results])) if results else None


def _digest(parts: Iterable[object]) -> str:
    """A digest that catches mistakes, not attacks. Ranks trust each other, so a ciphertext counts by its sum."""
    digest = hashlib.sha256()
    formulas: dict[object, str] = {}
    for part in parts:
        if isinstance(part, BlockMatrix):
            if part.formula and part.formula not in formulas:
                formulas[part.formula] = _digest(part.formula.to_tensors().values())
            part = _digest([*part.to_tensors().values(), formulas.get(part.formula)])
        elif isinstance(part, Ciphertext):
            part = part.data.sum().item()
        elif isinstance(part, torch.Tensor | np.ndarray):
            array = torch.as_tensor(part).detach().cpu().contiguous()
            digest.update(array.flatten().view(torch.uint8).numpy().data)
            part = tuple(array.shape)
        digest.update(repr(part if isinstance(part, str | bytes | int | float | tuple) else type(part)).encode())
    return digest.hexdigest()
