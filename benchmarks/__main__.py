"""Finds the benchmarks and runs the chosen ones, each in a fresh process.

A benchmark is a module in this folder with `main(arguments: list[str])`.
"""

import ast
import subprocess
import sys
from pathlib import Path

from benchmarks.machine import cpu_name

USAGE = """usage: python -m benchmarks [NAME [ARGUMENT...]]...

Without a name, all of them run. `NAME --help` shows a benchmark's own arguments.
"""
_FOLDER = Path(__file__).parent
_CALL = "import importlib, sys; importlib.import_module('benchmarks.' + sys.argv[1]).main(sys.argv[2:])"


def find() -> dict[str, str]:
    """Each benchmark's name and summary. Nothing is imported, so one broken benchmark cannot hide the others."""
    found = {}
    for path in sorted(_FOLDER.glob("[!_]*.py")):
        module = ast.parse(path.read_text(encoding="utf-8"))
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def split(words: list[str], names: list[str]) -> list[list[str]]:
    """A name starts a call, unless it is the value of an option; other words go to the call before them."""
    calls: list[list[str]] = []
    for word in words:
        if word in names and not (calls and calls[-1][-1].startswith("-")):
            calls.append([word])
        else:
            calls[-1].append(word)
    return calls or [[name] for name in names]


def main(words: list[str]) -> int:
    benchmarks = find()
    if words and words[0] not in benchmarks:
        print(USAGE, *(f"  {name:16}{summary}" for name, summary in benchmarks.items()), sep="\n")
        return 0 if words[0] in ("-h", "--help") else 2
    failed = []
    for call in split(words, list(benchmarks)):
        print(f"\n== {' '.join(call)} on {cpu_name()}", flush=True)
        if subprocess.run([sys.executable, "-c", _CALL, *call], cwd=_FOLDER.parent, check=False).returncode:
            failed.append(call[0])
    if failed:
        print("Failed:", ", ".join(failed), file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
