"""Loads the weights that an ONNX model keeps in other files, and keeps the model from naming any file that it likes."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from ringloom.support.errors import FormatError


def load_external_data(model: onnx.ModelProto, path: Path | None) -> None:
    """Puts all weights into the model, which was read from `path`, if from a file."""
    for tensor in filter(uses_external_data, _tensors(model)):
        if path is None:
            raise FormatError(
                f"The model keeps its weight {tensor.name!r} in another file. Give build the model's path, or load the "
                "model with its external data."
            )
        (location,) = (entry for entry in tensor.external_data if entry.key == "location")
        file = _allowed(path, location.value)
        location.value = file.name
        load_external_data_for_tensor(tensor, str(file.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT


def _allowed(model: Path, location: str) -> Path:
    """The real file at a location. It lies under the model's folder, or beside the file that the model is a link to.

    The second is how a Hugging Face cache keeps a model: both are links into one folder of blobs.
    """
    file = (model.parent / location).resolve()
    is_relative = not PurePath(location).anchor and ".." not in PurePath(location).parts
    if not is_relative or not (file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent):
        raise FormatError(
            f"{model} takes weights from {location!r}, which leads out of the model's folder. If you trust that file, "
            "copy it into the folder, under the name by which the model knows it."
        )
    if not file.is_file():
        raise FormatError(
            f"{model} takes weights from the file {location!r}, which is missing. Put it beside the model."
        )
    return file


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(each)
