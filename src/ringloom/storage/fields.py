"""Typed, bounded access to JSON that came from an untrusted file."""

import math
import re
import reprlib
from collections.abc import Collection, Iterator
from typing import NoReturn, TypeAlias

from ringloom.support.errors import FormatError

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"
# The `id` of an object, and a name in it.
_Member: TypeAlias = tuple[int, str]

_INT64_MAX = 2**63 - 1
# The most characters of a refused value that a message shows.
_SHOWN = 200
# A member costs a hundred times as much memory here as it does in the file.
MAX_MEMBERS = 1 << 18


class Fields:
    """One JSON value and the path to it. Every accessor returns the stated type or raises `FormatError`.

    It notes which members are looked at, so that a file can be refused for one that its reader does not know.
    """

    def __init__(self, value: Json, path: str, seen: set[_Member] | None = None, member: _Member | None = None) -> None:
        self._value = value
        self._path = path
        self._seen = set() if seen is None else seen
        self._member = member

    @property
    def value(self) -> Json:
        if self._member:
            self._seen.add(self._member)
        return self._value

    def unread(self) -> Iterator[str]:
        """The path of each member, at any depth, whose value nobody has looked at."""
        pending = [(self._value, self._path)]
        while pending:
            value, path = pending.pop()
            if isinstance(value, list):
                pending += [(item, f"{path}[{at}]") for at, item in enumerate(value) if isinstance(item, list | dict)]
            elif isinstance(value, dict):
                for name, item in value.items():
                    if (id(value), name) in self._seen:
                        pending.append((item, f"{path}.{name}"))
                    else:
                        yield f"{path}.{name}"

    def refuse(self, expected: str) -> NoReturn:
        raise FormatError(f"{self._path} should be {expected}, but is {reprlib.repr(self.value)[:_SHOWN]}")

    def __getitem__(self, name: str) -> "Fields":
        """A member of an object. An absent one reads as null."""
        if not isinstance(value := self.value, dict):
            self.refuse("an object")
        return Fields(value.get(name), f"{self._path}.{name}", self._seen, (id(value), name))

    def __bool__(self) -> bool:
        return self.value is not None

    def members(self) -> dict[str, "Fields"]:
        if not isinstance(value := self.value, dict) or len(value) > MAX_MEMBERS:
            self.refuse(f"an object of at most {MAX_MEMBERS} members")
        return {
            name: Fields(item, f"{self._path}[{reprlib.repr(name)}]", self._seen, (id(value), name))
            for name, item in value.items()
        }

    def entries(self, least: int = 0, most: int = MAX_MEMBERS) -> list["Fields"]:
        if not isinstance(self.value, list) or not least <= len(self.value) <= most:
            self.refuse(f"a list of {least} to {most} entries")
        return [Fields(value, f"{self._path}[{index}]", self._seen) for index, value in enumerate(self.value)]

    def integer(self, low: int = 0, high: int = _INT64_MAX) -> int:
        if type(self.value) is not int or not low <= self.value <= high:
            self.refuse(f"an integer from {low} to {high}")
        return self.value

    def integers(self, low: int = 0, high: int = _INT64_MAX, most: int = _INT64_MAX) -> tuple[int, ...]:
        if not isinstance(self.value, list) or len(self.value) > most:
            self.refuse("a list" + f" of at most {most} entries" * (most < _INT64_MAX))
        return tuple(Fields(value, f"{self._path}[{at}]").integer(low, high) for at, value in enumerate(self.value))

    def number(self, low: float = -1e308, high: float = 1e308) -> float:
        value = self.value
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            self.refuse(f"a number from {low:g} to {high:g}")
        return float(value)

    def boolean(self) -> bool:
        if not isinstance(self.value, bool):
            self.refuse("true or false")
        return self.value

    def text(self) -> str:
        if not isinstance(self.value, str):
            self.refuse("a string")
        return self.value

    def choice(self, options: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in options:
            self.refuse("one of " + ", ".join(options))
        return self.value

    def hexadecimal(self, size: int) -> bytes:
        if not isinstance(self.value, str) or not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", self.value):
            self.refuse(f"{size} bytes in hexadecimal")
        return bytes.fromhex(self.value)

    def shape(self, most_elements: int = _INT64_MAX, least_size: int = 0) -> tuple[int, ...]:
        shape = self.integers(least_size, most=32)
        if math.prod(max(size, 1) for size in shape) > most_elements:
            self.refuse(f"a shape of at most {most_elements} elements")
        return shape
