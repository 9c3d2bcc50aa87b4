"""A file with a secret loads only if no other user can get at it."""

import os
import threading

import pytest

import ringloom as rl
from ringloom.cli.description import describe_file
from ringloom.client.parties.party import Party
from ringloom.files import formats
from ringloom.storage import load_as, open_file, read_as
from tests.parties.specimens import SAMPLES as PARTY_SAMPLES
from tests.storage.specimens import SAMPLES

SECRETS = {
    rl.Client: SAMPLES / "client",
    rl.SecretKey: SAMPLES / "secret-key",
    Party: PARTY_SAMPLES / "0.party",
}


def copy(source, folder, mode):
    (path := folder / "file").write_bytes(source.read_bytes())
    path.chmod(mode)
    return path


@pytest.mark.parametrize("kind", SECRETS)
@pytest.mark.parametrize("mode", [0o666, 0o644, 0o640, 0o620, 0o604, 0o602])
def test_a_secret_that_is_open_to_others_is_refused(tmp_path, kind, mode):
    path = copy(SECRETS[kind], tmp_path, mode)
    (link := tmp_path / "link").symlink_to(path)
    for load in (rl.load, describe_file, lambda name: load_as(name, kind)):
        for name in (path, link):
            with pytest.raises(rl.SecurityError, match=f"mode {mode:04o}.*chmod 600 {path}"):
                load(name)
    for private in (0o600, 0o400):
        path.chmod(private)
        assert isinstance(rl.load(link), kind)


def test_a_file_without_a_secret_may_have_any_mode(tmp_path):
    assert isinstance(rl.load(copy(SAMPLES / "encryptor", tmp_path, 0o666)), rl.Encryptor)


@pytest.mark.parametrize(
    ("user", "owner", "mode", "refusal"),
    [
        (1000, 1001, 0o600, "another user.*chown 1000"),
        (0, 1001, 0o600, "another user"),
        (1000, 0, 0o440, None),
        (1000, 0, 0o640, None),
        (1000, 0, 0o444, "mode 0440"),
        (1000, 0, 0o660, "mode 0440"),
        (0, 0, 0o640, "chmod 600"),
    ],
)
def test_the_owner_is_the_user_or_root(tmp_path, monkeypatch, user, owner, mode, refusal):
    path, fstat = copy(SECRETS[rl.Client], tmp_path, mode), os.fstat
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(os, "fstat", lambda file: os.stat_result((*fstat(file)[:4], owner, *fstat(file)[5:])))
    if refusal is None:
        assert isinstance(rl.load(path), rl.Client)
    else:
        with pytest.raises(rl.SecurityError, match=refusal):
            rl.load(path)


def test_the_open_file_counts_and_not_what_has_its_name(tmp_path):
    path = copy(SECRETS[rl.Client], tmp_path, 0o666)
    with pytest.raises(rl.SecurityError, match="mode 0666"), open_file(path) as reader:
        path.unlink()
        copy(SECRETS[rl.Client], tmp_path, 0o600)
        read_as(reader, *formats("client"))


def test_a_descriptor_is_as_good_as_what_is_behind_it(tmp_path):
    path = copy(SECRETS[rl.Client], tmp_path, 0o644)
    with path.open("rb") as file, pytest.raises(rl.SecurityError, match="mode 0644"):
        rl.load(f"/dev/fd/{file.fileno()}")
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=pipe.write_bytes, args=(path.read_bytes(),))).start()
    assert isinstance(rl.load(pipe), rl.Client)
    writer.join()
