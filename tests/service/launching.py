"""Starts services quickly, as forks of a process that has imported them, and can hold their jobs at a gate."""

import multiprocessing
import os
import time
from functools import partial

from benchmarks import service_process

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ringloom.cli", "ringloom.service.process", "ringloom.circuit.saved"])


def _main(arguments, log, gate):
    import torch

    from ringloom import cli
    from ringloom.circuit.server import Server
    from ringloom.support.progress import progress

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    run_calls = Server._run_calls

    def held(server, calls):
        """While the gate's file exists, a job stands at half of its steps."""
        with progress("Running", 2) as advance:
            advance()
            while gate.exists():
                advance(0)
                time.sleep(0.01)
        return run_calls(server, calls)

    if gate:
        Server._run_calls = held
    cli.execute(arguments)


class _Fork:
    def __init__(self, arguments, log, gate):
        self._process = _CONTEXT.Process(target=_main, args=(arguments, log, gate))
        self._process.start()
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join(60)
        return self.poll()


def serving(circuit, state, *options, gate=None):
    return service_process.serving(circuit, state, *options, start=partial(_Fork, gate=gate))
