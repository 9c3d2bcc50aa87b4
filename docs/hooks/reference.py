"""A MkDocs hook that generates the reference: a page for each public package, and one for the commands."""

import ast
from pathlib import Path

import typer
from mkdocs.structure.files import File

from ringloom.cli import app

SOURCE = Path(__file__).parents[2] / "src"
# Each public package, with the classes that its functions return and that it does not export.
PACKAGES = {
    "ringloom": [
        "ringloom.circuit.checking.Check",
        "ringloom.circuit.report.Layer",
        "ringloom.client.connection.connection.Connection",
        "ringloom.client.parties.party.Party",
    ],
    "ringloom.compile": [
        "ringloom.backend.running.profiler.Profile",
        "ringloom.compile.callable.function.CompiledFunction",
    ],
    "ringloom.ir": [],
    "ringloom.jit": ["ringloom.backend.running.readiness.ReadinessReport"],
    "ringloom.backend": [],
}


def exports(package):
    """The names that a package's stub imports, or else its `__all__`. Importing the package would load PyTorch."""
    module = SOURCE.joinpath(*package.split("."), "__init__.py")
    if (stub := module.with_suffix(".pyi")).exists():
        imports = (node for node in ast.parse(stub.read_bytes()).body if isinstance(node, ast.ImportFrom))
        return [alias.name for node in imports for alias in node.names]
    assignments = (node for node in ast.parse(module.read_bytes()).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__")


def package_page(package):
    """Functions come first, then classes, and last the passes and the errors."""
    names = sorted(exports(package), key=lambda name: (name.endswith(("Pass", "Error")), name[0].isupper(), name))
    parts = [f"# {package}", *(f"::: {package}.{name}" for name in names)]
    if returned := PACKAGES[package]:
        options = "\n    options: {heading_level: 3, show_root_full_path: false}"
        parts += ["## Returned objects", *(f"::: {name}{options}" for name in returned)]
    return "\n\n".join(parts)


def command_sections(command, name, parent=None):
    """The `--help` of a command and of all those below it."""
    context = command.context_class(command, parent, name, terminal_width=100)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    for name, below in getattr(command, "commands", {}).items():
        yield from command_sections(below, name, context)


def pages():
    commands = "\n\n".join(["# Commands", *command_sections(typer.main.get_command(app), "ringloom")])
    return {package: package_page(package) for package in PACKAGES} | {"commands": commands}


def on_files(files, config):
    for name, text in pages().items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files
