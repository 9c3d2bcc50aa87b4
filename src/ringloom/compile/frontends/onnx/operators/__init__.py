"""The operators of `ai.onnx` in PyTorch, one family a module. Importing a module enters its operators in the table.

Each takes a node's inputs in order and its attributes by name, so what has moved from an attribute to an input between
two opsets needs no case of its own. An attribute that a function does not take gets the node refused.
"""

from ringloom.compile.frontends.onnx.operators import elementwise, images, layers, rearrangements, recurrent, reductions
from ringloom.compile.frontends.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS", "elementwise", "images", "layers", "rearrangements", "recurrent", "reductions"]
