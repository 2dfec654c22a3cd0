"""The processor of a fused model. It takes transformers' chats and images, and prepares them with the library's code.

`pixel_values` holds each image's view as bytes, one image to a row. The tower's and the encoder's inputs are both made
of these inside the model, because trainers hand on only the keys that they know, and cut them up by image.
"""

import base64
import copy
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.image_transforms import to_pil_image
from transformers.image_utils import load_image
from transformers.utils.chat_template_utils import _get_template_variables

from topofuse import media
from topofuse.backbones import BACKBONES
from topofuse.backbones.base import Backbone
from topofuse.backbones.settings import Settings, stock_config, without_defaults
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data.dialogues import IMAGE, Turn
from topofuse.hf import folder
from topofuse.media.images import Blob, Stills, as_shown, choose, read_timed, spaced
from topofuse.media.references import local_path
from topofuse.model import inputs
from topofuse.model.api import DEFAULT_FRAMES

Views = list[Image.Image]  # of one sample

# --- `pixel_values` ---

HEADER = struct.Struct("<4sIII")  # starts a row: MARK, the view's width and height, and its place in its sample
MARK = b"view"


def pack(samples: Sequence[Views]) -> Tensor:
    """uint8 (images, bytes). A cast to any float dtype, as `pipeline` may do, changes none of these values."""
    rows = []
    for views in samples:
        for place, view in enumerate(views):
            row = bytearray(HEADER.pack(MARK, *view.size, place) + view.tobytes())
            rows.append(torch.frombuffer(row, dtype=torch.uint8))
    return pad_sequence(rows, batch_first=True)


def unpack(pixel_values: Tensor | None) -> list[Views]:
    """The views of each sample that has any."""
    samples: list[Views] = []
    for row in [] if pixel_values is None else pixel_values.to("cpu", torch.uint8):
        content = row.numpy().tobytes()
        if row.ndim != 1 or not content.startswith(MARK):
            raise UserError("these pixel_values are not from the fused model's own processor; load it by AutoProcessor")
        _, width, height, place = HEADER.unpack_from(content)
        if place == 0:
            samples.append([])
        if not samples or place != len(samples[-1]):
            raise UserError("pixel_values has lost some of a sample's images; keep each sample's rows together")
        samples[-1].append(Image.frombytes("RGB", (width, height), content[HEADER.size :]))
    return samples


# --- Images and videos, in the forms that transformers takes, read as `topofuse.load` reads them ---


def _file(source: str | os.PathLike) -> Path | Blob:
    if isinstance(source, str) and source.startswith("data:"):
        return Blob(base64.b64decode(source.partition(",")[2]), "in a data URL")
    return local_path(Path(), source).expanduser()


def _read_image(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray | Tensor):
        source = to_pil_image(source)
    if isinstance(source, Image.Image):
        return as_shown(source)
    if isinstance(source, os.PathLike) or str(source).startswith(("data:", "file:")) or os.path.isfile(source):
        return Stills([_file(source)]).read([0])[0]
    return as_shown(load_image(source))  # a web address or bare base64, which transformers reads as for any model


def _read_video(source: Any, count: int) -> Views:
    if not isinstance(source, str | os.PathLike):  # its frames
        if len(source) == 0:
            raise UserError("a video has no frames; give its path, or a list of its frames")
        return [_read_image(source[index]) for index in spaced(len(source), count)]
    frames = media.open_frames(_file(source))
    return read_timed(frames, choose(frames, count))


def _read_chat(chat: Any, frames: int, reads_images: bool) -> tuple[list[Json], Views]:
    """The messages with their content as parts, and their images. A video becomes its frames, as in training."""
    messages = []
    images = []
    for message in getattr(chat, "messages", chat):
        content = message.get("content") or []
        parts = []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part["type"]
            if kind == "text":
                parts.append({"type": "text", "text": part["text"]})
                continue
            if kind not in ("image", "image_url", "video"):
                raise UserError(f"a fused model takes text, images and videos, and no {kind}")
            source = next((part[key] for key in (kind, "url", "path", "base64") if part.get(key) is not None), None)
            if isinstance(source, dict):  # OpenAI's form
                source = source["url"]
            if source is None and (kind == "video" or reads_images):
                raise UserError(f"a part of type {kind} has neither {kind!r}, 'path' nor 'url'")
            if kind == "video":
                clip = _read_video(source, frames)
                images += clip
                parts += [{"type": "image"}] * len(clip)
            else:
                parts.append({"type": "image"})
                if reads_images:
                    images.append(_read_image(source))
        messages.append({**message, "content": parts})
    return messages, images


