"""The operators of `ai.onnx` in PyTorch, one family a module. Importing a module enters its operators in the table.

Each takes a node's inputs in order and its attributes by name, so what has moved from an attribute to an input between
two opsets needs no case of its own. An attribute that a function does not take gets the node refused, unless it has its
default value. A subgraph comes as a function. An operator also gets these, if it has a parameter of that name:

- `opset`: the model's version of the operator's domain.
- `outputs`: how many outputs the node has.
- `on_arrays`: the node itself, as a function from arrays to its first result.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
