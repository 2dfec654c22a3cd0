"""The functions of lmms-eval's task: a clip's frames as images, and then the question."""

from typing import Any

from PIL import Image

Row = dict[str, Any]


def frames(row: Row) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in row["frames"]]


def messages(row: Row) -> list[Row]:
    content: list[Row] = [{"type": "image", "url": frame} for frame in frames(row)]
    content.append({"type": "text", "text": row["question"]})
    return [{"role": "user", "content": content}]


def score(row: Row, replies: list[str]) -> dict[str, float]:
    """A task needs a metric. The benchmark compares the replies themselves."""
    return {"accuracy": float(row["answer"].lower() in replies[0].lower())}
