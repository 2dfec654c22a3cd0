"""A fused model as a subclass of its stock model.

The stock forward pass gets ready embeddings and positions, and no pixels. They come from the backbone, as in training,
and the same hooks run the operator. All of that is in the inner model, because TRL calls that directly.

Axes: B samples, T tokens, N visual tokens, D the decoder's width.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from topofuse.backbones.base import Backbone
from topofuse.backbones.settings import is_exported
from topofuse.cache.features import Features
from topofuse.cache.store import TensorCache
from topofuse.common import files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import SETTINGS_FILES, Weights, check_keys
from topofuse.fusion import Geometry
from topofuse.hf import folder
from topofuse.hf.processing import pack, unpack
from topofuse.model import checkpoint, same_code, stock
from topofuse.model.api import warn_of_control
from topofuse.model.inputs import Sample, layout_of
from topofuse.model.spec import NO_CHOICE, ModelSpec
from topofuse.model.vlm import deep_stacked, geometry_for

# Ways to give a stock model its images that would leave the encoder without them.
WITHOUT_GEOMETRY = ("inputs_embeds", "pixel_values_videos", "mm_encoder_outputs", "image_hidden_states")
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# In transformers 5.17 a checkpointed layer runs its hooks again in the backward pass, when ours are gone.
REPLAYS_HOOKS = "__call__" in vars(GradientCheckpointingLayer)


# --- What a folder holds beside the weights ---


@dataclass
class Parts:
    spec: ModelSpec
    record: Json  # the content of topofuse_training.json
    sources: dict[str, bytes]  # the files in code/

    @classmethod
    def find(cls, name: str | os.PathLike, options: Json) -> "Parts":
        """`options` are those of `from_pretrained`."""
        path = Path(name)
        if not path.is_dir():
            patterns = [*SETTINGS_FILES, "*.safetensors", f"*{folder.CODE}/*"]
            hub = {key: options[key] for key in HUB_OPTIONS if key in options}
            path = Path(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, **hub))
        weights = Weights((path / options.get("subfolder", "")).absolute())
        if not is_exported(weights):
            raise UserError(f"{name} is not a fused model that --merge or topofuse.hf.export wrote")

        record = files.read_stored(weights.folder / checkpoint.TRAINING_FILE)
        code = [weights.folder / folder.CODE / Path(file).name for file in record["code"]]
        is_trusted = options.get("trust_remote_code") is True
        try:
            spec = checkpoint.find_exported(weights, NO_CHOICE, NO_CHOICE, code if is_trusted else [])
        except UserError as error:
            if code and not is_trusted:
                raise UserError(f"{error}. Here, trust_remote_code=True runs the copy in {folder.CODE}/") from error
            raise
        warn_of_control(spec)
        return cls(spec, record, {path.name: path.read_bytes() for path in code})

    def save(self, target: Path) -> None:
        assert self.spec.geometry
        files.write_json(target / checkpoint.TRAINING_FILE, self.record)
        folder.write_code(self.sources, target)
        folder.write_remote_code(self.spec.backbone, target)
        if "paths" in self.record["fusion"]["encoder"]["weights"]:
            folder.copy_encoder(self.spec.geometry.weights, target)
        # The model cannot be opened without its processor. One that the user has saved here may have been changed.
        if not (target / folder.PROCESSOR_FILE).exists():
            folder.save_processor(self.spec.backbone, target)
        stock.drop_paths(target)


# --- The inner model ---


class _Outer(nn.Module):
    """A backbone knows the parts of a model by their names in the outer one."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.model = inner
        self.device = inner.device
        self.dtype = inner.dtype
        self.get_input_embeddings = inner.get_input_embeddings


def _real_tokens(ids: Tensor, options: Json) -> Tensor:
    """bool (B, T), False at the padding."""
    mask = options.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        return mask.bool()
    # Only the positions depend on the padding. For a static cache `generate` gives those, with masks of its own.
    if mask is not None and options.get("position_ids") is None:
        raise UserError("a fused model needs position_ids, or an attention_mask of the shape of input_ids")
    return torch.ones_like(ids, dtype=torch.bool)


