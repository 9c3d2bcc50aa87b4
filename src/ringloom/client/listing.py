"""The columns, categories and labels of an interface in words, in full. A user's text stands in quotes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ringloom.client.choices import Label
from ringloom.client.columns import Column

if TYPE_CHECKING:
    from ringloom.client.interface import Interface, Output


def _listed(labels: Iterable[Label]) -> str:
    return ", ".join(map(repr, labels))


def of_column(column: Column) -> str:
    """What it accepts, apart from its range."""
    facts = []
    if column.categories:
        facts.append(_listed(column.categories) + (", or any other" if column.others else ""))
    if column.limits:
        facts.append("defined from {:g} to {:g}".format(*column.limits))
    if column.missing:
        facts.append("may be missing")
    if column.place:
        facts.append("at position {} (from 0) of the example's {}".format(*column.place))
    return "; ".join(facts)


def of_result(spec: Output) -> str:
    kinds = {"columns": spec.names, "labels": spec.choice.labels if spec.choice else ()}
    return "; ".join(f"{kind} {_listed(labels)}" for kind, labels in kinds.items() if labels)


def shown_by(interface: Interface) -> Iterator[str]:
    """A line for each column and for each result with names or labels, below a heading."""
    lines = [
        f"Column {column.name or at!r}: {'; '.join(filter(None, (column.dtype, of_column(column))))}"
        for at, column in enumerate(interface.columns)
    ]
    lines += [f"Result {at}: {words}" for at, spec in enumerate(interface.outputs) if (words := of_result(spec))]
    if lines:
        yield "The interface shows these to every client:"
        yield from (f"  {line}" for line in lines)
