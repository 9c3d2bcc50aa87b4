"""`ringloom build`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from ringloom.cli.options import Columns, Decimal, Force, SkipRows, check_outputs
from ringloom.cli.table import CsvOptions

T = TypeVar("T", int, float)


class Security(StrEnum):
    BITS_128 = "128"
    BITS_192 = "192"
    BITS_256 = "256"
    NONE = "none"


def build(
    model: Annotated[
        str,
        typer.Argument(help="A .pt2, ONNX, XGBoost, LightGBM or CatBoost file, MODULE:ATTRIBUTE or FILE.py:ATTRIBUTE."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The circuit. It holds the weights.")],
    interface: Annotated[Path | None, typer.Option(help="The file for clients. It holds no weights.")] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(help="Typical data. Once for each input, or one .safetensors file with named inputs."),
    ] = None,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", metavar="LOW,HIGH", help="Once for all inputs, or once for each.")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="1,28,28", help="Once for each input. By default a .pt2's, or one row's."),
    ] = None,
    tolerance: Annotated[float, typer.Option(help="The largest error, as a share of the largest result.")] = 1e-3,
    atol: Annotated[float | None, typer.Option(help="An absolute bound in place of the tolerance.")] = None,
    security: Annotated[Security, typer.Option(help="In bits. `none` allows toy parameters.")] = Security.BITS_128,
    public: Annotated[list[int] | None, typer.Option(help="An input, from 0, that the server gives in clear.")] = None,
    keep_interface: Annotated[Path | None, typer.Option(help="An earlier interface, whose keys stay valid.")] = None,
    feedback: Annotated[list[str] | None, typer.Option(metavar="RESULT,INPUT", help="Accept it as that input.")] = None,
    steps: Annotated[int | None, typer.Option(help="How many calls may be chained by feedback.")] = None,
    shareable: Annotated[bool, typer.Option("--shareable", help="Let clients show results to the server.")] = False,
    guard: Annotated[bool, typer.Option(help="Let results carry a check that no fitted range was left.")] = True,
    parties: Annotated[int | None, typer.Option(help="So many hold the key together: see `ringloom party`.")] = None,
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    columns: Columns = None,
    force: Force = False,
) -> None:
    """Compile a model to a circuit, and print its report.

    Loading a module or a .pt2 file runs code from it. Build only models that you trust.

    \b
    Examples:
      ringloom build model.pt2 --calibration x.npy -o model.circuit --interface model.interface
      ringloom build stats:variance --shape 1000 --range 0,120 -o stats.circuit --interface stats.interface
    """
    bounds = [_numbers(text, float, "--range", 2) for text in ranges or ()]
    sizes = [_numbers(text, int, "--shape") for text in shapes or ()]
    fed = {pair[0]: pair[1] for pair in (_numbers(text, int, "--feedback", 2) for text in feedback or ())}
    if len(fed) < len(feedback or ()):
        raise typer.BadParameter("a result can feed only one input", param_hint="--feedback")
    if any(size < 1 for shape in sizes for size in shape):
        raise typer.BadParameter("every size has to be positive", param_hint="--shape")
    if not (calibration or bounds):
        raise typer.BadParameter("say which values the inputs take, with --calibration or --range")
    files = calibration or []
    check_outputs([output, interface], [_model_file(model), *files], force)
    check_outputs([output], [keep_interface] if keep_interface else [], force)

    from ringloom.circuit import builder
    from ringloom.cli.models import load_model, read_samples
    from ringloom.client.interface import Interface
    from ringloom.storage import load_as

    function, examples = load_model(model)
    earlier = load_as(keep_interface, Interface) if keep_interface else None
    is_table = not (public or fed) and (earlier is None or bool(earlier.columns))
    circuit = builder.build(
        function,
        **read_samples(function, examples, sizes, files, CsvOptions(decimal, skip_rows, columns), is_table),
        ranges=bounds[0] if len(bounds) == 1 else dict(enumerate(bounds)) or None,
        tolerance=tolerance,
        atol=atol,
        security=None if security is Security.NONE else int(security),
        public=tuple(public or ()),
        interface=earlier,
        feedback=fed or None,
        steps=steps,
        shareable=shareable,
        guard=guard,
        parties=parties,
    )
    circuit.save(output, force=force)
    if interface:
        circuit.interface.save(interface, force=force)
    print(circuit.report())


def _model_file(model: str) -> Path:
    """For a module, its file if that lies in the working directory."""
    source = model.rpartition(":")[0]
    if os.path.isfile(model) or not source:
        return Path(model)
    return Path(source if source.endswith(".py") else source.replace(".", "/") + ".py")


def _numbers(text: str, kind: type[T], option: str, count: int | None = None) -> tuple[T, ...]:
    try:
        numbers = tuple(kind(part) for part in text.split(",") if part)
        if count in (None, len(numbers)):
            return numbers
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not {count or 'a list of'} numbers with commas between", param_hint=option)
