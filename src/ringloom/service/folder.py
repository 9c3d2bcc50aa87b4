"""The state folder, which replicas share. Every change is a rename or a removal, so a crash leaves nothing half done.

v1/keys/OWNER-ID            evaluation keys; the time of modification is that of their last use
v1/jobs/OWNER-ID/status     JSON; `result` joins it. Removing the folder cancels the job.
v1/replicas/ID.lock         locked for as long as that process lives
v1/replicas/ID/             the files that it is still writing
"""

import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ringloom.service import refusals
from ringloom.storage import sync
from ringloom.support.errors import InputError

_CHECKSUM_BYTES = 32


def new_id() -> str:
    return secrets.token_hex(16)


def _is_older(path: Path, seconds: float) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime < time.time() - seconds
    return False


class StateFolder:
    """This replica's view of the folder. Each `name` is OWNER-ID, whose parts the caller has checked."""

    def __init__(self, root: Path) -> None:
        self._keys, self._jobs, self._replicas = (root / "v1" / name for name in ("keys", "jobs", "replicas"))
        self._replica = new_id()
        self.scratch = self._replicas / self._replica
        try:
            for folder in (root, root / "v1", self._keys, self._jobs, self._replicas):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # It is locked before it has its name, or another replica might take this one for dead.
            self._lock = self.scratch.with_suffix(".new").open("xb")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(self._lock.name, self.scratch.with_suffix(".lock"))
            self.scratch.mkdir(0o700)
        except OSError as error:
            raise InputError(f"Cannot keep state in {root}: {error.strerror}. Give --state another folder.") from None

    def close(self) -> None:
        self._remove_replica(self._replica)
        self._lock.close()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """The name for a new file, which is removed unless the block moves it."""
        path = self.scratch / new_id()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.scratch).free

    def keys_path(self, name: str) -> Path:
        return self._keys / name

    def key_names(self) -> list[str]:
        return os.listdir(self._keys)

    def store_keys(self, draft: Path, name: str) -> None:
        """Moves uploaded keys into place. On return they are on the disk."""
        sync(draft)
        draft.replace(self._keys / name)
        sync(self._keys)

    def use_keys(self, name: str) -> bytes:
        """Delays the expiry of these keys. Returns their checksum, which tells if a copy in memory is current."""
        try:
            with (self._keys / name).open("rb", buffering=0) as file:
                os.utime(file.fileno())
                file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
                return file.read()
        except FileNotFoundError:
            raise refusals.no_keys() from None

    def delete_keys(self, name: str) -> None:
        try:
            (self._keys / name).unlink()
        except FileNotFoundError:
            raise refusals.no_keys() from None

    def add_job(self, name: str, status: dict[str, Any]) -> None:
        (self._jobs / name).mkdir()
        self.update_job(name, status)

    def update_job(self, name: str, status: dict[str, Any], result: Path | None = None) -> bool:
        """Writes a job's status, and moves the draft of its `result` into place. False if the job was deleted."""
        with self.draft() as draft:
            draft.write_text(json.dumps({**status, "replica": self._replica}))
            try:
                if result is not None:
                    result.replace(self.result_path(name))
                draft.replace(self._jobs / name / "status")
            except FileNotFoundError:
                return False
        return True

    def job_status(self, name: str) -> dict[str, Any]:
        try:
            status: dict[str, Any] = json.loads((self._jobs / name / "status").read_bytes())
        except FileNotFoundError:
            raise refusals.no_job() from None
        except ValueError:  # after a loss of power
            raise refusals.lost() from None
        if not self._is_alive(status.pop("replica")) and status["state"] in ("queued", "running"):
            raise refusals.lost()
        return status

    def result_path(self, name: str) -> Path:
        return self._jobs / name / "result"

    def delete_job(self, name: str) -> None:
        doomed = self.scratch / new_id()
        try:
            (self._jobs / name).rename(doomed)
        except FileNotFoundError:
            raise refusals.no_job() from None
        shutil.rmtree(doomed)

    def sweep(self, keep_keys: float, keep_results: float) -> None:
        """Removes what has expired, and what dead replicas left."""
        for lock in self._replicas.glob("*.lock"):
            if not self._is_alive(lock.stem):
                self._remove_replica(lock.stem)
        for path in self._keys.iterdir():
            if _is_older(path, keep_keys):
                path.unlink(missing_ok=True)
        # Each update of a job's status renews its folder's time.
        for path in self._jobs.iterdir():
            if _is_older(path, keep_results):
                with suppress(refusals.Refusal):
                    self.delete_job(path.name)

    def _is_alive(self, replica: str) -> bool:
        if replica == self._replica:
            return True
        try:
            with (self._replicas / f"{replica}.lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _remove_replica(self, replica: str) -> None:
        shutil.rmtree(self._replicas / replica, ignore_errors=True)
        (self._replicas / f"{replica}.lock").unlink(missing_ok=True)
