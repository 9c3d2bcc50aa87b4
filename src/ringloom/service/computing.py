"""The work that needs the circuit: checking uploaded keys, and answering a call. It all runs on worker threads."""

import ctypes
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from ringloom.circuit.circuit import Circuit
from ringloom.circuit.server import Server, check_keys
from ringloom.ckks.saved import EVALUATION_KEYS, load_keys_lazily
from ringloom.client import tensors
from ringloom.client.connection import messages
from ringloom.service import refusals
from ringloom.service.budget import Budget
from ringloom.service.folder import StateFolder
from ringloom.service.monitoring import Metrics
from ringloom.storage import Contents, open_stream, read_as
from ringloom.support.errors import FormatError, InputError
from ringloom.support.progress import listening


@dataclass(eq=False)
class _Resident:
    server: Server | None = None
    users: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)


class Residents:
    """Holds up to `places` servers. At most so many threads may use them, so that an idle one can always make room.

    The one that has been idle longest goes first.
    """

    def __init__(self, places: int, load: Callable[[str], Server]) -> None:
        self._places, self._load, self._lock = places, load, threading.Lock()
        self._residents: OrderedDict[tuple[str, bytes], _Resident] = OrderedDict()

    def __len__(self) -> int:
        return len(self._residents)

    @contextmanager
    def using(self, name: str, checksum: bytes) -> Iterator[Server]:
        """The server for the keys of that name and content."""
        key = (name, checksum)
        with self._lock:
            if key not in self._residents and len(self._residents) >= self._places:
                self._evict([next(other for other, each in self._residents.items() if not each.users)])
            resident = self._residents.setdefault(key, _Resident())
            self._residents.move_to_end(key)
            resident.users += 1
        try:
            with resident.loading:
                resident.server = resident.server or self._load(name)
            yield resident.server
        finally:
            with self._lock:
                resident.users -= 1

    def keep_only(self, names: Collection[str]) -> None:
        """Drops the idle clients whose keys are gone from the disk."""
        with self._lock:
            if gone := [key for key, each in self._residents.items() if key[0] not in names and not each.users]:
                self._evict(gone)

    def _evict(self, keys: list[tuple[str, bytes]]) -> None:
        for key in keys:
            self._residents.pop(key).server = None
        # A linked program refers to itself, and glibc keeps freed memory for the thread that had it.
        gc.collect()
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


class Computer:
    def __init__(self, circuit: Circuit, device: str, folder: StateFolder, budget: Budget, metrics: Metrics) -> None:
        self._circuit, self._device, self._folder = circuit, device, folder
        self._shared, self._metrics = (budget.cache, budget.queue), metrics
        self.interface = circuit.interface
        self.most_key_bytes = messages.most_key_bytes(self.interface)
        self.most_call_bytes = messages.most_call_bytes(self.interface, circuit.guard.count if circuit.guard else 0)
        self.residents = Residents(budget.clients, self._load)

    def check_upload(self, path: Path, key_id: str) -> None:
        """Raises unless the file has the interface's keys, under that id. Only the public key is held in memory."""
        try:
            with listening(lambda *_: None):
                keys = load_keys_lazily(path)
        except FormatError as error:
            raise FormatError(str(error).replace(str(path), "The upload")) from None
        check_keys(self.interface, keys)
        if not self.interface.keys.covers(keys.request):
            raise InputError("These are more keys than the interface asks for. Make them from the interface.")
        if keys.key_id.hex() != key_id:
            raise InputError(f"These keys have the id {keys.key_id.hex()}. Upload them under that.")

    def answer(self, keys: str, request: BinaryIO) -> Contents:
        arguments = self._arguments(messages.read_call(request))
        with self.residents.using(keys, self._folder.use_keys(keys)) as server:
            return messages.result_contents(server(*arguments))

    def _arguments(self, call: messages.Call) -> list[object]:
        interface = self.interface
        public = [False] if interface.columns else [spec.public for spec in interface.inputs]
        if (len(call.encrypted), len(call.public)) != (len(public) - sum(public), sum(public)):
            raise InputError(
                f"The circuit takes {len(public) - sum(public)} encrypted and {sum(public)} public inputs, and the "
                f"request has {len(call.encrypted)} and {len(call.public)}. Send them all."
            )
        sources = iter(call.encrypted), iter(call.public)
        arguments: list[Any] = [next(sources[is_public]) for is_public in public]
        most = messages.runs_per_job(interface) * tensors.rows_of_chunk(interface)
        if any(x.shape[:1] > (most,) for at, x in enumerate(arguments) if at in interface.row_inputs):
            raise refusals.Refusal(413, "too_large", f"A job takes at most {most:,} rows. Send them in several.")
        return arguments

    def _load(self, name: str) -> Server:
        path = self._folder.keys_path(name)
        try:
            with path.open("rb") as file, open_stream(file, "The file of keys") as reader:
                keys = read_as(reader, EVALUATION_KEYS)
        except FileNotFoundError:
            raise refusals.no_keys() from None
        except FormatError as error:
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            refusals.log.warning("Removed the damaged keys %s", name)
            path.unlink(missing_ok=True)
            raise refusals.no_keys() from None
        self._metrics.key_loads.inc()
        return Server(self._circuit, keys, self._device, shared=self._shared)
