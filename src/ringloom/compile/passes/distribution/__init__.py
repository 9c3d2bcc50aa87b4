"""Passes that spread a program over the ranks of a process group."""

from ringloom.compile.passes.distribution.partition import PartitionPass

__all__ = ["PartitionPass"]
