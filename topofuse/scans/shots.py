"""A shot is a scan's frame with its pixels loaded: image, depth and mask, which turn together with its camera."""

import math
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from topofuse.common.errors import UserError
from topofuse.common.json_files import Readable
from topofuse.data import marks
from topofuse.media.images import Blob, open_images, readable, to_rgb
from topofuse.scans import planes
from topofuse.scans.scan import Frame, Scan, content, rescaled

COPIED_AS = {".png": ".png", ".jpg": ".jpg", ".jpeg": ".jpg"}
MISSING = 65535  # in a depth file, as is 0
SKY = 1e9  # Renderers give a ray that meets nothing a depth beyond this.
STEEP = math.sin(math.radians(65))  # A camera that is pitched further than this says little about which way is up.

# The world's up direction in the camera's x and y, for a frame that needs 0, 1, 2 or 3 clockwise quarter turns.
UP_IN_IMAGE = np.array([[0, -1], [-1, 0], [0, 1], [1, 0]])
CLOCKWISE = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])  # The new (x, y) is (-y, x).
UNDO_EXIF = {6: 3, 8: 1}  # the clockwise quarter turns from what a viewer shows back to the stored pixels


@dataclass(frozen=True)
class Shot:
    file: Path | Blob
    picture: Image.Image  # as a viewer shows the file
    turns: int  # the clockwise quarter turns that bring the picture into line with the fields below
    intrinsics: np.ndarray  # (3, 3)
    world_to_camera: np.ndarray  # (4, 4)
    depth: np.ndarray | None = None  # (h, w) in metres and 0 where missing; it covers the image's field of view
    mask: np.ndarray | None = None  # (height, width): an object's index + 1

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.picture.size
        return (height, width) if self.turns % 2 else (width, height)

    @property
    def pixels(self) -> np.ndarray:
        """The picture, turned into line with the other fields."""
        return np.rot90(np.asarray(self.picture), -self.turns)


# --- Loading ---


def load(scan: Scan, frame: Frame) -> Shot:
    file = content(frame.image)
    picture = open_images([file], to_rgb)[0]
    shot = Shot(file, picture, _exif_turns(file, frame, picture.size), frame.intrinsics, frame.world_to_camera)
    if frame.depth is not None:
        values = planes.read(content(frame.depth), "depth").astype(float)
        known = (values > 0) & (values < SKY) & (values != MISSING)
        depth = np.where(known, values, 0).astype(np.float32) * np.float32(scan.depth_unit)  # metres
        if frame.depth_intrinsics is None:
            _check_proportions(frame.depth, depth, shot.size)
        else:
            depth = _in_view_of(shot, depth, frame.depth_intrinsics)
        if depth.shape[1] > shot.size[0]:
            depth = resized(depth, shot.size)
        shot = replace(shot, depth=depth)
    if frame.mask is not None:
        mask = _indices(frame.mask, scan)
        _check_proportions(frame.mask, mask, shot.size)
        shot = replace(shot, mask=resized(mask, shot.size))
    return shot


def _exif_turns(file: Path | Blob, frame: Frame, size: tuple[int, int]) -> int:
    """Phones calibrate the sensor's pixels, and leave it to an EXIF tag to turn them. The principal point tells."""
    width, height = size
    principal = frame.intrinsics[:2, 2]
    if math.dist(principal, (width / 2, height / 2)) <= math.dist(principal, (height / 2, width / 2)):
        return 0
    with Image.open(readable(file)) as image:
        return UNDO_EXIF.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)


def _indices(path: Readable, scan: Scan) -> np.ndarray:
    values = planes.read(content(path), "mask")
    if values.dtype.kind == "f" or values.min() < 0:
        raise UserError(f"the mask {path} must hold whole numbers from 0 up")
    highest = max(scan.mask_values) if scan.mask_values else len(scan.objects)
    if values.max() > highest:
        raise UserError(f"the mask {path} has the value {values.max()}, and the scan's objects end at {highest}")
    indices = values.astype(np.uint16)
    if not scan.mask_values:
        return indices
    table = [scan.mask_values.get(value, 0) for value in range(int(indices.max()) + 1)]
    return np.array(table, np.uint16)[indices]


