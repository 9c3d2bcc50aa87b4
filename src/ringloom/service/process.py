"""Puts the service together, and runs it until a signal stops it."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from ringloom.backend import OperationBackend
from ringloom.circuit.circuit import Circuit
from ringloom.circuit.execution import lower_circuit
from ringloom.client.connection.transport import is_loopback
from ringloom.client.saved.warnings import risks
from ringloom.service.access import Access
from ringloom.service.budget import Needs
from ringloom.service.computing import Computer
from ringloom.service.folder import StateFolder
from ringloom.service.jobs import Jobs
from ringloom.service.monitoring import Metrics
from ringloom.service.refusals import log
from ringloom.service.routes import create_app
from ringloom.storage import load_as
from ringloom.support import memory, threads
from ringloom.support.errors import InputError, SecurityError

_SWEEP_SECONDS = 60
# After the last job, open requests get so long to finish.
_CLOSING_SECONDS = 3
# Longer than proxies keep an idle connection, so that it is never this side that closes one as a request comes.
_IDLE_SECONDS = 75


@dataclass(frozen=True)
class Settings:
    """The options of `ringloom serve`. Sizes are in bytes, and times in seconds."""

    state: Path
    host: str
    port: int
    tokens: Path | None
    metrics_tokens: Path | None
    certificate: Path | None
    private_key: Path | None
    allow_http: bool
    device: str
    memory: int | None
    workers: int | None
    threads: int | None
    queue: int
    keys_per_token: int
    keep_keys: float
    keep_results: float
    grace: float


class _Server(uvicorn.Server):
    """Sweeps while it runs. Asked to stop, it goes on answering until its jobs have ended."""

    def __init__(self, config: uvicorn.Config, jobs: Jobs, sweep: Callable[[], None], settings: Settings) -> None:
        super().__init__(config)
        self._jobs, self._sweep, self._settings = jobs, sweep, settings

    async def main_loop(self) -> None:
        sweeper = asyncio.create_task(self._keep_sweeping())
        await super().main_loop()
        sweeper.cancel()
        log.info("Stopping")
        await self._jobs.stop(self._settings.grace)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(min(_SWEEP_SECONDS, self._settings.keep_keys / 4, self._settings.keep_results / 4))
            try:
                await asyncio.to_thread(self._sweep)
            except OSError as error:
                log.error("Cannot remove what has expired: %s", error)


def _check_exposure(settings: Settings) -> None:
    if is_loopback(settings.host):
        return
    if settings.tokens is None:
        raise SecurityError(
            f"On {settings.host!r} anyone who reaches this machine could use the service. Give --tokens a file with a "
            "token for each client, or leave out --host."
        )
    if settings.certificate is None and not settings.allow_http:
        raise SecurityError(
            f"On {settings.host!r} tokens and public inputs would cross the network as plain HTTP. Give --certificate, "
            "or leave out --host and put a proxy with TLS in front. On a network that you trust, pass --allow-http."
        )


def serve(path: Path, settings: Settings) -> None:
    _check_exposure(settings)
    access = Access(settings.tokens, settings.metrics_tokens)
    with _bind(settings.host, settings.port) as listener, closing(StateFolder(settings.state)) as folder:
        server = _assemble(load_as(path, Circuit), settings, access, folder)
        # What lives now lives for good, and a collection that skips it is quick enough to follow every eviction.
        gc.collect()
        gc.freeze()
        # Once it has stopped, uvicorn passes the signal on to the handler that it found.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        listener.listen(server.config.backlog)
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.certificate else "http"
        log.info("Listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    log.info("Stopped")


def _assemble(circuit: Circuit, settings: Settings, access: Access, folder: StateFolder) -> _Server:
    for risk in risks(circuit):
        log.warning("%s", risk)
    lower_circuit(circuit.compilation, circuit.config, OperationBackend(settings.device))
    allowed = int(min(memory.total() / 2, memory.available())) if settings.memory is None else settings.memory
    workers = settings.workers or max(threads.cores() // (settings.threads or 1), 1)
    budget, metrics = Needs.of(circuit, settings.queue).within(allowed, workers), Metrics()
    log.info("Within %.0f MB: %d jobs at once, %d clients in memory", allowed / 1e6, budget.workers, budget.clients)

    computer = Computer(circuit, settings.device, folder, budget, metrics)
    jobs = Jobs(computer, folder, metrics, budget.workers, settings.queue, settings.threads, access.has_several_owners)
    metrics.gauge("jobs_queued", "Jobs that wait for a worker.", lambda: jobs.count("queued"))
    metrics.gauge("jobs_running", "Jobs that a worker has.", lambda: jobs.count("running"))
    metrics.gauge("clients_stored", "Sets of keys in the state folder.", lambda: len(folder.key_names()))
    metrics.gauge("clients_in_memory", "Sets of keys in memory.", lambda: len(computer.residents))
    metrics.gauge("clients_in_memory_limit", "Sets of keys that --memory allows.", lambda: budget.clients)

    def sweep() -> None:
        folder.sweep(settings.keep_keys, settings.keep_results)
        computer.residents.keep_only(set(folder.key_names()))

    sweep()
    config = uvicorn.Config(
        create_app(access, folder, computer, jobs, metrics, settings.keys_per_token if settings.tokens else None),
        http="h11",  # Unlike httptools, it bounds the size of headers.
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_CLOSING_SECONDS,
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.private_key,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {settings.certificate}: {error.strerror}. "
            "Give --certificate and --private-key PEM files that belong together."
        ) from None
    return _Server(config, jobs, sweep, settings)


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so that nobody reaches a service that is still loading."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    return listener
