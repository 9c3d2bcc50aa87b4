"""Lets two tensors share a bootstrap, as its real and its imaginary part.

The ciphertexts of one tensor go in pairs, so one with an odd number of them leaves an imaginary part empty. Another
such tensor can take it, if neither is computed from the other and one variant serves both for less than two would.
"""

import math
from itertools import takewhile

from xdsl.ir import Operation, SSAValue

from ringloom.compile.planning.sites import Menu, Need, Site
from ringloom.ir import set_attribute
from ringloom.ir.blocks import inputs_of, reorder

# A partner is sought among so many of the next bootstraps. One further on would keep too much in memory.
_NEAREST = 8


def share_sites(sites: dict[Operation, Site], menu: Menu, price: float) -> None:
    """Gives each pair one `Site` and one number as `site`, and moves its two operations together."""
    partners: dict[Operation, Operation] = {}
    for op in sites:
        set_attribute(op, "site", None)
    blocks = dict.fromkeys(op.parent for op in sites if op.parent is not None)
    for block in blocks:
        odd = [op for op in block.ops if op in sites and sites[op].need.ciphertexts % 2]
        for at, first in enumerate(odd):
            for second in odd[at + 1 : at + 1 + _NEAREST]:
                if first in partners or second in partners or (later := _after(first, second, partners)) is None:
                    continue
                a, b = sites[first], sites[second]
                site = (
                    menu.offer(_joined(a.need, b.need)).site(min(a.floor, b.floor), max(a.level, b.level), price)
                    if a.need.fixed == b.need.fixed
                    else None
                )
                if site is not None and _total(site, price) < _total(a, price) + _total(b, price):
                    assert second.next_op is not None
                    reorder([first, *later], second.next_op)
                    for op, own, other in ((first, a, second), (second, b, first)):
                        part = own.need.ciphertexts / site.need.ciphertexts
                        sites[op] = site._replace(
                            need=site.need._replace(exposures=own.need.exposures),
                            seconds=part * site.seconds,
                            share=math.sqrt(part) * site.share,
                        )
                        set_attribute(op, "site", len(partners) // 2)
                        partners[op] = other


def _total(site: Site, price: float) -> float:
    return site.seconds + price * site.share**2


def _joined(a: Need, b: Need) -> Need:
    return Need(
        a.ciphertexts + b.ciphertexts,
        a.times,
        max(a.period, b.period),
        max(a.bound, b.bound),
        math.hypot(a.sensitivity, b.sensitivity),
        a.exposures + b.exposures,
        a.series + b.series if a.series and b.series and a.bound == b.bound else None,
        a.fixed,
    )


def _after(first: Operation, second: Operation, partners: dict[Operation, Operation]) -> list[Operation] | None:
    """The operations between the two that need the first one's result. None unless the second follows and does not."""
    assert first.parent is not None
    ops = list(first.parent.ops)
    between = list(takewhile(lambda op: op is not second, ops[ops.index(first) + 1 :]))
    reached: set[SSAValue] = set(first.results)
    later = []
    for op in between:
        if not reached.isdisjoint((*inputs_of(op), *inputs_of(partners.get(op, op)))):
            reached.update(op.results)
            later.append(op)
    return later if ops.index(first) < ops.index(second) and second.operands[0] not in reached else None
