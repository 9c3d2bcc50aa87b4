"""Whatever the planner offers for a site is a bootstrap that the evaluators can run."""

from itertools import product

import pytest

from ringloom.ckks.bootstrap import steps
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.state import fresh
from ringloom.compile.checks.watches import Exposure
from ringloom.compile.planning.chains import Shape
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.sites import Menu, Need


@pytest.mark.parametrize(("scale_bits", "sine_bits"), [(28, 40), (30, 52), (33, 58), (40, 62), (50, 44), (31, 66)])
def test_every_offer_runs_at_its_own_ratio_and_bound(scale_bits, sine_bits):
    config = Shape(9, 8, scale_bits, sine_bits).config(None)
    menu, series = Menu(Costs(config, {})), (((0.0, 1.0, 0.1), 1.0),)
    for bound in (1e-5, 1e-3, 0.02, 1, 50):
        offer = menu.offer(Need(1, 1, config.slots, bound, 1.0, (Exposure(bound),), series, {}))
        sites = [site for price, level in product((1e-3, 1e9), range(9)) if (site := offer.site(3, level, price))]
        assert sites
        for site in sites:
            operand = fresh(config, config.max_depth - site.floor)
            (result,) = steps.refresh(CostCounter(config), operand, site.request(config), 1)
            assert result.depth == config.max_depth - site.level
