"""`ringloom run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ringloom.cli.options import Columns, Decimal, Force, SkipRows, check_outputs, warn_of_risks
from ringloom.cli.ranks import DEFAULT_TIMEOUT, joined
from ringloom.cli.table import CsvOptions
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.client.interface import Interface


def run(
    circuit: Annotated[Path, typer.Argument(help="The circuit that `build` wrote.")],
    keys: Annotated[Path, typer.Argument(help="The client's evaluation keys.")],
    inputs: Annotated[list[Path], typer.Argument(help="The encrypted inputs in order, and data for public ones.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to send back to the client.")],
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:INDEX.")] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="By default, as many as PyTorch uses.")] = None,
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds to wait for another rank.")] = DEFAULT_TIMEOUT,
    decimal: Decimal = None,
    skip_rows: SkipRows = None,
    columns: Columns = None,
    force: Force = False,
) -> None:
    """Run a circuit on encrypted inputs. It needs no secret key.

    \b
    Examples:
      ringloom run model.circuit me.keys x.enc -o y.enc
      ringloom run score.circuit me.keys x.enc rates.csv -o y.enc
      torchrun --nproc-per-node 2 -m ringloom run model.circuit me.keys x.enc -o y.enc
    """
    import torch

    from ringloom.circuit.circuit import Circuit
    from ringloom.ckks.saved import load_keys_lazily
    from ringloom.client.saved.encrypted import save_nested
    from ringloom.storage import load_as

    check_outputs([output], [circuit, keys, *inputs], force)
    if threads:
        torch.set_num_threads(threads)
    loaded = load_as(circuit, Circuit)
    warn_of_risks(loaded)
    arguments = _read_arguments(loaded.interface, inputs, CsvOptions(decimal, skip_rows, columns))
    evaluation_keys = load_keys_lazily(keys)
    with joined(device, timeout) as place:
        result = loaded.server(evaluation_keys, device=place.device, group=place.group)(*arguments)
    if place.rank == 0:
        save_nested(result, output, force=force)


def _read_arguments(interface: "Interface", paths: list[Path], options: CsvOptions) -> list[object]:
    """Encrypted tensors fill the encrypted positions in order, and files of clear data the public ones."""
    from ringloom.cli.data import read_data
    from ringloom.client.saved.encrypted import load_flat
    from ringloom.storage import kind_of

    if interface.columns:
        return [tensor for path in paths for tensor in load_flat(path)]
    public = sum(spec.public for spec in interface.inputs)
    clear = [path for path in paths if public and kind_of(path) is None]
    encrypted = [tensor for path in paths if path not in clear for tensor in load_flat(path)]
    if (len(encrypted), len(clear)) != (len(interface.inputs) - public, public):
        raise InputError(
            f"The circuit takes {len(interface.inputs) - public} encrypted and {public} public inputs, but the files "
            f"hold {len(encrypted)} and {len(clear)}. `ringloom inspect` on the circuit lists its inputs."
        )
    return [
        read_data(clear.pop(0), spec.shape, options) if spec.public else encrypted.pop(0) for spec in interface.inputs
    ]
