"""Imported scans in the probe, the trainers and the evaluation: names that repeat, labels, controls and tokens."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.spatial.distance import pdist
from scipy.stats import rankdata

import probe
import render_scenes
import scan_files
from helpers import conversation, load, log, rows, script, write_rows
from topofuse.common.errors import UserError
from topofuse.data.scenes import by_clip, read_questions
from topofuse.model import checkpoint
from topofuse.reports import probe_pages, probe_plots, stats
from topofuse.topology import activations, controls, pooling, steering
from topofuse.topology.basis import fit_basis, remove_basis
from topofuse.topology.pooling import Pooling
from topofuse.topology.probes import GroundTruth

NAMES = ["office chair", "office chair", "dining table", "floor lamp", "sofa"]
QUICK = dict(threshold=0.1, show=[], rank_sweep=[])


def read(folder, name="report.json"):
    return json.loads((folder / name).read_text())


def furnished(number):
    solids = None
    rng = np.random.default_rng(number)
    while solids is None:
        solids = render_scenes.place_objects(rng, len(NAMES), "random")
    cubes = [scan_files.cube(name, *s.world_position[:2], s.size) for name, s in zip(NAMES, solids, strict=True)]
    return scan_files.film(cubes, frames=2, width=96, height=96)


def imported(folder, scans, *flags):
    return scan_files.run_import("plain", scan_files.write_plain(folder, *scans), folder / "data", *flags)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Twelve rooms in six places, as lines of the plain layout with absolute paths."""
    root = tmp_path_factory.mktemp("scans")
    lines = []
    for number in range(12):
        line = scan_files.plain_scan(furnished(number), root / str(number), f"room{number}")
        for frame in line["frames"]:
            frame.update({key: str(root / str(number) / frame[key]) for key in ("image", "mask", "depth")})
        lines.append(line | {"group": f"place{number // 2}"})
    return lines


@pytest.fixture(scope="module")
def rooms(scans, tmp_path_factory):
    return imported(tmp_path_factory.mktemp("rooms"), scans, "--val-share", "0.34")


@pytest.fixture(scope="module")
def unlabelled(scans, tmp_path_factory):
    """The same rooms as a depth camera gives them: no masks and no objects."""
    bare = [scan | {"objects": [], "frames": [frame | {"mask": None} for frame in scan["frames"]]} for scan in scans]
    return imported(tmp_path_factory.mktemp("unlabelled"), bare[:8], "--val-share", "0.5")


@pytest.fixture(scope="module")
def probed_rooms(smolvlm, rooms, tmp_path_factory):
    return script("probe layers", model=smolvlm, data=rooms, out=tmp_path_factory.mktemp("probe"), **QUICK)


# --- The probe is true of any scene ---


def test_identity_is_the_category_and_chance_comes_from_the_data(probed_rooms, rooms):
    report = read(probed_rooms)
    metrics = report["summary"]["all"]["spatial"]
    assert {"category_knn", "partial_rsa", "image_ratio", "depth_gain_r2", "height_r2"} <= metrics.keys()
    assert not {"color_knn", "shape_knn", "size_r2", "world_r2"} & metrics.keys()
    assert report["flags"]["basis"] == "adjusted" and report["basis_rank"] == len(set(NAMES)) - 1

    valid = torch.stack([load_file(path)["valid"] for path in (probed_rooms / "activations").iterdir()])  # (C, n)
    assert report["chance"] == {"category_knn": pytest.approx(float(valid[:, :2].sum() / valid.sum()))}


def test_intervals_resample_places_in_new_and_stored_probes(probed_rooms, rooms, smolvlm, tmp_path, capsys):
    report = read(probed_rooms)
    assert (report["scenes"]["all"], report["places"]["all"]) == (12, 6)
    assert report["proposes_middle"] and "the middle layers" in (probed_rooms / "index.html").read_text()
    by_scene = load_file(probed_rooms / "scores.safetensors")["spatial/rsa"].numpy()[report["loss_layers"]]
    expected = stats.estimate(by_scene.reshape(-1, 6, 2, 2).sum(2))
    assert report["summary"]["all"]["spatial"]["rsa"] == pytest.approx(expected)

    # A stored report lists no places. Its --data does, and without that no interval can be trusted.
    del report["scene_places"]
    manifest = read(probed_rooms, "probe.json")
    for name, data, interval in (("here", rooms, expected), ("moved", "gone", expected | {"low": None, "high": None})):
        old, twin = (shutil.copytree(probed_rooms, tmp_path / name / each) for each in ("old", "twin"))
        for folder in (old, twin):
            (folder / "report.json").write_text(json.dumps(report))
            (folder / "probe.json").write_text(
                json.dumps(manifest | {"flags": manifest["flags"] | {"data": str(data)}})
            )
        out = script(f"probe compare {old} {twin}", split="all", out=tmp_path / name / "out")
        assert read(out, "results.json")["arms"]["old"]["summary"]["rsa"] == pytest.approx(interval)
        assert f"old probes {smolvlm.name}" in capsys.readouterr().out


