"""`ringloom info`."""

import platform
from importlib.metadata import PackageNotFoundError, version

from ringloom import __version__


def info() -> None:
    """Show the CPU code path, the threads and the kernel cache.

    \b
    Example:
      RINGLOOM_TARGET=avx2 ringloom info
    """
    from ringloom.kernels.cpu import cache, targets
    from ringloom.storage import VERSION
    from ringloom.support import threads
    from ringloom.support.arrays import installed_torch

    folder = cache.directory()
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    torch = installed_torch()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())] if torch else []
    facts = {
        "ringloom": f"{__version__}, file format {VERSION}",
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _version(package) for package in ("torch", "llvmlite", "triton")},
        "code path": targets.current_target().name,
        "this CPU runs": ", ".join(target.name for target in targets.runnable_targets()),
        "threads": threads.allowed(),
        "GPUs": ", ".join(gpus) or "none",
        "kernel cache": f"{folder} ({len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB)",
    }
    for name, fact in facts.items():
        print(f"{name:15}{fact}")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
