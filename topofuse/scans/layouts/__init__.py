"""The ways in which scans lie on disk. A layout is a module with two functions, and one line of the table below.

`find(path)` lists the scans under a path, cheaply. `read(source)` reads one of them, or raises a UserError.
"""

from pathlib import Path

from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.scans.layouts import arkitscenes, kitti, plain, scannet
from topofuse.scans.scan import Scan, Source, check_counts

LAYOUTS = {"plain": plain, "scannet": scannet, "arkitscenes": arkitscenes, "kitti": kitti}


def find_scans(layout: str, path: Path) -> list[Source]:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    sources: list[Source] = LAYOUTS[layout].find(path)
    if not sources:
        raise UserError(f"{path} holds no scans in the {layout} layout, which is {LAYOUTS[layout].EXPECTED}")
    limits.check(str(path), len(sources), limits.SCENES, "scans")

    first_with: dict[str, Source] = {}
    for source in sources:
        first = first_with.setdefault(source.id.casefold(), source)  # Many disks would give both one folder.
        if first is not source:
            raise UserError(
                f"the ids {first.id!r} in {first.path} and {source.id!r} in {source.path} must differ, "
                "and in more than their case"
            )
    return sources


def read_scan(layout: str, source: Source) -> Scan:
    try:
        scan: Scan = LAYOUTS[layout].read(source)
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. The {layout} layout is {LAYOUTS[layout].EXPECTED}") from error
    check_counts(len(scan.frames), len(scan.objects))
    return scan
