"""`ringloom encrypt`."""

from pathlib import Path
from typing import Annotated, cast

import typer

from ringloom.cli.options import (
    AllowInsecure,
    Columns,
    Decimal,
    Force,
    Invalid,
    SkipRows,
    check_outputs,
    check_security,
    printing_warnings,
    warn_of_risks,
)
from ringloom.cli.table import CsvOptions
from ringloom.support.errors import InputError, SecurityError


def encrypt(
    key: Annotated[Path, typer.Argument(help="The secret key or the public key that `keygen` wrote, or a group.")],
    data: Annotated[list[Path], typer.Argument(help="A .npy, .safetensors or CSV file for each encrypted input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to send to the server.")],
    position: Annotated[int | None, typer.Option("--input", min=0, help="Encrypt only this input, from 0.")] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="FINGERPRINT", help="Encrypt only for the key whose owner states this.")
    ] = None,
    invalid: Invalid = "raise",
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    columns: Columns = None,
    allow_insecure: AllowInsecure = False,
    force: Force = False,
) -> None:
    """Encrypt the inputs of a circuit.

    \b
    Examples:
      ringloom encrypt me.secret x.npy -o x.enc
      ringloom encrypt me.secret rows.csv --invalid nan -o rows.enc
      ringloom encrypt me.public ages.csv --input 1 --expect FINGERPRINT -o ages.enc
    """
    from ringloom.cli.data import read_inputs
    from ringloom.client.client import Client, Encryptor
    from ringloom.client.parties.group import Group
    from ringloom.client.saved.encrypted import save_nested
    from ringloom.storage import load_as

    check_outputs([output], [key, *data], force)
    holder = cast("Client | Encryptor | Group", load_as(key, Client, Encryptor, Group))
    interface = holder.interface
    if expect is not None:
        found = (holder if isinstance(holder, Encryptor) else holder.encryptor()).fingerprint
        if found != expect.strip().lower():
            raise SecurityError(
                f"{key} has the fingerprint {found}, and not the one that you expect, so nothing was encrypted. "
                "Check that you gave all of it. If so, this is another key or interface: ask its owner for the file."
            )
    if not isinstance(holder, Client):
        check_security(key, interface, allow_insecure)
    warn_of_risks(holder)
    positions = interface.encrypted_positions
    if position is not None:
        if position not in positions:
            raise InputError(f"There is no encrypted input {position}. Choose --input among {list(positions)}.")
        positions = (position,)
    values = read_inputs(interface, data, positions, CsvOptions(decimal, skip_rows, columns))
    with printing_warnings():
        encrypted = holder.encrypt(*values, input=position, invalid=invalid)
    save_nested(encrypted, output, force=force)
