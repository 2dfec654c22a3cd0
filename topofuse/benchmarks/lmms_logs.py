"""The rows of a sample log that lmms-eval wrote with --log_samples: which item each is about, and its reply."""

from collections.abc import Mapping, Sequence

from topofuse.benchmarks.item import Item
from topofuse.benchmarks.rows import Row
from topofuse.benchmarks.scoring import score_leniently
from topofuse.common.errors import UserError
from topofuse.common.json_files import as_id


def is_sample(row: Row) -> bool:
    return "doc_id" in row.values and "filtered_resps" in row.values


def reply(row: Row) -> str:
    replies = row.values["filtered_resps"]
    while isinstance(replies, list) and len(replies) == 1:
        (replies,) = replies
    if not isinstance(replies, str):
        raise UserError(f"{row.where}: 'filtered_resps' must be one reply, as a task that generates text logs it")
    return replies


def _logged_id(row: Row, items: Mapping[str, Item]) -> str | None:
    """Older logs hold the benchmark's row as `doc`, and many tasks put its id into their metrics."""
    for entry in (row.values.get("doc"), *row.values.values()):
        if not isinstance(entry, dict):
            continue
        own = entry.get("id", entry.get("idx"))
        if own is not None:
            with_half = f"{entry.get('type')}-{as_id(own)}"  # CV-Bench's ids may start with "2D" or "3D".
            return with_half if with_half in items else as_id(own)
    return None


def item_id(row: Row, items: Mapping[str, Item], in_order: Sequence[Item]) -> str:
    """A log may give only the row's place in its task. So the answer that it logged is checked against the item's."""
    name = _logged_id(row, items)
    if name is None:
        place = row.values["doc_id"]
        if not isinstance(place, int) or not 0 <= place < len(in_order):
            raise UserError(f"{row.where}: 'doc_id' is {place!r}, and the benchmark has {len(in_order)} items")
        name = in_order[place].id

    item = items.get(name)
    target = str(row.values.get("target") or "")
    if item is None or not target:
        return name
    is_listed = target.startswith("[") and item.answer in target
    if not (is_listed or target == item.answer or score_leniently(item, target)[0] == 1):
        problem = f"its target is {target!r}, and the answer of item {name} is {item.answer!r}"
        raise UserError(f"{row.where}: {problem}; the log is of another task, split or order")
    return name
