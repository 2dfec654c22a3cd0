"""Tensors kept by a name for their content: the recent ones on the device, and all in --cache-dir up to its limit.

Any number of runs may share the folder. An entry appears whole or not at all, and carries a checksum. Nothing depends
on an entry being there: one that is missing or damaged is computed again, to the same values.
"""

import argparse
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


def _checksum(key: str, entry: Entry) -> str:
    """Summed where the tensors are: on a GPU, hashing an entry on the host would cost more than computing it."""
    names = sorted(entry)
    sums = torch.stack([entry[name].view(torch.int16).sum(dtype=torch.int64) for name in names]).tolist()
    return files.digest(key, [(name, entry[name].shape, str(entry[name].dtype)) for name in names], sums)


def _bytes(entry: Entry) -> int:
    return sum(tensor.nbytes for tensor in entry.values())


class Store:
    def __init__(self, folder: Path | None = None, limit_gib: float = 100, memory_bytes: int = GIB // 2) -> None:
        self.folder = folder and folder / "topofuse-cache"  # the limit and the evictions touch nothing outside it
        self.limit, self.memory_bytes = int(limit_gib * GIB), memory_bytes
        self.recent: OrderedDict[str, Entry] = OrderedDict()
        self.recent_bytes = 0
        self.started, self.full = time.time() - 2, False  # file times are coarser than this clock
        self.added = 0  # bytes that were offered to the folder
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def of(cls, args: argparse.Namespace, plain: bool = False) -> "Store":
        """The plain path keeps nothing."""
        return cls(memory_bytes=0) if plain else cls(args.cache_dir, args.cache_size)

    def get(self, kind: str, key: str, device: torch.device) -> Entry | None:
        if key in self.recent:
            self.recent.move_to_end(key)
            return self.recent[key]
        if not self.folder:
            return None
        path = self.folder / kind / f"{key}.safetensors"
        try:
            with open_tensors(path) as file:
                entry = {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118
                if not entry or (file.metadata() or {}).get("checksum") != _checksum(key, entry):
                    raise UserError(f"{path} is damaged: its checksum is wrong")
        except FileNotFoundError:
            return None
        except (UserError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            warn(f"{error}; computing this cache entry again")
            return None
        with suppress(FileNotFoundError, PermissionError):  # just evicted, or another user's
            os.utime(path)
        self._remember(key, entry)
        return entry

    def put(self, kind: str, key: str, entry: Entry) -> Entry:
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
        self.recent_bytes += _bytes(entry) - _bytes(self.recent.pop(key, {}))
        self.recent[key] = entry
        while self.recent_bytes > self.memory_bytes:
            self.recent_bytes -= _bytes(self.recent.popitem(last=False)[1])

    def _reserve(self, folder: Path, size: int) -> None:
        """Count `size` bytes against the limit. The count may run high after a kill; an eviction puts it right."""
        with FileLock(folder / "used.lock"):
            counter = folder / "used"
            counted = counter.read_bytes() if counter.exists() else b""
            used = int(counted) if counted.isdigit() else self.limit
            if used + size > self.limit:
                used = self._evict(folder, size)
            counter.write_text(str(used + size * (used + size <= self.limit)))
        if used + size > self.limit:
            raise UserError(f"it has reached --cache-size {self.limit / GIB:g} GiB")

    def _evict(self, folder: Path, size: int) -> int:
        """Remove the entries that have gone unused longest. Returns the bytes left.

        What was used since this run began stays. Epochs go round in a circle, so evicting that would hit nothing.
        """
        files = []
        for path in folder.glob("*/*.safetensors"):
            with suppress(FileNotFoundError):  # another run's scratch file, renamed just now
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        used = sum(length for _, length, _ in files)
        room = 0.9 * self.limit if used + size > self.limit else self.limit  # so that this is not needed every time
        for touched, length, path in sorted(files):
            if used + size <= room or touched >= self.started:
                break
            path.unlink(missing_ok=True)
            used -= length
        return used
