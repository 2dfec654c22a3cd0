"""KITTI's object benchmark: single street views with 3D boxes, and no depth, masks or poses."""

from pathlib import Path

import numpy as np

from topofuse.common.errors import UserError
from topofuse.media.images import frame_files
from topofuse.scans.boxes import Box, yaw_axes
from topofuse.scans.layouts.values import numbers, unused, words_by_line
from topofuse.scans.scan import Frame, Scan, Source, Thing, checked_intrinsics

EXPECTED = "a folder with training/image_2, training/calib and training/label_2"

# Labels are in the reference camera's axes. Its place is our origin, with x to its right, y ahead and z up.
LEVELLING = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def find(path: Path) -> list[Source]:
    for images in (path / "training/image_2", path / "image_2"):
        if images.is_dir():
            return [Source(image.stem, image) for image in frame_files(images)]
    return []


def read(source: Source) -> Scan:
    root = source.path.parent.parent
    frame = _frame(source.path, root / "calib" / f"{source.id}.txt")
    objects = []
    complete = True
    for where, words in words_by_line(root / "label_2" / f"{source.id}.txt"):
        if len(words) not in (15, 16):  # A detector's results add a score.
            raise UserError(f"{where} has {len(words)} columns, and a label of the object benchmark has 15")
        if words[0].lower() == "dontcare":  # Such a region holds objects that nobody labelled.
            complete = False
        else:
            objects.append(_thing(words, where))
    notes = unused(root, [source.path.parent, root / "calib", root / "label_2"])
    return Scan(source.id, source.id, [frame], objects, complete=complete, levelling=LEVELLING, notes=notes)


def _frame(image: Path, calibration: Path) -> Frame:
    for where, words in words_by_line(calibration):
        if words[0].removesuffix(":") != "P2":
            continue
        projection = numbers(words[1:], (3, 4), where)
        intrinsics = checked_intrinsics(projection[:, :3], f"{where}: the first three columns")

        # The colour camera stands about 6 cm beside the reference camera, which the last column accounts for.
        offset = np.eye(4)
        offset[:3, 3] = np.linalg.solve(intrinsics, projection[:, 3])
        return Frame(image, intrinsics, offset @ LEVELLING.T)
    raise UserError(f"{calibration} has no line for P2")


def _thing(words: list[str], where: str) -> Thing:
    height, width, length, x, y, z, rotation = numbers(words[8:15], (7,), f"{where}: the box")
    if min(height, width, length) <= 0:
        raise UserError(f"{where} has no 3D box: its height, width and length must be above 0")
    centre = LEVELLING[:3, :3] @ [x, y - height / 2, z]  # The label gives the middle of the box's bottom.
    box = Box(centre, np.array([length, width, height]), yaw_axes(-rotation))  # Its axis of rotation points down.
    return Thing(words[0].lower().replace("_", " "), centre, box)
