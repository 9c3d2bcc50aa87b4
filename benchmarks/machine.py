"""Names the hardware that a figure was measured on, and reads the memory that it took."""

import platform
import re
import resource
import subprocess
import sys
from pathlib import Path


def cpu_name() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    # A virtual machine often gives no more than the brand; family and model tell the generation.
    return f"{facts['model name']} (family {facts.get('cpu family', '?')}, model {facts.get('model', '?')})"


def peak_bytes() -> int:
    """Of this process. On Linux, `ru_maxrss` would start at the parent's size."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
