"""Answer requests that come as chat messages, in any order, with each scene encoded once."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from tqdm import tqdm

from topofuse.benchmarks.synspat import REPLY_WITH_MAP
from topofuse.common import files, ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data.answers import final_reply
from topofuse.data.dialogues import IMAGE, Turn
from topofuse.media import open_frames
from topofuse.media.images import as_shown, spaced
from topofuse.media.references import local_path
from topofuse.model import decoding
from topofuse.model.inputs import Sample, about_media, tokenize
from topofuse.model.vlm import Vlm

PLACEHOLDER = re.compile(r"<(image|video)>\n?")  # some tasks write one for LLaVA's sake; the parts place the media


@dataclass(frozen=True)
class Request:
    # Messages as lmms-eval has them. They are made anew when needed, since all their images would not fit in memory.
    messages: Callable[[], list[Json]]
    max_new_tokens: int = 128
    until: tuple[str, ...] = ()  # the reply ends ahead of any of these


@dataclass
class Chat:
    turns: list[Turn] = field(default_factory=list)  # with one IMAGE for each of `media`
    system: str | None = None
    media: list[Json] = field(default_factory=list)  # the parts that are images or videos


# --- Messages ---


def _text(message: Json, chat: Chat) -> str:
    content = message["content"]
    text = ""
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            text += PLACEHOLDER.sub("", part["text"])
        elif part["type"] in ("image", "video") and message["role"] == "user":
            chat.media.append(part)
            text += IMAGE
        else:
            raise UserError(f"a turn of the {message['role']} holds {part['type']}, which the model cannot take")
    return text


def read_chat(messages: Sequence[Json]) -> Chat:
    """Messages of one role that follow each other are one turn."""
    chat = Chat()
    question = ""
    for message in messages:
        text = _text(message, chat)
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


def _frames(part: Json, most: int) -> list[Image]:
    source = part["url"]
    if isinstance(source, list | tuple):
        return [_still(source[index]) for index in spaced(len(source), most if part["type"] == "video" else None)]
    if part["type"] == "image":
        return [_still(source)]

    clip = open_frames(local_path(Path(), source))
    first = min(round((part.get("start_time") or 0) * clip.rate), len(clip) - 1)
    end = round(part["end_time"] * clip.rate) if part.get("end_time") else len(clip)
    span = range(len(clip))[first : max(end, first + 1)]
    return clip.read([span[index] for index in spaced(len(span), most)])


def _with_counts(turns: Sequence[Turn], counts: Sequence[int]) -> list[Turn]:
    """Each IMAGE repeated as often as its part has frames."""
    remaining = iter(counts)
    return [(re.sub(IMAGE, lambda _: IMAGE * next(remaining), question), answer) for question, answer in turns]


# --- Answering ---


class Answerer:
    def __init__(self, model: Vlm, frames: int, batch_size: int) -> None:
        self.model = model
        self.frames = frames  # the most of each video
        self.batch_size = batch_size

    def _by_media(self, requests: Sequence[Request]) -> Iterator[dict[int, Sample]]:
        """For each piece of media, the samples of the requests that show it, by their places in the list."""
        groups: dict[Hashable, dict[int, Chat]] = defaultdict(dict)
        for index, request in enumerate(tqdm(requests, "sorting by scene", delay=5, disable=ranks.RANK > 0)):
            chat = read_chat(request.messages())
            groups[media_key(chat) or index][index] = Chat(chat.turns, chat.system)

        backbone = self.model.backbone
        for chats in groups.values():
            parts = read_chat(requests[min(chats)].messages()).media
            frames = [_frames(part, self.frames) for part in parts]
            is_clip = [part["type"] for part in parts] == ["video"]  # any other mix enters as a list of images
            images = [image for of_part in frames for image in of_part]
            shown = about_media(backbone, images, is_clip, fused=self.model.fusion is not None)
            counts = [1] if shown.layout.video else [len(of_part) for of_part in frames]

            samples = {}
            for index, chat in chats.items():
                samples[index] = tokenize(backbone, _with_counts(chat.turns, counts), shown.layout, chat.system)
                samples[index].frames = shown.frames
                samples[index].recurs = len(chats) > 1
            yield samples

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
        replies = [""] * len(requests)
        for index, text in tqdm(self._texts(requests), "answering", len(requests), disable=ranks.RANK > 0):
            reply = final_reply(text, self.model.spec.writes_map)
            for stop in filter(None, requests[index].until):
                reply = reply.partition(stop)[0]
            replies[index] = reply
        return replies

    @torch.no_grad()
    def losses(self, requests: Sequence[Request]) -> list[tuple[float, bool]]:
        """For chats that end in an answer: its mean cross-entropy, and whether greedy decoding would give it."""
        results = {}
        with tqdm(desc="scoring answers", total=len(requests), disable=ranks.RANK > 0) as progress:
            for samples in self._by_media(requests):
                for index, sample in samples.items():
                    batch = self.model.collate([sample])
                    logits, _ = self.model(batch)  # (answer tokens, vocabulary)
                    is_greedy = bool((logits.argmax(1) == batch.targets).all())
                    results[index] = (F.cross_entropy(logits, batch.targets).item(), is_greedy)
                progress.update(len(samples))
        return [results[index] for index in range(len(requests))]
