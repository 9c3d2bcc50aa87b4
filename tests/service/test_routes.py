"""The service as any HTTP client sees it."""

import io
from pathlib import Path

import numpy as np
import pytest

import ringloom as rl
from benchmarks.service_process import wait_for
from ringloom.client.connection import messages
from tests.service.rig import (
    MONITOR,
    ROWS,
    TOKENS,
    answer_on,
    assert_right,
    begun,
    files,
    http,
    keys_path,
    metric,
    request_of,
)
from tests.storage.specimens import SHIFT, X

MINE, OTHER = TOKENS
UNKNOWN = "0" * 32


@pytest.fixture(scope="module")
def web(service):
    with http(service, MINE) as client:
        yield client


@pytest.fixture(scope="module")
def client(web):
    client = rl.from_bytes(web.get("/v1/interface").content).new_client(allow_insecure=True)
    assert web.put(keys_path(client), content=client.evaluation_keys.to_bytes()).status_code == 201
    return client


@pytest.fixture
def nothing_left(home, client):
    before = files(home / "state")
    yield
    wait_for(lambda: files(home / "state") == before, 10)


def submit(web, client):
    answer = web.post(f"{keys_path(client)}/jobs", content=request_of(client))
    assert answer.status_code == 202
    return f"/v1/jobs/{answer.json()['id']}"


def test_a_job_shows_progress_and_keeps_its_result_until_it_is_deleted(web, client, gate, nothing_left):
    job = submit(web, client)
    wait_for(lambda: web.get(job).json()["progress"] == 0.5)
    waiting = web.get(f"{job}/result?wait=0.1")
    assert (waiting.status_code, waiting.json()["state"]) == (202, "running")
    gate.unlink()
    for _ in range(2):
        assert_right(client.decrypt(rl.from_bytes(web.get(f"{job}/result?wait=30").content), numpy=True))
    assert [web.delete(job).status_code, web.get(job).status_code] == [204, 404]


def test_a_full_queue_answers_429_and_cancelling_makes_room(service, web, client, gate, nothing_left):
    running, queued = submit(web, client), submit(web, client)
    refused = web.post(f"{keys_path(client)}/jobs", content=request_of(client))
    assert refused.status_code == 429 and int(refused.headers["Retry-After"]) >= 1
    assert web.get(queued).json()["state"] == "queued"
    for job, gauge in ((queued, "queued"), (running, "running")):
        assert metric(service, f"ringloom_jobs_{gauge}", MONITOR) == 1
        assert web.delete(job).status_code == 204
        wait_for(lambda: metric(service, f"ringloom_jobs_{gauge}", MONITOR) == 0, 10)  # noqa: B023


def test_a_token_reaches_only_its_own_keys_and_jobs(service, web, client, nothing_left):
    job, keys = submit(web, client), keys_path(client)
    requests = [("GET", job), ("GET", f"{job}/result"), ("DELETE", job), ("GET", keys), ("DELETE", keys)]
    for token, status in ((OTHER, 404), ("c" * 20, 401), (None, 401)):
        with http(service, token) as stranger:
            assert {stranger.request(*request).status_code for request in requests} == {status}
            assert stranger.post(f"{keys}/jobs", content=request_of(client)).status_code == status
            assert stranger.get("/health").status_code == 200
            assert stranger.get("/metrics").status_code == 401
            assert stranger.get("/v1/interface").status_code == (200 if token == OTHER else 401)
    with http(service, MONITOR) as monitor:
        assert [monitor.get(path).status_code for path in ("/metrics", "/v1/interface", keys)] == [200, 401, 401]
    with http(service, OTHER) as other:
        assert other.put(keys, content=client.evaluation_keys.to_bytes()).status_code == 201
        assert other.delete(keys).status_code == 204
    assert [web.get(keys).status_code, web.get(f"{job}/result?wait=30").status_code] == [200, 200]
    web.delete(job)


@pytest.mark.parametrize(("method", "suffix"), [("PUT", ""), ("POST", "/jobs")])
def test_an_oversized_body_is_refused_unread(service, web, client, method, suffix, nothing_left):
    path = keys_path(client) + suffix
    with begun(service, method, path, 1 << 40, token=MINE) as connection:
        assert answer_on(connection)[0] == 413
    assert web.request(method, path, content=(bytes(4096) for _ in range(64))).status_code == 413


