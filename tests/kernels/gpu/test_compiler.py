"""Compiles kernels for real GPUs, which needs none, and reads the machine code."""

import itertools
import re
import subprocess
from functools import reduce

import pytest
import torch
import triton

import ringloom as rl
from ringloom.kernels.gpu.compiler import compile_kernel
from ringloom.kernels.gpu.fusion import fuse
from ringloom.kernels.gpu.kernel import Butterflies, RoundedSum, Tiling
from ringloom.kernels.gpu.linker import link
from ringloom.kernels.selection import MAX_TERMS
from ringloom.rns import Automorphism, Residues, Runner
from tests.rns import integers as z
from tests.rns.rotation import rotate, rotation_arguments
from tests.rns.test_operations import dot

CAPABILITIES = [80, 90]


def launches(ring, function, *arguments):
    return link(Runner(ring).plan(function, *arguments), Tiling(), torch.device("cpu")).launches


def assert_compiles_cleanly(kernel, capability, folder):
    compiled, path = compile_kernel(kernel, capability), folder / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, local = map(int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage).groups())
    assert (stack, local) == (0, 0), f"{kernel} spills"
    assert registers * 32 * kernel.warps <= 1 << 16
    assert compiled.metadata.shared <= 48 << 10
    if any(isinstance(operation, RoundedSum) for operation, _ in kernel.operations):
        assert "DMUL" in compiled.asm["sass"]
        assert "DFMA" not in compiled.asm["sass"]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_a_key_switch_compiles_without_spills(capability, tmp_path):
    ring = z.ring_of(16, 50, 50, 40, 40)
    for kernel in {launch.kernel for launch in launches(ring, rotate, *rotation_arguments(ring, 2))}:
        assert_compiles_cleanly(kernel, capability, tmp_path)


def test_products_with_compact_polynomials_compile_without_spills(tmp_path):
    ring = z.ring_of(16, 50, 30)
    x = z.random_residues(ring, range(2), MAX_TERMS)
    weights = Runner(ring).compact(Residues(x.data[..., : ring.n // 8], x.basis), mirrored=True)
    for kernel in {launch.kernel for launch in launches(ring, dot, x, weights)}:
        assert_compiles_cleanly(kernel, CAPABILITIES[-1], tmp_path)


def longest_sums(ev, a, b, by):
    """The most that one kernel can be asked to hold, alone and before either transform."""

    def total():
        products = (ev.multiply(ev.automorphism(x, by), y) for x, y in zip(a, b, strict=True))
        return reduce(ev.subtract, products)

    return total(), ev.ntt(total()), ev.inverse_ntt(total())


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_longest_sums_compile_without_spills(capability, tmp_path):
    ring = z.ring_of(16, 50)
    x = z.random_residues(ring, range(1), MAX_TERMS)
    for kernel in {launch.kernel for launch in launches(ring, longest_sums, x, x, Automorphism(5))}:
        assert_compiles_cleanly(kernel, capability, tmp_path)


def test_a_basis_conversion_runs_inside_its_transform_and_digits_share_a_grid():
    ring = z.ring_of(12, *[50] * 2, *[40] * 8)
    forward = [
        launch
        for launch in launches(ring, rotate, *rotation_arguments(ring, 2))
        if launch.kernel.geometry and not launch.kernel.geometry.inverse
    ]
    first = [launch for launch in forward if launch.kernel.geometry.layers.start == 0]
    assert not any(isinstance(launch.kernel.operations[0][0], Butterflies) for launch in first)
    # Four digits reach eight more limbs each, and two polynomials are divided back to eight.
    assert sum(launch.jobs for launch in first) == 4 * 8 + 2 * 8
    assert len(first) <= 3


@pytest.mark.slow
def test_every_kernel_of_a_full_size_bootstrap_compiles_without_spills(tmp_path, monkeypatch):
    config = rl.CkksConfig.for_bootstrapping(log_n=16)
    secret, plans, run = rl.SecretKey.generate(config), set(), Runner.run
    engine = rl.CkksEngine(config, keys=secret.evaluation_keys(bootstrap=True))
    spent = secret.encrypt(torch.rand(config.slots), depth=config.max_depth)
    monkeypatch.setattr(Runner, "run", lambda *arguments: (plans.add(Runner.plan(*arguments)), run(*arguments))[1])
    engine.bootstrap(spent)
    kernels = {
        fused.kernel for plan in plans for launch in plan.launches for fused in fuse(launch, plan.log_n, Tiling())
    }
    assert len(kernels) > 20
    for kernel, capability in itertools.product(kernels, CAPABILITIES):
        assert_compiles_cleanly(kernel, capability, tmp_path)
