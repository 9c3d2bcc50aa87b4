"""The `ringloom` command. Each subcommand is a function in the module of its name, and imports what it needs late."""

import gc
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from ringloom import __version__
from ringloom.support.errors import RingloomError
from ringloom.support.installation import naming_what_to_install

COMMANDS = ("build", "keygen", "encrypt", "run", "decrypt", "party", "serve", "query", "inspect", "info", "opt")

# A traceback with local variables could show a secret key.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ringloom {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch models on encrypted data. The two sides talk over HTTP, or share nothing but files.

    \b
    server$ ringloom build model.pt2 --calibration x.npy -o model.circuit --interface model.interface

    \b
    server$ ringloom serve model.circuit --state state
    client$ ringloom query http://127.0.0.1:8000 x.npy --secret me.secret -o y.npy

    \b
    client$ ringloom keygen model.interface -o me.secret --evaluation-keys me.keys
    client$ ringloom encrypt me.secret x.npy -o x.enc
    server$ ringloom run model.circuit me.keys x.enc -o y.enc
    client$ ringloom decrypt me.secret y.enc -o y.npy
    """


for _name in COMMANDS:
    if isinstance(_command := getattr(import_module(f"{__name__}.{_name}"), _name), typer.Typer):
        app.add_typer(_command, name=_name)
    else:
        app.command(_name)(_command)


def execute(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits with 0 for success, 1 for a `RingloomError` and 2 for a wrong call."""
    try:
        with naming_what_to_install("This command"):
            app(arguments, prog_name="ringloom")
    except (RingloomError, OSError) as error:
        print(f"error: {error}".replace('invalid="nan"', "--invalid nan"), file=sys.stderr)
        sys.exit(1)
    except MemoryError:
        print("error: Out of memory. Free some, or use a smaller batch.", file=sys.stderr)
        sys.exit(1)


def main() -> None:
    """The program's entry point."""
    # As an exception, a request to stop removes a half-written file on its way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # The help and the messages hold characters that a legacy terminal lacks.
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda errors: None)(errors="replace")
    # Full collections walk all of PyTorch: several while it is imported, and one at exit. None finds much.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        execute()
    finally:
        # Triton's bindings would report what is never collected as a leak.
        if "triton" not in sys.modules:
            gc.freeze()