@pytest.mark.parametrize("pool", ["mask", "names"])
def test_walls_floors_and_ceilings_are_no_objects(smolvlm, rooms, probed_rooms, pool):
    backbone = checkpoint.find(smolvlm).backbone
    furniture = read_questions(rooms, "train")[0].clip
    clip = replace(furniture, names=("Wall 2", "picture", "ceiling", "floor lamp", "shower floor"))
    assert clip.has_structure and not furniture.has_structure

    sample = pooling.scene_sample(backbone, clip, Pooling(pool, 0.02, None))
    torch.testing.assert_close(sample.objects.coords, torch.tensor(clip.coords)[[1, 3]])
    assert sample.objects.valid.all() and "ceiling" not in backbone.tokenizer.decode(sample.ids)
    assert not activations.read_objects(probed_rooms, clip).valid[[0, 2, 4]].any()
    assert steering.steering_question(clip, "right", 1, 3).startswith("Is the framed picture ")


@pytest.mark.slow
def test_an_older_probe_with_walls_ends_as_it_did_or_is_refused(smolvlm, rooms, tmp_path, monkeypatch):
    data = shutil.copytree(rooms, tmp_path / "data")
    for path in (data / "train.jsonl", data / "val.jsonl"):
        write_rows(path, [row | {"object_names": [*NAMES[:-1], "wall"]} for row in rows(path)])
    with monkeypatch.context() as older:
        older.setattr("topofuse.data.scenes.STRUCTURE", set())
        older.setattr("topofuse.common.files.__version__", "0.4.1")
        out = script("probe layers", model=smolvlm, data=data, out=tmp_path / "probe", **QUICK)
        steered = script("probe steer", model=smolvlm, data=data, probe=out, scenes=2, out=tmp_path / "steer")
    before = read(out), read(steered, "results.json")
    assert (read(script("probe layers", out=out)), read(script("probe steer", out=steered), "results.json")) == before
    again = script("probe layers", data=data, activations=out, out=tmp_path / "again", **QUICK)
    assert read(again)["basis_rank"] == read(out)["basis_rank"] - 1

    trials = rows(
        script("probe steer", model=smolvlm, data=data, probe=out, scenes=2, out=again / "s") / "trials.jsonl"
    )
    assert trials and not any("wall" in trial["question"] for trial in trials)
    write_rows(steered / "trials.jsonl", rows(steered / "trials.jsonl")[:1])
    with pytest.raises(UserError, match="remaining trials would now be made otherwise"):
        script("probe steer", out=steered)
    next((out / "activations").iterdir()).unlink()
    with pytest.raises(UserError, match=r"release 0\.4\.1 began it, and walls"):
        script("probe layers", out=out)


def test_the_clips_of_one_place_share_a_fold(rooms):
    clips = list(by_clip(read_questions(rooms, "all")))
    folds = {(clip.place, fold) for clip, fold in zip(clips, probe.deal_folds(clips, 0).tolist(), strict=True)}
    assert len(folds) == 6 and sorted(fold for _, fold in folds) == [-1, -1, 0, 1, 2, 3]


@pytest.mark.draws
def test_a_single_room_gets_what_needs_no_fitting_and_a_map_with_names(smolvlm, scans, tmp_path, monkeypatch):
    drawn = []
    draw = probe_plots.scene_maps
    monkeypatch.setattr(probe_plots, "scene_maps", lambda *given: drawn.append(given[1]) or draw(*given))
    data = imported(tmp_path, scans[:1])
    report = read(script("probe layers", model=smolvlm, data=data, threshold=0.02, out=tmp_path / "probe"))
    summary = report["summary"]["all"]["spatial"]
    assert all(summary[name]["value"] is not None for name in ("ratio", "rsa", "image_ratio", "partial_rsa"))
    assert summary["position_r2"]["value"] is None and report["basis_rank"] == 0
    assert drawn == [NAMES]


