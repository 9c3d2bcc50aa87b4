"""The example and the calibration of `ringloom build`, from its files and shapes."""

import csv
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringloom.cli.data import read_named, read_with_header
from ringloom.cli.table import CsvOptions, as_text
from ringloom.client.columns import Sheet
from ringloom.compile.frontends.foreign import estimator_of, input_dtype
from ringloom.errors import FormatError, InputError


def _read_frame(path: Path, options: CsvOptions) -> Any:
    """CSV as pandas reads it, which is how an estimator will have seen its columns' types."""
    import pandas as pd

    try:
        text = io.StringIO(as_text(path.read_bytes()), newline=None)
        # pandas would take the surplus cells of a first row for an index, and shift all the columns.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            form = {"decimal": options.decimal or ".", "skiprows": options.skip_rows, "index_col": False}
            return pd.read_csv(text, sep=None, engine="python", **form)  # type: ignore[call-overload]
    except FormatError as error:
        raise FormatError(f"{path}: {error}.") from None
    except (ValueError, csv.Error, pd.errors.ParserWarning) as error:
        raise FormatError(f"{path} is no table ({str(error).strip()}). Give CSV with a header row.") from None


def read_samples(
    model: object,
    examples: tuple[torch.Tensor, ...],
    sizes: Sequence[tuple[int, ...]],
    files: Sequence[Path],
    options: CsvOptions,
    may_be_table: bool,
) -> dict[str, Any]:
    """Arguments of `build`. A header gives the columns names, and a file of several tensors gives the inputs theirs."""
    if len(files) == 1 and files[0].suffix == ".safetensors" and len(named := read_named(files[0])) > 1:
        tensors = {name: torch.tensor(x) for name, x in named.items()}
        rows = sizes[0][0] if sizes else 1
        return {"kwargs": {name: x[:rows] for name, x in tensors.items()}, "calibration": tensors}
    if len(files) == 1 and estimator_of(model) is not None and files[0].suffix.lower() == ".csv":
        frame = _read_frame(files[0], options)
        names = (
            options.columns.split(",") if options.columns else getattr(estimator_of(model), "feature_names_in_", frame)
        )
        if absent := [name for name in names if name not in frame]:
            raise InputError(f"{files[0]} lacks the columns {absent}. It has {list(frame)}.")
        return {"example": frame[list(names)].head(sizes[0][0] if sizes else 1), "calibration": frame[list(names)]}
    dtype = input_dtype(model)
    examples = tuple(torch.zeros(shape, dtype=dtype) for shape in sizes) or examples
    if files and examples and len(files) != len(examples):
        raise InputError(f"The model has {len(examples)} inputs. Give --calibration once for each, in order.")
    read = [
        read_with_header(path, tuple(examples[at].shape) if examples else None, options)
        for at, path in enumerate(files)
    ]
    samples = tuple(torch.from_numpy(values) for values, _ in read)
    examples = examples or tuple(torch.atleast_1d(sample)[:1].to(dtype) for sample in samples)
    if not examples:
        raise InputError("The shapes of the inputs are not known. Give --shape once for each input.")
    names = read[0][1] if may_be_table and len(read) == 1 and examples[0].dtype == dtype else None
    if names and all(names) and examples[0].shape[1:] == samples[0].shape[1:] == (len(names),):
        table = read[0][0]
        first = np.resize(table, examples[0].shape)
        example, calibration = (Sheet(names, list(x.T), range(len(x))) for x in (first, table))
        return {"example": example, "calibration": calibration}
    return {"example": examples, "calibration": [samples] if samples else None}
