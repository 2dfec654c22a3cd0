"""Pixels on their way to an encoder. They are resized on the host, cross as bytes, and become floats on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import normalize


class Resized(list[Image]):
    """Frames that bring their bytes along, as a loader worker has resized them for one encoder."""

    def __init__(self, frames: Sequence[Image], parts: Sequence[Tensor]) -> None:
        super().__init__(frames)
        self.parts = parts  # uint8, to be joined along their first axis


def on_device(frames: Sequence[Image], resize: Callable[[Sequence[Image]], Any], device: torch.device) -> Tensor:
    """`resize(frames)` on the device. It is called only if no loader worker has done so already."""
    parts = frames.parts if isinstance(frames, Resized) else [resize(frames)]
    moved = [part.to(device, non_blocking=True) for part in parts]
    return moved[0] if len(moved) == 1 else torch.cat(moved)


def normalised(pixels: Tensor, processor: Any) -> Tensor:
    """Bytes (..., 3, H, W) as the float32 values that this stock processor would give, to the last bit."""
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    if not processor.do_normalize:
        return pixels * scale
    mean = torch.tensor(processor.image_mean) * (1 / scale)
    std = torch.tensor(processor.image_std) * (1 / scale)
    return normalize(pixels.to(torch.float32, copy=True), mean.view(-1).tolist(), std.view(-1).tolist(), inplace=True)
