"""A rendered scene from above, for its contact sheet."""

import numpy as np
from PIL import Image, ImageDraw

from topofuse.data.cameras import eye_of
from topofuse.data.raycast import Solid
from topofuse.data.scenes import COLORS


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
