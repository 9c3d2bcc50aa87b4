"""Writes a placement into a packed program: each value's depth, the bootstraps, and each operation's noise."""

import math
from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue, Use

from ringloom.ckks import CkksConfig
from ringloom.ckks import noise as deviations
from ringloom.ckks.bootstrap.noise import deviation as bootstrap_deviation
from ringloom.ckks.bootstrap.variant import Request
from ringloom.ckks.evaluators.variance import Tracked, Variance, VarianceEvaluator, polynomial_noise, worst
from ringloom.ckks.state import fresh
from ringloom.compile.analysis.depths import encrypted_operands, path_depths
from ringloom.compile.checks.guard import is_evidence
from ringloom.compile.ops.bootstrap import planned_variant
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.packing.lowerings import Recipes, has_recipe
from ringloom.compile.packing.recipe import Recipe
from ringloom.compile.planning import noise
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels
from ringloom.compile.planning.needs import is_guard
from ringloom.compile.planning.plan import NOISE, Noise
from ringloom.compile.planning.replay import Replay
from ringloom.compile.planning.sites import Site
from ringloom.compile.tensor.values import copy_facts, facts_of, layout_of
from ringloom.ir import Builder, get_attribute, set_attribute, state_of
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
        if number in levels.sites:
            restored = levels.sites[number].share ** 2
            bootstraps, own = bootstraps + restored, own + restored
        source = Source() if vertex.op is None else source_of(vertex.op)
        squares[source] += own
        level = levels.sites[number].level if number in levels.sites else levels.placement.levels[number]
        ends[source] = max(depths.get(value, 0) for value in vertex.values), level
    stages = tuple(LayerLevels(source, *ends[source], math.sqrt(square)) for source, square in squares.items())
    return Profile(max(depths.values(), default=0), stages, math.sqrt(rounding), math.sqrt(bootstraps))


_VARIANCES: WeakKeyDictionary[Recipe, list[Variance]] = WeakKeyDictionary()


def _variances(recipes: Recipes, op: Operation, config: CkksConfig) -> list[Variance]:
    """What an operation adds to the worst of its result's ciphertexts. It is the same under every configuration.

    There is one for each encrypted operand, with the noise of that one's unused slots alone.
    """
    if (recipe := recipes[op]) not in _VARIANCES:
        replay = Replay(VarianceEvaluator(config, recipe.energy, recipe.rest))
        sizes = [1.0 if layout_of(x).digits else facts_of(x).magnitude for x in encrypted_operands(op)]

        def operands(noisy: int) -> list[Tracked]:
            return [Tracked(fresh(config), Variance(idle=at == noisy, magnitude=x)) for at, x in enumerate(sizes)]

        _VARIANCES[recipe] = [worst(replay.alone(recipe, *operands(at))) for at in range(len(sizes))]
    return _VARIANCES[recipe]


def idle_sensitivities(function: Operation, recipes: Recipes, config: CkksConfig) -> dict[SSAValue, float]:
    """Those of the slots that hold no element. A later sum over slots may gather their noise into an element."""
    squares: dict[SSAValue, float] = defaultdict(float)
    for op in filter(has_recipe, function.walk(reverse=True)):
        result = op.results[0]
        for x, own in zip(encrypted_operands(op), _variances(recipes, op, config), strict=True):
            if not layout_of(x).is_full and not is_evidence(result):
                squares[x] += own.gathered * facts_of(result).sensitivity ** 2
                squares[x] += (own.gathered + own.idle) * squares[result]
    return {value: math.sqrt(square) for value, square in squares.items()}


def _deviation(recipes: Recipes, op: Operation | None, config: CkksConfig, depth: int) -> float:
    """Roughly, of the noise that an operation adds on average. None stands for an encryption."""
    one = deviations.rounding(config) / config.scale_at(depth)
    if op is None:
        return one
    if meaning_of(op) is tensor.PolynomialOp:
        return one * math.sqrt(np.mean(_series_noise(recipes, op) ** 2))
    own, switch = _variances(recipes, op, config), deviations.key_switch(config, depth) / config.scale_at(depth)
    roundings = own[0].roundings + sum(each.gathered for each in own)
    # A sum adds noise only where an operand has to drop to its depth.
    return max(math.sqrt(roundings * one**2 + own[0].switches * switch**2), one / 2)


