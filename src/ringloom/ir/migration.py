"""Brings program text of an earlier dialect version up to today's. All text that is read passes through here.

To change the name, the operands, the attributes or the meaning of an operation, raise `ringloom.dialect_version` in
`program.py`, and add the step from the previous version to `STEPS`. An operation that is retired keeps its
`define_operation`, in this file, so that earlier text still parses. A new operation needs no step.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ringloom.ir.attributes import get_attribute, set_attribute
from ringloom.support.errors import FormatError

VERSION_ATTRIBUTE = "ringloom.dialect_version"


class Migration(NamedTuple):
    """`rewrite` changes a module in place. The module is parsed and not verified, and may come from anyone."""

    to_version: str
    rewrite: Callable[[ModuleOp], None]


STEPS: dict[str, Migration] = {}
"""By the version that each starts from."""


def migrate(module: ModuleOp, name: str) -> ModuleOp:
    """Takes every step from the module's version on. A version without a step is left for the readiness check."""
    while isinstance(version := get_attribute(module, VERSION_ATTRIBUTE), str) and (step := STEPS.get(version)):
        try:
            step.rewrite(module)
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{name} is not a valid program of dialect version {version}: {error}") from None
        set_attribute(module, VERSION_ATTRIBUTE, step.to_version)
    return module
