"""What differs between families of VLM: where the parts are, how pixels become tokens, positions, LoRA targets.

A backbone holds a config and a processor but no weights, so loader workers and dry runs can use it. A frame, or a
pair of frames, is one row-major grid of tokens, called a slot. Only `--resize stock` cuts an image into tiles, and it
leaves all the work to the stock processor and model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from topofuse.backbones.settings import Settings
from topofuse.common import limits
from topofuse.common.errors import UserError
from topofuse.media.pixels import on_device
from topofuse.media.resize import Resize, check_rule, common_size, padded

Grid = tuple[int, int]  # rows and columns of visual tokens
FrameList = Sequence[Image.Image]
AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # a processor then only resizes
VIDEO_FPS = 2  # the rate that a model is told for frames that have no times


@dataclass(frozen=True)
class Layout:
    """How the frames of one sample lie among its tokens."""

    frames: int
    grid: Grid
    video: bool = False
    stride: int = 1  # frames that share a slot
    own_grids: tuple[Grid, ...] = ()  # of images that keep their own sizes
    times: tuple[float, ...] = ()  # of a video's frames, in seconds, if it has times
    duration: float | None = None  # of that video

    @property
    def seconds(self) -> tuple[float, ...]:
        """When the model is told that each frame of a video is shown."""
        return self.times or tuple(frame / VIDEO_FPS for frame in range(self.frames))

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The grid of each slot."""
        return self.own_grids or (self.grid,) * self.slots

    @property
    def slots(self) -> int:
        return math.ceil(self.frames / self.stride)

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid[1]


def overlap(cells: int, pixels: int, seen: float = 1.0) -> Tensor:
    """The fraction of each cell that each pixel fills, (cells, pixels), for equal cells along one axis of an image.

    The cells tile the first `seen` of that axis.
    """
    side = pixels * seen / cells
    pixel_starts = torch.arange(pixels)
    cell_edges = torch.arange(cells + 1)[:, None] * side
    starts = cell_edges[:-1].maximum(pixel_starts)
    ends = cell_edges[1:].minimum(pixel_starts + 1)
    return (ends - starts).clamp(min=0) / side


