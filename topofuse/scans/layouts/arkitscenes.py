"""ARKitScenes' 3DOD and raw releases: RGB-D videos from an iPad with 3D boxes, and no masks."""

import csv
import functools
from collections import Counter
from pathlib import Path

import numpy as np

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.media.images import frame_files
from topofuse.scans import scan
from topofuse.scans.boxes import Box
from topofuse.scans.layouts.values import label, numbers, numbers_in, records, scan_folders, unused, words_by_line
from topofuse.scans.scan import Frame, Scan, Source, Thing

EXPECTED = (
    "a folder such as 3dod/ or raw/, with lowres_wide.traj, lowres_wide/ and lowres_wide_intrinsics/ "
    "in Training/<id>/ or in Training/<id>/<id>_frames/"
)
SERIES = ("lowres_wide", "vga_wide", "wide")  # One camera at three sizes. The first that is there is read.
TRAJECTORY = "lowres_wide.traj"
POSE_WITHIN = 0.005  # seconds between a frame and its pose
SAME_TIME = 0.0015  # The time of a .pincam or of a depth map can be a millisecond off its frame's.
NO_VISIT = "no metadata.csv gives its visit_id, so other videos of the same room may fall into another split"


def find(path: Path) -> list[Source]:
    folders = scan_folders(path.resolve(), _is_video, levels=3)
    return [Source(folder.name, folder) for folder in folders]


def _is_video(folder: Path) -> bool:
    if (folder / f"{folder.name}_frames").is_dir() or (folder / f"{folder.name}_3dod_annotation.json").is_file():
        return True
    return folder.name.isdecimal() and any((folder / name).exists() for name in (TRAJECTORY, *SERIES))


def read(source: Source) -> Scan:
    folder = source.path / f"{source.id}_frames"
    if not folder.is_dir():  # The raw release has the same series one level up.
        folder = source.path
    frames, used, notes = _frames(folder)

    annotation_path = source.path / f"{source.id}_3dod_annotation.json"
    annotation = {}
    if annotation_path.exists():
        annotation = json_files.read_json(annotation_path)
    else:
        notes.append(f"it has no {annotation_path.name}, and so no objects and no questions")
    harmless = ["*_3dod_mesh.ply", *(f"{path.name}.zip" for path in folder.iterdir() if path.is_dir())]
    if folder != source.path:
        notes += unused(source.path, [folder, annotation_path], harmless)
    notes += unused(folder, [*used, annotation_path], harmless)

    objects = []
    for index, entry in enumerate(records(annotation.get("data", []), f"{annotation_path}: 'data'")):
        objects.append(_thing(entry, f"{annotation_path}: data[{index}]"))

    # Without its visit, only the release's own split keeps a video with the others of its room.
    visit = _visit(source)
    released_split = "val" if source.path.parent.name == "Validation" else "train"
    return Scan(
        id=source.id,
        group=f"visit-{visit}" if visit else source.id,
        frames=frames,
        objects=objects,
        complete=not annotation.get("skipped"),
        warnings=() if visit else (NO_VISIT,),
        notes=tuple(notes),
        split=None if visit else released_split,
    )


def _thing(entry: json_files.Json, what: str) -> Thing:
    try:
        stored = entry["segments"]["obbAligned"]
        centre = numbers(stored["centroid"], (3,), f"{what}: 'centroid'")
        size = numbers(stored["axesLengths"], (3,), f"{what}: 'axesLengths'")
        axes = numbers(stored["normalizedAxes"], (3, 3), f"{what}: 'normalizedAxes'")
    except (KeyError, TypeError) as error:
        raise UserError(f"{what} needs segments.obbAligned, with centroid, axesLengths and normalizedAxes") from error
    if (size < 0).any() or np.abs(axes @ axes.T - np.eye(3)).max() > 0.02:
        raise UserError(f"{what} needs lengths of at least 0, and axes of length 1 at right angles")
    name = label(entry.get("label"), f"{what}: 'label'")
    return Thing(name.replace("_", " "), centre, Box(centre, size, axes))


