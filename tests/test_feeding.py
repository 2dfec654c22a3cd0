"""What is done ahead of a step: it changes no result, and spares the loop the pixels and the disk."""

import multiprocessing.connection
import os
import resource
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from bench.baselines import stock_inputs
from helpers import CPU, example, fuse, load, log, logits, noise, rows, script, subset, write_rows
from topofuse import geometry
from topofuse.backbones.smolvlm import SmolVlm
from topofuse.cache import feeding, store
from topofuse.cache.feeding import Preparer
from topofuse.cache.store import TensorCache
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.media.pixels import normalised
from topofuse.model import inputs
from topofuse.training import loader


def test_a_damaged_entry_that_was_read_ahead_is_a_miss(tmp_path, capsys):
    cache = TensorCache(tmp_path, memory_bytes=0)
    for key in "abc":
        cache.put("kind", key, {"x": torch.ones(8)})
    folder = tmp_path / "topofuse-cache/kind"
    (folder / "a.safetensors").write_bytes((folder / "a.safetensors").read_bytes()[:-1] + b"\0")
    (folder / "b.safetensors").write_bytes(b"short")
    with cache.in_background():
        cache.read_ahead(dict.fromkeys("abcd", "kind"))
        assert [bool(cache.get("kind", key, CPU)) for key in "abcd"] == [False, False, True, False]
    assert capsys.readouterr().err.count("is damaged") == 2


