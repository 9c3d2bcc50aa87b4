"""From tensors to tensors that are laid out in slots."""

from ringloom.compile.passes.packing.pack import PackPass

__all__ = ["PackPass"]
