"""`python -m benchmarks.contenders MODULE PART` prints one library's figures for one part, as a line of JSON."""

import importlib
import json
import sys

from benchmarks.contenders.workloads import SIZES

name, part = sys.argv[1:]
contender = importlib.import_module(f"benchmarks.contenders.{name}")
print(json.dumps(contender.operations(*SIZES[part]) if part in SIZES else getattr(contender, part)()))
