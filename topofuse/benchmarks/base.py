from dataclasses import dataclass

from topofuse.media.references import Media


@dataclass(frozen=True)
class Item:
    id: str
    task: str
    scene: str  # what the intervals resample
    prompt: str
    answer: str
    media: Media
    options: tuple[str, ...] = ()  # the text of A, B, ... in a multiple-choice question
    labels: tuple[str, ...] = ()  # groups besides the task that the benchmark's averages use
