"""A model to call from Python: what `topofuse.load` returns, and what `evaluate.py ask` uses."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from tqdm import tqdm

from topofuse.benchmarks.synspat import REPLY_WITH_MAP
from topofuse.cache.store import TensorCache
from topofuse.common import limits
from topofuse.common.devices import pick_device, pick_dtype
from topofuse.common.errors import UserError, warn
from topofuse.data.answers import without_map
from topofuse.media.images import as_shown
from topofuse.media.references import File, Media, local_path, user_media
from topofuse.model import checkpoint, decoding
from topofuse.model.inputs import Sample, about_media, ask_again
from topofuse.model.spec import ModelSpec, Preprocessing
from topofuse.model.vlm import Vlm

MediaItem = str | os.PathLike | Image
MediaArgument = MediaItem | Sequence[MediaItem]
DEFAULT_FRAMES = 32
FLAG = re.compile(
    r"(?<![\w/-])--(model|device|dtype|resize|frames|geometry-control|geometry|clips-as|cache-dir|cache-size|code)\b"
)


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """The library's messages name a setting as the scripts do. A caller in Python knows it as an argument."""
    try:
        yield
    except UserError as error:
        error.with_flags = str(error)
        error.args = (FLAG.sub(lambda match: match[1].replace("-", "_"), str(error)),)
        raise


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}")


def _read_media(media: MediaArgument, frames: int) -> tuple[list[Image], bool]:
    """The images or a clip's frames, and whether they are a clip's."""
    items: list[Any] = list(media) if isinstance(media, list | tuple) else [media]
    if not items or not all(isinstance(item, str | os.PathLike | Image) for item in items):
        raise UserError(f"media must be a path, a PIL image or a list of these, not {media!r:.80}")
    limits.check_sample("media", len(items))
    if not any(isinstance(item, Image) for item in items):
        files = user_media([local_path(Path(), item).expanduser() for item in items])
        return files.load(frames), files.clip

    images = []
    for item in items:
        if isinstance(item, Image):
            images.append(as_shown(item))
        else:
            images += Media((File(local_path(Path(), item).expanduser()),)).load(None)
    return images, False


