"""A cache of tensors, keyed by a hash of their inputs: recent ones on the device, and all on disk up to a limit.

Any number of runs may share the folder. An entry appears whole or not at all, and carries a checksum. Nothing depends
on an entry being there: one that is missing or damaged is computed again, to the same values.
"""

import os
import time
from collections import OrderedDict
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
GIB = 2**30
MEMORY_BYTES = GIB // 2  # of the device's, by default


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


def _bytes(entry: Entry) -> int:
    return sum(tensor.nbytes for tensor in entry.values())


def _read_entry(path: Path, key: str, device: torch.device) -> Entry:
    with open_tensors(path) as file:
        names = file.keys()
        entry = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        metadata = file.metadata() or {}
    if not entry or metadata.get("checksum") != _checksum(key, entry):
        raise UserError(f"{path} is damaged: its checksum is wrong")
    return entry


class TensorCache:
    """Keeps `memory_bytes` of the most recent entries in memory and, if given a `folder`, `limit_gib` on disk."""

    def __init__(self, folder: Path | None = None, limit_gib: float = 100, memory_bytes: int = MEMORY_BYTES) -> None:
        # The cache has a subfolder of its own, so that the limit and the evictions touch none of the user's files.
        self.folder = folder / "topofuse-cache" if folder else None
        self.limit = int(limit_gib * GIB)
        self.memory_bytes = memory_bytes
        self.recent: OrderedDict[str, Entry] = OrderedDict()  # the least recently used comes first
        self.recent_bytes = 0
        self.started = time.time() - 2  # a little early, because file times are coarser than this clock
        self.full = False  # set once a write has failed, after which no more are tried
        self.added = 0  # bytes that were offered to the folder, whether or not it took them
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)

    def get(self, kind: str, key: str, device: torch.device) -> Entry | None:
        """The entry from memory or from disk, or None if it has to be computed. `kind` names its subfolder."""
        if key in self.recent:
            self.recent.move_to_end(key)
            return self.recent[key]
        if not self.folder:
            return None
        path = self.folder / kind / f"{key}.safetensors"
        try:
            entry = _read_entry(path, key, device)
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
        self._remember(key, entry)
        return entry

    def put(self, kind: str, key: str, entry: Entry) -> Entry:
        """Keep a contiguous copy of the entry, and return that copy."""
        entry = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in entry.items()}
        self._remember(key, entry)
        self.added += _bytes(entry)
        if self.folder and not self.full:
            data = safetensors.torch.save(entry, {"checksum": _checksum(key, entry)})
            try:
                self._reserve(self.folder, len(data))
                with files.atomic(self.folder / kind / f"{key}.safetensors") as scratch:
                    scratch.write_bytes(data)
            except (UserError, OSError) as error:
                self.full = True
                warn(f"--cache-dir takes no more entries, so the rest are computed each time: {error}")
        return entry

    def _remember(self, key: str, entry: Entry) -> None:
        """Keep an entry in memory, and drop the least recently used ones until the rest fit."""
        replaced = self.recent.pop(key, {})
        self.recent[key] = entry
        self.recent_bytes += _bytes(entry) - _bytes(replaced)
        while self.recent_bytes > self.memory_bytes:
            _, oldest = self.recent.popitem(last=False)
            self.recent_bytes -= _bytes(oldest)

    def _reserve(self, folder: Path, size: int) -> None:
        """Count `size` bytes against the limit, in a counter file that all runs share under a lock.

        The count may be too high after a kill. An eviction measures the folder, which corrects it.
        """
        counter = folder / "used"
        with FileLock(folder / "used.lock"):
            counted = counter.read_bytes() if counter.exists() else b""
            used = int(counted) if counted.isdigit() else self.limit  # without a count, the folder gets measured
            if used + size > self.limit:
                used = self._evict(folder, size)
            fits = used + size <= self.limit
            if fits:
                used += size
            counter.write_text(str(used))
        if not fits:
            raise UserError(f"it has reached --cache-size {self.limit / GIB:g} GiB")

    def _evict(self, folder: Path, size: int) -> int:
        """Make room for `size` bytes by removing the entries that have gone unused longest. Returns the bytes left.

        What was used since this run began stays. Each epoch needs the same entries again, so a run that evicted its
        own would lose each one before its next use, and never get a hit.
        """
        entries = []
        used = 0
        for path in folder.glob("*/*.safetensors"):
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
