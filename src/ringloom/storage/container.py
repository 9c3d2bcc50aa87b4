"""The container: a safetensors file with a kind, a version, JSON fields, and a SHA-256 checksum as its last tensor.

The safetensors library opens these files. It is not used to write or read them, because it holds a whole file in
memory to write it, and maps a file to read it, so that a file which shrinks meanwhile kills the process.

A file is the header's length in 8 little-endian bytes, the JSON header, then the tensors without gaps. The header
starts with `__metadata__`, whose entries are, in order: `format`, which is `ringloom`; `version`, 1 to 3; `kind`; and
`fields`, a JSON object as a string. The tensor `checksum` is the SHA-256 of all the bytes before it.

A header that the safetensors library would refuse raises `FormatError`. It has to be UTF-8, every metadata value has to
be a string, and a tensor has exactly `dtype`, `shape` and `data_offsets`. No JSON object may repeat a name.

A file holds nothing that its version lacks: a field or a tensor that its reader leaves unread raises `FormatError`.
"""

import hashlib
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import BinaryIO, NoReturn

import numpy as np
from numpy.typing import NDArray

from ringloom.storage.fields import Fields, Json
from ringloom.storage.packing import pack, packed_bytes, unpack
from ringloom.support.errors import DeviceError, FormatError
from ringloom.support.progress import progress

VERSION = 5
MAX_HEADER_BYTES = 16 << 20

_METADATA = ("format", "version", "kind", "fields")
_CHECKSUM = "checksum"
_CHECKSUM_BYTES = 32
_CHUNK_BYTES = 1 << 20
_CLAIM = re.compile(rb'{"__metadata__":{"format":"ringloom","version":"\d+","kind":"([a-z ]+)"')
_DTYPES = {
    name: np.dtype(code)
    for name, code in {
        "U8": "u1",
        "I8": "i1",
        "I16": "<i2",
        "I32": "<i4",
        "I64": "<i8",
        "BOOL": "?",
        "F16": "<f2",
        "F32": "<f4",
        "F64": "<f8",
        "C64": "<c8",
    }.items()
}


