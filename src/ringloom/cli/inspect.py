"""`ringloom inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def inspect(
    file: Annotated[Path, typer.Argument(help="Any file that ringloom wrote.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check a file and describe it. It never shows a secret.

    \b
    Examples:
      ringloom inspect model.interface
      ringloom inspect me.keys --json
    """
    from ringloom.cli.description import describe_file

    facts = describe_file(file)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, fact in facts.items():
        records = fact if isinstance(fact, list) and fact and isinstance(fact[0], dict) else [fact]
        for number, record in enumerate(records):
            print(f"{'' if number else name.replace('_', ' '):15} {_line(record)}")


def _line(fact: object) -> str:
    if isinstance(fact, dict):
        return ", ".join(f"{name.replace('_', ' ')} {_line(value)}" for name, value in fact.items())
    if isinstance(fact, bool):
        return "yes" if fact else "no"
    if isinstance(fact, str) and not fact.isprintable():
        return repr(fact)
    return f"{fact:.6g}" if isinstance(fact, float) else str(fact)
