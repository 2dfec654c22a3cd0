"""SPAR's marks. Its image files are clean, and "(red point)" in a question refers to what the loader paints.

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

# type -> (style, the marks in drawing order). "red@2" goes on the image that entry 2 of the row's index list names,
# and a bare colour on image 0. The two styles that draw a list of marks have no colours.
RULES = {
    name: (style, order.split())
    for names, style, order in [
        ("distance_prediction_oc", "dot", "red"),
        ("depth_prediction_oc distance_prediction_oo", "dot", "red blue"),
        ("depth_prediction_oo distance_infer_center_oo", "dot", "red blue green"),
        ("spatial_volume_infer position_matching", "frame", "red"),
        ("obj_spatial_relation_oo", "frame", "red blue"),
        ("spatial_imagination_oc", "frame", "red blue green"),
        ("spatial_imagination_oo", "frame", "red blue green yellow"),
        ("distance_prediction_oc_mv", "dot", "red@0"),
        ("depth_prediction_oc_mv distance_prediction_oo_mv distance_prediction_oo_video", "dot", "red@0 blue@1"),
        ("depth_prediction_oo_mv", "dot", "red@0 blue@1 green@2"),
        ("distance_infer_center_oo_mv", "dot", "red@0 green@1 blue@2"),
        ("obj_frame_locate", "frame", "red@0"),
        (
            "obj_spatial_relation_oc_mv obj_spatial_relation_oo_mv",
            "frame",
            "red blue green",
        ),  # those present; see below
        ("spatial_imagination_oc_mv", "frame", "red@2 green@0 blue@1"),
        ("spatial_imagination_oo_mv", "frame", "red@2 green@0 blue@1 yellow@3"),
        ("spatial_imagination_map_mv", "map_box", ""),
        ("distance_infer_center_oo_video", "named_dot", ""),
        ("spatial_imagination_oc_video", "named_box", "green@0 blue@1 red@2"),
        ("spatial_imagination_oo_video", "named_box", "green@0 blue@1 red@2 yellow@3"),
        ("distance_infer_center_oc distance_infer_center_oc_mv view_change_infer camera_motion_infer", "none", ""),
        ("spatial_imagination_oc_video_hard spatial_imagination_oo_video_hard", "none", ""),
        ("appearance_order room_size obj_count nav", "none", ""),
    ]
    for name in names.split()
}


@dataclass(frozen=True)
class Mark:
    image: int
    style: str
    place: tuple[float, ...]  # x, y or x1, y1, x2, y2, from 0 to 1000
    color: Color
    label: str = ""


def _marks(info: dict[str, Any]) -> list[Mark]:
    """Drawn by the row's type, never by which keys it has: rows carry keys that their type does not draw."""
    style, order = RULES[info["type"]]
    shape = "point" if style.endswith("dot") else "bbox"

    def mark(slot: int | None, place: Sequence[float], color: Color, label: str = "") -> Mark:
        image = 0 if slot is None else int(info[f"{shape}_img_idx"][0][slot])  # values are wrapped in one more list
        return Mark(image, style, tuple(map(float, place)), color, label)

    if style in ("map_box", "named_dot"):
        places = info[f"{shape}_list"][0]
        labels = ["objectA"] * (style == "named_dot") + [f"object{i}" for i in range(len(places))]
        return [mark(i, place, COLORS["blue"], labels[i]) for i, place in enumerate(places)]
    if info["type"] in ("obj_spatial_relation_oc_mv", "obj_spatial_relation_oo_mv"):
        present = [color for color in order if (info.get(f"{color}_bbox") or [None])[0]]
        two_objects = info["type"].endswith("oo_mv")
        if two_objects and len(present) != 2:
            raise ValueError(f"{len(present)} boxes, where this type has two")
        order = [f"{color}@{i if two_objects else 0}" for i, color in enumerate(present)]
    marks = []
    for i, (color, _, slot) in enumerate(entry.partition("@") for entry in order):
        look = (NAMED_COLORS[color], f"object{i}") if style == "named_box" else (COLORS[color], "")
        marks.append(mark(int(slot) if slot else None, info[f"{color}_{shape}"][0], *look))
    return marks


def parse(spar_info: Any, images: int) -> tuple[str, list[Mark]]:
    """A row's `spar_info`, which is JSON inside a string -> its type and its marks."""
    try:
        info = json.loads(spar_info) if isinstance(spar_info, str) else spar_info
        if info["type"] not in RULES:
            raise ValueError(f"unknown type {info['type']!r}")
        marks = _marks(info)
        for mark in marks:
            if not 0 <= mark.image < images:
                raise ValueError(f"a mark on image {mark.image} of {images}")
            if len(mark.place) != (2 if mark.style.endswith("dot") else 4) or not all(abs(v) < 1e4 for v in mark.place):
                raise ValueError(f"a {mark.style} at {list(mark.place)}")
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"bad spar_info: {'no entry ' if isinstance(error, KeyError) else ''}{error}") from error
    return info["type"], marks


def paint(image: Image.Image, mark: Mark) -> None:
    """Draw on an RGB image, in place."""
    draw = ImageDraw.Draw(image)
    place = [value / 1000 * image.size[axis % 2] for axis, value in enumerate(mark.place)]
    if mark.style.endswith("dot"):
        x, y = map(int, place)
        draw.ellipse((x - 20, y - 20, x + 20, y + 20), fill=mark.color)
    else:
        (x1, x2), (y1, y2) = sorted(place[::2]), sorted(place[1::2])
        if mark.style == "frame":
            outer = int(x1 - 17.5), int(y1 - 17.5), int(x2 + 17.5), int(y2 + 17.5)
        else:  # a stroke centred 20 pixels outside the box
            outer = int(x1) - 30, int(y1) - 30, int(x2) + 30, int(y2) + 30
        draw.rectangle(outer, outline=mark.color, width=20)
        x, y = int(x2) + 20, int(y2) + 20
    if not mark.label:
        return

    # The published loader uses OpenCV's stroke font. Pillow's own, at the same height and weight, stands in for it.
    font = ImageFont.load_default(62)
    width = round(font.getlength(mark.label)) + 4
    if mark.style == "named_dot":
        x, y = x + 20, y + 20
    elif y + LABEL_HEIGHT <= image.height:
        x, y = x - width, y + LABEL_HEIGHT
    else:
        x, y = x - width, y - (LABEL_HEIGHT if mark.style == "map_box" else 5)
    if mark.style == "named_box":
        draw.rectangle((x, y - LABEL_HEIGHT, x + width, y + 5), fill=mark.color)
    ink = (255, 255, 255) if mark.style == "named_box" else (0, 255, 0)
    draw.text((x + 2, y), mark.label, ink, font, anchor="ls", stroke_width=2)
