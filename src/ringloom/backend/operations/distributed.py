"""Runs the operations between ranks."""

from collections.abc import Callable
from functools import cache
from typing import Any

from ringloom.backend.operations.communicator import Communicator
from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ir.dialects import distributed
from ringloom.ir.operations import Op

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