def test_without_a_ratio_there_is_no_finding_and_no_band(smolvlm, scans, tmp_path, capsys):
    two = [scan | {"objects": scan["objects"][:2]} for scan in scans[:3]]
    data = imported(tmp_path, [scan | {"frames": [f | {"mask": None} for f in scan["frames"]]} for scan in two])
    out = script("probe layers", model=smolvlm, data=data, out=tmp_path / "probe", **QUICK)
    said = capsys.readouterr().out
    assert "No Dirichlet ratio could be measured" in said and "No band" in said and "hold no map" not in said
    assert read(out)["lora_layers"] is read(out)["loss_layers"] is None
    with pytest.raises(UserError, match="give --lora-layers"):
        script("train_dirichlet", model=smolvlm, data=data, probe=out, out=tmp_path / "run")
    assert probe.propose_band(np.ones(12)) == ([*range(9)], [*range(2, 7)])  # A map at chance still gets one.


def test_a_name_that_repeats_stands_for_no_object(smolvlm, rooms):
    backbone = checkpoint.find(smolvlm).backbone
    clip = read_questions(rooms, "train")[0].clip
    sample = pooling.scene_sample(backbone, clip, Pooling("names", 0.3, None))
    assert sample.objects.valid.tolist() == [False, False, True, True, True]
    assert backbone.tokenizer.decode(sample.ids).count("office chair") == 1
    for name, weights in zip(NAMES[2:], sample.objects.weights[2:], strict=True):
        assert backbone.tokenizer.decode(sample.ids[: weights.argmax() + 1]).endswith(name)


def test_of_more_objects_than_the_kernel_takes_those_in_view_are_kept(smolvlm, scans, tmp_path):
    unseen = [{"name": "cup", "centre": [0, 0, -90], "size": [1, 1, 1]}] * 100
    crowded = scans[0] | {"objects": unseen + scans[0]["objects"]}
    crowded["frames"] = [frame | {"mask": None} for frame in crowded["frames"]]
    clip = read_questions(imported(tmp_path, [crowded]), "train")[0].clip
    objects = pooling.pooled_objects(checkpoint.find(smolvlm).backbone, clip, Pooling("mask", 0.02, None))
    assert len(objects.valid) == 64 and objects.index[objects.valid].tolist() == [*range(100, 105)]


def test_the_adjusted_basis_removes_what_an_object_is_and_keeps_where_it_is():
    """Each category has its usual place, as furniture does."""
    torch.manual_seed(0)
    category = torch.arange(600) % 4
    position = 2 * torch.eye(4)[category, :3] + 0.5 * torch.randn(600, 3)
    directions = torch.linalg.qr(torch.randn(32, 7)).Q.T  # four for the categories, and three for position
    vectors = directions[category] + position @ directions[4:] + 0.01 * torch.randn(600, 32)

    def left_of(rows, method):
        basis = fit_basis(vectors, [category], position, method, None)
        return float(remove_basis(rows, basis).square().sum() / rows.square().sum())

    identity = directions[:4] - directions[:4].mean(0)
    assert left_of(identity, "adjusted") < 0.001 and left_of(directions[4:], "adjusted") > 0.999
    assert left_of(directions[4:], "prototypes") < 0.5


# --- The controls ---


def photographed(scenes=60, objects=8):
    """Points in front of a camera, with where each lies in the picture."""
    torch.manual_seed(1)
    image = torch.rand(scenes, objects, 2)
    depth = 1 + 4 * torch.rand(scenes, objects, 1)
    coords = torch.cat([(image - 0.5) * depth * 2, depth], 2)
    cues = controls.Controls(image, torch.zeros_like(depth), torch.ones_like(depth), depth)
    return coords, cues, torch.ones(scenes, objects, dtype=torch.bool)


def as_vectors(points):
    """Vectors whose cosines fall with the distance between these points."""
    centred = points - points.mean((0, 1))
    return torch.cat([centred / 30, torch.ones_like(points[..., :1])], 2).double()


def estimates(tallies):
    return {name: stats.estimate(tally.numpy()) for name, tally in tallies.items()}


