"""`ringloom query`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ringloom.cli.options import (
    AllowInsecure,
    Columns,
    Decimal,
    Force,
    Invalid,
    ResultFile,
    SkipRows,
    check_outputs,
    printing_warnings,
)
from ringloom.cli.table import CsvOptions
from ringloom.support.errors import InputError


def query(
    url: Annotated[str, typer.Argument(help="Where `ringloom serve` listens.")],
    secret: Annotated[Path, typer.Option(help="The secret key, which is made on first use. Keep it; never send it.")],
    data: Annotated[
        list[Path] | None, typer.Argument(help="A .npy, .safetensors or CSV file for each input, public ones included.")
    ] = None,
    output: ResultFile = None,
    public: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT", help="An input, by name or from 0, that may be sent in the clear. Repeatable."),
    ] = None,
    token_file: Annotated[Path | None, typer.Option(help="A file with your token. Or set RINGLOOM_TOKEN.")] = None,
    ca_file: Annotated[Path | None, typer.Option(help="The certificates to trust, in place of the usual ones.")] = None,
    patience: Annotated[float, typer.Option(min=0, help="Seconds for which a failed request is tried again.")] = 30,
    delete_keys: Annotated[bool, typer.Option("--delete-keys", help="Have the service delete your keys.")] = False,
    invalid: Invalid = "raise",
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    columns: Columns = None,
    allow_http: Annotated[bool, typer.Option("--allow-http", help="Accept plain HTTP beyond loopback.")] = False,
    allow_insecure: AllowInsecure = False,
    force: Force = False,
) -> None:
    """Encrypt data, have a service compute on it, and decrypt the result.

    \b
    Examples:
      ringloom query http://127.0.0.1:8000 rows.csv --secret me.secret -o scores.csv
      ringloom query https://scores.example.org rows.csv rate.csv --public 1 --secret me.secret --token-file my.token
      ringloom query http://127.0.0.1:8000 --secret me.secret --delete-keys
    """
    from ringloom.cli.data import read_inputs
    from ringloom.cli.results import check_suffix, write_decrypted
    from ringloom.client.client import Client
    from ringloom.client.connection.connection import connect
    from ringloom.storage import load_as

    if not data and not delete_keys:
        raise typer.BadParameter("give a file for each input, or --delete-keys", param_hint="DATA")
    if not data and not secret.exists():
        raise InputError(f"{secret} does not exist. Give the secret key whose evaluation keys are to be deleted.")
    check_outputs([output], [secret, *(data or ()), *filter(None, (token_file, ca_file))], force)
    check_suffix(output)
    token = token_file.read_text("utf-8-sig", "replace") if token_file else os.environ.get("RINGLOOM_TOKEN") or None
    agreed: list[int | str] = [int(each) if each.isdecimal() else each for each in public or ()]
    if not data:
        # Deleting keys sends no input, so there is none to agree to.
        agreed = list(range(len(load_as(secret, Client).interface.inputs)))
    with printing_warnings():
        model = connect(
            url,
            secret,
            token,
            public=agreed,
            ca_file=ca_file,
            allow_http=allow_http,
            allow_insecure=allow_insecure,
            patience=patience,
        )
        with model:
            interface, options = model.interface, CsvOptions(decimal, skip_rows, columns)
            if data:
                values = read_inputs(interface, data, range(len(interface.inputs)), options)
                result = model.compute(*values, invalid=invalid)
            if delete_keys:
                model.delete_keys()
    # The connection is closed by now, so that not even its end shows the service how the decryption went.
    if data:
        write_decrypted(model.client.decrypt, result, interface, invalid, output)
