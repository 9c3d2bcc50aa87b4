"""The rules that lower ATen calls on encrypted tensors, one family a module. Other calls are decomposed into these."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
