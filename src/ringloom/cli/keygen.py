"""`ringloom keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ringloom.cli.options import AllowInsecure, check_outputs, check_security, warn_of_risks
from ringloom.support.errors import InputError


def keygen(
    interface: Annotated[Path, typer.Argument(help="The interface that `build` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The secret key. Keep it; never send it.")],
    evaluation_keys: Annotated[Path, typer.Option(help="The keys to send to the server.")],
    public_key: Annotated[Path | None, typer.Option(help="A key with which others can encrypt for you.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing files, a secret key too.")] = False,
    allow_insecure: AllowInsecure = False,
) -> None:
    """Make a secret key, and the keys that a server needs.

    It prints the fingerprint that contributors give to `encrypt --expect`. `inspect` prints it again.

    \b
    Example:
      ringloom keygen model.interface -o me.secret --evaluation-keys me.keys
    """
    from ringloom.client.interface import Interface
    from ringloom.storage import load_as

    outputs = [path for path in (output, evaluation_keys, public_key) if path]
    check_outputs(outputs, [interface], force)
    if not force and (existing := next(filter(os.path.isfile, outputs), None)):
        raise InputError(f"{existing} exists. Choose another name, or replace it with --force.")
    loaded = load_as(interface, Interface)
    check_security(interface, loaded, allow_insecure)
    warn_of_risks(loaded)
    client = loaded.new_client(allow_insecure)
    # The large file goes first: if the disk is full, an earlier secret key is still there.
    client.evaluation_keys.save(evaluation_keys, force=force)
    created = [evaluation_keys]
    try:
        if public_key:
            client.encryptor().save(public_key, force=force)
            created.append(public_key)
        client.save(output, force=force)
    except BaseException:
        # What is encrypted for keys whose secret was lost can never be read.
        for path in filter(os.path.isfile, created):
            path.unlink()
        raise
    print(f"fingerprint {client.encryptor().fingerprint}")
