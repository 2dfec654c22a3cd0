"""The 3D points under a frame of a scene folder, from the depth and the cameras that lie beside it.

The frame's pixels are sampled in one of two ways, and then measured alike:

attach          an even grid over the whole view, for `--geometry depth`
measure_tokens  an even grid over the pixels that feed each visual token, for `--pool tokens` and `--read-depth`

Axes: K samples along one side of a view, k along one side of a token.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.data.cameras import to_camera, unproject
from topofuse.data.scenes import Camera, Clip
from topofuse.media import open_frames
from topofuse.media.images import POINTS, SOURCE, frame_files, spaced

VIEW_SIDE = 256  # K
TOKEN_SIDE = 24  # k

# The channels of a pixel's measurement, and of a token's.
WORLD = slice(0, 3)
DEPTH = 3
IMAGE = slice(4, 6)  # x and y, as fractions of the frame's longer side

ADVICE = "--geometry depth takes frames of a folder from import_scans.py, or from render_scenes.py --depth"


# --- Finding a frame's depth and camera ---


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
            what = path if isinstance(path, Path) else "this media"
            raise UserError(f"the model needs depth, and {what} has none; {ADVICE}")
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


# --- Measuring pixels ---


def _measure(source: np.ndarray, size: tuple[int, int], depth_map: np.ndarray, camera: Camera) -> np.ndarray:
    """The channels (..., 6) of some pixels of a frame of this (width, height), with NaN for what is unknown.

    `source` (...) has the pixels' flat indices, and -1 for padding.
    """
    width, height = size
    y, x = np.divmod(source, width)
    centres = np.stack([x, y], -1) + 0.5

    # The depth map may have another resolution than the frame.
    depth_rows = (centres[..., 1] * depth_map.shape[0] / height).astype(int)
    depth_columns = (centres[..., 0] * depth_map.shape[1] / width).astype(int)
    depth = depth_map[depth_rows, depth_columns]

    world = unproject(centres, depth, *camera)
    measured = np.concatenate([world, depth[..., None], centres / max(size)], -1)
    measured[source < 0] = np.nan
    return measured


def attach(images: Sequence[Image], views: Sequence[Image], numbered_views: Sequence[Image]) -> None:
    """Give each view its points (K, K, 3) in the first image's camera, with NaN where depth is missing.

    The points are kept in the view's `info`, so they go wherever the view goes. A numbered view says which pixel of the
    image each of the view's came from, counting from 1, and is 0 in padding.
    """
    located = locate([image.info.get(SOURCE) for image in images])
    _, _, (_, first_pose) = located[0]
    spots = (np.arange(VIEW_SIDE) + 0.5) / VIEW_SIDE
    for image, view, numbered, (clip, path, camera) in zip(images, views, numbered_views, located, strict=True):
        rows = (spots * view.height).astype(int)
        columns = (spots * view.width).astype(int)
        source = np.asarray(numbered)[rows[:, None], columns] - 1  # (K, K)
        measured = _measure(source, image.size, clip.depth_of(path), camera)
        view.info[POINTS] = to_camera(measured[..., WORLD], first_pose).astype(np.float32)


def _feeding_pixels(backbone: Backbone, layout: Layout, axis: int, pixels: int) -> np.ndarray:
    """For each row (axis 0) or column of tokens, evenly spread rows or columns of the view that feed it: (cells, k)."""
    reached = backbone.footprint(layout, axis, pixels).double().cumsum(1).numpy()
    quantiles = (np.arange(TOKEN_SIDE) + 0.5) / TOKEN_SIDE
    return np.stack([np.searchsorted(row, quantiles * row[-1]) for row in reached])


def measure_tokens(
    backbone: Backbone, clip: Clip, frames: int | None, sizes: Sequence[tuple[int, int]], layout: Layout, parts: int = 1
) -> Tensor:
    """Each token's median over its pixels: (slots, rows, columns, 6). A token whose depth is mostly missing is NaN.

    `sizes` has the (width, height) of each of `clip.frames(frames)`. With `parts`, each side of a token is cut into
    so many, and there are as many times the rows and columns.
    """
    depth_maps = clip.depths(frames)
    cameras = clip.cameras(frames)
    if cameras is None:
        raise UserError(f"{clip.scene_file} needs a world_to_camera for every frame of trajectory {clip.trajectory}")

    # For each frame, the flat indices of the pixels that feed each token: (rows, columns, k*k).
    numbered_views = backbone.numbered_views(sizes, layout.video)
    rows = _feeding_pixels(backbone, layout, 0, numbered_views[0].height).reshape(-1, 1, TOKEN_SIDE // parts, 1)
    columns = _feeding_pixels(backbone, layout, 1, numbered_views[0].width).reshape(1, -1, 1, TOKEN_SIDE // parts)
    grid = (rows.shape[0], columns.shape[1])
    sources = [np.asarray(numbered)[rows, columns].reshape(*grid, -1) - 1 for numbered in numbered_views]

    # Where several frames share a slot, a token takes its pixels from them all.
    slots = []
    for first in range(0, layout.frames, layout.stride):
        members = range(first, min(first + layout.stride, layout.frames))
        by_frame = [_measure(sources[i], sizes[i], depth_maps[i], cameras[i]) for i in members]
        pixels = torch.from_numpy(np.concatenate(by_frame, 2))  # (rows, columns, pixels, 6)
        tokens = pixels.nanmedian(2).values
        missing = pixels[..., DEPTH].isnan().double().mean(2)
        tokens[missing > 0.5] = torch.nan
        slots.append(tokens)
    return torch.stack(slots).float()


def quarter_depths(backbone: Backbone, clip: Clip, frames: int | None, layout: Layout) -> Tensor:
    """The depth of each visual token's four quarters, row by row, or NaN: (slots, cells, 4)."""
    stills = open_frames(clip.folder)
    sizes = [stills.size(index) for index in spaced(len(stills), frames)]
    depths = measure_tokens(backbone, clip, frames, sizes, layout, parts=2)[..., DEPTH]
    rows, columns = layout.grid
    return depths.view(-1, rows, 2, columns, 2).transpose(2, 3).reshape(-1, layout.cells, 4)
