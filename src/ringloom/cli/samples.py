"""The example and the calibration of `ringloom build`, from its files and shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringloom.cli.data import bytes_of, read_named, read_with_header
from ringloom.cli.sheets import read_frame
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import Sheet
from ringloom.compile.frontends.foreign import estimator_of, fitted_names, input_dtype
from ringloom.support.errors import InputError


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
    if len(files) == 1 and estimator_of(model) is not None:
        if files[0].suffix.startswith((".npy", ".safetensors")):
            table = np.atleast_1d(read_with_header(files[0], None, options)[0])
        else:
            fitted, method = options.names or fitted_names(model), getattr(model, "predict", model)
            table = read_frame(bytes_of(files[0]), str(files[0]), options, fitted, method if callable(method) else None)
        return {"example": table[: sizes[0][0] if sizes else 1], "calibration": table}
    dtype = input_dtype(model)
    examples = tuple(torch.zeros(shape, dtype=dtype) for shape in sizes) or examples
    if files and examples and len(files) != len(examples):
        raise InputError(f"The model has {len(examples)} inputs. Give --calibration once for each, in order.")
    takes_names = may_be_table and len(files) == 1 and all(x.dtype == dtype and x.ndim == 2 for x in examples)
    read = [
        read_with_header(path, tuple(examples[at].shape) if examples else None, options, takes_names=takes_names)
        for at, path in enumerate(files)
    ]
    samples = tuple(torch.from_numpy(values) for values, _ in read)
    examples = examples or tuple(torch.atleast_1d(sample)[:1].to(dtype) for sample in samples)
    if not examples:
        raise InputError("The shapes of the inputs are not known. Give --shape once for each input.")
    names = read[0][1] if takes_names else None
    if names and examples[0].shape[1:] == samples[0].shape[1:] == (len(names),):
        table = read[0][0]
        first = np.resize(table, examples[0].shape)
        example, calibration = (Sheet(names, list(x.T), range(len(x))) for x in (first, table))
        return {"example": example, "calibration": calibration}
    return {"example": examples, "calibration": [samples] if samples else None}
