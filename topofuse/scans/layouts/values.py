"""Numbers, names and folders, as the readers of all layouts take them from files."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from topofuse.common import json_files
from topofuse.common.errors import UserError

LARGEST = 1e9  # No coordinate on Earth is larger, in metres, and squares of this still fit a float32.
CLUTTER = (".*", "__MACOSX", "Thumbs.db", "desktop.ini", "README*", "LICENSE*")
UNUSED_SHOWN = 8


def numbers(value: object, shape: tuple[int, ...], what: str, finite: bool = True) -> np.ndarray:
    """An array of this shape, from nested or flat lists of numbers or of their text. A null becomes NaN."""
    wanted = " x ".join(map(str, shape)) + " numbers" if shape else "a number"
    if value is None:
        raise UserError(f"{what} is missing; it must be {wanted}")
    try:
        array = np.array(value, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{what} must be {wanted}: {error}") from error
    if array.shape not in (shape, (math.prod(shape),)):
        raise UserError(f"{what} must be {wanted}, and has the shape {list(array.shape)}")
    if finite and not np.isfinite(array).all():
        raise UserError(f"{what} holds a value that is not a finite number")
    if (np.abs(array[np.isfinite(array)]) > LARGEST).any():
        raise UserError(f"{what} holds a value beyond {LARGEST:g}")
    return array.reshape(shape)


def words_by_line(path: Path) -> list[tuple[str, list[str]]]:
    """Each line that is neither blank nor a comment, as ("file:line", its words)."""
    lines = []
    for line in json_files.lines(path):
        words = line.text.partition("#")[0].split()
        if words:
            lines.append((f"{path}:{line.number}", words))
    return lines


def numbers_in(path: Path, shape: tuple[int, ...], finite: bool = True) -> np.ndarray:
    """A text file that holds one array."""
    words = []
    for _, line in words_by_line(path):
        words += line
    return numbers(words, shape, str(path), finite)


def label(value: object, what: str) -> str:
    """An id or a name, which may be written as a number."""
    if isinstance(value, bool):
        raise UserError(f"{what} must be text or a number, not true or false")
    text = json_files.as_id(json_files.scalar(value, what))
    composed = unicodedata.normalize("NFC", text)  # An accent can be written in two ways.
    return " ".join(composed.split())


def records(value: object, what: str) -> list[json_files.Json]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{what} must be a list of JSON objects")
    return value


def unused(folder: Path, used: Iterable[object], harmless: Sequence[str] = ()) -> tuple[str, ...]:
    """A note that names what a scan's folder holds beyond the paths in `used` and the patterns in `harmless`."""
    paths = {path for path in used if isinstance(path, Path)}
    parents = {path.parent for path in paths}

    def left_over(inside: Path) -> list[Path]:
        others = sorted(set(inside.iterdir()) - paths)
        return [path for path in others if not any(map(path.match, (*CLUTTER, *harmless)))]

    names = []
    for path in left_over(folder):
        if path not in parents:
            names.append(f"{path.name}/" if path.is_dir() else path.name)
        elif others := left_over(path):  # a series that is used in part
            names.append(f"{len(others)} in {path.name}/ such as {others[0].name}")
    if len(names) > UNUSED_SHOWN:
        names[UNUSED_SHOWN:] = [f"and {len(names) - UNUSED_SHOWN} more"]
    return (f"these files were not used: {', '.join(names)}",) if names else ()


def scan_folders(folder: Path, is_scan: Callable[[Path], bool], levels: int) -> list[Path]:
    """This folder if it is a scan, or else the scans up to `levels` below it, in the order of their paths."""
    if not folder.is_dir():
        return []
    if is_scan(folder):
        return [folder]
    found = []
    if levels:
        for inner in sorted(folder.glob("[!._]*")):  # This leaves out hidden folders and __MACOSX.
            found += scan_folders(inner, is_scan, levels - 1)
    return found
