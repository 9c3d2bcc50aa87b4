"""Options and checks that several commands share."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ringloom.support.errors import InputError, SecurityError

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


class DecimalMark(StrEnum):
    POINT = "."
    COMMA = ","


Decimal = Annotated[DecimalMark | None, typer.Option(help="The decimal mark of CSV data. Detected by default.")]
SkipRows = Annotated[int | None, typer.Option(min=0, help="The rows above the data in CSV. Detected by default.")]
Columns = Annotated[str | None, typer.Option(metavar="A,B", help="The CSV columns to use, by name and in order.")]
ResultFile = Annotated[
    Path | None, typer.Option("--output", "-o", help="A .npy, .safetensors or .csv file. By default, CSV is printed.")
]
Invalid = Annotated[
    Literal["raise", "nan"],
    typer.Option(help="For rows that are refused or cannot be trusted: write nothing, or give NaN as their results."),
]
AllowInsecure = Annotated[bool, typer.Option("--allow-insecure", help="Accept toy parameters.")]
Force = Annotated[bool, typer.Option("--force", help="Write over a file even if it holds a secret key.")]


def split_source(source: Path) -> tuple[Path, str | None]:
    """The file of a data argument, and the tensor that `FILE.safetensors:NAME` picks."""
    stem, suffix, name = source.name.partition(".safetensors:")
    return (source.with_name(stem + ".safetensors"), name) if suffix and not source.exists() else (source, None)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path], force: bool) -> None:
    """Refuses, before any long work, outputs that cannot be written or that would destroy something."""
    from ringloom.storage import protect_secret

    taken = {os.path.realpath(split_source(path)[0]) for path in inputs}
    for path in filter(None, outputs):
        real = Path(os.path.realpath(path))
        if str(real) in taken:
            raise InputError(f"{path} is named twice, so writing it would destroy a file in use. Choose another name.")
        taken.add(str(real))
        if os.path.isdir(path) or not (os.path.exists(path) or os.path.isdir(real.parent)):
            raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
        if not force:
            protect_secret(path)


def check_security(path: Path, interface: "Interface", allow_insecure: bool) -> None:
    """For a file that came from somebody else."""
    if interface.config.security is None and not allow_insecure:
        raise SecurityError(
            f"{path} was built with security=None, and data encrypted for it is not safe. "
            "Ask for one built with 128-bit security, or pass --allow-insecure for a test."
        )


@contextmanager
def printing_warnings() -> Iterator[None]:
    """As plain lines on standard error. No filter hides that rows were refused."""
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "Refused ")
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        yield


def warn_of_risks(loaded: object) -> None:
    from ringloom.client.saved.warnings import risks

    for risk in risks(loaded):
        print(f"warning: {risk}", file=sys.stderr)
