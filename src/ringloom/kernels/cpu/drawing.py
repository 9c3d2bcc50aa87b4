"""Renders a `Draw`: AES-256 in counter mode with the processor's own instructions, reduced modulo the prime."""

from functools import cache, partial

import llvmlite.binding as llvm

from ringloom.kernels import aes
from ringloom.kernels.cpu.arithmetic import Multiplicand, arithmetic_of
from ringloom.kernels.cpu.emitter import LINE_WORDS, LlvmEmitter
from ringloom.kernels.cpu.targets import Target
from ringloom.kernels.selection import Form

# A round waits for the one before, so a loop works on so many registers at once.
_INTERLEAVE = 4
LEAST_WORDS = 8 * _INTERLEAVE
"""Of a limb that can be drawn."""


@cache
def aes_lanes(target: Target) -> int:
    """The words that one AES instruction of this machine takes, or 0 if the target has none."""
    if target.architecture != "x86_64" or not (features := llvm.get_host_cpu_features()).get("aes"):
        return 0
    return target.lanes if features.get("vaes") else 2


def draw(narrow: LlvmEmitter, bits: int) -> None:
    """The body of a step whose operands are the destination, the source, and the residues of 1 and of 2^32.

    A fifth is a limb that a later step reads. Memory would be idle during the rounds, so they fetch that.
    """
    out, lanes = narrow.widened(_INTERLEAVE), aes_lanes(narrow.target)
    unread = out.value("alloca i64")
    destination, source, *factors, later = (out.pointer("%operands", index) for index in range(5))
    first, *middle, last = (
        out.load_lanes(out.address(source, 2 * index), [0, 1] * (out.lanes // 2)) for index in range(aes.ROUNDS + 1)
    )
    stream, suffix = out.broadcast(out.address(source, aes.STREAM)), f".{64 * lanes}" * (lanes > 2)
    low, high = (Multiplicand(Form.SCALAR, partial(out.broadcast, factor)) for factor in factors)
    halves = [
        (False, [Multiplicand(Form.WORD, lambda: out.integer("and", words, (1 << 32) - 1)), low]),
        (False, [Multiplicand(Form.WORD, lambda: out.integer("lshr", words, 32)), high]),
    ]
    reduced = arithmetic_of(out.target)(out, "%record", bits).dot(halves, Form.RESIDUE)
    offsets = f"<{', '.join(f'i64 {lane // 2}' for lane in range(out.lanes))}>"
    with out.loop("%count", out.lanes) as index:
        for offset in range(0, out.lanes, LINE_WORDS):
            out.prefetch(out.address(later, index), offset)
        block = out.scalar("lshr", out.scalar("add", "%position", index), 1)
        numbers = out.integer("add", out.spread(block), offsets)
        counters = out.shuffle(stream, numbers, [lane + out.lanes * (lane % 2) for lane in range(out.lanes)])
        words = out.integer("xor", out.call(f"bswap.v{out.lanes}i64", counters), first)
        for key in middle:
            words = out.in_registers(f"x86.aesni.aesenc{suffix}", lanes, words, key)
        words = out.in_registers(f"x86.aesni.aesenclast{suffix}", lanes, words, last)
        out.store(reduced(), out.address(destination, index))
    _patch(out, destination, source, unread)


def _patch(out: LlvmEmitter, destination: str, source: str, unread: str) -> None:
    """A patch outside the tile goes to a word that nobody reads. So does the position −1 of a source that has none."""
    count = out.value(f"load i64, ptr {out.address(source, aes.PATCH_COUNT)}")
    with out.loop(out.scalar("shl", count, 1), 2) as index:
        position, residue = (out.value(f"load i64, ptr {out.address(source, index, aes.PATCHES + k)}") for k in (0, 1))
        offset = out.scalar("sub", position, "%position")
        inside = out.value(f"icmp ult i64 {offset}, %count")
        target = out.value(f"select i1 {inside}, ptr {out.address(destination, offset)}, ptr {unread}")
        out.line(f"store i64 {residue}, ptr {target}")
