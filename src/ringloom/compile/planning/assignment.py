"""Writes a placement into a packed program: each value's depth, the bootstraps, and each operation's noise."""

import math
from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig
from ringloom.ckks import noise as deviations
from ringloom.ckks.evaluators.variance import Tracked, Variance, VarianceEvaluator, polynomial_noise, worst
from ringloom.ckks.state import fresh
from ringloom.compile.analysis.depths import encrypted_operands, path_depths
from ringloom.compile.checks.guard import is_evidence
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.packing.lowerings import Recipes, has_recipe
from ringloom.compile.packing.recipe import Recipe
from ringloom.compile.planning import noise
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels
from ringloom.compile.planning.plan import NOISE, Noise
from ringloom.compile.planning.replay import Replay
from ringloom.compile.tensor.values import copy_facts, facts_of, layout_of
from ringloom.ir import Builder, set_attribute, state_of
from ringloom.ir.dialects import core, logical, tensor
from ringloom.ir.locations import Source, source_of
from ringloom.ir.types import refine


@dataclass(frozen=True)
class LayerLevels:
    """The depth of a layer's result, the levels that it has left, and the layer's own share of the tolerance."""

    source: Source
    depth: int
    levels_left: int
    share: float


@dataclass(frozen=True)
class Profile:
    """A record of the program: its depth, and by the sensitivities, the shares of the tolerance that noise takes."""

    depth: int
    stages: tuple[LayerLevels, ...]
    rounding_share: float
    bootstrap_share: float

    @property
    def share(self) -> float:
        return math.hypot(self.rounding_share, self.bootstrap_share)


def profile_of(graph: LevelGraph, levels: Levels, config: CkksConfig) -> Profile:
    depths = path_depths(graph.function.body.block, graph.recipes.levels)
    depths = {value: depth for value, depth in depths.items() if not is_evidence(value)}
    squares: dict[Source, float] = defaultdict(float)
    ends: dict[Source, tuple[int, int]] = {}
    rounding = bootstraps = 0.0
    for number, vertex in enumerate(graph.vertices):
        if not vertex.values:
            continue
        depth = config.max_depth - levels.placement.levels[number]
        own = (noise.TAIL * _deviation(graph.recipes, vertex.op, config, depth) * vertex.sensitivity) ** 2
        rounding += own
        if number in levels.placement.restored or isinstance(vertex.op, logical.Bootstrap):
            restored = noise.bootstrap_share(config, vertex.magnitude, vertex.sensitivity) ** 2
            bootstraps, own = bootstraps + restored, own + restored
        source = Source() if vertex.op is None else source_of(vertex.op)
        squares[source] += own
        level = levels.placement.restored.get(number, levels.placement.levels[number])
        ends[source] = max(depths.get(value, 0) for value in vertex.values), level
    stages = tuple(LayerLevels(source, *ends[source], math.sqrt(square)) for source, square in squares.items())
    return Profile(max(depths.values(), default=0), stages, math.sqrt(rounding), math.sqrt(bootstraps))


_VARIANCES: WeakKeyDictionary[Recipe, Variance] = WeakKeyDictionary()


def _variance(recipes: Recipes, op: Operation, config: CkksConfig) -> Variance:
    """What an operation adds to the worst of its result's ciphertexts. It is the same under every configuration."""
    if (recipe := recipes[op]) not in _VARIANCES:
        magnitude = max(1.0 if layout_of(x).digits else facts_of(x).magnitude for x in encrypted_operands(op))
        replay = Replay(VarianceEvaluator(config, magnitude, recipe.energy, recipe.rest))
        _VARIANCES[recipe] = worst(replay.alone(recipe, Tracked(fresh(config), Variance(idle=1.0))))
    return _VARIANCES[recipe]


def _deviation(recipes: Recipes, op: Operation | None, config: CkksConfig, depth: int) -> float:
    """Roughly, of the noise that an operation adds on average. None stands for an encryption."""
    one = deviations.rounding(config) / config.scale_at(depth)
    if op is None:
        return one
    if meaning_of(op) is tensor.PolynomialOp:
        return one * math.sqrt(np.mean(_series_noise(recipes, op) ** 2))
    own, switch = _variance(recipes, op, config), deviations.key_switch(config, depth) / config.scale_at(depth)
    # A sum adds noise only where an operand has to drop to its depth.
    return max(math.sqrt((own.roundings + own.gathered) * one**2 + own.switches * switch**2), one / 2)


