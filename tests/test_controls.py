"""A control's other scene is chosen in one way, and a control or a `cogmap` model stays one wherever it goes."""

import shutil
from functools import partial

import pytest
import torch

import evaluate
import topofuse
from helpers import load, log, logits, noise, rows, script, write_rows
from topofuse import benchmarks
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.data.scenes import read_questions
from topofuse.model import decoding
from topofuse.model.inputs import answer_frame
from topofuse.model.vlm import Vlm
from topofuse.topology import steering
from topofuse.topology.pooling import Pooling, scene_sample

SHORT = dict(steps=1, batch_size=2, lr=1e-1, warmup=0, workers=0)
ON_TOP = SHORT | dict(no_basis=True, lora_layers="3-4", threshold=0.1, eval_scenes=2)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    small = dict(scenes=8, frames=1, size=112, trajectories=1, questions=2, counterfactuals=2, workers=1)
    return script("render_scenes", out=tmp_path_factory.mktemp("controls") / "data", **small)


@pytest.fixture(scope="module")
def control(smolvlm, dinov2, scenes):
    flags = SHORT | dict(model=smolvlm, data=scenes, geometry=dinov2, merger_width=8, lora=True)
    return script("train_fusion", geometry_control="other", out=scenes.parent / "control", **flags)


@pytest.fixture
def seen(monkeypatch):
    """For each sample that reaches the geometry encoder, whether it brought another scene's frames."""
    found = []
    usual = Vlm.geometry_of

    def watched(model, samples):
        found.extend(sample.geometry_pixels != sample.pixels for sample in samples)
        return usual(model, samples)

    monkeypatch.setattr(Vlm, "geometry_of", watched)
    return found


# --- Choosing ---


def chosen(items):
    others = evaluate.other_scenes(items)
    return [(item, others.load(item, lambda other: other)) for item in items]


def test_another_scene_shares_no_file_and_no_scene(tmp_path):
    def others(*pairs):
        listed = [{"media": media, "scene": scene, "question": "?", "answer": "x"} for media, scene in pairs]
        items = benchmarks.read(benchmarks.BENCHMARKS["custom"], write_rows(tmp_path / "items.jsonl", listed), "test")
        return {own.media.files[0].path.stem: other.media.files[0].path.stem for own, other in chosen(items)}

    assert others(("a.mp4", 1), ("a.mp4", 2), ("a.mp4", 3), ("b.mp4", 4)) == {"a": "b", "b": "a"}
    tied = others(("a.mp4", 1), ("b.mp4", 2), ("b.mp4", 1), ("c.mp4", 3))
    assert (tied["a"], tied["b"]) == ("c", "c")
    with pytest.raises(UserError, match="two scenes or more"):
        others(("a.mp4", 1), ("a.mp4", 2))


@pytest.mark.parametrize("groups", ["aabb", "abab", "aaab", "aaaa"])
def test_another_scene_is_of_another_place_wherever_the_folder_is(scenes, tmp_path, groups):
    def pairs(folder):
        folder.mkdir(parents=True)
        (folder / "scenes").symlink_to(scenes / "scenes")
        first = list({row["scene_id"]: row for row in rows(scenes / "train.jsonl")}.values())[:4]
        write_rows(folder / "val.jsonl", [row | {"group": group} for row, group in zip(first, groups, strict=True)])
        return chosen(benchmarks.read(benchmarks.BENCHMARKS["synspat"], folder, "val"))

    if groups == "aaaa":
        with pytest.raises(UserError, match="of different places"):
            pairs(tmp_path / "a")
        return
    here, there = pairs(tmp_path / "a"), pairs(tmp_path / "b/c")
    assert all(own.place != other.place for own, other in here)
    assert [other.id for _, other in here] == [other.id for _, other in there]


