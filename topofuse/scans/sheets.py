"""Pictures for checking a folder of scenes by eye: the contact sheet of an import, and a rendered scene from above.

The sheet is drawn from the written files, so it shows what the other scripts read. Each scan on it has a view from
above, in metres, and a few frames with masks, boxes, names and projected centres.
"""

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from topofuse.common import json_files
from topofuse.common.json_files import Json
from topofuse.data.cameras import eye_of, project, to_camera, unproject
from topofuse.data.scenes import COLORS, shown_in
from topofuse.media.images import frame_files, open_images, spaced, to_rgb
from topofuse.reports import plots
from topofuse.scans.boxes import CORNER_SIGNS, Box
from topofuse.scans.raycast import Solid
from topofuse.scans.scan import rescaled
from topofuse.scans.shots import resized

SCANS = 8  # on one sheet
FRAMES = 3  # of each scan's first clip
NAMES = 24  # in one panel
PANEL = (4.0, 3.0)  # inches
CAPTION = 1.0  # inches
CAPTION_LINES = 6
THINNING = 7  # pixels between the depth points of a top view; Matplotlib draws each on its own
SIDE = 400  # most pixels along a drawn frame
COLOURS = np.delete(colormaps["tab10"](np.arange(10))[:, :3], 7, axis=0)  # Grey would not show as a mask.


# --- The contact sheet of an import ---


@dataclass(frozen=True)
class View:
    """One frame, scaled down to (h, w)."""

    image: np.ndarray  # (h, w, 3), from 0 to 1
    mask: np.ndarray
    depth: np.ndarray | None  # metres
    intrinsics: np.ndarray
    world_to_camera: np.ndarray


def draw(entries: Sequence[tuple[Path, Sequence[str]]], path: Path) -> None:
    """Each entry is a scene's folder, and the lines of its caption."""
    scenes = [json_files.read_json(folder / "scene.json") for folder, _ in entries]
    longest = max(len(scene["trajectories"][0]["world_to_camera"]) for scene in scenes)
    panels = 1 + min(longest, FRAMES)  # for each scan
    across = 2 if panels == 2 else 1  # Single views stand two to a row.
    width = across * panels * PANEL[0]
    row_height = CAPTION + PANEL[1] + 0.3
    height = math.ceil(len(entries) / across) * row_height
    figure = Figure((width, height))

    def panel(left: float, top: float, inset: float = 0.05) -> Axes:
        bottom = top - CAPTION - PANEL[1]
        panel_width = PANEL[0] - inset - 0.05
        return figure.add_axes(((left + inset) / width, bottom / height, panel_width / width, PANEL[1] / height))

    for number, (folder, caption) in enumerate(entries):
        left = number % across * panels * PANEL[0]
        top = height - number // across * row_height

        # The caption keeps as many of its entries as fit whole.
        lines: list[str] = []
        for entry in caption:
            wrapped = textwrap.wrap(entry, width=int(15 * panels * PANEL[0]), max_lines=3)
            if len(lines) + len(wrapped) <= CAPTION_LINES:
                lines += wrapped
        text = "\n".join(lines)
        figure.text((left + 0.1) / width, (top - 0.1) / height, text, va="top", fontsize=8, parse_math=False)

        scene = scenes[number]
        views = _views(folder / "t0", scene["trajectories"][0])
        _from_above(panel(left, top, inset=0.6), scene, views)
        for column, view in enumerate(views, 1):
            _frame(panel(left + column * PANEL[0], top), scene["objects"], view)
    plots.save(figure, path)


def _views(clip: Path, cameras: Json) -> list[View]:
    paths = frame_files(clip / "frames")
    views = []
    for number in spaced(len(paths), FRAMES):
        picture = open_images([paths[number]], to_rgb)[0]
        full_size = picture.size
        picture.thumbnail((SIDE, SIDE))
        name = f"{paths[number].stem}.png"
        mask = resized(np.asarray(open_images([clip / "masks" / name])[0]), picture.size)
        depth = None
        if (clip / "depth").is_dir():
            depth = resized(np.asarray(open_images([clip / "depth" / name])[0]), picture.size) / 1000

        intrinsics = cameras["frame_intrinsics"][number] if "frame_intrinsics" in cameras else cameras["intrinsics"]
        intrinsics = rescaled(np.array(intrinsics), full_size, picture.size)
        world_to_camera = np.array(cameras["world_to_camera"][number])
        views.append(View(np.asarray(picture) / 255, mask, depth, intrinsics, world_to_camera))
    return views


def _colour(index: int) -> tuple[float, float, float]:
    return tuple(COLOURS[index % len(COLOURS)])


def _edges(thing: Json) -> np.ndarray:
    """The twelve edges (12, 2, 3) of an object's box, or none."""
    if "box" not in thing:
        return np.zeros((0, 2, 3))
    corners = Box.from_json(thing["box"]).corners()
    edges = []
    for first, second in itertools.combinations(range(8), 2):
        if np.count_nonzero(CORNER_SIGNS[first] - CORNER_SIGNS[second]) == 1:
            edges.append(corners[[first, second]])
    return np.array(edges)


