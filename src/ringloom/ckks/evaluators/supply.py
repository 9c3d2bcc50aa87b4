"""Supplies kernels with keys and diagonals: kept where that pays, and else made as they are used."""

from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.bootstrap.fourier import FourierStage
from ringloom.ckks.cache import Cache
from ringloom.ckks.encoding import diagonal_bytes, encode_diagonals, is_mirrored, to_coefficients
from ringloom.ckks.keys.evaluation import (
    EvaluationKeys,
    KeyName,
    SwitchingKey,
    UnseededKey,
    find_key,
    switching_for,
)
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.transform_plan import Block, plan_transform
from ringloom.rns import Compact, Inlined, Residues, Runner, Seeded
from ringloom.support import threads
from ringloom.support.arrays import is_cpu, on_device

# With fewer values in a block, threads that encode would only wait for the interpreter.
_WORTH_A_THREAD = 1 << 12

# What one use of a key repays of the cost of keeping its uniform half, by the device's `drawing_lanes`. With eight, a
# kernel draws a limb in little more time than it takes to read one.
_KEY_WORTH = {0: 1, 2: 1 / 4, 4: 1 / 16, 8: 1 / 64}

KeyHalves = tuple[Residues, Compact | Residues | Seeded]
_Block = Compact | Residues | Inlined
Diagonals = Callable[[Sequence[Block]], list[_Block]]
drawn_keys: WeakKeyDictionary[SwitchingKey, KeyHalves] = WeakKeyDictionary()
"""The keys whose uniform halves kernels have drawn, as those take them."""


def key(
    config: CkksConfig, keys: EvaluationKeys | None, runner: Runner, cache: Cache, name: KeyName, depth: int
) -> KeyHalves:
    """Both halves of a key. A uniform one that is not kept is drawn: by the kernel itself, where the device can."""
    key = find_key(config, keys, name, depth)
    whole = switching_for(config, name, key.depth).basis

    def halves(at: int) -> tuple[Residues, Residues]:
        wanted = switching_for(config, name, at)
        basis, digits = wanted.basis, len(wanted.digits)
        part = slice(digits), slice(basis.start - whole.start, basis.stop - whole.start)
        if isinstance(key, UnseededKey):
            second = on_device(key.second[part], runner.device)
        else:
            second = runner.uniform_rows(key.seeds[:digits], basis)
        return Residues(on_device(key.data[part], runner.device), basis), Residues(second, basis)

    def to_keep() -> KeyHalves:
        stored, uniform = halves(key.depth)
        return stored, uniform if isinstance(key, UnseededKey) else runner.compact(uniform)

    in_place = key.data.device == runner.device
    lanes = 0 if isinstance(key, UnseededKey) or not in_place else runner.kernels.drawing_lanes(config.log_n)
    nbytes, worth = key.data.nbytes * (1 if in_place else 2), _KEY_WORTH[lanes]
    if kept := cache.get(key, runner.device, nbytes, to_keep, runner.device, worth=worth):
        return kept
    if not lanes:
        return halves(depth)
    if key not in drawn_keys:
        drawn_keys[key] = Residues(key.data, whole), runner.seeded(key.seeds, whole)
    return drawn_keys[key]


def diagonals(
    config: CkksConfig,
    keys: EvaluationKeys | None,
    runner: Runner,
    cache: Cache,
    matrix: BlockMatrix,
    scale: float,
    basis: range,
) -> Diagonals:
    """Gives blocks of diagonals: from the cache if they are all kept there, and else encoded when asked for."""
    device, plan = runner.device, plan_transform(matrix, config.slots)
    # A bootstrap's matrices outlive every configuration, so their encodings go when the keys do.
    owner, is_weight = (keys, False) if isinstance(matrix, FourierStage) else (matrix, True)
    key = (config.ring if is_weight else matrix, scale, device)
    if known := cache.find(owner, key):
        held, known = known[plan.blocks[0]].basis, None
        basis = range(min(basis.start, held.start), max(basis.stop, held.stop))
        if basis != held:
            cache.forget(owner, key)

    def encoded(block: Block) -> _Block:
        return encode_diagonals(runner, matrix, block, scale, basis)

    def inlined(block: Block) -> _Block:
        return runner.inlined(to_coefficients(matrix.diagonals(block), scale), basis)

    def encode(blocks: Sequence[Block], one: Callable[[Block], _Block]) -> dict[Block, _Block]:
        count = threads.allowed() if is_cpu(device) and matrix.period * len(blocks[0]) >= _WORTH_A_THREAD else 1
        return dict(zip(blocks, threads.share(one, blocks, count), strict=True))

    nbytes, on_use = plan.plaintexts * diagonal_bytes(config.ring, matrix, basis), encoded
    kept = cache.get(owner, key, nbytes, lambda: encode(plan.blocks, encoded), device, is_weight)
    # A shorter or a mirrored diagonal has a shorter transform, which needs a kernel of its own.
    if kept is None and runner.inlines and plan.width == 1 and not is_mirrored(matrix) and plan.reads_each_once:
        nbytes, on_use = plan.plaintexts * 8 * config.n, inlined
        kept = cache.get(owner, (key, basis), nbytes, lambda: encode(plan.blocks, inlined), device, is_weight)
    if kept is not None:
        return lambda blocks: [kept[block] for block in blocks]
    recent: dict[Block, _Block] = {}
    awaited = Counter(block for tile in (plan.tiles if plan.holds_shared else ()) for block in tile.blocks)

    def give(blocks: Sequence[Block]) -> list[_Block]:
        for unwanted in [block for block in recent.keys() - set(blocks) if awaited[block] < 1]:
            del recent[unwanted]
        awaited.subtract(blocks)
        if missing := [block for block in blocks if block not in recent]:
            recent.update(encode(missing, on_use))
        return [recent[block] for block in blocks]

    return give
