"""Times building, transforming, printing and parsing programs of growing length."""

import argparse
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from xdsl.ir import Block

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ir.dialects import semantic

T = TypeVar("T")
CONFIG = rl.CkksConfig(log_n=5, max_depth=2, scale_bits=50, security=None)


def chain(count: int) -> ir.Program:
    """About `count` operations: the sum of the squares of x, negated and rolled one slot further for each term."""
    builder = ir.Builder(Block(arg_types=[fc.encrypted().argument_type()]))
    x = total = builder.block.args[0]
    for _ in range(count // 4):
        x = builder.emit(semantic.Roll, builder.emit(semantic.Negate, x), shift=1)
        total = builder.emit(semantic.Add, total, builder.emit(semantic.Multiply, x, x))
    builder.finish(total)
    return ir.Program.from_function(builder.block)


def check(program: ir.Program, count: int) -> None:
    x, clear = np.linspace(-1, 1, CONFIG.slots), ClearEvaluator(CONFIG, noisy=False)
    result = program.run(clear.encrypt(x), workspace={"engine": clear})
    np.testing.assert_allclose(result.slots, x + sum(np.roll(x, k + 1) ** 2 for k in range(count // 4)), atol=1e-6)


def measure(count: int) -> dict[str, float]:
    seconds: dict[str, float] = {}

    def timed(name: str, action: Callable[[], T]) -> T:
        start = time.process_time()
        result = action()
        seconds[name] = time.process_time() - start
        return result

    program = timed("build", lambda: chain(count))
    lowered = timed("default", lambda: jit.default_pipeline().run(program).program)
    optimised = timed("optimize", lambda: fc.default_optimization_pipeline().run(fc.Compilation(program)).program)
    text = timed("print", lowered.to_text)
    check(timed("parse", lambda: jit.parse(text)), count)
    check(jit.default_pipeline().run(optimised).program, count)
    return seconds


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks compile_time", description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1_000, 10_000], help="numbers of operations")
    counts = parser.parse_args(arguments).counts
    print("operations" + "".join(f"{name:>10}" for name in measure(40)) + "   (mean CPU seconds)")
    for count in counts:
        # Every length gets the same total work, so that each bears its share of Python's rare full collections.
        means = np.mean([list(measure(count).values()) for _ in range(max(counts) // count)], axis=0)
        print(f"{count:>10}" + "".join(f"{seconds:>10.3f}" for seconds in means), flush=True)