def _as_turns(messages: list[Json], awaits_answer: bool) -> tuple[list[Turn], str | None] | None:
    """A chat of the kind that training takes, as its turns and its system turn. None for any other, as with tools."""
    if any(key not in ("role", "content") and value for message in messages for key, value in message.items()):
        return None
    roles = [message["role"] for message in messages]
    texts: list[Any] = ["".join(part.get("text", IMAGE) for part in message["content"]) for message in messages]
    system = None
    if roles[:1] == ["system"]:
        roles.pop(0)
        system = texts.pop(0)
    if awaits_answer:
        roles.append("assistant")
        texts.append(None)
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        return None
    return list(zip(texts[::2], texts[1::2], strict=True)), system


# --- The processor ---

PADDING = ("padding", "padding_side", "pad_to_multiple_of", "return_attention_mask")
# These say nothing to a model that hears no sound and gets its special tokens from the chat template.
IDLE = ("add_special_tokens", "load_audio_from_video")
OPTIONS = (*PADDING, *IDLE, "truncation", "max_length", "return_tensors")
SIZES = ("min_pixels", "max_pixels", "do_image_splitting", "crop_to_patches")  # a processor need not list these


def _flatten(options: Json) -> Json:
    """transformers takes its options in groups, such as `text_kwargs`, or side by side."""
    flat: Json = {}
    for name, value in options.items():
        if name.endswith("_kwargs"):
            flat |= _flatten(value or {})
        elif value is not None:
            flat[name] = value
    return flat


def _check_options(options: Json) -> None:
    if other := sorted(options.keys() - set(OPTIONS)):
        raise UserError(f"a fused model's processor prepares its inputs as training did, so it takes no {other[0]}")


