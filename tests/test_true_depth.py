"""--geometry depth, --distill and the other-scene control, against the ray caster and float64 maths."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import pearsonr

import topofuse
import train_fusion
from helpers import conversation, first_gradient, in_new_process, load, log, noise, rows, script, tensors, write_rows
from topofuse.common.errors import UserError
from topofuse.data import conversations
from topofuse.data.conversations import FrameSampling, Part
from topofuse.data.scenes import by_clip, read_questions
from topofuse.geometry import Depth, find_encoder
from topofuse.media.images import POINTS
from topofuse.model import checkpoint
from topofuse.model.inputs import about_clip, views_of
from topofuse.model.spec import Preprocessing
from topofuse.training.data import ConversationLoader

SHORT = dict(steps=2, batch_size=4, lr=1e-2, warmup=0, lora=True, lora_dropout=0, workers=0)
SAMPLING = FrameSampling(None, 1, 1.0)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    out = tmp_path_factory.mktemp("true-depth") / "data"
    return script(
        "render_scenes", out=out, scenes=6, frames=2, size=112, trajectories=1, questions=2, depth=True, workers=1
    )


@pytest.fixture(scope="module")
def fused(smolvlm, scenes, tmp_path_factory):
    flags = dict(model=smolvlm, data=scenes, geometry="depth", merger_width=16, **SHORT)
    return script("train_fusion", out=tmp_path_factory.mktemp("fused"), **flags), flags


def first_clip(folder):
    return next(iter(by_clip(read_questions(folder, "all"))))


def encode(frames, patches):
    encoder = find_encoder("depth")
    encoder.load(torch.device("cpu"), torch.float32, 23)
    return encoder(frames, patches, [0, 23])


# --- The encoder ---


@pytest.mark.parametrize("family, resize", [("smolvlm", None), ("qwen35", "crop:100"), ("onevision", None)])
def test_points_lie_on_the_floor_and_the_objects_in_the_first_cameras_axes(models, scenes, family, resize):
    backbone = checkpoint.find(models[family], Preprocessing(resize)).backbone
    clip = first_clip(scenes)
    to_world = np.linalg.inv(clip.first_camera()[1])
    solids = json.loads(clip.scene_file.read_text())["objects"]
    masks = backbone.view(clip.masks(None), video=False, masks=True)
    for view, mask in zip(views_of(backbone, clip.frames(None), with_depth=True), masks, strict=True):
        world = view.info[POINTS] @ to_world[:3, :3].T + to_world[:3, 3]
        labels = np.asarray(mask.resize((256, 256), Image.Resampling.NEAREST))
        assert np.nanmax(np.abs(world[labels == 0, 2])) < 0.01
        assert labels.any()
        for number, solid in enumerate(solids, 1):
            assert (np.abs(world[labels == number] - solid["world_position"]) < solid["size"] + 0.01).all()


def test_a_patch_is_the_sines_and_cosines_of_its_median_point_or_a_flag():
    (frame,) = noise(1)
    frame.info[POINTS] = np.full((256, 256, 3), [1.25, -3.0, 7.5], np.float32)
    frame.info[POINTS][:20, :128] = 50  # a sliver of background
    frame.info[POINTS][:128, 160:] = np.nan  # most of the top right patch
    frame.info[POINTS][128:, :30] = np.nan  # a little of the bottom left one
    first, last = encode([frame], (2, 2))
    angles = 2 * np.pi * np.divide.outer([1.25, -3.0, 7.5], Depth.wavelengths).ravel()
    present = np.concatenate([np.sin(angles), np.cos(angles), [0]])
    np.testing.assert_allclose(first[0], [present, np.eye(49)[-1], present, present], atol=1e-4)
    assert torch.equal(first, last)


def test_a_folder_called_depth_is_an_encoder_only_if_it_holds_one(dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "depth").mkdir()
    assert isinstance(find_encoder("depth"), Depth)
    shutil.copytree(dinov2, "depth", dirs_exist_ok=True)
    assert type(find_encoder("depth")).__name__ == "Dinov2"


# --- A model that is fused with it ---


def test_its_answers_follow_the_depth_even_through_the_cache(fused, scenes, tmp_path):
    clip = first_clip(shutil.copytree(scenes, tmp_path / "data"))
    model = topofuse.load(fused[0], "cpu", cache_dir=tmp_path / "cache")
    before = model.logits(clip.folder, "Where?")
    torch.testing.assert_close(model.logits(sorted(clip.folder.iterdir()), "Where?"), before)
    for path in clip.folder.parent.glob("depth/*.png"):
        Image.fromarray(np.asarray(Image.open(path)) // 2).save(path)
    after = model.logits(clip.folder, "Where?")
    assert (after - before).abs().max() > 1e-4
    torch.testing.assert_close(after, topofuse.load(fused[0], "cpu").logits(clip.folder, "Where?"))


def test_workers_and_the_plain_path_give_the_same_run(fused, tmp_path):
    run, flags = fused
    for name, changes in {"workers": dict(workers=1), "plain": dict(no_frozen_cache=True)}.items():
        torch.testing.assert_close(
            tensors(script("train_fusion", out=tmp_path / name, **flags | changes)), tensors(run)
        )


@pytest.mark.slow
def test_the_other_scripts_take_it(fused, scenes, tmp_path):
    flags = dict(model=fused[0], data=scenes)
    shaping = dict(no_basis=True, threshold=0.1, lora_layers="3-4", steps=2, eval_every=2, workers=0, **flags)
    cached = script("train_dirichlet", out=tmp_path / "a", **shaping)
    plain = script("train_dirichlet", out=tmp_path / "b", no_frozen_cache=True, **shaping)
    assert log(cached)[-1]["loss"] == pytest.approx(log(plain)[-1]["loss"], rel=1e-4)
    assert "It needs depth" in (cached / "final/README.md").read_text()

    ratios = []
    for control in (None, "other"):
        out = script(
            "probe layers",
            threshold=0.1,
            rank_sweep=[1],
            geometry_control=control,
            out=tmp_path / f"p{control}",
            **flags,
        )
        ratios.append(json.loads((out / "report.json").read_text())["summary"]["all"]["raw"]["ratio"]["value"])
        out = script(
            "evaluate run",
            benchmark="synspat",
            split="all",
            geometry_control=control,
            max_new_tokens=2,
            workers=0,
            out=tmp_path / f"e{control}",
            **flags,
        )
        assert len(rows(out / "predictions.jsonl")) == 12
    assert ratios[0] != ratios[1]


def test_it_says_when_there_is_no_depth(fused, scenes, data, tmp_path):
    run, flags = fused
    without = dict(model=run, data=data, out=tmp_path / "out")
    for command, own in {
        "train_fusion": flags,
        "train_dirichlet": dict(no_basis=True, lora_layers="3-4"),
        "probe layers": {},
        "evaluate run": dict(benchmark="synspat"),
    }.items():
        with pytest.raises(UserError, match=r"needs depth, and .* has none"):
            script(command, **own | without)
    model = topofuse.load(run, "cpu")
    with pytest.raises(UserError, match="needs depth, and this media has none"):
        model.ask(noise(1), "Where?")
    with pytest.raises(UserError, match="different scenes"):
        model.ask(sorted(scenes.glob("scenes/*/t0/frames/000.png"))[:2], "Where?")


def test_a_clip_without_depth_is_skipped_by_its_id(fused, scenes, tmp_path):
    clip = first_clip(shutil.copytree(scenes, tmp_path / "data"))
    shutil.rmtree(clip.folder.parent / "depth")
    flags = fused[1] | dict(data=tmp_path / "data", steps=1, batch_size=10)
    (step,) = log(script("train_fusion", out=tmp_path / "run", **flags))
    assert len(step["skipped"]) == 2 and all("needs depth" in why for why in step["skipped"].values())
    script("train_fusion", out=tmp_path / "dry", dry_run=True, **flags)
    report = json.loads((tmp_path / "dry/dry-run/report.json").read_text())
    assert {problem["id"] for problem in report["problems"]} == step["skipped"].keys()
    assert report["memory"]["peak_gb"] > 0


def test_other_depth_is_answered_anew(fused, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    flags = dict(model=fused[0], benchmark="synspat", data=data, max_new_tokens=2, workers=0, out=tmp_path / "eval")
    path = script("evaluate run", **flags) / "predictions.jsonl"
    write_rows(path, [row | {"prediction": "stale"} for row in rows(path)])
    script("evaluate run", **flags)
    assert {row["prediction"] for row in rows(path)} == {"stale"}
    for depth in data.glob("scenes/*/t0/depth/*.png"):
        Image.fromarray(np.asarray(Image.open(depth)) // 2).save(depth)
    script("evaluate run", **flags)
    assert "stale" not in {row["prediction"] for row in rows(path)}


# --- The control ---


def test_the_control_shows_the_encoder_one_other_scene(smolvlm, scenes):
    spec = checkpoint.find(smolvlm)
    read = conversations.read([Part(scenes, scenes, Fraction(1))], 0)
    own = {row.clip: ConversationLoader(spec, SAMPLING, read, 0, with_depth=True)(row) for row in read}
    spec.geometry_control = "other"
    load_row = ConversationLoader(spec, SAMPLING, read, 0, with_depth=True)
    shown = {}
    for row in read + read[::-1]:
        sample = load_row(row)
        (other,) = [clip for clip in own if own[clip].geometry_pixels == sample.geometry_pixels]
        assert other != row.clip and shown.setdefault(row.clip, other) == other
        assert sample.pixels == own[row.clip].pixels


def test_rows_that_share_a_file_are_not_other_scenes(smolvlm, tmp_path):
    spec = checkpoint.find(smolvlm)
    spec.geometry_control = "other"
    for name, image in zip("abc", noise(3), strict=True):
        image.save(tmp_path / f"{name}.png")
    shown = [["a.png"], ["a.png", "b.png"], ["c.png"], [], ["missing.png"]]
    path = write_rows(tmp_path / "rows.jsonl", [conversation("Q", "A", images=names) for names in shown])
    read = conversations.read([Part(path, tmp_path, Fraction(1))], 0)
    for seed in range(4):
        assert (
            ConversationLoader(spec, SAMPLING, read, seed)(read[0]).geometry_frames[0].tobytes()
            == noise(3)[2].tobytes()
        )
    with pytest.raises(UserError, match="two scenes or more"):
        ConversationLoader(spec, SAMPLING, read[:2], 0)


def test_the_control_trains_the_same_parameters_on_other_features(fused, scenes, tmp_path):
    run, flags = fused
    control = script("train_fusion", out=tmp_path / "run", geometry_control="other", **flags)
    assert {name: value.shape for name, value in tensors(control).items()} == {
        name: value.shape for name, value in tensors(run).items()
    }
    assert log(control)[0]["loss"] == log(run)[0]["loss"]  # the mergers start at zero
    assert log(control)[0]["grad_norm"] != log(run)[0]["grad_norm"]


# --- Distillation ---


def by_definition(student, teacher):
    def cosines(tokens):
        unit = tokens.double().numpy() / np.linalg.norm(tokens.double().numpy(), axis=1, keepdims=True)
        return [np.delete(row, index) for index, row in enumerate(unit @ unit.T)]

    return 1 - np.mean([pearsonr(*pair).statistic for pair in zip(cosines(student), cosines(teacher), strict=True)])


def test_the_term_is_one_less_the_mean_correlation_without_the_diagonal():
    torch.manual_seed(0)
    student = torch.randn(700, 12) + 1
    teacher = student[:, :5] + torch.randn(700, 5)
    few = (student[:40], teacher[:40])
    assert train_fusion.disagreement(*few, seed=0) == pytest.approx(by_definition(*few), abs=1e-5)
    assert train_fusion.disagreement(student, 3 * student, seed=0) == pytest.approx(0, abs=1e-5)
    drawn = [float(train_fusion.disagreement(student, teacher, seed)) for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2] and drawn[0] == pytest.approx(by_definition(student, teacher), abs=0.01)


def test_a_teacher_that_tells_no_tokens_apart_gives_no_gradient():
    student = torch.randn(9, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    train_fusion.disagreement(student, torch.ones(9, 3), seed=0).backward()
    assert student.grad.abs().max() < 1e-3


@pytest.mark.parametrize("teacher", ["depth", "dinov2", "vggt"])
def test_the_logged_term_compares_the_decoders_tokens_with_the_encoders(smolvlm, scenes, tmp_path, request, teacher):
    geometry = "depth" if teacher == "depth" else request.getfixturevalue(teacher)
    flags = SHORT | dict(model=smolvlm, data=scenes, geometry=geometry, distill=0.5, steps=1, batch_size=1)
    (step,) = log(script("train_fusion", out=tmp_path, **flags))
    (clip,) = [question.clip for question in read_questions(scenes, "train") if question.id in step["samples"]]

    model = topofuse.load(smolvlm, "cpu")
    student = model.visual_states(clip.folder, [3])[3]  # of six layers
    _, down, across, _ = student.shape
    encoder = find_encoder(str(geometry))
    encoder.load(torch.device("cpu"), torch.float32, encoder.depth - 1)
    views = views_of(model.vlm.backbone, clip.frames(None), with_depth=True)
    (patches,) = encoder(views, (2 * down, 2 * across), [encoder.depth - 1])
    pooled = patches[:, encoder.skip :].reshape(2, down, 2, across, 2, -1).mean((2, 4))
    assert step["distill"] == pytest.approx(by_definition(student.flatten(0, 2), pooled.flatten(0, 2)), abs=1e-3)
    assert step["loss"] == pytest.approx(step["cross_entropy"] + 0.5 * step["distill"])


@pytest.mark.slow
def test_it_leaves_a_stock_model_that_needs_no_depth(smolvlm, scenes, tmp_path):
    flags = SHORT | dict(model=smolvlm, data=scenes, geometry="depth", distill=5, steps=6, batch_size=10, merge=True)
    run = script("train_fusion", out=tmp_path, **flags)
    assert log(run)[-1]["distill"] < log(run)[0]["distill"] - 0.05
    assert not (run / "final/fusion.safetensors").exists() and (run / "merged/config.json").exists()
    model = load(run)
    assert (
        model.fusion is None
        and model(model.collate([about_clip(model.backbone, noise(1), "Q", "A")]))[0].isfinite().all()
    )


@pytest.fixture
def mixed(smolvlm, scenes, dinov2, tmp_path):
    """One step of distillation over scenes and rows of text alone."""
    text = write_rows(tmp_path / "text.jsonl", [conversation("Two and two?", 4)] * 2)
    flags = dict(model=smolvlm, data=[scenes, text], geometry=dinov2, distill=2, lora_layers="2-4", save_every=1)
    return SHORT | flags | dict(steps=1, batch_size=12)


def test_its_gradient_does_not_depend_on_how_the_batch_is_run(mixed, tmp_path):
    plain = first_gradient(script("train_fusion", out=tmp_path / "plain", no_frozen_cache=True, **mixed))
    fast = script("train_fusion", out=tmp_path / "fast", **mixed | dict(pack=True, micro_batch=3, workers=1))
    torch.testing.assert_close(first_gradient(fast), plain, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_nor_on_the_ranks(mixed, tmp_path):
    in_new_process([("train_fusion", mixed | {"out": tmp_path / "two"})], ranks=2)
    plain = first_gradient(script("train_fusion", out=tmp_path / "plain", **mixed))
    torch.testing.assert_close(first_gradient(tmp_path / "two"), plain, atol=1e-5, rtol=1e-3)


def test_the_dry_run_plans_for_a_teacher(fused, tmp_path, capsys):
    script("train_fusion", out=tmp_path, dry_run=True, distill=0.5, **fused[1])
    assert "Estimated peak memory" in capsys.readouterr().out


def test_distillation_that_could_do_nothing_is_refused(fused, tmp_path):
    run, flags = fused
    flags = flags | dict(distill=1, out=tmp_path / "run")
    with pytest.raises(UserError, match="is fused"):
        script("train_fusion", **flags | {"model": run})
    with pytest.raises(UserError, match="where nothing trains"):
        script("train_fusion", lora_layers="4-5", **flags)
    with pytest.raises(SystemExit):
        script("train_fusion", **flags | {"geometry": "none"})
