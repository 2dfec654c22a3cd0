"""The rows of a benchmark's tables, whose mistakes are named by file and row."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from topofuse.benchmarks import replies
from topofuse.common import json_files, table_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.media.references import IMAGE_COLUMNS, File, Media


class Row:
    """A row of a benchmark file. A value that is missing or of the wrong kind is reported with its file and row."""

    def __init__(self, where: str, values: Json, images: Media | None = None) -> None:
        self.where = where
        self.values = values
        self.images = images  # those in the cells of a parquet row

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._scalar(key, self.values.get(key), default))

    def id(self, key: str = "id", default: str | None = None) -> str:
        return json_files.as_id(self._scalar(key, self.values.get(key), default))

    def texts(self, key: str) -> tuple[str, ...]:
        """A list, which may also be absent or a single value."""
        values = self.values.get(key)
        if values in (None, ""):
            return ()
        if not isinstance(values, list):
            values = [values]
        return tuple(str(self._scalar(key, value)) for value in values)

    def _scalar(self, key: str, value: object, default: str | None = None) -> str | int | float:
        if value in (None, ""):
            value = default
        return json_files.scalar(value, f"{self.where}: {key!r}", may_be_blank=True)


def numeric(row: Row, key: str) -> str:
    """The text of a value that must be a number."""
    text = row.text(key)
    if replies.number(text) is None:
        raise UserError(f"{row.where}: {key!r} must be a number, not {text!r}")
    return text


def files(root: Path, *patterns: str) -> list[Path]:
    """The files of the first pattern that matches any. `root` may also be one file, which is then the only one."""
    if root.is_file():
        return [root]
    for pattern in patterns:
        found = sorted(root.glob(pattern))
        if found:
            return found
    raise UserError(f"--data {root} holds no {' or '.join(patterns)}")


def read_rows(paths: Sequence[Path]) -> Iterator[Row]:
    """The rows of these files, one file after another. Parquet's images are left in it until they are needed."""
    for path in paths:
        for record in table_files.read(path, without=IMAGE_COLUMNS):
            images = Media((File(path),), cell=record.cell) if record.cell else None
            yield Row(f"{path}:{record.number}", record.values, images)
