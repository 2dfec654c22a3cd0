"""ARKitScenes' 3DOD release: RGB-D videos from an iPad with 3D boxes, and no masks."""

import csv
import functools
from pathlib import Path

import numpy as np

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.media.images import frame_files
from topofuse.scans import scan
from topofuse.scans.boxes import Box
from topofuse.scans.layouts.values import label, numbers, numbers_in, records, scan_folders, words_by_line
from topofuse.scans.scan import Frame, Scan, Source, Thing

EXPECTED = "a folder such as 3dod/, with Training/<id>/<id>_frames/ below it"
POSE_WITHIN = 0.005  # seconds between a frame and its pose
INTRINSICS_WITHIN = 0.0015  # A .pincam's time can be a millisecond off its frame's.
NO_VISIT = "no metadata.csv gives its visit_id, so other videos of the same room may fall into another split"


def find(path: Path) -> list[Source]:
    folders = scan_folders(path.resolve(), _is_video, levels=3)
    return [Source(folder.name, folder) for folder in folders]


def _is_video(folder: Path) -> bool:
    return (folder / f"{folder.name}_frames").is_dir() or (folder / f"{folder.name}_3dod_annotation.json").is_file()


def read(source: Source) -> Scan:
    annotation_path = source.path / f"{source.id}_3dod_annotation.json"
    annotation = json_files.read_json(annotation_path)
    objects = []
    for index, entry in enumerate(records(annotation.get("data", []), f"{annotation_path}: 'data'")):
        objects.append(_thing(entry, f"{annotation_path}: data[{index}]"))

    # Without its visit, only the release's own split keeps a video with the others of its room.
    visit = _visit(source)
    released_split = "val" if source.path.parent.name == "Validation" else "train"
    return Scan(
        id=source.id,
        group=f"visit-{visit}" if visit else source.id,
        frames=_frames(source.path / f"{source.id}_frames"),
        objects=objects,
        complete=not annotation.get("skipped"),
        warnings=() if visit else (NO_VISIT,),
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


def _frames(folder: Path) -> list[Frame]:
    images = sorted(frame_files(folder / "lowres_wide"), key=_time)
    scan.check_counts(len(images), 0)
    pose_times, poses = read_trajectory(folder / "lowres_wide.traj")
    pincams = list((folder / "lowres_wide_intrinsics").glob("[!.]*.pincam"))
    pincam_times = np.array([_time(path) for path in pincams])
    has_depth = (folder / "lowres_depth").is_dir()

    frames = []
    for image in images:
        pose = _nearest(pose_times, _time(image), POSE_WITHIN)
        if pose is None:
            frames.append(Frame(image, np.eye(3), scan.untracked()))
            continue
        pincam = _nearest(pincam_times, _time(image), INTRINSICS_WITHIN)
        if pincam is None:
            raise UserError(f"{folder / 'lowres_wide_intrinsics'} has no .pincam for {image.name}")
        fx, fy, cx, cy = numbers_in(pincams[pincam], (6,))[2:]  # The first two are the width and the height.
        intrinsics = scan.checked_intrinsics(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), str(pincams[pincam]))
        depth = folder / "lowres_depth" / f"{image.stem}.png" if has_depth else None
        frames.append(Frame(image, intrinsics, poses[pose], depth))
    return frames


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
    """The videos of one visit show one place. The release's table of them is in 3dod/."""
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