@dataclass(frozen=True)
class Stream:
    """A tensor whose size is known now, and whose bytes are made piece by piece as the file is written."""

    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[bytes]] = field(repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    @staticmethod
    def of_bytes(data: bytes) -> "Stream":
        return Stream("U8", (len(data),), lambda: (data,))

    @staticmethod
    def of_seeds(seeds: Sequence[bytes], size: int) -> "Stream":
        return Stream("U8", (len(seeds), size), lambda: seeds)

    @staticmethod
    def of_array(array: NDArray[np.generic]) -> "Stream":
        name = next(name for name, dtype in _DTYPES.items() if dtype == array.dtype)
        return Stream(name, array.shape, lambda: (array.tobytes(),))

    @staticmethod
    def of_residues(
        count: int, n: int, primes: Sequence[int], polynomials: Callable[[], Iterable[NDArray[np.int64]]]
    ) -> "Stream":
        """`count` polynomials, each an array [len(primes), n], packed limb by limb."""

        def chunks() -> Iterator[bytes]:
            for limbs in polynomials():
                for limb, prime in zip(limbs, primes, strict=True):
                    yield pack(limb, prime.bit_length())

        return Stream("U8", (count, packed_bytes(n, primes)), chunks)


@dataclass(frozen=True)
class Contents:
    """What a file is to hold."""

    kind: str
    fields: Mapping[str, object]
    tensors: Mapping[str, Stream]

    @property
    def size(self) -> int:
        """The exact size of the file."""
        return len(self._header) + sum(tensor.size for tensor in self.tensors.values()) + _CHECKSUM_BYTES

    def write(self, file: BinaryIO) -> None:
        for piece in self.pieces():
            file.write(piece)

    def pieces(self, verb: str = "Writing") -> Iterator[bytes]:
        """The file's bytes, each piece made when it is asked for."""
        header = self._header
        checksum = hashlib.sha256(header)
        yield header
        with progress(f"{verb} {self.kind}", self.size) as advance:
            for name, tensor in self.tensors.items():
                written = 0
                for chunk in tensor.chunks():
                    checksum.update(chunk)
                    yield chunk
                    advance(len(chunk))
                    written += len(chunk)
                if written != tensor.size:
                    raise FormatError(f"The {self.kind} cannot be saved: {name} does not have its stated shape.")
        yield checksum.digest()

    @cached_property
    def _header(self) -> bytes:
        metadata = {"format": "ringloom", "version": str(VERSION), "kind": self.kind, "fields": _compact(self.fields)}
        header: dict[str, object] = {"__metadata__": metadata}
        start = 0
        for name, tensor in (*self.tensors.items(), (_CHECKSUM, Stream.of_bytes(bytes(_CHECKSUM_BYTES)))):
            header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, start + tensor.size)}
            start += tensor.size
        text = _compact(header).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER_BYTES:
            raise FormatError(f"The {self.kind} has too many parts for one file. Split it into smaller ones.")
        return len(text).to_bytes(8, "little") + text


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class Reader:
    """An open container whose header agrees with its size. Tensors are read on request, each at most once.

    So what a file makes its reader allocate is bounded by its size. Errors state the cause only: `open_file` and
    `open_bytes` add the file's name and the way out.
    """

    def __init__(self, file: BinaryIO, status: os.stat_result | None = None) -> None:
        self._file = file
        self.status = status
        """The owner and the mode of a file that was opened by its name."""
        self.path: str | None = getattr(file, "name", None)
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > MAX_HEADER_BYTES:
            raise Unsuitable("is empty" if not start else "is not a ringloom file")
        if 8 + length > self.size:
            raise FormatError("it is cut short inside its header")
        file.seek(8)
        header = _parse_header(file.read(length))
        metadata = header.pop("__metadata__", None)
        if not metadata or metadata["format"].value != "ringloom":
            raise Unsuitable("is a safetensors file, but not a ringloom file")
        self.version = _parse(metadata["version"].text(), "version").integer(1)
        if self.version > VERSION:
            raise Unsuitable(f"has format version {self.version}, and this ringloom reads {VERSION}. Upgrade ringloom")
        if extra := [name for name in metadata.members() if name not in _METADATA]:
            self._refuse_unknown("metadata", extra[0])
        self.kind = metadata["kind"].text()
        self.fields = _parse(metadata["fields"].text(), "fields")
        self._entries = _locate(header, 8 + length, self.size)
        file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        self.checksum = self._read(_CHECKSUM_BYTES)

    def verify_checksum(self) -> None:
        checksum, left = hashlib.sha256(), self.size - _CHECKSUM_BYTES
        self._file.seek(0)
        with progress("Checking the file", left) as advance:
            while left:
                chunk = self._read(min(left, _CHUNK_BYTES))
                checksum.update(chunk)
                left -= len(chunk)
                advance(len(chunk))
        if checksum.digest() != self.checksum:
            raise FormatError("its checksum does not match its content")

    def check_all_read(self) -> None:
        """Refuses a field or a tensor that was not read. Otherwise it would have no effect, and be lost on saving."""
        for path in self.fields.unread():
            self._refuse_unknown("field", path.removeprefix("fields."))
        for name in self._entries:
            self._refuse_unknown("tensor", name)

    def _refuse_unknown(self, noun: str, name: str) -> NoReturn:
        raise Unsuitable(
            f"has the {noun} {name[-120:]!r}, which is no part of format version {self.version}. "
            "Get a new copy from its source, or upgrade ringloom if a later one wrote it"
        )

    def seeds(self, name: str, count: int, size: int) -> tuple[bytes, ...]:
        """`count` strings of `size` bytes."""
        return tuple(map(bytes, self.array(name, "U8", (count, size))))

    def array(self, name: str, dtype: str | None = None, shape: tuple[int, ...] | None = None) -> NDArray[np.generic]:
        """The tensor `name`, held to `dtype` and `shape` where they are given."""
        entry = self._take(name, dtype, shape)
        data = bytearray(self._read(entry.stop - entry.start))
        if entry.dtype == "BOOL":
            return (np.frombuffer(data, np.uint8) != 0).reshape(entry.shape)
        return np.frombuffer(data, _DTYPES[entry.dtype]).reshape(entry.shape)

    def residues(self, name: str, count: int, n: int, primes: Sequence[int]) -> Iterator[NDArray[np.int64]]:
        """Checks the size of `name` now, then yields `count` polynomials [len(primes), n] with every residue in range.

        All of them share one buffer, so copy each before asking for the next.
        """
        size = packed_bytes(n, primes)
        start = self._take(name, "U8", (count, size)).start

        def polynomials() -> Iterator[NDArray[np.int64]]:
            limbs = np.empty((len(primes), n), np.int64)
            for index in range(count):
                self._file.seek(start + index * size)
                for limb, prime in zip(limbs, primes, strict=True):
                    unpack(self._read(packed_bytes(n, (prime,))), prime.bit_length(), limb)
                    if limb.max() >= prime:
                        raise FormatError(f"{name} holds a residue that is not below its prime")
                yield limbs

        return polynomials()

    def _take(self, name: str, dtype: str | None, shape: tuple[int, ...] | None) -> _Entry:
        entry = self._entries.pop(name, None)
        if entry is None:
            raise FormatError(f"it lacks the tensor {name!r}")
        if dtype not in (None, entry.dtype) or shape not in (None, entry.shape):
            raise FormatError(f"{name!r} should be {dtype} of shape {shape}, but is {entry.dtype} of {entry.shape}")
        self._file.seek(entry.start)
        return entry

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) != size:
            raise FormatError("it shrank while it was being read")
        return data


