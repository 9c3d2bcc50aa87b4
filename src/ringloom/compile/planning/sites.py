"""Prices the variants of the bootstrap for one value at a time, and picks the best for each pair of levels.

A variant takes time, and a share of the tolerance. Shares add as squares, so with a price λ on them the least
seconds + λ·share² at each site gives the fastest plan for its total. What a site can choose:

- Its *correction*. With none the ratio has to be high. A cubic takes two levels. The next polynomial does it for free.
- Its *ratio*. Noise doubles with each bit, and the bias falls. The guard may need levels under the operand to watch for
  values that a low ratio folds back.
- Where it *ends*. Lower is faster, and on narrower primes noisier.
- The *stages* of slots-to-coefficients. Fewer take longer, and leave their levels to the operations before them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ringloom.ckks import CkksConfig, KeyRequest, State
from ringloom.ckks.bootstrap import noise, steps
from ringloom.ckks.bootstrap.variant import MOST_LAYERS, Request, Variant, even_layers, stages_of, usual_variant
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.layout import Floats
from ringloom.ckks.state import fresh
from ringloom.compile.checks.watches import Exposure, fold_radius
from ringloom.compile.ops import arcsine
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.noise import TAIL, lowest_level
from ringloom.support.errors import InputError, PlanningError, StateError

_RATIOS = np.arange(3, 16.1, 0.25)
# Errors change smoothly with the ratio, so they are worked out at these and interpolated.
_NOISE_RATIOS = (3, 6, 9, 12, 16, 32)
_TWO_RATIOS = (5, 10)
_SERIES_RATIOS = (3, 4, 5, 7, 9)
# A bootstrap may leave so many levels under its operand, for its first stages and for the guard.
_MOST_FLOOR = 4
# log2 of a noise that rules a variant out, and can still be interpolated and squared.
_HOPELESS_BITS = 400.0
# Primes that do not serve a gain of so many bits serve none.
_MOST_GAIN_BITS = 4
# More levels under a bootstrap are offered only if they lower its price by this factor.
_WORTH_A_LEVEL = 0.99


class Need(NamedTuple):
    """What a site has to restore: so many `ciphertexts`, so many `times` in a call.

    `series` has the coefficients and the sensitivity of each polynomial that follows, if nothing else does. `fixed` has
    the fields of the variant that the program states.
    """

    ciphertexts: int
    times: int
    period: int
    bound: float
    sensitivity: float
    exposures: tuple[Exposure, ...]
    series: tuple[tuple[tuple[float, ...], float], ...] | None
    fixed: Mapping[str, Any]


class Site(NamedTuple):
    """A bootstrap from level `floor` to `level`, with its `seconds` in a call and its `share` of the tolerance.

    The guard may watch its operand in so many `watch_levels`, which take `watching` of those seconds.
    """

    need: Need
    variant: Variant
    floor: int
    level: int
    watch_levels: int
    seconds: float
    watching: float
    share: float

    def request(self, config: CkksConfig) -> Request:
        return Request(
            self.variant, self.need.bound, self.need.period, False, fresh(config, config.max_depth - self.level)
        )


class _Course(NamedTuple):
    """One correction, floor and watch. The arrays have an entry for each depth at which it may end, from `first` on."""

    variant: Variant
    floor: int
    watch_levels: int
    watching: float
    first: int
    seconds: Floats
    shares: Floats
    ratios: Floats


@dataclass(frozen=True)
class Offer:
    """The ways to restore one value. `least` is the level that the watch on its result needs."""

    need: Need
    top: int
    least: int
    courses: list[_Course]

    def _prices(self, course: _Course, price: float) -> Floats:
        """By the depth of the result."""
        own = course.seconds + price * course.shares**2
        depths = np.minimum(np.arange(self.top + 1), self.top - self.least)
        if "surplus" in self.need.fixed:
            depths -= self.need.fixed["surplus"]
        else:
            own = np.minimum.accumulate(own)
        return np.where(depths < course.first, np.inf, own[np.maximum(depths - course.first, 0)])

    def rows(self, price: float) -> dict[int, list[float]]:
        """As `Node.bootstrap`."""
        rows, best = {}, np.full(self.top + 1, np.inf)
        for floor in sorted({course.floor for course in self.courses}):
            row = np.min([self._prices(each, price) for each in self.courses if each.floor == floor], 0)
            if (row < _WORTH_A_LEVEL * best).any():
                best = np.minimum(best, row)
                rows[floor] = best[np.isfinite(best)][::-1].tolist()
        return rows

    def site(self, floor: int, level: int, price: float) -> Site | None:
        """The best from an operand at level `floor`, to `level` or above."""
        level = max(level, self.least)
        depth = self.top - level
        prices = [(self._prices(each, price)[depth], at) for at, each in enumerate(self.courses) if each.floor <= floor]
        if not prices or math.isinf(min(prices)[0]):
            return None
        course = self.courses[min(prices)[1]]
        best = np.argmin((course.seconds + price * course.shares**2)[: depth - course.first + 1])
        surplus = self.need.fixed.get("surplus", depth - course.first - int(best))
        seconds, share, ratio = (float(each[depth - surplus - course.first]) for each in course[-3:])
        variant = replace(course.variant, ratio=ratio, surplus=surplus)
        return Site(self.need, variant, course.floor, level, course.watch_levels, seconds, course.watching, share)


class Menu:
    """Makes offers under one configuration, from the variants for which an interface has `keys`, if there is one."""

    def __init__(self, costs: Costs, keys: KeyRequest | None = None) -> None:
        self._costs, self._config, self._keys = costs, costs.config, keys
        self._usual = usual_variant(costs.config, 0, None if keys is None else keys.has)
        self._lowest = lowest_level(costs.config, 1.0)
        self.watch_levels = costs.config.max_depth - self._lowest
        """The most that a watch can have."""
        self._upward, self._downward, self._stages = cache(self._ends), cache(self._noise), cache(self._fastest)
        self._gains = cache(self._least_gains)

    def offer(self, need: Need) -> Offer:
        config, fixed = self._config, need.fixed
        base = replace(self._usual, **fixed)
        try:
            base.check(config)
        except InputError as error:
            raise PlanningError(str(error)) from None
        if fixed.get("correction") == "later" and need.series is None:
            raise PlanningError('A bootstrap with correction = "later" needs polynomials alone as its users.')
        ratios, least, radii = np.array([base.ratio]) if "ratio" in fixed else _RATIOS, 0, []
        for exposure in need.exposures:
            limit, squarings = exposure.after(self.watch_levels)
            least = max(least, squarings and squarings + exposure.overhead + self._lowest)
            radii.append(fold_radius(need.bound, ratios, limit))
        courses: list[_Course] = []
        for floor in range(min(self._lowest + _MOST_FLOOR + 1, config.max_depth or 1)):
            unwatched = np.zeros(len(ratios), bool)
            for levels in sorted({0, max(floor - self._lowest, 0)}):
                is_safe = np.all([r >= each.before(levels) for r, each in zip(radii, need.exposures, strict=True)], 0)
                if (is_safe != unwatched).any():
                    courses += self._courses(need, base, floor, levels, ratios[is_safe])
                unwatched = is_safe
        return Offer(need, config.max_depth, min(least, config.max_depth), courses)

    def _courses(self, need: Need, base: Variant, floor: int, levels: int, ratios: Floats) -> Iterator[_Course]:
        config, fixed = self._config, need.fixed
        base = replace(base, ratio=_NOISE_RATIOS[1], correction="none", surplus=0)
        if (found := self._stages(base, need.period, floor, "to_coefficients" in fixed)) is None:
            return
        (down, base), pairs = found, -(-need.ciphertexts // 2)
        bucket = 4.0 ** math.ceil(math.log(need.bound, 4))
        before = np.exp2(np.interp(ratios, _NOISE_RATIOS, self._downward(base, need.period, floor, bucket)))
        watching = need.times * need.ciphertexts * levels * self._costs.product(config.max_depth - floor)
        gains = np.log2(need.bound / (2 * math.pi)) + ratios
        for correction in (
            [fixed["correction"]] if "correction" in fixed else ["none", "cubic", "later"][: 2 + bool(need.series)]
        ):
            variant = replace(base, correction=correction)
            raising = replace(variant, to_coefficients=())
            first, up, each, after = self._upward(raising, need.period)
            least = self._gains(raising, need.period, min(4 * math.floor(gains[0] / 4), 0))
            errors = TAIL * np.sqrt(after[:, :1] + after[:, 1:] * 4.0**ratios + before**2) + _biases(
                correction, tuple(ratios)
            )
            shares = need.sensitivity * need.bound * errors
            for series, sensitivity in (need.series or ()) if correction == "later" else ():
                shares += sensitivity * np.exp2(np.interp(ratios, (*_SERIES_RATIOS, 32), _departures(series)))
            if len(up):
                seconds = need.times * (pairs * (down + up) + need.ciphertexts * each) + watching
                shares = np.where((before < 1) & (gains >= least[:, None]), shares, np.inf)
                yield _Course(variant, floor, levels, watching, first, seconds, shares.min(1), ratios[shares.argmin(1)])

    def _counter(self) -> CostCounter:
        return CostCounter(self._config, self._costs.model)

    def _seconds(self, counter: CostCounter) -> float:
        return counter.seconds if self._keys is None or self._keys.covers(counter.keys) else math.inf

    def _fastest(self, variant: Variant, period: int, floor: int, is_fixed: bool) -> tuple[float, Variant] | None:
        """Slots-to-coefficients from a level: its seconds, and the variant with those stages."""
        config, found = self._config, []
        splits = [
            variant.to_coefficients,
            *(() if is_fixed else (even_layers(config.log_n - 1, count) for count in (2, 1))),
        ]
        for layers in splits:
            stages, counter, own = stages_of(layers, period), self._counter(), replace(variant, to_coefficients=layers)
            if len(stages) <= config.depths[-1] - config.max_depth + floor and max(map(len, stages)) <= MOST_LAYERS:
                counter.to_coefficients(Request(own, 1.0, period, False, fresh(config)))
                found.append((self._seconds(counter), own))
        return min((each for each in found if each[0] < math.inf), key=lambda each: each[0], default=None)

    def _noise(self, variant: Variant, period: int, floor: int, bound: float) -> list[float]:
        """log2 of the noise of slots-to-coefficients, at each of `_NOISE_RATIOS`. It is huge if that cannot be done."""
        config, logs = self._config, []
        x = fresh(config, config.max_depth - floor)
        for ratio in _NOISE_RATIOS:
            request = Request(replace(variant, ratio=ratio), bound, period, False, x)
            try:
                logs.append(math.log2(noise.downward_deviation(config, x, request)))
            except StateError:
                logs.append(_HOPELESS_BITS)
        return logs

    def _requests(self, variant: Variant, period: int) -> tuple[int, list[Request]]:
        """The first depth at which a variant can end, and a request for each depth from there on."""
        config = self._config
        first = config.depths[0] - Request(variant, 1.0, period, False, State(0, 1.0)).raised_depth
        ends = (State(end, config.scale_at(max(end, 0))) for end in range(first, config.max_depth + 1))
        return first, [Request(variant, 1.0, period, False, end) for end in ends]

    def _least_gains(self, variant: Variant, period: int, lowest: int) -> Floats:
        """For each end, log2 of the least gain that its primes serve, from `lowest` on.

        The gain is the bound over the variant's angle. The sine ends at the result's scale times the gain.
        """

        def runs(asked: Request, bits: int) -> bool:
            raising, _, stages = steps.upward(self._config, asked)
            try:
                steps.reduce(
                    self._counter(), (raising, *stages)[-1].result, asked._replace(bound=2**bits * variant.angle)
                )
            except StateError:
                return False
            return True

        bits, (_, requests) = range(lowest, _MOST_GAIN_BITS + 1), self._requests(variant, period)
        return np.array([next((each for each in bits if runs(asked, each)), math.inf) for asked in requests])

    def _ends(self, variant: Variant, period: int) -> tuple[int, Floats, Floats, Floats]:
        """The first depth at which a variant can end. From there on: the seconds that two ciphertexts share, those
        that each takes, and the variance as a constant and a multiple of 4^ratio."""
        config, rows, (first, ends) = self._config, [], self._requests(variant, period)
        for asked in ends:
            shared = self._counter()
            try:
                x, _ = steps.to_slots(shared, State(config.depths[-1], 1.0), asked)
                steps.reduce(own := self._counter(), x, asked)
                requests = (asked._replace(variant=replace(variant, ratio=ratio)) for ratio in _TWO_RATIOS)
                low, high = (noise.upward_deviation(config, each) ** 2 for each in requests)
                rows.append((self._seconds(shared), self._seconds(own), low, high))
            except StateError:  # The primes there are too unequal for the powers of the cosine.
                rows.append((math.inf, math.inf, 1.0, 1.0))
        together, each, low, high = np.array(rows).reshape(-1, 4).T
        growth = (high - low) / (4.0 ** _TWO_RATIOS[1] - 4.0 ** _TWO_RATIOS[0])
        return first, together, each, np.stack([low - growth * 4.0 ** _TWO_RATIOS[0], growth], 1).clip(0)


@lru_cache(maxsize=256)
def _biases(correction: str, ratios: tuple[float, ...]) -> Floats:
    return np.array([noise.bias(Variant(ratio, (), (), correction=correction)) for ratio in ratios])


@lru_cache(maxsize=1024)
def _departures(series: tuple[float, ...]) -> list[float]:
    """log2 of the largest error of a series with the arcsine in it, at `_SERIES_RATIOS`, and at a ratio of 32."""
    logs = [math.log2(arcsine.departure(series, 2 * math.pi / 2**ratio) + 2.0**-60) for ratio in _SERIES_RATIOS]
    return [*logs, logs[-1] - 2 * (32 - _SERIES_RATIOS[-1])]