def _frames(folder: Path) -> tuple[list[Frame], list[Path], list[str]]:
    """The frames, the files that belong to them, and notes on what they lack."""
    series = next((name for name in SERIES if (folder / name).is_dir()), SERIES[0])
    images = sorted(frame_files(folder / series), key=_time)
    scan.check_counts(len(images), 0)
    pose_times, poses = read_trajectory(folder / TRAJECTORY)
    pincams = _matched(images, folder / f"{series}_intrinsics", ".pincam")
    if not pincams:
        raise UserError(f"{folder / series}_intrinsics has no .pincam for any frame, such as {images[0].name}")
    depths = _matched(images, folder / "lowres_depth", ".png")

    # The raw release does not promise every series at every time.
    frames = []
    lacking: Counter[str] = Counter()
    for image in images:
        pose = _nearest(pose_times, _time(image), POSE_WITHIN)
        if pose is None:
            frames.append(Frame(image, np.eye(3), scan.untracked()))
            continue
        if image not in pincams:
            lacking["no .pincam, and are left out"] += 1
            continue
        if depths and image not in depths:
            lacking["no depth"] += 1
        fx, fy, cx, cy = numbers_in(pincams[image], (6,))[2:]  # The first two are the width and the height.
        intrinsics = scan.checked_intrinsics(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), str(pincams[image]))
        frames.append(Frame(image, intrinsics, poses[pose], depths.get(image)))

    used = [folder / TRAJECTORY, *images, *pincams.values(), *depths.values()]
    return frames, used, [f"{count} of its frames have {what}" for what, count in lacking.items()]


def _matched(images: list[Path], folder: Path, suffix: str) -> dict[Path, Path]:
    """For each image that has one, the file of another series that was recorded at the same time."""
    paths = sorted(folder.glob(f"[!.]*{suffix}"), key=_time)
    times = np.array([_time(path) for path in paths])
    nearest = {image: _nearest(times, _time(image), SAME_TIME) for image in images}
    return {image: paths[index] for image, index in nearest.items() if index is not None}


def read_trajectory(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times, and the 4x4 pose at each. They are world-to-camera, although the release calls them positions."""
    from scipy.spatial.transform import Rotation  # SciPy is too slow to import for --help.

    times = []
    poses = []
    for where, words in words_by_line(path):
        values = numbers(words, (7,), where, finite=False)
        if np.isfinite(values).all():
            pose = np.eye(4)
            pose[:3, :3] = Rotation.from_rotvec(values[1:4]).as_matrix()
            pose[:3, 3] = values[4:]
            times.append(values[0])
            poses.append(pose)
    return np.array(times), poses


def _time(path: Path) -> float:
    return float(numbers(path.stem.rpartition("_")[2], (), f"the time in the name of {path}"))


def _nearest(times: np.ndarray, time: float, within: float) -> int | None:
    if not len(times):
        return None
    index = int(np.abs(times - time).argmin())
    return index if abs(times[index] - time) <= within else None


def _visit(source: Source) -> str | None:
    """The videos of one visit show one place. The release's table of them is in 3dod/ or raw/."""
    for folder in source.path.parents[:3]:
        for table in (folder / "metadata.csv", folder / "3dod_train_val_splits.csv"):
            if table.is_file():
                return _visits(json_files.read_text(table), table).get(source.id)
    return None


@functools.lru_cache(maxsize=1)
def _visits(text: str, table: Path) -> dict[str, str]:
    lines = [line for line in text.splitlines() if line.strip()]
    rows = csv.DictReader(lines, restval="", skipinitialspace=True)
    rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or []]
    if not {"video_id", "visit_id"} <= set(rows.fieldnames):
        raise UserError(f"{table} must start with the columns video_id and visit_id, separated by commas")
    visits = {}
    for row in rows:
        video = row["video_id"].strip().removesuffix(".0")
        visit = row["visit_id"].strip().removesuffix(".0")
        if visit.lower() not in ("", "na", "n/a", "nan", "null"):
            visits[video] = visit
    return visits
