"""The one number by which plans are compared: the time of a call, with a price on its memory and its keys.

    price = seconds · (1 + memory / 16 GB) + keys · 0.1 s/GB

A server's 16 GB cost about as much as its core. Keys take a second a gigabyte to send, and serve ten calls or more. The
seconds include drawing the halves of keys, and encoding the diagonals, that do not fit in a server's cache.
"""

from dataclasses import dataclass

from ringloom.ckks import KeyRequest
from ringloom.ckks.costs.tally import REFERENCE_LOG_N
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels

_BYTES_OF_A_CORE = 16e9
_SECONDS_FOR_A_BYTE_OF_KEYS = 0.1e-9
# What the cache of a 16 GB server has, beside the ciphertexts and the rest. A plan is the same on every machine.
_CACHE_BYTES = 8.8e9
# Drawing a limb of a key takes as long as this many transforms.
_DRAWING = 2.5


@dataclass(frozen=True)
class Price:
    seconds: float
    keys: KeyRequest
    key_bytes: int
    memory_bytes: float

    @property
    def total(self) -> float:
        return self.seconds * (1 + self.memory_bytes / _BYTES_OF_A_CORE) + self.key_bytes * _SECONDS_FOR_A_BYTE_OF_KEYS


def price_of(graph: LevelGraph, levels: Levels, costs: Costs) -> Price:
    """The levels may come from other parameters, which differ only in their digits."""
    config, sites = costs.config, levels.sites.values()
    counter = costs.counted(site.request(config) for site in sites)
    seconds = sum(
        costs.site(site.request(config), graph.vertices[at].count) * graph.vertices[at].times + site.watching
        for at, site in levels.sites.items()
    )
    keys, diagonals, encoding = dict(counter.keys), counter.encoded_bytes, costs.model.seconds(counter.encoding)
    for vertex, level in zip(graph.vertices, levels.placement.levels, strict=True):
        if vertex.op is not None:
            recipe, depth = graph.recipes[vertex.op], config.max_depth - level - vertex.levels
            seconds += vertex.times * costs.operation(vertex.op, recipe, depth)
            keys |= {name: min(at, keys.get(name, at)) for name, at in costs.planned_keys(recipe, depth)}
            size, again = costs.diagonals(recipe, depth)
            diagonals, encoding = diagonals + size, encoding + vertex.times * again
    request = KeyRequest.of(keys)
    stored = request.memory_bytes(config)
    drawn = min(max(2 * stored - _CACHE_BYTES, 0), stored) / (8 << REFERENCE_LOG_N)
    kept = min(diagonals, max(_CACHE_BYTES - 2 * stored, 0))
    seconds += drawn * _DRAWING * costs.model.transform * max(len(sites), 1) + encoding * (1 - kept / max(diagonals, 1))
    return Price(seconds, request, request.saved_bytes(config), 2 * stored + kept)
