"""import_scans.py on a ray-cast room, whose true masks, centres and cameras are known, and on real files."""

import copy
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation

import render_scenes
from scan_files import (
    CUBES,
    Filmed,
    cube,
    film,
    pictures,
    plain_scan,
    read_json,
    run_import,
    save,
    split,
    write,
    write_arkitscenes,
    write_kitti,
    write_plain,
    write_scannet,
)
from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.data.scenes import by_clip, read_questions
from topofuse.data.vsibench_rooms import room_in
from topofuse.scans import boxes, layouts, raycast, sheets, shots
from topofuse.scans.layouts import arkitscenes
from topofuse.scans.scan import Frame
from topofuse.scans.splits import validation_places

ROOT = Path(__file__).parent.parent
REAL = ROOT.parent / "shared/real"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="the real samples are not beside the project")
DRAW = sheets.draw
MANY = ("--questions", "40")
pytestmark = pytest.mark.usefixtures("no_sheet")


@pytest.fixture
def scan(filmed, tmp_path):
    return plain_scan(filmed, tmp_path)


@pytest.fixture(scope="module")
def reference(filmed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return run_import("plain", write_plain(folder, plain_scan(filmed, folder)), folder / "out", *MANY)


def import_plain(folder, *scans, flags=()):
    return run_import("plain", write_plain(folder, *scans), folder / "out", *flags)


def scene(out, scan_id="room"):
    return read_json(out / "scenes" / scan_id / "scene.json")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def overlap(masks, true_masks):
    """Of the pixels that either gives to an object, the fraction on which they agree."""
    true_masks = np.stack(true_masks)
    return (masks == true_masks)[(masks > 0) | (true_masks > 0)].mean()


def check_round_trip(out, scan_id, filmed, least_overlap):
    """Cameras, centres, depth and masks are the room's, and every answer is true of its cubes."""
    stored = scene(out, scan_id)
    assert [thing["labels"] for thing in stored["objects"]] == [{"category": s.name} for s in filmed.solids]
    centres = [thing["world_position"] for thing in stored["objects"]]
    assert np.allclose(centres, [solid.world_position for solid in filmed.solids], atol=1e-4)
    (clip,) = stored["trajectories"]
    assert np.allclose(clip["world_to_camera"], filmed.cameras, atol=1e-6)
    assert np.allclose(clip["intrinsics"], filmed.intrinsics) and "frame_intrinsics" not in clip
    assert np.array_equal(pictures(out, scan_id, "depth"), filmed.depths)
    assert overlap(pictures(out, scan_id, "masks"), filmed.masks) >= least_overlap
    check_answers(split(out, "train"), filmed.solids, {"count", "size", "distance", "direction_hard"})


def check_answers(rows, solids, kinds):
    assert kinds <= {row["kind"] for row in rows}
    for row in rows:
        text = row["question"]
        named = sorted((s for s in solids if s.name in text), key=lambda solid: text.index(solid.name))
        places = np.array([solid.world_position for solid in named])
        if row["kind"] == "count":
            assert row["answer"] == str(len(named))
        elif row["kind"] == "size":
            assert int(row["answer"]) == round(200 * named[0].size)
        elif row["kind"] == "distance":
            apart = np.abs(places[0] - places[1]) - named[0].size - named[1].size
            assert abs(float(row["answer"]) - np.linalg.norm(apart.clip(0))) < 0.0501
        elif row["kind"].startswith("direction"):
            ahead, towards = places[1:, :2] - places[0, :2]
            side = "left" if ahead[0] * towards[1] > ahead[1] * towards[0] else "right"
            half = "front" if ahead @ towards > 0 else "back"
            assert row["answer"] in (side, half, f"{half}-{side}")
        elif row["kind"] == "left_right":  # Its camera faces along y.
            assert row["answer"] == ("left" if places[0, 0] < places[1, 0] else "right")


# --- Round trips ---


def test_plain_comes_back_with_its_own_bytes(reference, filmed):
    check_round_trip(reference, "room", filmed, least_overlap=1)
    assert (reference / "scenes/room/t0/frames/000.png").read_bytes() == (reference.parent / "image/0.png").read_bytes()
    assert read_json(reference / "import.json")["warnings"] == {} and split(reference, "val") == []


def test_a_folder_from_the_renderer_comes_back_with_the_same_questions(tmp_path):
    kinds = ["--kinds", "size", "distance", "--questions", "12"]
    flags = "--scenes 2 --frames 3 --size 64 --trajectories 1 --objects 4 4 --depth --workers 1".split()  # noqa: SIM905
    render_scenes.main(["--out", str(tmp_path / "rendered"), *flags, *kinds])
    rendered = split(tmp_path / "rendered", "train")
    scan_id = rendered[0]["scene_id"]
    solids, (cameras,), _ = render_scenes.read_scene(tmp_path / "rendered/scenes" / scan_id)
    series = [list(pictures(tmp_path / "rendered", scan_id, name)) for name in ("frames", "masks", "depth")]
    line = plain_scan(Filmed(solids, raycast.intrinsics(64), cameras, *series), tmp_path, masks=False)
    out = import_plain(tmp_path, line, flags=kinds)

    def facts(rows):
        return {(frozenset(n for n in row["object_names"] if n in row["question"]), row["answer"]) for row in rows}

    assert facts(split(out, "train")) == facts(rendered) and len(rendered) == 10
    assert overlap(pictures(out, "room", "masks"), series[1]) > 0.97


@pytest.mark.parametrize("depth, least_overlap", [(True, 0.97), (False, 0.99)])
def test_masks_are_derived_from_boxes(filmed, tmp_path, depth, least_overlap):
    out = import_plain(tmp_path, plain_scan(filmed, tmp_path, masks=False, depth=depth))
    assert overlap(pictures(out, "room", "masks"), filmed.masks) > least_overlap
    assert (out / "scenes/room/t0/depth").exists() == depth and read_json(out / "import.json")["warnings"] == {}


def test_a_world_with_y_up_and_turned_boxes_is_levelled(filmed, tmp_path):
    scan = plain_scan(filmed, tmp_path, masks=False) | {"up": [0, 1, 0]}
    moved = np.eye(4)
    moved[:3, :3] = Rotation.from_euler("zx", [0.5, -np.pi / 2]).as_matrix()
    for frame in scan["frames"]:
        frame["world_to_camera"] = np.linalg.inv(moved @ frame.pop("camera_to_world")).tolist()
    for thing in scan["objects"]:
        thing.update(centre=(moved[:3, :3] @ thing["centre"]).tolist(), yaw=0.5)
    out = import_plain(tmp_path, scan)
    assert overlap(pictures(out, "room", "masks"), filmed.masks) > 0.97
    assert np.allclose([thing["world_position"][2] for thing in scene(out)["objects"]], [s.size for s in CUBES])


@pytest.mark.parametrize("listed", [1, 2])
def test_scannet_comes_back(filmed, tmp_path, listed):
    alignment = np.array(
        [[0.945519, 0.325568, 0, -5.38439], [-0.325568, 0.945519, 0, -2.87178], [0, 0, 1, -0.06435], [0, 0, 0, 1]]
    )  # That of scene0000_00.
    scans = write_scannet(filmed, tmp_path, alignment=alignment, listed=listed)
    out = run_import("scannet", scans, tmp_path / "out", *MANY)
    check_round_trip(out, "scene9000_00", filmed, least_overlap=1)
    report = read_json(out / "import.json")
    assert report["untracked_frames"] == {"scene9000_00": 1} and report["warnings"] == {}
    assert split(out, "train")[0]["group"] == "scene9000"

    levelling = layouts.read_scan("scannet", layouts.find_scans("scannet", scans)[0]).levelling
    assert np.allclose(levelling @ [4, 4, 1, 1], [-0.300, -0.392, 0.936, 1], atol=1e-3)


def test_a_resized_scannet_export_without_masks(filmed, tmp_path):
    folder = write_scannet(filmed, tmp_path) / "scene9000_00"
    write(folder / "scene9000_00.txt", "colorWidth = 128\ncolorHeight = 96\n")
    next(folder.glob("*.zip")).unlink()
    for path in list(folder.glob("color/*")):
        Image.open(path).resize((256, 192)).save(path.with_stem(path.stem.zfill(6)))
        path.unlink()
    out = run_import("scannet", folder, tmp_path / "out")
    assert np.allclose(scene(out, folder.name)["trajectories"][0]["intrinsics"][:2], 2 * filmed.intrinsics[:2])
    assert overlap(pictures(out, folder.name, "masks")[:, ::2, ::2], filmed.masks) > 0.85


@pytest.mark.parametrize("turns", range(4))
def test_arkitscenes_comes_back_however_the_device_was_held(filmed, tmp_path, turns):
    scans = write_arkitscenes(filmed, tmp_path, turns=turns)
    write(scans / "metadata.csv", "video_id,visit_id,sky_direction,fold\n50000001,381658.0,Up,Training\n")
    out = run_import("arkitscenes", scans, tmp_path / "out", *MANY)
    check_round_trip(out, "50000001", filmed, least_overlap=0.97)
    assert np.array_equal(pictures(out, "50000001", "frames"), filmed.images)
    assert scene(out, "50000001")["group"] == "visit-381658" and read_json(out / "import.json")["warnings"] == {}


def test_arkitscenes_videos_of_unknown_visits_keep_the_releases_split(filmed, tmp_path):
    scans = write_arkitscenes(filmed, tmp_path)
    assert layouts.read_scan("arkitscenes", layouts.find_scans("arkitscenes", scans)[0]).split == "train"
    (scans / "Training").rename(scans / "Validation")
    assert layouts.read_scan("arkitscenes", layouts.find_scans("arkitscenes", scans)[0]).split == "val"


def test_kitti_comes_back(tmp_path):
    eye = np.array([0.3, -8, 1.6])
    camera = render_scenes.look_at(eye, eye + np.array([0, 1, 0]), 0)
    image, mask, _ = raycast.render(CUBES, camera, 128)
    street = Filmed(CUBES, raycast.intrinsics(128), [camera], [image], [mask], [])
    out = run_import("kitti", write_kitti(street, tmp_path), tmp_path / "out", *MANY)
    centres = np.array([thing["world_position"] for thing in scene(out, "000007")["objects"]])
    assert np.allclose(centres + eye + [0.06, 0, 0], [solid.world_position for solid in CUBES])
    assert overlap(pictures(out, "000007", "masks"), [mask]) > 0.99
    check_answers(split(out, "train"), CUBES, {"size", "distance", "left_right", "nearer_to_camera"})


# --- Values from real files ---


def test_a_pose_of_arkitscenes_video_41048143(tmp_path):
    write(tmp_path / "a.traj", "1.0 -1.554560 1.532902 0.883467 0.0450016 0.0506107 -0.000194\n")
    _, (pose,) = arkitscenes.read_trajectory(tmp_path / "a.traj")
    assert np.allclose(np.linalg.inv(pose)[:3, 3], [0.022, 0.044, -0.047], atol=1e-3)
    assert np.allclose(pose[:3, 2], [0.038, 0.884, -0.466], atol=1e-3)
    assert shots.turns_to_upright([Frame(tmp_path, np.eye(3), pose)]) == 2


@needs_real
def test_real_kitti_boxes_project_onto_their_2d_labels(tmp_path):
    out = run_import("kitti", REAL / "kitti", tmp_path / "out")
    assert read_json(out / "import.json")["warnings"] == {}

    def pixels(scan_id, points):
        (clip,) = scene(out, scan_id)["trajectories"]
        projection = np.array(clip["intrinsics"]) @ np.array(clip["world_to_camera"])[0, :3]
        scaled = np.column_stack([points, np.ones(len(points))]) @ projection.T
        return scaled[:, :2] / scaled[:, 2:]

    (pedestrian,) = scene(out, "000000")["objects"]
    assert np.allclose(pixels("000000", [pedestrian["world_position"]]), [763.76, 224.47], atol=0.01)
    labels = (REAL / "kitti/training/label_2/000008.txt").read_text().splitlines()
    for index in (1, 3, 4, 5):  # the cars that the frame does not cut off
        corners = pixels("000008", boxes.Box.from_json(scene(out, "000008")["objects"][index]["box"]).corners())
        assert np.allclose([*corners.min(0), *corners.max(0)], np.array(labels[index].split()[4:8], float), atol=4)


@needs_real
@pytest.mark.parametrize("name", ["rooms", "hololens"])
def test_real_scans_raise_no_alarm(tmp_path, name):
    lines = (REAL / name / "scans.jsonl").read_text().splitlines()[::20]
    write(tmp_path / "scans.jsonl", "\n".join(lines))
    for series in ("images", "depth", "masks"):
        (tmp_path / series).symlink_to(REAL / name / series)
    report = read_json(run_import("plain", tmp_path / "scans.jsonl", tmp_path / "out") / "import.json")
    assert report["imported"] == len(lines) and report["warnings"] == {}


# --- Frames, objects and clips ---


def test_centres_come_from_masks_and_small_depth(filmed, scan, tmp_path):
    scan["objects"] = [{"name": solid.name} for solid in CUBES]
    scan["depth_unit"] = 0.002
    for number, depth in enumerate(filmed.depths):
        save(np.where(depth > 0, depth // 2, 65535).astype(np.uint16)[1::2, 1::2], tmp_path / f"depth/{number}.png")
    out = import_plain(tmp_path, scan)
    for thing, solid in zip(scene(out)["objects"], CUBES, strict=True):
        assert "box" not in thing
        assert np.abs(np.subtract(thing["world_position"], solid.world_position)).max() < solid.size + 0.1
    assert np.array_equal(pictures(out, "room", "depth"), np.stack(filmed.depths)[:, 1::2, 1::2] // 2 * 2)


@pytest.mark.parametrize("calibrated", ["as shown", "as stored"])
def test_exif_orientation(filmed, tmp_path, calibrated):
    """The file holds sideways pixels, and a tag that turns them upright."""
    one = replace(filmed, cameras=filmed.cameras[:1])
    scan = plain_scan(one, tmp_path, depth=False, masks=False)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(one.images[0])).save(tmp_path / "a.jpg", exif=exif)
    frame = scan["frames"][0]
    frame["image"] = "a.jpg"
    if calibrated == "as stored":
        (focal, _, cx), (_, _, cy), _ = one.intrinsics
        frame["intrinsics"] = [[focal, 0, cy], [0, focal, 127 - cx], [0, 0, 1]]
        frame["camera_to_world"] = np.linalg.inv(one.cameras[0][[1, 0, 2, 3]] * [[1], [-1], [1], [1]]).tolist()
    out = import_plain(tmp_path, scan)
    assert ImageOps.exif_transpose(Image.open(out / "scenes/room/t0/frames/000.jpg")).size == (128, 96)
    assert overlap(pictures(out, "room", "masks"), one.masks[:1]) > 0.99
    assert read_json(out / "import.json")["warnings"] == {}


def test_no_objects_many_objects_and_changing_intrinsics(filmed, tmp_path):
    bare = plain_scan(filmed, tmp_path, "bare", masks=False) | {"objects": []}
    bare["frames"][1]["intrinsics"][0][0] += 0.5
    crowded = plain_scan(filmed, tmp_path, "crowded", masks=False)
    crowded["objects"][:0] = [{"name": "cup", "centre": [0, 0, -90], "size": [1, 1, 1]}] * 300
    out = import_plain(tmp_path, bare, crowded, flags=["--val-share", "0"])
    row = split(out, "train")[0]
    assert [row[key] for key in ("question", "answer", "kind", "object_names")] == [None, None, None, []]
    assert not pictures(out, "bare", "masks").any()
    assert scene(out, "bare")["trajectories"][0]["frame_intrinsics"] == [f["intrinsics"] for f in bare["frames"]]
    assert set(np.unique(pictures(out, "crowded", "masks"))) == {0, *range(301, 307)}


def test_a_long_scan_is_cut_into_clips_that_show_objects(tmp_path):
    scan = plain_scan(film(frames=8, width=48, height=36), tmp_path, masks=False, depth=False)
    away = scan["frames"][0] | {"camera_to_world": (scan["frames"][0]["camera_to_world"] @ np.diag([-1, 1, -1, 1]))}
    away["camera_to_world"] = away["camera_to_world"].tolist()
    scan["frames"] = [away] * 30 + scan["frames"] + [away | {"camera_to_world": None}]
    out = import_plain(tmp_path, scan, flags=["--frames", "3"])
    first, second = (np.array(clip["world_to_camera"]) for clip in scene(out)["trajectories"])
    assert len(first) == len(second) == 3 and len(np.unique([*first, *second], axis=0)) == 6
    assert all(mask.any() for clip in (0, 1) for mask in pictures(out, "room", "masks", clip))


def test_any_id_gets_a_folder_of_its_own_and_text_stays_text_on_the_sheet(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "draw", DRAW)
    scan["objects"][0]["name"] = r"$\bad{$ sofa"
    scan["frames"] = scan["frames"][:1]
    ids = ["../up", "a/b", r"a$\b$", "x" * 300]
    out = import_plain(tmp_path, *(scan | {"id": scan_id} for scan_id in ids), flags=["--val-share", "0"])
    folders = {row["scene_id"]: (out / row["image_path"]).resolve().parent.parent for row in split(out, "train")}
    assert list(folders) == ids and set(folders.values()) == set((out / "scenes").resolve().iterdir())
    assert len(set(folders.values())) == 4 and Image.open(out / "contact_sheet.png").width > 1000


# --- Warnings ---


def with_poses(change):
    def spoil(scan):
        for frame in scan["frames"]:
            frame["camera_to_world"] = change(np.array(frame["camera_to_world"])).tolist()

    return spoil


def halve_intrinsics(scan):
    for frame in scan["frames"]:
        frame["intrinsics"] = (np.diag([0.5, 0.5, 1]) @ frame["intrinsics"]).tolist()


def fault_of(folder, scan):
    """The scan is skipped for it, unless --keep-suspect makes it a warning."""
    with pytest.raises(UserError, match="1 of 1 scans cannot be used"):
        import_plain(folder, scan)
    reason = read_json(folder / "out/import.json")["skipped"]["room"]
    assert not (folder / "out/train.jsonl").exists()
    (warning,) = read_json(import_plain(folder, scan, flags=["--keep-suspect"]) / "import.json")["warnings"]["room"]
    assert reason.startswith(warning) and split(folder / "out", "train")
    return warning


MISTAKES = {
    "poses are inverted": with_poses(np.linalg.inv),
    "OpenGL's axes": with_poses(lambda pose: pose @ np.diag([1, -1, -1, 1])),
    "depth_unit, which is 1,": lambda scan: scan.update(depth_unit=1),
    "depth_unit should be about 0.001": lambda scan: scan.update(depth_unit=0.0002),
    "intrinsics are for about 64 x 48": halve_intrinsics,
}


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(filmed, tmp_path, capsys, cause, masks):
    scan = plain_scan(filmed, tmp_path, masks=masks)
    MISTAKES[cause](scan)
    warning = fault_of(tmp_path, scan)
    if masks and "should be" in cause:  # Here the unit is estimated, and not picked from the usual ones.
        assert 0.0008 < float(warning.split("about ")[1].split(",")[0]) < 0.0012
    else:
        assert cause in warning.split("Likely cause")[1].split("; or")[0]
    assert warning in capsys.readouterr().err


def test_half_lengths_are_named(scan, tmp_path):
    for thing in scan["objects"]:
        thing["size"] = [length / 2 for length in thing["size"]]
    assert "half lengths" in fault_of(tmp_path, scan)


def test_a_wrong_up_is_named(scan, tmp_path):
    scan["frames"] = scan["frames"][:1]
    assert "'up' should be [0, 0, 1]" in fault_of(tmp_path, scan | {"up": [0, 1, 0]})


def test_views_from_opposite_sides_and_a_phone_held_sideways_are_sound(filmed, tmp_path):
    opposite = plain_scan(film(frames=2), tmp_path / "a")
    assert read_json(import_plain(tmp_path / "a", opposite) / "import.json")["warnings"] == {}

    (focal, _, cx), (_, _, cy), _ = filmed.intrinsics
    sideways = replace(
        filmed,
        intrinsics=np.array([[focal, 0, cy], [0, focal, 127 - cx], [0, 0, 1]]),
        cameras=filmed.cameras[:, [1, 0, 2, 3]] * [[1], [-1], [1], [1]],
        images=[np.rot90(image) for image in filmed.images],
    )
    out = import_plain(tmp_path, plain_scan(sideways, tmp_path, masks=False, depth=False))
    assert np.array_equal(pictures(out, "room", "frames"), filmed.images)


def test_empty_depth_is_no_depth(filmed, tmp_path):
    empty = replace(filmed, cameras=filmed.cameras[:1], depths=[0 * filmed.depths[0]])
    (clip,) = by_clip(read_questions(import_plain(tmp_path, plain_scan(empty, tmp_path)), "train"))
    assert not clip.has_depth
    with pytest.raises(UserError, match="has no depth"):
        clip.depths(None)
    with pytest.raises(UserError, match="hold no depth"):  # The masks would be derived from it.
        import_plain(tmp_path, plain_scan(empty, tmp_path, masks=False))


# --- Bad input ---


def first_frame(**fields):
    return lambda scan: scan["frames"][0].update(fields)


BAD = {
    "gone.png": first_frame(image="gone.png"),
    "truncated": first_frame(image="cut.png"),
    "colour mode RGB": first_frame(depth="image/0.png"),
    "not the shape of its image": first_frame(depth="square.png"),
    "differ in size": first_frame(image="square.png", depth=None, mask=None),
    "must be 3 x 3 numbers": first_frame(intrinsics=[500, 500, 320, 240]),
    "transpose it": with_poses(np.transpose),
    "mirror image": with_poses(lambda pose: pose @ np.diag([1, -1, 1, 1])),
    "no scale": with_poses(lambda pose: pose @ np.diag([2, 2, 2, 1])),
    "has a pose": with_poses(lambda pose: pose * np.nan),
    "give only one": first_frame(world_to_camera=np.eye(4).tolist()),
    "objects end at 5": lambda scan: scan["objects"].pop(),
    "has no centre": lambda scan: scan["objects"].append({"name": "ghost"}),
    "write it as 'centre'": lambda scan: scan["objects"].append({"name": "cup", "center": [0, 0, 0]}),
    "write it as 'depth'": lambda scan: scan["frames"][0].update(depth_path=scan["frames"][0].pop("depth")),
    "looks like degrees": lambda scan: scan["objects"][0].update(yaw=90),
    "true or false": lambda scan: scan.update(complete="no"),
    "the limit is 1,024": lambda scan: scan.update(objects=[{}] * (limits.SCAN_OBJECTS + 1)),
}


def test_bad_scans_are_skipped_by_id_up_to_a_limit(scan, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "image/0.png").read_bytes()[:300])
    save(np.zeros((50, 50), np.uint8), tmp_path / "square.png")
    scans = [scan]
    for reason, spoil in BAD.items():
        scans.append(copy.deepcopy(scan) | {"id": reason})
        spoil(scans[-1])
    with pytest.raises(UserError, match="over --max-skipped"):
        import_plain(tmp_path, *scans)
    assert not (tmp_path / "out/train.jsonl").exists()

    out = import_plain(tmp_path, *scans, flags=["--max-skipped", "1"])
    skipped = read_json(out / "import.json")["skipped"]
    assert list(skipped) == list(BAD) and [path.name for path in (out / "scenes").iterdir()] == ["room"]
    assert all(reason in message for reason, message in skipped.items()), skipped


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"id": 7}\n{"id": "7"}', "scans.jsonl:2: the id '7' is used on line 1"),
        ('{"id": "a"}\n{"id": "A"}', "more than their case"),
        ('{"id": "a"}\n\n{"frames": []}', "scans.jsonl:3: 'id' is missing"),
        ('{\n "id": "a"\n}', "write each scan as one line"),
        ("\n", "holds no scans"),
    ],
)
def test_a_list_of_scans_that_cannot_be_read_writes_nothing(tmp_path, text, message):
    write(tmp_path / "scans.jsonl", text)
    with pytest.raises(UserError, match=message):
        run_import("plain", tmp_path / "scans.jsonl", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_as_windows_saves_it(reference, scan, tmp_path):
    text = json.dumps(scan | {"note": "küche", "group": None}, ensure_ascii=False).replace("image/", "image\\\\")
    (tmp_path / "scans.jsonl").write_bytes(f"\r\n{text}\r\n\r\n".encode("utf-8-sig"))
    assert contents(run_import("plain", tmp_path / "scans.jsonl", tmp_path / "out", *MANY)) == contents(reference)


def test_an_accent_or_a_capital_makes_no_other_place_or_category(scan, tmp_path):
    scan["objects"][-1]["name"] = "Chair"
    out = import_plain(tmp_path, scan | {"group": "k\u00fcche"}, scan | {"id": "other", "group": "ku\u0308che"})
    clips = by_clip(read_questions(out, "train"))
    assert [clip.place for clip in clips] == ["k\u00fcche"] * 2
    assert next(iter(clips)).labels()[-2:] == [{"category": "chair"}] * 2


def test_a_failed_write_stops_the_import_and_blames_no_scan(scan, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(UserError, match=r"^cannot write .*No space left"):
        import_plain(tmp_path, scan, flags=["--max-skipped", "1"])


# --- Resuming ---


def test_workers_and_interruptions_change_nothing_and_changed_input_is_redone(scan, tmp_path):
    scans = write_plain(tmp_path, *(scan | {"id": name} for name in "abc"))
    whole = contents(run_import("plain", scans, tmp_path / "whole"))
    out = run_import("plain", scans, tmp_path / "out", "--workers", "2")
    assert contents(out) == whole

    (out / "scenes/b").rename(out / "scenes/.partial-1234-b")
    (out / "val.jsonl").unlink()
    kept = (out / "scenes/a/scene.json").stat().st_ino
    assert contents(run_import("plain", scans, out)) == whole and (out / "scenes/a/scene.json").stat().st_ino == kept
    with pytest.raises(UserError, match="--frames was 16, now 2"):
        run_import("plain", scans, out, "--frames", "2")

    save(np.zeros((96, 128), np.uint8), tmp_path / "mask/0.png")
    assert not pictures(run_import("plain", scans, out), "a", "masks")[0].any()
    with pytest.raises(UserError, match="--scans holds other content"):
        import_plain(tmp_path, scan)


def test_help_imports_nothing_heavy():
    code = "import sys, import_scans; print({'torch', 'scipy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


# --- Splits ---


@pytest.mark.parametrize(
    "places, held_out, share, wanted",
    [(1, 0, 0.9, 0), (2, 0, 0.01, 1), (2, 0, 1, 1), (30, 0, 0.1, 3), (30, 0, 0, 0), (30, 5, 0.1, 5), (1, 1, 0, 1)],
)
def test_the_size_of_validation(places, held_out, share, wanted):
    names = [f"place {number}" for number in range(places)]
    chosen = validation_places(names, names[:held_out], share, seed=0)
    assert len(chosen) == wanted and chosen >= set(names[:held_out])
    assert chosen == validation_places(names[::-1], names[:held_out], share, seed=0)


def test_places_stay_together_and_vsibench_stays_out_of_training(tmp_path):
    scan = plain_scan(film([cube("sofa", 0, 0, 1)], frames=1, width=32, height=24), tmp_path)
    groups = {"scene0025_02": "office", "hall": "office", "a1": "a", "a2": "a", "b1": "b", "b2": "b"}
    lines = []
    for number, (name, group) in enumerate(groups.items()):
        save(np.full((24, 32, 3), number, np.uint8), tmp_path / f"{name}.png")
        lines.append(scan | {"id": name, "group": group, "frames": [scan["frames"][0] | {"image": f"{name}.png"}]})
    scans = write_plain(tmp_path, *lines)

    def validation(name, *flags):
        return {row["scene_id"] for row in split(run_import("plain", scans, tmp_path / name, *flags), "val")}

    assert validation("held", "--val-share", "0") == {"scene0025_02", "hall"}
    assert validation("allowed", "--val-share", "0", "--allow-vsibench") == set()
    assert validation("most", "--val-share", "0.7") - {"scene0025_02", "hall"} in ({"a1", "a2"}, {"b1", "b2"})


@pytest.mark.parametrize(
    "text, room",
    [
        ("scannet/videos/scene0025_00.mp4", "scene0025"),
        (r"spar\scannet\images\scene0025_02\image_color\12.jpg", "scene0025"),
        ("arkitscenes/41159526/41159526_3.120.png", "41159526"),
        ("scannetpp/7b6477cb95.mp4", "7b6477cb95"),
        ("scene0000_00", None),
        ("myscene0025_00 scene00250 141159526.jpg 7b6477cb95ff", None),
    ],
)
def test_room_in(text, room):
    assert room_in(text) == room


@needs_real
def test_every_scene_of_vsibench_is_known():
    listed = read_json(REAL / "vsibench/scenes.json")
    rescans = listed.pop("same_room")
    assert all(room_in(scan_id) for ids in (*listed.values(), *rescans.values()) for scan_id in ids)
