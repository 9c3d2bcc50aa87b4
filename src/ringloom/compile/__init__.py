"""Capture, passes and pipelines.

Names load on first use, so that running a saved circuit never imports the capture code.
"""

from lazy_loader import attach_stub as _attach_stub

from ringloom.support.installation import with_advice as _with_advice

_load, __dir__, __all__ = _attach_stub(__name__, __file__)
__getattr__ = _with_advice(__name__, _load)
