"""Chooses the ring, the chain and the bootstraps: the plan of least `objective` that is secure and meets the tolerance.

Each option is first priced at the widths that the sensitivities call for. Only the cheapest is then simulated on the
samples. If it misses the tolerance, it is priced again with as many more bits as it missed by, and competes again.

Each value has a sensitivity: how much its noise moves a result. Together they give the scale at which noise takes a
quarter of its budget. Where that does not fit a ring, up to 4 bits fewer are tried. The model is packed for each ring
that can hold it, from the smallest up, and then for the rings that can bootstrap.

Without bootstrapping, up to 3 more bits are added where they cost no time. They leave room for a retrained model. The
last modulus has 10 spare bits above the largest result, so that a broken result comes out huge and `decrypt` refuses
it.

A ring that bootstraps starts with as many levels as fit, and tries fewer and fewer, since each level given up leaves
more room for fast key switching. The best of all then tries the chains next to its own, until none is cheaper. Last,
the digits of a key are chosen for the depths at which the plan switches keys.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from ringloom.ckks import CkksConfig
from ringloom.ckks.parameters.config import MAX_DEPTH
from ringloom.ckks.parameters.security import DENSE_LIMITS, SPARSE_LIMITS, modulus_limit
from ringloom.client.interface import Interface
from ringloom.compile.analysis.measuring import measure_new_values
from ringloom.compile.checks.accuracy import estimate_accuracy, missed_tolerance, strictness
from ringloom.compile.checks.watches import needs_guard
from ringloom.compile.packing.pack import Packing
from ringloom.compile.planning import noise
from ringloom.compile.planning.assignment import profile_of
from ringloom.compile.planning.chains import Shape
from ringloom.compile.planning.choice import Choice, Source
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.forecast import Forecast
from ringloom.compile.planning.levels import Levels, depth_without_bootstrapping
from ringloom.compile.planning.objective import Price, price_of
from ringloom.compile.planning.problem import Aim, Problem, fork
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.pipeline import Compilation, Pass, Pipeline
from ringloom.support.bits import ceil_log2
from ringloom.support.errors import InputError, PlanningError, SecurityError, StateError
from ringloom.support.progress import announce

# From the least scale that has enough primes around it, to the most that two primes hold.
_SCALE_BITS = range(20, 101)
# The share of the tolerance that rounding is meant to take. It is small because the sensitivities are crude.
_ROUNDING_AIM = 0.25
# The share that all bootstraps together are meant to take.
_BOOTSTRAP_AIM = 0.6
# A placement's share jumps by this factor between like chains, and one more bit can cost a small ring a seventh.
_NEAR_ENOUGH = 1.1
# Where there are any, rounding takes this part of their aim, by the profile of the packed program.
_ROUNDING_BESIDE_BOOTSTRAPS = 0.8
# A scale has so many bits more than N at least. One nearer has too few primes around it, and no precision.
_LEAST_BITS = 10
# Where that scale does not fit the ring, up to this many bits fewer are tried, and the simulation decides.
_DOUBTFUL_BITS = 4
# A scale gets up to this many bits more than it needs, if the plan then takes at most this many times as long.
_SPARE_BITS = 3
_TIME_FOR_SPARE_BITS = 1.02
# The log N of `security=None`.
_TOY_RINGS = range(8, 13)
# Where the search for the levels between two bootstraps starts. A toy ring has no security limit to lower it.
_MOST_LEVELS = 32
_MOST_TOY_LEVELS = 16
# That search goes down by one level, and by one more for so many. It ends after two tries that are no cheaper.
_LEVELS_FOR_A_STEP = 8
_PATIENCE = 2
# The chains next to a chain, as a step in one field of its shape. One is taken at this share of the price.
_STEPS = (
    ("sine_bits", -1),
    ("levels", -1),
    ("levels", 1),
    ("stages", -1),
    ("stages", 1),
    ("sine_bits", 3),
    ("sine_bits", 1),
    ("scale_bits", 3),
)
_WORTH_A_CHANGE = 0.99
# A bootstrap magnifies roundings, so its widest level starts this many bits above the scale.
_SINE_BITS = 10
_LITTLE_GAIN = 0.85
# A plan of no more levels than a bootstrap's own gains nothing from one.
_BOOTSTRAP_LEVELS = 8
# Beyond this ring a bootstrap only costs more, so the next is tried only if this one has no plan.
_AMPLE_RING = 16
# A smaller ring has too few levels between two bootstraps to gain on tensors that fill so many of its ciphertexts.
_MANY_CIPHERTEXTS = 8
# No larger ring gains on one that holds each tensor in one ciphertext, unless the keys of that have more digits.
_MANY_DIGITS = 9
# The options that may miss the tolerance before the search gives up. Each costs a simulation.
_ATTEMPTS = 12
# Noise that sends a polynomial out of its interval misses by more than this, and may still be only a little too large.
_EXPLODED = 2.0**12
# To meet the tolerance at the extremes of the ranges too, a plan may take this many times as long: one ring more.
_WORTH_THE_CORNERS = 3.0
_NO_ROOM = (
    "The given config= or interface= has too few levels or keys for the guard, without which an unusual input can give "
    "a wrong result unnoticed. Build without that option, or pass guard=False to accept this."
)


@dataclass(frozen=True)
class Option:
    """A packed program with parameters under which it has levels. `shape` is that of a chain that bootstraps."""

    problem: Problem
    config: CkksConfig
    aim: Aim
    levels: Levels
    price: Price
    shape: Shape | None = None

    @property
    def meets_aim(self) -> bool:
        return self.levels.share <= _NEAR_ENOUGH * self.aim.share

    def __str__(self) -> str:
        config = self.config
        how = "bootstrapping" if config.precision_bits else "no bootstrapping"
        return f"N = 2^{config.log_n}, {config.max_depth} levels of {config.scale_bits} bits, {how}"


def _total(option: Option) -> float:
    return option.price.total


def set_parameters(compilation: Compilation, config: CkksConfig) -> None:
    records.write(compilation, config)
    compilation.workspace[CkksConfig] = config


class Search:
    """`stages` take a tensor program with parameters to the packed one that is priced."""

    def __init__(self, compilation: Compilation, stages: Sequence[Pass]) -> None:
        self._source, self._stages, self._request = compilation, stages, records.read(compilation, Request)
        measure_new_values(compilation)
        self._forecast, self._strictness = Forecast.of(compilation), strictness(compilation)
        self._signature = records.read(compilation, Signature)
        bounds = noise.result_bounds(self._signature, self._request)
        block = compilation.program.function().body.block
        self._is_guarded = needs_guard(block, compilation.material_bindings, self._request) or self._request.is_guarded
        self._headroom = max(map(noise.headroom_bits, (*bounds, 1.0) if self._is_guarded else bounds))
        self._aim = Aim(_BOOTSTRAP_AIM / self._strictness)
        self._failure: Exception | None = None
        self._packed: dict[int, tuple[Compilation, Problem]] = {}
        self._shapes: dict[tuple[Shape, Aim], Option | None] = {}

    def run(self) -> tuple[Choice, list[Option]]:
        """The plan, and the options that were weighed, its own first."""
        fixed = self._request.config
        options = list(self._first_options()) if fixed is None else [self._under(fixed)]
        missed: list[Choice] = []
        typical: tuple[Choice, list[Option]] | None = None
        while options and len(missed) < _ATTEMPTS:
            best, *options = sorted(options, key=_total)
            if typical and best.price.seconds > _WORTH_THE_CORNERS * typical[1][0].price.seconds:
                break
            if (choice := self._measured(best := self._refined(best) if fixed is None else best)) is None:
                continue
            if choice.accuracy.extreme_share <= 1:
                return choice, [best, *options]
            if not typical and choice.accuracy.share <= 1 and not self._signature.is_exact:
                typical = choice, [best, *options]
            missed.append(choice)
            with self._noting_failure():
                options += filter(None, [self._more_precise(best, choice, len(missed))])
        if typical:
            return typical
        if not missed:
            raise PlanningError(str(self._failure or self._nothing_fits())) from self._failure
        nearest = min(missed, key=lambda choice: choice.accuracy.share)
        advice = self._signature.way_to_allow_more
        if fixed is not None:
            way = (
                "build without interface= and make new keys"
                if self._request.earlier
                else "use a larger scale in config="
            )
            advice += f" Or {way}."
        raise missed_tolerance(nearest.accuracy, nearest.config, advice)

    def _under(self, config: CkksConfig) -> Option:
        """Given parameters, or the keys of a given interface, may have room for the model and none for its guard."""
        option, earlier = self._fit(config, self._aim), records.attached(self._source, Interface)

        def has_keys(option: Option | None) -> bool:
            return option is not None and (earlier is None or earlier.keys.covers(option.price.keys))

        if self._is_guarded and not has_keys(option):
            records.write(bare := fork(self._source), replace(self._request, guard=False))
            if has_keys(Search(bare, self._stages)._fit(config, self._aim)):
                raise PlanningError(_NO_ROOM)
        if option is None:
            problem = self._staged(config)[1]
            guard = "" if problem.guard is None else " The guard takes some levels too, unless you pass guard=False."
            raise PlanningError(problem.too_shallow(config) + guard)
        self._failure = PlanningError(_NO_ROOM)
        return option

    def _measured(self, option: Option) -> Choice | None:
        announce(f"Building: simulating {option}")
        if (solution := option.problem.solve(option.config, option.aim, option.levels)) is None:
            return None
        blame = " or ".join(stage.name for stage in self._stages)
        accuracy = estimate_accuracy(solution.problem.compilation, solution.plan, option.config, blame)
        packed = self._staged(option.config)[0]
        return Choice(
            option.config,
            option.aim if option.levels.sites else Aim(),
            Source.of(packed, self._source),
            packed.workspace.get(Packing),
            solution,
            accuracy,
        )

    def _first_options(self) -> Iterator[Option]:
        security, fastest, outweighed = self._request.security, math.inf, math.inf
        may_bootstrap = not self._request.parties and (security is None or security in SPARSE_LIMITS)
        toy = min(max(ceil_log2(self._forecast.elements) + 1, _TOY_RINGS.start), _TOY_RINGS[-1])
        for log_n in [toy] if security is None else DENSE_LIMITS[security]:
            if log_n > _AMPLE_RING and fastest == math.inf and may_bootstrap:
                break
            with self._noting_failure():
                if option := self._leveled(log_n, self._bits(log_n), _DOUBTFUL_BITS):
                    yield option
                    earlier, fastest, config = fastest, min(fastest, _total(option)), option.config
                    if config.max_depth <= _BOOTSTRAP_LEVELS:
                        outweighed = 0
                    elif self._forecast.elements <= config.slots:
                        # Bootstraps save limbs at most. From this ring on, one limb is as large as all of this plan's.
                        outweighed = min(outweighed, log_n + math.log2(config.max_depth + 1))
                    if _total(option) > earlier or not self._may_gain_from_a_larger_ring(option):
                        break
        for log_n in () if not may_bootstrap else [toy] if security is None else SPARSE_LIMITS[security]:
            if log_n >= outweighed or fastest < self._least_bootstrap(log_n):
                return
            if security and log_n < _AMPLE_RING and self._forecast.deep_elements > _MANY_CIPHERTEXTS << log_n - 1:
                continue
            with self._noting_failure():
                if log_n > _AMPLE_RING and fastest == math.inf and (option := self._in_the_largest_ring()):
                    yield option
                scale = self._bits(log_n)
                # Passes from outside place bootstraps by `max_depth`, which then has to leave a bootstrap its own.
                own_levels, sine = 3 if self._stages[1:] else 1, max(min(scale + _SINE_BITS, MAX_PRIME_BITS), scale)
                most = _MOST_TOY_LEVELS if security is None else _MOST_LEVELS
                if option := self._by_levels(Shape(log_n, most, scale, sine, own_levels=own_levels), self._aim):
                    yield option
                    is_roomy = len(option.config.chain.digits) <= _MANY_DIGITS
                    if log_n >= _AMPLE_RING or (is_roomy and self._forecast.elements <= option.config.slots):
                        return

    def _in_the_largest_ring(self) -> Option | None:
        """Without bootstrapping. A model that is too deep for all other rings takes it only if bootstraps fail."""
        log_n = _AMPLE_RING + 1
        return self._leveled(log_n, self._bits(log_n), _DOUBTFUL_BITS) if self._request.security else None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """One ring may be unable to hold a map or a scale that another can."""
        try:
            yield
        except (PlanningError, StateError) as error:
            self._failure = error

    def _least_bootstrap(self, log_n: int) -> float:
        """The seconds of one on the shortest chain."""
        config = Shape(log_n, 2, log_n + 15, log_n + 25).config(None)
        assert config is not None
        return Costs(config, {}, self._request.cost_model(self._source.workspace)).typical_bootstrap

    def _may_gain_from_a_larger_ring(self, option: Option) -> bool:
        """Twice the ring costs twice as much, unless it halves the ciphertexts or the digits of a key."""
        config = option.config
        return self._forecast.elements > config.slots // 2 or len(config.switching(0).digits) > 3

    def _bits(self, log_n: int) -> int:
        share = self._forecast.sensitivity * self._strictness * noise.TAIL * noise.rounding_deviation(log_n)
        least = max(_SCALE_BITS.start, log_n + _LEAST_BITS)
        return min(max(math.ceil(math.log2(max(share / _ROUNDING_AIM, 1))), least), _SCALE_BITS[-1])

    def _pack(self, log_n: int) -> tuple[Compilation, Problem]:
        """After the first stage, which may depend on the ring alone."""
        if log_n not in self._packed:
            announce(f"Building: packing for N = 2^{log_n}")
            set_parameters(trial := fork(self._source), CkksConfig(log_n, 0, _SCALE_BITS.start + 20, None))
            packed = Pipeline(tuple(self._stages[:1])).run(trial)
            self._packed[log_n] = packed, Problem(fork(packed), 1 << log_n - 1)
        return self._packed[log_n]

    def _staged(self, config: CkksConfig) -> tuple[Compilation, Problem]:
        packed, problem = self._pack(config.log_n)
        if not self._stages[1:]:
            return packed, problem
        set_parameters(trial := fork(packed), config)
        staged = Pipeline(tuple(self._stages[1:])).run(trial)
        return staged, Problem(fork(staged), config.slots)

    def _fit(self, config: CkksConfig, aim: Aim, shape: Shape | None = None) -> Option | None:
        """Under given parameters, with the loops that use up levels unrolled as far as those allow."""
        announce()
        problem = self._staged(config)[1].heeding(aim.samples).unrolled_for(config)
        levels = problem.place(costs := problem.costs(config), aim)
        return Option(problem, config, aim, levels, price_of(problem.graph, levels, costs), shape) if levels else None

    def _leveled(self, log_n: int, bits: int, fewer: int = 0) -> Option | None:
        """Without bootstrapping, at the largest scale up to `bits` that fits."""
        least, limit = max(bits - fewer, _SCALE_BITS.start), modulus_limit(log_n, self._request.security)
        if self._forecast.depth > MAX_DEPTH or (self._forecast.depth + 2) * least + self._headroom > limit:
            return None
        problem = self._pack(log_n)[1]
        if (depth := depth_without_bootstrapping(problem.graph)) is None and problem.depth <= MAX_DEPTH:
            depth = depth_without_bootstrapping(problem.unrolled(None).graph)
        if depth is None or depth > MAX_DEPTH:
            return None
        security, parties = self._request.security, self._request.parties
        # Wider scales come last: they serve where the ring has too few primes of the narrower ones.
        for each in (*range(bits, least - 1, -1), *range(bits + 1, min(bits + 8, _SCALE_BITS.stop))):
            try:
                config = CkksConfig(log_n, depth, each, security, first_bits=each + self._headroom, parties=parties)
            except (SecurityError, InputError):
                continue
            return self._widened(option) if (option := self._fit(config, self._aim)) else None
        return None

    def _widened(self, option: Option) -> Option:
        """With more bits where they come free. They leave room for a retrained model behind the same interface."""
        config, limit = option.config, _TIME_FOR_SPARE_BITS * option.price.seconds
        for bits in range(config.scale_bits + _SPARE_BITS, config.scale_bits, -1):
            with suppress(SecurityError, InputError):
                wider = self._fit(replace(config, scale_bits=bits, first_bits=bits + self._headroom), option.aim)
                if wider is not None and wider.price.seconds <= limit:
                    return wider
        return option

    def _shaped(self, shape: Shape, aim: Aim) -> Option | None:
        if (shape, aim) not in self._shapes:
            config = shape.config(self._request.security) if shape.levels >= self._forecast.deepest_operation else None
            self._shapes[shape, aim] = self._fit(config, aim, shape) if config else None
        return self._shapes[shape, aim]

    def _precise(self, shape: Shape, aim: Aim) -> Option | None:
        """With up to the shape's levels, as many as fit, and as many more bits for the sine as the aim takes."""
        before = math.inf
        while shape.sine_bits in _SCALE_BITS and shape.scale_bits in _SCALE_BITS:
            shapes = (shape._replace(levels=levels) for levels in range(shape.levels, 0, -1))
            fitting = next((each for each in shapes if each.config(self._request.security)), None)
            if (option := fitting and self._shaped(fitting, aim)) is None or option.meets_aim:
                return option
            missing = math.ceil(min(math.log2(option.levels.share / aim.share), _SINE_BITS))
            # A bootstrap also rounds at the scale, which shows once more bits for the sine gain little.
            scale_bits = shape.scale_bits + missing * (option.levels.share > _LITTLE_GAIN * before)
            shape, before = (
                shape._replace(sine_bits=shape.sine_bits + missing, scale_bits=scale_bits),
                option.levels.share,
            )
        return None

    def _by_levels(self, shape: Shape, aim: Aim) -> Option | None:
        """Fewer levels leave more room for P, which makes all else faster, until more bootstraps outweigh that.

        The first plan shows how much rounding matters, and so settles the scale.
        """
        if (option := self._precise(shape, aim)) is None or option.shape is None:
            return None
        rounding = profile_of(option.problem.graph, option.levels, option.config).rounding_share
        bits = shape.scale_bits + math.ceil(
            math.log2(max(rounding, 2.0**-30) / (_ROUNDING_BESIDE_BOOTSTRAPS * aim.share))
        )
        bits = min(max(bits, shape.log_n + _LEAST_BITS, _SCALE_BITS.start), _SCALE_BITS[-1])
        shape = option.shape._replace(levels=shape.levels, scale_bits=bits)
        best, patience = None, _PATIENCE
        while patience:
            if (option := self._precise(shape, aim)) is None or option.shape is None:
                # The step may have gone past the last chain that has a plan.
                option = self._precise(shape._replace(levels=shape.levels + 1), aim) if best else None
                return min(filter(None, (best, option)), key=_total, default=None)
            is_better = best is None or _total(option) < _total(best)
            best, patience = (option, _PATIENCE) if is_better else (best, patience - 1)
            sites = option.levels.sites.values()
            used = max((*option.levels.placement.levels, *(site.level for site in sites)))
            levels = option.shape.levels - 1 - option.shape.levels // _LEVELS_FOR_A_STEP
            shape = option.shape._replace(levels=min(levels, used))
        return best

    def _refined(self, option: Option) -> Option:
        """On the cheapest chain near its own, and with the digits that suit its depths."""
        before = None
        while option is not before:
            before = option
            for name, step in _STEPS if option.shape else ():
                assert option.shape is not None
                shape = option.shape._replace(**{name: getattr(option.shape, name) + step})
                config = shape.config(self._request.security) if shape.stages in (2, 3) else None
                # Far more digits slow every key switch by more than one step can gain.
                is_near = config and len(config.chain.digits) <= 1.5 * len(option.config.chain.digits) + 1
                other = self._shaped(shape, option.aim) if is_near else None
                if other and other.meets_aim and _total(other) < _WORTH_A_CHANGE * _total(option):
                    option = other
        count, cheapest = len(option.config.chain.digits), option
        for digits in (count - 1, count + 1):
            with suppress(SecurityError, InputError):
                config = replace(option.config, digits=digits)
                price = price_of(option.problem.graph, option.levels, option.problem.costs(config))
                other = (
                    self._fit(config, option.aim, option.shape)
                    if price.total < _WORTH_A_CHANGE * _total(cheapest)
                    else None
                )
                if other and other.meets_aim and _total(other) < _total(cheapest):
                    cheapest = other
        return cheapest

    def _more_precise(self, option: Option, choice: Choice, misses: int) -> Option | None:
        config, profile, share = option.config, choice.solution.profile, choice.accuracy.missed_share
        more = math.log2(share) + 0.5 if share < _EXPLODED else 3 * misses
        if config.precision_bits is None:
            if self._request.config is not None or config.scale_bits == _SCALE_BITS[-1]:
                return None
            bits = min(config.scale_bits + math.ceil(more), _SCALE_BITS[-1])
            better = self._leveled(config.log_n, bits, min(math.ceil(more) - 1, 1))
            larger = config.log_n + 1 in DENSE_LIMITS.get(self._request.security or 0, ())
            return better or (self._leveled(config.log_n + 1, min(bits + 1, _SCALE_BITS[-1])) if larger else None)
        # On the sample that noise moved most, some values may matter more than was thought. The aim takes the rest.
        samples = tuple(sorted({*option.aim.samples, choice.accuracy.noisiest}))
        heeded = self._staged(config)[1].heeding(samples).unrolled_for(config)
        more = max(
            more - math.log2(heeded.share_of(option.levels, config) / option.problem.share_of(option.levels, config)),
            0.0,
        )
        # The larger source of noise has to fall by that much. The other then gets as much room, if it has not less.
        worst = max(profile.rounding_share / _ROUNDING_BESIDE_BOOTSTRAPS, profile.bootstrap_share)
        aim = Aim(min(worst, option.aim.share) * 2**-more, samples)
        if option.shape is None:
            other = self._fit(config, aim)
            return other if other and other.levels.share < _WORTH_A_CHANGE * option.levels.share else None
        return self._by_levels(option.shape._replace(levels=config.max_depth + 1), aim) or self._in_the_largest_ring()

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
