"""Runs the operations between ranks, which move ciphertexts within a `torch.distributed` group.

Every exchange starts with a short header from each rank. It tells the receivers what to allocate, and it turns ranks
that are out of step, or that hold different keys or states, into an error instead of a wrong sum.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.ckks.values import Ciphertext, Content
from ringloom.ir.dialects import distributed
from ringloom.ir.operations import Op
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.rns import Residues
from ringloom.support.errors import DeviceError, InputError, KeyMismatchError, StateError

MAX_RANKS = 1 << (63 - MAX_PRIME_BITS)
"""As many residues as add up in an int64."""
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
"""With this variable set to 1, a timeout of NCCL raises in the thread that waits."""
_HEADER_BYTES = 512

Header = dict[str, Any]


def _describe(x: Ciphertext) -> Header:
    return {
        "state": astuple(x.state),
        "basis": (x.residues.basis.start, x.residues.basis.stop),
        "shape": tuple(x.data.shape),
        "content": tuple(x.content),
        "key": x.key_id.hex(),
    }


def _wire(backends: str, device: torch.device) -> torch.device:
    """Where data has to lie to be sent, for backends such as "cpu:gloo,cuda:nccl". NCCL carries only a GPU's memory."""
    if "cuda:nccl" not in backends or (device.type == "cpu" and "cpu:" in backends):
        return torch.device("cpu")
    if os.environ.get(BLOCKING_WAIT) != "1":
        warnings.warn(
            f"When a rank stalls, NCCL will kill this process instead of raising. Set {BLOCKING_WAIT}=1 before "
            "init_process_group.",
            stacklevel=1,
        )
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


class Communicator:
    """This rank's end of a group, for ciphertexts of one configuration that live on `device`."""

    def __init__(self, group: dist.ProcessGroup, config: CkksConfig, device: torch.device) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise InputError(
                f"Ranks are given as a process group, such as torch.distributed.group.WORLD, not as {group!r}. "
                "Call torch.distributed.init_process_group first."
            )
        self._group, self._config, self._device = group, config, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.size > MAX_RANKS:
            raise DeviceError(f"A group has at most {MAX_RANKS} ranks, and this one has {self.size}.")
        self._wire = _wire(dist.get_backend_config(group), device)

    @contextmanager
    def _exchange(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise DeviceError(
                f"Rank {self.rank} of {self.size} gave up on {what}: another rank has died, or has not answered "
                f"within the timeout. Look at the other ranks' messages, or allow a longer timeout. ({error})"
            ) from error

    def _check_rank(self, rank: int, *, other: bool = False) -> None:
        if not 0 <= rank < self.size or (other and rank == self.rank):
            raise InputError(f"Rank {self.rank} of {self.size} cannot exchange a value with rank {rank}.")

    def _encode(self, header: object) -> torch.Tensor:
        text = json.dumps(header).encode().ljust(_HEADER_BYTES)
        assert len(text) == _HEADER_BYTES
        return torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self._wire)

    @staticmethod
    def _decode(words: torch.Tensor) -> Any:
        return json.loads(words.cpu().numpy().tobytes())

    def share(self, what: str, fact: object) -> list[Any]:
        """Every rank's small JSON `fact`. All ranks must be at the same `what`."""
        own = self._encode([what, fact])
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        with self._exchange(what):
            dist.all_gather(everyone, own, self._group)
            places, facts = zip(*map(self._decode, everyone), strict=True)
        if (rank := _first_to_differ(places)) is not None:
            raise StateError(
                f"The ranks are out of step: rank 0 is at {places[0]} and rank {rank} at {places[rank]}. "
                "Run the same circuit, with the same calls, on every rank."
            )
        return list(facts)

    def _empty(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=torch.int64, device=self._wire)

    def _outgoing(self, x: Ciphertext) -> torch.Tensor:
        return x.data.to(self._wire).contiguous()

    def _ciphertext(self, header: Header, data: torch.Tensor) -> Ciphertext:
        residues = Residues(data.to(self._device), range(*header["basis"]))
        state, content = State(*header["state"]), Content(*header["content"])
        return Ciphertext(self._config, state, residues, bytes.fromhex(header["key"]), content=content)

    def send(self, x: Ciphertext, rank: int) -> None:
        self._check_rank(rank, other=True)
        with self._exchange(f"a send to rank {rank}"):
            for tensor in (self._encode(_describe(x)), self._outgoing(x)):
                dist.send(tensor, group=self._group, group_dst=rank)

    def receive(self, rank: int) -> Ciphertext:
        self._check_rank(rank, other=True)
        with self._exchange(f"a receive from rank {rank}"):
            dist.recv(words := self._encode(None), group=self._group, group_src=rank)
            header = self._decode(words)
            dist.recv(data := self._empty(header["shape"]), group=self._group, group_src=rank)
        return self._ciphertext(header, data)

    def broadcast(self, x: Ciphertext | None, rank: int) -> Ciphertext:
        self._check_rank(rank)
        what, own = f"a broadcast from rank {rank}", x if rank == self.rank else None
        header = self.share(what, _describe(own) if own else None)[rank]
        if header is None:
            raise StateError(f"Rank {rank} has no value to broadcast. Give its operation an operand.")
        data = self._outgoing(own) if own else self._empty(header["shape"])
        with self._exchange(what):
            dist.broadcast(data, group=self._group, group_src=rank)
        return own or self._ciphertext(header, data)

    def all_gather(self, x: Ciphertext | None) -> Ciphertext:
        """The ranks' values joined along the first batch axis, where they may differ in length."""
        what = "an all-gather"
        headers = self.share(what, _describe(x) if x else None)
        header = _common(what, [h | {"shape": [len(h["shape"]), *h["shape"][1:]]} for h in headers if h])
        axes, *rest = header["shape"]
        if axes < 4:
            raise InputError("An all-gather joins the first batch axis, and these ciphertexts have none.")
        lengths = [h["shape"][0] if h else 0 for h in headers]
        data = self._empty((sum(lengths), *rest))
        with self._exchange(what):
            for rank, share in enumerate(data.split(lengths)):
                if x and rank == self.rank:
                    share.copy_(x.data)
                if len(share):
                    dist.broadcast(share, group=self._group, group_src=rank)
        return self._ciphertext(header, data)

    def all_reduce(self, x: Ciphertext | None) -> Ciphertext:
        """The sum of the ranks' values, which must have one state."""
        what = "an all-reduce"
        header = _common(what, [h for h in self.share(what, _describe(x) if x else None) if h])
        data = self._empty(header["shape"])
        data = data.copy_(x.data) if x else data.zero_()
        with self._exchange(what):
            dist.all_reduce(data, group=self._group)
        moduli = torch.tensor(self._config.ring.moduli[slice(*header["basis"])], device=self._wire)
        return self._ciphertext(header, data.remainder_(moduli[:, None]))


