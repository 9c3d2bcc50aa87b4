"""The virtual environment of the peer libraries, set up on first use. They are never ringloom's dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / ".venv-peers"

_PYTHON = FOLDER / "bin" / "python"
_READY = FOLDER / ".ready"
# The wheel of orion-fhe carries Lattigo as a shared library, and that file is all that is used of it.
_INSTALLS = (("numpy", "tenseal", "openfhe"), ("--no-deps", "orion-fhe"))


def python() -> Path:
    """The environment's interpreter. It is Python 3.10, the only one that the openfhe wheel has a module for."""
    if not _READY.exists():
        print(f"Installing the peers in {FOLDER}", file=sys.stderr, flush=True)
        subprocess.run(_creation_command(), check=True)
        for packages in _INSTALLS:
            subprocess.run(
                [_PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", *packages], check=True
            )
        _READY.touch()
    return _PYTHON


def versions() -> str:
    frozen = subprocess.check_output([python(), "-m", "pip", "freeze", "--disable-pip-version-check"], text=True)
    return ", ".join(line.replace("==", " ") for line in frozen.split() if not line.startswith("numpy"))


def _creation_command() -> list[str]:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in (*pyenv.glob("versions/3.10.*/bin/python"), shutil.which("python3.10")):
        # A pyenv shim is on the path even when its version is not active.
        if candidate and not subprocess.run([candidate, "-V"], capture_output=True, check=False).returncode:
            return [str(candidate), "-m", "venv", "--clear", str(FOLDER)]
    for name in ("micromamba", "mamba", "conda"):
        if tool := shutil.which(name):
            return [tool, "create", "-y", "-q", "-p", str(FOLDER), "-c", "conda-forge", "python=3.10", "pip"]
    raise SystemExit("The peers need Python 3.10. Install python3.10, pyenv or micromamba, or pass `--peers skip`.")
