"""Loads what `ringloom build` names: the model, its example and its calibration.

A module or a .pt2 file runs code: take only one that you trust.
"""

import importlib
import logging
import os
import runpy
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringloom.cli.data import bytes_of, read_named, read_with_header
from ringloom.cli.sheets import read_frame
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import Sheet
from ringloom.compile.frontends.foreign import estimator_of, fitted_names, input_dtype
from ringloom.compile.frontends.tables.model_files import is_onnx, load_booster
from ringloom.support.errors import FormatError, InputError


def load_model(name: str) -> tuple[object, tuple[torch.Tensor, ...]]:
    """A model from a file, `MODULE:ATTRIBUTE` or `FILE.py:ATTRIBUTE`, and the examples in it."""
    if name.endswith(".pt2"):
        return _load_exported(name)
    if (booster := load_booster(name)) is not None:
        return booster, ()
    if is_onnx(name):
        return name, ()
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise InputError(
            f"{name} names no model. Give a .pt2 file from torch.export.save, an .onnx file, a file from the "
            "save_model of XGBoost, LightGBM or CatBoost, or MODULE:ATTRIBUTE."
        )
    sys.path.insert(0, os.path.abspath(Path(source).parent if source.endswith(".py") else "."))
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:  # It is the user's own code, and may raise anything.
        raise InputError(f"Importing {source} failed with {type(error).__name__}: {error}") from error
    first, *rest = attribute.split(".")
    try:
        model = reduce(getattr, rest, names[first])
    except (KeyError, AttributeError):
        raise InputError(f"{source} has no attribute {attribute}. Check its spelling.") from None
    if isinstance(model, type):
        raise InputError(f"{name} is a class. Name an instance that holds its trained weights.")
    return model, ()


def _load_exported(name: str) -> tuple[object, tuple[torch.Tensor, ...]]:
    if not os.path.isfile(name):
        raise FormatError(f"There is no file {name}. Check the path.")
    # PyTorch logs a whole traceback before it raises.
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True
    try:
        program = torch.export.load(name)
    except Exception as error:  # torch.export raises many kinds on a damaged archive.
        raise FormatError(
            f"{name} cannot be loaded: it is damaged, from torch.save, or from another version of PyTorch. "
            f"Write it with torch.export.save of PyTorch {torch.__version__}."
        ) from error
    finally:
        log.disabled = was_disabled
    inputs = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    if not all(isinstance(value, torch.Tensor) for value in values):
        raise InputError(f"{name} has inputs that are not tensors. Export a module that takes tensors only.")
    # A dynamic size counts as that of the exported example.
    return program, tuple(torch.zeros([int(size) for size in value.shape], dtype=value.dtype) for value in values)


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
