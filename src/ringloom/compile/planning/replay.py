"""Replays recipes on a `CkksEvaluator`. Their cost, keys, noise and IR all come from here.

Every value that rests at depth d has that depth's own scale S[d], where S[d + 1] = S[d]² / (the primes of depth d).
So any two values of one depth add, and their product rescales to the next depth's scale. A product stays *pending*,
at S[d]² and perhaps with three components, through the sums that alone use it: they pay for one rescale in all.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Any, Generic

import numpy as np

from ringloom.ckks import State
from ringloom.ckks.evaluators.base import CkksEvaluator, V
from ringloom.compile.packing.recipe import Join, Public, Recipe, Split, Spread, Step
from ringloom.ir.dialects import logical


@dataclass(eq=False)
class Lazy(Generic[V]):
    """A ciphertext. A pending one that is `shared` has several users, so it is rescaled once for them all."""

    value: V
    pending: bool = False
    shared: bool = False
    dropped: dict[tuple[int, float], V] = field(default_factory=dict)


class Replay(Generic[V]):
    def __init__(self, evaluator: CkksEvaluator[V]) -> None:
        self._ev, self._config = evaluator, evaluator.config

    def follow(self, recipe: Recipe, operands: Iterable[Sequence[Lazy[V]]], depth: int) -> list[Lazy[V]]:
        """The result of a recipe whose operands meet at a depth."""
        self._layout = recipe.layout
        known = dict(zip(chain(*recipe.inputs), chain(*operands), strict=True))
        users = Counter([*(part for step in recipe.steps for part in set(step.operands)), *set(recipe.outputs)])
        for part, x in known.items():
            x.shared |= users[part] > 1
        for step in recipe.steps:
            results = _RULES[step.kind](self, step, [known[part] for part in step.operands], depth + step.level)
            for part, x in zip(step.results, results, strict=True):
                known[part], x.shared = x, users[part] > 1
        return [known[part] for part in recipe.outputs]

    def alone(self, recipe: Recipe, *xs: V) -> list[V]:
        """The result at rest. All ciphertexts of an operand are its one of `xs`, or the only one."""
        operands = [[Lazy(x) for _ in parts] for parts, x in zip(recipe.inputs, cycle(xs))]
        return list(map(self._settled, self.follow(recipe, operands, self._ev.state(xs[0]).depth)))

    def _settled(self, x: Lazy[V]) -> V:
        if x.pending:
            x.value, x.pending = self._ev.rescale(self._ev.relinearize(x.value)), False
        return x.value

    def _at(self, x: Lazy[V], depth: int, any_scale: bool = False) -> V:
        """The value at rest at a depth. A user that takes `any_scale` saves the product that corrects the scale."""
        state = self._ev.state(self._settled(x))
        if state.depth == depth:
            return x.value
        if (key := (depth, state.scale if any_scale else self._config.scale_at(depth))) not in x.dropped:
            x.dropped[key] = self._ev.drop_to(x.value, *key)
        return x.dropped[key]

    def _lazily(self, xs: Sequence[Lazy[V]], depth: int) -> tuple[list[V], bool]:
        """The values before their rescale to `depth` if all still await just that, or else at rest; and which it is."""
        pending = all(x.pending and not x.shared and self._ev.state(x.value).depth + 1 == depth for x in xs)
        return [x.value if pending else self._at(x, depth) for x in xs], pending

    def _alike(self, xs: Sequence[Lazy[V]], depth: int) -> list[V]:
        """The values at a depth, at any one scale."""
        are_alike = len({self._ev.state(self._settled(x)) for x in xs}) == 1
        return [self._at(x, depth, any_scale=are_alike) for x in xs]

    def _slots_of(self, public: Spread) -> Any:
        """Cost and noise do without the values of a public tensor."""
        return np.full(self._layout.period, np.nan)

    def _encode(self, public: Public, depth: int, scale: float) -> V:
        slots = self._slots_of(public) if isinstance(public, Spread) else np.asarray(public)
        return self._ev.encode_at(slots, State(depth, scale, 1))

    # Rules: each takes a step, its operands and their depth.

    def _sum(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        ev = self._ev
        if step.argument is not None:
            return [Lazy(ev.add(self._at(xs[0], depth), self._encode(step.argument, depth, ev.config.scale_at(depth))))]
        (x, *others), pending = self._lazily(xs, depth)
        combine = ev.subtract if step.kind is logical.Subtract else ev.add
        return [Lazy(combine(x, *others) if others else ev.negate(x), pending)]

    def _multiply(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        ev = self._ev
        if not step.levels:
            (x,), pending = self._lazily(xs, depth)
            return [Lazy(ev.multiply(x, self._encode(step.argument, ev.state(x).depth, 1.0)), pending)]
        if len(xs) == 2:
            return [Lazy(ev.multiply(self._at(xs[0], depth), self._at(xs[1], depth)), pending=True)]
        x = self._at(xs[0], depth, any_scale=True)
        plaintext = self._encode(step.argument, depth, ev.config.scale_at(depth) ** 2 / ev.state(x).scale)
        return [Lazy(ev.multiply(x, plaintext), pending=True)]

    def _rotate(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        return [Lazy(self._ev.rotate(self._at(xs[0], depth), step.argument))]

    def _join(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        return [Lazy(self._ev.join(*self._alike(xs, depth)))]

    def _split(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        return list(map(Lazy, self._ev.split(self._at(xs[0], depth), len(step.results))))

    def _transform(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        operands = self._alike(xs, depth)
        return list(map(Lazy, self._ev.block_transform(operands, step.argument, self._config.scale_at(depth + 1))))

    def _polynomial(self, step: Step, xs: list[Lazy[V]], depth: int) -> list[Lazy[V]]:
        scale = self._config.scale_at(depth + step.levels)
        return [Lazy(self._ev.polynomial(self._at(xs[0], depth), step.argument, scale=scale))]


_RULES: dict[type, Callable[..., list[Lazy[Any]]]] = {
    **dict.fromkeys((logical.Add, logical.Subtract, logical.Negate), Replay._sum),
    logical.Multiply: Replay._multiply,
    logical.Rotate: Replay._rotate,
    Join: Replay._join,
    Split: Replay._split,
    logical.BlockTransform: Replay._transform,
    logical.Polynomial: Replay._polynomial,
}
