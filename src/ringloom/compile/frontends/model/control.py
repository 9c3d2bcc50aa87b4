"""Lowers `repeat`, `torch.cond`, `torch.while_loop` and `scan` to `scf`, with each body written once."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from xdsl.dialects import arith, builtin, scf
from xdsl.ir import Block, Region, SSAValue

from ringloom.compile.frontends.model.mutation import Mutations
from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.frontends.model.rules.elementwise import select
from ringloom.compile.frontends.model.rules.table import Unsupported
from ringloom.compile.tensor.emitter import Emitter, Traced, is_secret, tensor_type
from ringloom.ir import Builder
from ringloom.support.torch_private import OpOverload

if TYPE_CHECKING:
    from ringloom.compile.frontends.model.lowering import Lowering

Values = list[Any]

# A scan picks its rows by masks, which costs more than it saves on so few rounds.
_UNROLLED_SCAN = 8
# A while loop that runs longer than this is taken to be endless.
_COUNTED_ROUNDS = 100_000


@contextmanager
def _inside(emitter: Emitter, block: Block) -> Iterator[Values]:
    outer = emitter.builder
    emitter.builder = Builder(block, location=outer.location)
    try:
        yield [Traced(emitter, argument) for argument in block.args]
    finally:
        emitter.builder = outer


def _types(values: Values) -> list[Any]:
    return [tensor_type(value.shape, is_secret(value)) for value in values]


def _as_role(lowering: "Lowering", values: Values, secret: Sequence[bool]) -> Values:
    """The values, of which those that `secret` marks are made encrypted if they are public."""
    lowering.check(values)
    return [lowering.encrypted(value) if hide else value for value, hide in zip(values, secret, strict=True)]


def _unwrap(emitter: Emitter, values: Values) -> list[SSAValue]:
    return [emitter.unwrap(value) for value in values]


def _flag(emitter: Emitter, condition: Traced | Tensor) -> SSAValue:
    return emitter.builder.cast(emitter.unwrap(condition), builtin.i1)


def _counted_loop(lowering: "Lowering", rounds: int, body: Callable[[Values], Values], state: Values) -> Values:
    """Emits an `scf.for`. Its types are fixed, so a round in which public state turns encrypted goes before it."""
    emitter = lowering.emitter
    while rounds > 1:
        secret = [is_secret(value) for value in state]
        block = Block(arg_types=[builtin.IndexType(), *_types(state)])
        with _inside(emitter, block) as (_, *carried):
            after = body(carried)
            lowering.check(after)
            keeps_types = all(was_secret or not is_secret(new) for was_secret, new in zip(secret, after, strict=True))
            emitter.builder.insert(scf.YieldOp(*_unwrap(emitter, _as_role(lowering, after, secret))))
        if keeps_types:
            numbers = (arith.ConstantOp.from_int_and_width(n, builtin.IndexType()) for n in (0, rounds, 1))
            first, last, step = (emitter.builder.insert(number) for number in numbers)
            loop = emitter.builder.insert(scf.ForOp(first, last, step, _unwrap(emitter, state), block))
            return [Traced(emitter, result) for result in loop.results]
        block.drop_all_references()
        state = _as_role(lowering, body(state), secret)
        rounds -= 1
    return body(state) if rounds else state


def end_of_loop(nodes: Sequence[Node], index: int) -> int | None:
    """If a `repeat` starts at this node, the place of the marker that ends it."""
    if nodes[index].target is not torch.ops.ringloom.enter_loop.default:
        return None
    entered = next(iter(nodes[index].users))
    leave = torch.ops.ringloom.leave_loop.default
    return nodes.index(next(end for end in entered.users if end.target is leave and entered in _operands(end)[0]))


def _operands(node: Node) -> Any:
    return node.args


def repeat(lowering: "Lowering", nodes: Sequence[Node], frame: Mutations) -> Values:
    enter, *inner, leave = nodes

    def body(state: Values) -> Values:
        outside, frame.frozen = frame.frozen, set(frame.values)
        try:
            frame.values[enter] = state
            lowering.nodes(inner, frame)
            return [frame.read(node) for node in _operands(leave)[1]]
        finally:
            frame.frozen = outside
            for node in (enter, *inner):
                frame.values.pop(node, None)

    rounds, state = map_arg(_operands(enter), frame.read)
    lowering.check(state)
    return _counted_loop(lowering, rounds, body, list(state))


def _cond(lowering: "Lowering", condition: Any, yes: GraphModule, no: GraphModule, operands: Values) -> Values:
    emitter = lowering.emitter
    if not isinstance(condition, Traced):
        return list(lowering.graph(yes if condition else no, operands))
    if condition.encrypted:
        sides = [lowering.graph(side, operands) for side in (yes, no)]
        lowering.check(sides)
        return [select(condition.reshape(()), a, b) for a, b in zip(*sides, strict=True)]
    blocks, sides = [Block(), Block()], []
    for block, side in zip(blocks, (yes, no), strict=True):
        with _inside(emitter, block):
            sides.append(list(lowering.graph(side, operands)))
    secret = [is_secret(a) or is_secret(b) for a, b in zip(*sides, strict=True)]
    for block, values in zip(blocks, sides, strict=True):
        with _inside(emitter, block):
            values = _as_role(lowering, values, secret)
            emitter.builder.insert(scf.YieldOp(*_unwrap(emitter, values)))
    branch = emitter.builder.insert(
        scf.IfOp(_flag(emitter, condition), _types(values), Region(blocks[0]), Region(blocks[1]))
    )
    return [Traced(emitter, result) for result in branch.results]


def _while_loop(lowering: "Lowering", test: GraphModule, body: GraphModule, state: Values, extra: Values) -> Values:
    emitter = lowering.emitter
    state = [value if isinstance(value, Traced) else torch.as_tensor(value) for value in state]

    def step(values: Values) -> Values:
        return list(lowering.graph(body, [*values, *extra]))

    if (rounds := _count_rounds(test, body, state, extra)) is not None:
        return _counted_loop(lowering, rounds, step, state)
    while True:
        after = Block(arg_types=_types(state))
        with _inside(emitter, after) as carried:
            values = step(carried)
            secret = [is_secret(old) or is_secret(new) for old, new in zip(state, values, strict=True)]
            emitter.builder.insert(scf.YieldOp(*_unwrap(emitter, _as_role(lowering, values, secret))))
        if secret == [is_secret(value) for value in state]:
            break
        after.drop_all_references()
        state = _as_role(lowering, state, secret)
    before = Block(arg_types=_types(state))
    with _inside(emitter, before) as carried:
        condition = lowering.graph(test, [*carried, *extra])
        condition = condition[0] if isinstance(condition, list | tuple) else condition
        lowering.check(condition)
        if is_secret(condition):
            after.drop_all_references()
            raise Unsupported(
                "while_loop tests encrypted data, so the server could not know when to stop; "
                "run a fixed number of rounds with ringloom.repeat, or make the count a public input"
            )
        emitter.builder.insert(scf.ConditionOp(_flag(emitter, condition), *before.args))
    loop = emitter.builder.insert(scf.WhileOp(_unwrap(emitter, state), _types(state), Region(before), Region(after)))
    return [Traced(emitter, result) for result in loop.results]


def _count_rounds(test: GraphModule, body: GraphModule, state: Values, extra: Values) -> int | None:
    """The number of rounds of a while loop, if constants alone decide it."""
    for rounds in range(_COUNTED_ROUNDS):
        condition = _fold(test, [*state, *extra])
        condition = condition[0] if isinstance(condition, list | tuple) else condition
        if not isinstance(condition, Tensor):
            return None
        if not condition:
            return rounds
        state = list(_fold(body, [*state, *extra]))
    raise Unsupported(f"while_loop does not end within {_COUNTED_ROUNDS:,} rounds")


def _fold(module: GraphModule, arguments: Values) -> Any:
    """The outputs of a graph that follow from its constant arguments, and `None` for the others."""
    given = iter(arguments)
    known: dict[Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder" and not isinstance(value := next(given), Traced | None):
            known[node] = value
        elif node.op == "get_attr":
            known[node] = operator.attrgetter(node.target)(module)
        elif isinstance(node.target, OpOverload) and all(source in known for source in node.all_input_nodes):
            args = map_arg(node.args, lambda source: _as_traced(known[source], source))
            known[node] = node.target(*args, **map_arg(node.kwargs, known.get))
    return map_arg(module.graph.output_node().args[0], known.get)


def _as_traced(value: Any, node: Node) -> Any:
    """A copy of a constant in the dtype of its node."""
    return value.to(node.meta.get("val", value).dtype, copy=True) if isinstance(value, Tensor) else value


def _scan(lowering: "Lowering", body: GraphModule, state: Values, rows: Values, extra: Values) -> Values:
    """A loop that carries a one-hot vector, with which it picks a row of each input and places a row of each output."""
    rounds, count = rows[0].shape[0], len(state)

    def column(hot: Any, rank: int) -> Any:
        return hot.reshape((rounds, *[1] * rank))

    def pick(table: Any, hot: Any) -> Any:
        if isinstance(hot, Traced):
            return (column(hot, table.ndim - 1) * table.double()).sum([0])
        return table[hot.argmax()] if isinstance(table, Tensor) else table.gather(numbered(table)[hot.argmax()])

    def step(values: Values) -> Values:
        hot, carried, stacks = values[0], values[1 : 1 + count], values[1 + count :]
        results = list(lowering.graph(body, [*carried, *(pick(table, hot) for table in rows), *extra]))
        lowering.check(results)
        placed = [column(hot, row.ndim) * row.double() for row in results[count:]]
        stacks = [old + new for old, new in zip(stacks, placed, strict=True)] if stacks else placed
        hot = hot.roll(1) if isinstance(hot, Tensor) else hot.emitter.call("torch.roll", hot.shape, hot, 1)
        return [hot, *results[:count], *stacks]

    values = step([torch.eye(1, rounds, dtype=torch.float64)[0], *state])
    if rounds > _UNROLLED_SCAN:
        return _counted_loop(lowering, rounds - 1, step, values)[1:]
    for _ in range(rounds - 1):
        values = step(values)
    return values[1:]


def _inline(lowering: "Lowering", *args: Any) -> Any:
    """A region under `no_grad` or `autocast`, neither of which changes a value here."""
    place = next(index for index, item in enumerate(args) if isinstance(item, GraphModule))
    return lowering.graph(args[place], args[place + 1 :])


FORMS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "wrap_with_set_grad_enabled": _inline,
    "wrap_with_autocast": _inline,
}
