"""One question of a benchmark, and the score of a reply to it."""

from dataclasses import dataclass

from topofuse.media.references import Media

# A scorer returns the item's score from 0 to 1, and whether it could read the reply.
Scored = tuple[float, bool]


@dataclass(frozen=True)
class Item:
    """One question, with what is needed to ask it and to score the reply."""

    id: str
    task: str
    scene: str
    prompt: str
    answer: str  # empty where a user gives none; the item is then answered and not scored
    media: Media
    options: tuple[str, ...] = ()  # the text of A, B, ... in a multiple-choice question
    labels: tuple[str, ...] = ()  # groups besides the task that the benchmark's averages use
    blind_guess: str | None = None  # what a guesser that sees no image would reply
    also_right: tuple[str, ...] = ()  # further answers to a question without options
    place: str = ""  # the same for all scans of one room; empty where the benchmark does not say
    flat_guess: str | None = None  # of a single view, what a rule on place and size in the picture would reply

    @property
    def location(self) -> str:
        """What intervals resample, and what is held out whole: its place or, where none is given, its scene."""
        return self.place or self.scene
