"""The vertices of a little-endian binary PLY file, which is how ScanNet stores its meshes."""

from pathlib import Path

import numpy as np

from topofuse.common.errors import UserError

TYPES = {"float": "<f4", "float32": "<f4", "double": "<f8", "float64": "<f8", "uchar": "u1", "uint8": "u1"}
HEADER_BYTES = 65_536


def read_vertices(path: Path) -> np.ndarray:
    """The positions, (n, 3)."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    header, end, _ = start.partition(b"end_header\n")
    lines = [line.split() for line in header.decode("latin-1").splitlines()]
    if not end or ["format", "binary_little_endian", "1.0"] not in lines:
        raise UserError(f"{path} is not a little-endian binary PLY file")

    try:
        count, vertex = _vertex_element(lines)
        positions = vertex[["x", "y", "z"]]
    except (LookupError, ValueError) as error:
        raise UserError(f"{path} must start with vertices that have x, y and z, and only floats and bytes") from error
    offset = len(header) + len(end)
    if not 0 <= count * vertex.itemsize <= path.stat().st_size - offset:
        raise UserError(f"{path} is cut short: it does not hold its {count:,} vertices")

    stored = np.fromfile(path, positions, count, offset=offset)
    vertices = np.column_stack([stored["x"], stored["y"], stored["z"]]).astype(float)
    if not np.isfinite(vertices).all():
        raise UserError(f"{path} has a vertex that is not finite")
    return vertices


def _vertex_element(lines: list[list[str]]) -> tuple[int, np.dtype]:
    """How many vertices there are, and how each is stored. They must be the header's first element."""
    elements = []
    fields = []
    for words in lines:
        if words[:1] == ["element"]:
            elements.append(words)
        elif words[:1] == ["property"] and len(elements) == 1:
            fields.append((words[2], TYPES[words[1]]))
    return int(elements[0][2]), np.dtype(fields)