class FusedProcessor(folder.Imported):
    """Goes ahead of a stock processor's class."""

    stock_class: Any
    tokenizer: Any
    chat_template: str
    trained_template: str
    backbone: Backbone

    @classmethod
    def from_pretrained(cls: Any, name: str | os.PathLike, **options: Any) -> Any:
        own = cls.get_processor_dict(name, **options)[0].get("topofuse")
        if not own:
            raise UserError(f"{name} does not hold the processor of a fused model")
        processor = super().from_pretrained(name, **options)  # type: ignore[misc]
        processor.trained_template = processor.chat_template

        # The model reads the folder's settings for images, so other ones here would be ignored or would not fit it.
        image_settings = {*processor.image_processor.to_dict(), *SIZES}
        _check_options({key: value for key, value in _flatten(options).items() if key in image_settings})

        # The backbone gets a stock twin, which shares the tokenizer and the image processor.
        twin = copy.copy(processor)
        twin.__class__ = cls.stock_class
        twin.chat_template = without_defaults(processor.chat_template)
        config = stock_config(own["config"])
        processor.backbone = BACKBONES[config.model_type](Settings(str(name), config, twin))
        processor.backbone.set_resize(own["resize"])
        processor.backbone.has_encoder = True
        return processor

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **options: Any) -> Any:
        if push_to_hub:
            raise UserError("save it first, and then call push_to_hub, or upload the folder")
        saved = super().save_pretrained(save_directory, **options)  # type: ignore[misc]
        folder.mark_processor(self.backbone, Path(save_directory))
        return saved

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "pixel_values"]

    def _encode(self, text: str, views: Views) -> list[int]:
        """`text` has the chat template's placeholder for each view."""
        backbone = self.backbone
        placeholders = text.count(backbone.processor.image_token)
        if placeholders != len(views):
            raise UserError(f"a text has {placeholders} image placeholders for {len(views)} images")
        layout = inputs.layout_of(backbone, [view.size for view in views], video=False)
        return self.tokenizer.encode(backbone.expand(text, layout), add_special_tokens=False)

    def _batch(self, rows: dict[str, list[list[int]]], views: Sequence[Views], options: Json) -> Any:
        """`rows` has the `input_ids` of each sample, and may have further values for each token."""
        limit = options.get("max_length") or self.tokenizer.model_max_length
        if options.get("truncation") not in (None, False, "do_not_truncate"):
            kept = slice(-limit, None) if self.tokenizer.truncation_side == "left" else slice(limit)
            image = self.backbone.config.image_token_id
            if any(ids[kept].count(image) != ids.count(image) for ids in rows["input_ids"]):
                raise UserError(f"a max_length of {limit} cuts into a sample's images; raise it, or do not truncate")
            rows = {name: [row[kept] for row in values] for name, values in rows.items()}

        padding = {"padding": False} | {name: options[name] for name in PADDING if name in options}
        if padding["padding"] == "max_length":
            padding["max_length"] = limit
        data = dict(self.tokenizer.pad({"input_ids": rows["input_ids"]}, verbose=False, **padding))
        if "assistant_masks" in rows:
            on_left = options.get("padding_side", self.tokenizer.padding_side) == "left"
            data["assistant_masks"] = []
            for mask, ids in zip(rows["assistant_masks"], data["input_ids"], strict=True):
                gap = [0] * (len(ids) - len(mask))
                data["assistant_masks"].append(gap + mask if on_left else mask + gap)
        if any(views):
            data["pixel_values"] = pack(views)
        return transformers.BatchFeature(data, tensor_type=options.get("return_tensors"))

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **more: Any) -> Any:
        """`images` is a list for each text, or one list of them all in the order of their placeholders."""
        if videos is not None or audio is not None or text is None:
            raise UserError("a fused model's processor takes text and images; give a video to apply_chat_template")
        options = _flatten(more)
        _check_options(options)
        texts = [text] if isinstance(text, str) else list(text)

        if not isinstance(images, list | tuple):
            images = [] if images is None else [images]
        if not any(entry is None or isinstance(entry, list | tuple) for entry in images):
            counts = [text.count(self.backbone.processor.image_token) for text in texts]
            if sum(counts) != len(images):
                raise UserError(f"the text has {sum(counts)} image placeholders for {len(images)} images")
            waiting = iter(images)
            images = [[next(waiting) for _ in range(count)] for count in counts]
        if len(images) != len(texts):
            raise UserError(f"there are {len(images)} lists of images for {len(texts)} texts")

        views = [inputs.views_of(self.backbone, [_read_image(image) for image in each or []]) for each in images]
        ids = [self._encode(text, shown) for text, shown in zip(texts, views, strict=True)]
        return self._batch({"input_ids": ids}, views, options)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        return_assistant_tokens_mask: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        **more: Any,
    ) -> Any:
        """As in transformers, but a plain chat is written turn by turn, as training writes it.

        A template may write an earlier answer otherwise than it was generated: Qwen3.5's drops the empty think block.
        """
        template = chat_template or self.chat_template
        options = _flatten(more)
        frames = options.pop("num_frames", DEFAULT_FRAMES)
        if frames < 1:
            raise UserError(f"num_frames must be at least 1, not {frames}")

        # What is left is for the template. With any of that set, it is no chat that training could have seen.
        known = {"tools", "documents", *_get_template_variables(template)}
        variables = {name: options.pop(name) for name in known & options.keys()}
        _check_options(options)
        is_plain = template == self.trained_template and not any(variables.values()) and not continue_final_message

        is_batch = isinstance(conversation[0], list | tuple) or hasattr(conversation[0], "messages")
        texts = []
        views = []
        rows: dict[str, list[list[int]]] = {"input_ids": []}
        for chat in conversation if is_batch else [conversation]:
            messages, images = _read_chat(chat, frames, reads_images=tokenize)
            plain = _as_turns(messages, add_generation_prompt) if is_plain else None
            shown = inputs.views_of(self.backbone, images) if tokenize else []
            views.append(shown)

            if plain and tokenize:
                turns, system = plain
                sample = inputs.about_views(self.backbone, turns, shown, system=system)
                rows["input_ids"].append(sample.ids.tolist())
                if return_assistant_tokens_mask:
                    rows.setdefault("assistant_masks", []).append(sample.answer.int().tolist())
            elif plain:
                texts.append(inputs.text_of(self.backbone, *plain))
            elif return_assistant_tokens_mask:
                raise UserError("return_assistant_tokens_mask needs a plain chat, in the model's own template")
            else:
                text = self.tokenizer.apply_chat_template(
                    messages,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **variables,
                )
                texts.append(text)
                if tokenize:
                    rows["input_ids"].append(self._encode(text, shown))

        if not tokenize:
            return texts if is_batch else texts[0]
        batch = self._batch(rows, views, options)
        return batch if return_dict else batch["input_ids"]
