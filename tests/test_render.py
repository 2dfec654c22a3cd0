import dataclasses
import itertools
import json
import math
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import render_scenes
from helpers import contents, rows, script
from topofuse.common.errors import UserError
from topofuse.scans import raycast

SMALL = dict(scenes=20, frames=3, size=64, trajectories=2, questions=5, depth=True, counterfactuals=4)


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    return script("render_scenes", out=tmp_path_factory.mktemp("render"), workers=1, **SMALL)


def scene_of(root, row):
    return json.loads(((root / row["image_path"]).parent.parent / "scene.json").read_text())


def test_the_same_seed_gives_the_same_bytes_for_any_workers(rendered, tmp_path):
    assert contents(script("render_scenes", out=tmp_path / "a", workers=3, **SMALL)) == contents(rendered)
    other = script(
        "render_scenes", out=tmp_path / "b", workers=1, seed=1, **SMALL | {"scenes": 2, "counterfactuals": 0}
    )
    assert rows(other / "train.jsonl")[0]["object_coords"] != rows(rendered / "train.jsonl")[0]["object_coords"]


def test_an_interrupted_render_resumes_and_another_run_is_refused(rendered, tmp_path):
    out = shutil.copytree(rendered, tmp_path / "moved")
    scene = next((out / "scenes").iterdir())
    scene.rename(scene.with_name(".partial-1234"))
    (out / "val.jsonl").unlink()
    assert contents(script("render_scenes", out=out, workers=1, **SMALL)) == contents(rendered)
    with pytest.raises(UserError, match="--seed was 0, now 5"):
        script("render_scenes", out=out, seed=5, **SMALL)
    assert contents(out) == contents(rendered)


