"""Inputs by name. A circuit knows each input by its position, and one that was given in `kwargs` also by its name."""

from collections.abc import Collection, Mapping, Sequence

from ringloom.support.errors import InputError

Names = Sequence[str | None]
"""The name of each position, if it has one."""


def label(names: Names, position: int) -> str:
    """What a message calls an input."""
    return names[position] or str(position)


def position_of(names: Names, name: object, giver: str, noun: str = "input") -> int:
    if not isinstance(name, str) or name not in names:
        known = [each for each in names if each is not None]
        way_out = f"The names are {known}" if known else f"No {noun} has a name, so give its position"
        raise InputError(f"{giver} names the {noun} {name!r}, and there is none of that name. {way_out}.")
    return names.index(name)


def take_named(names: Names, values: Sequence[object], giver: str) -> tuple[tuple[object, ...], dict[int, object]]:
    """Splits the arguments of a call into those in order, and the entries of a last mapping by their positions."""
    if not (any(names) and values and isinstance(last := values[-1], Mapping)):
        return tuple(values), {}
    return tuple(values[:-1]), {position_of(names, name, giver): value for name, value in last.items()}


def merged(
    names: Names, wanted: Collection[int], ordered: Sequence[object], named: Mapping[int, object], giver: str
) -> tuple[object, ...]:
    """A value for each of the `wanted` positions: the one that is `named`, or else the next of those in order."""
    unnamed = [position for position in wanted if position not in named]
    if lacking := [label(names, position) for position in unnamed[len(ordered) :]]:
        raise InputError(f"{giver} lacks the input{'s' * (len(lacking) > 1)} {', '.join(lacking)}.")
    if len(ordered) > len(unnamed):
        raise InputError(
            f"{giver} has {len(ordered) - len(unnamed)} more than its {len(wanted)} inputs. Give each once."
        )
    values = {**named, **dict(zip(unnamed, ordered, strict=True))}
    return tuple(values[position] for position in wanted)