def _check_proportions(path: object, values: np.ndarray, size: tuple[int, int]) -> None:
    height, width = values.shape
    if not math.isclose(width / height, size[0] / size[1], rel_tol=0.05):
        raise UserError(f"{path} is {width} x {height}, which is not the shape of its image, {size[0]} x {size[1]}")


def _in_view_of(shot: Shot, depth: np.ndarray, depth_intrinsics: np.ndarray) -> np.ndarray:
    """Depth from a second camera in the same place, resampled to the image's field of view."""
    scale = min(depth_intrinsics[0, 0] / shot.intrinsics[0, 0], 1)  # This keeps the size of the depth's pixels.
    size = (max(round(scale * shot.size[0]), 1), max(round(scale * shot.size[1]), 1))
    to_source = depth_intrinsics @ np.linalg.inv(rescaled(shot.intrinsics, shot.size, size))
    columns = np.floor(to_source[0, 0] * (np.arange(size[0]) + 0.5) + to_source[0, 2]).astype(int)
    rows = np.floor(to_source[1, 1] * (np.arange(size[1]) + 0.5) + to_source[1, 2]).astype(int)
    height, width = depth.shape
    bordered = np.pad(depth, 1)  # What the depth camera does not see reads from this border of zeros.
    return bordered[rows.clip(-1, height) + 1][:, columns.clip(-1, width) + 1]


def resized(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A mask or a depth map at another (width, height). Values are picked, since a blend of two means nothing."""
    height, width = values.shape
    if (width, height) == size:
        return values
    columns = ((np.arange(size[0]) + 0.5) * width / size[0]).astype(int)
    rows = ((np.arange(size[1]) + 0.5) * height / size[1]).astype(int)
    return values[rows][:, columns]


# --- Turning upright ---


def turns_to_upright(frames: Sequence[Frame]) -> int:
    """The clockwise quarter turns that most of these frames need, going by their poses."""
    up = np.stack([frame.world_to_camera[:3, 2] for frame in frames])  # (n, 3), in each camera's axes
    level = up[np.abs(up[:, 2]) < STEEP]
    votes = (level[:, :2] @ UP_IN_IMAGE.T).argmax(1)
    return int(np.bincount(votes, minlength=4).argmax())


def turned(shot: Shot, turns: int) -> Shot:
    """The same view from a camera that is rolled so that its image turns clockwise by `turns` quarters."""
    for _ in range(turns):
        fx, fy = np.diag(shot.intrinsics)[:2]
        cx, cy = shot.intrinsics[:2, 2]
        height = shot.size[1]
        shot = replace(
            shot,
            turns=(shot.turns + 1) % 4,
            intrinsics=np.array([[fy, 0, height - 1 - cy], [0, fx, cx], [0, 0, 1]]),
            world_to_camera=CLOCKWISE @ shot.world_to_camera,
            depth=None if shot.depth is None else np.rot90(shot.depth, -1),
            mask=None if shot.mask is None else np.rot90(shot.mask, -1),
        )
    return shot


# --- Saving ---


def save_image(shot: Shot, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    suffix = COPIED_AS.get(Path(str(shot.file)).suffix.lower())
    if not suffix or shot.turns:
        _save_png(shot.pixels, stem)
    elif isinstance(shot.file, Path):  # A copy is fast, and has the original's pixels, so cached features serve both.
        shutil.copyfile(shot.file, stem.with_suffix(suffix))
    else:
        stem.with_suffix(suffix).write_bytes(shot.file.data)


def save_marked(shot: Shot, points: np.ndarray, rng: np.random.Generator, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    # A JPEG blurs thin red lines, and the marked pictures that a model will meet are JPEGs.
    marks.drawn(Image.fromarray(shot.pixels), points, rng).save(stem.with_suffix(".jpg"), quality=90)


def save_mask(mask: np.ndarray, objects: int, stem: Path) -> None:
    _save_png(mask.astype(np.uint8 if objects < 256 else np.uint16), stem)


def save_depth(shot: Shot, stem: Path) -> None:
    """In millimetres. What 16 bits cannot hold is missing, as is the whole of a frame that came without depth."""
    width, height = shot.size
    millimetres = np.zeros((height, width)) if shot.depth is None else np.rint(shot.depth * 1000)
    _save_png(np.where(millimetres < MISSING, millimetres, 0).astype(np.uint16), stem)


def _save_png(pixels: np.ndarray, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(stem.with_suffix(".png"), compress_level=1, compress_type=zlib.Z_RLE)
