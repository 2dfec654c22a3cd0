"""Photos with the distances of a few pixels, as scans for questions about cells: points_as_scans.py POINTS FOLDER

A row of POINTS has `id`, `image`, `intrinsics`, `pixels` as (x, y), and each one's `distance` along its ray. A cell
gets a depth if it has two points or more, and they agree as a cell's quarters must.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from topofuse.common import files, json_files
from topofuse.common.json_files import Json
from topofuse.data import cells

LEVEL_CAMERA = [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]


def depth_map(row: Json, size: tuple[int, int]) -> np.ndarray:
    """In metres, and 0 where missing."""
    pixels = np.array(row["pixels"])
    rays = np.column_stack([pixels, np.ones(len(pixels))]) @ np.linalg.inv(row["intrinsics"]).T
    depths = np.array(row["distance"]) / np.linalg.norm(rays, axis=1)

    grid = np.asarray(cells.as_mask(size))
    x, y = pixels.astype(int).T
    depth = np.zeros(grid.shape, np.float32)
    for number in np.unique(grid[y, x]):
        inside = depths[grid[y, x] == number]
        if len(inside) > 1 and inside.max() <= cells.MOST_SPREAD * inside.min():
            depth[grid == number] = np.median(inside)
    return depth


def main(points: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    scans = []
    for line, row in json_files.read_rows(points):
        image = points.parent / row["image"]
        with Image.open(image) as photo:
            np.savez_compressed(folder / f"{line}.npz", depth_map(row, photo.size))
        frame = {"image": files.relative(image, folder), "depth": f"{line}.npz", "intrinsics": row["intrinsics"]}
        scans.append({"id": row["id"], "depth_unit": 1, "frames": [frame | {"world_to_camera": LEVEL_CAMERA}]})
    files.write_rows(folder / "scans.jsonl", scans)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
