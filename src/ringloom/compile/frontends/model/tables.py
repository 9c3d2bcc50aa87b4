"""Reads a table that is given as the example: its columns, their ranges, and the way back to the user's own form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ringloom.client import columns as encoding
from ringloom.client.columns import LARGEST_KEY, Column, Floats, Sheet, is_frame, is_missing
from ringloom.compile.tensor.ranges.margins import rounded, widen
from ringloom.errors import InputError


@dataclass(frozen=True, eq=False)
class Table:
    """The calibration as numbers, with the `rows` of the example. `frame` is the example, if that is a DataFrame."""

    columns: tuple[Column, ...]
    values: Floats
    rows: int
    frame: Any = None

    @classmethod
    def of(cls, example: Any, calibration: Any, earlier: Sequence[Column] = ()) -> Self:
        given = example if calibration is None else calibration
        is_one = is_frame(given) or isinstance(given, np.ndarray | Tensor | Sheet)
        first, *sheets = map(Sheet.of, [example, *([given] if is_one else given)])
        if not sheets or not len(first.rows) or not first.cells:
            raise InputError("example or calibration is empty; give at least one typical row")
        names = [Column(name, "float64") for name in first.names or [""] * len(first.cells)]
        if len({column.name for column in names if column.name}) not in (0, len(names)):
            raise InputError("each column of the example needs a name of its own; rename those that repeat")
        cells = zip(
            *([sheet.cells[at] for at in encoding.places_of(names, sheet)] for sheet in (first, *sheets)), strict=True
        )
        dtypes = example.dtypes if is_frame(example) else [None] * len(names)
        columns = tuple(earlier or map(_column, names, map(np.concatenate, cells), dtypes))
        values = np.concatenate([encoding.read(columns, replace(sheet, source="The calibration")) for sheet in sheets])
        return cls(columns, values, len(first.rows), example if is_frame(example) else None)

    def with_categories(self, places: Sequence[int]) -> Self:
        """With these columns of numbers as categories."""
        columns, values = list(self.columns), self.values.copy()
        for at in places:
            known = ~np.isnan(values[:, at])
            categories, values[known, at] = np.unique(values[known, at].astype(columns[at].dtype), return_inverse=True)
            columns[at] = replace(columns[at], dtype="category", categories=tuple(categories.tolist()))
        return replace(self, columns=tuple(columns), values=values)

    def ranges(self, given: object) -> Floats:
        """The low and high end of each column, as [2, columns]. Those not `given` lie generously around the
        calibration.
        """
        ends = np.array([_observed(x[~np.isnan(x)]) for x in self.values.T]).T
        by_name: Mapping[Any, Any] = given if isinstance(given, Mapping) else {} if given is None else {0: given}
        for key, pair in by_name.items():
            places = [at for at, column in enumerate(self.columns) if key in (0, column.name)]
            try:
                low, high = (np.broadcast_to(np.asarray(end, np.float64), len(places)) for end in pair)
            except (TypeError, ValueError):
                low = high = np.array(np.nan)
            if not places or not (np.isfinite(low - high) & (low < high)).all():
                raise InputError(f"ranges must be (low, high) or {{column: (low, high)}}, and has {key!r}: {pair!r}")
            ends[:, places] = low, high
        return ends

    def cells(self, values: Floats) -> list[np.ndarray]:
        """Each column with its categories in place of their numbers. Whole numbers stay floats."""
        cells = []
        for column, x in zip(self.columns, values.T, strict=True):
            if column.categories:
                own = np.array([*column.categories, np.nan], object)[np.nan_to_num(x, nan=-1).astype(int)]
                is_plain = not any(isinstance(each, str) for each in column.categories) and not np.isnan(x).any()
                cells.append(np.array(own.tolist()) if is_plain else own)
            else:
                cells.append(x.astype(np.float32) if column.dtype == "float32" else x)
        return cells

    def as_given(self, values: Floats) -> Any:
        """A DataFrame like the example, or an array."""
        if self.frame is None:
            return np.stack(self.cells(values), 1)
        frame = type(self.frame)(dict(zip(self.frame.columns, self.cells(values), strict=True)))
        kinds = self.frame.dtypes.items()
        return frame.astype({name: kind for name, kind in kinds if getattr(kind, "kind", "O") == "O"})

    def decode(self, columns: Sequence[Column], parts: Mapping[str, Tensor]) -> Floats:
        """Inverts the client's encoding. A column that is not sent takes a value from the calibration."""
        rest = {name: iter(part.double().numpy().T) for name, part in parts.items()}
        values = np.empty((len(next(iter(parts.values()))), len(columns)))
        for column, x, seen in zip(columns, values.T, self.values.T, strict=True):
            flags = [next(rest["flags"]) for _ in range(column.flags)]
            x[:] = np.argmax(flags, 0) if column.categories and not column.plain else np.nanmax([*seen[:64], 0])
            for name in ["numbers"] * column.plain + ["keys"] * column.compared:
                x[:] = next(rest[name])
            if column.missing:
                x[flags[-1] > 0] = np.nan
        return values

    def options(self, columns: Sequence[Column], ranges: Floats) -> dict[str, Any]:
        """The `example`, `calibration` and `ranges` of the parts that encode these columns."""
        parts = as_tensors(columns, self.values)
        is_plain = [column.plain for column in columns]
        ends = {"numbers": tuple(ranges[:, is_plain]), "flags": (0, 1), "keys": (-LARGEST_KEY, LARGEST_KEY)}
        if any(column.plain and column.missing for column in columns):
            is_zeroed = np.array([column.missing for column in columns])[is_plain]
            low, high = ends["numbers"]
            ends["numbers"] = (
                np.where(is_zeroed, np.minimum(low, 0), low),
                np.where(is_zeroed, np.maximum(high, 0), high),
            )
        return {
            "example": tuple(x.new_zeros(self.rows, x.shape[1]) for x in parts.values()),
            "calibration": tuple(parts.values()) if len(parts) > 1 else next(iter(parts.values())),
            "ranges": {position: ends[name] for position, name in enumerate(parts)},
        }