def spy(monkeypatch, owner, name):
    """The threads of this process that have called it."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(threading.current_thread()) or original(*a, **k))
    return calls


@pytest.mark.parametrize("mode", ["video", "images", "fused"])
def test_prepared_bytes_give_the_same_logits_with_no_further_resize(vlm, dinov2, monkeypatch, mode):
    def opened():
        return (
            fuse(load(vlm), dinov2) if mode == "fused" else load(vlm, clips_as="images" if mode == "images" else None)
        )

    model = opened()
    expected = logits(model, example(model, frames=3))
    model = opened()
    sample = example(model, frames=3)
    assert Preparer(model)([sample]) == {}
    assert {part.dtype for resized in sample.resized.values() for part in resized.parts} == {torch.uint8}
    monkeypatch.setattr(model.backbone, "pixel_bytes", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(geometry, "stretched", lambda *_, **__: 1 / 0)
    assert torch.equal(logits(model, sample), expected)


def test_normalised_bytes_are_the_stock_processors_floats(smolvlm):
    backbone, frames = load(smolvlm).backbone, noise(2)
    processor = backbone.processor.image_processor
    processor.image_mean, processor.image_std = (0.48, 0.45, 0.41), (0.27, 0.26, 0.28)
    ours = normalised(backbone.pixel_bytes(frames, backbone.layout(frames[0].size, 2, False)), processor)
    assert torch.equal(ours, stock_inputs(backbone, frames, "?")["pixel_values"][0])


def test_frames_that_a_loop_swaps_in_are_not_taken_for_the_prepared_ones(smolvlm, dinov2):
    model = fuse(load(smolvlm), dinov2)
    sample = example(model)
    Preparer(model)([sample])
    sample.frames = noise(2, seed=5)
    assert torch.equal(logits(model, sample), logits(model, example(model, seed=5)))


@pytest.mark.parametrize("on_disk", [False, True])
def test_workers_resize_nothing_that_the_cache_has(smolvlm, dinov2, tmp_path, on_disk):
    model = fuse(load(smolvlm, cache_dir=tmp_path), dinov2)
    prepare = Preparer(model)
    other = fuse(load(smolvlm, cache_dir=tmp_path), dinov2) if on_disk else model
    other.collate([example(other)])
    if not on_disk:
        files.remove(tmp_path / "topofuse-cache")
    met, new = example(model), example(model, seed=1)
    assert sorted(prepare([met, new]).values()) == ["geometry"] * 3 + ["vision"] * 2
    assert not met.resized and len(new.resized) == 3


@pytest.mark.slow
def test_with_workers_the_loop_neither_touches_pixels_nor_waits_for_the_disk(trainer, tmp_path, monkeypatch):
    name, flags = trainer
    flags |= dict(steps=3, batch_size=2)
    expected = log(script(name, out=tmp_path / "plain", **flags))
    on_pixels = [spy(monkeypatch, *at) for at in ((SmolVlm, "pixel_bytes"), (geometry, "stretched"))]
    on_pixels += [spy(monkeypatch, *at) for at in ((inputs, "pixel_digests"), (feeding, "stretched"))]
    reads = spy(monkeypatch, store, "_read_entry")
    writes = spy(monkeypatch, store.CacheFolder, "write")

    flags |= dict(workers=1, cache_dir=tmp_path / "cache")
    assert log(script(name, out=tmp_path / "cold", **flags)) == expected
    assert writes and threading.main_thread() not in writes and not any(on_pixels)
    writes.clear(), reads.clear()
    assert log(script(name, out=tmp_path / "warm", **flags)) == expected
    assert reads and threading.main_thread() not in reads and not writes and not any(on_pixels)


def test_evaluation_leaves_the_pixels_to_its_workers(smolvlm, data, tmp_path, monkeypatch):
    flags = dict(model=smolvlm, benchmark="synspat", data=data, max_new_tokens=2)
    expected = rows(script("evaluate run", workers=0, out=tmp_path / "plain", **flags) / "predictions.jsonl")
    calls = [spy(monkeypatch, SmolVlm, "pixel_bytes"), spy(monkeypatch, inputs, "pixel_digests")]
    assert rows(script("evaluate run", workers=1, out=tmp_path / "ahead", **flags) / "predictions.jsonl") == expected
    assert not any(calls)


def test_an_entry_can_be_read_while_it_is_being_written_and_a_failure_is_not_lost(tmp_path, monkeypatch):
    cache = TensorCache(tmp_path, memory_bytes=0)
    with cache.in_background():
        for key in "abcdef":
            cache.put("kind", key, {"x": torch.ones(3) * ord(key)})
            assert cache.get("kind", key, CPU)["x"].tolist() == [ord(key)] * 3
    monkeypatch.setattr(store, "_checksum", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), cache.in_background():
        cache.put("kind", "g", {"x": torch.ones(3)})


# --- What is never met again ---


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("steps", [2, 5, 12])
def test_a_sample_recurs_if_and_only_if_its_clip_runs_again(smolvlm, pack, steps):
    model = load(smolvlm)
    table = [SimpleNamespace(id=str(i), clip=max(i // 2, i - 4), length=1) for i in range(14)]

    def load_row(row):
        return example(model, frames=1, size=(8, 8 + row.clip))

    batching = loader.Batching(steps, 3, 1, pack, 1000, seed=0, workers=0)
    ran = [
        (step.number, sample.frames[0].height, sample.recurs)
        for step in loader.steps(loader.Dealer(table, load_row, batching), 0)
        for micro in step.micro_batches
        for sample in micro.samples
    ]
    for number, clip, recurs in ran:
        assert recurs == (sum(other == clip and at >= number for at, other, _ in ran) > 1)


def test_what_is_met_once_is_stored_only_in_a_folder_that_is_there_to_be_shared(smolvlm, data, tmp_path, monkeypatch):
    five = subset(data, tmp_path / "data", 5)  # four questions about one clip, and one about another
    flags = dict(model=smolvlm, data=five, geometry="none", batch_size=1, epochs=1, workers=0)
    remembered = spy(monkeypatch, TensorCache, "_remember")
    encoded = spy(monkeypatch, SmolVlm, "encode")
    for name, more, entries in (("none", {}, 0), ("all", {}, 4), ("repeats", {"cache_repeats_only": True}, 2)):
        folder = tmp_path / f"cache-{name}"
        script("train_fusion", out=tmp_path / name, cache_dir=folder if entries else None, **flags, **more)
        assert len(list(folder.rglob("*.safetensors"))) == entries and len(remembered) == len(encoded) == 2
        remembered.clear(), encoded.clear()


# --- Workers ---


@pytest.mark.parametrize("lacking", [None, "memfd_create", "sockets"])
def test_pixels_arrive_whole_and_leave_no_file_open(monkeypatch, tmp_path, lacking):
    if lacking == "memfd_create":
        monkeypatch.delattr(os, lacking, raising=False)
    if lacking == "sockets":
        monkeypatch.setattr(multiprocessing.connection, "arbitrary_address", lambda _: str(tmp_path / ("long" * 30)))

    def make(seed):
        frames = noise(3, (200, 150), seed)
        return frames, frames[0], torch.tensor(np.array(frames[1])).permute(2, 0, 1), np.array(frames[2])

    counts = []
    for seed, (frames, first, tensor, array) in enumerate(feeding.ahead(make, range(30), workers=1)):
        expected = make(seed)
        assert frames == expected[0] and first is frames[0] and np.array_equal(array, expected[3])
        assert torch.equal(tensor.add_(1), expected[2] + 1)
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[2] + 1


def test_a_mistake_that_a_worker_finds_stays_one_line():
    def refuse(_):
        raise UserError("no such thing")

    with pytest.raises(UserError, match=r"^no such thing$"):
        list(feeding.ahead(refuse, [0], workers=1))


def test_a_worker_that_is_killed_ends_the_run():
    with pytest.raises(RuntimeError, match=r"DataLoader worker"):
        list(feeding.ahead(lambda _: os.kill(os.getpid(), 9), [0], workers=1))


@pytest.mark.slow
def test_300_questions_and_a_batch_of_256_run_under_the_usual_limit_on_open_files(smolvlm, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)  # as if /dev/shm had no room
    clip = data / rows(data / "train.jsonl")[0]["image_path"]
    asked = [{"media": str(clip), "question": f"Is cube {n} red?", "answer": "yes"} for n in range(300)]
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        flags = dict(benchmark="custom", data=write_rows(tmp_path / "asked.jsonl", asked), max_new_tokens=1)
        answers = script("evaluate run", model=smolvlm, out=tmp_path / "answers", **flags)
        flags = dict(data=data, geometry="none", batch_size=256, micro_batch=64, steps=2)
        run = script("train_fusion", model=smolvlm, out=tmp_path / "run", **flags)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert len(rows(answers / "predictions.jsonl")) == 300 and [len(row["samples"]) for row in log(run)] == [256] * 2