def _name(axes: Axes, place: np.ndarray, thing: Json, index: int) -> None:
    backing = {"facecolor": _colour(index), "edgecolor": "none", "alpha": 0.8, "pad": 1}
    style: Json = {"color": "white", "fontsize": 7, "bbox": backing, "parse_math": False, "clip_on": True}
    axes.annotate(thing["name"][:30], tuple(place), (0, 6), textcoords="offset points", ha="center", **style)


def _frame(axes: Axes, objects: Sequence[Json], view: View) -> None:
    """A name stands on its mask, and a line joins it to the projected centre. A long line is a bad sign."""
    tint = COLOURS[(view.mask.astype(int) - 1) % len(COLOURS)]  # (h, w, 3)
    axes.set_axis_off()
    height, width = view.mask.shape
    tinted = np.where(view.mask[..., None] > 0, 0.55 * view.image + 0.45 * tint, view.image)
    axes.imshow((255 * tinted).astype(np.uint8), extent=(0, width, height, 0), interpolation="nearest")
    axes.set_anchor("NW")
    axes.set_autoscale_on(False)

    for index in np.flatnonzero(shown_in(view.mask, len(objects)))[:NAMES].tolist():
        thing = objects[index]
        middle = np.argwhere(view.mask == index + 1).mean(0)[::-1] + 0.5
        _name(axes, middle, thing, index)

        edges = _edges(thing)
        edges = edges[(to_camera(edges, view.world_to_camera)[..., 2] > 0.05).all(1)]
        ends = project(edges.reshape(-1, 3), view.intrinsics, view.world_to_camera)[:, :2]
        axes.add_collection(LineCollection(list(ends.reshape(-1, 2, 2)), colors=[_colour(index)], linewidths=0.7))

        centre = np.array([thing["world_position"]])
        if to_camera(centre, view.world_to_camera)[0, 2] > 0:
            x, y, _ = project(centre, view.intrinsics, view.world_to_camera)[0]
            axes.plot([middle[0], x], [middle[1], y], color="white", linewidth=1)
            axes.plot(x, y, "o", color=_colour(index), markeredgecolor="white", markersize=6)
        else:
            axes.plot(middle[0], middle[1], "X", color="red", markeredgecolor="white", markersize=9)


def _from_above(axes: Axes, scene: Json, views: Sequence[View]) -> None:
    """Depth points in the frames' colours, the objects, and the cameras. The big dot is the first frame."""
    for view in views:
        if view.depth is None:
            continue
        rows, columns = np.nonzero(view.depth[::THINNING, ::THINNING])
        rows *= THINNING
        columns *= THINNING
        pixels = np.column_stack([columns, rows]) + 0.5
        points = unproject(pixels, view.depth[rows, columns], view.intrinsics, view.world_to_camera)
        axes.scatter(points[:, 0], points[:, 1], s=4, c=0.85 * view.image[rows, columns], linewidths=0)

    for index, thing in enumerate(scene["objects"][: 4 * NAMES]):
        x, y, _ = thing["world_position"]
        axes.add_collection(LineCollection(list(_edges(thing)[..., :2]), colors=[_colour(index)], linewidths=1))
        axes.plot(x, y, ".", color=_colour(index))
        if index < NAMES:
            _name(axes, np.array([x, y]), thing, index)

    cameras = np.array(scene["trajectories"][0]["world_to_camera"])  # (n, 4, 4)
    eyes = np.stack([eye_of(camera) for camera in cameras])
    axes.plot(eyes[:, 0], eyes[:, 1], ".-", color="black", linewidth=0.5, markersize=3)
    axes.plot(eyes[0, 0], eyes[0, 1], "o", color="black")
    axes.quiver(eyes[:, 0], eyes[:, 1], cameras[:, 2, 0], cameras[:, 2, 1], scale=12, width=0.005)
    axes.set_aspect("equal", adjustable="datalim")
    axes.tick_params(labelsize=7)
    axes.set_ylabel("from above, in metres", fontsize=7)


# --- A rendered scene from above ---


def top_view(solids: list[Solid], cameras: np.ndarray, floor: float, size: int = 448) -> Image.Image:
    """The floor from above, x to the right and y up, with the camera's path. The big dot is its first frame.

    The floor reaches from -`floor` to `floor` on both axes.
    """
    eyes = np.stack([eye_of(camera)[:2] for camera in cameras])
    scale = size / 2.1 / max(floor, np.abs(eyes).max())  # pixels for each unit
    y_down = np.array([1, -1])
    image = Image.new("RGB", (size, size), "white")
    draw = ImageDraw.Draw(image)

    def pixel(point: np.ndarray) -> np.ndarray:
        return size / 2 + point * y_down * scale

    def square(centre: np.ndarray, half: float) -> list[float]:
        return [*(pixel(centre) - half * scale), *(pixel(centre) + half * scale)]

    draw.rectangle(square(np.zeros(2), floor), "gainsboro")
    for solid in solids:
        draw_shape = draw.rectangle if solid.shape == "cube" else draw.ellipse
        outline = "black" if solid.shape == "cylinder" else None
        draw_shape(square(np.array(solid.world_position[:2]), solid.size), COLORS[solid.color], outline, 2)
    for frame, eye in enumerate(eyes):
        radius = 8 if frame == 0 else 3  # pixels
        gaze = cameras[frame, 2, :2] * y_down * 20
        draw.ellipse(square(eye, radius / scale), "black")
        draw.line([*pixel(eye), *(pixel(eye) + gaze)], "black", 2)
    return image
