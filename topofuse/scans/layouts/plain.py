"""A user's own captures: a table with one scan a row. docs/scans.md lists its fields."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from topofuse.common import fields, json_files, limits, table_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.scans import scan
from topofuse.scans.boxes import Box, yaw_axes
from topofuse.scans.layouts.values import label, numbers, records
from topofuse.scans.scan import Frame, Scan, Source, Thing

EXPECTED = "a JSON Lines file with one scan a line, or another table with one a row"
SCAN_KEYS = ("id", "group", "split", "up", "depth_unit", "complete", "frames", "objects")
SPLITS = {"train": "train", "val": "val", "test": "val"}
FRAME_KEYS = ("image", "depth", "mask", "intrinsics", "camera_to_world", "world_to_camera")
OBJECT_KEYS = ("name", "centre", "size", "yaw")


def _rows(path: Path) -> Iterator[tuple[int, Json, int, str | None]]:
    """Each scan's number and fields, and the offset or the text from which it can be read again."""
    suffix = path.suffix.lower()
    if suffix in table_files.SUFFIXES and suffix != ".txt" and not json_files.holds_lines(path):
        for record in table_files.read(path):
            row = {key: fields.unpacked(value) for key, value in record.values.items()}
            yield record.number, row, 0, json.dumps(row)
        return

    # JSON Lines may be of any size, so only the place of each line is kept.
    for number, offset, line in json_files.lines(path, limits.SCAN_CHARACTERS):
        if line.strip() in ("[", "{"):
            raise UserError(f"{path}:{number} starts JSON that spans several lines; write each scan as one line")
        yield number, json_files.parse(line, f"{path}:{number}", dict), offset, None


def find(path: Path) -> list[Source]:
    if path.is_dir():
        return []
    sources = []
    line_of: dict[str, int] = {}
    for number, row, offset, text in _rows(path):
        scan_id = label(row.get("id"), f"{path}:{number}: 'id'")
        if scan_id in line_of:
            raise UserError(f"{path}:{number}: the id {scan_id!r} is used on line {line_of[scan_id]} too")
        line_of[scan_id] = number
        sources.append(Source(scan_id, path, offset, text))
    return sources


def read(source: Source) -> Scan:
    text = source.row or next(json_files.lines(source.path, limits.SCAN_CHARACTERS, source.offset)).text
    row = _given(json_files.parse(text, source.path, dict), SCAN_KEYS, "the scan")
    frame_rows = records(row.get("frames"), "'frames'")
    object_rows = records(row.get("objects", []), "'objects'")
    scan.check_counts(len(frame_rows), len(object_rows))

    depth_unit = float(numbers(row.get("depth_unit", 0.001), (), "'depth_unit'"))
    if depth_unit <= 0:
        raise UserError("'depth_unit' must be above 0")
    complete = row.get("complete", True)
    complete = {"true": True, "false": False}.get(str(complete).lower(), complete)  # a spreadsheet's cells are text
    if complete not in (True, False):
        raise UserError(f"'complete' must be true or false, not {complete!r}")
    split = label(row["split"], "'split'").casefold() if "split" in row else None
    if split not in (None, *SPLITS):
        raise UserError(f"'split' must be train, val or test, not {row['split']!r}")
    levelling = _levelling(numbers(row.get("up", [0, 0, 1]), (3,), "'up'"))

    frames = []
    for index, frame_row in enumerate(frame_rows):
        frames.append(_frame(frame_row, source.path.parent, levelling, f"frames[{index}]"))
    objects = []
    for index, object_row in enumerate(object_rows):
        objects.append(_thing(object_row, levelling, f"objects[{index}]"))
    return Scan(
        id=source.id,
        group=label(row.get("group", source.id), "'group'"),
        frames=frames,
        objects=objects,
        depth_unit=depth_unit,
        complete=bool(complete),
        levelling=levelling,
        up_is_known=False,
        notes=(*_unread_keys(row, frame_rows, object_rows), *_unused_series(frames)),
        split=SPLITS[split] if split else None,
    )


def _unread_keys(row: Json, frame_rows: list[Json], object_rows: list[Json]) -> list[str]:
    warnings = []
    for what, entries, known in (
        ("the scan", [row], SCAN_KEYS),
        ("a frame", frame_rows, FRAME_KEYS),
        ("an object", object_rows, OBJECT_KEYS),
    ):
        keys = {key for entry in entries for key, value in entry.items() if not fields.is_empty(value)}
        if unread := sorted(keys - {*known, "id"} - fields.HARMLESS):
            warnings.append(f"not read in {what}: {', '.join(map(repr, unread))}; its keys are {', '.join(known)}")
    return warnings


