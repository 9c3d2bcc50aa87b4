"""Lets a package load its names on first use, so that a command imports only the layers that it needs."""

import ast
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.resources import files
from typing import Any

from ringloom.installation import naming_what_to_install


def declared_in_stub(package: str) -> dict[str, str]:
    """The exports that a package's `__init__.pyi` imports, so that type checkers and Python read one list."""
    exports: dict[str, str] = {}
    for node in ast.parse(files(package).joinpath("__init__.pyi").read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and node.module:
            exports[node.module] = " ".join((exports.get(node.module, ""), *(name.name for name in node.names)))
    return exports


def on_first_use(package: str, exports: Mapping[str, str]) -> tuple[list[str], Callable[[str], Any]]:
    """A package's `__all__` and `__getattr__`, from the names, separated by spaces, that each module supplies."""
    homes = {name: module for module, names in exports.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with naming_what_to_install(f"{package}.{name}"):
            value = getattr(import_module(homes[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), load
