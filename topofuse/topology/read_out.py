"""--read-out: where a question names an object, the decoder's state has to say where that object is.

The targets sit at the last token of each name, in the floor axes of the clip's first camera:

    place      right and ahead
    offset     the same, less the place of the object that the question names first
    distance   the length of that offset

The first name has only a place. A linear head on each of a few layers predicts them, and is needed only in training.

Axes: B samples, T tokens, K tokens that end a name, D the decoder's width.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topofuse.backbones.base import Backbone
from topofuse.common.errors import UserError
from topofuse.data.cameras import floor_axes
from topofuse.data.conversations import Row
from topofuse.data.scenes import Question
from topofuse.model.batch import Batch
from topofuse.model.inputs import Sample, tokens_at
from topofuse.model.vlm import Vlm

WEIGHTS = (0.5, 0.5, 1.0, 1.0, 1.0)  # of right, ahead, the offset's two, and the distance
DEPTHS = (0.6, 0.67, 0.73)  # the default layers, as fractions of the decoder's
MOST_QUESTIONS = 2000  # from which the targets' means and spreads are taken
LEAST_SPREAD = 0.01  # metres


def default_layers(depth: int, trained: Sequence[int]) -> list[int]:
    """Each is moved into the band of layers that train, if it lies outside."""
    usual = [round(fraction * depth) - 1 for fraction in DEPTHS]
    return np.unique(np.clip(usual, min(trained), max(trained))).tolist()


def mentions(text: str, names: Sequence[str]) -> list[tuple[int, int]]:
    """In the text's order, the last character of each name, and its object.

    Only whole words count, and the longest name that fits. A name that several objects share stands for none.
    Nor does "camera", by which questions mean the viewer.
    """
    spelled = [name.casefold() for name in names]
    longest_first = sorted({name for name in names if name.strip()}, key=len, reverse=True)
    if not longest_first:
        return []
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)"
    found = []
    for match in re.finditer(pattern, text, re.IGNORECASE):
        name = match[0].casefold()
        if spelled.count(name) == 1 and name != "camera":
            found.append((match.end() - 1, spelled.index(name)))
    return found


def in_metres(question: Question, objects: Sequence[int]) -> np.ndarray:
    """The targets (K, 5) of the objects that a question names, and NaN where there is none."""
    _, pose = question.clip.first_camera()
    places = floor_axes(np.array(question.clip.coords)[list(objects)], pose)  # (K, 2)
    offsets = places - places[0]
    offsets[np.equal(objects, objects[0])] = np.nan
    return np.column_stack([places, offsets, np.linalg.norm(offsets, axis=1)])


@dataclass(frozen=True)
class Targets:
    """Loads a row with its targets, which are standardised so that one weight serves a table top and a street."""

    backbone: Backbone
    load: Callable[[Row], Sample]
    mean: np.ndarray  # (5,)
    spread: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Row], backbone: Backbone, load: Callable[[Row], Sample]) -> "Targets":
        questions = [row.content for row in rows if isinstance(row.content, Question)]
        known = []
        for question in questions[:: len(questions) // MOST_QUESTIONS + 1]:
            if named := mentions(question.text, question.clip.names):
                known.append(in_metres(question, [index for _, index in named]))
        if not known:
            raise UserError("--read-out needs a folder of scenes whose questions name their objects; --data has none")
        values = np.ma.masked_invalid(np.concatenate(known))
        return cls(backbone, load, values.mean(0).filled(0), values.std(0).filled(1).clip(min=LEAST_SPREAD))

    def __call__(self, row: Row) -> Sample:
        sample = self.load(row)
        question = row.content
        if isinstance(question, Question) and (named := mentions(question.text, question.clip.names)):
            ends, objects = zip(*named, strict=True)
            standardised = (in_metres(question, objects) - self.mean) / self.spread
            tokens = tokens_at(self.backbone, sample.layout, question.text, ends)
            sample.read_out = torch.full((len(sample.ids), len(WEIGHTS)), torch.nan)
            sample.read_out[tokens] = torch.tensor(standardised).float()
        return sample


def target_count(sample: Sample) -> int:
    return 0 if sample.read_out is None else int(sample.read_out.isfinite().sum())


class ReadOut(nn.Module):
    """The heads start at zero, so that the decoder is not pulled towards a random map."""

    def __init__(self, layers: Sequence[int], width: int) -> None:
        super().__init__()
        self.layers = list(layers)
        self.heads = nn.ModuleDict({str(layer): nn.Linear(width, len(WEIGHTS)) for layer in layers})
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, samples: Sequence[Sample], states: Mapping[int, Tensor]) -> Tensor:
        """The weighted sum of squared errors, as a mean over the layers. Each state is (B, T, D).

        The heads run even where nothing is named, because under ZeRO-2 every rank has to build the same graph.
        """
        first = states[self.layers[0]]
        targets = torch.full((*first.shape[:2], len(WEIGHTS)), torch.nan)  # (B, T, 5)
        for row, sample in enumerate(samples):
            if sample.read_out is not None:
                targets[row, : len(sample.ids)] = sample.read_out
        targets = targets.flatten(0, 1)
        tokens = targets[:, 0].isfinite().nonzero()[:, 0]  # (K,)
        weights = torch.tensor(WEIGHTS) * targets[tokens].isfinite()  # (K, 5)
        wanted = targets[tokens].nan_to_num()
        tokens, weights, wanted = (x.to(first.device, non_blocking=True) for x in (tokens, weights, wanted))

        errors = []
        for layer in self.layers:
            at_names = states[layer].flatten(0, 1).index_select(0, tokens)  # (K, D)
            predicted = self.heads[str(layer)](F.layer_norm(at_names, at_names.shape[1:])).float()
            errors.append((weights * (predicted - wanted).square()).sum())
        return torch.stack(errors).mean()


def error_sum(model: Vlm, batch: Batch, states: Mapping[int, Tensor]) -> Tensor:
    """Over a batch, by the heads that are attached as `model.read_out`."""
    return model.get_submodule("read_out")(batch.samples, states)
