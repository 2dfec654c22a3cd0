"""From text and frames to a sample: token ids, through the backbone's own chat template.

Axes: T tokens, n objects.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones.base import Backbone, Layout
from topofuse.common import files, limits
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import points
from topofuse.data.dialogues import IMAGE, Turn
from topofuse.data.other_scenes import OtherScenes
from topofuse.data.scenes import Clip
from topofuse.media.images import POINTS, TIME, Frames, Stills, choose, spaced
from topofuse.media.pixels import Resized
from topofuse.media.resize import STOCK, Size

NO_FRAMES = Layout(0, (1, 1))
TILED_IMAGES = 64  # the most in one sample; the tiles of each can take 50 MB before their tokens can be counted
_ANSWER = "\ue000"  # stands in for an answer, to find where the template puts one
THINK_TAGS = ("<think>", "</think>")  # tokens of their own in some models, but ones that a text may hold
NO_THINKING = "<think>\n\n</think>\n\n"  # how a model that can reason is told to answer at once
TURN_OR_MEDIA = re.compile(r"(?i)image|img|video|vision|audio|row_\d|im_(start|end)|(start|end)_?of")
REASONED = re.compile(r"(?s)\s*<think>(.*?)</think>(.*)")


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
    recurs: bool = True  # False if the run is known never to meet these frames again
    resized: dict[str, Resized] = field(default_factory=dict)  # by a loader worker, under the cache's keys
    per_token: dict[str, Tensor] = field(default_factory=dict)  # a loss's own targets: (T, k), NaN where it has none
    stock_text: str | None = None  # of tiled images: what the stock processor is given. `layout` then has no say

    @property
    def questions(self) -> int:
        """How many questions it holds: more than one in a pack."""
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
        """A digest of each frame, by which the cache knows it."""
        return pixel_digests(self.frames)

    @property
    def shown_to_encoder(self) -> list[Image]:
        """What the geometry encoder sees. Under a control, that is as many frames, spread over another scene's."""
        other = self.geometry_frames
        if not other:
            return self.frames
        return [other[index * len(other) // len(self.frames)] for index in range(len(self.frames))]

    @cached_property
    def geometry_pixels(self) -> list[str]:
        """A digest of each frame that the geometry encoder sees, and of its 3D points if it has any."""
        shown = self.shown_to_encoder
        digests = pixel_digests(shown) if self.geometry_frames else self.pixels
        if not any(POINTS in frame.info for frame in shown):
            return digests
        return [files.digest(name, frame.info[POINTS].tobytes()) for name, frame in zip(digests, shown, strict=True)]


def pixel_digests(frames: Sequence[Image]) -> list[str]:
    return [files.digest(frame.size, frame.tobytes()) for frame in frames]


@lru_cache(maxsize=4)
def text_tokens(backbone: Backbone) -> frozenset[str]:
    """The added tokens that a text may hold, such as those for boxes: all but those for turns and media."""
    tokenizer = backbone.tokenizer
    template = _render(backbone, [(IMAGE, _ANSWER), ("?", None)])
    ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    free = {token for token in tokenizer.get_added_vocab() if token not in template and token not in ends}
    return frozenset({*THINK_TAGS, *(token for token in free if token.strip() and not TURN_OR_MEDIA.search(token))})


def reply_text(backbone: Backbone, ids: Sequence[int]) -> str:
    """Without the special tokens that no text may hold. Those for boxes stay, as a model was trained to write them."""
    added = backbone.tokenizer.added_tokens_decoder
    barred = {index for index, token in added.items() if token.special and token.content not in text_tokens(backbone)}
    return backbone.tokenizer.decode([index for index in ids if index not in barred]).strip()


def _check_plain(backbone: Backbone, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"the text {text[:60]!r} holds half of a Unicode character")
    for token in (_ANSWER, IMAGE, "<video>", *backbone.tokenizer.get_added_vocab()):
        if token in text and token.strip() and token not in text_tokens(backbone):
            raise UserError(f"the text {text[:60]!r} contains the special token {token}")


def _message(role: str, text: str, video: bool) -> Json:
    """One turn as chat templates take it: a list of parts, with a part of its own for each IMAGE."""
    content = []
    for index, piece in enumerate(text.split(IMAGE)):
        if index:
            content.append({"type": "video" if video else "image"})
        if piece:
            content.append({"type": "text", "text": piece})
    return {"role": role, "content": content or [{"type": "text", "text": ""}]}


def _render(backbone: Backbone, turns: Sequence[Turn], video: bool = False, system: str | None = None) -> str:
    """The chat template's text for a conversation. If the last answer is None, it ends in the generation prompt."""
    messages = []
    if system is None:
        system = backbone.system
    if system is not None:
        messages.append(_message("system", system, video))
    for question, answer in turns:
        messages.append(_message("user", question, video))
        if answer is not None:
            messages.append(_message("assistant", answer, video))
    _, last_answer = turns[-1]
    return backbone.tokenizer.apply_chat_template(
        messages,
        chat_template=backbone.chat_template(video),
        tokenize=False,
        add_generation_prompt=last_answer is None,
        enable_thinking=False,
    )


@lru_cache(maxsize=4)
def answer_frame(backbone: Backbone) -> tuple[str, str]:
    """What the template puts between the generation prompt and an answer, and after the answer."""
    prompt = _render(backbone, [("?", None)])
    opening, closing = _render(backbone, [("?", _ANSWER)]).split(_ANSWER)
    # Where a template opens a finished answer differently, the generation prompt wins: it is what inference sees.
    lead = opening.removeprefix(prompt) if opening.startswith(prompt) else ""
    return lead, closing


def _prompt(backbone: Backbone, question: str, video: bool, first_turn: bool, system: str | None = None) -> str:
    """The text from the start, or from the end of the previous answer, up to where this question's answer begins."""
    if first_turn:
        text = _render(backbone, [(question, None)], video, system)
        if system and system.strip() not in text:
            raise UserError(f"the chat template of {backbone.name} has no place for a system turn")
    else:
        _, closing = answer_frame(backbone)
        text = _render(backbone, [("?", _ANSWER), (question, None)], video).split(_ANSWER + closing)[1]
    return text


def _with_reasoning(prompt: str, answer: str) -> tuple[str, str]:
    """Where the prompt ends in an empty think block, an answer's own takes its place, as in the template."""
    reasoned = REASONED.fullmatch(answer)
    if not reasoned or not prompt.endswith(NO_THINKING):
        return prompt, answer
    reasoning = reasoned[1].strip()
    conclusion = reasoned[2].lstrip()
    if not reasoning:
        return prompt, conclusion
    return prompt.removesuffix(NO_THINKING) + "<think>\n", f"{reasoning}\n</think>\n\n{conclusion}"


def _texts(backbone: Backbone, turns: Sequence[Turn], layout: Layout, system: str | None) -> Iterator[tuple[str, str]]:
    """Each turn's prompt, with the template's own placeholders, and its answer up to the end of the turn, or ""."""
    placeholders = sum(question.count(IMAGE) for question, _ in turns)
    expected = 1 if layout.video else layout.frames
    if placeholders != expected:
        raise UserError(f"the text has {placeholders} {IMAGE} placeholders for {expected} images")
    if system:
        _check_plain(backbone, system)

    lead, closing = answer_frame(backbone)
    for index, (question, answer) in enumerate(turns):
        for text in (*question.split(IMAGE), answer or ""):
            _check_plain(backbone, text)
        prompt = _prompt(backbone, question, layout.video, first_turn=not index, system=system)
        if answer is None:
            yield prompt, ""
        else:
            prompt, answer = _with_reasoning(prompt, answer)
            yield prompt, lead + answer + closing


def tokenize(backbone: Backbone, turns: Sequence[Turn], layout: Layout, system: str | None = None) -> Sample:
    """Turn by turn, so that each answer follows exactly the prompt that inference would use.

    `system` takes the place of the backbone's own system turn.
    """
    cells = sum(rows * columns for rows, columns in layout.grids)
    limits.check("the sample", cells, limits.TOKENS, "visual tokens", "use fewer --frames or a smaller --resize")

    ids: list[int] = []
    in_loss: list[bool] = []

    def append(text: str, is_answer: bool) -> None:
        tokens = backbone.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids.extend(tokens)
        in_loss.extend([is_answer] * len(tokens))
        limits.check("the sample", len(ids), limits.TOKENS, "tokens or more")

    to_come = layout
    for (question, _), (prompt, answer) in zip(turns, _texts(backbone, turns, layout, system), strict=True):
        append(backbone.expand(prompt, to_come), is_answer=False)
        append(answer, is_answer=True)
        to_come = replace(to_come, own_grids=to_come.own_grids[question.count(IMAGE) :])

    visual = backbone.visual(torch.tensor(ids), layout)
    if visual.sum() != cells:  # masked_scatter_add relies on this
        raise UserError(f"the chat template gave {visual.sum()} visual tokens, not {cells}")
    return Sample(torch.tensor(ids), torch.tensor(in_loss), visual, layout=layout)


def text_of(backbone: Backbone, turns: Sequence[Turn], system: str | None = None) -> str:
    """The text that `tokenize` encodes, with the template's own placeholder for each image."""
    images = Layout(sum(question.count(IMAGE) for question, _ in turns), NO_FRAMES.grid)
    return "".join(prompt + answer for prompt, answer in _texts(backbone, turns, images, system))


def stock_inputs(backbone: Backbone, text: str, images: Sequence[Image]) -> Any:
    """The stock processor's output, with all its defaults."""
    try:
        return backbone.processor(text=text, images=[list(images)], add_special_tokens=False, return_tensors="pt")
    except ValueError as error:
        raise UserError(f"the stock processor cannot take these images: {error}") from error


def _tiled(backbone: Backbone, turns: Sequence[Turn], images: list[Image], system: str | None = None) -> Sample:
    """A sample for the stock model, with only its last answer in the loss. Its tiles are too large to keep."""
    layout = Layout(len(images), NO_FRAMES.grid)
    *earlier, (prompt, answer) = _texts(backbone, turns, layout, system)
    text = "".join(asked + answered for asked, answered in earlier) + prompt
    prompt_ids = stock_inputs(backbone, text, images)["input_ids"][0].tolist()
    ids = torch.tensor(prompt_ids + backbone.tokenizer.encode(answer, add_special_tokens=False, verbose=False))
    limits.check("the sample", len(ids), limits.TOKENS, "tokens", "use --resize native")
    in_loss = torch.arange(len(ids)) >= len(prompt_ids)
    return Sample(ids, in_loss, ids == backbone.config.image_token_id, images, layout, stock_text=text)


def views_of(
    backbone: Backbone, images: Sequence[Image], video: bool = False, with_depth: bool = False, one_size: bool = False
) -> list[Image]:
    """Each image in its own shape, and padded to one size if the model needs that, or the caller with `one_size`.

    The views carry their 3D points where the model or the caller needs them.
    """
    own = not (one_size or backbone.shares_grid(video))
    views = backbone.own_views(images, video) if own else backbone.view(images, video)
    if views and (with_depth or backbone.needs_depth):
        points.attach(images, views, backbone.numbered_views([image.size for image in images], video, own))
    return views


def layout_of(backbone: Backbone, sizes: Sequence[Size], video: bool) -> Layout:
    """The tokens that views of these sizes become."""
    if not sizes:
        return NO_FRAMES
    layouts = {size: backbone.layout(size, len(sizes), video) for size in set(sizes)}
    grids = tuple(layouts[size].grid for size in sizes)
    return replace(layouts[sizes[0]], own_grids=grids if len(set(grids)) > 1 else ())


def conversation(backbone: Backbone, turns: Sequence[Turn], images: Sequence[Image], video: bool = False) -> Sample:
    """User turns hold one IMAGE for each of `images`, or one for all of them if they are a video."""
    return about_views(backbone, turns, views_of(backbone, images, video), video)


def about_views(
    backbone: Backbone, turns: Sequence[Turn], frames: list[Image], video: bool = False, system: str | None = None
) -> Sample:
    """`conversation`, for images that have been through `views_of`."""
    layout = layout_of(backbone, [frame.size for frame in frames], video)
    if layout.video and backbone.reads_times and all(TIME in frame.info for frame in frames):
        times, durations = zip(*(frame.info[TIME] for frame in frames), strict=True)
        layout = replace(layout, times=times, duration=durations[0])
    sample = tokenize(backbone, turns, layout, system)
    sample.frames = frames
    return sample


def _placeholders(layout: Layout) -> str:
    return IMAGE * (1 if layout.video else layout.frames)


def about_clip(backbone: Backbone, frames: Sequence[Image], question: str, answer: str | None = None) -> Sample:
    """All the frames, as a video or as images by --clips-as, then one question. They share a grid, for pooling."""
    video = backbone.clips_as == "video" and bool(frames)
    turns = [(IMAGE * (1 if video else len(frames)) + question, answer)]
    return about_views(backbone, turns, views_of(backbone, frames, video, one_size=True), video)


def about_media(backbone: Backbone, images: Sequence[Image], is_clip: bool, may_tile: bool = True) -> Sample:
    """A user's or a benchmark's media as the model will see it, ready for `ask_again`.

    Only a clip can be a video, and it is never tiled. Nor are images without `may_tile`, which hold a clip's frames.
    """
    video = is_clip and backbone.clips_as == "video" and bool(images)
    turns = [(IMAGE * (1 if video else len(images)), None)]
    if images and may_tile and not is_clip and backbone.tiles and backbone.resize.rule == STOCK:
        limits.check("under --resize stock, a sample", len(images), TILED_IMAGES, "images", "use --resize native")
        return _tiled(backbone, turns, list(images))
    return conversation(backbone, turns, images, video)


def talk_again(backbone: Backbone, sample: Sample, turns: Sequence[Turn], system: str | None = None) -> Sample:
    """Another conversation about the frames of a sample."""
    if sample.stock_text:
        return _tiled(backbone, turns, sample.frames, system)
    other = tokenize(backbone, turns, sample.layout, system)
    other.frames = sample.frames
    other.geometry_frames = sample.geometry_frames
    return other


def ask_again(backbone: Backbone, sample: Sample, question: str, answer: str | None = None) -> Sample:
    """Another question about the frames of a sample from `about_clip` or `about_media`."""
    return talk_again(backbone, sample, [(_placeholders(sample.layout) + question, answer)])


def changed_since_format_1(
    backbone: Backbone, frames: Frames, count: int | None, video: bool, squashed: bool = True
) -> str | None:
    """Why the model now sees `count` of these frames otherwise than when format 1 was written, if it does.

    `squashed` says whether images of several sizes were then brought to the first one's.
    """
    indices = choose(frames, count)
    if indices != spaced(len(frames), count):
        return "its frames are now evenly spaced in time"
    if video and backbone.reads_times and frames.clock:
        return "the model is now told its video's true times"
    if squashed and isinstance(frames, Stills) and len({frames.size(index) for index in indices}) > 1:
        return "its images no longer take the first one's size"
    return None


def tokens_at(backbone: Backbone, layout: Layout, question: str, offsets: Sequence[int]) -> list[int]:
    """For a sample from `about_clip`: the token that holds each of these characters of its question."""
    prompt = _prompt(backbone, _placeholders(layout) + question, layout.video, first_turn=True)
    prompt = backbone.expand(prompt, layout)
    encoding = backbone.tokenizer(prompt, add_special_tokens=False)
    start = prompt.rindex(question.rstrip())
    return [encoding.char_to_token(start + offset) for offset in offsets]


def blank() -> Sample:
    """Two tokens and no loss. It fills the place of a skipped sample, so that every rank runs every backward pass."""
    no = torch.zeros(2, dtype=torch.bool)
    return Sample(torch.zeros(2, dtype=torch.long), no, no)


def other_views(others: OtherScenes[Clip], backbone: Backbone, clip: Clip, frames: int | None) -> list[Image]:
    """For a sample's `geometry_frames`: the views of the scene that a control gives this clip."""
    return others.load(clip, lambda other: views_of(backbone, other.frames(frames)))
