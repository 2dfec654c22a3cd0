"""Paint the dots and boxes that the questions of the SPAR dataset refer to.

Its image files are clean, so "(red point)" in a question means a mark that the loader has to paint.

Marks are painted at the file's own resolution, before any resize. Sizes and colours are those that the published
models were trained on, oddities included: the "yellow" named box is cyan.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from topofuse.common.errors import UserError

Color = tuple[int, int, int]
COLORS = {"red": (255, 0, 0), "blue": (0, 0, 255), "green": (0, 128, 0), "yellow": (255, 255, 0)}
NAMED_COLORS = {"green": (0, 255, 0), "blue": (0, 0, 255), "red": (255, 0, 0), "yellow": (0, 225, 225)}
LABEL_HEIGHT = 48

# A row's type -> (its style, its marks in drawing order).
# "red@2" goes on the image that entry 2 of the row's index list names, and a bare colour goes on image 0.
# The styles map_box and named_dot draw the row's list of places, so they have no colours.
RULES: dict[str, tuple[str, list[str]]] = {
    "distance_prediction_oc": ("dot", ["red"]),
    "depth_prediction_oc": ("dot", ["red", "blue"]),
    "distance_prediction_oo": ("dot", ["red", "blue"]),
    "depth_prediction_oo": ("dot", ["red", "blue", "green"]),
    "distance_infer_center_oo": ("dot", ["red", "blue", "green"]),
    "spatial_volume_infer": ("frame", ["red"]),
    "position_matching": ("frame", ["red"]),
    "obj_spatial_relation_oo": ("frame", ["red", "blue"]),
    "spatial_imagination_oc": ("frame", ["red", "blue", "green"]),
    "spatial_imagination_oo": ("frame", ["red", "blue", "green", "yellow"]),
    "distance_prediction_oc_mv": ("dot", ["red@0"]),
    "depth_prediction_oc_mv": ("dot", ["red@0", "blue@1"]),
    "distance_prediction_oo_mv": ("dot", ["red@0", "blue@1"]),
    "distance_prediction_oo_video": ("dot", ["red@0", "blue@1"]),
    "depth_prediction_oo_mv": ("dot", ["red@0", "blue@1", "green@2"]),
    "distance_infer_center_oo_mv": ("dot", ["red@0", "green@1", "blue@2"]),
    "obj_frame_locate": ("frame", ["red@0"]),
    "obj_spatial_relation_oc_mv": ("frame", ["red", "blue", "green"]),
    "obj_spatial_relation_oo_mv": ("frame", ["red", "blue", "green"]),
    "spatial_imagination_oc_mv": ("frame", ["red@2", "green@0", "blue@1"]),
    "spatial_imagination_oo_mv": ("frame", ["red@2", "green@0", "blue@1", "yellow@3"]),
    "spatial_imagination_map_mv": ("map_box", []),
    "distance_infer_center_oo_video": ("named_dot", []),
    "spatial_imagination_oc_video": ("named_box", ["green@0", "blue@1", "red@2"]),
    "spatial_imagination_oo_video": ("named_box", ["green@0", "blue@1", "red@2", "yellow@3"]),
    "distance_infer_center_oc": ("none", []),
    "distance_infer_center_oc_mv": ("none", []),
    "view_change_infer": ("none", []),
    "camera_motion_infer": ("none", []),
    "spatial_imagination_oc_video_hard": ("none", []),
    "spatial_imagination_oo_video_hard": ("none", []),
    "appearance_order": ("none", []),
    "room_size": ("none", []),
    "obj_count": ("none", []),
    "nav": ("none", []),
}
UNMARKED = frozenset(name for name, (style, _) in RULES.items() if style == "none")
# These two types draw only those of their colours that the row has a box for.
ONLY_THOSE_PRESENT = ("obj_spatial_relation_oc_mv", "obj_spatial_relation_oo_mv")
COLOR_KEYS = frozenset(f"{color}_{shape}" for color in COLORS for shape in ("point", "bbox"))
MARK_KEYS = COLOR_KEYS | {"point_list", "bbox_list", "point_img_idx", "bbox_img_idx"}


@dataclass(frozen=True)
class Mark:
    """One dot or box to paint."""

    image: int  # an index into the row's images
    style: str
    place: tuple[float, ...]  # x, y or x1, y1, x2, y2, from 0 to 1000
    color: Color
    label: str = ""


def _is_dot(style: str) -> bool:
    return style.endswith("dot")


def _shape(style: str) -> str:
    """The word for a style's marks in the keys of a row, as in red_point and bbox_img_idx."""
    return "point" if _is_dot(style) else "bbox"


def _mark(
    info: dict[str, Any], style: str, entry: int | None, place: Sequence[float], color: Color, label: str
) -> Mark:
    """A mark on the image that this `entry` of the row's index list names, or on image 0 if there is no entry."""
    image = 0
    if entry is not None:
        indices = info[f"{_shape(style)}_img_idx"][0]  # SPAR wraps each of its values in one more list
        image = int(indices[entry])
    return Mark(image, style, tuple(map(float, place)), color, label)


def _listed_marks(info: dict[str, Any], style: str) -> list[Mark]:
    """A blue, labelled mark at each of the places that the row lists."""
    places = info[f"{_shape(style)}_list"][0]
    labels = [f"object{index}" for index in range(len(places))]
    if style == "named_dot":
        labels.insert(0, "objectA")
    marks = []
    for index, place in enumerate(places):
        marks.append(_mark(info, style, index, place, COLORS["blue"], labels[index]))
    return marks


