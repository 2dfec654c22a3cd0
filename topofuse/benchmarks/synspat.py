"""The questions of a folder of scenes, rendered or imported, whatever their kinds.

A question with options is scored by the option that the reply names first, a number by VSI-Bench's mean relative
accuracy, and any other answer by its words.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from topofuse.benchmarks import replies
from topofuse.benchmarks.base import MODELS_OWN, Benchmark, Found
from topofuse.benchmarks.floors import BlindGuesser, FlatGuesser
from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.rows import Row
from topofuse.benchmarks.scoring import by_letter, by_number
from topofuse.common.errors import UserError, warn
from topofuse.data import answers, marks, meaning
from topofuse.data.scenes import Question, read_file, read_questions
from topofuse.media.references import File, Media

SHORT_REPLY = 16  # tokens
REPLY_WITH_MAP = 512
# `meaning` folds these into spaces and digits. It would then join "twenty" to a "One" below it, and find a 2 in "m²".
ENDS_A_NUMBER = re.compile("[\n²³¼½¾]")


def score(item: Item, reply: str) -> Scored:
    # Only with the options' words can one tell the option "A" from the mark A, and from the article.
    if item.task == marks.KIND and (choices := marks.choices(item.prompt)):
        return by_letter(item, replies.lenient_letter(answers.without_map(reply), choices))
    if item.options:
        named = answers.first_named(item.options, reply)
        return float(named == answers.first_named(item.options, item.answer)), named is not None
    reply = answers.without_map(reply)
    if replies.number(item.answer) is not None:
        quantity = meaning.first_quantity(ENDS_A_NUMBER.sub(";", reply))
        return by_number(item, quantity.value if quantity else None)
    said = answers.words(reply) or reply.strip()
    return float(said == (answers.words(item.answer) or item.answer)), bool(said)


def reply_tokens(items: Sequence[Item], tokenizer: Any, writes_map: bool) -> int:
    """Room for the longest answer or option, and before it for a map if the model has learnt to write one."""
    texts = {text for item in items for text in item.options or [item.answer]}
    longest = max((len(tokenizer.encode(text, add_special_tokens=False)) for text in texts), default=0)
    return max(longest + 2, REPLY_WITH_MAP if writes_map else SHORT_REPLY)


def blind_scores(items: Sequence[Item]) -> list[float]:
    return [score(item, item.blind_guess or "")[0] for item in items]


# --- Reading ---


def as_item(question: Question, guesser: BlindGuesser) -> Item:
    options = answers.options(question)
    if options and answers.first_named(options, question.answer) is None:
        raise UserError(f"question {question.id}: the answer {question.answer!r} is not one of its options")
    return Item(
        id=question.id,
        task=question.kind,
        scene=question.clip.scene_id,
        prompt=question.text,
        answer=question.answer,
        media=Media((File(question.clip.folder),), clip=True),
        options=options,
        blind_guess=guesser.guess(question),
        place=question.clip.place,
    )


def _training_questions(root: Path) -> list[Question]:
    """The training questions serve only the floors, so a folder of test scenes may lack them or their frames."""
    questions: dict[str, Question] = {}
    if (root / "train.jsonl").is_file():
        try:
            read_file(root / "train.jsonl", "train", questions, need_frames=False)
        except UserError as error:
            warn(f"the blind floor uses only the {len(questions)} training questions ahead of a bad row: {error}")
    return list(questions.values())


def read(root: Path, split: str) -> Found:
    questions = read_questions(root, split)
    known = _training_questions(root) + questions if split == "val" else questions
    blind = BlindGuesser(known)
    flat = FlatGuesser(known)
    for question in questions:
        if question.text:
            item = as_item(question, blind)
            yield Row(str(root), {}), replace(item, flat_guess=flat.guess(question, item.blind_guess or ""))
    flat.warn_of_unreadable()


BENCHMARK = Benchmark(
    read=read,
    score=score,
    prompt="{question}",
    lenient=score,
    splits=("val", "train", "all"),
    frames=None,
    system=MODELS_OWN,
    version=2,
    clips_as=None,
    resize=None,
)
