"""The cache's entries on disk, up to a limit.

Any number of runs may share the folder. An entry appears whole or not at all, and carries a checksum. Nothing depends
on an entry being there: one that is missing or damaged is computed again, to the same values.
"""

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from topofuse.common import files
from topofuse.common.errors import UserError, warn
from topofuse.common.tensors import open_tensors

Entry = dict[str, Tensor]
Unchecked = tuple[Entry, str | None]  # as it is in its file, with the checksum that it should have
GIB = 2**30


def _checksum(key: str, entry: Entry) -> str:
    """A digest of the key and of each tensor's name, shape, dtype and sum of bits.

    The sums are taken where the tensors are. On a GPU, hashing an entry on the host would cost more than computing it.
    """
    layout = []
    sums = []
    for name in sorted(entry):
        tensor = entry[name]
        layout.append((name, tensor.shape, str(tensor.dtype)))
        sums.append(tensor.view(torch.int16).sum(dtype=torch.int64))
    return files.digest(key, layout, torch.stack(sums).tolist())


def _read_entry(path: Path, device: torch.device) -> Unchecked:
    with open_tensors(path) as file:
        names = file.keys()
        entry = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        return entry, (file.metadata() or {}).get("checksum")


class CacheFolder:
    """An entry's `kind` names its subfolder."""

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.limit = limit  # bytes
        self.started = time.time() - 2  # a little early, because file times are coarser than this clock
        self.full = False  # set once a write has failed, after which no more are tried
        path.mkdir(parents=True, exist_ok=True)

    def _file(self, kind: str, key: str) -> Path:
        return self.path / kind / f"{key}.safetensors"

    def size(self, kind: str, key: str) -> int:
        """In bytes, and 0 if there is no such entry."""
        try:
            return self._file(kind, key).stat().st_size
        except FileNotFoundError:
            return 0

    def fetch(self, kind: str, key: str) -> Unchecked:
        """The slow half of `read`, for a thread to do ahead: into the host's memory."""
        return _read_entry(self._file(kind, key), torch.device("cpu"))

    def read(self, kind: str, key: str, device: torch.device, fetched: Future | None = None) -> Entry | None:
        path = self._file(kind, key)
        try:
            entry, checksum = fetched.result() if fetched else _read_entry(path, device)
            entry = {name: tensor.to(device) for name, tensor in entry.items()}
            if not entry or checksum != _checksum(key, entry):
                raise UserError(f"{path} is damaged: its checksum is wrong")
        except FileNotFoundError:
            return None
        except torch.OutOfMemoryError:  # it is a RuntimeError too, but says nothing about the entry
            raise
        except (UserError, RuntimeError) as error:
            warn(f"{error}; computing this cache entry again")
            return None

        # Mark the file as used. That fails if it has just been evicted, or if it is another user's.
        with suppress(FileNotFoundError, PermissionError):
            os.utime(path)
        return entry

    def write(self, kind: str, key: str, entry: Entry) -> None:
        if self.full:
            return
        data = safetensors.torch.save(entry, {"checksum": _checksum(key, entry)})
        try:
            self._reserve(len(data))
            with files.atomic(self._file(kind, key)) as scratch:
                scratch.write_bytes(data)
        except (UserError, OSError) as error:
            self.full = True
            warn(f"--cache-dir takes no more entries, so the rest are computed each time: {error}")

    def _reserve(self, size: int) -> None:
        """Count `size` bytes against the limit, in a counter file that all runs share under a lock.

        The count may be too high after a kill. An eviction measures the folder, which corrects it.
        """
        counter = self.path / "used"
        with FileLock(self.path / "used.lock"):
            counted = counter.read_bytes() if counter.exists() else b""
            used = int(counted) if counted.isdigit() else self.limit  # without a count, the folder gets measured
            if used + size > self.limit:
                used = self._evict(size)
            fits = used + size <= self.limit
            if fits:
                used += size
            counter.write_text(str(used))
        if not fits:
            raise UserError(f"it has reached --cache-size {self.limit / GIB:g} GiB")

    def _evict(self, size: int) -> int:
        """Make room for `size` bytes by removing the entries that have gone unused longest. Returns the bytes left.

        What was used since this run began stays. Each epoch needs the same entries again, so a run that evicted its
        own would lose each one before its next use, and never get a hit.
        """
        entries = []
        used = 0
        for path in self.path.glob("*/*.safetensors"):
            with suppress(FileNotFoundError):  # it was another run's scratch file, and has just been renamed
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
                used += status.st_size
        if used + size <= self.limit:
            return used

        target = 0.9 * self.limit  # leaves some room, so that not every new entry needs an eviction
        for last_used, length, path in sorted(entries):
            if used + size <= target or last_used >= self.started:
                break
            path.unlink(missing_ok=True)
            used -= length
        return used
