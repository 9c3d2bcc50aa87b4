import hashlib
import io
import json
import os
import random
import resource
import signal
import stat
import threading
from contextlib import suppress

import numpy as np
import pytest
import safetensors

from ringloom.storage import Contents, Stream, atomic_write, open_bytes, open_file, packed_bytes
from ringloom.storage.packing import pack, unpack
from ringloom.support.errors import DeviceError, FormatError, InputError
from tests.storage.mutation import join, sealed, split

PRIMES = (97, 2**50 - 27)
LIMBS = np.array([[0, 1, 96, *range(13)], [2**50 - 28, 0, 1, *range(2**49, 2**49 + 13)]])


def sample():
    tensors = {"r": Stream.of_residues(1, 16, PRIMES, lambda: [LIMBS]), "w": Stream.of_array(np.array([[1.5, -2.0]]))}
    contents, file = Contents("sample", {"answer": 42}, tensors), io.BytesIO()
    contents.write(file)
    assert contents.size == file.tell()
    return file.getvalue()


@pytest.mark.parametrize("width", range(1, 58))
def test_packing_is_a_little_endian_bit_stream(width):
    values = np.random.default_rng(width).integers(0, 1 << width, 64)
    values[:2] = (1 << width) - 1, 0
    expected = sum(int(value) << (width * index) for index, value in enumerate(values))
    assert pack(values, width) == expected.to_bytes(8 * width, "little")
    unpack(pack(values, width), width, out := np.empty(64, np.int64))
    assert (out == values).all()


def test_round_trip():
    with open_bytes(sample()) as reader:
        reader.verify_checksum()
        assert (reader.kind, reader.fields["answer"].integer()) == ("sample", 42)
        assert (next(reader.residues("r", 1, 16, PRIMES)) == LIMBS).all()
        assert reader.array("w").tolist() == [[1.5, -2.0]]


def test_the_safetensors_library_opens_it(tmp_path):
    data = sample()
    (tmp_path / "file").write_bytes(data)
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert json.loads(file.metadata()["fields"]) == {"answer": 42}
        assert file.get_tensor("r").shape == (1, packed_bytes(16, PRIMES)) == (1, 114)
        assert file.get_tensor("checksum").tobytes() == hashlib.sha256(data[:-32]).digest()


def test_every_truncation_and_every_changed_byte_is_noticed():
    data = sample()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(FormatError), open_bytes(damaged) as reader:
                reader.verify_checksum()


def test_a_residue_equal_to_its_prime_is_refused():
    with pytest.raises(FormatError, match="not below its prime"), open_bytes(sample()) as reader:
        next(reader.residues("r", 1, 16, (96, PRIMES[1])))


def test_a_tensor_cannot_be_read_twice():
    """Otherwise a small file could name one large tensor a million times."""
    with pytest.raises(FormatError, match="lacks the tensor"), open_bytes(sample()) as reader:
        reader.array("w")
        reader.array("w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["__metadata__"].update(version="99"), "format version 99.*Upgrade"),
        (lambda header: header.pop("__metadata__"), "not a ringloom file"),
        (lambda header: header["w"].update(shape=[2**40, 2]), "as long as its shape says"),
        (lambda header: header["w"].update(shape=[2**37], data_offsets=[114, 114 + 2**40]), "overlap"),
        (lambda header: header.update(dict.fromkeys(map(str, range(1 << 18)))), "at most 262144 members"),
        (lambda header: header.update(twin=header["w"]), "overlap"),
        (lambda header: header["__metadata__"].update(fields="[" * 100_000), "not valid JSON"),
    ],
)
def test_headers_are_held_to_the_file(change, message):
    header, body = split(sample())
    change(header)
    with pytest.raises(FormatError, match=message), open_bytes(join(header, body)):
        pass


def with_header(change):
    header, body = split(sample())
    text = change(json.dumps(header, separators=(",", ":")))
    text = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    return sealed(len(text).to_bytes(8, "little") + text + body)


