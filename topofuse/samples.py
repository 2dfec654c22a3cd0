"""A conversation and its images as token ids, through the backbone's own chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones import Backbone, Grid
from topofuse.errors import UserError

IMAGE = "<image>"  # marks the place of an image in a user turn
_SLOT = "\ue000"  # stands in for an answer, to find where the template puts one

Turn = tuple[str, str | None]  # what the user says and the answer; None asks the model for it


@dataclass
class Objects:
    """A scene's objects as the Dirichlet kernel takes them. A batch has one more axis in front."""

    weights: Tensor  # (n, T), each valid row sums to one
    coords: Tensor  # (n, 3)
    valid: Tensor  # bool (n,)


@dataclass
class Sample:
    ids: Tensor  # (T,)
    answer: Tensor  # bool (T,): the tokens in the loss
    visual: Tensor  # bool (T,)
    frames: list[Image]  # after the backbone's resize rule
    grid: Grid  # of each frame
    objects: Objects | None = None


def _check_plain(backbone: Backbone, text: str) -> None:
    for token in (_SLOT, IMAGE, *backbone.tokenizer.get_added_vocab()):
        if token in text and token.strip():
            raise UserError(f"the text {text[:60]!r} contains the special token {token}")


def _render(backbone: Backbone, turns: Sequence[Turn]) -> str:
    said = [("system", backbone.system)] + [pair for q, a in turns for pair in (("user", q), ("assistant", a))]
    messages = []
    for role, text in said:
        if text is not None:
            parts = [
                part for piece in text.split(IMAGE) for part in ({"type": "image"}, {"type": "text", "text": piece})
            ]
            content = [part for part in parts[1:] if part.get("text") != ""]
            messages.append({"role": role, "content": content or [{"type": "text", "text": ""}]})
    return backbone.tokenizer.apply_chat_template(
        messages, chat_template=backbone.processor.chat_template, tokenize=False,
        add_generation_prompt=turns[-1][1] is None, enable_thinking=False,
    )  # fmt: skip


@lru_cache(maxsize=4)
def answer_frame(backbone: Backbone) -> tuple[str, str]:
    """What the template puts between the generation prompt and an answer, and after the answer."""
    prompt, whole = _render(backbone, [("?", None)]), _render(backbone, [("?", _SLOT)])
    if not whole.startswith(prompt):
        raise UserError("this model's chat template does not continue its own generation prompt with the answer")
    lead, closing = whole.removeprefix(prompt).split(_SLOT)
    return lead, closing


def tokenize(backbone: Backbone, turns: Sequence[Turn], images: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """Ids (T,), and which of them are answers. Turn by turn, so each answer follows the prompt that inference uses."""
    marked = sum(question.count(IMAGE) for question, _ in turns)
    if marked != images:
        raise UserError(f"the text has {marked} {IMAGE} placeholders for {images} images")
    lead, closing = answer_frame(backbone)
    ids: list[int] = []
    answers: list[bool] = []
    for question, answer in turns:
        for text in (*question.split(IMAGE), answer or ""):
            _check_plain(backbone, text)
        if ids:  # a later turn: the template's text from the end of the previous answer on
            prompt = _render(backbone, [("?", _SLOT), (question, None)]).split(_SLOT + closing)[1]
        else:
            prompt = _render(backbone, [(question, None)])
        prompt = prompt.replace(backbone.processor.image_token, backbone.image_text(grid))
        for text, learnt in ((prompt, False), ("" if answer is None else lead + answer + closing, True)):
            piece = backbone.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            ids += piece
            answers += [learnt] * len(piece)
    return torch.tensor(ids), torch.tensor(answers)


def conversation(backbone: Backbone, turns: Sequence[Turn], images: Sequence[Image]) -> Sample:
    """User turns hold one IMAGE for each of `images`."""
    frames = backbone.resize(images)
    grid = backbone.grid(frames[0].size) if frames else (1, 1)
    ids, answer = tokenize(backbone, turns, len(frames), grid)
    visual = ids == backbone.config.image_token_id
    if visual.sum() != len(frames) * grid[0] * grid[1]:  # masked_scatter_add relies on this
        raise UserError(
            f"the chat template gave {visual.sum()} visual tokens for {len(frames)} images of {grid} tokens"
        )
    return Sample(ids, answer, visual, frames, grid)


def about_clip(backbone: Backbone, frames: Sequence[Image], question: str, answer: str | None = None) -> Sample:
    """All the frames, then one question."""
    return conversation(backbone, [(IMAGE * len(frames) + question, answer)], frames)


def blank() -> Sample:
    """Two tokens and no loss. It fills the place of a skipped sample, so that every rank runs every backward pass."""
    no = torch.zeros(2, dtype=torch.bool)
    return Sample(torch.zeros(2, dtype=torch.long), no, no, [], (1, 1))
