"""Each operation's time on one thread, beside the time that its products and its bytes need at this machine's peak."""

import argparse
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks import peaks
from benchmarks.contenders import own, workloads
from ringloom.kernels import PlanWork
from ringloom.kernels.cpu.targets import current_target
from ringloom.rns import Runner


def work_of(action: Callable[[], object]) -> list[PlanWork]:
    """The work of each plan that a warm call runs."""
    action()
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        action()
    return [Runner.plan(*call.args).work for call in run.call_args_list]


def modular_products(work: PlanWork, log_n: int) -> float:
    """A butterfly takes one, which is three multiplications of integers or four of doubles. A product in a sum takes
    two multiplications, and the sum's reduction two more."""
    sums = (work.products + work.reductions) * 2 / (4 if current_target().floating else 3)
    return (work.transforms * log_n / 2 + sums) * (1 << log_n)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="roofline", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=workloads.SIZES, default=list(workloads.SIZES))
    sizes = parser.parse_args(arguments).sizes
    torch.set_num_threads(1)
    rate, bandwidth = peaks.modular_products_per_second(), peaks.bytes_per_second()
    print(f"Peak on {current_target().name}: {rate / 1e9:.1f} G modular products/s, {bandwidth / 1e9:.1f} GB/s")
    print(f"{'ms':42}{'products':>9}{'bytes':>8}{'taken':>8}{'sum/taken':>11}{'larger/taken':>14}")
    for size in sizes:
        log_n, depth = workloads.SIZES[size]
        values, decrypt, actions = own.operation_actions(log_n, depth)
        for name, figure in workloads.time_operations(values, decrypt, actions).items():
            works, taken = work_of(actions[name]), figure["seconds"]
            products = sum(modular_products(work, log_n) for work in works) / rate
            moved = sum(work.interface_bytes for work in works) / bandwidth
            print(
                f"{size} {name:40}{products * 1e3:9.2f}{moved * 1e3:8.2f}{taken * 1e3:8.2f}"
                f"{(products + moved) / taken:11.0%}{max(products, moved) / taken:14.0%}"
            )