def test_partial_rsa_equals_its_definition():
    coords, cues, valid = photographed(scenes=1)
    z = torch.randn(1, 8, 10)
    ranks = [rankdata(-d) for d in (pdist(z[0], "cosine"), pdist(coords[0]), pdist(cues.image[0]))]
    r = np.corrcoef(ranks)
    expected = (r[0, 1] - r[0, 2] * r[1, 2]) / np.sqrt((1 - r[0, 2] ** 2) * (1 - r[1, 2] ** 2))
    assert float(controls.partial_rsa(z, coords, valid, cues)) == pytest.approx(expected, abs=1e-5)


def test_the_controls_tell_a_3d_map_from_a_flat_picture():
    coords, cues, valid = photographed()
    truth = GroundTruth(valid, {}, coords, coords[..., :2], coords[..., 2:], torch.zeros(60).long(), rendered=False)
    fit = valid & (torch.arange(60) < 40)[:, None]

    def scored(points):
        z = as_vectors(points) + 1e-4 * torch.randn(*points.shape[:2], points.shape[2] + 1)
        tallies = controls.map_controls(z.float(), coords, valid, cues, None)
        return estimates(tallies | controls.depth_probe(z, truth, cues, fit, valid & ~fit))

    flat = scored(cues.image)
    assert flat["image_rsa"]["value"] > 0.95 and abs(flat["partial_rsa"]["value"]) < 0.1
    assert flat["depth_gain_r2"]["value"] < 0.02
    solid = scored(coords)
    assert solid["partial_rsa"]["low"] > 0.9 and solid["depth_gain_r2"]["low"] > 0.8


def test_the_controls_tell_this_room_from_the_average_one():
    usual, cues, valid = photographed(scenes=1, objects=30)
    own, other = usual + 0.4 * torch.randn(2, 80, 30, 3)
    cues = controls.Controls(*(cue.expand(80, -1, -1) for cue in (cues.image, cues.time, cues.area, cues.depth)), other)

    def scored(points):
        return estimates(controls.map_controls(as_vectors(points).float(), own, valid.expand(80, -1), cues, None))

    average = scored(usual.expand(80, -1, -1))
    assert average["partial_rsa"]["value"] > 0.6 and abs(average["own_room_rsa"]["value"]) < 0.03
    assert scored(own)["own_room_rsa"]["low"] > 0.2


@pytest.mark.parametrize("lowest, verdict", [(0.1, "a clear map"), (-0.1, "cannot be told from a flat picture")])
def test_the_reports_first_sentence_heeds_the_control(probed_rooms, tmp_path, capsys, lowest, verdict):
    report = read(probed_rooms)
    for name, low, high in (("ratio", 0.6, 0.8), ("rsa", 0.3, 0.5), ("partial_rsa", lowest, 0.3)):
        report["summary"]["all"]["spatial"][name] = {"value": (low + high) / 2, "low": low, "high": high}
    probe_pages.layers_page(tmp_path, report, {})
    assert verdict in capsys.readouterr().out.split(". ")[0]


def test_rendered_scenes_get_the_controls_too(probed):
    summary = read(probed)["summary"]["all"]["raw"]
    assert all(summary[name]["value"] is not None for name in controls.FLAT_METRICS)


# --- Tokens ---


def test_a_token_is_at_the_median_point_of_its_pixels(smolvlm, unlabelled):
    clip = read_questions(unlabelled, "train")[0].clip
    sample = pooling.scene_sample(checkpoint.find(smolvlm).backbone, clip, Pooling("tokens", 0.3, None))
    filmed = furnished(int(clip.scene_id.removeprefix("room")))
    tokens = sample.objects.weights[:, sample.visual].argmax(1).tolist()
    assert len(set(tokens)) == 64 and sum(token < 64 for token in tokens) == 32  # spread over the two frames

    for token, found in zip(tokens, sample.objects.coords, strict=True):
        frame, row, column = np.unravel_index(token, (2, 8, 8))
        y, x = np.mgrid[12 * row : 12 * row + 12, 12 * column : 12 * column + 12].reshape(2, -1)
        depth = filmed.depths[frame][y, x] / 1000
        assert (depth > 0).mean() >= 0.5
        rays = np.linalg.inv(filmed.intrinsics) @ [x + 0.5, y + 0.5, np.ones(144)]
        points = (np.linalg.inv(filmed.cameras[frame]) @ [*rays * depth, np.ones(144)])[:3, depth > 0]
        assert np.allclose(found, np.quantile(points, 0.5, axis=1, method="lower"), atol=1e-3)


