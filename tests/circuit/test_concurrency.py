"""One server under threads, forks, fresh processes and many calls."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import call
from pathlib import Path

import pytest
import torch

import ringloom as rl

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks a threaded process")
WEIGHT = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
ROWS = torch.rand(16, 1, 8, generator=torch.Generator().manual_seed(1))


def function(x):
    return (x @ WEIGHT) ** 2


@pytest.fixture(scope="module")
def circuit():
    """At 128-bit security, so that the ring is large enough for kernels to use threads and the buffer pool."""
    return rl.build(function, ROWS[0], ranges=(0, 1))


@pytest.fixture
def client(circuit):
    return circuit.new_client()


def assert_right(circuit, client, results):
    for row, result in zip(ROWS, results, strict=False):
        torch.testing.assert_close(client.decrypt(result), function(row), atol=circuit.report().errors[0], rtol=0)


def test_many_threads_call_a_cold_server(circuit, client, two_threads, same_masks):
    server = rl.from_bytes(circuit.to_bytes()).server(client.evaluation_keys)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            inputs = list(pool.map(client.encrypt, ROWS))
            results = list(pool.map(server, inputs * 4))
    finally:
        sys.setswitchinterval(interval)
    assert_right(circuit, client, results)
    assert [result.to_bytes() for result in results] == [server(x).to_bytes() for x in inputs] * 4


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("warm", [False, True])
def test_a_forked_child_serves_while_the_parent_does(circuit, client, two_threads, warm):
    server, inputs = circuit.server(client.evaluation_keys), [client.encrypt(row) for row in ROWS[:2]]
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    with ThreadPoolExecutor(1) as pool:
        busy = [pool.submit(server, inputs[1]) for _ in range(50 * warm)]
        if warm:
            busy[0].result()
        child = context.Process(target=lambda: queue.put(server(inputs[0]).to_bytes()), daemon=True)
        child.start()
    try:
        assert_right(circuit, client, [rl.from_bytes(queue.get(timeout=60)), server(inputs[1])])
    finally:
        child.kill()


def test_a_spawned_process_takes_a_server(circuit, client):
    server = circuit.server(client.evaluation_keys)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(call, (server, client.encrypt(ROWS[0]))).get(timeout=100)
        assert_right(circuit, client, [result])


@linux_only
def test_memory_stays_flat_over_a_thousand_calls(circuit, client):
    server, request = circuit.server(client.evaluation_keys), client.encrypt(ROWS[0]).to_bytes()

    def resident_after(calls):
        for _ in range(calls):
            server(rl.from_bytes(request)).to_bytes()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    warm = resident_after(50)
    assert resident_after(1000) - warm < 4e6


OUT_OF_MEMORY = """
import resource, ringloom as rl
from pathlib import Path
secret = rl.SecretKey.generate(rl.CkksConfig(15, 15))
secret.evaluation_keys(range(1, 9)).save("keys")
load, size = rl.load, int(Path("/proc/self/statm").read_text().split()[0]) * 4096
resource.setrlimit(resource.RLIMIT_AS, (size + (32 << 20), resource.RLIM_INFINITY))
for action in (lambda: load("keys"), lambda: secret.evaluation_keys(range(1, 999)).save("more")):
    try:
        action()
    except rl.RingloomError as error:
        print(error)
"""


@linux_only
def test_running_out_of_memory_is_an_error_and_leaves_no_file(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], cwd=tmp_path, text=True)
    assert ["memory" in line.lower() for line in printed.splitlines()] == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["keys"]