def test_a_damaged_scene_costs_one(control, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    flags = dict(model=control, data=data)
    items = benchmarks.read(benchmarks.BENCHMARKS["synspat"], data, "all")
    damaged = chosen(items)[0][1]
    next(damaged.media.files[0].path.iterdir()).write_bytes(b"no picture")

    out = script(
        "evaluate run",
        benchmark="synspat",
        split="all",
        allow_seen=True,
        max_new_tokens=1,
        workers=0,
        out=tmp_path / "a",
        **flags,
    )
    assert set(files.read_stored(out / "results.json")["skipped"]) == {i.id for i in items if i.scene == damaged.scene}
    out = script("probe layers", threshold=0.1, rank_sweep=[], show=[], out=tmp_path / "b", **flags)
    assert list(files.read_stored(out / "report.json")["skipped"]) == [f"{damaged.scene}/t0"]


# --- Inheriting ---


def test_a_control_is_evaluated_as_one_unless_told_otherwise(control, scenes, tmp_path, seen):
    flags = dict(model=control, benchmark="synspat", data=scenes, split="all", limit=2, max_new_tokens=1, workers=0)
    for asked, recorded in ((None, "geometry other"), ("none", None)):
        seen.clear()
        out = script("evaluate run", geometry_control=asked, out=tmp_path / str(asked), **flags)
        assert files.read_stored(out / "results.json")["protocol"]["control"] == recorded
        assert set(seen) == {asked is None}


def test_a_control_that_is_asked_gets_no_true_geometry(control, capsys):
    inherited, zero, true = (
        topofuse.load(control, "cpu", geometry_control=asked).logits(noise(1), "Where?")
        for asked in (None, "zero", "none")
    )
    assert torch.equal(inherited, zero) and not torch.allclose(inherited, true)
    assert capsys.readouterr().err.count("is a control") == 1


@pytest.mark.slow
def test_a_control_is_probed_as_one(control, scenes, tmp_path, seen):
    flags = dict(model=control, data=scenes)
    quick = dict(threshold=0.1, rank_sweep=[], show=[])
    probe = script("probe layers", out=tmp_path / "probe", **flags, **quick)
    script("probe steer", probe=probe, scenes=2, objects=1, out=tmp_path / "steer", **flags)
    script("probe counterfactual", out=tmp_path / "swaps", **flags)
    assert set(seen) == {True}

    again = script("probe layers", data=scenes, activations=probe, out=tmp_path / "again", **quick)
    real = script("probe layers", geometry_control="none", out=tmp_path / "real", **flags, **quick)
    with pytest.raises(UserError, match="differ in their geometry_control"):
        script(f"probe compare {probe} seeds={real},{again}", out=tmp_path / "compared")


@pytest.mark.parametrize("name, flags", [("train_dirichlet", ON_TOP), ("train_fusion", SHORT | {"lora": True})])
def test_a_run_on_top_of_a_control_is_one(control, scenes, tmp_path, seen, name, flags):
    run = script(name, model=control, data=scenes, out=tmp_path, **flags)
    assert set(seen) == {True} and load(run).spec.geometry_control == "other"
    assert "It is a control" in (run / "final/README.md").read_text()


def test_a_cogmap_model_stays_one(smolvlm, scenes, tmp_path, monkeypatch):
    flags = ON_TOP | dict(data=scenes, eval_every=0)
    first = script("train_dirichlet", model=smolvlm, baseline="cogmap", merge=True, out=tmp_path / "a", **flags)
    later = [
        script("train_dirichlet", model=first, out=tmp_path / "b", **flags),
        script("train_fusion", model=first / "merged", data=scenes, geometry="none", out=tmp_path / "c", **SHORT),
    ]
    assert [log(run)[0]["tokens"] for run in later] == [log(first)[0]["tokens"]] * 2

    rooms = []
    reply = "red cube: (1.2, 7.5, 0.4)\nyes"
    monkeypatch.setattr(decoding, "generate_shared", lambda _, prompts, room, **__: rooms.append(room) or [reply])
    assert [topofuse.load(run, "cpu").ask(noise(1), "Is it?", max_new_tokens=2) for run in later] == ["yes", "yes"]
    assert min(rooms) > 100


def test_steering_reads_a_cogmap_models_answer_behind_its_map(smolvlm, scenes, monkeypatch):
    model = load(smolvlm)
    model.spec.writes_map = True
    monkeypatch.setattr(decoding, "generate", lambda *_: ["red cube: (1.2, 7.5, 0.4)\nno"])
    question = read_questions(scenes, "train")[0]
    sample = scene_sample(model.backbone, question.clip, Pooling("mask", 0.1, None), question.text)
    _, margin = steering.pushed_pass(model, sample, 0, torch.zeros(1, model.backbone.width), [2])

    trained_on = scene_sample(
        model.backbone, question.clip, Pooling("mask", 0.1, None), question.text, "red cube: (1.2, 7.5, 0.4)\n"
    )
    _, closing = answer_frame(model.backbone)
    encode = partial(model.backbone.tokenizer.encode, add_special_tokens=False)
    after_map = logits(model, trained_on)[-len(encode(closing))]
    yes, no = ([*{encode(word)[0], encode(word.capitalize())[0]}] for word in ("yes", "no"))
    assert margin.item() == pytest.approx((after_map[yes].logsumexp(0) - after_map[no].logsumexp(0)).item(), abs=1e-4)
