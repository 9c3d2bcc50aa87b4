"""From operations on tensors to operations on vectors of slots."""

from ringloom.compile.passes.packing.pack import Pack, Packing, PackingRequest

__all__ = ["Pack", "Packing", "PackingRequest"]
