"""ScanNet v2, with each .sens exported to color/, depth/, pose/ and intrinsic/. Boxes are fitted to the mesh."""

import re
import zipfile
from pathlib import Path

import numpy as np

from topofuse import media
from topofuse.common import json_files, limits
from topofuse.common.errors import UserError
from topofuse.media.images import frame_files
from topofuse.scans import scan
from topofuse.scans.boxes import fit_upright
from topofuse.scans.layouts.values import label, numbers, numbers_in, records, scan_folders
from topofuse.scans.scan import Frame, Scan, Source, Thing

EXPECTED = "a folder such as scans/, with scene0000_00/color/, depth/, pose/ and intrinsic/ in it"
SCAN_NAME = re.compile(r"(scene\d{4})_\d\d")  # the room, and then the number of the rescan
PLY_TYPES = {"float": "<f4", "float32": "<f4", "double": "<f8", "float64": "<f8", "uchar": "u1", "uint8": "u1"}
PLY_HEADER_BYTES = 65_536


def find(path: Path) -> list[Source]:
    def is_scan(folder: Path) -> bool:
        return bool(SCAN_NAME.fullmatch(folder.name)) or (folder / "pose").is_dir()

    folders = scan_folders(path.resolve(), is_scan, levels=2)
    return [Source(folder.name, folder) for folder in folders]


def read(source: Source) -> Scan:
    if not (source.path / "color").is_dir():
        raise UserError(f"{source.path} has no color/; export its .sens with ScanNet's SensReader")

    # A scan may have a file of `key = values` lines, with its cameras' sizes and the turn that levels it.
    settings = {}
    settings_path = source.path / f"{source.id}.txt"
    if settings_path.exists():
        for line in json_files.lines(settings_path):
            key, _, values = line.text.partition("=")
            settings[key.strip()] = values.split()
    alignment = np.eye(4)
    if "axisAlignment" in settings:
        what = f"axisAlignment in {source.id}.txt"
        alignment = scan.checked_pose(numbers(settings["axisAlignment"], (4, 4), what), what)

    objects, mask_values = _objects(source, alignment)
    masks = _masks(source) if objects else {}
    room = SCAN_NAME.fullmatch(source.id)
    return Scan(
        id=source.id,
        group=room[1] if room else source.id,
        frames=_frames(source.path, settings, alignment, masks),
        objects=objects,
        mask_values=mask_values,
        levelling=alignment,
    )


# --- Frames ---


def _number(name: str) -> str:
    """Some copies pad a frame's number with zeros, and not in every folder."""
    return Path(name).stem.lstrip("0")


def _by_number(folder: Path, pattern: str) -> dict[str, Path]:
    return {_number(path.name): path for path in folder.glob(pattern)}


def _masks(source: Source) -> dict[str, Path | zipfile.Path]:
    """The instance masks by frame number, from their archive or from the folder that it unpacks to."""
    archive_path = source.path / f"{source.id}_2d-instance-filt.zip"
    if not archive_path.exists():
        return dict(_by_number(source.path / "instance-filt", "[!.]*.png"))
    try:
        archive = zipfile.ZipFile(archive_path)
    except zipfile.BadZipFile as error:
        raise UserError(f"cannot read {archive_path}: {error}") from error
    root = zipfile.Path(archive)
    masks: dict[str, Path | zipfile.Path] = {}
    for member in archive.infolist():
        if member.filename.endswith(".png"):
            limits.check(f"{archive_path}/{member.filename}", member.file_size, limits.FILE_BYTES, "bytes")
            masks[_number(member.filename)] = root / member.filename
    return masks


def _intrinsics(folder: Path, camera: str, settings: dict[str, list[str]], example: Path) -> np.ndarray:
    """Those of the "color" or "depth" camera. An export that resizes frames leaves them at the recorded size."""
    path = folder / "intrinsic" / f"intrinsic_{camera}.txt"
    intrinsics = scan.checked_intrinsics(numbers_in(path, (4, 4))[:3, :3], str(path))
    if f"{camera}Width" not in settings:
        return intrinsics
    recorded = settings[f"{camera}Width"] + settings.get(f"{camera}Height", [])
    width, height = numbers(recorded, (2,), f"{camera}Width and {camera}Height")
    size = media.open_frames(example).size(0)

    # Some copies did rescale them. Their principal point is then nearer the middle of the exported frame.
    if abs(intrinsics[0, 2] - size[0] / 2) <= abs(intrinsics[0, 2] - width / 2) or min(width, height) < 1:
        return intrinsics
    return scan.rescaled(intrinsics, (width, height), size)


