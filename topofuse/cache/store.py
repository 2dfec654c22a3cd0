"""A cache of tensors, keyed by a hash of their inputs: recent ones on the device, and all in a folder."""

import ctypes
import multiprocessing
import os
import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from topofuse.common import files
from topofuse.common.errors import UserError, warn
from topofuse.common.weights import open_tensors

# --- The entries on disk, up to a limit ---
#
# Any number of runs may share the folder. An entry appears whole or not at all, and carries a checksum. Nothing depends
# on an entry being there: one that is missing or damaged is computed again, to the same values.


Entry = dict[str, Tensor]
Unchecked = tuple[Entry, str | None]  # as it is in its file, with the checksum that it should have
GIB = 2**30
LOCK_WAIT = 300  # seconds: time for another run's eviction, after which that run is taken to have hung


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
        with files.lock(self.path / "used.lock", LOCK_WAIT):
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


# --- The cache ---
#
# Inside `in_background`, a thread reads and writes the folder, so that a step need not wait for the disk.


MEMORY_BYTES = GIB // 2  # of the device's, by default
UNWRITTEN_BYTES = GIB // 4  # the most that waits on the device to be written
READ_AHEAD_BYTES = 2 * GIB  # the most that is read into the host's memory for one step


def _bytes(entry: Entry) -> int:
    return sum(tensor.nbytes for tensor in entry.values())


class Contents:
    """What a loader worker can see of a cache. It may be wrong now and then, which costs only time."""

    SLOTS = 2**20

    def __init__(self, disk: CacheFolder | None) -> None:
        self.disk = disk
        self.in_memory = multiprocessing.RawArray(ctypes.c_uint8, self.SLOTS)  # how many keys fall on each slot

    def _slot(self, key: str) -> int:
        return zlib.crc32(key.encode()) % self.SLOTS

    def count(self, key: str, change: int) -> None:
        self.in_memory[self._slot(key)] += change

    def has(self, kind: str, key: str) -> bool:
        return bool(self.in_memory[self._slot(key)] or (self.disk and self.disk.size(kind, key)))


class TensorCache:
    """Keeps `memory_bytes` of the most recent entries in memory and, if given a `folder`, `limit_gib` on disk.

    The folder is there to be shared with other runs, so it also takes entries that this run will not need again,
    unless `repeats_only` is set.
    """

    def __init__(
        self,
        folder: Path | None = None,
        limit_gib: float = 100,
        memory_bytes: int = MEMORY_BYTES,
        repeats_only: bool = False,
    ) -> None:
        # The cache has a subfolder of its own, so that the limit and the evictions touch none of the user's files.
        self.folder = folder / "topofuse-cache" if folder else None
        self.limit = int(limit_gib * GIB)
        self.disk = CacheFolder(self.folder, self.limit) if self.folder else None
        self.repeats_only = repeats_only
        self.added = 0  # bytes that were offered to the folder, whether or not it took them

        self.memory_bytes = memory_bytes
        self.recent: OrderedDict[str, Entry] = OrderedDict()  # the least recently used comes first
        self.recent_bytes = 0
        self.shared: Contents | None = None

        self.thread: ThreadPoolExecutor | None = None
        self.reads: deque[dict[str, Future]] = deque(maxlen=2)  # for this step and the next, by key
        self.writes: dict[str, tuple[Future, int]] = {}  # each with its bytes, the oldest first

    def get(self, kind: str, key: str, device: torch.device) -> Entry | None:
        """The entry from memory or from disk, or None if it has to be computed."""
        if key in self.recent:
            self.recent.move_to_end(key)
            return self.recent[key]
        entry = self._read(kind, key, device)
        if entry:
            self._remember(key, entry)
        return entry

    def put(self, kind: str, key: str, entry: Entry, recurs: bool = True) -> Entry:
        """Keep a contiguous copy of the entry, and return that. `recurs` is whether this run may need it again."""
        entry = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in entry.items()}
        if recurs:
            self._remember(key, entry)
        if recurs or not self.repeats_only:
            self.added += _bytes(entry)
            self._write(kind, key, entry)
        return entry

    # --- Memory ---

    def contents(self) -> Contents:
        """For loader workers that have yet to start."""
        if not self.shared:
            self.shared = Contents(self.disk)
            for key in self.recent:
                self.shared.count(key, 1)
        return self.shared

    def _remember(self, key: str, entry: Entry) -> None:
        """Keep an entry in memory, and drop the least recently used ones until the rest fit."""
        if key in self.recent:
            self._forget(key)
        self.recent[key] = entry
        self.recent_bytes += _bytes(entry)
        if self.shared:
            self.shared.count(key, 1)
        while self.recent_bytes > self.memory_bytes:
            self._forget(next(iter(self.recent)))

    def _forget(self, key: str) -> None:
        self.recent_bytes -= _bytes(self.recent.pop(key))
        if self.shared:
            self.shared.count(key, -1)

    # --- The folder ---

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """When this block ends, all that was put is on the disk."""
        with ThreadPoolExecutor(1, "cache") as self.thread:
            try:
                yield
                self._finish_writes(leave_bytes=0)
            finally:
                self.thread = None
                self.reads.clear()

    def read_ahead(self, kinds: dict[str, str]) -> None:
        """Start to read the entries of the next step, given as the kind of each key."""
        if not (self.disk and self.thread):
            return
        started = {}
        total = 0
        for key, kind in kinds.items():
            if key in self.recent or any(key in step for step in self.reads):
                continue
            total += self.disk.size(kind, key)
            if total > READ_AHEAD_BYTES:
                break
            started[key] = self.thread.submit(self.disk.fetch, kind, key)
        self.reads.append(started)

    def _read(self, kind: str, key: str, device: torch.device) -> Entry | None:
        if not self.disk:
            return None
        for step in self.reads:
            if key in step:
                return self.disk.read(kind, key, device, step.pop(key))
        if key in self.writes:
            self._finish_writes(leave_bytes=0)
        return self.disk.read(kind, key, device)

    def _write(self, kind: str, key: str, entry: Entry) -> None:
        if self.disk and self.thread:
            self.writes[key] = (self.thread.submit(self.disk.write, kind, key, entry), _bytes(entry))
            self._finish_writes(leave_bytes=UNWRITTEN_BYTES)
        elif self.disk:
            self.disk.write(kind, key, entry)

    def _finish_writes(self, leave_bytes: int) -> None:
        """Wait until no more than this is left to write. A write that failed raises its error here."""
        left = sum(size for _, size in self.writes.values())
        for key, (write, size) in list(self.writes.items()):
            if left <= leave_bytes and not write.done():
                break
            write.result()
            del self.writes[key]
            left -= size
