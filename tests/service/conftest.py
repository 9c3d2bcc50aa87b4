import pytest

from tests.service.launching import serving
from tests.service.rig import MONITOR, TOKENS
from tests.storage.specimens import SAMPLES


@pytest.fixture(scope="session")
def circuit_file():
    return SAMPLES.with_name("samples_2") / "circuit"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def service(circuit_file, home):
    """With two tokens, one worker and one place in the queue. Its jobs wait while `home / "gate"` exists."""
    (home / "tokens").write_text(f"# two clients\n{TOKENS[0]}\n\n{TOKENS[1]}\n")
    (home / "monitors").write_text(MONITOR)
    options = "--tokens", home / "tokens", "--metrics-tokens", home / "monitors", "--workers", 1, "--queue", 1
    with serving(circuit_file, home / "state", *options, gate=home / "gate") as running:
        yield running


@pytest.fixture
def gate(home):
    (home / "gate").touch()
    yield home / "gate"
    (home / "gate").unlink(missing_ok=True)
