"""What train_dirichlet.py has beyond the loop: baselines, poolings, validation and merging."""

import ast
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import train_dirichlet
from helpers import load, logits, rows, script
from topofuse.common.errors import UserError
from topofuse.data.conversations import TrainingRow
from topofuse.data.scenes import by_clip, read_questions
from topofuse.topology.maps import map_metrics
from topofuse.training import Scenes, validation


def sample_for(model, question, *flags):
    data = question.clip.folder.parents[3]
    words = [f"--model={model}", f"--data={data}", "--out=o", "--no-basis", "--lora-layers=1", "--threshold=0.1"]
    args = train_dirichlet.parse_args([*words, *flags])
    scenes = Scenes(args, train_dirichlet.follow_probe(args))
    sample = train_dirichlet.load_sample(args, scenes, TrainingRow(question.id, "", data, question, question.clip))
    return sample, scenes.backbone.tokenizer.decode(sample.ids[sample.answer]), args.lambda_dir


def test_each_baseline_changes_its_one_thing(smolvlm, data):
    question, sibling = read_questions(data, "train")[:2]
    method, answer, weight = sample_for(smolvlm, question)
    valid, coords = method.objects.valid, method.objects.coords
    assert weight == 1 and sample_for(smolvlm, question, "--baseline=plain")[1:] == (answer, 0)

    shuffled = sample_for(smolvlm, question, "--baseline=shuffled")[0].objects
    assert sorted(shuffled.coords[valid].tolist()) == sorted(coords[valid].tolist())
    assert (shuffled.coords != coords).any(1).tolist() == valid.tolist() and torch.equal(
        shuffled.weights, method.objects.weights
    )
    assert torch.equal(sample_for(smolvlm, sibling, "--baseline=shuffled")[0].objects.coords, shuffled.coords)

    flat, mask = sample_for(smolvlm, question, "--baseline=2d")[0].objects.coords, np.asarray(question.clip.masks(1)[0])
    inside = [(int(x), int(y), index) for index, (x, y, _) in enumerate(flat) if min(x, y) >= 0 and max(x, y) < 112]
    assert all(mask[y, x] for x, y, _ in inside) and np.mean([mask[y, x] == i + 1 for x, y, i in inside]) > 0.5
    assert not flat[:, 2].any()

    _, text, weight = sample_for(smolvlm, question, "--baseline=cogmap")
    listed = {name: ast.literal_eval(place) for name, place in re.findall(r"(\w+ \w+): (\(.*\))\n", text)}
    assert weight == 0 and text.endswith("\n" + answer.lstrip()) and len(listed) >= 3
    camera = np.linalg.inv(question.clip.first_camera()[1])
    for name, (right, ahead, up) in listed.items():
        x, y, z = np.array(question.clip.coords[question.clip.names.index(name)]) - [*camera[:2, 3], 0]
        fx, fy = camera[:2, 2] / np.hypot(*camera[:2, 2])
        assert [right, ahead, up] == pytest.approx([x * fy - y * fx, x * fx + y * fy, z], abs=0.051)


@pytest.mark.parametrize(
    "flags", [dict(baseline="2d"), dict(baseline="cogmap"), dict(pool="names", loss_layers="3")], ids=str
)
@pytest.mark.slow
def test_variants_train_without_a_probe_and_evaluate(smolvlm, data, tmp_path, flags):
    shared = dict(no_basis=True, lora_layers="1-3", threshold=0.1, steps=2, batch_size=2, workers=0, eval_every=0)
    run = script("train_dirichlet", model=smolvlm, data=data, out=tmp_path / "run", **shared, **flags)
    assert all(row["ratio"] > 0 and row["scenes_counted"] > 0 for row in rows(run / "metrics.jsonl"))
    script("evaluate run", model=run, benchmark="synspat", data=data, limit=1, out=tmp_path / "eval")
    room = json.loads((tmp_path / "eval/results.json").read_text())["flags"]["max_new_tokens"]
    assert room == (512 if flags.get("baseline") == "cogmap" else 16)


