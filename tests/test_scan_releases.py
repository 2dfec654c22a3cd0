"""One ray-cast room in each form that its makers hand out, written with none of the importer's code."""

import io
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from helpers import ROOT
from scan_files import (
    pictures,
    plain_scan,
    read_json,
    run_import,
    save,
    write,
    write_arkitscenes,
    write_kitti,
    write_plain,
    write_scannet,
)
from topofuse.common.errors import UserError
from topofuse.scans import layouts, planes

SCAN = "scene9000_00"
VIDEO = "50000001"
ALIGNMENT = np.array([[0.6, 0.8, 0, -5], [-0.8, 0.6, 0, -3], [0, 0, 1, -0.1], [0, 0, 0, 1]])
pytestmark = pytest.mark.usefixtures("no_sheet")


def warnings_of(out, scan_id):
    return " | ".join(read_json(out / "import.json")["warnings"].get(scan_id, []))


def refusal(layout, scans, out):
    with pytest.raises(UserError, match="1 of 1 scans cannot be used") as caught:
        run_import(layout, scans, out)
    assert "Errno" not in str(caught.value)
    return str(caught.value)


def read(layout, scans):
    return layouts.read_scan(layout, layouts.find_scans(layout, scans)[0])


def assert_same_scene(out, reference, scan_id, series=("frames", "masks", "depth")):
    ours, theirs = (read_json(folder / "scenes" / scan_id / "scene.json") for folder in (out, reference))
    assert ours["objects"] == theirs["objects"] and ours["group"] == theirs["group"]
    for key in ("intrinsics", "world_to_camera"):  # A .sens has them as float32.
        assert np.allclose(ours["trajectories"][0][key], theirs["trajectories"][0][key], atol=1e-5)
    for name in series:
        assert np.array_equal(pictures(out, scan_id, name), pictures(reference, scan_id, name)), name


# --- ScanNet. Each form is made from the SensReader's export, and returns what --scans is given ---


@pytest.fixture(scope="module")
def exported(filmed, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    run_import("scannet", write_scannet(filmed, root, alignment=ALIGNMENT), root / "out")
    return root


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported / "scans", tmp_path / "scans") / SCAN


def remove_export(folder):
    for name in ("color", "depth", "pose", "intrinsic"):
        shutil.rmtree(folder / name)


def as_sens(folder, count=16):
    """The export has frames 0, 5, 10 and 15. The others were not tracked, and a longer file repeats all sixteen."""

    def matrix(name):
        return np.loadtxt(folder / f"{name}.txt").astype("<f4").tobytes()

    records = []
    for number in range(16):
        nearest = number - number % 5
        pose = np.full(16, -np.inf, "<f4").tobytes() if number % 5 else matrix(f"pose/{number}")
        colour = (folder / f"color/{nearest}.jpg").read_bytes()
        depth = zlib.compress(np.asarray(Image.open(folder / f"depth/{nearest}.png")).astype("<u2").tobytes())
        records.append(pose + struct.pack("<QQQQ", 0, 0, len(colour), len(depth)) + colour + depth)
    with (folder / f"{SCAN}.sens").open("wb") as file:
        file.write(struct.pack("<IQ", 4, 15) + b"StructureSensor")
        for camera in ("color", "depth"):
            file.write(matrix(f"intrinsic/intrinsic_{camera}") + np.eye(4, dtype="<f4").tobytes())
        file.write(struct.pack("<iiIIIIfQ", 2, 1, 128, 96, 136, 104, 1000, count))
        file.writelines(records[number % 16] for number in range(count))
        file.write(struct.pack("<Q", 0))  # the number of inertial measurements
    remove_export(folder)
    return folder.parent


def as_25k(folder):
    subset = folder.parents[1] / "tasks/scannet_frames_25k" / SCAN
    for series in ("color", "depth", "pose"):
        (subset / series).mkdir(parents=True)
        for path in (folder / series).iterdir():
            shutil.copy(path, subset / series / f"{path.stem.zfill(6)}{path.suffix}")
    for camera in ("color", "depth"):
        shutil.copy(folder / f"intrinsic/intrinsic_{camera}.txt", subset / f"intrinsics_{camera}.txt")
    save(np.full((96, 128), 5001, np.uint16), subset / "instance/000000.png")  # 1000 x the class + a count per frame
    remove_export(folder)
    return subset.parent


