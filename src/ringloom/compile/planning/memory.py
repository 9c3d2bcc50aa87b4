"""Estimates the memory that a server needs for a lowered program."""

from collections.abc import Iterator, Mapping

from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks import CkksConfig, KeyRequest
from ringloom.compile.planning.costs import Work
from ringloom.ir import Program, state_of
from ringloom.ir.dialects import ckks
from ringloom.ir.types import is_encrypted

# Of the compiler's modules, the kernels and their first buffers.
_FIRST_USE_BYTES = 60 << 20
# Of the tables that a first call makes for its kernels and its matrices, for each operation.
_TABLE_BYTES = 24 << 10
# The gaps that the pool leaves between buffers, as a share of those: of the first so many bytes, and of any.
_GAPS, _FIRST_BYTES, _LEAST_GAPS = 1 / 4, 1 << 30, 1 / 16


def fixed_bytes(work: Mapping[Operation, Work]) -> int:
    """The part of `working_bytes` that calls at the same time share."""
    return _FIRST_USE_BYTES + _TABLE_BYTES * len(work)


def working_bytes(program: Program, config: CkksConfig, work: Mapping[Operation, Work]) -> int:
    """What a server needs beside its keys: the ciphertexts that are alive at the peak, and the gaps between them."""
    peak = max(size for _, size in held_bytes(program.function().body.block, config, work))
    gaps = int(max(min(peak, _FIRST_BYTES) * _GAPS, peak * _LEAST_GAPS))
    return fixed_bytes(work) + peak + gaps


def reused_bytes(config: CkksConfig, keys: KeyRequest, work: Mapping[Operation, Work]) -> int:
    """What one call uses many times, and so is most worth keeping: keys' uniform halves, and bootstraps' matrices."""
    by_period = {op.get("slots"): each.encoded_bytes for op, each in work.items() if isinstance(op, ckks.Bootstrap)}
    return keys.memory_bytes(config) + sum(by_period.values())


def held_bytes(block: Block, config: CkksConfig, work: Mapping[Operation, Work]) -> Iterator[tuple[Operation, int]]:
    """Each operation from the last, with the bytes of the ciphertexts that are alive while it runs."""

    def size(value: SSAValue) -> int:
        facts = state_of(value)
        return 8 * config.n * facts["components"] * len(config.basis(facts["depth"])) if is_encrypted(value) else 0

    # The caller holds the arguments throughout.
    live: set[SSAValue] = set(block.args)
    total = sum(map(size, live))
    for op in reversed(block.ops):
        used = {operand for each in op.walk() for operand in each.operands if _is_defined_in(operand, block)} - live
        total += sum(map(size, used))
        for inner in (each for region in op.regions for each in region.blocks):
            yield from ((each, total + held) for each, held in held_bytes(inner, config, work))
        yield op, total + work[op].working_bytes
        total -= sum(size(result) for result in op.results if result in live)
        live |= used


def _is_defined_in(value: SSAValue, block: Block) -> bool:
    return value.owner is block or value.owner.parent is block
