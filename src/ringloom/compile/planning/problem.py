"""A packed program as a problem of placement under given parameters, and the steps from its levels to a `Solution`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig, KeyRequest
from ringloom.ckks.layout import Layout
from ringloom.client.interface import Interface
from ringloom.compile.analysis.depths import path_depths
from ringloom.compile.analysis.measuring import heed_samples, measure_new_values
from ringloom.compile.analysis.rows import row_axes
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.checks.guard import add_guard, sums_by_rows
from ringloom.compile.checks.watches import (
    Watch,
    choose_watches,
    exposures_of,
    fold_radius,
    needs_guard,
    polynomial_risks,
    step_watches,
)
from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.packing.steps import Keys
from ringloom.compile.planning import noise
from ringloom.compile.planning.assignment import (
    Profile,
    idle_sensitivities,
    profile_of,
    write_levels,
    write_noise,
    write_sites,
)
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels, LevelSearch, depth_without_bootstrapping
from ringloom.compile.planning.needs import is_restorable, need_of
from ringloom.compile.planning.plan import Plan
from ringloom.compile.planning.sharing import share_sites
from ringloom.compile.planning.siblings import share_baby_steps
from ringloom.compile.planning.sites import Menu, Need, Site
from ringloom.compile.planning.unrolling import has_loops, unroll_to_fill
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import layout_of, returned
from ringloom.ir import set_attribute
from ringloom.pipeline import Compilation, CompileWorkspace

# At first, noise that meets the aim is priced at this share of a call's time. That is what one more bit would cost.
_PRICE_OF_THE_AIM = 0.03
# The price then changes so many times, by up to this factor, until the noise is just under the aim or stops following.
_PRICES = 4
_DEARER = 8
_NEAR_THE_AIM = 0.8
# Keeps a ratio of sensitivities finite.
_TINY = 2.0**-100


@dataclass(frozen=True)
class Aim:
    """A record of the program: the share of the tolerance that, by the sensitivities, its bootstraps may take.

    The default is low, as it serves the bootstraps of a pass that the search has not seen, and so not simulated.
    The sensitivities also hold for the typical `samples`, on which the noise of an earlier plan did most harm.
    """

    share: float = 0.1
    samples: tuple[int, ...] = ()


@dataclass(frozen=True)
class Solution:
    """A problem whose program has its depths, bootstraps, guard and noise, and so nothing left to solve."""

    problem: "Problem"
    plan: Plan
    profile: Profile


def fork(compilation: Compilation) -> Compilation:
    """A copy to try things on."""
    workspace, materials = CompileWorkspace(compilation.workspace), dict(compilation.material_bindings)
    return Compilation(compilation.program.clone(), workspace, (), materials)


class Problem:
    """It edits the compilation that it is given, whose layouts are for a ring of `slots` slots.

    The guard of its polynomials is part of the problem from the start. That of a bootstrap is part of its site.
    """

    def __init__(self, compilation: Compilation, slots: int) -> None:
        measure_new_values(compilation)
        self.compilation, self.slots, self.request = compilation, slots, records.read(compilation, Request)
        self._model = self.request.cost_model(compilation.workspace)
        self._keys = Keys.of(slots, self.request.rotations, self._model, self.request.conjugates)
        self._heeding: dict[tuple[int, ...], Problem] = {}
        self._signature = records.read(compilation, Signature)
        self._bounds = noise.result_bounds(self._signature, self.request)
        block, materials = compilation.program.function().body.block, compilation.material_bindings
        if self.guard is None and needs_guard(block, materials, self.request):
            axes, rows = self._axes(), self._signature.row_count
            risks = polynomial_risks(block, materials, self.request)
            watches = choose_watches(risks, CalibrationRuns(compilation), axes, rows)
            self._watch(watches + step_watches(block, axes, rows, self.request.calls))
        self._read()

    @property
    def guard(self) -> Layout | None:
        """That of the evidence, if there is any."""
        extra = returned(self.compilation.program.function())[len(self._bounds) :]
        return layout_of(extra[0]) if extra else None

    def _axes(self) -> dict[SSAValue, int]:
        function, materials = self.compilation.program.function(), self.compilation.material_bindings
        return row_axes(function, materials, self._signature.rows) if self._signature.row_count > 1 else {}

    def _watch(self, watches: Sequence[Watch]) -> None:
        add_guard(self.compilation, watches, self._axes(), self._signature.row_count, len(self._bounds), self.slots)

    def _read(self) -> None:
        program = self.compilation.program
        self.recipes = Recipes(program, self.compilation.material_bindings, self._keys)
        self.graph = LevelGraph(program.function(), self.recipes, self._bounds, self.request.feedback)
        self._needs: dict[int, Need] = {}
        self.depth = max(path_depths(program.function().body.block, self.recipes.levels).values(), default=0)

    def _find_needs(self, config: CkksConfig) -> dict[int, Need]:
        """By the number of each vertex that may be bootstrapped. They are the same under every configuration."""
        vertices = {number: vertex for number, vertex in enumerate(self.graph.vertices) if is_restorable(vertex)}
        values = [value for vertex in vertices.values() for value in vertex.values]
        # The sites share the evidence. There is hardly one for every fourth level.
        axes, rows = self._axes(), self._signature.row_count
        exposures = exposures_of(values, CalibrationRuns(self.compilation), axes, rows, 1 + self.depth // 4)
        trial = replace(self.compilation, material_bindings=dict(self.compilation.material_bindings))
        recipes = Recipes(None, trial.material_bindings, self._keys)
        for value, op in sums_by_rows(
            trial, [x for x in values if exposures[x].crowds], axes, rows, self.slots
        ).items():
            exposures[value] = exposures[value]._replace(overhead=exposures[value].overhead + recipes.levels(op))
        idle, materials = (
            idle_sensitivities(self.graph.function, self.recipes, config),
            self.compilation.material_bindings,
        )
        return {at: need_of(vertex, exposures, idle, materials) for at, vertex in vertices.items()}

    def heeding(self, samples: tuple[int, ...]) -> "Problem":
        if samples and samples not in self._heeding:
            heed_samples(compilation := fork(self.compilation), samples)
            self._heeding[samples] = Problem(compilation, self.slots)
        return self._heeding.get(samples, self)

    def unrolled(self, levels: int | None) -> "Problem":
        """With the loops that use up levels unrolled, until a round fills `levels`, or wholly for None."""
        if not has_loops(self.compilation.program):
            return self
        problem = self._copy()
        unroll_to_fill(problem.compilation.program, problem.recipes.levels, levels)
        problem._read()
        return problem

    def unrolled_for(self, config: CkksConfig) -> "Problem":
        if config.precision_bits is None:
            return self.unrolled(None) if self.depth <= config.max_depth else self
        # Slots-to-coefficients usually has three stages, on the model's levels where it lacks its own.
        return self.unrolled(max(config.depths[-1] - 3, 1))

    def _copy(self) -> "Problem":
        return Problem(fork(self.compilation), self.slots)

    def costs(self, config: CkksConfig) -> Costs:
        return Costs(config, self.compilation.material_bindings, self._model)

    def _search(self, costs: Costs) -> LevelSearch:
        arguments = enumerate(self.request.earlier.arguments if self.request.earlier else ())
        return LevelSearch(self.graph, costs, {at: x.depth for at, x in arguments if not x.public})

    @property
    def _earlier_keys(self) -> KeyRequest | None:
        earlier = records.attached(self.compilation, Interface)
        return None if earlier is None else earlier.keys

    def _menu(self, costs: Costs) -> Menu:
        return Menu(costs, self._earlier_keys)

    def place(self, costs: Costs, aim: Aim) -> Levels | None:
        """The fastest levels found whose bootstraps meet the aim, or else those that come nearest."""
        search = self._search(costs)
        if costs.config.precision_bits is None:
            return None if self.graph.has_bootstraps else search.best({})
        menu, self._needs = self._menu(costs), self._needs or self._find_needs(costs.config)
        offers = {number: menu.offer(need) for number, need in self._needs.items()}
        seconds = search.typical_seconds + self.depth / max(costs.config.max_depth, 1) * costs.typical_bootstrap
        found: list[Levels] = []
        price = _PRICE_OF_THE_AIM * seconds / aim.share**2
        for _ in range(_PRICES):
            if (levels := search.best({number: offer.rows(price) for number, offer in offers.items()})) is None:
                break
            sites = {number: offers[number].site(*ends, price) for number, ends in search.sites(levels).items()}
            found.append(replace(levels, sites={at: site for at, site in sites.items() if site}, price=price))
            *before, part = (each.share / aim.share for each in found)
            if not part or _NEAR_THE_AIM <= part <= 1 or (before and math.isclose(part, before[-1], rel_tol=0.1)):
                break
            # Each bit of precision costs about the same time, so the square of a share falls as its price rises.
            price *= min(max((min(part, _DEARER) / _NEAR_THE_AIM) ** 2, 1 / _DEARER), _DEARER)
        return min(found, key=lambda each: (max(each.share, aim.share), each.price), default=None)

    def share_of(self, levels: Levels, config: CkksConfig) -> float:
        """Roughly, that of all the noise of levels that were placed under other sensitivities."""
        needs = self._needs = self._needs or self._find_needs(config)
        sites = {
            at: site._replace(share=site.share * (needs[at].sensitivity + _TINY) / (site.need.sensitivity + _TINY))
            for at, site in levels.sites.items()
        }
        return profile_of(self.graph, replace(levels, sites=sites), config).share + _TINY

    def solve(self, config: CkksConfig, aim: Aim, levels: Levels | None = None) -> Solution | None:
        """From the `levels` that `place` gave, if they are at hand. This problem stays as it is."""
        levels = levels or self.place(self.costs(config), aim)
        return None if levels is None else self._copy()._settle(levels, config)

    def _settle(self, first: Levels, config: CkksConfig) -> Solution | None:
        """Writes the sites and their watches into the program, and gives the guard's new operations their levels."""
        program, costs = self.compilation.program, self.costs(config)
        first = replace(first, carried=dict(zip(self.graph.carries, first.carried.values(), strict=True)))
        levels: Levels | None = first
        sites = write_sites(self.graph, first, config)
        is_stacked = share_baby_steps(self.compilation, self.graph, first, costs, self._earlier_keys)
        if sites:
            share_sites(sites, menu := self._menu(costs), first.price)
            if watches := [watch for op, site in sites.items() for watch in _state(op, site, menu.watch_levels)]:
                self._watch(watches)
        if first.sites or is_stacked:
            self._read()
            placed = {self.graph.vertex_of[op.results[0]]: site for op, site in sites.items()}
            levels = self._search(costs).best(
                {at: {site.floor: [0.0] * (site.level + 1)} for at, site in placed.items()}
            )
            levels = levels and replace(levels, sites=placed)
        if levels is None:
            return None
        profile = profile_of(self.graph, levels, config)
        write_levels(self.graph, levels, config)
        write_noise(program.function(), self.recipes, config)
        materials = used_materials(program, self.compilation.material_bindings)
        return Solution(self, Plan.of(records.without_records(program), materials), profile)

    def too_shallow(self, config: CkksConfig) -> str:
        if self.request.earlier is not None:
            return (
                f"The model needs a depth of {self.depth}, and the inputs of this interface do not have the levels for "
                "it. Build without interface= and make new keys, or allow more error with tolerance=."
            )
        if config.precision_bits is not None:
            return (
                f"{config} cannot run this model: a polynomial needs more levels than lie between two bootstraps, or a "
                "bootstrap's error would pass the tolerance. Raise max_depth or precision_bits, or leave config= out."
            )
        if config.parties:
            return (
                f"The model needs a depth of {self.depth}, and {noise.SPARE_BITS} spare bits above its results. "
                f"{config} does not have that without a bootstrap, and several parties cannot make the keys of one. "
                "Raise max_depth or first_bits, or leave config= out."
            )
        if self.graph.has_bootstraps:
            return f"The program has bootstraps, and {config} cannot run them. Use CkksConfig.for_bootstrapping()."
        loops = " in each step, without end" if depth_without_bootstrapping(self.graph) is None else ""
        return (
            f"The model needs a depth of {self.depth}{loops}, and {noise.SPARE_BITS} spare bits above its results; "
            f"{config} does not have that. Raise max_depth or first_bits, use CkksConfig.for_bootstrapping(), or leave "
            "config= out."
        )


def _state(op: Operation, site: Site, levels: int) -> Iterator[Watch]:
    """Writes a site into its operation's attributes, and gives the watches that it needs."""
    need = site.need
    for name, field in {**asdict(site.variant), "bound": need.bound, "slots": need.period}.items():
        set_attribute(op, name, field)
    (exposure,) = need.exposures
    limit, squarings = exposure.after(levels)
    if squarings:
        yield Watch(op.results[0], 0.0, limit, squarings)
    if exposure.reach > (radius := float(fold_radius(need.bound, site.variant.ratio, limit))):
        yield Watch(op.operands[0], 0.0, radius, exposure.fold_squarings(site.watch_levels))
