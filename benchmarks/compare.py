"""ringloom beside SEAL, OpenFHE, Lattigo and TenSEAL: single operations, a bootstrap and the demo's CNN.

Each library runs in a process of its own, on one thread, and decrypts and checks what it timed.
A ratio is the fastest peer's time over ringloom's.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import peer_environment
from benchmarks.contenders.workloads import PARTS, SIZES, Figures
from benchmarks.machine import cpu_name

PEERS = {
    "SEAL": ("seal", (*SIZES, "cnn")),
    "OpenFHE": ("openfhe", (*SIZES, "bootstrap")),
    "Lattigo": ("lattigo", (*SIZES, "bootstrap")),
}
# Where a peer has no operation of the same name, the row that it is compared on.
BASELINES = {"precise bootstrap": "bootstrap"}


@dataclass(frozen=True)
class Variant:
    """One way of running ringloom."""

    title: str
    threads: int = 1
    target: str | None = None


VARIANTS = {
    "native": Variant("ringloom"),
    "avx2": Variant("with AVX2", target="avx2"),
    "threads": Variant("on 2 threads", threads=2),
}


def measure(
    python: Path | str, module: str, part: str, threads: int = 1, target: str | None = None, source: Path | None = None
) -> Figures | None:
    """Runs one contender on one part. On failure it reports the cause and returns None."""
    print(f"{module} {part} {target or ''}", file=sys.stderr, flush=True)
    limits = {"OMP_NUM_THREADS": str(threads), "GOMAXPROCS": str(threads), "GOMEMLIMIT": "12GiB", "GOGC": "25"}
    environment = {**os.environ, **limits, **({"RINGLOOM_TARGET": target} if target else {})}
    environment |= {"PYTHONPATH": str(source)} if source else {}
    command = [str(python), "-m", "benchmarks.contenders", module, part]
    done = subprocess.run(command, cwd=peer_environment.ROOT, env=environment, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        print(f"{module} failed on {part} with status {done.returncode}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def measure_peers(part: str, reuse: bool) -> dict[str, Figures | None]:
    python, results = peer_environment.python(), {}
    for title, (module, parts) in PEERS.items():
        if part not in parts:
            continue
        record = peer_environment.FOLDER / f"{module}-{part}.json"
        earlier = json.loads(record.read_text()) if reuse and record.exists() else {}
        results[title] = earlier.get(cpu_name()) or measure(python, module, part)
        record.write_text(json.dumps({cpu_name(): results[title]}))
    return results


def cell(figure: dict[str, float] | None, baseline: float | None = None) -> str:
    if figure is None:
        return ""
    seconds = figure["seconds"]
    time = f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
    notes = [f"{name.replace('_', ' ')} {value:.3g}" for name, value in figure.items() if name != "seconds"]
    return "\n".join(
        [time + (f"  {baseline / seconds:.{1 if baseline > 3 * seconds else 2}f}×" if baseline else ""), *notes]
    )


def tabulate(part: str, peers: dict[str, Figures | None], ours: dict[str, Figures | None]) -> Table:
    table = Table(PARTS[part], *("TenSEAL" if part == "cnn" else title for title in peers), *ours)
    rows = dict.fromkeys(row for figures in (*ours.values(), *peers.values()) for row in figures or ())
    for row in rows:
        rival = BASELINES.get(row, row)
        best = min((f[rival]["seconds"] for f in peers.values() if f and rival in f), default=None)
        table.add_row(
            row,
            *("failed" if figures is None else cell(figures.get(row)) for figures in peers.values()),
            *("failed" if figures is None else cell(figures.get(row), best) for figures in ours.values()),
        )
    return table


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks compare", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="bootstrap needs 15 GB")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS), help="of ringloom")
    parser.add_argument("--peers", choices=("measure", "reuse", "skip"), default="measure", help="reuse: last run's")
    options = parser.parse_args(arguments)

    console, failed = Console(width=None if sys.stdout.isatty() else 160), False
    for part in options.parts:
        peers = {} if options.peers == "skip" else measure_peers(part, options.peers == "reuse")
        variants = [VARIANTS[name] for name in options.variants]
        ours = {way.title: measure(sys.executable, "own", part, way.threads, way.target) for way in variants}
        console.print(tabulate(part, peers, ours))
        failed |= None in (*peers.values(), *ours.values())
    if options.peers != "skip":
        when = "an earlier run" if options.peers == "reuse" else "this run"
        print(f"{cpu_name()}. Peers from {when}: {peer_environment.versions()}.")
    if failed:
        raise SystemExit(1)