@pytest.mark.parametrize(("method", "suffix"), [("PUT", ""), ("POST", "/jobs?wait=30")])
def test_a_cut_off_body_is_refused(service, web, client, method, suffix, nothing_left):
    path, body = keys_path(client) + suffix, request_of(client) if suffix else client.evaluation_keys.to_bytes()
    for part in (body[:-1], body[:100], b"", body[:-40] + bytes(40)):
        answer = web.request(method, path, content=part)
        assert answer.status_code == 422 and "/" not in answer.json()["detail"]
    count = service.log.read_text().count(" 400 ")
    with begun(service, method, path, len(body), body[:-100], MINE):
        pass
    wait_for(lambda: service.log.read_text().count(" 400 ") > count, 10)


@pytest.mark.parametrize("name", ["..", "../../x", "..%2F..%2Fx", "%00", UNKNOWN + "%0A", "A" * 32, "x" * 5000, "<b>"])
def test_a_hostile_name_is_refused_and_not_repeated(service, client, name, nothing_left):
    body = client.evaluation_keys.to_bytes()
    for method, path in [("PUT", "keys/{}"), ("DELETE", "keys/{}"), ("POST", "keys/{}/jobs"), ("DELETE", "jobs/{}")]:
        with begun(service, method, "/v1/" + path.format(name), len(body), body, MINE) as connection:
            status, problem = answer_on(connection)
        assert status in (404, 422) and name not in problem["detail"]
    assert name not in service.log.read_text()


def test_what_belongs_elsewhere_is_refused(web, client, circuit_file, nothing_left):
    stranger = client.interface.new_client(allow_insecure=True)
    foreign = rl.SecretKey.generate(rl.CkksConfig(log_n=4, max_depth=1, scale_bits=30, security=None))
    for owner, body, status, message in [
        (stranger.secret, client.evaluation_keys, 422, "have the id"),
        (stranger.secret, stranger, 422, "holds a secret key"),
        (stranger.secret, stranger.secret.evaluation_keys(), 409, "missing"),
        (foreign, foreign.evaluation_keys(), 409, "another interface"),
    ]:
        answer = web.put(f"/v1/keys/{owner.key_id.hex()}", content=body.to_bytes())
        assert answer.status_code == status and message in answer.json()["detail"]
    too_many = np.zeros((2 * messages.runs_per_job(client.interface) + 1, 3))
    for body, status, message in [
        (request_of(stranger), 409, "another client's key"),
        (client.encrypt(ROWS).to_bytes(), 422, "1 public inputs"),
        (request_of(client, too_many), 413, "at most"),
    ]:
        answer = web.post(f"{keys_path(client)}/jobs?wait=30", content=body)
        assert answer.status_code == status and message in answer.json()["detail"]


def test_a_published_job_reports_its_failure(web, client, nothing_left):
    job = "/v1/jobs/" + web.post(f"{keys_path(client)}/jobs", content=b"no call").json()["id"]
    assert web.get(f"{job}?wait=30").json()["state"] == "failed"
    assert web.get(f"{job}/result").status_code == 422
    web.delete(job)


def test_the_description_has_the_routes_of_the_manual(web):
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    paths = web.get("/openapi.json").json()["paths"]
    routes = [f"`{method.upper()} {path}`" for path, methods in paths.items() for method in methods]
    assert len(routes) == 10 and [route for route in routes if route not in manual] == []


def test_neither_the_log_nor_the_state_holds_a_token(service, client, home):
    assert "PUT /v1/keys/{key_id} 201" in (log := service.log.read_text())
    assert MINE not in log + "".join(map(str, files(home / "state")))
    assert (home / "state").stat().st_mode & 0o077 == 0


def test_a_saved_call_still_reads(circuit_file):
    call = messages.read_call(io.BytesIO((Path(__file__).parent / "call").read_bytes()))
    np.testing.assert_array_equal(call.public, SHIFT[None])
    client, keys = (rl.from_bytes(circuit_file.with_name(name).read_bytes()) for name in ("client", "evaluation-keys"))
    result = rl.load(circuit_file).server(keys)(*call.encrypted, *call.public)
    assert_right(client.decrypt(result, numpy=True), X.numpy())
