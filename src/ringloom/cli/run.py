"""`ringloom run`, alone or as one of the ranks that `torchrun` has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from ringloom.cli.options import Columns, Decimal, Force, SkipRows, check_outputs, warn_of_risks
from ringloom.cli.table import CsvOptions
from ringloom.support.errors import DeviceError, InputError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ringloom.client.interface import Interface

DEFAULT_TIMEOUT = 300.0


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


class Place(NamedTuple):
    """Where this process computes. A lone one has no group."""

    device: str
    group: "ProcessGroup | None" = None
    rank: int = 0


@contextmanager
def joined(device: str, timeout: float) -> Iterator[Place]:
    """Each rank takes the GPU of its local rank for "cuda". No wait for another rank lasts past `timeout` seconds."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Place(device)
        return
    import torch
    import torch.distributed as dist

    from ringloom.backend.operations.distributed import BLOCKING_WAIT
    from ringloom.kernels import open_device

    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device
    memory = open_device(device).torch_device
    if memory.type == "cuda":
        torch.cuda.set_device(memory)
        os.environ.setdefault(BLOCKING_WAIT, "1")
    try:
        dist.init_process_group("nccl" if memory.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise DeviceError(
            f"The ranks did not meet within {timeout:g} seconds. Check torchrun's options or raise --timeout. ({error})"
        ) from error
    yield Place(device, dist.group.WORLD, dist.get_rank())
    # After an error this would wait for the lost rank, and the process is about to end anyway.
    dist.destroy_process_group()
