"""The routes, from which FastAPI derives the OpenAPI description."""

import asyncio
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, BinaryIO, Literal, cast

from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ringloom import __version__
from ringloom.client.connection.messages import MEDIA_TYPE
from ringloom.service import refusals
from ringloom.service.access import Access
from ringloom.service.budget import SPOOL_BYTES
from ringloom.service.computing import Computer
from ringloom.service.folder import StateFolder
from ringloom.service.jobs import Job, Jobs
from ringloom.service.monitoring import Metrics, Recorder, response_to
from ringloom.service.refusals import Refusal

# A client that sends nothing for so many seconds loses its place.
_STALL_SECONDS = 60
# The rest of the body is not wanted.
_CLOSE = {"Connection": "close"}
# Below the 60 seconds after which proxies commonly give up.
_LONGEST_WAIT = 30

Id = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]
Wait = Annotated[float, Query(ge=0, le=_LONGEST_WAIT, description="Seconds to hold the request while the job runs.")]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _too_large(most: int) -> Refusal:
    detail = f"The interface allows at most {most:,} bytes here. Check the file, or send fewer rows in one job."
    return Refusal(413, "too_large", detail, _CLOSE)


def _check_length(request: Request, most: int) -> None:
    """Refuses a body by its declared length, before a byte of it is read."""
    if int(request.headers.get("Content-Length", 0)) > most:
        raise _too_large(most)


async def _receive(request: Request, file: BinaryIO, most: int) -> None:
    """Writes the body to the file. It counts the bytes itself, as a body in chunks declares no length."""
    size, loop = 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            async for piece in request.stream():
                if (size := size + len(piece)) > most:
                    raise _too_large(most)
                file.write(piece)
                stall.reschedule(loop.time() + _STALL_SECONDS)
    except TimeoutError:
        raise Refusal(408, "stalled", "The body stopped arriving. Send it again.", _CLOSE) from None
    except ClientDisconnect:
        raise Refusal(400, "cut_off", "The body was cut off. Send it again.", _CLOSE) from None


class Problem(BaseModel):
    code: str
    detail: str


class Failure(Problem):
    status: int


class Status(BaseModel):
    id: str
    state: Literal["queued", "running", "done", "failed"]
    progress: float
    error: Failure | None = None


