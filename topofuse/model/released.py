"""Read the checkpoints written by SpatialStack's own code, such as Journey9ni/SpatialStack-Qwen3.5-4B.

One folder holds the tuned VLM, its mergers and VGGT. The model class aliases some modules, so a tensor is recognised by
the end of its name.
"""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from topofuse import vggt
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.migrations import first_operator
from topofuse.common.weights import VGGT, StoredTensor, Weights, check_tensors, index_tensors, read_indexed
from topofuse.fusion import Fusion
from topofuse.geometry import Encoder, open_encoder
from topofuse.model import stock

WIDTH = 4096  # of the released mergers' hidden layer

# The other values of these settings select fusion methods that are not the paper's.
REQUIRED = {
    "geometry_encoder_type": "vggt",
    "feature_fusion_method": "deepstack_language_add",
    "reference_frame": "first",
    "geometry_merger_type": "mlp",
    "include_camera_token": False,
    "pos_encoding_type": "none",
    "vision_language_fusion_layers": None,
}
# The remaining settings that SpatialStack adds to a stock config.
OTHER_SETTINGS = (
    "use_geometry_encoder",
    "geometry_encoder_path",
    "geometry_encoder_layers",
    "geometry_fusion_layers",
    "fusion_num_layers",
)
# Our name for each tensor of a merger, and theirs.
PARTS = {
    "norm": "geo_ln.weight",
    "norm_bias": "geo_ln.bias",  # only a LayerNorm has one
    "up.weight": "geo_mlp.0.weight",
    "up.bias": "geo_mlp.0.bias",
    "down.weight": "geo_mlp.2.weight",
    "down.bias": "geo_mlp.2.bias",
}
FUSION_KEY = re.compile(r"(?:^|\.)(?:language|multi_layer)_feature_fusion\.(.+)")
GEOMETRY_KEY = re.compile(
    r"(?:^|\.)geometry_encoder\.vggt\.(?:aggregator|camera_head|point_head|depth_head|track_head)\."
)


def settings(weights: Weights) -> Json | None:
    """The config of a checkpoint in this layout, or None for any other folder."""
    config = weights.config()
    if not config.get("use_geometry_encoder"):
        return None
    for name, required in REQUIRED.items():
        given = config.get(name)
        if given and given != required:
            raise UserError(f"{weights} sets {name} to {given!r}; only {required!r} is implemented")
    encoder_layers = config.get("geometry_encoder_layers") or []
    decoder_layers = config.get("geometry_fusion_layers") or []
    if not encoder_layers or len(encoder_layers) != len(decoder_layers):
        raise UserError(f"{weights}: config.json must pair geometry_encoder_layers with geometry_fusion_layers")
    return config


def _fusion_name(key: str) -> str | None:
    match = FUSION_KEY.search(key)
    return match[1] if match else None


def _fusion_tensors(weights: Weights) -> dict[str, StoredTensor]:
    return index_tensors(weights.tensor_files(), _fusion_name)


def find_fusion(weights: Weights, config: Json, sizes_only: bool) -> tuple[Encoder, Json]:
    """The checkpoint's geometry encoder, not yet loaded, and the record of its operator.

    With `sizes_only`, for a dry run that has not downloaded the tensors, they are the released model's.
    """
    pairs = [
        list(pair) for pair in zip(config["geometry_encoder_layers"], config["geometry_fusion_layers"], strict=True)
    ]
    if sizes_only:
        return open_encoder(Weights.unfetched(VGGT)), first_operator(pairs, WIDTH, "layer")

    # No setting gives the mergers' width or norm, so their tensors must. SpatialStack's code asks for an RMSNorm, and
    # falls back to a LayerNorm under the transformers that it pins.
    width = WIDTH
    norm = "rms"
    for name, tensor in _fusion_tensors(weights).items():
        if name.endswith(PARTS["up.weight"]):
            width = tensor.shape[0]
        if name.endswith(PARTS["norm_bias"]):
            norm = "layer"

    if not vggt.aggregator_tensors(weights.tensor_files()):
        name = config.get("geometry_encoder_path") or VGGT
        warn(f"{weights} holds no VGGT tensors; using {name}, which its config names")
        weights = Weights.find(name)
    return open_encoder(weights), first_operator(pairs, width, norm)


def _our_names(fusion: Fusion) -> dict[str, str]:
    """Their name of each merger tensor -> ours.

    We number the mergers in one list. They number those of each decoder layer apart: fusion_layers.LAYER.BLOCK.
    """
    decoder_layers = [layer for _, layer in fusion.pairs]
    names = {}
    for index, layer in enumerate(decoder_layers):
        block = decoder_layers[:index].count(layer)
        for ours, theirs in PARTS.items():
            if ours != "norm_bias" or fusion.settings["norm"] == "layer":
                names[f"fusion_layers.{layer}.{block}.{theirs}"] = f"mergers.{index}.{ours}"
    return names


def fusion_state(weights: Weights, fusion: Fusion) -> dict[str, Tensor]:
    """The mergers' tensors under our names, checked against those of `fusion`."""
    our_names = _our_names(fusion)
    stored = _fusion_tensors(weights)
    state = fusion.state_dict()
    expected = {theirs: state[ours] for theirs, ours in our_names.items()}
    check_tensors(weights, stored, expected, prefix="language_feature_fusion.")
    return {our_names[theirs]: tensor for theirs, tensor in read_indexed(stored)}


def _stock_name(key: str) -> str | None:
    """A tensor's name in the stock model, or None if it belongs to the mergers or to VGGT."""
    if FUSION_KEY.search(key) or GEOMETRY_KEY.search(key):
        return None
    return stock.todays_name(key)


def load_stock(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    """The tuned VLM as its stock class, without the mergers and VGGT."""
    config = transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)

    # What is saved from this model is no longer in SpatialStack's layout, so its config must not say that it is.
    for name in (*REQUIRED, *OTHER_SETTINGS):
        if name in vars(config):
            delattr(config, name)
    return stock.load_renamed(weights, config, _stock_name, device, dtype)
