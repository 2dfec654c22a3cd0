"""The questions of a folder of our own rendered scenes, as a benchmark."""

from pathlib import Path

from topofuse.benchmarks.base import MODELS_OWN, Benchmark, Found, Item, Scored
from topofuse.benchmarks.rows import Row
from topofuse.data import answers
from topofuse.data.scenes import read_questions
from topofuse.media.references import File, Media


def read_synspat(root: Path, split: str) -> Found:
    for question in read_questions(root, split):
        answers.score(question, "")  # refuses a question that cannot be scored
        item = Item(
            id=question.id,
            task=question.kind,
            scene=question.clip.scene_id,
            prompt=question.text,
            answer=question.answer,
            media=Media((File(question.clip.folder),), clip=True),
            options=answers.options(question),
        )
        yield Row(str(root), {}), item


def score_synspat(item: Item, reply: str) -> Scored:
    named = answers.first_named(item.options, reply)
    right = answers.first_named(item.options, item.answer)
    return float(named == right), named is not None


BENCHMARK = Benchmark(
    read=read_synspat,
    score=score_synspat,
    prompt="{question}",
    lenient=score_synspat,
    splits=("val", "train", "all"),
    frames=None,
    system=MODELS_OWN,
    clips_as=None,
    resize=None,
)
