"""The saved forms of what a client holds."""

from typing import Any

from ringloom.client.saved import encrypted, interface, parties
from ringloom.storage import Format


def formats() -> tuple[Format[Any], ...]:
    return *interface.FORMATS, *encrypted.FORMATS, *parties.FORMATS