class Backbone(ABC):
    decoder_path = "model.language_model"
    tower_paths: tuple[str, ...]  # the vision tower and its projector
    blocks_path: str  # the tower's transformer blocks
    system: str | None = None  # the system turn that opens every conversation
    takes_video = True
    reads_times = False  # a video's times reach the model, as text or as positions
    tiles = False  # left to itself, the processor cuts a still image into tiles
    keeps_order = True  # the chat template leaves each image where it stands in the text
    has_encoder = False  # a geometry encoder sees the frames too, and takes one grid for all of a sample's
    recurrent = False  # some layers carry a state, which padding in the middle of a sequence would disturb
    needs_depth = False  # the model is fused with true depth, so its views must carry their 3D points
    deep_levels = 0  # the first decoder layers, after which the model adds more of its tower's features (DeepStack)
    seen = 1.0  # the fraction of a view's width and height that the tower's patches cover
    evaluation_resize = "native"  # what SpatialStack scored this family with
    paper_centre: int | None = None  # of the topology paper's band, in this family's 7B or 8B model

    def __init__(self, settings: Settings) -> None:
        self.name = settings.name
        self.config = settings.config
        self.depth: int = self.config.text_config.num_hidden_layers
        self.width: int = self.config.text_config.hidden_size
        self.processor = settings.processor
        self.tokenizer = self.processor.tokenizer

        # topofuse/model/spec.py decides these two.
        self.resize = Resize("native", self.token_side)
        self.clips_as = "images"

    def set_resize(self, rule: str) -> None:
        resize = Resize(check_rule(rule), self.token_side)
        if resize.area and self.token_side == 1:
            raise UserError(f"--resize {rule} has no effect on {self.name}, which stretches every image to one size")
        self.resize = resize

    @property
    def token_side(self) -> int:
        """Pixels along one token, where the grid follows the image. 1 where every image is stretched to one grid."""
        return 1

    @property
    def paper_layer(self) -> int | None:
        """The centre of the topology paper's band, if this model has the size of the paper's."""
        return self.paper_centre if (self.depth, self.width) == (28, 3584) else None

    def view(self, images: FrameList, video: bool, masks: bool = False) -> list[Image.Image]:
        """What the tower, the geometry encoder and the pooling all stretch to their own grids. All have one size."""
        resample = Image.Resampling.NEAREST if masks else Image.Resampling.BICUBIC
        if len({image.size for image in images}) < 2:
            return self.resize(images, resample)

        views = self.own_views(images, video, masks)
        size = common_size([view.size for view in views])
        limits.check_image("an image padded to its sample's size", size)
        limits.check_sample("the padded sample", len(views), len(views) * math.prod(size))
        if self.token_side == 1:  # the processor stretches each to one square, whatever its shape
            return [view.resize(size, resample) for view in views]
        return [padded(view, size, resample, self.padding(masks)) for view in views]

    def own_views(self, images: FrameList, video: bool, masks: bool = False) -> list[Image.Image]:
        """The view that each image would have alone."""
        views = []
        pixels = 0
        for image in images:
            views += self.view([image], video, masks)
            pixels += math.prod(views[-1].size)
            limits.check_sample("the resized sample", len(images), pixels)
        return views

    def padding(self, masks: bool) -> int | tuple[int, ...]:
        """No object in a mask, and in an image the colour that the processor turns into zeros."""
        return 0 if masks else tuple(int(255 * mean) for mean in self.processor.image_processor.image_mean)

    def shares_grid(self, video: bool) -> bool:
        """Whether a sample's images must be padded to one size. Where all get one grid anyway, they need not."""
        return self.token_side > 1 and (video or self.has_encoder)

    def numbered_views(self, sizes: Sequence[tuple[int, int]], video: bool, own: bool = False) -> list[Image.Image]:
        """For images of these sizes, which pixel each of its view's comes from, counting from 1. Padding is 0.

        A picture of the pixels' own numbers goes through the resize, the crop and the padding, as a mask does.
        With `own`, these follow `own_views` and not `view`.
        """
        different = list(dict.fromkeys(sizes))
        numbered = [Image.fromarray(np.arange(1, w * h + 1, dtype=np.int32).reshape(h, w)) for w, h in different]
        view = self.own_views if own else self.view
        by_size = dict(zip(different, view(numbered, video, masks=True), strict=True))
        return [by_size[size] for size in sizes]

    def chat_template(self, video: bool) -> str | None:
        """None stands for the tokenizer's."""
        return self.processor.chat_template

    @abstractmethod
    def layout(self, size: tuple[int, int], frames: int, video: bool) -> Layout:
        """The tokens that this many views of this (width, height) become."""

    @abstractmethod
    def expand(self, prompt: str, layout: Layout) -> str:
        """Replace the chat template's image or video placeholders as the processor would."""

    @abstractmethod
    def encode(self, model: Any, frames: FrameList, layout: Layout) -> Tensor:
        """Frames through the tower and projector: (slots, cells, D), with D more channels for each deep level."""

    def pixel_bytes(self, frames: FrameList, layout: Layout) -> Tensor | None:
        """The processor's output before it is normalised: uint8, frames along the first axis. Loader workers call it.

        None leaves all the work to `encode`.
        """
        return None

    def pixels_on(self, device: torch.device, frames: FrameList, layout: Layout) -> Tensor:
        """For `encode`: `pixel_bytes` on the device."""
        return on_device(frames, partial(self.pixel_bytes, layout=layout), device)

    def visual(self, ids: Tensor, layout: Layout) -> Tensor:
        """Which tokens are cells of a slot: bool (T,)."""
        return ids == self.config.image_token_id

    def footprint(self, layout: Layout, axis: int, pixels: int) -> Tensor:
        """How much each pixel of a view feeds each row (axis 0) or column of tokens. Rows sum to one."""
        return overlap(layout.grid[axis], pixels, self.seen)

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        """Embeddings (B, T, D), right for every token that is not visual."""
        return model.get_input_embeddings()(ids)

    def positions(self, model: Any, ids: Tensor, layout: Layout) -> Tensor:
        """Position ids (..., T) for one sample's ids (T,)."""
        return torch.arange(len(ids))

    def patch_map(self, state: Tensor, layout: Layout) -> Tensor:
        """A tower block's output for one image, laid out as its patches lie: (h, w, C)."""
        side = math.isqrt(state.shape[1])
        return state[0, -(side**2) :].unflatten(0, (side, side))  # after a class token, if there is one

    def lora_targets(self, layer: int) -> list[str]:
        """Module names inside one decoder layer."""
        return [f"self_attn.{name}_proj" for name in "qkvo"]

    def set_up_stock(self, processor: Any) -> None:  # noqa: B027
        """Change a copy of the processor so that, left to its defaults, it prepares an image as this backbone does."""

    def stock_differences(self) -> list[str]:
        """What even then it does otherwise."""
        if self.resize.scales:
            return [f"it cannot size an image as the resize {self.resize.rule} does"]
        return []

    def towers(self, model: Any) -> list[nn.Module]:
        return [model.get_submodule(path) for path in self.tower_paths]

    def check_layers(self, flag: str, layers: Sequence[int], lowest_trained: int | None = None) -> None:
        """A loss that reads a layer below `lowest_trained` would have no gradient."""
        if max(layers) >= self.depth:
            raise UserError(f"{flag} names layer {max(layers)}, and the decoder has layers 0-{self.depth - 1}")
        if lowest_trained is not None and min(layers) < lowest_trained:
            problem = f"{flag} names layer {min(layers)}, below the first LoRA layer, {lowest_trained}"
            raise UserError(f"{problem}, where nothing trains")
