"""Kills, full disks, damaged files and two runs at once: a clear message or a recovery, and nothing lost."""

import resource
import shutil
import signal
import sys
from contextlib import contextmanager

import filelock
import psutil
import pytest
import torch

import kills
from helpers import contents, log, rows, script, tensors
from topofuse import cli
from topofuse.cache import feeding
from topofuse.common.errors import UserError
from topofuse.model import checkpoint
from topofuse.training import optimizer


@pytest.fixture
def shaping(smolvlm, data, probed):
    flags = dict(model=smolvlm, data=data, probe=probed, eval_every=0, steps=6, batch_size=2, lr=1e-3, warmup=2)
    return flags | dict(save_every=2, workers=0)


def assert_same(run, whole):
    torch.testing.assert_close(tensors(run), tensors(whole), atol=0, rtol=0)
    assert log(run) == log(whole)


@pytest.mark.slow
@pytest.mark.draws
def test_a_killed_trainer_ends_as_an_unbroken_one(shaping, tmp_path):
    landed = kills.series("train_dirichlet", shaping | dict(steps=32, save_every=4, workers=1), tmp_path, 2)
    assert landed["in a save"] + landed["elsewhere"]


@pytest.mark.slow
def test_a_killed_render_ends_as_an_unbroken_one(tmp_path):
    landed = kills.series("render_scenes", dict(scenes=100, frames=2, size=112, trajectories=1, workers=2), tmp_path, 2)
    assert landed["elsewhere"]


@pytest.mark.slow
@pytest.mark.draws
def test_on_sigterm_to_every_process_a_trainer_saves_and_exits(shaping, tmp_path):
    flags = shaping | dict(steps=40, save_every=1000, out=tmp_path / "run")
    with kills.started("train_dirichlet", flags | dict(workers=1)) as process:
        assert kills.until(process, (tmp_path / "run/metrics.jsonl").exists), process.said()
        kills.send([process, *process.children(True)], signal.SIGTERM)
        assert process.wait() == 143 and "Traceback" not in process.said(), process.said()
    (saved,) = tmp_path.glob("run/checkpoints/*")
    assert saved.name == f"step-{len(log(tmp_path / 'run')):07}"
    assert_same(script("train_dirichlet", **flags), script("train_dirichlet", **flags | dict(out=tmp_path / "whole")))


def test_a_second_run_on_one_out_is_refused_and_changes_nothing(shaping, tmp_path):
    script("train_dirichlet", **shaping, out=tmp_path)
    (tmp_path / "final").rename(tmp_path / ".partial-final")  # as if the first were saving it
    with filelock.FileLock(tmp_path / ".lock"):
        before = contents(tmp_path)
        with pytest.raises(UserError, match="in use by a run that is still going"):
            script("train_dirichlet", **shaping, out=tmp_path)
        assert contents(tmp_path) == before


@contextmanager
def no_file_over(size):
    """The system then fails a write part of the way through, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("owner", [checkpoint, optimizer.Optimizer])
@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(shaping, tmp_path, monkeypatch, owner):
    flags, save = shaping | dict(keep=1, out=tmp_path / "run"), owner.save

    def failing(self, folder, *more):
        with no_file_over(5000 if "step-0000004" in str(folder) else 2**40):
            save(self, folder, *more)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"cannot write .*step-0000004.*too large"):
        patch.setattr(owner, "save", failing)
        script("train_dirichlet", **flags)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-0000002"]
    assert_same(script("train_dirichlet", **flags), script("train_dirichlet", **flags | dict(out=tmp_path / "whole")))


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(shaping, tmp_path, capsys):
    whole = script("train_dirichlet", **shaping, out=tmp_path / "whole")
    for name, damage in {
        "cut": lambda path, data: path.write_bytes(data[: len(data) // 2]),
        "zeroed": lambda path, data: path.write_bytes(data[:20000] + bytes(4096) + data[24096:]),
        "gone": lambda path, data: path.unlink(),
    }.items():
        run = shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns("final"))
        state = run / "checkpoints/step-0000006/optimizer/plain.pt"
        damage(state, state.read_bytes())
        assert_same(script("train_dirichlet", **shaping, out=run), whole)
        said = capsys.readouterr()
        assert "a checkpoint is damaged" in said.err and f"resuming from {run}/checkpoints/step-0000004" in said.out


def test_a_checkpoint_runs_no_code(shaping, tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    run = script("train_dirichlet", **shaping, out=tmp_path / "run")
    shutil.rmtree(run / "final")
    torch.save({"masters": Planted()}, run / "checkpoints/step-0000006/optimizer/plain.pt")
    with pytest.raises(UserError, match="more than tensors"):
        script("train_dirichlet", **shaping, out=run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_probe_skips_an_unreadable_clip_and_takes_it_up_once_mended(smolvlm, data, probed, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    flags = dict(model=smolvlm, data=copy, threshold=0.1, basis_rank=4, show=[], rank_sweep=[], out=tmp_path / "probe")
    row = rows(copy / "train.jsonl")[0]
    frame = copy / row["image_path"] / "001.png"
    good = frame.read_bytes()
    frame.write_bytes(bytes(len(good)))
    with pytest.raises(UserError, match=r"1 of 16 clips cannot be used.*over --max-skipped"):
        script("probe layers", **flags, max_skipped=0)
    assert (
        row["scene_id"]
        in (script("probe layers", **flags, max_skipped=0.25) / "report.json").read_text().split('"skipped"')[1]
    )

    frame.write_bytes(good)
    cut, zeroed, *_ = sorted(tmp_path.glob("probe/activations/*"))
    cut.write_bytes(cut.read_bytes()[:100])
    zeroed.write_bytes(zeroed.read_bytes()[:-500] + bytes(500))
    script("probe layers", **flags, max_skipped=0)
    assert (tmp_path / "probe/scores.safetensors").read_bytes() == (probed / "scores.safetensors").read_bytes()


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_names_the_flags_that_help(exhaust, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.__stdout__)
    with pytest.raises(SystemExit, match=r"out of memory.*--frames.*--micro-batch"):
        cli.run(exhaust)
    with pytest.raises(RuntimeError, match="size of tensor"):
        cli.run(lambda: torch.ones(2) + torch.ones(3))


def test_loader_workers_use_no_file_descriptor_for_a_tensor():
    before = psutil.Process().num_fds()
    (first,) = feeding.ahead(lambda count: [torch.full((2,), number) for number in range(count)], [2000], workers=1)
    assert [int(tensor[0]) for tensor in first] == [*range(2000)] and not any(tensor.is_shared() for tensor in first)
    assert psutil.Process().num_fds() < before + 50


def test_a_worker_that_fails_ends_the_run_with_its_cause():
    with pytest.raises(ZeroDivisionError):
        list(feeding.ahead(lambda number: 1 / number, [1, 0], workers=1))