def as_posed_images(folder, depth=False):
    posed = folder.parents[1] / "posed_images" / SCAN
    posed.mkdir(parents=True)
    for new, old in enumerate((0, 5, 7, 10, 15)):
        shutil.copy(folder / f"color/{old}.jpg", posed / f"{new:05}.jpg")
        shutil.copy(folder / f"pose/{old}.txt", posed / f"{new:05}.txt")
        if depth and old != 7:
            shutil.copy(folder / f"depth/{old}.png", posed / f"{new:05}.png")
    shutil.copy(folder / "intrinsic/intrinsic_color.txt", posed / "intrinsic.txt")
    if depth:
        shutil.copy(folder / "intrinsic/intrinsic_depth.txt", posed / "depth_intrinsic.txt")
    remove_export(folder)
    return posed.parent


def with_pgm_depth(folder):
    for path in list(folder.glob("depth/*.png")):
        Image.open(path).save(path.with_suffix(".pgm"))
        path.unlink()
    return folder.parent


@pytest.mark.parametrize("form", [as_sens, as_25k, with_pgm_depth])
def test_each_form_of_scannet_gives_the_same_scene(exported, folder, tmp_path, form):
    out = run_import("scannet", form(folder), tmp_path / "out")
    assert_same_scene(out, exported / "out", SCAN)
    assert (out / "train.jsonl").read_text() == (exported / "out/train.jsonl").read_text()
    assert not warnings_of(out, SCAN)


@pytest.mark.parametrize("depth", [False, True])
def test_posed_images_does_too_with_masks_from_its_boxes(exported, filmed, folder, tmp_path, depth):
    out = run_import("scannet", as_posed_images(folder, depth), tmp_path / "out")
    assert_same_scene(out, exported / "out", SCAN, ["frames", "depth"] if depth else ["frames"])
    assert (pictures(out, SCAN, "masks") == filmed.masks).mean() > 0.99 and not warnings_of(out, SCAN)


def test_frames_without_their_annotation_and_unused_files_are_named(folder, tmp_path):
    subset = as_25k(folder)
    shutil.rmtree(folder)
    shutil.copy(subset / SCAN / "depth/000000.png", subset / SCAN / "depth/000099.png")
    write(subset / SCAN / ".DS_Store", "")
    warnings = warnings_of(run_import("scannet", subset, tmp_path / "out"), SCAN)
    assert "not used: 1 in depth/ such as 000099.png, instance/ |" in warnings
    assert f"no {SCAN}.aggregation.json lists its objects" in warnings


def test_a_stray_file_is_named_and_changes_no_scene(exported, folder, tmp_path):
    write(folder / "normals/0.png", "")
    out = run_import("scannet", folder, tmp_path / "out")
    assert warnings_of(out, SCAN) == "these files were not used: normals/"
    record = f"scenes/{SCAN}/record.json"
    assert (out / record).read_bytes() == (exported / "out" / record).read_bytes()


@pytest.mark.parametrize(
    "gone, message",
    [
        ("intrinsic", "none of intrinsic/intrinsic_color.txt, intrinsics_color.txt"),
        ("color", f"no {SCAN}.sens, no color/"),
        (f"{SCAN}_vh_clean_2.ply", "_vh_clean_2.ply is missing. The scannet layout is"),
    ],
)
def test_what_a_scan_lacks_is_named(folder, tmp_path, gone, message):
    (folder / gone).rename(tmp_path / "elsewhere")
    assert message in refusal("scannet", folder, tmp_path / "out")


