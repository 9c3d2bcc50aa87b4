"""Kernels for CPUs, compiled through LLVM."""
