"""Offline pages of a benchmark's items with their frames: one run's answers, and those that differ between runs."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from PIL import Image, ImageOps

from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.media.images import spaced

# --- What an item shows, as one small picture ---


FRAMES = 8
HEIGHT = 128
GAP = 4


def thumbnail_name(media_digest: str) -> str:
    """Its path within a run's folder."""
    return f"frames/{media_digest}.jpg"


def write(run: Path, media_digest: str, images: Sequence[Image.Image]) -> None:
    """Some of the images side by side, each in its own shape."""
    small = [ImageOps.contain(images[index], (16 * HEIGHT, HEIGHT)) for index in spaced(len(images), FRAMES)]
    strip = Image.new("RGB", (sum(image.width + GAP for image in small) - GAP, HEIGHT), "white")
    left = 0
    for image in small:
        strip.paste(image, (left, 0))
        left += image.width + GAP
    with files.atomic(run / thumbnail_name(media_digest)) as scratch:
        strip.save(scratch, "JPEG", quality=80)


# --- The pages ---
#
# A page is plain HTML with one card for each item. The browser lays out only the cards in view, and fetches only their
# pictures, so thousands of items stay quick.


STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 72em; margin: 0 auto; padding: 0 1em }
nav { position: sticky; top: 0; z-index: 1; background: white; padding: .6em 0; border-bottom: 1px solid #ccc }
nav label { margin-right: 1.2em } select { max-width: 20em }
article { content-visibility: auto; contain-intrinsic-size: auto 230px; overflow-wrap: anywhere;
  margin: .8em 0; padding: .2em .8em; border-left: 5px solid #999 }
.right, .better { border-color: #1a7f37 } .wrong, .worse { border-color: #cf222e } .partly { border-color: #bf8700 }
h2 { font-size: 14px; margin: .3em 0; color: #555 } div { overflow-x: auto } img { display: block; height: 128px }
dl { display: grid; grid-template-columns: 9em 1fr; gap: 2px 1em; margin: .4em 0 }
dt { color: #555 } dd { margin: 0; white-space: pre-wrap }
"""
SCRIPT = """
const cards = document.querySelectorAll("article");
const filters = [...document.querySelectorAll("select")];
function show() {
  let shown = 0;
  for (const card of cards) {
    card.hidden = filters.some(filter => filter.value && filter.value !== card.dataset[filter.name]);
    shown += !card.hidden;
  }
  document.querySelector("output").value = `${shown} of ${cards.length}`;
}
filters.forEach(filter => filter.addEventListener("change", () => { show(); scrollTo(0, 0); }));
addEventListener("pageshow", show);
"""


@dataclass(frozen=True)
class Card:
    id: str
    facets: dict[str, str]  # what the page can be filtered by; "result" also sets the card's colour
    lines: list[tuple[str, str]]
    picture: str | None  # from the page's folder


def _filter(name: str, counts: Counter[str]) -> str:
    """An option's value is its number, so that no text of the user's need stand in an attribute."""
    options = ['<option value="">all</option>']
    for value, number in sorted((value, number) for number, value in enumerate(counts)):
        options.append(f'<option value="{number}">{escape(value)} ({counts[value]})</option>')
    return f'<label>{name} <select name="{name}">{"".join(options)}</select></label>'


def _article(card: Card, numbers: Mapping[str, Mapping[str, int]]) -> str:
    facets = " ".join(f'data-{name}="{numbers[name][value]}"' for name, value in card.facets.items())
    heading = escape(" · ".join([card.id, *card.facets.values()]))
    picture = f'<div><img loading="lazy" alt="its frames" src="{escape(card.picture)}"></div>' if card.picture else ""
    lines = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in card.lines)
    return f'<article class="{card.facets["result"]}" {facets}><h2>{heading}</h2>{picture}<dl>{lines}</dl></article>'


def _write(path: Path, title: str, note: str, cards: Sequence[Card]) -> None:
    names = cards[0].facets if cards else {}
    counts = {name: Counter(card.facets[name] for card in cards) for name in names}
    numbers = {name: {value: number for number, value in enumerate(counts[name])} for name in names}
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>",
        f"<h1>{escape(title)}</h1>\n<p>{escape(note)}</p>",
        f"<nav>{''.join(_filter(name, counts[name]) for name in names)}<output></output></nav>",
        *(_article(card, numbers) for card in cards),
        f"<script>{SCRIPT}</script>\n</html>\n",
    ]
    page = "\n".join(parts)
    files.write_text(path, page.encode(errors="backslashreplace").decode())  # JSON can hold half of a character


def _asked(row: Json) -> list[tuple[str, str]]:
    """The question and its true answer. The rows of releases before 0.3 have neither."""
    if "question" not in row:
        return []
    answers = [row["answer"], *row.get("also_right", [])]
    return [("question", row["question"]), ("true answer", " or ".join(answers))]


def _picture(run: Path, row: Json) -> str | None:
    name = row["picture"]
    return name if name and (run / name).is_file() else None


# --- One run ---


def _result(score: float) -> str:
    if score == 1:
        return "right"
    return "partly" if score else "wrong"


def items_page(out: Path, title: str, rows: Sequence[Json]) -> Path:
    """`rows` are those of predictions.jsonl."""
    cards = []
    for row in rows:
        lines = [*_asked(row), ("reply", row["prediction"])]
        if 0 < row["score"] < 1:
            lines.append(("score", f"{100 * row['score']:.0f}"))
        if not row["parsed"]:
            lines.append(("note", "the scorer could not read this reply"))
        if row.get("squashed"):
            lines.append(("note", "the model saw these images squashed to the first one's shape"))
        facets = {"task": row["task"], "result": _result(row["score"])}
        cards.append(Card(row["id"], facets, lines, _picture(out, row)))
    note = f"A picture shows up to {FRAMES} of the frames that the model was given, if it was given any."
    _write(out / "index.html", title, note, cards)
    return out / "index.html"


# --- Between runs ---


@dataclass(frozen=True)
class Answers:
    """One run of a comparison."""

    name: str
    folder: Path
    rows: dict[str, Json]  # by id


def _change(before: float, after: float) -> str:
    if after == before:
        return "same score"
    return "better" if after > before else "worse"


def _copied_picture(out: Path, name: str, runs: Sequence[Answers]) -> str | None:
    """The page keeps its own copy, so that it can be moved without the runs."""
    for run in runs:
        if picture := _picture(run.folder, run.rows[name]):
            if not (out / picture).exists():
                with files.atomic(out / picture) as scratch:
                    shutil.copyfile(run.folder / picture, scratch)
            return picture
    return None


def changes_page(out: Path, title: str, pairs: Sequence[tuple[Answers, Answers]]) -> None:
    """Write changes.html and changes.jsonl, and print how many answers changed from the first run of each pair."""
    cards = []
    listed = []
    for before, after in pairs:
        counts: Counter[str] = Counter()
        for name, new in after.rows.items():
            old = before.rows[name]
            if (old["prediction"], old["score"]) == (new["prediction"], new["score"]):
                continue
            change = _change(old["score"], new["score"])
            counts[change] += 1
            replies = {"before": old["prediction"], "after": new["prediction"]}
            listed.append({"run": after.name, "from": before.name, "id": name, "change": change} | replies)
            lines = [*_asked(old | new), (before.name, old["prediction"]), (after.name, new["prediction"])]
            facets = {"run": after.name, "task": new["task"], "result": change}
            cards.append(Card(name, facets, lines, _copied_picture(out, name, [after, before])))
        print(f"{after.name}: {counts.total()} answers changed, {counts['better']} better and {counts['worse']} worse")

    files.write_rows(out / "changes.jsonl", listed)
    note = "Each item whose reply differs from the first run's." if cards else "No answer changed."
    _write(out / "changes.html", title, note, cards)
    print(f"The answers that changed: {out / 'changes.html'}")
