"""From the program's results to the user's: units, rows, dtypes, indices and labels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.layout import Floats
from ringloom.support.arrays import dtype_name, installed_torch, on_host

if TYPE_CHECKING:
    from ringloom.client.interface import Output


def from_chunks(spec: Output, values: Floats, rows: int | None) -> Floats:
    """A result in the user's units, from its unpacked chunks in the program's."""
    chunks = values * on_host(spec.unit)
    return np.asarray(chunks[0] if rows is None else chunks.reshape(-1, *chunks.shape[2:])[:rows])


@np.errstate(all="ignore")
def as_given(spec: Output, values: Floats, wrong: NDArray[np.bool_] | None = None, numpy: bool = False) -> Any:
    """As the user's function would give it. With `wrong`, those rows are NaN, and so whole numbers are floats."""
    name = dtype_name(spec.dtype)
    if spec.choice is not None:
        result = spec.choice.decode(values)
        name = result.dtype.name if spec.choice.labels else name
    else:
        result = values if "float" in name else values.round().astype(np.int64)
    if result.dtype.kind == "U":
        result, name, numpy = result.astype(object), "object", True
    if wrong is not None:
        name = name if "float" in name or name == "object" else "float64" if np.dtype(name).itemsize > 2 else "float32"
        result = np.where(wrong.reshape(wrong.shape + (1,) * (result.ndim - wrong.ndim)), np.nan, result)
    if numpy or (torch := installed_torch()) is None:
        return np.asarray(result, "float32" if name == "bfloat16" else name)
    return torch.from_numpy(np.array(result)).to(getattr(torch, name))
