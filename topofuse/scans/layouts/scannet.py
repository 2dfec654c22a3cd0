"""ScanNet v2: each .sens as it is, or the frames that were exported from it. Boxes are fitted to the mesh."""

import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from topofuse import media
from topofuse.common import json_files, limits
from topofuse.common.errors import UserError
from topofuse.media.images import frame_files
from topofuse.scans import scan
from topofuse.scans.boxes import fit_upright
from topofuse.scans.layouts import sens
from topofuse.scans.layouts.values import label, numbers, numbers_in, records, scan_folders, unused
from topofuse.scans.scan import Frame, Scan, Source, Thing

EXPECTED = (
    "a folder such as scans/, in which scene0000_00/ has its .sens or exported frames, and for objects its "
    ".aggregation.json, _vh_clean_2.ply and _vh_clean_2.0.010000.segs.json"
)
SCAN_NAME = re.compile(r"(scene\d{4})_\d\d")  # the room, and then the number of the rescan
TEST_ROOMS = {f"scene{number:04}" for number in range(707, 807)}  # Their annotations are not published.
DEPTH_SUFFIXES = (".png", ".pgm", ".tif", ".tiff")  # in the order of preference

# Where the SensReader, scannet_frames_25k and mmdetection3d's posed_images have each camera's matrix.
INTRINSICS = {
    "color": ("intrinsic/intrinsic_color.txt", "intrinsics_color.txt", "intrinsic.txt"),
    "depth": ("intrinsic/intrinsic_depth.txt", "intrinsics_depth.txt", "depth_intrinsic.txt"),
}
HARMLESS = ("*.sens", "*_vh_clean.ply", "*_vh_clean_2.ply", "extrinsic_*.txt", "intrinsic*_depth.txt")
# The annotation's own files, and the release's other forms of it.
ANNOTATION = ("*.aggregation.json", "*.segs.json", "*.labels.ply", "*_2d-label*.zip", "label-filt", "label")
MASKS = ("*_2d-instance*.zip", "instance-filt", "instance")

PLY_TYPES = {"float": "<f4", "float32": "<f4", "double": "<f8", "float64": "<f8", "uchar": "u1", "uint8": "u1"}
PLY_HEADER_BYTES = 65_536


def find(path: Path) -> list[Source]:
    def is_scan(folder: Path) -> bool:
        return bool(SCAN_NAME.fullmatch(folder.name)) or (folder / "pose").is_dir()

    folders = scan_folders(path.resolve(), is_scan, levels=2)
    return [Source(folder.name, folder) for folder in folders]


def _release_folder(source: Source) -> Path:
    """Where the scan's annotation is. Exports often lie apart, in a folder beside the release's scans/."""
    nearby = [parent / "scans" / source.id for parent in source.path.parents[1:3]]
    for folder in (source.path, *nearby):
        if (folder / f"{source.id}.aggregation.json").exists():
            return folder
    return source.path


def read(source: Source) -> Scan:
    release = replace(source, path=_release_folder(source))

    # A scan may have a file of `key = values` lines, with its cameras' sizes and the turn that levels it.
    settings = {}
    settings_path = source.path / f"{source.id}.txt"
    if not settings_path.exists():
        settings_path = release.path / settings_path.name
    if settings_path.exists():
        for line in json_files.lines(settings_path):
            key, _, values = line.text.partition("=")
            settings[key.strip()] = values.split()
    alignment = np.eye(4)
    if "axisAlignment" in settings:
        what = f"axisAlignment in {source.id}.txt"
        alignment = scan.checked_pose(numbers(settings["axisAlignment"], (4, 4), what), what)

    # The frames, from an export if there is one.
    sens_path = source.path / f"{source.id}.sens"
    is_flat = not (source.path / "color").is_dir() and (source.path / "intrinsic.txt").exists()
    depth_unit = 0.001
    used: list[Path] = []
    if is_flat or (source.path / "color").is_dir():
        frames, used = _exported_frames(source.path, is_flat, settings, alignment)
    elif sens_path.exists():
        frames, depth_unit = sens.read(sens_path, alignment)
    else:
        raise UserError(
            f"{source.path} has no frames: no {sens_path.name}, no color/, and no images beside an intrinsic.txt. "
            "If they were exported elsewhere, give that folder as --scans"
        )

    # posed_images draws some of the frames and numbers them anew, so that the masks' numbers mean other frames.
    objects, mask_values = _objects(release, alignment)
    masks = (_masks(source) or _masks(release)) if objects and not is_flat else {}
    frames = [replace(frame, mask=masks.get(_number(str(frame.image)))) for frame in frames]

    harmless = list(HARMLESS)
    if objects:
        harmless += ANNOTATION
    if any(frame.mask is not None for frame in frames):
        harmless += MASKS
    notes = unused(source.path, [*used, settings_path], harmless)
    room = SCAN_NAME.fullmatch(source.id)
    group = room[1] if room else source.id
    if not objects and group not in TEST_ROOMS:
        problem = f"no {source.id}.aggregation.json lists its objects, so it has no questions"
        notes += (f"{problem}; put ScanNet's files into its folder, or their scans/ beside the folder of exports",)
    return Scan(
        source.id, group, frames, objects, depth_unit, mask_values=mask_values, levelling=alignment, notes=notes
    )


