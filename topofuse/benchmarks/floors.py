"""Two guessers for the questions of a folder of scenes, whose scores a model has to pass to show any 3D sense.

The blind one reads only the question. The flat one knows where in the picture the things that it names are, and how
large. Both learn from the training questions of the same kind, and never from those about a question's own place.
"""

import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np

from topofuse.benchmarks import replies
from topofuse.common.errors import UserError, warn
from topofuse.data import answers, cells, marks
from topofuse.data.conversations import mentions
from topofuse.data.scenes import Clip, Question, spots
from topofuse.media.images import frame_files, spaced

FOLDS = 5
MOST_EXAMPLES = 4000  # that one flat rule is fitted on, so that a large folder's masks need not all be read

Fold = tuple[str, int]


def _fold(question: Question) -> Fold:
    return question.clip.split, zlib.crc32(question.clip.place.encode()) % FOLDS


def _teachers(questions: Sequence[Question], fold: Fold) -> list[Question]:
    """What a guesser may learn from for the questions of one fold."""
    others = [other for other in questions if _fold(other) != fold]
    return [other for other in others if other.clip.split == "train"] or others


# --- The blind floor ---


class _Prior:
    """What some questions of one kind say about their answers."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.offered: Counter[str] = Counter()
        self.right: Counter[str] = Counter()
        by_text: dict[str | None, list[str]] = defaultdict(list)  # None stands for any wording
        for question in questions:
            options = answers.options(question)
            chosen = answers.first_named(options, question.answer)
            if chosen is None:
                by_text[question.text].append(question.answer)
                by_text[None].append(question.answer)
            else:
                self.offered.update(options)
                self.right[options[chosen]] += 1

        self.typical: dict[str | None, str] = {}
        for text, given in by_text.items():
            if all(replies.number(answer) is not None for answer in given):
                self.typical[text] = f"{statistics.median_low(map(float, given)):f}"
            else:
                self.typical[text] = statistics.mode(given)

    def guess(self, question: Question) -> str:
        options = answers.options(question)
        if not options:
            return self.typical.get(question.text) or self.typical.get(None, "")
        # An option that was never offered is taken to be right as often as chance has it.
        return max(options, key=lambda option: (self.right[option] + 1 / len(options)) / (self.offered[option] + 1))


class BlindGuesser:
    """Answers from a question's text alone, by what the training questions of its kind suggest: the option that was
    right most often, or the median answer to the same words."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.by_kind: dict[str, list[Question]] = defaultdict(list)
        for question in questions:
            self.by_kind[question.kind].append(question)
        self.priors: dict[tuple[str, Fold], _Prior] = {}

    def guess(self, question: Question) -> str:
        fold = _fold(question)
        if (question.kind, fold) not in self.priors:
            self.priors[question.kind, fold] = _Prior(_teachers(self.by_kind[question.kind], fold))
        return self.priors[question.kind, fold].guess(question)


# --- The flat floor ---


def _named(question: Question) -> tuple[str, list[int]]:
    """Its wording without the names, which tells "left of" from "right of", and the things that it names."""
    if question.kind in (cells.KIND, marks.KIND):
        wording = "" if question.kind == marks.KIND else cells.NAME.sub("", question.text)
        return wording, [index for _, index in question.pointers]
    names = question.clip.names
    named = mentions(question.text, names)
    wording = question.text
    for end, index in reversed(named):
        wording = wording[: end + 1 - len(names[index])] + wording[end + 1 :]
    return wording, [index for _, index in named]


def _cues(named: np.ndarray) -> np.ndarray:
    """What the picture says about the things that a question names, from their `spots` (n, 4)."""
    x, y = (named[:, :2] - 0.5).T
    places = x + 1j * y
    cues = [*named.ravel(), *x**2, *y**2]
    for first, second in combinations(range(len(named)), 2):
        cues += [abs(places[first] - places[second]), *np.sign(named[first] - named[second])]
    if len(named) == 3:  # from the first, facing the second: is the third ahead, and to the right?
        bearing = np.angle((places[2] - places[0]) * np.conj(places[1] - places[0]))
        cues += [np.cos(bearing), np.sin(bearing)]
    return np.array(cues)


