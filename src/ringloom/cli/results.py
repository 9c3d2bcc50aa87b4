"""Decrypted results, written as .npy, .safetensors or CSV."""

import csv
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import typer
from numpy.typing import NDArray

from ringloom.client.interface import Interface
from ringloom.client.saved.encrypted import named_leaves
from ringloom.client.validity import name_rows
from ringloom.storage import atomic_write
from ringloom.support.errors import DecryptionError, InputError
from ringloom.support.trees import leaves

_SUFFIXES = (".npy", ".safetensors", ".csv")


def check_suffix(path: Path | None) -> None:
    if path and path.suffix.lower() not in _SUFFIXES:
        raise typer.BadParameter(f"the name has to end in one of {', '.join(_SUFFIXES)}", param_hint="--output")


def write_decrypted(
    decrypt: Callable[..., Any], encrypted: Any, interface: Interface, invalid: str, path: Path | None
) -> None:
    try:
        values = decrypt(encrypted, numpy=True)
    except DecryptionError as error:
        if invalid == "raise":
            raise
        values = decrypt(encrypted, invalid="nan", numpy=True)
        if error.rows:
            typer.echo(f"{name_rows(error.rows)}: NaN, as encrypt refused the row or it cannot be trusted.", err=True)
        else:
            typer.echo("The result cannot be trusted, and is NaN.", err=True)
    headers = [interface.outputs[leaf.position].names for leaf in leaves(encrypted)]
    write_results(dict(named_leaves(values)), path, headers)


def write_results(
    results: Mapping[str, NDArray[Any]], path: Path | None, headers: Sequence[Sequence[str]] = ()
) -> None:
    """Writes by the suffix of `path`, or CSV to standard output. A file is private: it holds what was secret."""
    if path is None:
        sys.stdout.write(_as_csv(results, headers))
        return
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(results) != 1:
        raise InputError(f"There are {len(results)} results, and a .npy file holds one. Write .safetensors or .csv.")
    if suffix == ".safetensors" and any(x.dtype == object for x in results.values()):
        raise InputError("The results are words, which a .safetensors file cannot hold. Write .csv or .npy.")
    with atomic_write(path, private=True) as file:
        if suffix == ".npy":
            (x,) = results.values()
            np.save(file, x.astype(str) if x.dtype == object else x)
        elif suffix == ".safetensors":
            file.write(safetensors.numpy.save({name: np.array(x, order="C") for name, x in results.items()}))
        else:
            file.write(_as_csv(results, headers).encode())


def _as_text(cell: object) -> str:
    """A cell's text. One that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * (is_formula and not str(cell)[1:].replace(".", "", 1).isdigit()) + str(cell)


def _as_csv(results: Mapping[str, NDArray[Any]], headers: Sequence[Sequence[str]]) -> str:
    """A row for each entry of the first axis. Several results each follow a comment with their name."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for (name, array), header in zip(results.items(), headers or [()] * len(results), strict=True):
        if len(results) > 1:
            writer.writerow([f"# {name}"])
        rows = np.atleast_1d(array.astype(np.uint8) if array.dtype == bool else array)[:, None]
        writer.writerows(map(_as_text, row) for row in (*[header] * bool(header), *(row.ravel() for row in rows)))
    return text.getvalue()
