"""Loads the model that `ringloom build` names. A module or a .pt2 file runs code: take only one that you trust."""

import importlib
import logging
import os
import runpy
import sys
from functools import reduce
from pathlib import Path

import torch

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