@pytest.mark.slow
def test_a_name_pooled_probe_of_a_fused_model_feeds_training(models, vggt, data, tmp_path):
    shared = dict(data=data, steps=1, batch_size=2, workers=0, lr=1e-2)
    fused = script(
        "train_fusion", model=models["internvl"], geometry=vggt, merger_width=8, out=tmp_path / "fused", **shared
    )
    with pytest.raises(UserError, match="list of images"):
        load(fused, clips_as="video")
    probe = script("probe layers", model=fused, data=data, pool="names", show=[], rank_sweep=[], out=tmp_path / "probe")
    both = script("train_dirichlet", model=fused, probe=probe, eval_scenes=2, out=tmp_path / "both", **shared)
    assert json.loads((both / "run.json").read_text())["flags"]["pool"] == "names"
    assert load(both).backbone.clips_as == "images" and not torch.equal(logits(load(both)), logits(load(fused)))


@pytest.mark.draws
@pytest.mark.slow
def test_validation_agrees_with_the_other_scripts_and_changes_no_weight(smolvlm, data, probed, tmp_path):
    flags = dict(
        model=smolvlm, data=data, probe=probed, steps=5, batch_size=2, lr=1e-2, warmup=0, workers=0, save_every=3
    )
    run, silent = (script("train_dirichlet", out=tmp_path / str(n), eval_every=n, merge=True, **flags) for n in (2, 0))
    assert torch.equal(logits(load(run)), logits(load(silent)))
    log, report = rows(run / "validation.jsonl"), json.loads((probed / "report.json").read_text())
    assert (
        [row["step"] for row in log] == [0, 2, 4, 5]
        and log[0]["questions"] == 4
        and log[0]["ratio"] != log[-1]["ratio"]
    )
    for name in validation.METRICS:
        assert log[0][name] == pytest.approx(report["summary"]["val"]["spatial"][name]["value"], abs=1e-4)
    assert Image.open(run / "curves.png").height > 500

    assert not (run / "merged/adapter_config.json").exists()
    torch.testing.assert_close(logits(load(run / "merged")), logits(load(run)), atol=1e-3, rtol=1e-3)
    shutil.rmtree(run / "final")
    assert rows(script("train_dirichlet", out=run, eval_every=2, **flags) / "validation.jsonl") == log


def test_a_falling_ratio_warns_only_when_the_map_collapses():
    start = dict(ratio=0.95, rsa=0.2, effective_rank=4.5, position_r2=0.3)
    assert validation.collapse(start, dict(ratio=0.6, rsa=0.6, effective_rank=2.4, position_r2=0.5)) is None
    assert validation.collapse(start, dict(ratio=0.96, rsa=0.0, effective_rank=4.4, position_r2=None)) is None
    warning = validation.collapse(start, dict(ratio=0.4, rsa=0.3, effective_rank=1.2, position_r2=0.1))
    torch.manual_seed(0)  # 96% of the variance on one line
    line = torch.randn(20, 8, 1) * torch.eye(64)[0] * 5 + torch.randn(20, 8, 64) / 8
    tally = map_metrics(line, torch.randn(20, 8, 3), torch.ones(20, 8, dtype=torch.bool))["effective_rank"]
    assert validation.collapse(start, start | dict(ratio=0.4, effective_rank=tally[:, 0].median().item()))
    assert "effective_rank from 4.50 to 1.20" in warning and "position_r2" in warning and "rsa" not in warning


def test_the_shuffled_baseline_gives_a_scene_one_wrong_map(smolvlm, tmp_path):
    flags = dict(scenes=3, frames=1, size=112, trajectories=3, questions=1, objects=[7, 8], camera="walk", workers=1)
    clips = by_clip(read_questions(script("render_scenes", out=tmp_path / "data", **flags), "all"))
    places, hidden = {}, set()
    for clip, (question,) in clips.items():
        objects = sample_for(smolvlm, question, "--baseline=shuffled")[0].objects
        hidden.add((clip.scene_id, *objects.valid.tolist()))
        assert (objects.coords != torch.tensor(clip.coords).float()).any(1).all()
        assert torch.equal(places.setdefault(clip.scene_id, objects.coords), objects.coords)
    assert len(hidden) > len(places)
