"""Capture, passes and pipelines.

Names load on first use, so that running a saved circuit never imports the capture code.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "ringloom.pipeline": (
        "Compilation CompileWorkspace DecisionRecord Pass PassError PassReport PassResult PassStats Pipeline "
        "RewritePass Rewriter"
    ),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringloom.compile' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
