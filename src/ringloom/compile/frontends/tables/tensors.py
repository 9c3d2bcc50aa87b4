"""A PyTorch function of a table. It gets one tensor, in which a category is its position in the column's type."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringloom.client.columns import Column, read
from ringloom.compile.frontends.tables.features import Source
from ringloom.compile.frontends.tables.table import Table
from ringloom.support.errors import InputError, PlanningError


class Reordered(nn.Module):
    """Hands a function the columns of an interface in the order of its own example."""

    def __init__(self, function: Any, order: Sequence[int]) -> None:
        super().__init__()
        self.function = function.module() if isinstance(function, torch.export.ExportedProgram) else function
        self.order = list(order)

    def forward(self, x: Tensor) -> Any:
        return self.function(x[:, self.order])


def options_of(
    options: Mapping[str, Any], table: Table, earlier: Sequence[Column]
) -> tuple[dict[str, Any], tuple[Column, ...]]:
    """The `function`, `calibration` and `ranges` to capture, and the columns."""
    columns = tuple(map(_column, table.sources(), table.dtypes))
    function, ranges, places = options["function"], options["ranges"], list(range(len(columns)))
    if earlier:
        places = table.places(earlier)
        if len(places) != len(columns):
            raise _unfit(f"it has {len(places)} columns, and the example {len(columns)}")
        for old, new in zip(earlier, (columns[at] for at in places), strict=True):
            if new.categories and new.categories[: len(old.categories) or None] != old.categories:
                raise _unfit(f"it numbers the categories of {old.name!r} otherwise, as {list(old.categories)}")
        if places != sorted(places):
            function = Reordered(function, list(map(places.index, range(len(places)))))
        columns = tuple(earlier)
    values = read(columns, table.sheet)
    is_named = isinstance(ranges, Mapping) and 0 not in ranges
    return {
        "function": function,
        "calibration": None if options["calibration"] is None else torch.from_numpy(values),
        "ranges": tuple(table.ranges(ranges, dict(zip(places, values.T, strict=True)))) if is_named else ranges,
    }, columns


def _column(source: Source, dtype: Any) -> Column:
    if (listed := getattr(dtype, "categories", None)) is not None:
        categories = tuple(listed.tolist())
        if all(isinstance(each, str | int | float) for each in categories):
            return Column(source.name, "category", categories)
    if source.dtype == "category" or listed is not None:
        raise InputError(
            f"{source} does not hold numbers. Leave it out, convert it, or give it the type `category` with the "
            "categories that the function expects. The interface will show those to every client."
        )
    return Column(source.name, source.dtype, (False, True) if source.dtype == "bool" else ())


def _unfit(reason: str) -> PlanningError:
    return PlanningError(
        f"The interface does not suit this example: {reason}. Build without interface= and make new keys."
    )
