"""The rows of a benchmark's tables, whether they are JSON, JSON Lines, CSV, TSV or parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from topofuse.benchmarks import replies
from topofuse.common import json_files, spreadsheets
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.media.references import IMAGE_COLUMNS, File, Media


class Row:
    """A row of a benchmark file. A value that is missing or of the wrong kind is reported with its file and row."""

    def __init__(self, where: str, values: Json, images: Media | None = None, from_spreadsheet: bool = False) -> None:
        self.where = where
        self.values = values
        self.images = images  # those in the cells of a parquet row
        self.from_spreadsheet = from_spreadsheet  # where a number cannot be told from its text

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
    """The rows of these files, one file after another."""
    for path in paths:
        if path.suffix == ".parquet":
            yield from _read_parquet(path)
        elif path.suffix.lower() in spreadsheets.SUFFIXES:
            for number, cells in spreadsheets.read_rows(path):
                yield Row(f"{path}:{number}", cells, from_spreadsheet=True)
        else:
            for number, values in json_files.table_rows(path):
                yield Row(f"{path}:{number}", values)


def _read_parquet(path: Path) -> Iterator[Row]:
    """A row's images are left in the file until they are needed."""
    try:
        file = pq.ParquetFile(path)
        columns = [name for name in file.schema_arrow.names if name not in IMAGE_COLUMNS]
        number = 0
        for group in range(file.num_row_groups):
            records = file.read_row_group(group, columns).to_pylist()
            for index, values in enumerate(records):
                number += 1
                images = Media((File(path),), cell=(group, index))
                yield Row(f"{path}:{number}", values, images)
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from error
