"""Frozen geometry encoders: frames in, the patch tokens of chosen layers out.

An encoder is one subclass of `Encoder`, here or in your own program. `DepthAnything` is the example to follow.

Axes: S frames, (h, w) patches of a frame, C the encoder's width.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

from topofuse import vggt
from topofuse.common import amd, files, json_files
from topofuse.common.code import code_digest, settings_of, subclasses
from topofuse.common.errors import UserError
from topofuse.common.weights import VGGT, NoWeights, Weights
from topofuse.media.images import POINTS
from topofuse.media.pixels import on_device


def three_depths(depth: int) -> list[int]:
    """The layers at 50, 75 and 100% of an encoder's depth."""
    return [max(round(depth * fraction) - 1, 0) for fraction in (0.5, 0.75, 1)]


def stretched(frames: Sequence[Image.Image], patches: tuple[int, int], patch: int, seen: float) -> Tensor:
    """The first `seen` of each side of the frames, stretched to (h, w) patches of this side: uint8 (S, 3, H, W)."""
    h, w = patches
    size = (w * patch, h * patch)
    images = []
    for frame in frames:
        box = (0, 0, frame.width * seen, frame.height * seen)
        images.append(pil_to_tensor(frame.resize(size, Image.Resampling.BICUBIC, box)))
    return torch.stack(images)


