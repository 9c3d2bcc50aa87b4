"""Names the hardware that a figure was measured on."""

import platform
import re
import subprocess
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