class FusedInner:
    """Goes ahead of a stock inner model's class, such as Qwen3VLModel."""

    parts: Parts
    fusion: Any  # the operator, or peft's wrapper of it
    features: Features | None = None  # the encoder's latest outputs, which GRPO asks for again in each pass
    device: torch.device
    dtype: torch.dtype

    @property
    def backbone(self) -> Backbone:
        return self.parts.spec.backbone

    def samples(self, ids: Tensor, is_real: Tensor, pixel_values: Tensor | None) -> list[Sample]:
        """Each row of ids (B, T) without its padding, with its views."""
        backbone = self.backbone
        waiting = iter(unpack(pixel_values))
        samples = []
        for row, real in zip(ids.cpu(), is_real.cpu(), strict=True):
            tokens = row[real]
            found = int((tokens == backbone.config.image_token_id).sum())
            views = next(waiting, []) if found else []
            layout = layout_of(backbone, [view.size for view in views], video=False)
            image = backbone.processor.image_token
            expected = backbone.expand(image * len(views), layout).count(image)
            if found != expected:
                raise UserError(f"a sample has {found} image tokens, and its images in pixel_values fill {expected}")
            no_answer = torch.zeros_like(tokens, dtype=torch.bool)
            samples.append(Sample(tokens, no_answer, backbone.visual(tokens, layout), views, layout))
        if next(waiting, None):
            raise UserError("pixel_values has images for more samples than input_ids has image tokens for")
        return samples

    def positions(self, samples: list[Sample], is_real: Tensor) -> Tensor:
        """(..., B, T), where `is_real` (B, T) is False at the padding."""
        outer = _Outer(self)
        each = [self.backbone.positions(outer, sample.ids, sample.layout) for sample in samples]
        positions = each[0].new_zeros(*each[0].shape[:-1], *is_real.shape)
        positions[..., is_real.cpu()] = torch.cat(each, -1)

        # With M-RoPE, the stock model counts on from here when it is given only further tokens and a cache.
        if hasattr(self, "rope_deltas"):
            self.rope_deltas = torch.tensor([[row.max() + 1 - row.shape[-1]] for row in each], device=is_real.device)
        return positions.to(is_real.device)

    def _vision(self, samples: list[Sample]) -> Tensor:
        """(N, D), or wider with DeepStack. The tower may train here, so only a batch's own repeats are spared."""
        outer = _Outer(self)
        encoded: dict[tuple[str, ...], Tensor] = {}
        rows = []
        for sample in samples:
            if not sample.frames:
                continue
            key = tuple(sample.pixels)
            if key not in encoded:
                # Views of different sizes go through the tower apart, as they do in training.
                runs = [list(run) for _, run in groupby(sample.frames, lambda view: view.size)]
                slots = [self.backbone.encode(outer, run, sample.layout) for run in runs]  # each (views, cells, D)
                encoded[key] = torch.cat(slots).flatten(0, 1)
            rows.append(encoded[key])
        return torch.cat(rows) if rows else torch.empty(0, self.backbone.width, device=self.device, dtype=self.dtype)

    def load_encoder(self) -> Features:
        """It is frozen and in no state dict, so it follows the model to a device or a dtype by being read again."""
        spec = self.parts.spec
        assert spec.geometry
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32  # it never ran in float16
        if self.features is None or (spec.geometry.device, spec.geometry.dtype) != (self.device, dtype):
            self.features = None
            layers = self.fusion.geometry_layers
            with torch.random.fork_rng(devices=[]):  # loading must not move the seed of a sampler
                spec.geometry.load(self.device, dtype, last_layer=max(layers))
            same_code.check_encoder(spec.geometry, layers, spec.encoder_trial, spec.weights)
            self.features = Features(self.backbone, spec.geometry, TensorCache())
        return self.features

    def _geometry(self, samples: list[Sample]) -> Geometry:
        spec = self.parts.spec
        assert spec.geometry
        layers = self.fusion.geometry_layers
        different = {tuple(sample.pixels): sample for sample in samples}  # a long clip may be too large for the cache

        # What is cached must not depend on the caller's autocast, and must serve a later backward pass.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            features = self.load_encoder()
            found = geometry_for(list(different.values()), features, spec.geometry, layers, spec.geometry_control)
        order = [list(different).index(tuple(sample.pixels)) for sample in samples]
        return {
            layer: [replace(patches[index], tokens=patches[index].tokens.to(self.dtype)) for index in order]
            for layer, patches in found.items()
        }

    @contextmanager
    def _hooked(self, deep_levels: list[Tensor], geometry: Geometry, visual: Tensor) -> Iterator[None]:
        layers: Any = _Outer(self).get_submodule(self.backbone.decoder_path).layers
        others = [list(layer._forward_hooks) for layer in layers]
        if REPLAYS_HOOKS:
            for index in {*range(len(deep_levels)), *self.fusion.decoder_layers}:
                layers[max(index, 0)].gradient_checkpointing = False

        with deep_stacked(layers, deep_levels, visual), self.fusion.injected(layers, geometry, visual):
            # Other hooks, such as those of `output_hidden_states`, are to see what the next layer gets.
            for layer, keys in zip(layers, others, strict=True):
                for key in keys:
                    layer._forward_hooks.move_to_end(key)
            yield

    def forward(self, *arguments: Any, **options: Any) -> Any:
        stock_forward = super().forward  # type: ignore[misc]
        if arguments:
            options |= zip(inspect.signature(stock_forward).parameters, arguments, strict=False)
        for name in WITHOUT_GEOMETRY:
            if options.get(name) is not None:
                raise UserError(f"a fused model takes no {name}; give it input_ids and its processor's pixel_values")
        ids = options["input_ids"]
        pixel_values = options.pop("pixel_values", None)

        # The geometry has entered the cache already. An image cannot follow, as it would change that of the others.
        cache = options.get("cache", options.get("past_key_values"))  # renamed after transformers 5.17
        if cache is not None and ids.shape[1] == 1 and pixel_values is None:  # a step, which need not wait for a check
            return stock_forward(**options)
        if cache is not None and cache.get_seq_length():
            if (ids == self.backbone.config.image_token_id).any():
                raise UserError("a fused model reads a chat's images together; after a new one, start a new cache")
            return stock_forward(**options)

        is_real = _real_tokens(ids, options)
        samples = self.samples(ids, is_real, pixel_values)
        visual = torch.zeros_like(is_real)
        visual[is_real] = torch.cat([sample.visual for sample in samples]).to(ids.device)
        if options.get("position_ids") is None:
            options["position_ids"] = self.positions(samples, is_real)

        embeddings = self.backbone.embed(_Outer(self), options.pop("input_ids"))  # (B, T, D)
        vision, *deep_levels = self._vision(samples).to(embeddings).split(self.backbone.width, 1)  # each (N, D)
        options["inputs_embeds"] = embeddings.masked_scatter(visual[..., None], vision)
        with self._hooked(deep_levels, self._geometry(samples), visual):
            return stock_forward(**options)


