"""`ringloom decrypt`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ringloom.cli.options import Force, check_outputs


def decrypt(
    secret: Annotated[Path, typer.Argument(help="The secret key that `keygen` wrote.")],
    result: Annotated[Path, typer.Argument(help="The file that `run` wrote.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npy, .safetensors or .csv file. By default, CSV is printed."),
    ] = None,
    invalid: Annotated[
        Literal["raise", "nan"],
        typer.Option(help="For rows that cannot be trusted: write nothing, or write NaN in them."),
    ] = "raise",
    force: Force = False,
) -> None:
    """Decrypt a result. Keep it from the server, unless the circuit was built with --shareable.

    Never tell the server that a decryption failed.

    \b
    Examples:
      ringloom decrypt me.secret y.enc -o y.npy
      ringloom decrypt me.secret y.enc
    """
    from ringloom.circuit.saved import load_as
    from ringloom.cli.data import RESULT_SUFFIXES, write_results
    from ringloom.client.client import Client
    from ringloom.client.saved.encrypted import load_nested, named_leaves
    from ringloom.client.validity import name_rows
    from ringloom.errors import DecryptionError

    check_outputs([output], [secret, result], force)
    if output and output.suffix.lower() not in RESULT_SUFFIXES:
        raise typer.BadParameter(f"the name has to end in one of {', '.join(RESULT_SUFFIXES)}", param_hint="--output")
    client, encrypted = load_as(secret, Client), load_nested(result)
    try:
        values = client.decrypt(encrypted)
    except DecryptionError as error:
        if invalid == "raise":
            raise DecryptionError(
                str(error).replace('decrypt(result, invalid="nan")', "--invalid nan"), error.rows
            ) from None
        values = client.decrypt(encrypted, invalid="nan")
        typer.echo(f"{name_rows(error.rows) if error.rows else 'The result'} cannot be trusted, and is NaN.", err=True)
    write_results(dict(named_leaves(values)), output)
