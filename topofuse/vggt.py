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
from topofuse.common.weights import VGGT, StoredTensor, Weights, check_keys, check_tensors, index_tensors, read_indexed

PATCH = 14
SPECIAL = 5  # one camera token and four registers in front of each frame's patches
MEAN = (0.485, 0.456, 0.406)  # ImageNet's, for red, green and blue
STD = (0.229, 0.224, 0.225)

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (tokens, head size)


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of VGGT-1B."""

    width: int = 1024
    head: int = 64  # channels of one attention head
    mlp: int = 4096
    stem_depth: int = 24  # blocks in stage 1
    depth: int = 24  # layers in stage 2, each a frame block and a global block
    position_grid: int = 37  # patches along each side of the learned position embedding


class Scale(nn.Module):
    """LayerScale: a factor for each channel, which a block applies as it adds to the residual stream."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, rotary: bool) -> None:
        super().__init__()
        self.head = sizes.head
        self.qkv = nn.Linear(sizes.width, 3 * sizes.width)
        self.proj = nn.Linear(sizes.width, sizes.width)
        if rotary:
            self.q_norm = nn.LayerNorm(sizes.head)
            self.k_norm = nn.LayerNorm(sizes.head)

    def forward(self, x: Tensor, rotation: Rotation | None) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, -1, self.head))  # (batch, tokens, 3, heads, head)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, tokens, head)
        if rotation:
            q = rotate(self.q_norm(q.float()), rotation).to(v.dtype)
            k = rotate(self.k_norm(k.float()), rotation).to(v.dtype)
        attended = F.scaled_dot_product_attention(q, k, v)
        return self.proj(attended.transpose(1, 2).flatten(2))  # (batch, tokens, C)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply the 2D rotary position embedding.

    A head's channels are laid out as (row, column) x (a, b) x frequencies, and each pair (a, b) turns by its angle.
    """
    cos, sin = rotation
    swapped = x.unflatten(-1, (2, 2, -1)).flip(-2).flatten(-3)  # each pair as (b, a)
    return torch.addcmul(x * cos, swapped, sin)


def frame_rotation(h: int, w: int, head: int, device: torch.device) -> Rotation:
    """The rotation of a frame's tokens. Patch (r, c) is at (r + 1, c + 1), and the special tokens are at (0, 0)."""
    rows = torch.arange(1, h + 1, device=device)
    columns = torch.arange(1, w + 1, device=device)
    places = F.pad(torch.cartesian_prod(rows, columns), (0, 0, SPECIAL, 0))  # (P, 2)
    frequencies = 100 ** (-torch.arange(head // 4, device=device) / (head // 4))
    angles = places[..., None] * frequencies  # (P, 2, head / 4)
    cos = angles.cos()
    sin = angles.sin()
    cosines = torch.stack([cos, cos], 2).flatten(1)  # (P, head)
    signed_sines = torch.stack([-sin, sin], 2).flatten(1)
    return cosines, signed_sines


class Block(nn.Module):
    """A pre-norm transformer block, whose residual stream stays in float32."""

    def __init__(self, sizes: Sizes, eps: float, rotary: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(sizes.width, eps)
        self.norm2 = nn.LayerNorm(sizes.width, eps)
        self.ls1 = Scale(sizes.width)
        self.ls2 = Scale(sizes.width)
        self.attn = Attention(sizes, rotary)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(sizes.width, sizes.mlp), "fc2": nn.Linear(sizes.mlp, sizes.width)})

    def forward(self, x: Tensor, rotation: Rotation | None = None) -> Tensor:
        dtype = self.attn.qkv.weight.dtype
        # One name holds each step's result, so that the one before is freed at once.
        branch = self.attn(self.norm1(x).to(dtype), rotation)
        x = torch.addcmul(x, self.ls1.gamma, branch)  # x + gamma * branch
        branch = self.mlp["fc1"](self.norm2(x).to(dtype))
        branch = F.gelu(branch)
        branch = self.mlp["fc2"](branch)
        return torch.addcmul(x, self.ls2.gamma, branch)


class Stem(nn.Module):
    """Stage 1: DINOv2 with registers. Normalised frames (S, 3, H, W) -> their patch tokens (S, h*w, C)."""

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
        grid = self.pos_embed[:, 1:].unflatten(1, (self.side, self.side))
        positions = grid.permute(0, 3, 1, 2)  # (1, C, side, side)
        if x.shape[2:] != positions.shape[2:]:
            positions = F.interpolate(positions, x.shape[2:], mode="bicubic", antialias=True)
        x = (x + positions).flatten(2).mT  # (S, h*w, C)

        class_token = self.cls_token + self.pos_embed[:, :1]
        special = torch.cat([class_token, self.register_tokens], 1)  # (1, 5, C)
        x = torch.cat([special.expand(len(x), -1, -1), x], 1)  # (S, P, C)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, SPECIAL:])


class Vggt(nn.Module):
    """The whole aggregator: the stem, and then stage 2."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        # There are two sets of special tokens: one for the first frame, and one for all the others.
        self.camera_token = nn.Parameter(torch.zeros(1, 2, 1, sizes.width))
        self.register_token = nn.Parameter(torch.zeros(1, 2, SPECIAL - 1, sizes.width))
        self.patch_embed = Stem(sizes)
        self.frame_blocks = nn.ModuleList(Block(sizes, 1e-5, rotary=True) for _ in range(sizes.depth))
        self.global_blocks = nn.ModuleList(Block(sizes, 1e-5, rotary=True) for _ in range(sizes.depth))

    @torch.no_grad()
    def forward(self, images: Tensor, layers: Sequence[int] = (11, 17, 23)) -> list[Tensor]:
        """The frames of ONE sample, (S, 3, H, W) in [0, 1] -> (S, 5 + h*w, 2C) for each zero-based layer.

        The first C channels are the output of the layer's frame block, and the last C of its global block.
        """
        self._check_inputs(images, layers)
        frames, _, height, width = images.shape
        device = self.camera_token.device
        dtype = self.get_parameter("patch_embed.patch_embed.proj.weight").dtype

        # Stage 1 makes each frame's patch tokens, and the special tokens go in front of them.
        images = _normalise(images.to(device, torch.float32, non_blocking=True))
        special = torch.cat([self.camera_token, self.register_token], 2)[0]  # (2, 5, C)
        special = torch.cat([special[:1], special[1:].expand(frames - 1, -1, -1)])  # (S, 5, C)
        x = self.patch_embed(images.to(dtype))  # (S, h*w, C)
        x = torch.cat([special, x], 1)  # (S, P, C)

        # Stage 2 attends within each frame, and then across all frames as one sequence of S * P tokens.
        within = frame_rotation(height // PATCH, width // PATCH, self.sizes.head, device)
        cos, sin = within
        across = (cos.repeat(frames, 1), sin.repeat(frames, 1))
        kept = {}
        for layer in range(max(layers) + 1):
            alone = self.frame_blocks[layer](x, within)  # (S, P, C)
            x = alone.flatten(0, 1)[None]  # (1, S * P, C)
            x = self.global_blocks[layer](x, across).view(alone.shape)
            if layer in layers:
                kept[layer] = torch.cat([alone.to(dtype), x.to(dtype)], 2)
        return [kept[layer] for layer in layers]

    def _check_inputs(self, images: Tensor, layers: Sequence[int]) -> None:
        shape = tuple(images.shape)
        are_frames = len(shape) == 4 and shape[1] == 3 and images.numel() > 0
        if not are_frames or shape[2] % PATCH or shape[3] % PATCH:
            raise ValueError(f"images must be (S, 3, H, W) with H and W multiples of {PATCH}, not {shape}")
        if not images.is_floating_point():
            raise ValueError(f"images must be floats from 0 to 1, not {images.dtype}")
        if not layers or not all(0 <= layer < self.sizes.depth for layer in layers):
            raise ValueError(f"layers must be from 0 to {self.sizes.depth - 1}, not {list(layers)}")


def _normalise(images: Tensor) -> Tensor:
    """Subtract MEAN and divide by STD, a channel at a time, so that neither has to be copied to the device."""
    channels = []
    for channel, mean, std in zip(images.unbind(1), MEAN, STD, strict=True):
        channels.append((channel - mean) / std)
    return torch.stack(channels, 1)


def aggregator_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """The aggregator's tensors by their names in Vggt, from VGGT's own files or a checkpoint that embeds it."""

    def rename(key: str) -> str | None:
        _, found, name = key.partition("aggregator.")
        return name if found and name != "patch_embed.mask_token" else None

    return index_tensors(files, rename)


def _count_blocks(stored: Mapping[str, StoredTensor], prefix: str) -> int:
    """How many blocks a list has, given that its tensors are named `prefix`, then the block's index."""
    last = 0
    for name in stored:
        if name.startswith(prefix):
            index = name.removeprefix(prefix).split(".")[0]
            last = max(last, int(index))
    return last + 1


def read_sizes(where: object, stored: Mapping[str, StoredTensor]) -> Sizes:
    """The model's sizes, from the names and shapes of its tensors. `where` names them in an error."""
    q_norm = "frame_blocks.0.attn.q_norm.weight"
    fc1 = "frame_blocks.0.mlp.fc1.weight"
    pos_embed = "patch_embed.pos_embed"
    missing = [f"aggregator.{name}" for name in (q_norm, fc1, pos_embed) if name not in stored]
    check_keys(where, missing, unexpected=[])

    (head,) = stored[q_norm].shape
    mlp, width = stored[fc1].shape
    _, positions, _ = stored[pos_embed].shape  # one for the class token, and a square grid
    return Sizes(
        width=width,
        head=head,
        mlp=mlp,
        stem_depth=_count_blocks(stored, "patch_embed.blocks."),
        depth=_count_blocks(stored, "frame_blocks."),
        position_grid=round((positions - 1) ** 0.5),
    )


def _tensor_files(source: str | Path | Weights) -> list[Path]:
    if isinstance(source, Weights):
        return source.tensor_files()
    if Path(source).is_file():
        return [Path(source)]
    return Weights.find(source).tensor_files()


def _read_weights(
    model: Vggt, stored: Mapping[str, StoredTensor], device: str | torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The tensors that `model` has: those of matrix products in `dtype`, and all others in float32."""
    products = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)}
    needed = {name: stored[name] for name in model.state_dict()}
    tensors = {}
    for name, tensor in read_indexed(needed):
        module_name = name.rpartition(".")[0]
        tensor_dtype = dtype if module_name in products else torch.float32
        tensors[name] = tensor.to(device, tensor_dtype, copy=True)
    return tensors


def without_values(sizes: Sizes, dtype: torch.dtype) -> Vggt:
    """The model on the meta device, with the dtypes that `load_vggt` gives it."""
    with torch.device("meta"):
        model = Vggt(sizes)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(dtype)
    return model


def load_vggt(
    path_or_hub_id: str | Path | Weights = VGGT,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    last_layer: int | None = None,
) -> Vggt:
    """A frozen aggregator from a Hugging Face id, a folder or a safetensors file.

    The prediction heads, and the layers after `last_layer`, are not read.
    """
    source = path_or_hub_id
    stored = aggregator_tensors(_tensor_files(source))
    sizes = read_sizes(source, stored)
    if last_layer is not None and not 0 <= last_layer < sizes.depth:
        raise UserError(f"{source} has layers 0-{sizes.depth - 1}, not {last_layer}")

    # On the meta device the model takes no memory until the stored tensors are assigned to it.
    with torch.device("meta"):
        model = Vggt(sizes)
    check_tensors(source, stored, model.state_dict(), prefix="aggregator.")
    if last_layer is not None:
        model.sizes = replace(sizes, depth=last_layer + 1)
        del model.frame_blocks[last_layer + 1 :]
        del model.global_blocks[last_layer + 1 :]

    tensors = _read_weights(model, stored, device, dtype)
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False).eval()