def as_tensors(columns: Sequence[Column], values: Floats) -> dict[str, Tensor]:
    parts = encoding.encode(columns, values).items()
    return {name: torch.from_numpy(x > 0 if name == "flags" else x) for name, x in parts}


def _column(named: Column, cells: np.ndarray, dtype: object) -> Column:
    absent = np.isnan(cells) if cells.dtype.kind == "f" else np.array([is_missing(cell) for cell in cells], bool)
    present = cells[~absent].tolist() if cells.dtype.kind not in "biuf" else cells[~absent]
    column = replace(named, missing=bool(absent.any()))
    kinds = {np.asarray(cell).dtype.kind for cell in present[:10_000]}
    if (listed := getattr(dtype, "categories", None)) is not None:
        return replace(column, dtype="category", categories=tuple(dict.fromkeys([*listed.tolist(), *present])))
    if kinds == {"b"}:
        return replace(column, dtype="bool", categories=(False, True))
    if kinds <= set("iuf"):
        is_whole = bool(kinds) and "f" not in kinds
        return replace(column, dtype="int64" if is_whole else "float32" if cells.dtype == np.float32 else "float64")
    if not kinds <= set("biufU") or cells.dtype.kind in "mM":
        raise InputError(f"column {named.name!r} holds neither numbers nor strings; convert it, or leave it out")
    return replace(column, dtype="category", categories=tuple(sorted(set(present), key=str)))


def _observed(x: Floats) -> tuple[float, float]:
    """A column's range. It gets at least its whole width on each side, as many columns mostly rest at one value."""
    seen = torch.from_numpy(x if len(x) else np.zeros(1))
    low, high = widen(seen, seen)
    width = (seen.max() - seen.min()).item()
    ends = torch.tensor(
        [min(low, seen.min().item() - width), max(high, seen.max().item() + width)], dtype=torch.float64
    )
    least, most = rounded(*ends)
    return least.item(), most.item()
