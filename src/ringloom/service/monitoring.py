"""Metrics and the log of requests. Neither holds anything that a client wrote: no body, header or path."""

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringloom.service.refusals import Refusal, log, refusal_for

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE")
_PROBES = ("/health", "/metrics")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ("method", "route", "status")
        self.requests = Counter("ringloom_requests", "Requests answered.", labels, registry=registry)
        self.jobs = Counter("ringloom_jobs", "Jobs that ran, by outcome.", ("outcome",), registry=registry)
        self.job_seconds = Histogram("ringloom_job_seconds", "Time of a job.", buckets=_SECONDS, registry=registry)
        self.key_loads = Counter("ringloom_key_loads", "Keys read from disk into memory.", registry=registry)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"ringloom_{name}", meaning, registry=self.registry).set_function(read)


def response_to(refusal: Refusal) -> JSONResponse:
    return JSONResponse({"code": refusal.code, "detail": refusal.detail}, refusal.status, refusal.headers)


class Recorder:
    """Middleware that turns every error into an answer, and counts and logs each answer."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception as error:
            refusal = refusal_for(error)
            if not status:
                await response_to(refusal)(scope, receive, sending)
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(method, route, status).inc()
        owner, milliseconds = scope.get("owner", "-")[:8], 1000 * (time.perf_counter() - started)
        level = logging.DEBUG if route in _PROBES else logging.INFO
        log.log(level, "%s %s %d owner=%s %.0f ms", method, route, status, owner, milliseconds)
