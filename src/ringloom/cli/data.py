"""Clear data for the commands: .npy, .safetensors and CSV."""

import io
import math
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ringloom.cli.options import split_source
from ringloom.cli.sheets import read_numbers, read_sheet
from ringloom.cli.table import CsvOptions
from ringloom.client.columns import Column
from ringloom.client.interface import Interface
from ringloom.support.errors import FormatError, InputError

_NPY_MAGIC = b"\x93NUMPY"


def bytes_of(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _is_safetensors(data: bytes) -> bool:
    return data[4:9] == b"\0\0\0\0{"


def read_data(source: Path, shape: tuple[int, ...] | None, options: CsvOptions) -> Any:
    return read_with_header(source, shape, options)[0]


def read_with_header(
    source: Path,
    shape: tuple[int, ...] | None,
    options: CsvOptions,
    columns: Sequence[Column] = (),
    takes_names: bool = False,
    defers: bool = False,
) -> tuple[Any, list[str] | None]:
    """The array in a file, whose content tells its format. A table's rows are folded to suit `shape`.

    It comes with the names of a CSV file's columns, if the caller `takes_names` and the header has them.
    `FILE.safetensors:NAME` picks one of several tensors, and `-` is standard input. With `columns`, CSV is a `Sheet`.
    If it `defers`, a cell that is no number comes as `Unreadable`, for `encrypt` to refuse.
    """
    path, name = split_source(source)
    data = bytes_of(path)
    if data.startswith(_NPY_MAGIC):
        return _read_npy(data, path), None
    if _is_safetensors(data):
        tensors = _read_safetensors(data, path)
        if name is None and len(tensors) == 1:
            (name,) = tensors
        if name not in tensors:
            raise InputError(f"{path} holds the tensors {sorted(tensors)}. Choose one as {path}:NAME.")
        return tensors[name].astype(np.float64), None
    if columns:
        return read_sheet(data, str(path), options, columns, defers), None
    width = None if shape is None else math.prod(shape[1:])
    values, names = read_numbers(data, str(path), options, width, takes_names, defers)
    return values if shape is None else _fold(values, shape), names


def read_named(path: Path) -> dict[str, NDArray[Any]]:
    """All the tensors of a .safetensors file."""
    if not _is_safetensors(data := bytes_of(path)):
        raise FormatError(f"{path} is no .safetensors file, which is what gives inputs by name.")
    return _read_safetensors(data, path)


def read_inputs(
    interface: Interface, paths: Sequence[Path], positions: Sequence[int], options: CsvOptions
) -> list[Any]:
    """The arguments of `encrypt`: from a file for each of these inputs, or one for a table or for all named inputs."""
    if len(paths) == 1 and interface.columns:
        return [read_with_header(paths[0], None, options, interface.columns, defers=True)[0]]
    if len(paths) == 1 and len(positions) > 1 and all(interface.names[at] for at in positions):
        return [read_named(paths[0])]
    if interface.columns or len(paths) != len(positions):
        wanted = (
            "The table needs one data file"
            if interface.columns
            else f"The inputs {list(positions)} need a data file each"
        )
        raise InputError(f"{wanted}, and there are {len(paths)}. Give them in order, or one alone with --input.")
    shapes = (interface.inputs[at].shape for at in positions)
    return [read_with_header(path, shape, options, defers=True)[0] for path, shape in zip(paths, shapes, strict=True)]


def _read_npy(data: bytes, path: Path) -> NDArray[np.float64]:
    """Reads a .npy file without `np.load`, which would allocate whatever the header claims."""
    file = io.BytesIO(data)
    try:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.kind not in "biuf":
            raise FormatError(f"{path} holds {dtype}, not real numbers. Convert it with astype(float).")
        values = np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if by_columns else "C")
    except FormatError:
        raise
    except Exception as error:  # The header goes through Python's own parser, which raises many kinds.
        raise FormatError(f"{path} is a damaged .npy file ({error}). Save it again.") from None
    return values.astype(np.float64, order="C")


def _read_safetensors(data: bytes, path: Path) -> dict[str, NDArray[Any]]:
    if b'"format":"ringloom"' in data[:64]:
        raise FormatError(f"{path} is a ringloom file, where clear data should be. Check the order of the arguments.")
    try:
        try:
            tensors = safetensors.numpy.load(data)
        except (KeyError, TypeError):
            # NumPy lacks bfloat16 and the floats of 8 bits.
            tensors = {name: x.double().numpy() for name, x in import_module("safetensors.torch").load(data).items()}
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise FormatError(f"{path} is a damaged safetensors file ({error}). Save it again.") from None
    if any(x.dtype.kind == "c" for x in tensors.values()):
        raise FormatError(f"{path} holds complex numbers. Save real ones.")
    return tensors


def _fold(table: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """A row is an entry of the first axis; or the table is the whole tensor, as a matrix, a row or a column."""
    rows, columns = table.shape
    if shape and columns == math.prod(shape[1:]):
        return table.reshape(rows, *shape[1:])
    if table.size == math.prod(shape) and (1 in table.shape or columns == shape[-1]):
        return table.reshape(shape)
    return table.ravel() if len(shape) == rows == 1 else table
