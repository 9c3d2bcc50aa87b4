"""`ringloom decrypt`."""

from pathlib import Path
from typing import Annotated

import typer

from ringloom.cli.options import Force, check_outputs


def decrypt(
    secret: Annotated[Path, typer.Argument(help="The secret key that `keygen` wrote.")],
    result: Annotated[Path, typer.Argument(help="The file that `run` wrote.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npy, .safetensors or .csv file. By default, CSV is printed."),
    ] = None,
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

    check_outputs([output], [secret, result], force)
    if output and output.suffix.lower() not in RESULT_SUFFIXES:
        raise typer.BadParameter(f"the name has to end in one of {', '.join(RESULT_SUFFIXES)}", param_hint="--output")
    write_results(dict(named_leaves(load_as(secret, Client).decrypt(load_nested(result)))), output)
