"""What the vision tower and a geometry encoder make of one image, patch by patch: Figure C of SpatialStack."""

from contextlib import ExitStack

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from topofuse.backbones.base import overlap
from topofuse.fusion import patch_grid
from topofuse.geometry import Encoder, three_depths
from topofuse.model.vlm import Vlm


@torch.no_grad()
def of_tower(model: Vlm, view: Image) -> dict[int, Tensor]:
    """The patches (h, w, C) of the tower's blocks at 50, 75 and 100% of its depth."""
    backbone = model.backbone
    layout = backbone.layout(view.size, 1, video=False)
    blocks = model.stock.get_submodule(backbone.blocks_path)
    layers = sorted(set(three_depths(len(blocks))))
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks[layer].register_forward_hook(lambda _, inputs, output: states.append(output)))
        backbone.encode(model.stock, [view], layout)
    return {layer: backbone.patch_map(state, layout) for layer, state in zip(layers, states, strict=True)}


def of_encoder(model: Vlm, encoder: Encoder, view: Image) -> dict[int, Tensor]:
    """The same for a geometry encoder, on the grid that fusion would give it."""
    layers = three_depths(encoder.depth)
    grid = patch_grid(model.backbone.layout(view.size, 1, video=False).grid)
    encoder.load(model.device, model.dtype, layers[-1])
    features = encoder([view], grid, layers, model.backbone.seen)
    return {layer: tokens[0, encoder.skip :].unflatten(0, grid) for layer, tokens in zip(layers, features, strict=True)}


def similarity(patches: Tensor, region: Image, seen: float) -> Tensor:
    """The cosine of every patch (h, w, C) with the mean patch under a 0/1 mask: (h, w)."""
    patches = patches.float().cpu()
    mask = torch.tensor(np.asarray(region)).float()
    rows = overlap(patches.shape[0], region.height, seen)
    columns = overlap(patches.shape[1], region.width, seen)
    weights = rows @ mask @ columns.T  # (h, w)
    return torch.cosine_similarity(patches, (weights[..., None] * patches).sum((0, 1)), dim=2)
