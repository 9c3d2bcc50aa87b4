"""A packed program as a problem of placement under given parameters, and the steps from a solution to a `Plan`."""

from collections.abc import Sequence

from ringloom.ckks import CkksConfig
from ringloom.ckks.layout import Layout
from ringloom.compile.analysis.depths import path_depths
from ringloom.compile.analysis.measuring import measure_new_values
from ringloom.compile.analysis.rows import row_axes
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.checks.guard import add_guard
from ringloom.compile.checks.watches import (
    Choices,
    bootstrap_risks,
    choose_watches,
    needs_guard,
    polynomial_risks,
    step_watches,
)
from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.packing.steps import Keys
from ringloom.compile.planning import noise
from ringloom.compile.planning.assignment import write_bootstraps, write_levels, write_noise
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels, assign_levels, depth_without_bootstrapping
from ringloom.compile.planning.plan import Plan
from ringloom.compile.planning.unrolling import has_loops, unroll_to_fill
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import layout_of, returned
from ringloom.pipeline import Compilation, CompileWorkspace


def fork(compilation: Compilation) -> Compilation:
    """A copy to try things on."""
    workspace, materials = CompileWorkspace(compilation.workspace), dict(compilation.material_bindings)
    return Compilation(compilation.program.clone(), workspace, (), materials)


class Problem:
    """It edits the compilation that it is given, whose layouts are for a ring of `slots` slots.

    The guard of its polynomials is part of the problem from the start. That of its bootstraps follows their placement.
    """

    def __init__(self, compilation: Compilation, slots: int) -> None:
        measure_new_values(compilation)
        self.compilation, self.slots, self.request = compilation, slots, records.read(compilation, Request)
        self._model = self.request.cost_model(compilation.workspace)
        self._signature = records.read(compilation, Signature)
        self._bounds = noise.result_bounds(self._signature, self.request)
        block, materials = compilation.program.function().body.block, compilation.material_bindings
        if self.guard is None and needs_guard(block, materials, self.request):
            self._watch(polynomial_risks(block, materials, self.request), steps=True)
        self._read()

    @property
    def guard(self) -> Layout | None:
        """That of the evidence, if there is any."""
        extra = returned(self.compilation.program.function())[len(self._bounds) :]
        return layout_of(extra[0]) if extra else None

    def _watch(self, risks: Sequence[Choices], most: int | None = None, steps: bool = False) -> None:
        compilation, positions, function = self.compilation, self._signature.rows, self.compilation.program.function()
        rows = self._signature.row_count
        axes = row_axes(function, compilation.material_bindings, positions) if rows > 1 else {}
        watches = choose_watches(risks, CalibrationRuns(compilation), axes, rows, most)
        if steps:
            watches += step_watches(function.body.block, axes, rows, self.request.calls)
        add_guard(compilation, watches, axes, rows, len(self._bounds), self.slots)

    def _read(self) -> None:
        program, keys = self.compilation.program, Keys.of(self.slots, self.request.rotations, self._model)
        self.recipes = Recipes(program, self.compilation.material_bindings, keys)
        self.graph = LevelGraph(program.function(), self.recipes, self._bounds, self.request.feedback)
        self.depth = max(path_depths(program.function().body.block, self.recipes.levels).values(), default=0)

    def unrolls_for(self, config: CkksConfig) -> bool:
        return has_loops(self.compilation.program) and (
            config.precision_bits is not None or self.depth <= config.max_depth
        )

    def unroll(self, levels: int | None) -> None:
        """Unrolls the loops that use up levels, until a round fills `levels`, or wholly for None."""
        unroll_to_fill(self.compilation.program, self.recipes.levels, levels)
        self._read()

    def unroll_for(self, config: CkksConfig) -> None:
        if self.unrolls_for(config):
            self.unroll(None if config.precision_bits is None else config.max_depth)

    def copy(self) -> "Problem":
        return Problem(fork(self.compilation), self.slots)

    def costs(self, config: CkksConfig) -> Costs:
        return Costs(config, self.compilation.material_bindings, self._model)

    def solve(self, config: CkksConfig) -> Levels | None:
        arguments = enumerate(self.request.earlier.arguments if self.request.earlier else ())
        return assign_levels(self.graph, self.costs(config), {at: x.depth for at, x in arguments if not x.public})

    def solve_with_guard(self, config: CkksConfig) -> Levels | None:
        """Keeps the bootstraps of a first solution, watches their values, and solves again."""
        levels = self.solve(config)
        if (
            levels is None
            or not self.request.is_guarded
            or not (levels.placement.restored or self.graph.has_bootstraps)
        ):
            return levels
        write_bootstraps(self.graph, levels, config)
        # Beside its squarings, a watch takes one level to scale its value and one to sum it by rows.
        most = max(config.max_depth - noise.lowest_level(config, 1.0) - 2, 1)
        if risks := bootstrap_risks(self.graph.function.body.block):
            self._watch(risks, most)
        self._read()
        return self.solve(config)

    def settle(self, levels: Levels, config: CkksConfig) -> Plan:
        """Writes the solution into the program, after which there is nothing left to solve."""
        program = self.compilation.program
        write_levels(self.graph, levels, config)
        write_noise(program.function(), self.recipes, config)
        return Plan.of(records.without_records(program), used_materials(program, self.compilation.material_bindings))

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