def _series_noise(recipes: Recipes, op: Operation) -> np.ndarray:
    return polynomial_noise(tuple(coefficients_of(op, recipes.materials).tolist()))


def depth_of(value: SSAValue) -> int:
    return state_of(value)["depth"]


def write_sites(graph: LevelGraph, levels: Levels, config: CkksConfig) -> dict[Operation, Site]:
    """Inserts the bootstraps that a placement adds, and returns the site of each one that the program then has."""
    sites: dict[Operation, Site] = {}
    for number, whole in levels.sites.items():
        vertex, depth = graph.vertices[number], _depth(graph, levels, config, number)
        for value, exposure in zip(vertex.values, whole.need.exposures, strict=True):
            count = whole.need.ciphertexts if len(vertex.values) == 1 else layout_of(value).count
            site = whole._replace(need=whole.need._replace(ciphertexts=count, exposures=(exposure,)))
            if number not in levels.placement.restored:
                assert vertex.op is not None
                sites[vertex.op] = site
                continue
            uses = [use for use in value.uses if _wanted(graph, levels, config, use) < depth]
            if site.variant.correction == "later" or any(isinstance(use.operation, logical.Polynomial) for use in uses):
                # A polynomial's watch has to see what the polynomial sees.
                is_later = site.variant.correction == "later"
                uses = [use for use in value.uses if is_later or use in uses or is_guard(use.operation)]
            if uses:
                op = Builder.after(value).create(logical.Bootstrap, [value], [value.type])
                copy_facts(value, op.result)
                sites[op] = site
                for use in uses:
                    use.operation.operands[use.index] = op.result
    return sites


def _wanted(graph: LevelGraph, levels: Levels, config: CkksConfig, use: Use) -> int:
    """The depth at which an operation takes an operand."""
    if (demand := graph.demand_of.get((use.operation, use.index))) is not None:
        return _depth(graph, levels, config, demand)
    result = graph.vertex_of[use.operation.results[0]]
    return _depth(graph, levels, config, result) - graph.vertices[result].levels


def _depth(graph: LevelGraph, levels: Levels, config: CkksConfig, number: int) -> int:
    vertex = graph.vertices[number]
    if vertex.argument is not None and vertex.argument in levels.input_depths:
        return levels.input_depths[vertex.argument]
    return config.max_depth - (
        levels.placement.levels[number] if vertex.carry is None else levels.carried[vertex.carry]
    )


def write_levels(graph: LevelGraph, levels: Levels, config: CkksConfig) -> None:
    """Gives each value its `depth`. A cast brings it to the depth at which a loop, a branch or the caller takes it."""
    for value, number in graph.vertex_of.items():
        site = levels.sites.get(number)
        refine(value, depth=_depth(graph, levels, config, number) if site is None else config.max_depth - site.level)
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
        unused = [
            (idle.get(x, one) + drop) * (not layout_of(x).is_full) for x, drop in zip(operands, drops, strict=True)
        ]
        own, *_ = variances = _variances(recipes, op, config)
        gathered, kept = np.dot(unused, [(each.gathered, each.idle) for each in variances]).tolist()
        added = own.roundings * one + own.switches * switch + gathered
        if (variant := planned_variant(op)) is not None:
            ends = fresh(config, depth_of(op.operands[0])), fresh(config, depth_of(result))
            asked = Request(variant, get_attribute(op, "bound"), get_attribute(op, "slots"), False, ends[1])
            added = (bootstrap_deviation(config, ends[0], asked) * asked.bound) ** 2
        if isinstance(op, logical.OneHot):
            # The simulation reads an index exactly, so the noise of its encryption counts here.
            added += one
        idle[result] = kept + added
        if meaning_of(op) is tensor.PolynomialOp:
            profile = _series_noise(recipes, op)
            at_rest = profile[round(math.acos(recipes[op].rest) / math.pi * (len(profile) - 1))]
            idle[result], added = kept + one * at_rest**2, one
        parts = (added, own.of_operand / scale**2, own.of_result / scale**2)
        set_attribute(op, NOISE, Noise(tuple(map(math.sqrt, drops)), *map(math.sqrt, parts))._asdict())
