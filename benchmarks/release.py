"""This tree beside the last release, on the same machine in the same run. A ratio above 1 means that it is faster."""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.compare import cell, measure
from benchmarks.contenders.released import DATA
from benchmarks.peer_environment import ROOT

RELEASE = "932da81"
# Each part, with its number of threads. Those on two are ResNet-20, with SiLU, with ReLU, and on eight images.
PARTS = {"M": 1, "L": 1, "hoisting": 1, "bootstrap": 1, "precise": 1, "batch": 1, "silu": 2, "relu": 2, "eight": 2}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks release", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append")
    parser.add_argument("--target", help="such as avx2")
    parser.add_argument("--data", type=Path, help="a folder with resnet20_*.safetensors and cifar10_test_100.csv")
    options = parser.parse_args(arguments)
    os.environ[DATA] = str(options.data and options.data.resolve())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        tarfile.open(fileobj=io.BytesIO(archive)).extractall(folder, filter="data")  # noqa: SIM115
        for part in options.part or [name for name, threads in PARTS.items() if threads == 1 or options.data]:
            old, new = (
                measure(sys.executable, "released", part, PARTS[part], options.target, Path(tree, "src"))
                for tree in (folder, ROOT)
            )
            if new is None:
                raise SystemExit(1)
            for row, figure in new.items():
                before = old[row] if old else None
                cells = cell(before) or "failed", cell(figure, before and before["seconds"])
                print(f"{part:10}{row:34}{cells[0]:22}  {cells[1]}".replace("\n", ", "), flush=True)
