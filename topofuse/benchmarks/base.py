"""The interface of a benchmark: how its questions are read, asked and scored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from topofuse.benchmarks.item import Item, Scored
from topofuse.benchmarks.rows import Row
from topofuse.benchmarks.scoring import score_leniently

EVERYTHING = "*"  # the label that every item has
MODELS_OWN = "<the model's own>"  # as `Benchmark.system`, it keeps the backbone's own system turn


# A reader yields each item with the row that it came from, so that a mistake can be named by file and row.
Found = Iterator[tuple[Row, Item]]

# An averaging rule is given this function: the mean score of the items with a task or label, or NaN if there are none.
# The array has one value for each resampling of the scenes.
Mean = Callable[[str], np.ndarray]


def average_over_items(mean: Mean) -> dict[str, np.ndarray]:
    return {"overall": mean(EVERYTHING)}


@dataclass(frozen=True)
class Benchmark:
    # How it is read and scored.
    read: Callable[[Path, str], Found]  # is given the data's path and the split
    score: Callable[[Item, str], Scored]  # the official scorer, which is given an item and the model's reply
    prompt: str  # the prompt's pattern, as results.json states it
    averaging: str = "mean over items"  # `average` in words
    average: Callable[[Mean], dict[str, np.ndarray]] = average_over_items  # returns "overall", and any other figures
    lenient: Callable[[Item, str], Scored] = score_leniently  # a scorer that forgives the reply's format
    splits: tuple[str, ...] = ("test",)  # the first is the default

    # Where its files are downloaded from.
    hub_id: str | None = None  # a dataset on the Hugging Face Hub
    tables: tuple[str, ...] = ()  # patterns of the files that scoring needs
    media: tuple[str, ...] = ()  # patterns of the further files that running a model needs

    # Its protocol: how a model is asked. These apply whether or not there is a `hub_id`.
    max_new_tokens: int = 16
    frames: int | None = 32  # how many frames of a clip are shown; None shows all
    max_pixels: int | None = None  # the largest area of a frame; see `resize`
    system: str | None = "You are a helpful assistant."  # or MODELS_OWN; None leaves it to the chat template
    one_line: bool = False  # whether whitespace in a reply is collapsed before it is scored
    version: int = 1  # raise it when a score can change, because `compare` refuses to mix versions
    clips_as: str | None = "images"  # how a clip's frames enter the model; None keeps the model's own way
    # "evaluation" is the rule that SpatialStack scored the model's family with, or the bound `max_pixels` if that is
    # given; an untuned model whose processor tiles gets "stock". None keeps the model's own rule. Any other value is
    # a rule itself, such as "fit:518".
    resize: str | None = "evaluation"
