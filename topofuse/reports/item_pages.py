"""The pages that show a benchmark's items: one run's answers, and the answers that changed between runs.

Each item is a card with its question, the replies, and a thumbnail of its frames, which is kept in the run's folder.
"""

import io
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.media.images import spaced
from topofuse.reports.pages import Card, page

FRAMES = 8  # the most in one thumbnail
HEIGHT = 128  # of a thumbnail, in pixels
GAP = 4  # between its frames


# --- Thumbnails ---


def thumbnail_name(media_digest: str) -> str:
    """Its path within a run's folder."""
    return f"frames/{media_digest}.jpg"


def write(run: Path, media_digest: str, images: Sequence[Image.Image]) -> None:
    """Store a thumbnail: some of the model's views side by side, each in its own shape."""
    small = [ImageOps.contain(images[index], (16 * HEIGHT, HEIGHT)) for index in spaced(len(images), FRAMES)]
    strip = Image.new("RGB", (sum(image.width + GAP for image in small) - GAP, HEIGHT), "white")
    left = 0
    for image in small:
        strip.paste(image, (left, 0))
        left += image.width + GAP

    # Given a file, Pillow's encoder takes a short write on a full disk for a whole one.
    encoded = io.BytesIO()
    strip.save(encoded, "JPEG", quality=80)
    with files.atomic(run / thumbnail_name(media_digest)) as scratch:
        scratch.write_bytes(encoded.getvalue())


def _thumbnail(run: Path, row: Json) -> str | None:
    """The path of a prediction's thumbnail within its run's folder. A run that saw no media has none."""
    return row["picture"] if row["picture"] and (run / row["picture"]).is_file() else None


# --- One run ---


def _asked(row: Json) -> list[tuple[str, str]]:
    """A card's lines for the question and its true answer, or none if the run did not record them."""
    if row["question"] is None:
        return []
    if not row["answer"]:
        return [("question", row["question"])]
    answers = [row["answer"], *row.get("also_right", [])]
    return [("question", row["question"]), ("true answer", " or ".join(answers))]


def items_page(out: Path, title: str, rows: Sequence[Json], remarks: Sequence[str] = ()) -> Path:
    """Write index.html, with a card for each row of predictions.jsonl."""
    cards = []
    for row in rows:
        lines = [*_asked(row), ("reply", row["prediction"])]
        result = "right" if row["score"] else "wrong"
        if row["score"] is None:
            result = "not scored"
        elif 0 < row["score"] < 1:
            result = "partly"
            lines.append(("score", f"{100 * row['score']:.0f}"))
        if not row["parsed"]:
            lines.append(("note", "the scorer could not read this reply"))
        facets = {"task": row["task"], "result": result}
        cards.append(Card(row["id"], facets, lines, _thumbnail(out, row)))
    note = f"A picture shows up to {FRAMES} of the frames that the model was given, after --resize and any padding."
    page(out / "index.html", title, {"": [*remarks, note]}, cards)
    return out / "index.html"


# --- Between runs ---


@dataclass(frozen=True)
class Answers:
    """One run of a comparison."""

    name: str
    folder: Path
    rows: dict[str, Json]  # by id


def _copy_thumbnail(out: Path, name: str, runs: Sequence[Answers]) -> str | None:
    """Copy an item's thumbnail from the first run that has one, so that the page can be moved without the runs."""
    for run in runs:
        if picture := _thumbnail(run.folder, run.rows[name]):
            # Runs that resized one piece of media differently have different pictures under one name.
            copy = thumbnail_name(files.digest(run.folder / picture))
            if not (out / copy).exists():
                with files.atomic(out / copy) as scratch:
                    shutil.copyfile(run.folder / picture, scratch)
            return copy
    return None


def changes_page(out: Path, title: str, pairs: Sequence[tuple[Answers, Answers]], preface: str | None = None) -> None:
    """Write changes.html and changes.jsonl, and print how many answers changed from the first run of each pair."""
    cards = []
    listed = []
    for before, after in pairs:
        counts: Counter[str] = Counter()
        for name, new in after.rows.items():
            old = before.rows[name]
            if (old["prediction"], old["score"]) == (new["prediction"], new["score"]):
                continue
            change = "same score"
            if new["score"] != old["score"]:
                change = "better" if new["score"] > old["score"] else "worse"
            counts[change] += 1
            replies = {"before": old["prediction"], "after": new["prediction"]}
            listed.append({"run": after.name, "from": before.name, "id": name, "change": change} | replies)

            asked = _asked(new) or _asked(old)
            lines = [*asked, (before.name, old["prediction"]), (after.name, new["prediction"])]
            facets = {"run": after.name, "task": new["task"], "result": change}
            cards.append(Card(name, facets, lines, _copy_thumbnail(out, name, [after, before])))
        print(f"{after.name}: {counts.total()} answers changed, {counts['better']} better and {counts['worse']} worse")

    files.write_rows(out / "changes.jsonl", listed)
    note = "Each item whose reply differs from the first run's." if cards else "No answer changed."
    page(out / "changes.html", title, {"": [preface, note] if preface else [note]}, cards)
    print(f"The answers that changed: {out / 'changes.html'}")
