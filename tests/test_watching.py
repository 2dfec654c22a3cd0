"""--eval-data, and --report-to with the real TensorBoard and with W&B offline."""

import json
import os
import shutil
import signal
import sys

import pytest
import torch
import torch.nn.functional as F

import kills
from helpers import conversation, load, log, logits, noise, rows, script, write_rows
from topofuse.model.inputs import about_clip
from topofuse.training.log import TensorBoard


@pytest.fixture
def flags(smolvlm, dinov2, tmp_path):
    noise(1)[0].save(tmp_path / "a.png")
    data = write_rows(tmp_path / "train.jsonl", [conversation("Where is it?", "left", image="a.png")])
    held_out = [conversation("Why?", "the red cube", image="a.png"), conversation("Where?", "left", image="a.png")]
    held_out = write_rows(tmp_path / "held.jsonl", [*held_out, conversation("Where?", "no", image="gone.png")])
    training = dict(steps=3, batch_size=1, lr=1e-2, warmup=0, lora=True, save_every=2, workers=0)
    return dict(model=smolvlm, geometry=dinov2, merger_width=8, data=data, eval_data=held_out, eval_every=2, **training)


def test_held_out_loss_is_that_of_the_saved_model_and_leaves_training_alone(flags, tmp_path):
    run = script("train_fusion", out=tmp_path / "run", **flags)
    measured = rows(run / "validation.jsonl")
    assert [(row["step"], row["questions"], *row["skipped"]) for row in measured] == [
        (step, 2, "held.jsonl:3") for step in (0, 2, 3)
    ]
    model = load(run)
    samples = [about_clip(model.backbone, noise(1), *pair) for pair in (("Why?", "the red cube"), ("Where?", "left"))]
    targets = torch.cat([sample.ids[sample.answer] for sample in samples])
    assert measured[-1]["loss"] == pytest.approx(F.cross_entropy(logits(model, *samples), targets).item(), rel=1e-4)
    assert measured[-1]["loss"] < measured[0]["loss"]
    assert log(script("train_fusion", out=tmp_path / "plain", **flags | {"eval_data": None})) == log(run)


def test_a_folder_of_scenes_is_measured_on_its_validation_questions(flags, data, tmp_path):
    run = script("train_fusion", out=tmp_path / "run", **flags | dict(eval_data=[data, flags["eval_data"]], steps=1))
    kinds = rows(run / "validation.jsonl")[0]["kinds"]
    assert {name: kind["questions"] for name, kind in kinds.items()} == {
        "data": len(rows(data / "val.jsonl")),
        "held.jsonl": 2,
    }


def test_tensorboard_holds_each_step_once_after_a_resume(flags, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = script("train_fusion", out=tmp_path / "run", report_to="tensorboard", **flags)
    shutil.rmtree(run / "final")
    script("train_fusion", out=run, report_to="tensorboard", **flags)
    shown = events.EventAccumulator(str(run / "tensorboard")).Reload()
    for tag, name in (("train/loss", "metrics.jsonl"), ("held_out/loss", "validation.jsonl")):
        expected = [(row["step"], pytest.approx(row["loss"], rel=1e-6)) for row in rows(run / name)]
        assert [(event.step, event.value) for event in shown.Scalars(tag)] == expected


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    return pytest.importorskip("wandb")


@pytest.mark.parametrize(
    "failing", ["add", *(pytest.param(name, marks=pytest.mark.slow) for name in ("start", "close"))]
)
def test_a_trackers_failure_only_warns(flags, tmp_path, monkeypatch, capsys, failing):
    pytest.importorskip("tensorboard")
    for name in ("start", "add", "close"):
        monkeypatch.setattr(TensorBoard, name, (lambda *_: 1 / 0) if name == failing else (lambda *_: None))
    short = flags | dict(geometry="none", merger_width=None, eval_data=None, eval_every=None, steps=2)
    run = script("train_fusion", out=tmp_path / "run", report_to="tensorboard", **short)
    assert (run / "final").is_dir() and capsys.readouterr().err.count("warning: TensorBoard failed") == 1


@pytest.mark.slow
def test_a_tracker_gets_a_step_only_after_its_checkpoint(flags, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    saved = []
    monkeypatch.setattr(TensorBoard, "add", lambda _, point: saved.append((point[0], len(os.listdir(checkpoints)))))
    checkpoints = tmp_path / "run/checkpoints"
    script("train_fusion", out=tmp_path / "run", report_to="tensorboard", **flags | dict(save_every=1, keep=3))
    assert set(saved) == {(0, 1), (1, 1), (2, 2), (3, 3)}


@pytest.mark.slow
def test_sigterm_to_wandbs_process_too_still_saves(flags, wandb, tmp_path):
    run = tmp_path / "run"
    long = flags | dict(steps=2000, save_every=5000, eval_data=None, eval_every=None, report_to="wandb", out=run)
    with kills.started("train_fusion", long) as process:
        assert kills.until(process, (run / "metrics.jsonl").exists), process.said()
        kills.send([*process.children(True), process], signal.SIGTERM)
        assert process.wait(60) == 143 and "Traceback" not in process.said(), process.said()
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{len(log(run)):07}"]


@pytest.mark.slow
def test_wandb_gets_the_whole_of_a_run_that_it_joins_late_and_no_path(smolvlm, data, probed, wandb, tmp_path):
    flags = dict(model=smolvlm, data=data, probe=probed, steps=3, batch_size=1, save_every=2, eval_every=0, workers=0)
    run = script("train_dirichlet", out=tmp_path / "run", **flags)
    shutil.rmtree(run / "final")
    script("train_dirichlet", out=run, report_to="wandb", **flags)
    wandb.teardown()

    # The file is a 7-byte header, and then records that each follow a checksum, a length and a kind.
    name = json.loads((run / "wandb.json").read_text())["id"]
    (path,) = run.glob(f"wandb/offline-run-*/run-{name}.wandb")
    content = path.read_bytes()[7:]
    assert b"smolvlm" in content and b"digests" in content
    for folder in (smolvlm.parent, data.parent, tmp_path):
        assert folder.name.encode() not in content
    history = []
    while content:
        length = int.from_bytes(content[4:6], "little")
        record = wandb.proto.wandb_internal_pb2.Record.FromString(content[7 : 7 + length])
        content = content[7 + length :]
        if record.HasField("history"):
            history.append(
                {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            )
    assert [(row["step"], row["train/ratio"]) for row in history] == [(row["step"], row["ratio"]) for row in log(run)]


def test_a_tracker_that_is_not_installed_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit):
        script("train_fusion", data="x", out="x", report_to="wandb")
    assert "`pip install wandb`" in capsys.readouterr().err
