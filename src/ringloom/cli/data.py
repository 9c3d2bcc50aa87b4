"""Clear data in and out of the commands: .npy, .safetensors and CSV."""

import io
import math
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from ringloom.cli.options import split_source
from ringloom.cli.table import CsvOptions, read_table
from ringloom.errors import FormatError, InputError
from ringloom.storage import atomic_write

RESULT_SUFFIXES = (".npy", ".safetensors", ".csv")

_NPY_MAGIC = b"\x93NUMPY"


def read_data(source: Path, shape: tuple[int, ...] | None, options: CsvOptions) -> torch.Tensor:
    """The tensor in a file, whose content tells its format. A table's rows are folded to suit `shape`.

    `FILE.safetensors:NAME` picks one of several tensors, and `-` is standard input.
    """
    path, name = split_source(source)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if data.startswith(_NPY_MAGIC):
        return _read_npy(data, path)
    if data[4:9] == b"\0\0\0\0{":
        return _read_safetensors(data, path, name)
    table = read_table(data, str(path), options, None if shape is None else math.prod(shape[1:]))
    rows, columns = table.values.shape
    print(f"{path}: {rows} × {columns} values, from row {table.first_row} on", file=sys.stderr)
    return torch.from_numpy(table.values if shape is None else _fold(table.values, shape))


def _read_npy(data: bytes, path: Path) -> torch.Tensor:
    """`np.load` would allocate whatever the header claims."""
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
    return torch.from_numpy(values.astype(np.float64, order="C"))


def _read_safetensors(data: bytes, path: Path, name: str | None) -> torch.Tensor:
    if b'"format":"ringloom"' in data[:64]:
        raise FormatError(f"{path} is a ringloom file, where clear data should be. Check the order of the arguments.")
    try:
        tensors = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise FormatError(f"{path} is a damaged safetensors file ({error}). Save it again.") from None
    if name is None and len(tensors) == 1:
        (name,) = tensors
    if name not in tensors:
        raise InputError(f"{path} holds the tensors {sorted(tensors)}. Choose one as {path}:NAME.")
    if tensors[name].is_complex():
        raise FormatError(f"{path} holds complex numbers. Save real ones.")
    return tensors[name].double()


def _fold(table: NDArray[np.float64], shape: tuple[int, ...]) -> NDArray[np.float64]:
    """A row is an entry of the first axis; or the table is the whole tensor, as a matrix, a row or a column."""
    rows, columns = table.shape
    if shape and columns == math.prod(shape[1:]):
        return table.reshape(rows, *shape[1:])
    if table.size == math.prod(shape) and (1 in table.shape or columns == shape[-1]):
        return table.reshape(shape)
    return table.ravel() if len(shape) == rows == 1 else table


def write_results(results: Mapping[str, torch.Tensor], path: Path | None) -> None:
    """Writes by the suffix of `path`, or CSV to standard output. A file is private: it holds what was secret."""
    if path is None:
        sys.stdout.write(_as_csv(results))
        return
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(results) != 1:
        raise InputError(f"There are {len(results)} results, and a .npy file holds one. Write .safetensors or .csv.")
    with atomic_write(path, private=True) as file:
        if suffix == ".npy":
            np.save(file, _as_array(*results.values()))
        elif suffix == ".safetensors":
            file.write(safetensors.torch.save({name: tensor.contiguous() for name, tensor in results.items()}))
        else:
            file.write(_as_csv(results).encode())


def _as_array(tensor: torch.Tensor) -> NDArray[np.generic]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _as_csv(results: Mapping[str, torch.Tensor]) -> str:
    """A row for each entry of the first axis. Several results each follow a comment with their name."""
    lines = []
    for name, tensor in results.items():
        if len(results) > 1:
            lines.append(f"# {name}")
        array = _as_array(torch.atleast_1d(tensor.byte() if tensor.dtype == torch.bool else tensor))
        lines += [",".join(map(str, row.ravel())) for row in array[:, None]]
    return "".join(line + "\n" for line in lines)
