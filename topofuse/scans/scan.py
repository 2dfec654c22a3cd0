"""A scan as every layout's reader returns it. No pixels are loaded yet, and the world has z up and is in metres."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from topofuse.common import files, limits
from topofuse.common.errors import UserError, explain
from topofuse.common.json_files import Json, Readable
from topofuse.media.images import Blob
from topofuse.scans.boxes import Box


class BadScan(UserError):
    """One scan's files cannot be used. The import goes on without it, whereas a failed write stops the import."""


@contextmanager
def reading() -> Iterator[None]:
    """Blame the scan for whatever cannot be read in this block."""
    try:
        yield
    except (UserError, OSError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, OSError) and error.filename:
            raise BadScan(f"cannot read {error.filename}: {error.strerror}") from error
        raise BadScan(explain(error)) from error


def content(file: Readable) -> Path | Blob:
    """A frame's file as a decoder takes it. One that lies inside another is read only now."""
    return file if isinstance(file, Path) else Blob(file.read_bytes(), str(file))


def hashable(file: Readable | None) -> Path | bytes | None:
    """A frame's file as `files.digest` takes it."""
    return file if file is None or isinstance(file, Path) else file.read_bytes()


@dataclass(frozen=True)
class Source:
    """Where one scan is. Those of a whole collection are held at once."""

    id: str
    path: Path
    offset: int = 0  # where the scan starts in a file that holds many
    row: str | None = None  # the scan itself as JSON, where its table has no such place


@dataclass(frozen=True, slots=True)
class Frame:
    image: Readable  # a path, or a part of an archive or of a .sens
    intrinsics: np.ndarray  # (3, 3), in the image's pixels
    world_to_camera: np.ndarray  # (4, 4); not finite where tracking was lost
    depth: Readable | None = None
    mask: Readable | None = None
    depth_intrinsics: np.ndarray | None = None  # (3, 3), where depth has a field of view of its own


@dataclass(frozen=True)
class Thing:
    """One object. Where its centre is None, masks and depth have to place it, and its box with it."""

    name: str
    centre: np.ndarray | None  # (3,)
    box: Box | None = None
    category: str | None = None  # what it is counted as, if not by its name

    @property
    def position(self) -> np.ndarray:
        """The centre of an object that has been placed."""
        assert self.centre is not None
        return self.centre

    def as_json(self) -> Json:
        """Its entry in scene.json."""
        entry = {"name": self.name, "world_position": self.position.tolist(), "labels": {"category": self.name}}
        if self.box is not None:
            entry["box"] = self.box.as_json()
        return entry


@dataclass(frozen=True)
class Scan:
    id: str
    group: str  # the place that it shows
    frames: list[Frame]
    objects: list[Thing]
    depth_unit: float = 0.001  # metres
    complete: bool = True  # whether every instance of each named kind is listed
    mask_values: dict[int, int] | None = None  # from a mask file's value to the object's index + 1, if they differ
    levelling: np.ndarray = field(default_factory=lambda: np.eye(4))  # from the files' world to this one
    up_is_known: bool = True  # whether the layout fixes which way is up, so that a user cannot have it wrong
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # warnings of files that are unused or absent, which are no part of its folder
    split: str | None = None  # "train" or "val", if it asks for one


def untracked() -> np.ndarray:
    return np.full((4, 4), np.nan)


def checked_pose(matrix: np.ndarray, what: str) -> np.ndarray:
    """A rigid 4x4 matrix as it is, or `untracked()` for the ways in which trackers mark a lost frame."""
    if not np.isfinite(matrix).all() or not matrix[:3].any():
        return untracked()
    if np.abs(matrix[3] - [0, 0, 0, 1]).max() > 1e-4:
        raise UserError(f"{what} must end in the row 0, 0, 0, 1; if that is its last column, transpose it")
    rotation = matrix[:3, :3]
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.02:
        raise UserError(f"{what} must be a rotation and a translation, with no scale")
    if np.linalg.det(rotation) < 0:
        raise UserError(f"{what} is a mirror image; the world and the camera must both be right-handed")
    return matrix


def inverted(pose: np.ndarray) -> np.ndarray:
    return np.linalg.inv(pose) if np.isfinite(pose).all() else pose


def checked_intrinsics(matrix: np.ndarray, what: str) -> np.ndarray:
    has_form = matrix[1, 0] == 0 and np.allclose(matrix[2], [0, 0, 1])
    if not (np.isfinite(matrix).all() and has_form and matrix[0, 0] > 0 and matrix[1, 1] > 0):
        raise UserError(f"{what} must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with fx and fy above 0")
    return matrix


def rescaled(intrinsics: np.ndarray, size: tuple[int, int], new_size: tuple[int, int]) -> np.ndarray:
    """The intrinsics (3, 3) of the same view at another (width, height)."""
    return np.diag([new_size[0] / size[0], new_size[1] / size[1], 1]) @ intrinsics


def check_counts(frames: int, objects: int) -> None:
    limits.check("it", frames, limits.SCAN_FRAMES, "frames", "thin them out, or cut the scan in parts")
    limits.check("it", objects, limits.SCAN_OBJECTS, "objects")


def tracked(scan: Scan) -> Scan:
    """The scan without the frames that have no pose."""
    frames = [frame for frame in scan.frames if np.isfinite(frame.world_to_camera).all()]
    if not frames:
        raise UserError(f"none of its {len(scan.frames)} frames has a pose")
    return replace(scan, frames=frames)


def fingerprint(scan: Scan, clips: list[list[Frame]]) -> str:
    """Names all that a scan's folder is made from: its settings, objects and poses, and the bytes of its clips."""
    settings = [scan.group, scan.depth_unit, scan.complete, scan.mask_values, scan.warnings]
    objects = [thing.as_json() for thing in scan.objects]
    poses = np.stack([frame.world_to_camera for frame in scan.frames])
    digest = files.digest(settings, objects, poses.tobytes(), scan.levelling.tolist(), list(map(len, clips)))
    for frame in itertools.chain(*clips):
        stored = map(hashable, (frame.image, frame.depth, frame.mask))
        depth_intrinsics = None if frame.depth_intrinsics is None else frame.depth_intrinsics.tolist()
        digest = files.digest(digest, *stored, frame.intrinsics.tolist(), depth_intrinsics)
    return digest
