"""Turns LLVM IR into functions that this process can call."""

import hashlib
import os
import threading
import time
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ringloom.kernels.cpu import cache as disk
from ringloom.kernels.cpu.emitter import ENTRY
from ringloom.kernels.cpu.targets import Target, can_run


@dataclass
class Statistics:
    """How many functions this process compiled, how many it read from disk, and the time that compiling took."""

    compiled: int = 0
    cached: int = 0
    seconds: float = 0.0


statistics = Statistics()
_addresses: dict[str, int] = {}
_lock = threading.Lock()
# A child must not inherit LLVM in the middle of another thread's call.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _description(target: Target) -> tuple[str, str, str]:
    """(triple, CPU, features). The host's CPU tunes the schedule; the instructions are the target's alone."""
    if not can_run(target):
        return f"{target.architecture}-unknown-linux-gnu", "", ",".join(f"+{name}" for name in target.features)
    if not target.features:
        return llvm.get_process_triple(), "", ""
    features = llvm.get_host_cpu_features()
    wide = "avx512f" in target.features
    flags = (f"{'+' if on and (wide or 'avx512' not in name) else '-'}{name}" for name, on in sorted(features.items()))
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(flags)


def _machine(triple: str, cpu: str = "", features: str = "") -> llvm.TargetMachine:
    # Each further target brings more of LLVM into memory.
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


_shared_machine = cache(_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(llvm.get_process_triple()))


def object_code(target: Target, text: str) -> bytes:
    """Compiles a module for any target, this machine's or not."""
    description = _description(target)
    module = llvm.parse_assembly(text)
    module.triple = description[0]
    module.verify()
    return bytes(_shared_machine(*description).emit_object(module))


def load_function(target: Target, text: str) -> int:
    """The address of a module's entry function. Code is cached by its text, the CPU's features and LLVM's version."""
    identity = repr((text, _description(target), llvm.llvm_version_info))
    name = f"ringloom_{hashlib.sha256(identity.encode()).hexdigest()[:40]}"
    with _lock:
        if name not in _addresses:
            if code := disk.read(name):
                statistics.cached += 1
            else:
                started = time.perf_counter()
                code = object_code(target, text.replace(ENTRY, f"@{name}"))
                statistics.compiled += 1
                statistics.seconds += time.perf_counter() - started
                disk.write(name, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]