class _LinearRule:
    """Ridge regression from cues (examples, k) to targets (examples, m)."""

    def __init__(self, cues: np.ndarray, targets: np.ndarray) -> None:
        self.mean = cues.mean(0)
        self.spread = cues.std(0).clip(min=1e-6)
        self.offset = targets.mean(0)
        standard = (cues - self.mean) / self.spread
        self.weights = np.linalg.solve(standard.T @ standard + np.eye(cues.shape[1]), standard.T @ targets)

    def __call__(self, cues: np.ndarray) -> np.ndarray:
        return (cues - self.mean) / self.spread @ self.weights + self.offset


def _target(question: Question) -> list[float] | None:
    """Which option is right, or the logarithm of a positive number. No rule gives free text."""
    if options := answers.options(question):
        right = answers.first_named(options, question.answer)
        return [float(index == right) for index in range(len(options))]
    number = replies.number(question.answer)
    return [np.log(number)] if number is not None and 0 < number < np.inf else None


class FlatGuesser:
    """Answers about a single view by a linear rule on place and size in the picture, one rule for each wording."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.is_single_view = cache(self._is_single_view)
        self.spots = cache(self._spots)
        self.rule = cache(self._rule)
        self.cell_spots = spots(np.asarray(cells.as_mask((cells.SIDE, cells.SIDE))), cells.SIDE**2)
        self.unreadable: dict[str, str] = {}  # why, by clip
        self.by_form: dict[tuple, list[Question]] = defaultdict(list)
        for question in questions:
            if self.is_single_view(question.clip):
                self.by_form[self._form(question)].append(question)

    @staticmethod
    def _form(question: Question) -> tuple:
        wording, named = _named(question)
        return question.kind, wording, len(named), len(answers.options(question))

    @staticmethod
    def _is_single_view(clip: Clip) -> bool:
        try:
            return len(frame_files(clip.folder)) == 1
        except (UserError, OSError):  # a training clip may lack its frames, and any other is skipped by id when asked
            return False

    def _spots(self, clip: Clip, of_marks: bool) -> np.ndarray | None:
        try:
            if of_marks:
                x, y = clip.marks().T
                # The columns of `spots`. A point's lowest y is its own, and all marks have one area.
                return np.column_stack([x, y, y, np.zeros_like(y)])
            if not (clip.folder.parent / "masks").is_dir():
                return None
            return spots(np.asarray(clip.masks(1)[0]), len(clip.names))
        except (UserError, OSError) as error:
            self.unreadable[clip.id] = str(error)
            return None

    def _cues(self, question: Question) -> np.ndarray | None:
        _, named = _named(question)
        if not named:
            return None
        kind = question.kind
        found = self.cell_spots if kind == cells.KIND else self.spots(question.clip, kind == marks.KIND)
        return None if found is None or np.isnan(found[named]).any() else _cues(found[named])

    def _rule(self, form: tuple, fold: Fold) -> _LinearRule | None:
        teachers = _teachers(self.by_form[form], fold)
        examples = []
        for index in spaced(len(teachers), MOST_EXAMPLES):
            cues = self._cues(teachers[index])
            target = _target(teachers[index])
            if cues is not None and target:
                examples.append((cues, target))
        return _LinearRule(*map(np.array, zip(*examples, strict=True))) if len(examples) > 1 else None

    def guess(self, question: Question, blind_guess: str) -> str | None:
        """None for a clip of several frames. Where the picture offers nothing to go by, it guesses blindly."""
        if not self.is_single_view(question.clip):
            return None
        cues = self._cues(question)
        rule = None if cues is None else self.rule(self._form(question), _fold(question))
        if cues is None or rule is None:
            return blind_guess
        options = answers.options(question)
        predicted = rule(cues)
        return options[int(predicted.argmax())] if options else f"{np.exp(predicted[0].clip(max=30)):f}"

    def warn_of_unreadable(self) -> None:
        if self.unreadable:
            clip, why = min(self.unreadable.items())
            warn(f"the flat floor guesses blindly for {len(self.unreadable)} clips, such as {clip}: {why}")