class Unsuitable(FormatError):
    """The file may be whole, but is not for this reader. The message continues a sentence that names the file."""


def kind_of(path: str | os.PathLike[str]) -> str | None:
    """The kind that a regular file claims in its first bytes, even if it is damaged or of a later version."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if claim := _CLAIM.match(file.read(256), 8):
                    return claim[1].decode()
    return None


def _parse(text: str, name: str, parse_int: Callable[[str], object] = int) -> Fields:
    def unambiguous(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        if len(members := dict(pairs)) < len(pairs):
            raise FormatError(f"an object in its {name} has two members of one name")
        return members

    try:
        value: Json = json.loads(text, object_pairs_hook=unambiguous, parse_int=parse_int)
    except (ValueError, RecursionError):
        raise FormatError(f"its {name} is not valid JSON") from None
    return Fields(value, name)


def _parse_header(data: bytes) -> dict[str, Fields]:
    """Accepts nothing that the safetensors library refuses, so that no two readers see different files.

    Python's JSON is the more lenient: it takes UTF-16, lone surrogates, repeated names, NaN, and -0 for an integer.
    """
    try:
        header = _parse(data.decode(), "header", lambda digits: -0.0 if digits == "-0" else int(digits)).members()
        metadata = header["__metadata__"].members() if header.get("__metadata__") else {}
        for text in (*header, *metadata, *(value.text() for value in metadata.values())):
            text.encode()
    except UnicodeError:
        raise FormatError("its header is not UTF-8") from None
    return header


def _locate(header: Mapping[str, Fields], base: int, size: int) -> dict[str, _Entry]:
    """The tensors have to fill the rest of the file, without gap or overlap, and end with the checksum."""
    entries = {}
    for name, tensor in header.items():
        if tensor.members().keys() != {"dtype", "shape", "data_offsets"}:
            tensor.refuse("an object of dtype, shape and data_offsets")
        start, stop = (base + offset.integer() for offset in tensor["data_offsets"].entries(2, 2))
        entry = _Entry(tensor["dtype"].choice(_DTYPES), tensor["shape"].shape(1 << 48), start, stop)
        if stop - start != math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize:
            tensor.refuse("as long as its shape says")
        entries[name] = entry
    end = base
    for entry in sorted(entries.values(), key=lambda entry: (entry.start, entry.stop)):
        if entry.start != end:
            raise FormatError("its tensors overlap or leave a gap")
        end = entry.stop
    if end != size:
        raise FormatError(f"it is {'cut short' if size < end else 'too long'}: {size:,} bytes in place of {end:,}")
    if entries.pop(_CHECKSUM, None) != _Entry("U8", (_CHECKSUM_BYTES,), size - _CHECKSUM_BYTES, size):
        raise FormatError("it does not end with a checksum")
    return entries


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Unsuitable as error:
        raise FormatError(f"{name} {error}.") from None
    except FormatError as error:
        raise FormatError(f"{name} is damaged: {str(error).rstrip('.')}. Get a new copy from its source.") from None
    except OSError as error:
        raise FormatError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from error
    except MemoryError:
        raise DeviceError(f"Memory ran out while reading {name}. Free some, or use a larger machine.") from None


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Reads a container from a file, or from a pipe by way of memory."""
    with _explaining(os.fspath(path)), open(path, "rb") as file:
        yield Reader(file, os.fstat(file.fileno())) if file.seekable() else Reader(io.BytesIO(file.read()))


@contextmanager
def open_stream(file: BinaryIO, name: str) -> Iterator[Reader]:
    """Reads a container from a file that is open and can seek. Messages call it by `name`."""
    with _explaining(name):
        yield Reader(file)


def open_bytes(data: bytes) -> AbstractContextManager[Reader]:
    """Reads a container from memory."""
    return open_stream(io.BytesIO(data), "The data")