_BINARY = {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
_UPLOAD = {"requestBody": {"required": True, **_BINARY}}
_RESULT: dict[int | str, dict[str, Any]] = {
    200: {"description": "The encrypted result.", **_BINARY},
    202: {"description": "The job goes on.", "model": Status},
}


async def _malformed(request: Request, error: Exception) -> Response:
    """FastAPI's own answers quote the request."""
    if isinstance(error, HTTPException):
        detail = "There is no such route. /openapi.json lists them."
        return response_to(Refusal(error.status_code, "no_route", detail, dict(error.headers or {})))
    detail = f"An id has 32 hexadecimal digits in lower case, and wait is from 0 to {_LONGEST_WAIT} seconds."
    return response_to(Refusal(422, "invalid", detail))


def create_app(
    access: Access, folder: StateFolder, computer: Computer, jobs: Jobs, metrics: Metrics, keys_per_owner: int | None
) -> FastAPI:
    app = FastAPI(
        title="ringloom",
        summary="Runs one circuit on encrypted inputs.",
        version=__version__,
        docs_url=None,  # These two pages would load scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Problem, "description": "Refused."}, "5XX": {"model": Problem}},
        exception_handlers={HTTPException: _malformed, RequestValidationError: _malformed},
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Recorder, metrics=metrics)
    interface = computer.interface.to_bytes()
    uploads: list[str] = []

    async def identify(request: Request, bearer: Bearer) -> str:
        owner = access.owner(bearer.credentials if bearer else None, request.headers.get("Host", ""))
        request.scope["owner"] = owner
        return owner

    Owner = Annotated[str, Depends(identify)]

    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 while the service takes jobs. It needs no token."""
        if jobs.is_stopping:
            raise refusals.stopping()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response)
    async def get_metrics(request: Request, bearer: Bearer) -> Response:
        """In the text format of Prometheus. It takes a token from `--metrics-tokens`."""
        access.check_monitor(bearer.credentials if bearer else None, request.headers.get("Host", ""))
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/interface", response_class=Response, responses={200: _BINARY})
    async def get_interface(_: Owner) -> Response:
        """The file that `ringloom keygen` takes."""
        return Response(interface, media_type=MEDIA_TYPE)

    @app.put("/v1/keys/{key_id}", status_code=201, openapi_extra=_UPLOAD)
    async def put_keys(request: Request, owner: Owner, key_id: Id) -> dict[str, str]:
        """Stores evaluation keys under the `key_id` that `ringloom inspect` shows. 201 means that they are on disk."""
        name = f"{owner}-{key_id}"
        _check_length(request, computer.most_key_bytes)
        others = [each for each in folder.key_names() if each != name] + uploads if keys_per_owner else []
        if keys_per_owner and sum(each.startswith(owner) for each in others) >= keys_per_owner:
            raise Refusal(403, "quota", f"This token has its {keys_per_owner} sets of keys already. Delete one.")
        if folder.free_bytes() < computer.most_key_bytes:
            raise refusals.no_room()
        uploads.append(name)
        try:
            with folder.draft() as draft:
                with draft.open("xb") as file:
                    await _receive(request, file, computer.most_key_bytes)
                await asyncio.to_thread(computer.check_upload, draft, key_id)
                await asyncio.to_thread(folder.store_keys, draft, name)
        finally:
            uploads.remove(name)
        return {"id": key_id}

    @app.get("/v1/keys/{key_id}")
    async def get_keys(owner: Owner, key_id: Id) -> dict[str, str]:
        """200 if these keys are stored. It counts as a use."""
        folder.use_keys(f"{owner}-{key_id}")
        return {"id": key_id}

    @app.delete("/v1/keys/{key_id}", status_code=204)
    async def delete_keys(owner: Owner, key_id: Id) -> None:
        """Removes them from disk and memory."""
        await asyncio.to_thread(folder.delete_keys, f"{owner}-{key_id}")
        await asyncio.to_thread(computer.residents.keep_only, set(folder.key_names()))

    @app.post("/v1/keys/{key_id}/jobs", response_class=Response, responses=_RESULT, openapi_extra=_UPLOAD)
    async def post_job(request: Request, owner: Owner, key_id: Id, wait: Wait = 0) -> Response:
        """Starts a job on the file that `ringloom encrypt` wrote. A full queue answers 429 with `Retry-After`."""
        keys = f"{owner}-{key_id}"
        _check_length(request, computer.most_call_bytes)
        folder.use_keys(keys)
        with jobs.place(owner):
            body = cast(BinaryIO, SpooledTemporaryFile(SPOOL_BYTES, dir=str(folder.scratch)))  # noqa: SIM115
            try:
                await _receive(request, body, computer.most_call_bytes)
            except BaseException:
                body.close()
                raise
        job = Job(owner, keys, body)
        result = await jobs.run(job, wait)
        return JSONResponse(job.status(), 202) if result is None else Response(result, media_type=MEDIA_TYPE)

    @app.get("/v1/jobs/{job_id}", response_model=Status)
    async def get_job(owner: Owner, job_id: Id, wait: Wait = 0) -> dict[str, Any]:
        """Its state and progress. 410 means that its replica stopped: send it again."""
        return await jobs.status(f"{owner}-{job_id}", wait)

    @app.get("/v1/jobs/{job_id}/result", response_class=Response, responses=_RESULT)
    async def get_result(owner: Owner, job_id: Id, wait: Wait = 0) -> Response:
        """The file that `ringloom decrypt` takes, or the error with which the job failed."""
        name = f"{owner}-{job_id}"
        status = await jobs.status(name, wait)
        if status["state"] == "failed":
            raise Refusal(**status["error"])
        if status["state"] == "done":
            return FileResponse(folder.result_path(name), media_type=MEDIA_TYPE)
        return JSONResponse(status, 202)

    @app.delete("/v1/jobs/{job_id}", status_code=204)
    async def delete_job(owner: Owner, job_id: Id) -> None:
        """Cancels a job, or removes its result."""
        folder.delete_job(f"{owner}-{job_id}")

    return app
