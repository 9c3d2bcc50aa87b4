"""How long each command takes on a toy circuit beyond `import torch`, which is its time to start."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import best_seconds

_BUILD = "build torch:square --calibration x.npy -o circuit --interface interface"
_COMMANDS = (
    "keygen interface -o secret --evaluation-keys keys --force",
    "encrypt secret x.npy -o x.enc",
    "run circuit keys x.enc -o y.enc",
    "decrypt secret y.enc -o y.npy",
    "inspect circuit",
    "info",
)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks startup", description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args(arguments).runs
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:

        def python(*words: str) -> None:
            subprocess.run([sys.executable, *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)

        np.save(Path(folder, "x.npy"), x := np.linspace(-1, 1, 8)[None])
        python("-m", "ringloom", *_BUILD.split())
        baseline = best_seconds(partial(python, "-c", "import torch"), 0, runs)
        print(f"{'import torch':14}{baseline:6.2f} s")
        for command in map(str.split, _COMMANDS):
            seconds = best_seconds(partial(python, "-m", "ringloom", *command), 0, runs)
            print(f"{command[0]:14}{seconds - baseline:+6.2f} s")
        np.testing.assert_allclose(np.load(Path(folder, "y.npy")), x * x, atol=1e-3)
