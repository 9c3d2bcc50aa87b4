"""Hands rendered kernels to Triton: to its compiler, which caches cubins on disk, or to its interpreter."""

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from ringloom.kernels.gpu.kernel import Kernel
from ringloom.kernels.gpu.render import ENTRY, SIGNATURE, render


def _define(text: str) -> Callable[..., None]:
    """Triton reads a function's source through `inspect`, so the text has to pass for a file."""
    name = f"<ringloom kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), namespace)
    function: Callable[..., None] = namespace[ENTRY]
    return function


def compile_kernel(kernel: Kernel, capability: int) -> Any:
    """Triton's `CompiledKernel` for a compute capability such as 90. This needs no GPU."""
    source = ASTSource(JITFunction(_define(render(kernel))), SIGNATURE)
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@cache
def interpreted_kernel(kernel: Kernel, jobs_per_program: int) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(_define(render(kernel, jobs_per_program)))