# --- Frames ---


def _number(name: str) -> str:
    """Some copies pad a frame's number with zeros, and not in every folder."""
    return Path(name).stem.lstrip("0")


def _by_number(folder: Path, *suffixes: str) -> dict[str, Path]:
    """Of two files with one number, that with the earlier suffix is taken."""
    return {_number(path.name): path for suffix in reversed(suffixes) for path in folder.glob(f"[!.]*{suffix}")}


def _masks(source: Source) -> dict[str, Path | zipfile.Path]:
    """The instance masks by frame number, from their archive or from the folder that it unpacks to."""
    archive_path = source.path / f"{source.id}_2d-instance-filt.zip"
    if not archive_path.exists():
        return dict(_by_number(source.path / "instance-filt", ".png"))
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


def _intrinsics_file(folder: Path, camera: str) -> Path | None:
    return next((folder / name for name in INTRINSICS[camera] if (folder / name).exists()), None)


def _intrinsics(folder: Path, camera: str, settings: dict[str, list[str]], example: Path) -> np.ndarray:
    """Those of the "color" or "depth" camera. An export that resizes frames leaves them at the recorded size."""
    path = _intrinsics_file(folder, camera)
    if path is None:
        raise UserError(f"{folder} has no intrinsics for its {camera} frames: none of {', '.join(INTRINSICS[camera])}")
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


def _exported_frames(
    folder: Path, is_flat: bool, settings: dict[str, list[str]], alignment: np.ndarray
) -> tuple[list[Frame], list[Path]]:
    """The frames, and the files that belong to them. A flat export has N.jpg, N.txt and maybe N.png in one folder."""
    if is_flat:
        numbered = [path for path in folder.glob("*.jpg") if path.stem.isdecimal()]
        images = sorted(numbered, key=lambda path: int(path.stem))
        if not images:
            raise UserError(f"{folder} has an intrinsic.txt, and no frames such as 00000.jpg")
    else:
        images = frame_files(folder / "color")
    scan.check_counts(len(images), 0)
    poses = _by_number(folder if is_flat else folder / "pose", ".txt")
    depths = _by_number(folder if is_flat else folder / "depth", *DEPTH_SUFFIXES)
    intrinsics = _intrinsics(folder, "color", settings, images[0])

    # posed_images keeps only the colour camera's matrix. ScanNet's two cameras have all but the same field of view.
    depth_intrinsics = None
    if depths and (not is_flat or _intrinsics_file(folder, "depth")):
        depth_intrinsics = _intrinsics(folder, "depth", settings, min(depths.values()))

    frames = []
    used = [_intrinsics_file(folder, camera) for camera in INTRINSICS]
    for image in images:
        number = _number(image.name)
        world_to_camera = scan.untracked()
        if number in poses:
            camera_to_world = scan.checked_pose(numbers_in(poses[number], (4, 4), finite=False), str(poses[number]))
            world_to_camera = scan.inverted(alignment @ camera_to_world)
        frames.append(Frame(image, intrinsics, world_to_camera, depths.get(number), None, depth_intrinsics))
        used += [image, poses.get(number), depths.get(number)]
    return frames, [path for path in used if path]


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