def test_splits_share_no_scene_and_answers_are_balanced(rendered):
    train, val = rows(rendered / "train.jsonl"), rows(rendered / "val.jsonl")
    assert (len(train), len(val)) == (180, 20)
    assert not {row["scene_id"] for row in train} & {row["scene_id"] for row in val}
    assert len({row["id"] for row in train + val}) == 200
    assert len({(row["image_path"], row["question"]) for row in train + val}) == 200
    for split in (train, val):
        first = Counter((r["kind"], r["answer"] == "yes" or f", {r['answer']} or" in r["question"]) for r in split)
        assert len(first) == 4 and set(first.values()) == {len(split) // 4}
    for relation in render_scenes.RELATIONS:
        answers = Counter(row["answer"] for row in train if f" {relation} " in row["question"])
        assert answers["yes"] == answers["no"] > 0


@pytest.mark.parametrize("share, held_out", [(None, 1), (0.4, 2), (0, 1), (1, 4)])
def test_the_share_of_validation_scenes(tmp_path, share, held_out):
    script(
        "render_scenes",
        out=tmp_path,
        scenes=5,
        frames=1,
        size=32,
        trajectories=1,
        questions=1,
        val_share=share,
        workers=1,
    )
    assert [len(rows(tmp_path / f"{split}.jsonl")) for split in ("train", "val")] == [5 - held_out, held_out]


def test_the_trajectory_does_not_predict_the_answer():
    for trajectory in range(4):
        assert 0.4 < np.mean([render_scenes.form_of(0, 4 * scene + trajectory)[1] for scene in range(300)]) < 0.6


def test_every_answer_follows_from_scene_json(rendered):
    for row in (row for name in ("train", "val", "counterfactuals") for row in rows(rendered / f"{name}.jsonl")):
        scene = scene_of(rendered, row)
        where = {thing["name"]: np.array(thing["world_position"]) for thing in scene["objects"]}
        assert row["object_names"] == list(where) and np.array_equal(row["object_coords"], list(where.values()))
        if any(name not in where for name in re.findall(r"\w+ (?:cube|sphere|cylinder)", row["question"])):
            assert (row["variant"], row["answer"]) == ("color_swap", "none")
            continue
        if row["kind"] == "relative_position":
            a, relation, b = re.fullmatch(r"Is the (\w+ \w+) (.+) the (\w+ \w+)\?", row["question"]).groups()
            fx, fy = scene["trajectories"][row["trajectory"]]["world_to_camera"][0][2][:2]
            dx, dy, _ = (where[a] - where[b]) / math.hypot(fx, fy)
            right, ahead = dx * fy - dy * fx, dx * fx + dy * fy
            margin = {"to the right of": right, "to the left of": -right, "behind": ahead, "in front of": -ahead}[
                relation
            ]
            assert row["answer"] == ("yes" if margin > 0 else "no")
        else:
            reference, a, b = re.fullmatch(
                r"Which is closer to the (.+), the (.+) or the (.+)\?", row["question"]
            ).groups()
            margin = math.dist(where[reference], where[b]) - math.dist(where[reference], where[a])
            assert row["answer"] == f"the {a if margin > 0 else b}" and reference not in (a, b)
        if row.get("variant") == "color_swap":
            continue
        assert abs(margin) >= 0.3
        masks = np.stack([Image.open(path) for path in (rendered / row["image_path"]).parent.glob("masks/*.png")])
        assert all(index + 1 in masks for index, name in enumerate(where) if name in row["question"])


@pytest.mark.parametrize("seed", range(25))
def test_placement_and_cameras(seed):
    rng = np.random.default_rng(seed)
    solids = render_scenes.place_objects(rng, 3 + seed % 6, ("random", "circle8", "grid3x3")[seed // 9])
    assert len({solid.name for solid in solids}) == 3 + seed % 6
    for a, b in itertools.combinations(solids, 2):
        reach = sum(s.size * (2**0.5 if s.shape == "cube" else 1) for s in (a, b))
        assert math.dist(a.world_position[:2], b.world_position[:2]) - reach > 0.2
    assert all(s.world_position[2] == s.size and max(map(abs, s.world_position[:2])) + s.size <= 4 for s in solids)

    k = seed % 4
    cameras = render_scenes.fly(rng, solids, k, 16, free=True)
    rotations, eyes = cameras[:, :3, :3], np.linalg.inv(cameras)[:, :3, 3]
    assert np.allclose(rotations @ rotations.mT, np.eye(3)) and np.allclose(np.linalg.det(rotations), 1)
    roll = np.degrees(np.arctan2(rotations[:, 0, 2], -rotations[:, 1, 2]))
    assert 5 < np.abs(roll).max() <= 20 + 1e-9
    assert np.abs(eyes[:, 2] - (2.8 + k)).max() <= 2.0
    angle = np.degrees(np.unwrap(np.arctan2(eyes[:, 1], eyes[:, 0])))
    assert abs((angle[0] - 90 * k + 180) % 360 - 180) < 16 and abs(angle[-1] - angle[0] - 220 * (-1) ** k) < 32


def centres_in_view(solids, camera):
    x, y, z, _ = camera @ np.array([[*solid.world_position, 1] for solid in solids]).T
    return (np.maximum(abs(x), abs(y)) < z * math.tan(math.radians(30))).sum()


@pytest.mark.parametrize("seed", range(15))
def test_orbits_walks_and_repair(seed):
    rng, k = np.random.default_rng(seed), seed % 4
    solids = render_scenes.place_objects(rng, 3 + seed % 5, "random")
    cameras = render_scenes.fly(rng, solids, k, 7, free=False)
    eyes = np.linalg.inv(cameras)[:, :3, 3]
    assert set(eyes[:, 2].round(6)) in ({3.5}, {4.5}) and set(np.hypot(*eyes[:, :2].T).round(6)) in ({8}, {9})
    assert np.allclose(eyes[0, :2], -eyes[-1, :2]) and np.allclose(cameras[:, 0, 2], 0)

    cornered = [dataclasses.replace(solids[0], world_position=(3.6, 3.6, 0.4))]  # often out of view before the repair
    assert all(centres_in_view(cornered, camera) for camera in render_scenes.fly(rng, cornered, k, 16, free=True))

    cameras = next(path for path in (render_scenes.walk(rng, solids, 16) for _ in range(40)) if path is not None)
    eyes, forward = np.linalg.inv(cameras)[:, :3, 3], cameras[:, 2, :3]
    steps = np.diff(eyes[:, :2], axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    assert (
        np.allclose(eyes[:, 2], 1.5) and np.abs(eyes[:, :2]).max() < 3.7 and (abs(lengths - 0.5) <= 0.25 + 1e-9).all()
    )
    assert np.allclose(steps / lengths[:, None], forward[1:, :2] / np.hypot(*forward[1:, :2].T)[:, None])
    assert np.degrees(np.arcsin(np.abs(forward[:, 2]))).max() <= 12 + 1e-9
    for solid in solids:
        reach = solid.size * (2**0.5 if solid.shape == "cube" else 1)
        assert np.linalg.norm(eyes[:, :2] - solid.world_position[:2], axis=1).min() - reach > 0.6


@pytest.mark.parametrize("layout, camera, count", [("circle8", "orbit", 8), ("grid3x3", "walk", 9)])
def test_layouts_fill_their_anchors(layout, camera, count, tmp_path):
    script("render_scenes", out=tmp_path, scenes=2, frames=4, size=48, layout=layout, camera=camera, workers=1)
    places = np.array(rows(tmp_path / "train.jsonl")[0]["object_coords"])[:, :2]
    assert len(np.unique(places, axis=0)) == count and len(rows(tmp_path / "train.jsonl")) == 20
    assert (
        np.allclose(np.hypot(*places.T), 2.4, atol=1e-3) if layout == "circle8" else set(places.flat) == {-1.6, 0, 1.6}
    )
    assert Image.open(tmp_path / "contact_sheet.png").width > 1000


def test_swaps_change_one_thing_on_the_same_trajectory(rendered):
    swaps = rows(rendered / "counterfactuals.jsonl")
    assert len({row["scene_id"] for row in swaps}) == 4 and 40 <= len(swaps) <= 80
    originals = {row["original_id"]: row for row in swaps if row["variant"] == "original"}
    assert len(swaps) == 4 * len(originals)
    for row in swaps:
        original = originals[row["original_id"]]
        before, after = scene_of(rendered, original), scene_of(rendered, row)
        assert after["trajectories"][0] == before["trajectories"][0] and len(set(row["object_names"])) >= 4
        changed = {"original": set(), "position_swap": {"world_position"}}.get(row["variant"], {"color", "name"})
        for old, new in zip(before["objects"], after["objects"], strict=True):
            assert {key for key in old if old[key] != new[key]} == changed
        for a, b in itertools.combinations(after["objects"], 2):
            reach = sum(s["size"] * (2**0.5 if s["shape"] == "cube" else 1) for s in (a, b))
            assert a["name"] != b["name"] and math.dist(a["world_position"][:2], b["world_position"][:2]) > reach
        if row["variant"] == "color_swap_remapped":
            named = [
                [r["object_names"].index(n) for n in re.findall(r"\w+ (?:cube|sphere|cylinder)", r["question"])]
                for r in (row, original)
            ]
            assert named[0] == named[1]
        else:
            assert row["question"] == original["question"]


def marched(scene, k, frame, size):
    """Index + 1 and depth of the first object along each pixel's ray, by stepping along it."""
    path = scene["trajectories"][k]
    v, u = np.mgrid[:size, :size] + 0.5
    to_world = np.linalg.inv(path["world_to_camera"][frame])
    rays = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(path["intrinsics"]).T @ to_world[:3, :3].T
    mask, depth = np.zeros((size, size), int), np.zeros((size, size))
    for t in np.arange(20, 0.1, -0.02):
        for index, thing in enumerate(scene["objects"]):
            x, y, z = np.abs(to_world[:3, 3] + t * rays - thing["world_position"]).transpose(2, 0, 1)
            across = np.maximum(x, y) if thing["shape"] == "cube" else np.hypot(x, y)
            inside = (np.hypot(across, z) if thing["shape"] == "sphere" else np.maximum(across, z)) < thing["size"]
            mask[inside], depth[inside] = index + 1, t
    return mask, depth


@pytest.mark.parametrize("camera", ["free6dof", "walk"])
@pytest.mark.slow
def test_masks_depth_and_colours_agree_with_marched_rays(camera, tmp_path):
    script("render_scenes", out=tmp_path, workers=1, camera=camera, **SMALL | dict(scenes=2, counterfactuals=0))
    for row in rows(tmp_path / "train.jsonl")[::5]:
        scene, folder = scene_of(tmp_path, row), (tmp_path / row["image_path"]).parent
        mask, image, depth = (
            np.asarray(Image.open(folder / kind / "001.png")) for kind in ("masks", "frames", "depth")
        )
        expected_mask, expected_depth = marched(scene, row["trajectory"], 1, 64)
        assert (mask != expected_mask).sum() <= 0.01 * (mask > 0).sum() and mask.any()
        assert np.abs(depth / 1000 - expected_depth)[(mask > 0) & (mask == expected_mask)].max() < 0.021

        path, (v, u) = scene["trajectories"][row["trajectory"]], np.nonzero((mask == 0) & (depth > 0))
        points = np.linalg.inv(path["intrinsics"]) @ [u + 0.5, v + 0.5, np.ones(len(u))] * depth[v, u] / 1000
        assert (
            np.abs((np.linalg.inv(path["world_to_camera"][1]) @ [*points, np.ones(len(u))])[2]).max() < 2e-3
        )  # the floor
        assert set(np.unique(image[mask == 0])) <= {155, raycast.SHADOW}
        for index, thing in enumerate(scene["objects"]):
            pixels, colour = image[mask == index + 1].astype(float), render_scenes.COLORS[thing["color"]]
            assert (pixels @ colour > 0.999 * np.linalg.norm(pixels, axis=1) * np.linalg.norm(colour)).all()


def test_the_smallest_data_set_and_impossible_ones(tmp_path):
    out = script("render_scenes", out=tmp_path / "two", scenes=2, frames=1, size=32, trajectories=1, workers=1)
    assert len(rows(out / "train.jsonl")) == len(rows(out / "val.jsonl")) == 5
    with pytest.raises(UserError, match="--questions 200"):
        script("render_scenes", out=tmp_path / "many", scenes=2, objects=[3, 3], questions=200, workers=1)
