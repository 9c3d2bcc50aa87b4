"""Tells a library's check of its arguments from a branch, so that a trace can take the check as passed."""

import dis
import os
from collections.abc import Sequence
from types import FrameType

from ringloom.compile.frontends.model.sources import LIBRARIES

_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


def passing_answer(frames: Sequence[FrameType]) -> bool | None:
    """If a library asks for a tensor's truth only to raise an error, the answer with which it does not."""
    frame = next((each for each in frames if each.f_code.co_name != "__torch_function__"), None)
    if frame is None:
        return None
    file = frame.f_code.co_filename
    if not (file.startswith(LIBRARIES) or any(folder in file for folder in _INSTALLED)):
        return None
    names = [each.opname for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    jump, *rest = (name for name in names if name not in ("TO_BOOL", "EXTENDED_ARG"))
    if not (jump.startswith("POP_JUMP") and jump.endswith(("TRUE", "FALSE"))):
        return None
    end = next((name for name in rest if "JUMP" in name or name.startswith(("RETURN", "RAISE", "YIELD"))), "")
    return jump.endswith("TRUE") if end.startswith("RAISE") else None
