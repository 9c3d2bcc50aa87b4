"""`ringloom party`, with a subcommand for each step of several key holders."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ringloom.cli.encrypt import encrypt
from ringloom.cli.options import AllowInsecure, Force, Invalid, ResultFile, check_outputs, check_security, warn_of_risks
from ringloom.support.errors import InputError

party = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

_Party = Annotated[Path, typer.Argument(metavar="PARTY", help="The file that `party new` wrote. It notes each answer.")]
_Result = Annotated[Path, typer.Argument(help="The file that `run` wrote.")]
_Message = Annotated[Path, typer.Option("--output", "-o", help="The file to send to the others.")]


@party.callback()
def _steps() -> None:
    """Hold a key together with others, so that nobody can decrypt alone. The circuit is built with --parties.

    \b
    Party 0 of three runs these, and after each step waits for the files of the others:
      ringloom party new stats.interface --index 0 --group "trial 7" -o me.party
      ringloom party commit me.party -o 0.commit
      ringloom party first me.party 0.commit 1.commit 2.commit -o 0.first
      ringloom party second me.party 0.first 1.first 2.first -o 0.second
      ringloom party group *.first *.second -o trial.group --evaluation-keys trial.keys
      ringloom party encrypt trial.group rows.csv --input 0 --expect FINGERPRINT -o 0.enc
      ringloom party share me.party result.enc -o 0.share
      ringloom party decrypt trial.group result.enc 0.share 1.share 2.share
    """


@party.command()
def new(
    interface: Annotated[Path, typer.Argument(help="The interface that `build --parties` wrote.")],
    index: Annotated[int, typer.Option(min=0, help="This party's number, from 0. Each party has another.")],
    group: Annotated[str, typer.Option(help="A name that all the parties give alike.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The party's secret. Never send or copy it.")],
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file, a secret too.")] = False,
    allow_insecure: AllowInsecure = False,
) -> None:
    """Make a party, with a new share of a secret."""
    from ringloom.client.interface import Interface
    from ringloom.storage import load_as

    check_outputs([output], [interface], force)
    loaded = load_as(interface, Interface)
    if loaded.parties == 1:
        raise InputError(f"{interface} is for one key holder. Use `ringloom keygen`, or build with --parties.")
    check_security(interface, loaded, allow_insecure)
    warn_of_risks(loaded)
    loaded.new_party(index, group=group, allow_insecure=allow_insecure).save(output, force=force)


@party.command()
def commit(secret: _Party, output: _Message, force: Force = False) -> None:
    """Write the party's commitment to its first message, so that nobody can pick theirs last."""
    check_outputs([output], [secret], force)
    _load_party(secret).commitment().save(output, force=force)


@party.command()
def first(
    secret: _Party,
    output: _Message,
    commitments: Annotated[
        list[Path] | None, typer.Argument(help="The commitment of every party, its own too.")
    ] = None,
    force: Force = False,
) -> None:
    """Write the party's first message. From then on it refuses any other commitments.

    Back up the party's file only after this step: an earlier copy would not refuse them, and so give its secret away.
    """
    check_outputs([output], [secret, *(commitments or ())], force)
    _load_party(secret).first_message(_load_messages(commitments) if commitments else None).save(output, force=force)


@party.command()
def second(
    secret: _Party,
    messages: Annotated[list[Path], typer.Argument(help="The first message of every party, its own too.")],
    output: _Message,
    force: Force = False,
) -> None:
    """Write the party's second message. From then on it refuses any other first messages.

    Encrypt only for a group with the fingerprint that this prints.
    """
    check_outputs([output], [secret, *messages], force)
    holder = _load_party(secret)
    holder.second_message(_load_messages(messages)).save(output, force=force)
    print(f"fingerprint {holder.fingerprint}")


@party.command()
def group(
    messages: Annotated[list[Path], typer.Argument(help="Both messages of every party, in any order.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The group. It holds no secret.")],
    evaluation_keys: Annotated[Path | None, typer.Option(help="The keys to send to the server.")] = None,
    public_key: Annotated[Path | None, typer.Option(help="A smaller file that is enough to encrypt.")] = None,
    force: Force = False,
) -> None:
    """Form the joint keys. Anyone can, and each party should for itself."""
    from ringloom.client.parties.group import Group
    from ringloom.client.parties.messages import SecondMessage
    from ringloom.storage import kind_of

    check_outputs([output, evaluation_keys, public_key], messages, force)
    later = [path for path in messages if kind_of(path) == SecondMessage.noun]
    formed = Group(_load_messages([path for path in messages if path not in later]), _load_messages(later))
    warn_of_risks(formed)
    for path, value in ((output, formed), (evaluation_keys, formed.evaluation_keys), (public_key, formed.encryptor())):
        if path:
            value.save(path, force=force)
    print(f"fingerprint {formed.fingerprint}")


party.command(help="Encrypt inputs for a group. Its file goes in the place of the key.")(encrypt)


@party.command()
def share(secret: _Party, result: _Result, output: _Message, force: Force = False) -> None:
    """Write the party's share of a decryption. Do so only for a result that you have reason to trust."""
    from ringloom.client.saved.encrypted import load_nested

    check_outputs([output], [secret, result], force)
    holder = _load_party(secret)
    holder.decryption_share(load_nested(result)).save(output, force=force)
    typer.echo(f"{holder.decryptions_left:,} decryptions are left.", err=True)


@party.command()
def decrypt(
    keys: Annotated[Path, typer.Argument(metavar="GROUP", help="The file that `party group` wrote.")],
    result: _Result,
    shares: Annotated[list[Path], typer.Argument(help="The share of every party.")],
    output: ResultFile = None,
    invalid: Invalid = "raise",
    force: Force = False,
) -> None:
    """Decrypt a result from the shares of all parties."""
    from functools import partial

    from ringloom.cli.results import check_suffix, write_decrypted
    from ringloom.client.parties.group import Group
    from ringloom.client.saved.encrypted import load_nested
    from ringloom.storage import load_as

    check_outputs([output], [keys, result, *shares], force)
    check_suffix(output)
    formed = load_as(keys, Group)
    opened = partial(formed.decrypt, shares=list(_load_messages(shares)))
    write_decrypted(opened, load_nested(result), formed.interface, invalid, output)


def _load_party(path: Path) -> Any:
    from ringloom.client.parties.party import Party
    from ringloom.storage import load_as

    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a file, so the party could not note its answers there. Name its own file.")
    return load_as(path, Party)


def _load_messages(paths: list[Path]) -> Iterator[Any]:
    """One at a time, and of any round: whoever takes them names the party of a wrong one."""
    from ringloom.client.parties.messages import Commitment, DecryptionShare, FirstMessage, SecondMessage
    from ringloom.storage import load_as

    return (load_as(path, Commitment, FirstMessage, SecondMessage, DecryptionShare) for path in paths)