def _series_noise(recipes: Recipes, op: Operation) -> np.ndarray:
    return polynomial_noise(tuple(coefficients_of(op, recipes.materials).tolist()))


def depth_of(value: SSAValue) -> int:
    return state_of(value)["depth"]


def write_bootstraps(graph: LevelGraph, levels: Levels, config: CkksConfig) -> dict[SSAValue, int]:
    """Inserts the bootstraps that a placement uses, and returns the depth of each value."""
    depths = {value: _depth(graph, levels, config, number) for value, number in graph.vertex_of.items()}
    for value, number in graph.vertex_of.items():
        restored = None
        for use in list(value.uses):
            user, demand = use.operation, graph.demand_of.get((use.operation, use.index))
            wanted = (
                depths[user.results[0]] - graph.recipes.levels(user)
                if demand is None
                else _depth(graph, levels, config, demand)
            )
            if wanted < depths[value] and not isinstance(user, logical.Bootstrap):
                if restored is None:
                    restored = Builder.after(value).emit(logical.Bootstrap, value, type=value.type)
                    depths[restored] = config.max_depth - levels.placement.restored[number]
                    copy_facts(value, restored)
                user.operands[use.index] = restored
    return depths


def _depth(graph: LevelGraph, levels: Levels, config: CkksConfig, number: int) -> int:
    vertex = graph.vertices[number]
    if vertex.argument is not None and vertex.argument in levels.input_depths:
        return levels.input_depths[vertex.argument]
    return config.max_depth - (
        levels.placement.levels[number] if vertex.carry is None else levels.carried[vertex.carry]
    )


def write_levels(graph: LevelGraph, levels: Levels, config: CkksConfig) -> None:
    """Gives each value its `depth`. A cast brings it to the depth at which a loop, a branch or the caller takes it."""
    for value, depth in write_bootstraps(graph, levels, config).items():
        refine(value, depth=depth)
    for (user, index), demand in graph.demand_of.items():
        x, wanted = user.operands[index], _depth(graph, levels, config, demand)
        if not has_recipe(user) and depth_of(x) != wanted:
            builder = Builder.before(user)
            builder.location = x.owner.location if isinstance(x.owner, Operation) else user.location
            cast = user.operands[index] = builder.emit(core.Cast, x, type=x.type)
            refine(cast, depth=wanted)
            copy_facts(x, cast)
    graph.function.update_function_type()


def write_noise(function: Operation, recipes: Recipes, config: CkksConfig) -> None:
    """Gives each operation of a program with depths its `Noise`."""
    idle: dict[SSAValue, float] = {}
    for op in filter(has_recipe, function.walk()):
        result, operands = op.results[0], encrypted_operands(op)
        scale, entry = config.scale_at(depth_of(result)), depth_of(result) - recipes.levels(op)
        one, switch = (deviations.rounding(config) / scale) ** 2, (deviations.key_switch(config, entry) / scale) ** 2
        drops = [one * (depth_of(x) < entry) for x in operands]
        unused = [idle.get(x, one) + drop for x, drop in zip(operands, drops, strict=True) if not layout_of(x).is_full]
        own, before = _variance(recipes, op, config), max(unused, default=0.0)
        added = own.roundings * one + own.switches * switch + own.gathered * before
        if isinstance(op, logical.Bootstrap):
            assert config.bootstrap_levels is not None
            added = one + (deviations.bootstrap(config, config.bootstrap_levels) * facts_of(result).magnitude) ** 2
        if isinstance(op, logical.OneHot):
            # The simulation reads an index exactly, so the noise of its encryption counts here.
            added += one
        idle[result] = own.idle * before + added
        if meaning_of(op) is tensor.PolynomialOp:
            profile = _series_noise(recipes, op)
            at_rest = profile[round(math.acos(recipes[op].rest) / math.pi * (len(profile) - 1))]
            idle[result], added = own.idle * before + one * at_rest**2, one
        parts = (added, own.of_operand / scale**2, own.of_result / scale**2)
        set_attribute(op, NOISE, Noise(tuple(map(math.sqrt, drops)), *map(math.sqrt, parts))._asdict())
