"""`ringloom serve`."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _amount(text: str, units: Mapping[str, int], least: int, example: str) -> float:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:e\d\d?)?) ?([a-z]*)", str(text).strip().lower())
    if not found or found[2] not in units or (amount := float(found[1]) * units[found[2]]) < least:
        raise typer.BadParameter(f"give {example}")
    return amount


def _size(text: str) -> int:
    return int(_amount(text, _BYTES, 1, "a size such as 8GB or 512MiB"))


def _time(text: str) -> float:
    return _amount(text, _SECONDS, 1, "a time of at least a second, such as 90s, 15m, 12h or 30d")


def serve(
    circuit: Annotated[Path, typer.Argument(help="The circuit that `build` wrote.")],
    state: Annotated[Path, typer.Option(help="The folder for keys and results. Replicas may share it.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs --tokens and --certificate.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, the log names a free one.")] = 8000,
    tokens: Annotated[Path | None, typer.Option(help="A file with one client's token on each line.")] = None,
    metrics_tokens: Annotated[Path | None, typer.Option(help="The same for those who may read /metrics.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="A PEM file with the chain, for HTTPS.")] = None,
    private_key: Annotated[Path | None, typer.Option(help="The certificate's key, if it has its own file.")] = None,
    allow_http: Annotated[bool, typer.Option("--allow-http", help="Serve plain HTTP beyond loopback.")] = False,
    memory: Annotated[
        int | None,
        typer.Option(parser=_size, metavar="SIZE", help="For keys, weights and jobs. By default, half the machine's."),
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Jobs at once. By default, one for each core.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For each job. By default, jobs share the cores.")] = None,
    queue: Annotated[int, typer.Option(min=0, help="Jobs that may wait for a worker.")] = 64,
    keys_per_token: Annotated[int, typer.Option(min=1, help="Sets of keys that one token may store.")] = 100,
    keep_keys: Annotated[str, typer.Option(metavar="TIME", help="After their last use.")] = "30d",
    keep_results: Annotated[str, typer.Option(metavar="TIME", help="After their job has ended.")] = "1h",
    grace: Annotated[float, typer.Option(min=0, help="Seconds that running jobs get after SIGTERM.")] = 20,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:INDEX.")] = "cpu",
) -> None:
    """Serve a circuit over HTTP, to `ringloom query` and `ringloom.connect`.

    \b
    Examples:
      ringloom serve model.circuit --state state
      ringloom serve model.circuit --state state --memory 8GB --host 0.0.0.0 --tokens tokens.txt --certificate tls.pem
    """
    if private_key and not certificate:
        raise typer.BadParameter("it needs --certificate", param_hint="--private-key")
    key_seconds, result_seconds = _time(keep_keys), _time(keep_results)
    # First, so that the client's distribution is told what it lacks most.
    import torch  # noqa: F401

    from ringloom.service import process

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("ringloom.service").setLevel(logging.INFO)
    settings = process.Settings(
        state=state,
        host=host,
        port=port,
        tokens=tokens,
        metrics_tokens=metrics_tokens,
        certificate=certificate,
        private_key=private_key,
        allow_http=allow_http,
        device=device,
        memory=memory,
        workers=workers,
        threads=threads,
        queue=queue,
        keys_per_token=keys_per_token,
        keep_keys=key_seconds,
        keep_results=result_seconds,
        grace=grace,
    )
    process.serve(circuit, settings)