def test_a_damaged_sens_is_refused_and_only_chosen_frames_are_decoded(folder, tmp_path):
    path = as_sens(folder) / SCAN / f"{SCAN}.sens"
    whole = path.read_bytes()
    count_at = 12 + 15 + 256 + 28
    for data, message in (
        (whole[:100], "is cut short"),
        (whole[:-100], "cut short in frame 15 of 16"),
        (b"\5" + whole[1:], "version 4"),
        (whole[:count_at] + struct.pack("<Q", 2**60) + whole[count_at + 8 :], "the limit is 100,000"),
        (whole[:-58] + bytes(58), "depth/15.npy is damaged"),
    ):
        path.write_bytes(data)
        assert message in refusal("scannet", folder, tmp_path / "out")
    run_import("scannet", folder, tmp_path / "first", "--frames", "1", "--clips", "1")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_sens_ten_times_as_long_takes_no_more_memory(exported, tmp_path):
    code = "import sys, import_scans; import_scans.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    peaks = []
    for count in (560, 5600):  # ScanNet's first scan has 5,578 frames.
        scans = as_sens(shutil.copytree(exported / "scans", tmp_path / str(count) / "scans") / SCAN, count)
        flags = ["--layout", "scannet", "--scans", scans, "--out", scans.parent / "out", "--workers", "1"]
        status = subprocess.check_output([sys.executable, "-c", code, *flags], cwd=ROOT, text=True)
        peaks.append(int(status.partition("VmHWM:")[2].split()[0]))
        print(count, "frames,", (scans / SCAN / f"{SCAN}.sens").stat().st_size, "bytes:", peaks[-1], "kB")
    assert peaks[1] < 1.05 * peaks[0]


# --- ARKitScenes and KITTI ---


def as_raw(root):
    video = (root / "3dod").rename(root / "raw") / "Training" / VIDEO
    for path in list((video / f"{VIDEO}_frames").iterdir()):
        path.rename(video / path.name)
    (video / f"{VIDEO}_frames").rmdir()
    return video


def test_arkitscenes_raw_release_gives_the_same_scene(filmed, tmp_path):
    scans = write_arkitscenes(filmed, tmp_path, turns=1)
    write(scans / "metadata.csv", f"video_id,visit_id\n{VIDEO},7\n")
    reference = run_import("arkitscenes", scans, tmp_path / "reference")
    video = as_raw(tmp_path)
    write(video / "confidence/0.png", "")
    out = run_import("arkitscenes", tmp_path / "raw", tmp_path / "out")
    assert_same_scene(out, reference, VIDEO)
    assert warnings_of(out, VIDEO) == "these files were not used: confidence/"

    for ending in ("", "_intrinsics"):  # A download may have only the larger frames.
        (video / f"lowres_wide{ending}").rename(video / f"vga_wide{ending}")
    assert_same_scene(run_import("arkitscenes", tmp_path / "raw", tmp_path / "vga"), reference, VIDEO)


def test_gaps_in_the_raw_release_are_named(filmed, tmp_path):
    write_arkitscenes(filmed, tmp_path)
    video = as_raw(tmp_path)
    (video / f"lowres_depth/{VIDEO}_9.900.png").unlink()
    (video / f"lowres_wide_intrinsics/{VIDEO}_9.800.pincam").unlink()
    (video / f"{VIDEO}_3dod_annotation.json").unlink()
    assert read("arkitscenes", video).notes == (
        "1 of its frames have no .pincam, and are left out",
        "1 of its frames have no depth",
        f"it has no {VIDEO}_3dod_annotation.json, and so no objects and no questions",
    )
    (video / "lowres_wide.traj").unlink()
    assert "lowres_wide.traj is missing" in refusal("arkitscenes", video, tmp_path / "out")


def test_kittis_other_series_and_missing_labels_are_named(filmed, tmp_path):
    root = write_kitti(filmed, tmp_path / "kitti")
    write(root / "training/velodyne/000007.bin", "")
    assert read("kitti", root).notes == ("these files were not used: velodyne/",)
    shutil.rmtree(root / "training/label_2")
    assert "000007.txt is missing. The kitti layout is" in refusal("kitti", root, tmp_path / "out")


# --- Depth ---


