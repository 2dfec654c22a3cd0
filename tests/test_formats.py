"""What a release stored opens in every later one.

stored/format-1.zip holds a small folder of each kind, the tiny models that made them, and the logits that each
trained model gave then. It is never made again: run as a script, this file writes a new format's archive beside it.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from helpers import ROOT, load, log, logits, rows, script, tensors
from topofuse.common import files
from topofuse.common.errors import UserError

TRAINERS = ("train_dirichlet", "train_fusion")


def commands(root):
    seen, training = dict(model=root / "model", data=root / "data"), dict(steps=3, batch_size=2, lr=1e-2, warmup=0)
    training |= dict(save_every=2, workers=0, lora_rank=1, lora_layers="3-4")
    fusion = dict(geometry=root / "dinov2", merger_width=2, lora=True)
    return {
        "render_scenes": dict(scenes=6, frames=1, size=112, trajectories=1, questions=2, workers=1, out=root / "data"),
        "probe layers": seen | dict(threshold=0.1, basis_rank=2, rank_sweep=[], show=[], out=root / "probe"),
        "train_dirichlet": seen | training | dict(probe=root / "probe", eval_every=0, out=root / "train_dirichlet"),
        "train_fusion": seen | training | fusion | dict(out=root / "train_fusion"),
        "evaluate run": seen | dict(benchmark="synspat", split="all", max_new_tokens=2, workers=0, out=root / "eval"),
    }  # fmt: skip


@pytest.fixture(params=range(1, files.FORMAT + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/stored/format-{request.param}.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", TRAINERS)
def test_a_stored_run_gives_its_logits_and_resumes(stored, name):
    run = stored / name
    torch.testing.assert_close(logits(load(run)), load_file(stored / "logits.safetensors")[name], atol=1e-4, rtol=1e-4)
    weights, losses = tensors(run), [row["loss"] for row in log(run)]
    shutil.rmtree(run / "final")
    script(name, **commands(stored)[name])
    assert [row["loss"] for row in log(run)] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(tensors(run), weights, atol=2e-4, rtol=0)


@pytest.mark.draws
def test_stored_scenes_probes_and_results_feed_the_scripts(stored):
    script(
        "probe layers", **commands(stored)["probe layers"] | dict(activations=stored / "probe", out=stored / "again")
    )
    ours, theirs = (load_file(stored / name / "scores.safetensors")["raw/ratio"] for name in ("again", "probe"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    flags = dict(benchmark="synspat", split="all", data=stored / "data", predictions=stored / "eval/predictions.jsonl")
    script("evaluate score", **flags, out=stored / "scored")
    again, first = ([row["score"] for row in rows(stored / run / "predictions.jsonl")] for run in ("scored", "eval"))
    assert again == first
    for command, arms in (("probe compare", "probe again"), ("evaluate compare", "eval scored")):
        script(" ".join([command, *(str(stored / arm) for arm in arms.split())]), out=stored / command)
        assert any((stored / command).glob("*.png"))


@pytest.mark.parametrize(
    "manifest, opening",
    [
        ("data/dataset.json", "train_fusion"),
        ("probe/report.json", "train_dirichlet"),
        ("train_fusion/run.json", "train_fusion"),
        ("train_fusion/final/topofuse.json", None),
        ("eval/eval.json", "evaluate run"),
    ],
)
def test_a_newer_format_is_refused_by_name(stored, manifest, opening):
    path = stored / manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": files.FORMAT + 1}))
    with pytest.raises(UserError, match=f"{manifest} has format {files.FORMAT + 1}"):
        script(opening, **commands(stored)[opening]) if opening else load(stored / "train_fusion")


if __name__ == "__main__":
    archive = ROOT / f"tests/stored/format-{files.FORMAT}"
    assert not archive.with_suffix(".zip").exists()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        tiny.save_vlm("smolvlm", root / "model"), tiny.save_dinov2(root / "dinov2")
        for command, flags in commands(root).items():
            script(command, **flags)
        save_file({name: logits(load(root / name)) for name in TRAINERS}, root / "logits.safetensors")
        for picture in [*root.glob("*/*.png"), *root.glob("*/*.html")]:  # for people; no script reads them
            picture.unlink()
        for text in root.rglob("*.json"):
            text.write_text(text.read_text().replace(folder, "/made-elsewhere"))
        shutil.make_archive(str(archive), "zip", root)
