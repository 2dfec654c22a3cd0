"""The aggregator of VGGT (Wang et al., 2025): the part whose layers SpatialStack reads.

Stage 1 is DINOv2 with registers, on each frame alone. Stage 2 alternates attention within a frame and across all
frames. Modules are named as in the published checkpoint, and every size is read from its tensor shapes.

The published code runs under autocast. To match it, matrix products run in the chosen dtype while the residual stream
and the norms stay in float32.

Axes: S frames, P = 5 + h*w tokens of a frame, C channels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topofuse.common.errors import UserError
from topofuse.common.tensors import StoredTensor, check_keys, check_tensors, index_tensors, read_indexed
from topofuse.common.weights import VGGT, Weights

PATCH = 14
SPECIAL = 5  # one camera token and four registers in front of each frame's patches
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (tokens, head size)


@dataclass(frozen=True)
class Sizes:
    width: int = 1024
    head: int = 64
    mlp: int = 4096
    stem_depth: int = 24
    depth: int = 24
    position_grid: int = 37


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, rotary: bool) -> None:
        super().__init__()
        self.head = sizes.head
        self.qkv, self.proj = nn.Linear(sizes.width, 3 * sizes.width), nn.Linear(sizes.width, sizes.width)
        if rotary:
            self.q_norm, self.k_norm = nn.LayerNorm(sizes.head), nn.LayerNorm(sizes.head)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        q, k, v = (
            self.qkv(x).unflatten(2, (3, -1, self.head)).permute(2, 0, 3, 1, 4)
        )  # each (batch, heads, tokens, head)
        if rotation:
            q, k = (
                rotate(self.q_norm(q.float()), rotation).to(v.dtype),
                rotate(self.k_norm(k.float()), rotation).to(v.dtype),
            )
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """A head is (row, column) x (a, b) x frequencies, and each pair (a, b) turns by its angle."""
    cos, sin = rotation
    return torch.addcmul(x * cos, x.unflatten(-1, (2, 2, -1)).flip(-2).flatten(-3), sin)


def frame_rotation(h: int, w: int, head: int, device: torch.device) -> Rotation:
    """Patch (r, c) is at (r + 1, c + 1), and the special tokens are at (0, 0)."""
    places = torch.cartesian_prod(torch.arange(1, h + 1, device=device), torch.arange(1, w + 1, device=device))
    frequencies = 100 ** (-torch.arange(head // 4, device=device) / (head // 4))
    angles = F.pad(places, (0, 0, SPECIAL, 0))[..., None] * frequencies  # (P, 2, head / 4)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, cos], 2).flatten(1), torch.stack([-sin, sin], 2).flatten(1)


class Block(nn.Module):
    def __init__(self, sizes: Sizes, eps: float, rotary: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(sizes.width, eps), nn.LayerNorm(sizes.width, eps)
        self.ls1, self.ls2 = Scale(sizes.width), Scale(sizes.width)
        self.attn = Attention(sizes, rotary)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(sizes.width, sizes.mlp), "fc2": nn.Linear(sizes.mlp, sizes.width)})

    def forward(self, x: Tensor, rotation: Rotation | None = None) -> Tensor:
        dtype = self.attn.qkv.weight.dtype
        x = torch.addcmul(x, self.ls1.gamma, self.attn(self.norm1(x).to(dtype), rotation))
        return torch.addcmul(x, self.ls2.gamma, self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x).to(dtype)))))


class Stem(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.side = sizes.position_grid
        self.cls_token = nn.Parameter(torch.zeros(1, 1, sizes.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.side**2, sizes.width))
        self.register_tokens = nn.Parameter(torch.zeros(1, SPECIAL - 1, sizes.width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, sizes.width, PATCH, PATCH)})
        self.blocks = nn.ModuleList(Block(sizes, 1e-6, rotary=False) for _ in range(sizes.stem_depth))
        self.norm = nn.LayerNorm(sizes.width, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patch_embed["proj"](images)  # (S, C, h, w)
        positions = self.pos_embed[:, 1:].unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        if x.shape[2:] != positions.shape[2:]:
            positions = F.interpolate(positions, x.shape[2:], mode="bicubic", antialias=True)
        special = torch.cat([self.cls_token + self.pos_embed[:, :1], self.register_tokens], 1)
        x = torch.cat([special.expand(len(x), -1, -1), (x + positions).flatten(2).mT], 1)  # (S, P, C)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, SPECIAL:])


class Vggt(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.camera_token = nn.Parameter(torch.zeros(1, 2, 1, sizes.width))  # for the first frame, and for the others
        self.register_token = nn.Parameter(torch.zeros(1, 2, SPECIAL - 1, sizes.width))
        self.patch_embed = Stem(sizes)
        self.frame_blocks = nn.ModuleList(Block(sizes, 1e-5, rotary=True) for _ in range(sizes.depth))
        self.global_blocks = nn.ModuleList(Block(sizes, 1e-5, rotary=True) for _ in range(sizes.depth))

    @torch.no_grad()
    def forward(self, images: Tensor, layers: Sequence[int] = (11, 17, 23)) -> list[Tensor]:
        """The frames of ONE sample, (S, 3, H, W) in [0, 1] -> (S, 5 + h*w, 2C) for each zero-based layer.

        The first C channels are the output of the layer's frame block, and the last C of its global block.
        """
        if (
            images.ndim != 4
            or images.shape[1] != 3
            or images.shape[2] % PATCH
            or images.shape[3] % PATCH
            or not images.numel()
        ):
            raise ValueError(
                f"images must be (S, 3, H, W) with H and W multiples of {PATCH}, not {tuple(images.shape)}"
            )
        if not images.is_floating_point():
            raise ValueError(f"images must be floats from 0 to 1, not {images.dtype}")
        if not layers or not all(0 <= layer < self.sizes.depth for layer in layers):
            raise ValueError(f"layers must be from 0 to {self.sizes.depth - 1}, not {list(layers)}")
        frames, h, w = len(images), images.shape[2] // PATCH, images.shape[3] // PATCH
        device, dtype = self.camera_token.device, self.get_parameter("patch_embed.patch_embed.proj.weight").dtype

        channels = images.to(device, torch.float32, non_blocking=True).unbind(1)
        images = torch.stack([(c - mean) / std for c, mean, std in zip(channels, MEAN, STD, strict=True)], 1)
        special = torch.cat([self.camera_token, self.register_token], 2)[0]  # (2, 5, C)
        special = torch.cat([special[:1], special[1:].expand(frames - 1, -1, -1)])
        x = torch.cat([special, self.patch_embed(images.to(dtype))], 1)  # (S, P, C)

        within = frame_rotation(h, w, self.sizes.head, device)
        across = within[0].repeat(frames, 1), within[1].repeat(frames, 1)
        kept = {}
        for layer in range(max(layers) + 1):
            alone = self.frame_blocks[layer](x, within)
            x = self.global_blocks[layer](alone.flatten(0, 1)[None], across).view(alone.shape)
            if layer in layers:
                kept[layer] = torch.cat([alone.to(dtype), x.to(dtype)], 2)
        return [kept[layer] for layer in layers]


def aggregator_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """The aggregator's tensors by their names in Vggt, from VGGT's own files or a checkpoint that embeds it."""

    def rename(key: str) -> str | None:
        _, found, name = key.partition("aggregator.")
        return name if found and name != "patch_embed.mask_token" else None

    return index_tensors(files, rename)


def read_sizes(where: object, stored: Mapping[str, StoredTensor]) -> Sizes:
    telling = ["frame_blocks.0.attn.q_norm.weight", "frame_blocks.0.mlp.fc1.weight", "patch_embed.pos_embed"]
    check_keys(where, [f"aggregator.{name}" for name in telling if name not in stored], [])
    (head,), (mlp, width), (_, positions, _) = (stored[name].shape for name in telling)
    stem_depth, depth = (
        1 + max((int(name.removeprefix(prefix).split(".")[0]) for name in stored if name.startswith(prefix)), default=0)
        for prefix in ("patch_embed.blocks.", "frame_blocks.")
    )
    return Sizes(width, head, mlp, stem_depth, depth, round((positions - 1) ** 0.5))


def load_vggt(
    path_or_hub_id: str | Path | Weights = VGGT,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    last_layer: int | None = None,
) -> Vggt:
    """A frozen aggregator from a hub id, a folder or a safetensors file.

    The prediction heads, and the layers after `last_layer`, are not read.
    """
    source = path_or_hub_id
    if not isinstance(source, Weights) and Path(source).is_file():
        files = [Path(source)]
    else:
        files = (source if isinstance(source, Weights) else Weights.find(source)).tensor_files()
    stored = aggregator_tensors(files)
    sizes = read_sizes(source, stored)
    if last_layer is not None and not 0 <= last_layer < sizes.depth:
        raise UserError(f"{source} has layers 0-{sizes.depth - 1}, not {last_layer}")
    with torch.device("meta"):
        model = Vggt(sizes)
    check_tensors(source, stored, model.state_dict(), prefix="aggregator.")
    if last_layer is not None:
        model.sizes = replace(sizes, depth=last_layer + 1)
        del model.frame_blocks[last_layer + 1 :], model.global_blocks[last_layer + 1 :]

    products = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
    tensors = {
        name: tensor.to(device, dtype if name.rpartition(".")[0] in products else torch.float32, copy=True)
        for name, tensor in read_indexed({name: stored[name] for name in model.state_dict()})
    }
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False).eval()
