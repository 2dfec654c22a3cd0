"""What differs on a cluster: a disk without locks, a shared Hugging Face cache, and ranks that wait long."""

import errno
import hashlib

import filelock
import pytest
import torch

from helpers import python
from topofuse.cache import store
from topofuse.common import files, outputs

ENTRY = {"x": torch.ones(2)}


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_killed_run_blocks_nothing(code, tmp_path, monkeypatch, capsys):
    def no_flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", no_flock)
    marker = "1\nanother-node\n"  # what filelock leaves, from a node that is gone
    (tmp_path / ".lock").write_text(marker)
    with outputs.HELD:
        outputs.claim(tmp_path, "run.json", outputs.Flags({}), {})
    (tmp_path / "used.lock").write_text(marker)
    cache = store.CacheFolder(tmp_path, limit=10**6)
    cache.write("kind", "key", ENTRY)
    assert cache.size("kind", "key") and capsys.readouterr().err.count("has no locks") == 1


def test_a_run_goes_on_without_a_cache_whose_lock_is_never_freed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "LOCK_WAIT", 0.01)
    with filelock.FileLock(tmp_path / "used.lock"):
        store.CacheFolder(tmp_path, limit=10**6).write("kind", "key", ENTRY)
    assert "takes no more entries" in capsys.readouterr().err


@pytest.mark.parametrize("shared", [False, True])
def test_weights_in_the_hubs_cache_keep_their_digest_and_are_not_read(shared, tmp_path, monkeypatch):
    blob = tmp_path / "model/blobs" / hashlib.sha256(b"weights").hexdigest()
    content = tmp_path / "blobs/ab" / ("ab" * 32) if shared else blob  # the shared store's names are no SHA-256
    path = tmp_path / "model/snapshots/commit/model.safetensors"
    for each in (blob, content, path):
        each.parent.mkdir(parents=True, exist_ok=True)
    content.write_bytes(b"weights")
    if shared:
        blob.symlink_to(f"../../blobs/ab/{content.name}")
    path.symlink_to(f"../../blobs/{blob.name}")
    assert files.digest(content) == files.digest(b"weights")
    monkeypatch.delattr(hashlib, "file_digest")
    assert files.digest(path) == files.digest(b"weights")


WAITING = """
import torch
from topofuse.common import ranks
from topofuse.training.optimizer import Optimizer
with ranks.joined("cpu") as device:
    group = Optimizer([torch.nn.Parameter(torch.ones(2, 2))], 0).engine.optimizer.dp_process_group
    assert group._get_backend(device).options._timeout == ranks.TIMEOUT
"""


@pytest.mark.slow
def test_the_gradients_wait_as_long_as_the_ranks_do(tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    python(tmp_path / "waiting.py", ranks=1)
