"""The speed of import_scans.py on one core at 640 x 480 with derived masks, and its memory at ten times the scans.

Each import runs in a new process with one worker. Its time is CPU time, start-up and contact sheet included, so a busy
machine changes it little. The frames are ray-cast, with noise that makes them as hard to compress as a sensor's.

    python -m bench.importing --scans 8
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import render_scenes
from tests import scan_files
from topofuse import cli
from topofuse.common.json_files import Json

FRAMES = 16
OBJECTS = 16
SCRIPT = Path(__file__).parent.parent / "import_scans.py"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def write_scan(folder: Path) -> Json:
    """JPEG frames, depth at their size, and boxes. Returns the scan's line in the plain layout."""
    rng = np.random.default_rng(0)
    solids = None
    while solids is None:
        solids = render_scenes.place_objects(rng, OBJECTS, "random")
    filmed = scan_files.film(solids, FRAMES, width=640, height=480)
    for depth in filmed.depths:
        depth[depth > 0] += rng.integers(0, 8, np.count_nonzero(depth), np.uint16)

    scan: Json = scan_files.plain_scan(filmed, folder, masks=False)
    for frame, image in zip(scan["frames"], filmed.images, strict=True):
        frame["image"] = frame["image"].replace(".png", ".jpg")
        noisy = (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / frame["image"], quality=90)
    return scan


def measure(folder: Path, scan: Json, count: int) -> Json:
    """Import `count` copies of the scan, each under an id of its own."""
    copies = [scan | {"id": f"room{number}"} for number in range(count)]
    path = scan_files.write_plain(folder, *copies)
    with tempfile.TemporaryDirectory() as out:
        flags = ["--layout", "plain", "--scans", str(path), "--out", out, "--workers", "1"]
        process = subprocess.Popen([sys.executable, SCRIPT, *flags], stdout=sys.stderr, env=os.environ | ONE_THREAD)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"error: the import of {count} scans failed")

    seconds = usage.ru_utime + usage.ru_stime
    unit = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes
    return {
        "scans": count,
        "frames": count * FRAMES,
        "cpu_seconds": round(seconds, 1),
        "frames_per_second": round(count * FRAMES / seconds, 1),
        "peak_mib": round(usage.ru_maxrss * unit / 2**20),
    }


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_argument("--scans", type=cli.POSITIVE, default=8, help="of the first run; the second has ten times that")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        scan = write_scan(Path(scratch))
        for count in (args.scans, 10 * args.scans):
            print(json.dumps(measure(Path(scratch), scan, count)), flush=True)


if __name__ == "__main__":
    cli.run(main)