# --- The outer model: loading, saving and generating ---


class FusedModel(folder.Imported):
    """Goes ahead of a stock model's class, such as Qwen3VLForConditionalGeneration."""

    fused_inner: Any  # gives the fused class for a stock inner model's
    model: Any
    dtype: torch.dtype

    def __init__(self, config: Any, parts: Parts | None = None) -> None:
        if parts is None:
            raise UserError("a fused model needs its folder's operator and encoder, so open it with from_pretrained")
        super().__init__(config)  # type: ignore[call-arg]
        self.model.__class__ = self.fused_inner(type(self.model))
        self.model.parts = parts
        self.model.fusion = self._new_operator()

    def _new_operator(self) -> nn.Module:
        spec = self.model.parts.spec
        with torch.device("cpu"):  # not on the meta device, since it may have constants that no checkpoint stores
            return spec.fusion.build(spec.geometry.width, spec.backbone.width).to(self.dtype)

    def initialize_weights(self) -> None:
        """Loading empties the buffers that a checkpoint does not store, and leaves it to this method to fill them."""
        super().initialize_weights()  # type: ignore[misc]
        fusion = getattr(self.model, "fusion", None)  # the stock constructor calls this too
        if fusion is None:
            return
        unsaved = dict(fusion.named_buffers()).keys() - fusion.state_dict().keys()
        if unsaved:
            fresh = self._new_operator()
            for name in unsaved:
                fusion.get_buffer(name).copy_(fresh.get_buffer(name))

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike, **options: Any) -> Any:
        parts = Parts.find(name, options)
        wants_report = options.pop("output_loading_info", False)
        model, report = super().from_pretrained(name, parts, output_loading_info=True, **options)  # type: ignore[misc]

        # transformers would fill a missing tensor of the operator at random, and only warn.
        missing = [key for key in report["missing_keys"] if key.startswith(stock.FUSION)]
        unexpected = [key for key in report["unexpected_keys"] if key.startswith(stock.FUSION)]
        check_keys(name, missing, unexpected)
        checkpoint.warn_of_rounding(parts.spec, str(model.dtype).removeprefix("torch."), "dtype=torch.float32")
        model.model.load_encoder()
        return (model, report) if wants_report else model

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **options: Any) -> None:
        if options.get("push_to_hub"):
            raise UserError("save it first, and then call push_to_hub, or upload the folder")
        options["save_original_format"] = False  # topofuse reads the tensors by the names that they have in memory
        super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[misc]
        is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if is_main_process and is_first_rank:
            self.model.parts.save(Path(save_directory))

    def _supports_mm_encoder_outputs(self) -> bool:
        """Or `generate` would run the tower itself, and keep the pixels from the forward pass."""
        return False

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: Json) -> Tensor:
        ids = model_kwargs.get("input_ids", inputs_tensor)
        is_real = _real_tokens(ids, model_kwargs)
        return self.model.positions(self.model.samples(ids, is_real, model_kwargs.get("pixel_values")), is_real)

    def _expand_inputs_for_generation(self, expand_size: int = 1, **options: Any) -> tuple[Tensor, Json]:
        """For several sequences or beams. The stock code would repeat each image, and not each sample's images."""
        pixel_values = options.pop("pixel_values", None)
        positions = options.pop("position_ids", None)
        ids, options = super()._expand_inputs_for_generation(expand_size=expand_size, **options)  # type: ignore[misc]
        if positions is not None:
            options["position_ids"] = positions.repeat_interleave(expand_size, -2)
        if pixel_values is not None and expand_size > 1:
            pixel_values = pack([views for views in unpack(pixel_values) for _ in range(expand_size)])
        if pixel_values is not None:
            options["pixel_values"] = pixel_values
        return ids, options