class Encoder(ABC):
    """It knows its sizes as soon as it is made, and reads its weights only in `load`."""

    depth: int  # its layers
    width: int  # C
    patch = 14  # the side of a patch in pixels
    skip = 0  # special tokens in front of each frame's patches
    mean: Sequence[float] = (0.485, 0.456, 0.406)  # of the red, green and blue that it expects; these are ImageNet's
    std: Sequence[float] = (0.229, 0.224, 0.225)
    needs_depth = False  # whether its frames must carry their 3D points

    # --- What a subclass supplies ---

    def __init__(self, weights: Weights) -> None:
        """Set the sizes above."""
        self.weights = weights
        self.model: Any = None

    @classmethod
    def recognises(cls, weights: Weights) -> bool:
        """Whether `open_encoder` should choose this class for these weights."""
        return False

    @abstractmethod
    def load_model(self, last_layer: int) -> nn.Module:
        """The network, on `self.device` in `self.dtype`. No layer after `last_layer` will be asked for."""

    @abstractmethod
    def encode(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Run `self.model` on one sample: normalised (S, 3, H, W) -> (S, skip + h*w, C) for each zero-based layer."""

    # --- What all encoders share ---

    def normalise(self, images: Tensor) -> Tensor:
        """From float32 values between 0 and 1 to what `encode` takes."""
        return normalize(images, list(self.mean), list(self.std)).to(self.dtype)

    def check_layers(self, flag: str, layers: Sequence[int]) -> None:
        if max(layers) >= self.depth:
            raise UserError(f"{flag} names layer {max(layers)} of {self.weights}, which has 0-{self.depth - 1}")

    def load(self, device: torch.device, dtype: torch.dtype, last_layer: int) -> None:
        self.device = device
        self.dtype = dtype
        self.model = self.load_model(last_layer).requires_grad_(False).eval()
        amd.speed_up(self.model)

    @cached_property
    def cache_key(self) -> str:
        """Everything but the pixels that decides the features: the weights, the settings and the code."""
        classes = [type(self), *map(type, self.model.modules())]
        weights = None if self.device.type == "meta" else self.weights.digest  # a dry run may not have them
        return files.digest(weights, self.weights.config(), settings_of(self), code_digest(classes))

    @torch.no_grad()
    def __call__(
        self, frames: Sequence[Image.Image], patches: tuple[int, int], layers: Sequence[int], seen: float = 1.0
    ) -> list[Tensor]:
        """The frames of one sample, stretched to (h, w) patches. One (S, skip + h*w, C) tensor per layer.

        `seen` is the fraction of each side that the vision tower's patches cover, and so these must.
        """
        h, w = patches
        shape = (len(frames), self.skip + h * w, self.width)
        if not frames:
            return [torch.empty(shape, device=self.device, dtype=self.dtype) for _ in layers]

        resize = partial(stretched, patches=patches, patch=self.patch, seen=seen)
        images = on_device(frames, resize, self.device) / 255  # (S, 3, H, W)
        features = self.encode(self.normalise(images), layers)

        shapes = [tuple(tokens.shape) for tokens in features]
        if shapes != [shape] * len(layers):
            raise UserError(
                f"{type(self).__name__}.encode gave {shapes}, and its patch, skip and width promise {shape} for each "
                f"of the layers {list(layers)}"
            )
        return features


class Vggt(Encoder):
    """VGGT's aggregator, in which the frames of a sample attend to each other."""

    patch = vggt.PATCH
    skip = vggt.SPECIAL

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.sizes = vggt.Sizes()  # the published model's are known without its 5 GB
        if weights.hub_id != VGGT:
            self.sizes = vggt.read_sizes(weights, vggt.aggregator_tensors(weights.tensor_files()))
        self.depth = self.sizes.depth
        self.width = 2 * self.sizes.width  # the outputs of a frame block and a global block, side by side

    @classmethod
    def recognises(cls, weights: Weights) -> bool:
        return weights.hub_id == VGGT or bool(vggt.aggregator_tensors(weights.tensor_files()))

    def load_model(self, last_layer: int) -> nn.Module:
        if self.device.type == "meta":
            return vggt.without_values(replace(self.sizes, depth=last_layer + 1), self.dtype)
        return vggt.load_vggt(self.weights, device=self.device, dtype=self.dtype, last_layer=last_layer)

    def normalise(self, images: Tensor) -> Tensor:
        return images  # the aggregator does this itself

    def encode(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        # cuDNN plans anew for each shape, so it is off elsewhere. Here shapes are few, and it is the fastest.
        backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel([*backends, SDPBackend.MATH]):
            return self.model(images, layers)


class Dinov2(Encoder):
    """DINOv2, with or without registers. It knows nothing of 3D, and is small enough for a CPU."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config = transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)
        self.depth = config.num_hidden_layers
        self.width = config.hidden_size
        self.patch = config.patch_size
        self.skip = 1 + getattr(config, "num_register_tokens", 0)

    @classmethod
    def recognises(cls, weights: Weights) -> bool:
        return weights.config().get("model_type") in ("dinov2", "dinov2_with_registers")

    def load_model(self, last_layer: int) -> nn.Module:
        return self.weights.load(transformers.AutoModel, self.device, self.dtype)

    def encode(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        states = self.model(images, output_hidden_states=True).hidden_states
        return [states[layer + 1] for layer in layers]  # entry 0 is the embeddings


class DepthAnything(Encoder):
    """The backbone of Depth Anything V2: a DINOv2 that was tuned to estimate the depth of one image."""

    skip = 1  # the class token

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config = transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False).backbone_config
        self.depth = config.num_hidden_layers
        self.width = config.hidden_size
        self.patch = config.patch_size
        preprocessor = weights.folder / "preprocessor_config.json"
        if preprocessor.is_file():
            settings = json_files.read_json(preprocessor)
            self.mean = settings.get("image_mean", self.mean)
            self.std = settings.get("image_std", self.std)

    @classmethod
    def recognises(cls, weights: Weights) -> bool:
        return weights.config().get("model_type") == "depth_anything"

    def load_model(self, last_layer: int) -> nn.Module:
        attention = {"": "eager", "backbone_config": "sdpa"}  # the wrapper, which has no attention, refuses SDPA
        model_class = transformers.AutoModelForDepthEstimation
        return self.weights.load(model_class, self.device, self.dtype, attn_implementation=attention).backbone

    def encode(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        # Its `feature_maps` are normalised, and only of some layers. Its `hidden_states` are the blocks' own outputs.
        states = self.model(images, output_hidden_states=True).hidden_states
        return [states[layer + 1] for layer in layers]


class Depth(Encoder):
    """True geometry in an encoder's place: sines and cosines of each patch's 3D point, and a flag for missing depth."""

    depth = 24  # its layers are all the same. It has as many as VGGT, so that the same --pairs serve
    wavelengths = (64, 32, 16, 8, 4, 2, 1, 0.5)  # metres; the longest is about the farthest that a depth file holds
    width = 3 * 2 * len(wavelengths) + 1
    needs_depth = True
    samples = 7  # points along each side of a patch, whose median is the patch's

    @classmethod
    def recognises(cls, weights: Weights) -> bool:
        return isinstance(weights, NoWeights)

    def load_model(self, last_layer: int) -> nn.Module:
        return nn.Identity()

    def encode(self, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """Here `images` are the patches' points (S, h*w, 3), which are NaN where depth is missing."""
        angles = (2 * torch.pi * images[..., None] / torch.tensor(self.wavelengths)).flatten(2)
        missing = images[..., :1].isnan()
        features = torch.cat([angles.sin(), angles.cos(), missing], 2).nan_to_num(0)
        return [features.to(self.device, self.dtype)] * len(layers)

    def _patch_points(self, frame: Image.Image, patches: tuple[int, int], seen: float) -> Tensor:
        """(h*w, 3). A patch whose depth is mostly missing has no point."""
        if POINTS not in frame.info:
            raise UserError("the model needs depth, and these frames have none; make them with `inputs.views_of`")
        points = torch.tensor(frame.info[POINTS])  # (K, K, 3), evenly over the frame
        for axis, count in enumerate(patches):
            spots = (torch.arange(count * self.samples) + 0.5) / (count * self.samples) * seen
            points = points.index_select(axis, (spots * points.shape[axis]).long())
        h, w = patches
        by_patch = points.view(h, self.samples, w, self.samples, 3).transpose(1, 2).reshape(h * w, -1, 3)
        mostly_missing = by_patch.isnan().float().mean(1) > 0.5
        return by_patch.nanmedian(1).values.masked_fill(mostly_missing, torch.nan)

    def __call__(
        self, frames: Sequence[Image.Image], patches: tuple[int, int], layers: Sequence[int], seen: float = 1.0
    ) -> list[Tensor]:
        if not frames:
            return super().__call__(frames, patches, layers, seen)
        return self.encode(torch.stack([self._patch_points(frame, patches, seen) for frame in frames]), layers)


BUILT_IN: tuple[type[Encoder], ...] = (Depth, Dinov2, DepthAnything, Vggt)


def open_encoder(weights: Weights, code: Sequence[Path] = (), built_in_only: bool = False) -> Encoder:
    """The encoder that recognises these weights. The classes in `code`, and the program's own, are asked first."""
    own = [] if built_in_only else [cls for cls in subclasses(Encoder, code) if cls not in BUILT_IN]
    for cls in [*own, *BUILT_IN]:
        if cls.recognises(weights):
            return cls(weights)
    raise UserError(
        f"--geometry {weights} is neither VGGT nor a DINOv2 or Depth Anything model, and no other subclass of "
        "topofuse.geometry.Encoder recognises it; give your own with --code"
    )


def find_encoder(name: str, code: Sequence[Path] = (), sizes_only: bool = False) -> Encoder:
    """What --geometry names: `depth`, or weights. A folder called depth counts only if it holds a model.

    With `sizes_only`, as in a dry run, nothing is asked of the hub for VGGT-1B, whose sizes are known.
    """
    if name == "depth" and not Weights(Path(name)).is_fetched:
        return Depth(NoWeights(Path(name)))
    if sizes_only and name == VGGT and not Path(name).is_dir():
        return open_encoder(Weights.unfetched(name), code)
    return open_encoder(Weights.find(name), code)
