"""Chooses the ring, the scale and whether to bootstrap: the fastest plan that is secure and meets the tolerance.

Each option is first priced at the scale that the sensitivities call for. Only the cheapest is then simulated
on the samples; if it misses the tolerance, it is priced again with more bits, and competes again.

Each value has a sensitivity: how much its noise moves a result. Together they give the scale at which noise takes a
quarter of its budget. Where that does not fit a ring, up to 4 bits fewer are tried. The model is packed for each ring
that can hold it, from the smallest up, and then for the rings that can bootstrap. A ring twice as large has to be 10%
faster to win. Among plans that bootstrap, it also wins if it is faster at all and has smaller keys.

Without bootstrapping, up to 3 more bits are added where they cost no time. They leave room for a retrained model. The
last modulus has 10 spare bits above the largest result, so that a broken result comes out huge and `decrypt` refuses
it.

Rings that bootstrap take the lowest precision that the sensitivities allow. Then fewer and fewer levels between
bootstraps are tried, since each level given up leaves more room for fast key switching. A plan whose keys pass 8 GB in
memory is taken only if there is no other.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ringloom.ckks import CkksConfig, KeyRequest
from ringloom.ckks.parameters.config import MAX_DEPTH
from ringloom.ckks.parameters.released.bootstrap_levels import BootstrapLevels
from ringloom.ckks.parameters.security import DENSE_LIMITS, SPARSE_LIMITS, modulus_limit
from ringloom.client.interface import Interface
from ringloom.compile.analysis.measuring import measure_new_values
from ringloom.compile.checks.accuracy import Accuracy, Estimates, estimate_accuracy, missed_tolerance, strictness
from ringloom.compile.checks.watches import needs_guard
from ringloom.compile.planning import noise
from ringloom.compile.planning.assignment import Profile, profile_of
from ringloom.compile.planning.costs import least_bootstrap_seconds
from ringloom.compile.planning.forecast import Forecast
from ringloom.compile.planning.levels import Levels, depth_without_bootstrapping
from ringloom.compile.planning.problem import Problem, fork
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects import logical
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.pipeline import Compilation, Pass, Pipeline
from ringloom.support.bits import ceil_log2
from ringloom.support.errors import InputError, PlanningError, SecurityError, StateError
from ringloom.support.progress import announce

# From the least scale that has enough primes around it, to the most that two primes hold.
_SCALE_BITS = range(20, 101)
# The search for a bootstrap's precision starts at the usual one, or at the modest one in a ring that has too few levels
# for that. It goes no lower than the least.
_USUAL_PRECISION_BITS = 16
_MODEST_PRECISION_BITS = 13
_LEAST_PRECISION_BITS = 10
# The share of the tolerance that the errors of all bootstraps are meant to take.
_BOOTSTRAP_AIM = 0.5
# The share that rounding is meant to take. It is small because the sensitivities are crude.
_ROUNDING_AIM = 0.25
# Where that scale does not fit the ring, up to this many bits fewer are tried, and the simulation decides.
_DOUBTFUL_BITS = 4
_DOUBTFUL_PRECISION_BITS = 2
# A scale gets up to this many bits more than it needs, if the plan then takes at most this many times as long.
_SPARE_BITS = 3
_TIME_FOR_SPARE_BITS = 1.02
# The log N of `security=None`.
_TOY_RINGS = range(8, 13)
# Where the search for the levels between two bootstraps starts. A toy ring has no security limit to lower it.
_MOST_LEVELS_BETWEEN_BOOTSTRAPS = 30
_MOST_TOY_LEVELS = 14
# That search ends after this many tries in a row that are no faster.
_PATIENCE = 3
# In a graph of so many vertices, a try takes seconds, so it goes two levels at a time.
_VERTICES_PER_STEP = 250
# Beyond this ring a bootstrap only costs more, so the next is tried only if this one has no plan.
_AMPLE_RING = 16
# Twice the ring takes more memory, keys and encoding, so it is worth it only at this share of the time.
_WORTH_A_RING = 0.9
# A plan whose keys pass this size is taken only for want of another.
_KEY_MEMORY_BYTES = 8e9
# Among plans that bootstrap, each gigabyte of keys past the first few counts as this factor on the time. A server holds
# twice as much to run at full speed, and a client has to send them.
_COST_OF_A_GIGABYTE = 1.1
_FREE_GIGABYTES = 2
# The options that may miss the tolerance before the search gives up. Each costs a simulation.
_ATTEMPTS = 12
_EXPLODED = 2.0**12
# To meet the tolerance at the extremes of the ranges too, a plan may take this many times as long: one ring more.
_WORTH_THE_CORNERS = 3.0
_NO_ROOM = (
    "The given config= or interface= has too few levels or keys for the guard, without which an unusual input can give "
    "a wrong result unnoticed. Build without that option, or pass guard=False to accept this."
)


@dataclass(frozen=True)
class Option:
    """A packed program with parameters under which it has levels."""

    problem: Problem
    config: CkksConfig
    levels: Levels
    profile: Profile
    heavy: bool = False

    @property
    def rank(self) -> tuple[bool, float]:
        return self.heavy, self.levels.placement.seconds / _WORTH_A_RING**self.config.log_n

    @property
    def weight_of_keys(self) -> float:
        return _COST_OF_A_GIGABYTE ** max(self.key_bytes / 1e9 - _FREE_GIGABYTES, 0)

    @cached_property
    def key_bytes(self) -> int:
        return self.keys.memory_bytes(self.config)

    def outdoes(self, other: "Option") -> bool:
        """Whether both bootstrap, and this one is faster with smaller keys."""
        return (
            None not in (self.config.precision_bits, other.config.precision_bits)
            and self.levels.placement.seconds < other.levels.placement.seconds
            and self.key_bytes < other.key_bytes
        )

    @property
    def keys(self) -> KeyRequest:
        costs, placement, keys = self.problem.costs(self.config), self.levels.placement, KeyRequest.of({})
        for number, vertex in enumerate(self.problem.graph.vertices):
            if number in placement.restored or isinstance(vertex.op, logical.Bootstrap):
                keys |= costs.bootstrap_keys(
                    vertex.period, self.config.max_depth - placement.restored.get(number, placement.levels[number])
                )
            if vertex.op is not None:
                depth = self.config.max_depth - placement.levels[number] - vertex.levels
                keys |= costs.planned_keys(self.problem.recipes[vertex.op], depth)
        return keys

    def __str__(self) -> str:
        config = self.config
        how = "bootstrapping" if config.precision_bits else "no bootstrapping"
        keys = ", with keys too large for memory" if self.heavy else ""
        return f"N = 2^{config.log_n}, {config.max_depth} levels of {config.scale_bits} bits, {how}{keys}"


def set_parameters(compilation: Compilation, config: CkksConfig) -> None:
    records.write(compilation, config)
    compilation.workspace[CkksConfig] = config


class Search:
    """`stages` take a tensor program with parameters to the packed one that is priced."""

    def __init__(self, compilation: Compilation, stages: Sequence[Pass]) -> None:
        self._source, self._stages, self._request = compilation, stages, records.read(compilation, Request)
        compilation.workspace.setdefault(Estimates, Estimates())
        measure_new_values(compilation)
        self._forecast, self._strictness = Forecast.of(compilation), strictness(compilation)
        self._signature = records.read(compilation, Signature)
        bounds = noise.result_bounds(self._signature, self._request)
        block = compilation.program.function().body.block
        self._is_guarded = needs_guard(block, compilation.material_bindings, self._request) or self._request.is_guarded
        self._headroom = max(map(noise.headroom_bits, (*bounds, 1.0) if self._is_guarded else bounds))
        self._failure: Exception | None = None
        self._packed: dict[int, tuple[Compilation, Problem]] = {}

    def run(self) -> list[Option]:
        """The chosen option, and then the others that were weighed."""
        fixed = self._request.config
        if fixed is not None:
            return [self._under(fixed)]
        options = list(self._first_options())
        missed: list[tuple[Accuracy, CkksConfig]] = []
        typical: list[Option] = []
        while options and len(missed) < _ATTEMPTS:
            best, *options = sorted(options, key=lambda one: (any(each.outdoes(one) for each in options), one.rank))
            if typical and best.levels.placement.seconds > _WORTH_THE_CORNERS * typical[0].levels.placement.seconds:
                break
            if options and not best.heavy and best.key_bytes > _KEY_MEMORY_BYTES:
                options.append(replace(best, heavy=True))
            elif (accuracy := self._measure(best)) is None:
                continue
            elif accuracy.extreme_share <= 1:
                return [best, *options]
            else:
                if not typical and accuracy.share <= 1 and not self._signature.is_exact:
                    typical = [best, *options]
                missed.append((accuracy, best.config))
                options += filter(None, [self._more_precise(best, accuracy)])
        if typical:
            return typical
        if missed:
            raise missed_tolerance(*min(missed, key=lambda pair: pair[0].share), self._signature.way_to_allow_more)
        raise PlanningError(str(self._failure or self._nothing_fits())) from self._failure

    def _under(self, config: CkksConfig) -> Option:
        """Given parameters, or the keys of a given interface, may have room for the model and none for its guard."""
        option, earlier = self._fit(config), records.attached(self._source, Interface)
        if option is not None and self._is_guarded:
            levels = (trial := option.problem.copy()).solve_with_guard(config)
            option = None if levels is None else replace(option, problem=trial, levels=levels)

        def has_keys(option: Option | None) -> bool:
            return option is not None and (earlier is None or not earlier.keys.lacks(option.keys).depths)

        if self._is_guarded and not has_keys(option):
            records.write(bare := fork(self._source), replace(self._request, guard=False))
            if has_keys(Search(bare, self._stages)._fit(config)):
                raise PlanningError(_NO_ROOM)
        if option is None:
            problem = self._staged(config)
            guard = "" if problem.guard is None else " The guard takes some levels too, unless you pass guard=False."
            raise PlanningError(problem.too_shallow(config) + guard)
        return option

    def _measure(self, option: Option) -> Accuracy | None:
        announce(f"Building: simulating {option}")
        trial = option.problem.copy()
        if (levels := trial.solve_with_guard(option.config)) is None:
            return None
        blame = " or ".join(stage.name for stage in self._stages)
        return estimate_accuracy(trial.compilation, trial.settle(levels, option.config), option.config, blame)

    def _first_options(self) -> Iterator[Option]:
        security, fastest, outweighed = self._request.security, math.inf, math.inf
        toy = min(max(ceil_log2(self._forecast.elements) + 1, _TOY_RINGS.start), _TOY_RINGS[-1])
        for log_n in [toy] if security is None else DENSE_LIMITS[security]:
            if option := self._unless_it_fails(self._leveled, log_n, _DOUBTFUL_BITS):
                yield option
                seconds, earlier = option.levels.placement.seconds, fastest
                fastest, config = min(fastest, seconds), option.config
                if self._forecast.elements <= config.slots:
                    # Bootstraps save limbs at most. From this ring on, one limb is as large as all of this plan's.
                    outweighed = min(outweighed, log_n + math.log2(config.max_depth + 1))
                if seconds > _WORTH_A_RING * earlier or not self._may_gain_from_a_larger_ring(option):
                    break
        if self._request.parties:
            return
        for log_n in [toy] if security is None else SPARSE_LIMITS.get(security, ()):
            least = least_bootstrap_seconds(log_n, self._request.cost_model(self._source.workspace))
            if log_n >= outweighed or fastest < least:
                return
            if option := self._unless_it_fails(self._bootstrapped, log_n, _LEAST_PRECISION_BITS):
                yield option
                if log_n >= _AMPLE_RING:
                    return

    def _unless_it_fails(self, plan: Callable[[int, int, int], Option | None], log_n: int, limit: int) -> Option | None:
        """One ring may be unable to hold a map or a scale that another can."""
        try:
            return plan(log_n, self._bits(log_n), limit)
        except (PlanningError, StateError) as error:
            self._failure = error
            return None

    def _may_gain_from_a_larger_ring(self, option: Option) -> bool:
        """Twice the ring costs twice as much, unless it halves the ciphertexts or the digits of a key."""
        config = option.config
        return self._forecast.elements > config.slots // 2 or len(config.switching(0).digits) > 3

    def _bits(self, log_n: int) -> int:
        share = self._forecast.sensitivity * self._strictness * noise.TAIL * noise.rounding_deviation(log_n)
        # A scale near N has too few primes around it, and leaves a polynomial no precision.
        least = max(_SCALE_BITS.start, log_n + 10)
        return min(max(math.ceil(math.log2(max(share / _ROUNDING_AIM, 1))), least), _SCALE_BITS[-1])

    def _pack(self, log_n: int) -> Problem:
        """After the first stage, which may depend on the ring alone."""
        if log_n not in self._packed:
            announce(f"Building: packing for N = 2^{log_n}")
            trial = fork(self._source)
            set_parameters(trial, CkksConfig(log_n, 0, _SCALE_BITS.start + 20, None))
            packed = Pipeline(tuple(self._stages[:1])).run(trial)
            self._packed[log_n] = packed, Problem(fork(packed), 1 << log_n - 1)
        return self._packed[log_n][1]

    def _staged(self, config: CkksConfig) -> Problem:
        problem = self._pack(config.log_n)
        if len(self._stages) < 2:
            return problem
        set_parameters(trial := fork(self._packed[config.log_n][0]), config)
        return Problem(Pipeline(tuple(self._stages[1:])).run(trial), config.slots)

    def _leveled(self, log_n: int, bits: int, fewer: int = 0) -> Option | None:
        """Without bootstrapping, at the largest scale up to `bits` that fits."""
        least, limit = max(bits - fewer, _SCALE_BITS.start), modulus_limit(log_n, self._request.security)
        if self._forecast.depth > MAX_DEPTH or (self._forecast.depth + 2) * least + self._headroom > limit:
            return None
        problem = self._pack(log_n)
        if (depth := depth_without_bootstrapping(problem.graph)) is None:
            if problem.depth > MAX_DEPTH:
                return None
            problem = problem.copy()
            problem.unroll(None)
            depth = depth_without_bootstrapping(problem.graph)
        if depth is None or depth > MAX_DEPTH:
            return None
        security, parties = self._request.security, self._request.parties
        # Wider scales come last: they serve where the ring has too few primes of the narrower ones.
        for each in (*range(bits, least - 1, -1), *range(bits + 1, min(bits + 8, _SCALE_BITS.stop))):
            try:
                config = CkksConfig(log_n, depth, each, security, first_bits=each + self._headroom, parties=parties)
            except (SecurityError, InputError):
                continue
            return self._widened(option) if (option := self._fit(config)) else None
        return None

    def _widened(self, option: Option) -> Option:
        """With more bits where they come free. They leave room for a retrained model behind the same interface."""
        config, limit = option.config, _TIME_FOR_SPARE_BITS * option.levels.placement.seconds
        for bits in range(config.scale_bits + _SPARE_BITS, config.scale_bits, -1):
            with suppress(SecurityError, InputError):
                wider = self._fit(replace(config, scale_bits=bits, first_bits=bits + self._headroom))
                if wider is not None and wider.levels.placement.seconds <= limit:
                    return wider
        return option

    def _bootstrapped(
        self, log_n: int, bits: int, least_precision: int, most: int = _MOST_LEVELS_BETWEEN_BOOTSTRAPS
    ) -> Option | None:
        """At the lowest precision that the sensitivities allow, with the number of levels that is fastest."""
        found = self._probe(log_n, bits, max(least_precision, _USUAL_PRECISION_BITS), most)
        if found is None and least_precision < _USUAL_PRECISION_BITS:
            found = self._probe(log_n, bits, max(least_precision, _MODEST_PRECISION_BITS), most)
        if found is None:
            return None
        probe, needed = found[0], max(found[1], least_precision)
        # Past some precision, each level of a bootstrap takes two primes. Just past it, the simulation decides.
        nearby = range(needed, max(needed - _DOUBTFUL_PRECISION_BITS, least_precision) - 1, -1)
        narrow = (each for each in nearby if BootstrapLevels(log_n, each, bits).reduction_bits <= MAX_PRIME_BITS)
        precision = next(narrow, needed)
        # Only with levels as wide as its own can a bootstrap that restores fewer of them start lower.
        own_bits = BootstrapLevels(log_n, precision, bits).reduction_bits
        widths = [bits, own_bits] if bits < own_bits <= MAX_PRIME_BITS else [bits]
        limit = 2.0 ** (needed - precision)
        options = [option for width in widths for option in self._by_depth(log_n, width, precision, most, limit)]
        return min([probe, *options], key=lambda option: option.rank[1] * option.weight_of_keys)

    def _probe(self, log_n: int, bits: int, precision: int, most: int) -> tuple[Option, int] | None:
        """A plan that is precise enough, from `precision` up, and the precision that it turns out to need."""
        while config := self._bootstrap_config(log_n, bits, precision, most):
            probe = self._fit(config)
            excess = 2 if probe is None else math.ceil(math.log2(self._bootstrap_share(probe) / _BOOTSTRAP_AIM))
            if probe is not None and excess <= 0:
                return probe, precision + excess
            precision += excess
        return None

    def _by_depth(self, log_n: int, bits: int, precision: int, most: int, limit: float) -> Iterator[Option]:
        """Fewer levels leave more room for P, which makes all else faster, until more bootstraps outweigh that."""
        fastest, patience = math.inf, _PATIENCE
        while patience and (config := self._bootstrap_config(log_n, bits, precision, most)):
            if (option := self._fit(config)) is None or self._bootstrap_share(option) >= limit:
                return
            yield option
            placement = option.levels.placement
            patience, fastest = (
                _PATIENCE if placement.seconds < fastest else patience - 1,
                min(fastest, placement.seconds),
            )
            step = 1 + len(placement.levels) // _VERTICES_PER_STEP
            most = min(config.max_depth - min(step, 2), max((*placement.levels, *placement.restored.values())))

    def _bootstrap_share(self, option: Option) -> float:
        return max(option.profile.bootstrap_share * self._strictness, 2.0**-30)

    def _bootstrap_config(self, log_n: int, bits: int, precision: int, most: int) -> CkksConfig | None:
        """With as many levels as fit, up to `most`."""
        security = self._request.security
        most = min(most, _MOST_TOY_LEVELS) if security is None else most
        for depth in range(most, max(self._forecast.deepest_operation, 1) - 1, -1):
            with suppress(SecurityError, InputError):
                return CkksConfig.for_bootstrapping(log_n, precision, security, scale_bits=bits, max_depth=depth)
        return None

    def _fit(self, config: CkksConfig) -> Option | None:
        """Under given parameters, with the loops that use up levels unrolled as far as those allow."""
        announce()
        problem = self._staged(config)
        if problem.unrolls_for(config):
            problem = problem.copy()
            problem.unroll_for(config)
        levels = problem.solve(config)
        return None if levels is None else Option(problem, config, levels, profile_of(problem.graph, levels, config))

    def _more_precise(self, option: Option, accuracy: Accuracy) -> Option | None:
        config, profile, share = option.config, option.profile, accuracy.missed_share
        # Noise that sends a polynomial out of its interval may be only a little too large.
        more = math.ceil(math.log2(share) + 0.5) if share < _EXPLODED else 2 if config.precision_bits else 12
        bits = min(config.scale_bits + more, _SCALE_BITS[-1])
        if config.precision_bits is None:
            better = self._leveled(config.log_n, bits, min(more - 1, 1)) if bits > config.scale_bits else None
            larger = config.log_n + 1 in DENSE_LIMITS.get(self._request.security or 0, ())
            return better or (self._leveled(config.log_n + 1, min(bits + 1, _SCALE_BITS[-1])) if larger else None)
        # The forecast says which source of noise is the larger. The simulation says where the error has grown.
        rounding, restoring = profile.rounding_share, profile.bootstrap_share
        is_rounding = rounding > 2 * restoring or (not accuracy.blames_a_bootstrap and rounding > restoring / 4)
        precision = config.precision_bits + (0 if is_rounding else more)
        if config.scale_bits <= MAX_PRIME_BITS and rounding < restoring / 2:
            # A wider scale would take two primes for each level, and rounding is not what is too large.
            bits = min(bits, MAX_PRIME_BITS)
            precision = config.precision_bits + more
        return self._bootstrapped(config.log_n, bits, precision, config.max_depth + 2)

    def _nothing_fits(self) -> str:
        forecast, security = self._forecast, self._request.security
        need = f"a depth of at least {forecast.depth}" + (" in each step" if self._request.feedback else "")
        if self._request.parties:
            return (
                f"The model needs {need}, at about {self._bits(16)} bits a level. No ring has room for that without a "
                "bootstrap, and several parties cannot make the keys of one. Use fewer layers or smoother activations, "
                "or let the parties decrypt between the steps."
            )
        reason = (
            "bootstrapping is not precise enough for this tolerance" + " and noise flooding" * self._request.shareable
            if security is None or security in SPARSE_LIMITS
            else f"bootstrapping has no parameters at {security}-bit security"
        )
        return (
            f"The model needs {need}, at about {self._bits(16)} bits a level. No ring has room for that, and {reason}. "
            f"{self._signature.way_to_allow_more} Or use fewer layers or smoother activations, or security=128."
        )
