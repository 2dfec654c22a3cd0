"""A benchmark's questions, and their media wherever the hub puts it: in files, in zip archives or in parquet cells.

Archives are read in place and never unpacked.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.media.references import IMAGE_COLUMNS, File, Media


class Row:
    """A row of a benchmark file. What is missing or of the wrong kind is reported with its place."""

    def __init__(self, where: str, values: Json, images: Media | None = None) -> None:
        self.where, self.values, self.images = where, values, images

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key)
        value = default if value in (None, "") else value
        if not isinstance(value, str | int | float):
            raise UserError(f"{self.where}: {key!r} is missing, or is not text or a number")
        return str(value)

    def id(self, key: str = "id", default: str | None = None) -> str:
        self.text(key, default)
        return json_files.as_id(default if self.values.get(key) in (None, "") else self.values[key])

    def texts(self, key: str) -> tuple[str, ...]:
        """A list, which may be absent or a single value."""
        values: Any = self.values.get(key)
        values = values if isinstance(values, list) else [] if values in (None, "") else [values]
        return tuple(Row(self.where, {key: value}).text(key) for value in values)


def read_rows(paths: Sequence[Path]) -> Iterator[Row]:
    """The rows of JSON, JSON Lines and parquet files. A parquet row's images are left in the file until needed."""
    for path in paths:
        if path.suffix != ".parquet":
            yield from (Row(f"{path}:{n}", values) for n, values in json_files.read_table(path))
            continue
        try:
            file, n = pq.ParquetFile(path), 0
            columns = [name for name in file.schema_arrow.names if name not in IMAGE_COLUMNS]
            for group in range(file.num_row_groups):
                for index, values in enumerate(file.read_row_group(group, columns).to_pylist()):
                    n += 1
                    yield Row(f"{path}:{n}", values, Media((File(path),), cell=(group, index)))
        except pa.ArrowException as error:
            raise UserError(f"{path} is not a readable parquet file: {error}") from error