def write_exr(path, **channels):
    exr = pytest.importorskip("OpenEXR")
    exr.File({"compression": exr.ZIP_COMPRESSION, "type": exr.scanlineimage}, channels).write(str(path))


DEPTH_FILES = {
    "a.npy": lambda path, metres: np.save(path, metres[..., None]),
    "a.npz": lambda path, metres: np.savez_compressed(path, conf=0 * metres, depth=np.where(metres, metres, np.nan)),
    "grey.exr": lambda path, metres: write_exr(path, R=metres, G=metres, B=metres, A=np.ones_like(metres)),
    "layers.exr": lambda path, metres: write_exr(path, R=0 * metres, Z=np.where(metres, metres, np.float32(1e10))),
}


def test_depth_in_floats_comes_back_to_the_millimetre(filmed, tmp_path):
    scan = plain_scan(filmed, tmp_path) | {"depth_unit": 1}
    for frame, name, depth in zip(scan["frames"], DEPTH_FILES, filmed.depths, strict=True):
        DEPTH_FILES[name](tmp_path / name, (depth / 1000).astype(np.float32))
        frame["depth"] = name
    out = run_import("plain", write_plain(tmp_path, scan), tmp_path / "out")
    assert np.array_equal(pictures(out, "room", "depth"), filmed.depths) and not warnings_of(out, "room")

    (tmp_path / "a.npy").unlink()
    assert "a.npy: No such file" in refusal("plain", tmp_path / "scans.jsonl", tmp_path / "out")


def test_the_z_of_a_normal_is_no_depth(tmp_path):
    plane = np.random.default_rng(0).random((40, 60), np.float32)
    normals = {"Layer.Normal.X": -plane, "Layer.Normal.Y": 2 * plane, "Layer.Normal.Z": 3 * plane}
    write_exr(tmp_path / "both.exr", **normals, **{"Layer.Depth.Z": plane})
    write_exr(tmp_path / "normals.exr", **normals)
    assert np.array_equal(planes.read(tmp_path / "both.exr", "depth"), plane)
    with pytest.raises(UserError, match=r"holds Layer\.Normal\.X"):
        planes.read(tmp_path / "normals.exr", "depth")


def test_depth_that_is_no_one_plane_of_numbers_is_refused(tmp_path):
    plane = np.random.default_rng(0).random((40, 60), np.float32)
    np.save(tmp_path / "pickled.npy", np.array([[print]]))
    np.save(tmp_path / "stack.npy", [plane, plane])
    np.savez(tmp_path / "two.npz", left=plane, right=plane)
    write_exr(tmp_path / "colour.exr", R=plane, G=2 * plane)
    (tmp_path / "cut.exr").write_bytes((tmp_path / "colour.exr").read_bytes()[:-200])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    write(tmp_path / "empty.npz", "")
    for name, message in {
        "pickled.npy": "must hold plain numbers",
        "stack.npy": r"shape \[2, 40, 60\]",
        "two.npz": "holds left, right",
        "colour.exr": "holds G, R",
        "cut.exr": "cannot read the depth",
        "huge.npy": "the limit is",
        "empty.npz": "cannot read the depth",
        "a.dng": "16-bit PNG",
    }.items():
        with pytest.raises(UserError, match=message):
            planes.read(tmp_path / name, "depth")


@pytest.mark.parametrize("has_objects", [True, False])
def test_depth_along_the_rays_is_named(filmed, tmp_path, has_objects):
    scan = plain_scan(filmed, tmp_path, masks=False)
    if not has_objects:
        scan["objects"] = []
    (focal, _, cx), (_, _, cy), _ = filmed.intrinsics
    y, x = np.indices((96, 128)) + 0.5
    length = np.sqrt(1 + ((x - cx) / focal) ** 2 + ((y - cy) / focal) ** 2)
    for number, depth in enumerate(filmed.depths):
        save((depth * length).clip(max=65535).astype(np.uint16), tmp_path / f"depth/{number}.png")
    assert "the distance along each ray" in refusal("plain", write_plain(tmp_path, scan), tmp_path / "out")
