"""Files that an earlier ringloom wrote still load and compute, and no damage to them gets past a RingloomError."""

import random
import resource
import time
from pathlib import Path

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.files import formats
from ringloom.storage import VERSION, kind_of, open_file
from ringloom.support.errors import DeviceError
from tests.parties.specimens import SAMPLES as PARTY_SAMPLES
from tests.storage.mutation import mutate_container
from tests.storage.specimens import FOLDERS, SHIFT, X, function


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def load_all(folder):
    return {kind_of(path): rl.from_bytes(path.read_bytes()) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def samples(folder):
    return load_all(folder)


@pytest.fixture
def little_memory():
    """Makes a runaway allocation fail at once, where the system allows that."""
    limits, status = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if status.exists():
        size = int(status.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def assert_right(results):
    torch.testing.assert_close(results, function(X, SHIFT), atol=1e-2, rtol=0)


def test_every_kind_has_a_sample(folder, samples):
    with open_file(folder / "circuit") as reader:
        later = {"compilation"} if reader.version == 1 else set()
    of_parties = set(map(kind_of, PARTY_SAMPLES.parent.glob("samples*/*")))
    assert set(samples) | of_parties == {form.kind for form in formats()} - later


def test_every_version_has_samples_with_and_without_a_bootstrap():
    found = []
    for folder in FOLDERS:
        with open_file(folder / "circuit") as reader:
            found.append((reader.version, rl.load(folder / "circuit").summary.bootstraps > 0))
    assert sorted(found) == [(version, bootstraps) for version in range(1, VERSION + 1) for bootstraps in (False, True)]


def test_the_samples_still_compute(samples):
    assert_computes(samples)


def test_samples_that_are_saved_again_compute_with_the_others(samples):
    kinds = sorted(samples.keys() - {"encrypted tensors"})
    for chosen in (kinds[::2], kinds[1::2]):
        assert_computes(samples | {kind: rl.from_bytes(samples[kind].to_bytes()) for kind in chosen})


def assert_computes(samples):
    client, server = samples["client"], samples["circuit"].server(samples["evaluation keys"])
    assert_right(client.decrypt(samples["encrypted tensors"]))
    for x in (samples["encrypted tensor"], samples["encryptor"].encrypt(X), client.encrypt(X)):
        assert_right(client.decrypt(server(x, SHIFT)))
    assert_right(samples["circuit"].simulate(X, SHIFT))
    if "compilation" in samples:
        assert_right(finished(samples["compilation"]).simulate(X, SHIFT))
    assert samples["interface"].identity == client.interface.identity
    for x in (samples["ciphertext"], samples["public key"].encrypt(X)):
        assert torch.allclose(samples["secret key"].decrypt(x)[:, :3], X.double(), atol=1e-5)


def finished(compilation):
    return rl.Circuit.from_compilation(fc.Pipeline((fc.AssignLevelsPass(),)).run(compilation))


def use(value, samples, server, run_circuits):
    """What the other side would do with a file that loaded."""
    client = samples["client"]
    match value:
        case rl.Circuit():
            str(value.report())
            if run_circuits:
                value.server(samples["evaluation keys"])(samples["encrypted tensor"], SHIFT)
                value.simulate(X, SHIFT)
        case fc.Compilation():
            value.program.to_text(), value.to_bytes()
        case rl.Interface():
            value.new_client(allow_insecure=True).encrypt(X)
        case rl.Client():
            value.encrypt(X), value.decrypt(samples["encrypted tensors"])
        case rl.Encryptor() | rl.PublicKey() | rl.SecretKey():
            value.encrypt(X)
        case rl.EvaluationKeys():
            engine = rl.CkksEngine(client.interface.config, keys=value)
            engine.relinearize(
                engine.multiply(*[engine.drop_to(samples["ciphertext"], engine.config.max_depth - 1)] * 2)
            )
        case rl.EncryptedTensor():
            server(value, SHIFT)
        case rl.Ciphertext():
            client.secret.decrypt(value)
        case _:
            client.decrypt(value)


@pytest.mark.filterwarnings("error", "ignore:INSECURE", "ignore:NOT SHAREABLE")
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDERS[-1].iterdir()))
@pytest.mark.parametrize(
    ("folder", "count"),
    [
        # A file of format 3 or 4 is one of format 5 without some fields.
        *((folder, 300) for folder in FOLDERS if not folder.name.startswith(("samples_3", "samples_4"))),
        *(pytest.param(folder, 3000, marks=pytest.mark.slow) for folder in FOLDERS),
    ],
    indirect=["folder"],
    ids=lambda value: getattr(value, "name", None),
    scope="module",
)
def test_mutants_are_refused_or_work(folder, name, count, samples, little_memory):
    if not (folder / name).exists():
        pytest.skip("This kind of file came with a later version.")
    data, source, loaded = (folder / name).read_bytes(), random.Random(f"{folder.name} {name} {count}"), 0
    server = samples["circuit"].server(samples["evaluation keys"])
    for number in range(count):
        mutant, started = mutate_container(data, source), time.process_time()
        try:
            value = rl.from_bytes(mutant)
            loaded += 1
            use(value, samples, server, run_circuits=count > 1000 or number < 50)
        except rl.RingloomError as error:
            assert len(str(error)) < 2000 and not isinstance(error, DeviceError), number
        except Exception as error:
            error.add_note(f"mutant {number}: {mutant[8:600]}")
            raise
        assert time.process_time() - started < 10
    assert count / 100 < loaded < count / 2