class Model:
    def __init__(self, vlm: Vlm) -> None:
        self.vlm = vlm

    @property
    def heads(self) -> dict[str, Tensor]:
        """The tensors of whatever a copy of a trainer attached to the model, by name."""
        return {name: tensor.float() for name, tensor in self.vlm.stored_heads.items()}

    @_naming_arguments()
    def ask(
        self, media: MediaArgument, question: str | Sequence[str], frames: int | None = None, max_new_tokens: int = 128
    ) -> str | list[str]:
        """The greedy reply to a question, or a list of replies to a list. The media is encoded once for them all."""
        _check_count("max_new_tokens", max_new_tokens)
        several = isinstance(question, list | tuple)
        shown = self._show(media, frames)
        prompts = [self._prompt(shown, text) for text in (question if several else [question])]
        if not prompts:
            return []
        if self.vlm.spec.writes_map:  # the map comes first, and is no part of the reply
            max_new_tokens += REPLY_WITH_MAP

        with (
            self._progress(shown),
            tqdm(desc="answering", total=len(prompts), unit="question", delay=1, leave=False) as answered,
        ):
            replies = decoding.generate_shared(self.vlm, prompts, max_new_tokens, on_reply=answered.update)
        if self.vlm.spec.writes_map:
            replies = [without_map(reply).strip() for reply in replies]
        return replies if several else replies[0]

    @_naming_arguments()
    @torch.no_grad()
    def logits(self, media: MediaArgument, question: str, frames: int | None = None) -> Tensor:
        """The logits (V,) of the reply's first token."""
        prompt = self._prompt(self._show(media, frames), question)
        with self._progress(prompt):
            if prompt.stock_text:
                return decoding.stock_logits(self.vlm, prompt, last=1)[0].cpu()
            hidden, _ = self.vlm.states(self.vlm.collate([prompt]))  # (1, T, D)
        return self.vlm.stock.lm_head(hidden[0, -1]).float().cpu()

    @_naming_arguments()
    @torch.no_grad()
    def visual_states(
        self, media: MediaArgument, layers: Sequence[int], frames: int | None = None
    ) -> dict[int, Tensor]:
        """The output of each of these decoder layers at the visual tokens: (slots, rows, columns, D)."""
        depth = self.vlm.backbone.depth
        is_list = isinstance(layers, list | tuple | range)
        if not is_list or not all(isinstance(layer, Integral) and 0 <= layer < depth for layer in layers):
            raise UserError(f"layers must be a list of decoder layers from 0 to {depth - 1}, not {layers!r}")
        shown = self._show(media, frames)
        if len(set(shown.layout.grids)) > 1:
            raise UserError(f"media has images with different grids, {shown.layout.grids}; give them one at a time")
        with self._progress(shown):
            batch = self.vlm.collate([shown])
            _, states = self.vlm.states(batch, layers)
        shape = (shown.layout.slots, *shown.layout.grid, -1)
        return {layer: states[layer][batch.visual].view(shape).float().cpu() for layer in layers}

    def _show(self, media: MediaArgument, frames: int | None) -> Sample:
        """The media as a sample with no question yet."""
        if frames is not None:
            _check_count("frames", frames)
        images, is_clip = _read_media(media, frames or DEFAULT_FRAMES)
        return about_media(self.vlm.backbone, images, is_clip)

    def _prompt(self, shown: Sample, question: object) -> Sample:
        if not isinstance(question, str):
            raise UserError(f"question must be text, not {question!r:.80}")
        return ask_again(self.vlm.backbone, shown, question)

    @contextmanager
    def _progress(self, sample: Sample) -> Iterator[None]:
        """A bar over the layers that the frames pass through: the tower's, the geometry encoder's and the decoder's."""
        layers = list(self.vlm.stock.get_submodule(self.vlm.backbone.blocks_path))
        if self.vlm.geometry:
            for module in self.vlm.geometry.model.modules():
                if isinstance(module, nn.ModuleList):
                    layers += module
        layers += self.vlm.decoder.layers
        waiting = set(layers)

        def passed(layer: nn.Module, *_: object) -> None:
            if layer in waiting:
                waiting.remove(layer)
                bar.update()

        count = len(sample.frames)
        description = "reading 1 frame" if count == 1 else f"reading {count} frames"
        delay = 1 if count == 1 else 0  # one image is often done before a bar would be of use
        with ExitStack() as hooks:
            bar = hooks.enter_context(
                tqdm(desc=description, total=len(waiting), unit="layer", delay=delay, leave=False)
            )
            for layer in waiting:
                hooks.enter_context(layer.register_forward_hook(passed))
            yield


def warn_of_control(spec: ModelSpec) -> None:
    if spec.geometry_control == "other":
        warn("the model is a control that trained on other scenes' geometry. There are none here, so it gets zeros")


@_naming_arguments()
def load(
    model: str | os.PathLike,
    device: str | torch.device,
    dtype: str | torch.dtype,
    preprocessing: Preprocessing,
    cache_dir: str | os.PathLike | None,
    cache_size: float,
    code: str | os.PathLike | Sequence[str | os.PathLike] | None,
) -> Model:
    """See `topofuse.load`."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"model must be a hub id or a folder, not {model!r:.80}")
    if not isinstance(cache_size, Real) or isinstance(cache_size, bool) or not 0 <= float(cache_size) < math.inf:
        raise UserError(f"cache_size must be a number of GiB from 0 up, not {cache_size!r:.80}")
    device = pick_device(device)
    files = [code] if isinstance(code, str | os.PathLike) else code or []
    spec = checkpoint.find(os.path.expanduser(model), preprocessing, code=[Path(path).expanduser() for path in files])
    dtype = pick_dtype(checkpoint.settle_dtype(spec, dtype), device)
    warn_of_control(spec)
    cache = TensorCache(Path(cache_dir).expanduser() if cache_dir else None, cache_size)
    with torch.random.fork_rng(devices=[]):  # new layers draw initial values, which must not move the caller's seed
        return Model(checkpoint.load(spec, device, dtype, cache))
