"""`ringloom opt`: runs named passes over program text or a saved compilation."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ringloom.cli.options import Force, check_outputs


def opt(
    program: Annotated[
        Path | None, typer.Argument(help="Program text, or a saved compilation. Without it, or with -, standard input.")
    ] = None,
    passes: Annotated[
        list[str] | None,
        typer.Option("--passes", "-p", help="Passes, such as 'inline-calls,unroll-loops{budget=64}'. May be repeated."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(help="CKKS parameters for the workspace, such as 'log_n=14 max_depth=7'.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Write here. A .svg name gives a picture, and .mlir a compilation's text.",
        ),
    ] = None,
    list_passes: Annotated[bool, typer.Option("--list", help="List the passes and their options.")] = False,
    print_after_all: Annotated[bool, typer.Option(help="Show the program after each pass, on standard error.")] = False,
    timing: Annotated[
        bool, typer.Option(help="Show each pass's time, counters and diagnostics, on standard error.")
    ] = False,
    generic: Annotated[bool, typer.Option(help="Print xDSL's generic form.")] = False,
    locations: Annotated[bool, typer.Option(help="Print source locations.")] = False,
    force: Force = False,
) -> None:
    """Run compiler passes over program text, or over a compilation that was saved between two passes.

    Example: ringloom opt f.mlir -p default,assign-ckks-states --config 'log_n=14 max_depth=7'
    """
    from time import perf_counter

    from ringloom.ckks import CkksConfig
    from ringloom.compile.pass_text import construct, describe_passes, parse_pipeline
    from ringloom.compile.saved import formats
    from ringloom.ir import Program
    from ringloom.ir.text import MAX_CHARACTERS
    from ringloom.pipeline import Compilation
    from ringloom.storage import Saveable, atomic_write, kind_of, open_file, read_as
    from ringloom.support.errors import FormatError, InputError

    if list_passes:
        typer.echo(describe_passes())
        return
    try:
        pipeline = parse_pipeline(",".join(passes or ()))
        parameters = None if config is None else construct(CkksConfig, "--config", config)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    check_outputs([output], [program] if program else [], force)
    if program is None or str(program) == "-":
        try:
            text = sys.stdin.read(MAX_CHARACTERS + 1)
        except UnicodeDecodeError:
            raise FormatError("standard input is not program text: it is not UTF-8") from None
        compilation = Compilation(Program.parse(text, source_name="<stdin>"))
    elif kind_of(program) is None:
        compilation = Compilation(Program.load(program))
    elif parameters is not None:
        raise InputError("A compilation has its own parameters. Give config= to capture_model, and leave --config out.")
    else:
        with open_file(program) as reader:
            compilation = read_as(reader, *formats())
    if parameters is not None:
        compilation.workspace[CkksConfig] = parameters

    started = perf_counter()

    def observe(current: Compilation) -> None:
        nonlocal started
        report, seconds = current.reports[-1], perf_counter() - started
        if timing:
            counters = " ".join(f"{name}={count}" for name, count in vars(report.stats).items())
            typer.echo("\n    ".join((f"{seconds:8.4f} s  {report.name}  {counters}", *report.diagnostics)), err=True)
        if print_after_all:
            typer.echo(
                f"// after {report.name}\n{current.program.to_text(generic=generic, locations=locations)}", err=True
            )
        started = perf_counter()

    compilation = pipeline.run(compilation, observer=observe)
    if isinstance(compilation, Saveable) and output is not None and output.suffix not in (".svg", ".mlir"):
        compilation.save(output, force=force)
        return
    result = compilation.program
    is_picture = output is not None and output.suffix == ".svg"
    text = result.to_svg(config=parameters) if is_picture else result.to_text(generic=generic, locations=locations)
    if output is None:
        typer.echo(text, nl=False)
    else:
        with atomic_write(output) as file:
            file.write(text.encode())
