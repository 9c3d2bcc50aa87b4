"""Operations between the ranks of a process group. The first operand of each is the group.

Each rank runs a program of its own. All ranks must reach their collective operations in one order, and a send at the
place of its receive, so each has an effect: no pass removes, merges or reorders them.
"""

from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Operation

from ringloom.ir.attributes import PlainData, get_attribute
from ringloom.ir.operations import Effect, define_operation, specs_among
from ringloom.ir.types import State, state_of

GROUP = "ranks"
"""The symbol of the resource that holds the process group."""


def _arriving(op: Operation, operands: Sequence[State], config: object) -> Sequence[Mapping[str, PlainData]]:
    """A rank that gives nothing knows of the result only what its type declares."""
    return operands[1:2] or [state_of(result) for result in op.results]


def _check_rank(op: Operation) -> Iterator[str]:
    if get_attribute(op, "rank") < 0:
        yield "rank must not be negative"


Send = define_operation(
    "ringloom.distributed.send",
    "resource, encrypted ->",
    "Hands x to `rank`, which must receive it.",
    attributes={"rank": int},
    effects=Effect.COMMUNICATION,
    check=_check_rank,
)
Receive = define_operation(
    "ringloom.distributed.receive",
    "resource -> encrypted",
    "What `rank` sends next.",
    attributes={"rank": int},
    effects=Effect.COMMUNICATION,
    state=_arriving,
    check=_check_rank,
)
Broadcast = define_operation(
    "ringloom.distributed.broadcast",
    "resource, encrypted? -> encrypted",
    "The x of `rank`, on every rank. The others need no operand.",
    attributes={"rank": int},
    effects=Effect.COMMUNICATION,
    aliases=True,
    state=_arriving,
    check=_check_rank,
)
AllGather = define_operation(
    "ringloom.distributed.all_gather",
    "resource, encrypted? -> encrypted",
    "Every rank's x, joined in rank order along the first batch axis. A rank without an operand adds nothing.",
    effects=Effect.COMMUNICATION,
    state=_arriving,
)
AllReduce = define_operation(
    "ringloom.distributed.all_reduce",
    "resource, encrypted? -> encrypted",
    "The sum of every rank's x, modulo each prime. A rank without an operand adds nothing.",
    effects=Effect.COMMUNICATION,
    state=_arriving,
)

OPERATION_SPECS = specs_among(globals())
