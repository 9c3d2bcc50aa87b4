"""Capture, passes and pipelines.

Names load on first use, so that running a saved circuit never imports the capture code.
"""

from ringloom.exports import declared_in_stub, on_first_use

__all__, __getattr__ = on_first_use(__name__, declared_in_stub(__name__))


def __dir__() -> list[str]:
    return __all__
