"""A conversation and its images as token ids, through the backbone's own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files, limits
from topofuse.common.errors import UserError
from topofuse.data.conversations import IMAGE, Turn

NO_FRAMES = Layout(0, (1, 1))
_SLOT = "\ue000"  # stands in for an answer, to find where the template puts one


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
    visual: Tensor  # bool (T,): the cells of the slots, in order
    frames: list[Image] = field(default_factory=list)  # the backbone's view of them
    layout: Layout = NO_FRAMES
    objects: Objects | None = None
    geometry_frames: list[Image] | None = None  # a control: what the geometry encoder sees in place of `frames`
    starts: tuple[int, ...] = ()  # in a pack, where the tokens of each question begin

    @property
    def questions(self) -> int:
        return len(self.starts) or 1

    @property
    def segments(self) -> Tensor:
        """(T,): 0 for what a pack's questions share, and from 1 on the question that a token belongs to."""
        return torch.bucketize(torch.arange(len(self.ids)), torch.tensor(self.starts, dtype=torch.long), right=True)

    @property
    def cut(self) -> int:
        """The tokens up to the last visual one. Counted on ids: text cut in two can tokenise differently."""
        return int(self.visual.nonzero().max()) + 1 if self.frames else 0

    @cached_property
    def pixels(self) -> list[str]:
        return pixel_digests(self.frames)


def pixel_digests(frames: Sequence[Image]) -> list[str]:
    return [files.digest(frame.size, frame.tobytes()) for frame in frames]


def _check_plain(backbone: Backbone, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"the text {text[:60]!r} holds half of a Unicode character")
    for token in (_SLOT, IMAGE, "<video>", *backbone.tokenizer.get_added_vocab()):
        if token in text and token.strip():
            raise UserError(f"the text {text[:60]!r} contains the special token {token}")


def _render(backbone: Backbone, turns: Sequence[Turn], video: bool = False) -> str:
    said = [("system", backbone.system)] + [pair for q, a in turns for pair in (("user", q), ("assistant", a))]
    media, messages = {"type": "video" if video else "image"}, []
    for role, text in said:
        if text is not None:
            parts = [part for piece in text.split(IMAGE) for part in (media, {"type": "text", "text": piece})]
            content = [part for part in parts[1:] if part.get("text") != ""]
            messages.append({"role": role, "content": content or [{"type": "text", "text": ""}]})
    return backbone.tokenizer.apply_chat_template(
        messages, chat_template=backbone.processor.chat_template, tokenize=False,
        add_generation_prompt=turns[-1][1] is None, enable_thinking=False,
    )  # fmt: skip


@lru_cache(maxsize=4)
def answer_frame(backbone: Backbone) -> tuple[str, str]:
    """What the template puts between the generation prompt and an answer, and after the answer."""
    prompt, (opening, closing) = _render(backbone, [("?", None)]), _render(backbone, [("?", _SLOT)]).split(_SLOT)
    # Where a template opens a finished answer differently, the generation prompt wins: it is what inference sees.
    return opening.removeprefix(prompt) if opening.startswith(prompt) else "", closing


def tokenize(backbone: Backbone, turns: Sequence[Turn], layout: Layout) -> Sample:
    """Turn by turn, so that each answer follows exactly the prompt that inference would use."""
    marked, expected = sum(question.count(IMAGE) for question, _ in turns), 1 if layout.video else layout.frames
    if marked != expected:
        raise UserError(f"the text has {marked} {IMAGE} placeholders for {expected} images")
    cells = sum(gh * gw for gh, gw in layout.grids)
    limits.check("the sample", cells, limits.TOKENS, "visual tokens", "use fewer --frames or a smaller --resize")
    lead, closing = answer_frame(backbone)
    ids: list[int] = []
    answers: list[bool] = []
    for question, answer in turns:
        for text in (*question.split(IMAGE), answer or ""):
            _check_plain(backbone, text)
        if ids:  # a later turn: the template's text from the end of the previous answer on
            prompt = _render(backbone, [("?", _SLOT), (question, None)], layout.video).split(_SLOT + closing)[1]
        else:
            prompt = _render(backbone, [(question, None)], layout.video)
        reply = "" if answer is None else lead + answer + closing
        for text, learnt in ((backbone.expand(prompt, layout), False), (reply, True)):
            piece = backbone.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            ids += piece
            answers += [learnt] * len(piece)
            limits.check("the sample", len(ids), limits.TOKENS, "tokens or more")
    visual = backbone.visual(torch.tensor(ids), layout)
    if visual.sum() != cells:  # masked_scatter_add relies on this
        raise UserError(f"the chat template gave {visual.sum()} visual tokens, not {cells}")
    return Sample(torch.tensor(ids), torch.tensor(answers), visual, layout=layout)


def conversation(backbone: Backbone, turns: Sequence[Turn], images: Sequence[Image], video: bool = False) -> Sample:
    """User turns hold one IMAGE for each of `images`, or one for all of them if they are a video."""
    return about_views(backbone, turns, backbone.view(images, video), video)


def about_views(backbone: Backbone, turns: Sequence[Turn], frames: list[Image], video: bool = False) -> Sample:
    """`conversation`, for images that have been through `backbone.view`."""
    sample = tokenize(backbone, turns, backbone.layout(frames[0].size, len(frames), video) if frames else NO_FRAMES)
    sample.frames = frames
    return sample


def _opening(layout: Layout) -> str:
    return IMAGE * (1 if layout.video else layout.frames)


def about_clip(backbone: Backbone, frames: Sequence[Image], question: str, answer: str | None = None) -> Sample:
    """All the frames, as a video or as images by --clips-as, then one question."""
    video = backbone.clips_as == "video" and bool(frames)
    return conversation(backbone, [(IMAGE * (1 if video else len(frames)) + question, answer)], frames, video)


def about_images(backbone: Backbone, images: Sequence[Image]) -> Sample:
    """Images that each keep their own size, which a fused model cannot take, ready for `ask_again`."""
    frames = [backbone.view([image], False)[0] for image in images]
    grids = tuple(backbone.layout(frame.size, 1, False).grid for frame in frames)
    sample = tokenize(backbone, [(IMAGE * len(frames), None)], Layout(len(frames), grids[0], own_grids=grids))
    sample.frames = frames
    return sample


def ask_again(backbone: Backbone, sample: Sample, question: str, answer: str | None = None) -> Sample:
    """Another question about the frames of a sample from `about_clip`."""
    other = tokenize(backbone, [(_opening(sample.layout) + question, answer)], sample.layout)
    other.frames, other.geometry_frames = sample.frames, sample.geometry_frames
    return other


def tokens_at(backbone: Backbone, layout: Layout, question: str, offsets: Sequence[int]) -> list[int]:
    """For a sample from `about_clip`: the token that holds each of these characters of its question."""
    prompt = backbone.expand(_render(backbone, [(_opening(layout) + question, None)], layout.video), layout)
    encoding, start = backbone.tokenizer(prompt, add_special_tokens=False), prompt.rindex(question.rstrip())
    return [encoding.char_to_token(start + offset) for offset in offsets]


def blank() -> Sample:
    """Two tokens and no loss. It fills the place of a skipped sample, so that every rank runs every backward pass."""
    no = torch.zeros(2, dtype=torch.bool)
    return Sample(torch.zeros(2, dtype=torch.long), no, no)