def replacing(old, new):
    return lambda text: text.replace(old, new, 1)


REFUSED_HEADERS = {
    "utf-16": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32-le"),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: text.replace('"w"', '"é"').encode("latin-1"),
    "raw surrogate": replacing('"w"', '"\ud800"'),
    "surrogate in a name": replacing('"w"', r'"\ud800"'),
    "surrogate in a value": replacing('"kind"', r'"note":"\udc00","kind"'),
    "surrogate in a key": replacing('"kind"', r'"\udc00":"","kind"'),
    "two metadata": replacing('"__metadata__"', '"__metadata__":{"kind":"secret key"},"__metadata__"'),
    "two metadata, one escaped": replacing('"__metadata__"', r'"\u005f_metadata__":{},"__metadata__"'),
    "two dtypes": replacing('"dtype"', '"dtype":"I8","dtype"'),
    **{f"metadata of {x}": replacing('"kind"', f'"note":{x},"kind"') for x in ("1", "0.5", "true", "null", "[]", "{}")},
    "NaN": replacing('"dtype"', '"note":NaN,"dtype"'),
    "negative zero": replacing("[0,114]", "[-0,114]"),
    "float offset": replacing("[0,114]", "[0.0,114]"),
    "trailing text": lambda text: text + "{}",
    "trailing zero": lambda text: text + "\0",
}


@pytest.mark.parametrize("change", REFUSED_HEADERS.values(), ids=REFUSED_HEADERS)
def test_a_header_that_the_safetensors_library_refuses_is_refused(change):
    data = with_header(change)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(FormatError), open_bytes(data):
        pass


@pytest.mark.parametrize(
    "change",
    [
        replacing('"kind"', '"kind":"secret key","kind"'),
        replacing('"w":', '"w":{"dtype":"I64","shape":[1,2],"data_offsets":[114,130]},"w":'),
        replacing(r"{\"answer\"", r"{\"answer\":41,\"answer\""),
    ],
)
def test_a_repeated_name_is_refused_everywhere(change):
    with pytest.raises(FormatError, match="two members of one name"), open_bytes(with_header(change)):
        pass


def test_the_safetensors_library_opens_every_damaged_header_that_opens_here():
    source, opened = random.Random(0), 0
    pieces = (*'"\\,:{}[] -0.e\t\x7fé', "", "null", r"\ud83d", r"\u0000", '"a":1,', '"a":"b",', "\ufeff", "\x0c")

    def damage(text):
        at = source.randrange(len(text) + 1)
        return text[:at] + source.choice(pieces) + text[at + source.randrange(2) :]

    for _ in range(5000):
        data = with_header(damage)
        with suppress(FormatError), open_bytes(data):
            assert len(safetensors.deserialize(data)) == 3
            opened += 1
    assert opened > 100


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FormatError, match=f"Cannot read {path}"), open_file(path):
            pass


def test_a_pipe_is_written_and_read_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def write():
        with atomic_write(pipe) as file:
            file.write(sample())

    (writer := threading.Thread(target=write)).start()
    with open_file(pipe) as reader:
        reader.verify_checksum()
    writer.join()
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@pytest.mark.parametrize(("raised", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, DeviceError)])
def test_an_interrupted_write_leaves_the_old_file(tmp_path, raised, seen):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(seen), atomic_write(path) as file:
        file.write(b"new")
        raise raised
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("file", b"old")]


def test_a_full_disk_leaves_nothing(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(DeviceError, match="no room"), atomic_write(tmp_path / "file") as file:
            file.write(bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(InputError, match="exists"), atomic_write(tmp_path / "file", replace=False):
        (tmp_path / "file").write_bytes(b"theirs")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"theirs"]


def test_a_private_file_is_never_readable_by_others(tmp_path):
    (path := tmp_path / "file").touch(0o644)
    with atomic_write(path, private=True) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == b"new"