def _those_present(info: dict[str, Any], colors: list[str]) -> list[str]:
    """The drawing order, written as in RULES, of those colours that the row has a box for."""
    present = []
    for color in colors:
        wrapped = info.get(f"{color}_bbox")
        if wrapped and wrapped[0]:
            present.append(color)
    if not info["type"].endswith("oo_mv"):
        return [f"{color}@0" for color in present]
    if len(present) != 2:
        raise ValueError(f"{len(present)} boxes, where this type has two")
    return [f"{color}@{index}" for index, color in enumerate(present)]


def _marks(info: dict[str, Any]) -> list[Mark]:
    """A row's marks. Its type decides them and its keys do not, because rows carry keys that are not drawn."""
    style, order = RULES[info["type"]]
    if style in ("map_box", "named_dot"):
        return _listed_marks(info, style)
    if info["type"] in ONLY_THOSE_PRESENT:
        order = _those_present(info, order)

    marks = []
    for index, rule in enumerate(order):
        name, _, number = rule.partition("@")
        entry = int(number) if number else None
        place = info[f"{name}_{_shape(style)}"][0]
        if style == "named_box":
            marks.append(_mark(info, style, entry, place, NAMED_COLORS[name], label=f"object{index}"))
        else:
            marks.append(_mark(info, style, entry, place, COLORS[name], label=""))
    return marks


def is_empty(spar_info: Any) -> bool:
    """A table that joins SPAR's rows to others fills the column with one of these."""
    return not spar_info or spar_info in ("{}", "null")


def info_of(record: dict[str, Any]) -> Any:
    """What `parse` takes, if the row has marks. SpatialStack's files keep them in `spar_info`, and SPAR-7M's beside
    the row's other keys."""
    if not is_empty(record.get("spar_info")):
        return record["spar_info"]
    info = {key: value for key, value in record.items() if key in (*MARK_KEYS, "type") and value is not None}
    if str(info.get("type")) in RULES or COLOR_KEYS & info.keys():
        return info
    return None


def parse(spar_info: Any, images: int) -> tuple[str, list[Mark]]:
    """The type and the marks of a row that has this many images. Its `spar_info` is JSON inside a string."""
    try:
        info = json.loads(spar_info) if isinstance(spar_info, str) else spar_info
        if info["type"] not in RULES:
            raise ValueError(f"unknown type {info['type']!r}")
        marks = _marks(info)
        for mark in marks:
            if not 0 <= mark.image < images:
                raise ValueError(f"a mark on image {mark.image} of {images}")
            coordinates = 2 if _is_dot(mark.style) else 4
            in_range = all(abs(value) < 1e4 for value in mark.place)
            if len(mark.place) != coordinates or not in_range:
                raise ValueError(f"a {mark.style} at {list(mark.place)}")
    except KeyError as error:
        raise UserError(f"bad spar_info: no entry {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"bad spar_info: {error}") from error
    return info["type"], marks


def paint(image: Image.Image, mark: Mark) -> None:
    """Draw a mark on an RGB image, in place."""
    draw = ImageDraw.Draw(image)
    xs = [value / 1000 * image.width for value in mark.place[0::2]]
    ys = [value / 1000 * image.height for value in mark.place[1::2]]
    if _is_dot(mark.style):
        x = int(xs[0])
        y = int(ys[0])
        draw.ellipse((x - 20, y - 20, x + 20, y + 20), fill=mark.color)
    else:
        left, right = sorted(xs)
        top, bottom = sorted(ys)
        if mark.style == "frame":
            outer = (int(left - 17.5), int(top - 17.5), int(right + 17.5), int(bottom + 17.5))
        else:  # the stroke is centred 20 pixels outside the box
            outer = (int(left) - 30, int(top) - 30, int(right) + 30, int(bottom) + 30)
        draw.rectangle(outer, outline=mark.color, width=20)
        x = int(right) + 20
        y = int(bottom) + 20
    if mark.label:
        _paint_label(image, mark, x, y)


def _paint_label(image: Image.Image, mark: Mark, x: int, y: int) -> None:
    """Write a mark's label beside (x, y), which is the centre of its dot or the lower right corner of its box."""
    # The published loader uses OpenCV's stroke font. Pillow's own, at the same height and weight, stands in for it.
    font = ImageFont.load_default(62)
    width = round(font.getlength(mark.label)) + 4

    if mark.style == "named_dot":
        left = x + 20
        baseline = y + 20
    else:
        left = x - width
        if y + LABEL_HEIGHT <= image.height:  # there is room below the box
            baseline = y + LABEL_HEIGHT
        elif mark.style == "map_box":
            baseline = y - LABEL_HEIGHT
        else:
            baseline = y - 5

    draw = ImageDraw.Draw(image)
    if mark.style == "named_box":  # white on the box's colour
        draw.rectangle((left, baseline - LABEL_HEIGHT, left + width, baseline + 5), fill=mark.color)
        ink = (255, 255, 255)
    else:
        ink = (0, 255, 0)
    draw.text((left + 2, baseline), mark.label, ink, font, anchor="ls", stroke_width=2)
