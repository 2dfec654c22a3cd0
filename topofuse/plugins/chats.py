"""Answer requests that come as chat messages, in any order, with each scene encoded once."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from tqdm import tqdm

from topofuse.benchmarks.synspat import REPLY_WITH_MAP
from topofuse.common import files, ranks
from topofuse.common.errors import UserError, explain, warn
from topofuse.common.json_files import Json
from topofuse.data.answers import NO_REPLY, final_reply
from topofuse.data.dialogues import IMAGE, Turn
from topofuse.media import open_frames
from topofuse.media.images import Frames, as_shown, choose, read_timed, spaced
from topofuse.media.references import local_path
from topofuse.model import decoding
from topofuse.model.inputs import Sample, about_media, talk_again
from topofuse.model.vlm import Vlm

PLACEHOLDER = re.compile(r"<(?:image|video)>")  # where a task's text says that its media stand
OPENING = re.compile(r"\A(?:<(?:image|video)>\n?)+")  # as LLaVA has them, ahead of all the text


@dataclass(frozen=True)
class Request:
    # Messages as lmms-eval has them. They are made anew when needed, since all their images would not fit in memory.
    messages: Callable[[], list[Json]]
    max_new_tokens: int = 128
    until: tuple[str, ...] = ()  # the reply ends ahead of any of these
    name: str = ""  # by which to report it


@dataclass
class Chat:
    turns: list[Turn] = field(default_factory=list)  # with one IMAGE for each of `media`
    system: str | None = None
    media: list[Json] = field(default_factory=list)  # the parts that are images or videos


# --- Messages ---


def _placed(text: str, media: int, keeps_order: bool) -> str:
    """A turn whose parts put all its media ahead of this text. They go where it cites them, as among the options."""
    body = OPENING.sub("", text)
    cited = len(PLACEHOLDER.findall(body))
    if len(PLACEHOLDER.findall(text)) != media:  # there is no telling which is meant
        return IMAGE * media + PLACEHOLDER.sub("[image]", body)
    if keeps_order:
        return IMAGE * (media - cited) + PLACEHOLDER.sub(IMAGE, body)
    numbers = iter(range(media - cited + 1, media + 1))  # the template would move them away, so the text names them
    return IMAGE * media + PLACEHOLDER.sub(lambda _: f"[image {next(numbers)}]", body)


def _text(message: Json, chat: Chat, keeps_order: bool) -> str:
    content = message["content"]
    texts = [""]  # ahead of the first piece of media, and after each
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            texts[-1] += part["text"]
        elif part["type"] in ("image", "video") and message["role"] == "user":
            chat.media.append(part)
            texts.append("")
        else:
            raise UserError(f"a turn of the {message['role']} holds {part['type']}, which the model cannot take")
    *earlier, last = texts
    if not any(earlier):
        return _placed(last, len(earlier), keeps_order)
    return IMAGE.join(PLACEHOLDER.sub("", OPENING.sub("", text)) for text in texts)  # its parts place the media


def read_chat(messages: Sequence[Json], keeps_order: bool = True) -> Chat:
    """Messages of one role that follow each other are one turn."""
    chat = Chat()
    question = ""
    for message in messages:
        text = _text(message, chat, keeps_order)
        if message["role"] == "system":
            chat.system = text
        elif message["role"] == "user":
            question += text
        else:
            chat.turns.append((question, text))
            question = ""
    if question or not chat.turns:
        chat.turns.append((question, None))
    return chat


# --- Media ---


def _identity(source: Any) -> Hashable:
    if isinstance(source, Image):
        return files.digest(source.size, source.mode, source.getpalette(), source.tobytes())
    if isinstance(source, list | tuple):
        return tuple(map(_identity, source))
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"media must be a path or a PIL image, not {source!r:.80}")
    return os.fspath(source)


def media_key(chat: Chat) -> Hashable:
    """Equal for chats that show the same media."""
    return tuple(
        (part["type"], _identity(part["url"]), part.get("start_time"), part.get("end_time")) for part in chat.media
    )


def _still(source: Any) -> Image:
    if isinstance(source, Image):
        return as_shown(source)
    return open_frames(local_path(Path(), source)).read([0])[0]


def _index_at(clip: Frames, seconds: float) -> int:
    if clip.clock and not clip.clock.is_constant:
        return int(np.abs(clip.clock.edges - seconds).argmin())
    return round(seconds * clip.rate)


def _frames(part: Json, most: int) -> list[Image]:
    source = part["url"]
    if isinstance(source, list | tuple):
        return [_still(source[index]) for index in spaced(len(source), most if part["type"] == "video" else None)]
    if part["type"] == "image":
        return [_still(source)]

    clip = open_frames(local_path(Path(), source))
    first = min(_index_at(clip, part.get("start_time") or 0), len(clip) - 1)
    end = _index_at(clip, part["end_time"]) if part.get("end_time") else len(clip)
    span = range(len(clip))[first : max(end, first + 1)]
    return read_timed(clip, choose(clip, most, span), span)


def _with_counts(turns: Sequence[Turn], counts: Sequence[int]) -> list[Turn]:
    """Each IMAGE repeated as often as its part has frames."""
    remaining = iter(counts)
    return [(re.sub(IMAGE, lambda _: IMAGE * next(remaining), question), answer) for question, answer in turns]


# --- Answering ---


@contextmanager
def _skipping(skipped: dict[int, str], indices: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        skipped |= dict.fromkeys(indices, explain(error))


def _report(skipped: dict[int, str], requests: Sequence[Request]) -> None:
    """Each rank reports its own, since lmms-eval and not topofuse has joined them."""
    if not skipped:
        return
    summary = f"{len(skipped)} of {len(requests)} requests cannot be used"
    if len(skipped) == len(requests):
        raise UserError(f"{summary}: {skipped[0]}")
    for index, reason in sorted(skipped.items()):
        warn(f"skipped {requests[index].name or f'request {index}'}: {reason}")
    warn(f"{summary}. lmms-eval scores them as unanswered, so its result is partial")


class Answerer:
    def __init__(self, model: Vlm, frames: int, batch_size: int) -> None:
        self.model = model
        self.frames = frames  # the most of each video
        self.batch_size = batch_size

    def _show(self, request: Request) -> tuple[Sample, list[int]]:
        """A request's media as the model will see it, and how many placeholders each of its parts takes."""
        parts = read_chat(request.messages()).media
        frames = [_frames(part, self.frames) for part in parts]
        kinds = [part["type"] for part in parts]
        is_clip = kinds == ["video"]  # any other mix enters as a list of images
        images = [image for of_part in frames for image in of_part]
        shown = about_media(self.model.backbone, images, is_clip, may_tile="video" not in kinds)
        return shown, [1] if shown.layout.video else [len(of_part) for of_part in frames]

    def _by_media(self, requests: Sequence[Request]) -> Iterator[dict[int, Sample]]:
        """For each piece of media, the samples of the requests that show it, by their places in the list.

        Those that cannot be read are left out, and reported at the end.
        """
        backbone = self.model.backbone
        skipped: dict[int, str] = {}
        groups: dict[Hashable, dict[int, Chat]] = defaultdict(dict)
        for index, request in enumerate(tqdm(requests, "sorting by scene", delay=5, disable=ranks.RANK > 0)):
            with _skipping(skipped, [index]):
                chat = read_chat(request.messages(), backbone.keeps_order)
                groups[media_key(chat) or index][index] = Chat(chat.turns, chat.system)

        for chats in groups.values():
            samples = {}
            with _skipping(skipped, list(chats)):
                shown, counts = self._show(requests[min(chats)])
                for index, chat in chats.items():
                    with _skipping(skipped, [index]):
                        samples[index] = talk_again(backbone, shown, _with_counts(chat.turns, counts), chat.system)
                        samples[index].recurs = len(chats) > 1
            yield samples
        _report(skipped, requests)

    def _room(self, request: Request) -> int:
        return request.max_new_tokens + (REPLY_WITH_MAP if self.model.spec.writes_map else 0)

    def _texts(self, requests: Sequence[Request]) -> Iterator[tuple[int, str]]:
        """Requests with one prefix share a pass over it. Those that are alone with a few images wait for a batch."""
        waiting: dict[int, dict[int, Sample]] = defaultdict(dict)  # by the room for their replies

        def together(room: int) -> Iterator[tuple[int, str]]:
            batch = waiting.pop(room)
            return zip(batch, decoding.generate(self.model, list(batch.values()), room), strict=True)

        for samples in self._by_media(requests):
            alike: dict[tuple[int, bytes], dict[int, Sample]] = defaultdict(dict)
            for index, sample in samples.items():
                alike[self._room(requests[index]), sample.ids[: sample.cut].numpy().tobytes()][index] = sample
            for (room, _), shared in alike.items():
                prompts = list(shared.values())
                for prompt in prompts:
                    prompt.recurs = len(alike) > 1
                if len(samples) == 1 and len(prompts[0].frames) < self.batch_size:
                    waiting[room] |= shared
                else:
                    yield from zip(
                        shared, decoding.generate_shared(self.model, prompts, room, self.batch_size), strict=True
                    )
                if len(waiting.get(room, ())) == self.batch_size:
                    yield from together(room)
        for room in list(waiting):
            yield from together(room)

    def generate(self, requests: Sequence[Request]) -> list[str]:
        """The greedy reply to each, as `evaluate.py run` would give it to a scorer."""
        replies = [NO_REPLY] * len(requests)
        for index, text in tqdm(self._texts(requests), "answering", len(requests), disable=ranks.RANK > 0):
            reply = final_reply(text, self.model.spec.writes_map)
            for stop in filter(None, requests[index].until):
                reply = reply.partition(stop)[0]
            replies[index] = reply
        return replies

    @torch.no_grad()
    def losses(self, requests: Sequence[Request]) -> list[tuple[float, bool]]:
        """For chats that end in an answer: its mean cross-entropy, and whether greedy decoding would give it."""
        results = [(math.inf, False)] * len(requests)
        with tqdm(desc="scoring answers", total=len(requests), disable=ranks.RANK > 0) as progress:
            for samples in self._by_media(requests):
                for index, sample in samples.items():
                    targets = sample.ids[sample.answer].to(self.model.device)
                    if sample.stock_text:
                        logits = decoding.stock_logits(self.model, sample, last=len(targets) + 1)[:-1]
                    else:
                        logits, _ = self.model(self.model.collate([sample]))  # (answer tokens, vocabulary)
                    is_greedy = bool((logits.argmax(1) == targets).all())
                    results[index] = (F.cross_entropy(logits, targets).item(), is_greedy)
                progress.update(len(samples))
        return results
