"""What a user lets a service's interface ask for: inputs in the clear, and toy parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral

from ringloom.client.interface import Interface
from ringloom.client.names import position_of
from ringloom.support.errors import InputError, SecurityError


@dataclass(frozen=True)
class Consent:
    """An input that is listed in `public` may go in the clear. It stays encrypted unless the interface asks that."""

    public: Collection[int | str]
    allow_insecure: bool

    def __post_init__(self) -> None:
        public = self.public
        is_list = isinstance(public, Collection) and not isinstance(public, str | bytes | Mapping)
        if not is_list or any(isinstance(each, bool) or not isinstance(each, str | Integral) for each in public):
            raise InputError(f"public is a list of inputs by name or position, such as [1], and not {public!r}.")

    def check(self, interface: Interface, url: str) -> None:
        """Raises `SecurityError` if the interface protects less than the user agreed to."""
        if interface.config.security is None and not self.allow_insecure:
            raise SecurityError(
                f"{url} serves a circuit that was built with security=None, and data encrypted for it is not safe. "
                "Ask for one with 128-bit security, or pass allow_insecure=True (--allow-insecure) for a test."
            )
        agreed = {_position(interface, each) for each in self.public}
        asked = {at: spec for at, spec in enumerate(interface.inputs) if spec.public}
        if refused := [at for at in asked if at not in agreed]:
            inputs = ", ".join(
                f"input {at} ({asked[at].name!r})" if asked[at].name else f"input {at}" for at in refused
            )
            needed = [spec.name or at for at, spec in asked.items()]
            options = " ".join(f"--public {at}" for at in asked)
            raise SecurityError(
                f"{url} asks for {inputs} in the clear, so nothing was sent. If the service may read that, pass "
                f"public={needed} ({options}). Otherwise ask its operator for a circuit that takes it encrypted."
            )


def _position(interface: Interface, given: int | str) -> int:
    if isinstance(given, str):
        return position_of(interface.names, given, "public= (--public)")
    count = len(interface.inputs)
    if not 0 <= given < count:
        raise InputError(f"public= (--public) names input {given}, but the positions are from 0 to {count - 1}.")
    return int(given)