def _first_to_differ(items: Sequence[object]) -> int | None:
    return next((index for index, item in enumerate(items) if item != items[0]), None)


def _common(what: str, headers: Sequence[Header]) -> Header:
    """What the operands of one collective operation share."""
    if not headers:
        raise StateError(f"No rank has a value for {what}. Give the operation an operand on at least one.")
    if _first_to_differ([header["key"] for header in headers]) is not None:
        raise KeyMismatchError(f"The operands of {what} belong to different secret keys.")
    for field in ("state", "basis", "shape"):
        values = [header[field] for header in headers]
        if (index := _first_to_differ(values)) is not None:
            raise StateError(
                f"The operands of {what} differ in {field}: {values[0]} and {values[index]}. "
                "Bring them to one depth, scale and batch shape first."
            )
    contents = [Content(*header["content"]) for header in headers]
    lengths = [content.length for content in contents if content.length is not None]
    content = Content(all(content.real for content in contents), max(lengths) if len(lengths) == len(headers) else None)
    return headers[0] | {"content": content}


_EXCHANGES: dict[type[Op], Callable[..., Any]] = {
    distributed.Send: Communicator.send,
    distributed.Receive: lambda ranks, x, rank: ranks.receive(rank),
    distributed.Broadcast: Communicator.broadcast,
    distributed.AllGather: Communicator.all_gather,
    distributed.AllReduce: Communicator.all_reduce,
}


def _prepare(op: Op, context: ExecutionContext) -> Step:
    exchange, engine = _EXCHANGES[type(op)], context.engine
    rank = () if op.get("rank") is None else (op.get("rank"),)
    communicator = cache(lambda group: Communicator(group, engine.config, engine.device))
    return lambda group, x=None: exchange(communicator(group), x, *rank)


IMPLEMENTATIONS = tuple(Implementation(operation.name, _prepare) for operation in _EXCHANGES)