@pytest.mark.draws
@pytest.mark.slow
def test_scans_with_no_labels_are_probed_and_shaped_on_tokens(smolvlm, unlabelled, tmp_path):
    flags = dict(model=smolvlm, data=unlabelled, pool="tokens")
    report = read(script("probe layers", out=tmp_path / "probe", **flags | QUICK))
    summary = report["summary"]["val"]["spatial"]
    assert report["basis_rank"] == 0 and all(summary[name]["value"] is not None for name in controls.ROOM_METRICS)

    flags |= dict(probe=tmp_path / "probe", steps=8, batch_size=4, micro_batch=4, lr=1e-2, warmup=0, workers=0)
    run = script("train_dirichlet", out=tmp_path / "run", eval_every=8, **flags)
    assert all(row["cross_entropy"] == 0 and row["scenes_counted"] == 4 for row in log(run))
    before, after = rows(run / "validation.jsonl")
    assert after["ratio"] < 0.9 * before["ratio"] and after["accuracy"] is None
    assert load(run).adapters.loaded
    with pytest.raises(UserError, match="nothing to train on"):
        script("train_dirichlet", out=tmp_path / "plain", baseline="plain", **flags)


def test_tokens_need_depth(smolvlm, data, tmp_path):
    with pytest.raises(UserError, match="needs depth"):
        script("probe layers", model=smolvlm, data=data, pool="tokens", out=tmp_path)


# --- Questions of every kind ---


def test_both_trainers_take_scans_and_validation_scores_every_kind(smolvlm, dinov2, rooms, probed_rooms, tmp_path):
    flags = dict(data=rooms, steps=2, batch_size=2, warmup=0, workers=0)
    fused = script("train_fusion", model=smolvlm, geometry=dinov2, merger_width=8, out=tmp_path / "fused", **flags)
    run = script("train_dirichlet", model=fused, probe=probed_rooms, out=tmp_path / "both", **flags)
    kinds = rows(run / "validation.jsonl")[-1]["kinds"]
    assert kinds.keys() == {row["kind"] for row in rows(rooms / "val.jsonl")} >= {"count", "size", "distance"}
    assert kinds["count"]["blind_floor"] == 100  # Every room has two office chairs.


def test_a_users_own_kinds_are_scored_beside_a_blind_floor(rooms, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "data")
    own = [
        ("material", "What is the sofa made of?", "Dark leather", "dark leather.", 100),
        ("weight", "How many kilograms does it weigh?", 40, "About 44", 90),  # 10% off passes nine of ten tolerances
        ("state", "Is the lamp on or off?", "off", "It is on, not off", 0),
    ]
    for split in ("train", "val"):
        clip = rows(rooms / f"{split}.jsonl")[0] | {"options": None}
        questions = [clip | dict(id=split + kind, kind=kind, question=text, answer=a) for kind, text, a, _, _ in own]
        questions[2]["options"] = ["on", "off"]
        questions[1]["answer"] = 400 if split == "train" else 40
        write_rows(data / f"{split}.jsonl", questions)
    replies = write_rows(tmp_path / "replies.jsonl", [dict(id="val" + row[0], prediction=row[3]) for row in own])
    out = script("evaluate score", benchmark="synspat", data=data, predictions=replies, out=tmp_path / "scored")
    tasks = read(out, "results.json")["tasks"]
    assert {kind: task["score"] for kind, task in tasks.items()} == pytest.approx({row[0]: row[4] for row in own})
    assert {kind: task["blind_floor"] for kind, task in tasks.items()} == {"material": 100, "weight": 0, "state": 100}


@pytest.mark.slow
def test_the_dry_run_counts_the_rows_that_show_vsibench_s_rooms(smolvlm, scans, tmp_path, capsys):
    data = imported(tmp_path, [scans[0] | {"id": "scene0025_02"}], "--allow-vsibench")
    for name in ("scene0025_00", "scene0000_00"):
        shutil.copytree(data / "scenes/scene0025_02/t0/frames", tmp_path / name)
    talks = [conversation("<video>Where?", "Here.", video=name) for name in ("scene0025_00", "scene0000_00")]
    sources = [data, write_rows(tmp_path / "talks.jsonl", talks)]
    out = script("train_fusion", model=smolvlm, data=sources, dry_run=True, workers=0, out=tmp_path / "run")
    leaks = read(out / "dry-run")["vsibench"]
    assert (leaks["rows"], leaks["rooms"]) == (len(rows(data / "train.jsonl")) + 1, 1)
    assert f"{leaks['rows']} are left out" in capsys.readouterr().out and read(out / "dry-run")["total"]["rows"] == 1