def _unused_series(frames: list[Frame]) -> list[str]:
    """Folders of depth or masks that lie with the images, where no frame names any."""
    warnings = []
    for key in ("depth", "mask"):
        if not frames or any(getattr(frame, key) for frame in frames):
            continue
        images = Path(str(frames[0].image)).parent  # this layout has only plain files
        folders = [*images.glob(f"{key}*/"), *images.parent.glob(f"{key}*/")]
        if found := [folder for folder in folders if folder != images and any(folder.glob("[!.]*"))]:
            warnings.append(f"{found[0].name}/ is not used, since no frame has a {key!r}")
    return warnings


def _given(row: Json, known: tuple[str, ...], what: str) -> Json:
    """The fields that have a value. A misspelt key is refused, so that it does not become a default."""
    for key in row:
        if key in known:
            continue
        absent = [name for name in known if name not in row]
        bare = re.sub(r"_(path|file|filename)$", "", key.strip().lower())
        meant = difflib.get_close_matches(bare, absent, n=1, cutoff=0.83)
        if meant:
            raise UserError(f"{what} has the key {key!r}; write it as {meant[0]!r}")
    return {key: value for key, value in row.items() if value not in (None, "")}


def _levelling(up: np.ndarray) -> np.ndarray:
    """The 4x4 rotation that sends `up` to z. The x axis keeps its bearing, since a yaw is measured from it."""
    if np.linalg.norm(up) < 1e-9:
        raise UserError("'up' must be a direction, such as [0, 1, 0]")
    z = up / np.linalg.norm(up)
    bearing = np.array([1, 0, 0] if abs(z[0]) < 0.999 else [0, 1, 0])
    x = bearing - (bearing @ z) * z
    x /= np.linalg.norm(x)
    rotation = np.eye(4)
    rotation[:3, :3] = [x, np.cross(z, x), z]
    return rotation


def _path(row: Json, key: str, folder: Path, what: str) -> Path | None:
    if key not in row:
        return None
    if not isinstance(row[key], str) or "\0" in row[key]:
        raise UserError(f"{what}.{key} must be a path")
    return folder / row[key].strip().replace("\\", "/")


def _pose(row: Json, what: str) -> np.ndarray:
    """The 4x4 world-to-camera matrix, from whichever form is given. A null marks a frame whose tracking was lost."""
    if "camera_to_world" not in row and "world_to_camera" not in row:
        raise UserError(f"{what} needs 'camera_to_world' or 'world_to_camera'")
    poses = []
    for key in ("world_to_camera", "camera_to_world"):
        if row.get(key) is not None:
            matrix = numbers(row[key], (4, 4), f"{what}.{key}", finite=False)
            matrix = scan.checked_pose(matrix, f"{what}.{key}")
            poses.append(matrix if key == "world_to_camera" else scan.inverted(matrix))
    if not poses:
        return scan.untracked()
    if not np.allclose(poses[0], poses[-1], atol=0.01, equal_nan=True):
        raise UserError(f"{what}: 'camera_to_world' is not the inverse of 'world_to_camera'; give only one")
    return poses[0]


def _frame(row: Json, folder: Path, levelling: np.ndarray, what: str) -> Frame:
    given = _given(row, FRAME_KEYS, what)
    image = _path(given, "image", folder, what)
    if image is None:
        raise UserError(f"{what} needs an 'image'")
    intrinsics = numbers(given.get("intrinsics"), (3, 3), f"{what}.intrinsics")
    return Frame(
        image=image,
        intrinsics=scan.checked_intrinsics(intrinsics, f"{what}.intrinsics"),
        world_to_camera=_pose(row, what) @ levelling.T,
        depth=_path(given, "depth", folder, what),
        mask=_path(given, "mask", folder, what),
    )


def _thing(row: Json, levelling: np.ndarray, what: str) -> Thing:
    row = _given(row, OBJECT_KEYS, what)
    name = label(row.get("name"), f"{what}.name")
    centre = None
    if "centre" in row:
        centre = levelling[:3, :3] @ numbers(row["centre"], (3,), f"{what}.centre")
    if "size" not in row:
        return Thing(name, centre)

    size = numbers(row["size"], (3,), f"{what}.size")
    if (size < 0).any() or not size.any():
        raise UserError(f"{what}.size must be three lengths, none below 0 and not all 0")
    yaw = float(numbers(row.get("yaw", 0), (), f"{what}.yaw"))
    if abs(yaw) > 4 * np.pi:
        raise UserError(f"{what}.yaw is {yaw:g}, which looks like degrees; give it in radians")
    box = Box(np.zeros(3) if centre is None else centre, size, yaw_axes(yaw))
    return Thing(name, centre, box)
