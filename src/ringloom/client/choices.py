"""Indices as results. The server marks every index that would be right, and the client picks one of those.

So a near tie gives one of the tied indices, and never a blend of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Label = str | int | float | bool


@dataclass(frozen=True)
class Choice:
    """Along the axis `distinct` no index repeats, as in a sort. With `labels`, the user gets those and not indices."""

    distinct: int | None = None
    labels: tuple[Label, ...] = ()

    def indices(self, marks: NDArray[np.float64]) -> NDArray[np.int64]:
        """From marks along a last axis, which are near 1 for an index that would be right."""
        if self.distinct is None:
            return _best(marks, 0)
        marks = np.moveaxis(marks, self.distinct, 0)
        # Each index suits a run of places, so the one whose run ends first has to go first.
        ends = np.where(marks > 0.5, np.arange(len(marks)).reshape(-1, *[1] * (marks.ndim - 1)), 0).max(0)
        is_free, chosen = np.ones(marks.shape[1:], bool), []
        for own in marks:
            chosen.append(_best(np.where(is_free, np.nan_to_num(own), -np.inf), ends / len(marks)))
            np.put_along_axis(is_free, chosen[-1][..., None], False, -1)
        return np.stack(chosen, self.distinct)

    def decode(self, marks: NDArray[np.float64]) -> NDArray[Any]:
        return np.asarray(np.array(self.labels)[self.indices(marks)] if self.labels else self.indices(marks))


def _best(marks: NDArray[np.float64], delay: Any) -> NDArray[np.int64]:
    """The first marked index among those of the least delay, or else the one that comes closest."""
    return np.asarray(np.where(marks > 0.5, 2 - delay, marks).argmax(-1))
