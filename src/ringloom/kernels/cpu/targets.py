"""The CPU code paths, and the choice among them.

`RINGLOOM_TARGET` overrides the choice. Every target gives the same bits.

- `avx512ifma`, 8 lanes: 52-bit integer multiply-add; Shoup products in transforms, Montgomery reduction after sums.
- `avx512`, 8 lanes: as `avx2`, for a CPU with AVX-512 and no IFMA.
- `avx2`, 4 lanes: whole numbers in doubles. A second FMA recovers what rounding lost, so a sum of products reduces
  once.
- `neon`, 2 lanes: the same.
- `generic`, 1 lane: the integer code, from 128-bit products.

Primes have at most 50 bits, which both kinds of arithmetic need. A wider scale is a group of primes. The generator
tracks a bound for every register and reduces only where the next instruction would overflow. A forward transform with a
prime of up to 44 bits reduces nowhere, so those are the fastest; the other classes are 47 bits (48 in doubles) and 50.
"""

import os
import platform
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ringloom.support.errors import DeviceError


@dataclass(frozen=True)
class Target:
    """A vector of `lanes` 64-bit words, holding residues as doubles when `floating`, on a CPU with `features`.

    Loops work on `interleave` vectors at once, so that their chains of dependent instructions overlap.
    One loop computes up to `gang` sums, where there are registers for the factors that those share.
    """

    name: str
    lanes: int
    floating: bool
    architecture: str | None = None
    features: tuple[str, ...] = ()
    interleave: int = 1
    gang: int = 1


# Fastest first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512ifma", 8, False, "x86_64", ("avx512f", "avx512dq", "avx512vl", "avx512ifma"), gang=4),
        Target("avx512", 8, True, "x86_64", ("avx512f", "avx512dq", "avx512vl", "fma"), interleave=2),
        Target("avx2", 4, True, "x86_64", ("avx2", "fma"), interleave=2),
        Target("neon", 2, True, "aarch64", interleave=2),
        Target("generic", 1, False),
    )
}


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def can_run(target: Target) -> bool:
    if target.architecture not in (None, host_architecture()):
        return False
    return all(llvm.get_host_cpu_features().get(name) for name in target.features)


@cache
def runnable_targets() -> tuple[Target, ...]:
    """The targets that this machine can run, fastest first."""
    return tuple(filter(can_run, TARGETS.values()))


def current_target() -> Target:
    """The target that RINGLOOM_TARGET names, or else the fastest."""
    name, runnable = os.environ.get("RINGLOOM_TARGET"), runnable_targets()
    if not name:
        return runnable[0]
    if TARGETS.get(name) not in runnable:
        problem = "this CPU cannot run" if name in TARGETS else "is not a target"
        choices = ", ".join(target.name for target in runnable)
        raise DeviceError(f"RINGLOOM_TARGET is {name!r}, which {problem}. Unset it, or choose among: {choices}.")
    return TARGETS[name]
