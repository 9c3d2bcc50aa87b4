"""Rows that are refused, on their way through a service."""

import numpy as np
import pytest

import ringloom as rl
from ringloom.client.connection import messages
from tests.service.rig import ROWS, TOKENS, assert_right, connect, http, keys_path
from tests.storage.specimens import SHIFT

pytestmark = pytest.mark.filterwarnings("ignore:Refused")


def test_a_connection_sends_no_flags_and_an_encrypted_file_may_bring_them(service, tmp_path, monkeypatch):
    sent, contents = [], messages.call_contents
    monkeypatch.setattr(messages, "call_contents", lambda call: sent.append(call) or contents(call))
    with connect(service, tmp_path / "secret", TOKENS[0]) as model, http(service, TOKENS[0]) as web:
        rows = np.resize(ROWS, (2 * messages.runs_per_job(model.interface), 3))
        rows[3, 0] = np.nan
        called = model(rows, SHIFT, invalid="nan")
        assert sent and not any(x.row_flags for call in sent for x in call.encrypted)
        call = messages.Call([model.client.encrypt(rows, invalid="nan")], [SHIFT.double().numpy()])
        body = b"".join(contents(call).pieces())
        answer = web.post(f"{keys_path(model.client)}/jobs", content=body, params={"wait": 30})
    for results in (called, model.client.decrypt(rl.from_bytes(answer.content), "nan", numpy=True)):
        assert all(np.isnan(y[3]).all() for y in results.values())
        assert_right({name: np.delete(y, 3, 0) for name, y in results.items()}, np.delete(rows, 3, 0))
