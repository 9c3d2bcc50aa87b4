"""The built-in passes: one package for each family, one module for each pass."""

import pkgutil
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module


@cache
def built_in_passes() -> dict[str, type]:
    """Every pass class below this package, by the pass's name: each public dataclass with a `name` and a `run`."""
    found: dict[str, type] = {}
    for entry in pkgutil.walk_packages(__path__, f"{__name__}."):
        for title, item in vars(import_module(entry.name)).items():
            if not (isinstance(item, type) and is_dataclass(item) and item.__module__ == entry.name):
                continue
            name = getattr(item, "name", None)
            if (
                isinstance(name, str)
                and hasattr(item, "run")
                and title[0] != "_"
                and found.setdefault(name, item) is not item
            ):
                raise RuntimeError(f"two passes are named {name!r}")
    return dict(sorted(found.items()))
