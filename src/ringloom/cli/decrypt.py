"""`ringloom decrypt`."""

from pathlib import Path
from typing import Annotated

import typer

from ringloom.cli.options import Force, Invalid, ResultFile, check_outputs


def decrypt(
    secret: Annotated[Path, typer.Argument(help="The secret key that `keygen` wrote.")],
    result: Annotated[Path, typer.Argument(help="The file that `run` wrote.")],
    output: ResultFile = None,
    invalid: Invalid = "raise",
    force: Force = False,
) -> None:
    """Decrypt a result. Keep it from the server, unless the circuit was built with --shareable.

    Never tell the server that a decryption failed. Shareable results are counted in the secret key's file.

    \b
    Examples:
      ringloom decrypt me.secret y.enc -o y.npy
      ringloom decrypt me.secret y.enc
    """
    from ringloom.cli.results import check_suffix, write_decrypted
    from ringloom.client.client import Client
    from ringloom.client.saved.encrypted import load_nested
    from ringloom.storage import load_as

    check_outputs([output], [secret, result], force)
    check_suffix(output)
    client = load_as(secret, Client)
    write_decrypted(client.decrypt, load_nested(result), client.interface, invalid, output)
