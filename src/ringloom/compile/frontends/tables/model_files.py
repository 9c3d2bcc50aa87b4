"""Loads the files that XGBoost, LightGBM and CatBoost save, which are told apart by their content.

Their parsers can end the process on a damaged file, so another process tries it first: this module, as a program.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ringloom.support.errors import CaptureError, FormatError

_HEAD_BYTES = 4096
_TRIAL_SECONDS = 300
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def _xgboost(path: Path) -> Any:
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    # An estimator stops at its best iteration, and a Booster would not.
    best = booster.attr("best_iteration") if booster.attr("scikit_learn") else None
    is_linear = json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear"
    return booster if best is None or is_linear else booster[: int(best) + 1]


def _lightgbm(path: Path) -> Any:
    import lightgbm

    text = path.read_text("utf-8")
    if "\nend of trees" not in text or text.count("\nparameters:") != text.count("\nend of parameters"):
        raise EOFError
    return lightgbm.Booster(model_str=text)


def _catboost(path: Path, form: str = "cbm") -> Any:
    import catboost

    if form == "json":
        json.loads(path.read_bytes())  # CatBoost takes JSON that breaks off as a model without trees.
    return catboost.CatBoost().load_model(str(path), form)


class _Format(NamedTuple):
    library: str
    start: bytes  # a regular expression
    load: Callable[[Path], Any]


_FORMATS = (
    _Format("XGBoost", rb'\s*\{(\s*"|[LlIiU].{1,8})(learner|Config|version)', _xgboost),
    _Format("LightGBM", rb"tree\r?\n", _lightgbm),
    _Format("CatBoost", rb"CBM1", _catboost),
    _Format(
        "CatBoost",
        rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"',
        lambda path: _catboost(path, "json"),
    ),
)


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """By its first field, the version of the format; or else by its name, so that damage is reported as such."""
    return _head(Path(path)).startswith(b"\x08") or Path(path).suffix == ".onnx"


def load_booster(path: str | os.PathLike[str]) -> Any:
    """The `Booster` or `CatBoost` in a file, or None if it is no such file."""
    path = Path(path)
    if (found := _format_of(path)) is None:
        return None
    if importlib.util.find_spec(package := found.library.lower()) is None:
        raise CaptureError(f"{path} is a model of {found.library}. Install that with: pip install {package}")
    damaged = FormatError(
        f"{path} is a damaged model of {found.library}, or one from a newer release. Write it again with save_model."
    )
    if _ends_a_process(path):
        raise damaged
    try:
        return found.load(path)
    except ImportError:
        raise
    except Exception as error:  # It is another library's code, and may raise anything.
        raise damaged from error


def _head(path: Path) -> bytes:
    """Empty for what is no file that can be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _format_of(path: Path) -> _Format | None:
    head = _head(path)
    if _PICKLE.match(head):
        raise FormatError(
            f"{path} is a pickle, and loading one can run any code. Write the model with save_model, or load it "
            "yourself and pass it to build."
        )
    if re.match(rb'\s*\{\s*"name":\s*"tree"', head):
        raise FormatError(f"{path} is from LightGBM's dump_model, which it cannot load. Write it with save_model.")
    return next((each for each in _FORMATS if re.match(each.start, head, re.DOTALL)), None)


def _ends_a_process(path: Path) -> bool:
    """An exception does not count: it gives the status 1, and is safe to meet again."""
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        trial = subprocess.run(command, env=environment, capture_output=True, timeout=_TRIAL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return True
    return trial.returncode not in (0, 1)


if __name__ == "__main__" and (_found := _format_of(Path(sys.argv[1]))):
    _found.load(Path(sys.argv[1]))
