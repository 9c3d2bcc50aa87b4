"""Estimates the memory that a server needs for a lowered program."""

from collections.abc import Mapping

from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks import CkksConfig, KeyRequest
from ringloom.ckks.cache import LARGEST_PROCESS
from ringloom.compile.planning.costs import Work
from ringloom.ir import Program, state_of
from ringloom.ir.dialects import ckks
from ringloom.ir.types import is_encrypted

# Of the compiler's modules, the kernels and their first buffers.
_FIXED_BYTES = 60 << 20


def server_bytes(program: Program, config: CkksConfig, keys: KeyRequest, work: Mapping[Operation, Work]) -> int:
    """Keys, encoded weights, and the ciphertexts that are alive at the peak."""
    # Operations that share their data share its encoding: all bootstraps of one kind, and transforms by one matrix.
    encoded = {_data_of(op): each.encoded_bytes for op, each in work.items()}
    needed = _FIXED_BYTES + keys.memory_bytes(config) + _peak_bytes(program.function().body.block, config, work)
    return max(needed, min(needed + keys.memory_bytes(config) + sum(encoded.values()), LARGEST_PROCESS))


def _data_of(op: Operation) -> object:
    if isinstance(op, ckks.Bootstrap):
        return op.get("slots")
    if isinstance(op, ckks.BlockTransform | ckks.Encode) and isinstance(source := op.operands[-1].owner, Operation):
        return source.attributes.get("symbol"), op.results[0].type
    return None


def _peak_bytes(block: Block, config: CkksConfig, work: Mapping[Operation, Work]) -> int:
    def size(value: SSAValue) -> int:
        facts = state_of(value)
        return 8 * config.n * facts["components"] * len(config.basis(facts["depth"])) if is_encrypted(value) else 0

    # The caller holds the arguments throughout.
    live: set[SSAValue] = set(block.args)
    peak = total = sum(map(size, live))
    for op in reversed(block.ops):
        used = {operand for each in op.walk() for operand in each.operands if _is_defined_in(operand, block)} - live
        total += sum(map(size, used))
        inner = (_peak_bytes(each, config, work) for region in op.regions for each in region.blocks)
        peak = max(peak, total + max(inner, default=work[op].working_bytes))
        total -= sum(size(result) for result in op.results if result in live)
        live |= used
    return peak


def _is_defined_in(value: SSAValue, block: Block) -> bool:
    return value.owner is block or value.owner.parent is block
