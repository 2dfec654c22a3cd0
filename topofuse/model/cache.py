"""A cache of tensors, keyed by a hash of their inputs: recent ones on the device, and all in a folder.

Inside `in_background`, a thread reads and writes the folder, so that a step need not wait for the disk.
"""

import ctypes
import multiprocessing
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from topofuse.model.cache_folder import GIB, CacheFolder, Entry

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
