"""The 3D points under a frame of a scene folder, from the depth and cameras that lie beside it: `--geometry depth`.

They travel in the view's `info`, so they go wherever the view goes.

Axes: K samples along each side of a view.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.data.cameras import to_camera, unproject
from topofuse.data.scenes import Camera, Clip
from topofuse.media.images import POINTS, SOURCE, frame_files

SIDE = 256  # K
ADVICE = "--geometry depth takes frames of a folder from import_scans.py, or from render_scenes.py --depth"


def _clip_with_depth(frames: Path) -> Clip | None:
    """The clip whose frame folder this is, as far as its place tells."""
    frames = frames.absolute()
    trajectory = re.fullmatch(r"t(\d+)", frames.parent.name)
    if not trajectory or frames.name != "frames":
        return None
    clip = Clip(frames.parent.parent.name, int(trajectory[1]), split="", folder=frames, names=(), coords=())
    return clip if clip.has_depth else None


def check_any(media: Iterable[Path], what: str) -> None:
    """Refuse media of which no frame folder or frame has depth, ahead of any weights."""
    if not any(_clip_with_depth(path) or _clip_with_depth(path.parent) for path in media):
        raise UserError(f"the model needs depth, and {what} has none; {ADVICE}")


def digest(media: Iterable[Path]) -> str:
    """Names the depth and the cameras of these frame folders or frames."""
    clips = filter(None, (_clip_with_depth(path) or _clip_with_depth(path.parent) for path in media))
    paths = [
        path for clip in dict.fromkeys(clips) for path in (clip.scene_file, *frame_files(clip.folder.parent / "depth"))
    ]
    return files.digest(*paths)[:12]


def locate(frames: Sequence[object]) -> list[tuple[Clip, Path, Camera]]:
    """For each frame's source, its clip, its file and its camera. They must be of one scene, with depth."""
    cameras: dict[Path, Camera] = {}
    scenes = set()
    found = []
    for path in frames:
        clip = _clip_with_depth(path.parent) if isinstance(path, Path) else None
        if not isinstance(path, Path) or not clip:
            raise UserError(
                f"the model needs depth, and {path if isinstance(path, Path) else 'this media'} has none; {ADVICE}"
            )
        if path not in cameras:
            of_clip = clip.cameras(None)
            if of_clip is None:
                raise UserError(f"{clip.scene_file} needs a camera for every frame of trajectory {clip.trajectory}")
            cameras.update(zip(frame_files(path.parent), of_clip, strict=True))
        scenes.add(clip.scene_file.resolve())
        found.append((clip, path, cameras[path]))
    if len(scenes) > 1:
        raise UserError("the model needs depth in one set of axes, and these images are of different scenes")
    return found


def attach(images: Sequence[Image], views: Sequence[Image], numbered_views: Sequence[Image]) -> None:
    """Give each view its points (K, K, 3) in the first image's camera, with NaN where depth is missing.

    A numbered view says which pixel of the image each of the view's came from, counting from 1, and is 0 in padding.
    """
    located = locate([image.info.get(SOURCE) for image in images])
    _, _, (_, first_pose) = located[0]
    spots = (np.arange(SIDE) + 0.5) / SIDE
    for image, view, numbered, (clip, path, camera) in zip(images, views, numbered_views, located, strict=True):
        rows = (spots * view.height).astype(int)
        columns = (spots * view.width).astype(int)
        source = np.asarray(numbered)[rows[:, None], columns] - 1  # (K, K)
        pixels, depth = depth_at(source, image.size, clip.depth_of(path))
        points = to_camera(unproject(pixels, depth, *camera), first_pose)
        points[source < 0] = np.nan
        view.info[POINTS] = points.astype(np.float32)


def depth_at(source: np.ndarray, size: tuple[int, int], depth_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For flat indices (...) into a frame of this size: the pixels' centres (..., 2), and their depth (...)."""
    width, height = size
    y, x = np.divmod(source, width)
    pixels = np.stack([x, y], -1) + 0.5
    depth_rows = (pixels[..., 1] * depth_map.shape[0] / height).astype(int)
    depth_columns = (pixels[..., 0] * depth_map.shape[1] / width).astype(int)
    return pixels, depth_map[depth_rows, depth_columns]
