"""Read the checkpoints written by SpatialStack's own code, such as Journey9ni/SpatialStack-Qwen3.5-4B.

One folder holds the tuned VLM, its mergers and VGGT. The model class aliases some modules, and several releases of
transformers nested the prefixes differently, so a tensor is recognised by the end of its name.
"""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from topofuse import vggt
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.tensors import StoredTensor, check_tensors, index_tensors, read_indexed
from topofuse.common.weights import VGGT, Weights
from topofuse.fusion import Fusion, FusionConfig
from topofuse.geometry import Encoder, open_encoder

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


def _merger_width(weights: Weights) -> int:
    """The width of the mergers' hidden layer, read from the shape of a tensor."""
    for name, tensor in _fusion_tensors(weights).items():
        if name.endswith(PARTS["up.weight"]):
            return tensor.shape[0]
    return FusionConfig.width


def plan_fusion(weights: Weights, config: Json) -> tuple[Encoder, FusionConfig]:
    """The checkpoint's geometry encoder, not yet loaded, and the layers and width of its mergers."""
    pairs = list(zip(config["geometry_encoder_layers"], config["geometry_fusion_layers"], strict=True))
    width = _merger_width(weights)
    if not vggt.aggregator_tensors(weights.tensor_files()):
        name = config.get("geometry_encoder_path") or VGGT
        warn(f"{weights} holds no VGGT tensors; using {name}, which its config names")
        weights = Weights.find(name)
    return open_encoder(weights), FusionConfig(pairs, width=width)


def _our_names(fusion: Fusion) -> dict[str, str]:
    """Their name of each merger tensor -> ours.

    We number the mergers in one list. They number those of each decoder layer apart: fusion_layers.LAYER.BLOCK.
    """
    decoder_layers = [layer for _, layer in fusion.config.pairs]
    names = {}
    for index, layer in enumerate(decoder_layers):
        block = decoder_layers[:index].count(layer)
        for ours, theirs in PARTS.items():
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
    name = re.sub(r"^((model|language_model)\.)+", "", key)
    if name.startswith("visual."):
        return f"model.{name}"
    if name.startswith(("layers.", "embed_tokens.", "norm.")):
        return f"model.language_model.{name}"
    if name.startswith(("lm_head.", "mtp.")):
        return name
    return key  # the stock loader will report this tensor as unexpected


def load_stock(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    """The tuned VLM as its stock class, without the mergers and VGGT."""
    config = transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)

    # What is saved from this model is no longer in SpatialStack's layout, so its config must not say that it is.
    for name in (*REQUIRED, *OTHER_SETTINGS):
        if name in vars(config):
            delattr(config, name)

    stored = index_tensors(weights.tensor_files(), _stock_name)
    tensors = dict(read_indexed(stored))
    stock_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model = weights.load(stock_class, device, dtype, config=config, state_dict=tensors)
    if (weights.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(weights.folder)
    return model