def _frames(
    folder: Path, settings: dict[str, list[str]], alignment: np.ndarray, masks: dict[str, Path | zipfile.Path]
) -> list[Frame]:
    images = frame_files(folder / "color")
    scan.check_counts(len(images), 0)
    poses = _by_number(folder / "pose", "[!.]*.txt")
    depths = _by_number(folder / "depth", "[!.]*.png")
    intrinsics = _intrinsics(folder, "color", settings, images[0])
    depth_intrinsics = _intrinsics(folder, "depth", settings, min(depths.values())) if depths else None

    frames = []
    for image in images:
        number = _number(image.name)
        world_to_camera = scan.untracked()
        if number in poses:
            camera_to_world = scan.checked_pose(numbers_in(poses[number], (4, 4), finite=False), str(poses[number]))
            world_to_camera = scan.inverted(alignment @ camera_to_world)
        frame = Frame(image, intrinsics, world_to_camera, depths.get(number), masks.get(number), depth_intrinsics)
        frames.append(frame)
    return frames


# --- Objects ---


def _whole_numbers(value: object, what: str) -> np.ndarray:
    if not isinstance(value, list):
        raise UserError(f"{what} must be a list of numbers")
    return numbers(value, (len(value),), what).astype(int)


def _objects(source: Source, alignment: np.ndarray) -> tuple[list[Thing], dict[int, int]]:
    """The objects, and which of them each value of a mask stands for. The test split's scans have none."""
    path = source.path / f"{source.id}.aggregation.json"
    if not path.exists():
        return [], {}
    groups = records(json_files.read_json(path).get("segGroups"), f"{path}: 'segGroups'")
    scan.check_counts(0, len(groups))

    vertices = _vertices(source.path / f"{source.id}_vh_clean_2.ply")  # (n, 3)
    vertices = vertices @ alignment[:3, :3].T + alignment[:3, 3]
    segments_path = source.path / f"{source.id}_vh_clean_2.0.010000.segs.json"
    segment_of = _whole_numbers(json_files.read_json(segments_path).get("segIndices"), f"{segments_path}: 'segIndices'")
    if len(segment_of) != len(vertices):
        raise UserError(f"{segments_path} has {len(segment_of)} vertices, and the mesh has {len(vertices)}")

    objects: list[Thing] = []
    mask_values = {}
    value_of: dict[tuple[str, bytes], int] = {}
    for index, group in enumerate(groups):
        what = f"{path}: segGroups[{index}]"
        name = label(group.get("label"), f"{what}.label")
        segments = _whole_numbers(group.get("segments"), f"{what}.segments")
        identity = (name, np.sort(segments).tobytes())
        if identity not in value_of:  # scene0217_00 lists every object twice.
            own_vertices = vertices[np.isin(segment_of, segments)]
            if len(own_vertices):
                box = fit_upright(own_vertices)
                objects.append(Thing(name, box.centre, box))
            else:  # Masks and depth have to place it.
                objects.append(Thing(name, None))
            value_of[identity] = len(objects)
        object_id = int(numbers(group.get("objectId"), (), f"{what}.objectId"))
        mask_values[object_id + 1] = value_of[identity]
    return objects, mask_values


# --- The mesh ---


def _vertices(path: Path) -> np.ndarray:
    """The vertices (n, 3) of a little-endian binary PLY file, which is how ScanNet stores its meshes."""
    with path.open("rb") as file:
        start = file.read(PLY_HEADER_BYTES)
    header, end, _ = start.partition(b"end_header\n")
    lines = [line.split() for line in header.decode("latin-1").splitlines()]
    if not end or ["format", "binary_little_endian", "1.0"] not in lines:
        raise UserError(f"{path} is not a little-endian binary PLY file")

    # The header's first element says how many vertices there are, and its properties say how each is stored.
    elements = []
    fields = []
    try:
        for words in lines:
            if words[:1] == ["element"]:
                elements.append(words)
            elif words[:1] == ["property"] and len(elements) == 1:
                fields.append((words[2], PLY_TYPES[words[1]]))
        count = int(elements[0][2])
        vertex = np.dtype(fields)
        positions = vertex[["x", "y", "z"]]
    except (LookupError, ValueError) as error:
        raise UserError(f"{path} must start with vertices that have x, y and z, and only floats and bytes") from error
    offset = len(header) + len(end)
    if not 0 <= count * vertex.itemsize <= path.stat().st_size - offset:
        raise UserError(f"{path} is cut short: it does not hold its {count:,} vertices")

    stored = np.fromfile(path, positions, count, offset=offset)
    vertices = np.column_stack([stored["x"], stored["y"], stored["z"]]).astype(float)
    if not np.isfinite(vertices).all():
        raise UserError(f"{path} has a vertex that is not finite")
    return vertices
