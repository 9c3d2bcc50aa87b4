"""Warns of a loaded object that protects less than its user may think. It came from a file, and so from anyone."""

import sys
import warnings
from collections.abc import Iterator
from typing import TypeVar

from ringloom.ckks import EvaluationKeys, PublicKey, SecretKey
from ringloom.client.interface import Interface

T = TypeVar("T")


def risks(loaded: object) -> Iterator[str]:
    """A warning for each way in which a loaded interface, key or holder of one protects less than it seems to."""
    subject = getattr(loaded, "interface", loaded)
    if isinstance(subject, Interface | SecretKey | PublicKey | EvaluationKeys) and subject.config.security is None:
        yield (
            f"INSECURE: this {type(loaded).__name__} has toy parameters (security=None). The data is not protected: "
            "anyone can read what is encrypted with it. Ask for one with 128-bit security, unless this is a test."
        )
    if isinstance(subject, Interface) and subject.floods and not subject.floods_enough():
        yield "NOT SHAREABLE: the noise flooding is too weak to hide the key. Show no decrypted result to the server."


def with_warnings(loaded: T) -> T:
    """Warns at every load, and past a filter that ignores all warnings. One that names the message silences it."""
    caller = sys._getframe(2)
    place = caller.f_code.co_filename, caller.f_lineno
    for risk in risks(loaded):
        if _is_ignored_unseen(risk):
            warnings.showwarning(UserWarning(risk), UserWarning, *place)
        else:
            warnings.warn_explicit(risk, UserWarning, *place, module=caller.f_globals.get("__name__"))
    return loaded


def _is_ignored_unseen(text: str) -> bool:
    for action, message, category, module, _ in warnings.filters:
        if issubclass(UserWarning, category) and module is None and (message is None or message.match(text)):
            return action == "ignore" and message is None
    return False
