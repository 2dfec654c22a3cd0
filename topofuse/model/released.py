"""Checkpoints written by SpatialStack's own code, such as Journey9ni/SpatialStack-Qwen3.5-4B.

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
from topofuse.geometry import GeometryEncoder

# The other values of these settings select fusion methods that are not the paper's.
REQUIRED = {
    "geometry_encoder_type": "vggt", "feature_fusion_method": "deepstack_language_add", "reference_frame": "first",
    "geometry_merger_type": "mlp", "include_camera_token": False, "pos_encoding_type": "none",
    "vision_language_fusion_layers": None,
}  # fmt: skip
OTHER_SETTINGS = (
    "use_geometry_encoder", "geometry_encoder_path", "geometry_encoder_layers", "geometry_fusion_layers",
    "fusion_num_layers",
)  # fmt: skip
PARTS = {"norm": "geo_ln.weight", "up.weight": "geo_mlp.0.weight", "up.bias": "geo_mlp.0.bias",
         "down.weight": "geo_mlp.2.weight", "down.bias": "geo_mlp.2.bias"}  # fmt: skip
FUSION_KEY = re.compile(r"(?:^|\.)(?:language|multi_layer)_feature_fusion\.(.+)")
GEOMETRY_KEY = re.compile(
    r"(?:^|\.)geometry_encoder\.vggt\.(?:aggregator|camera_head|point_head|depth_head|track_head)\."
)


def settings(weights: Weights) -> Json | None:
    """The config of a checkpoint in this layout, or None for any other folder."""
    config = weights.config()
    if not config.get("use_geometry_encoder"):
        return None
    for name, value in REQUIRED.items():
        if (config.get(name) or value) != value:
            raise UserError(f"{weights} sets {name} to {config[name]!r}; only {value!r} is implemented")
    sources, targets = config.get("geometry_encoder_layers"), config.get("geometry_fusion_layers")
    if not sources or len(sources) != len(targets or []):
        raise UserError(f"{weights}: config.json must pair geometry_encoder_layers with geometry_fusion_layers")
    return config


def _fusion_tensors(weights: Weights) -> dict[str, StoredTensor]:
    return index_tensors(weights.tensor_files(), lambda key: match[1] if (match := FUSION_KEY.search(key)) else None)


def plan_fusion(weights: Weights, config: Json) -> tuple[GeometryEncoder, FusionConfig]:
    pairs = list(zip(config["geometry_encoder_layers"], config["geometry_fusion_layers"], strict=True))
    widths = [tensor.shape[0] for name, tensor in _fusion_tensors(weights).items() if name.endswith("geo_mlp.0.weight")]
    if not vggt.aggregator_tensors(weights.tensor_files()):
        name = config.get("geometry_encoder_path") or VGGT
        warn(f"{weights} holds no VGGT tensors; using {name}, which its config names")
        weights = Weights.find(name)
    return GeometryEncoder(weights), FusionConfig(pairs, width=widths[0] if widths else FusionConfig.width)


def fusion_state(weights: Weights, fusion: Fusion) -> dict[str, Tensor]:
    """The mergers' tensors under our names. Theirs count the blocks of each decoder layer: fusion_layers.L.block."""
    targets = [layer for _, layer in fusion.config.pairs]
    ours = {
        f"fusion_layers.{layer}.{targets[:index].count(layer)}.{theirs}": f"mergers.{index}.{part}"
        for index, layer in enumerate(targets)
        for part, theirs in PARTS.items()
    }
    stored, expected = _fusion_tensors(weights), fusion.state_dict()
    check_tensors(weights, stored, {name: expected[ours[name]] for name in ours}, prefix="language_feature_fusion.")
    return {ours[name]: tensor for name, tensor in read_indexed(stored)}


def _stock_name(key: str) -> str | None:
    if FUSION_KEY.search(key) or GEOMETRY_KEY.search(key):
        return None
    name = re.sub(r"^((model|language_model)\.)+", "", key)
    if name.startswith("visual."):
        return f"model.{name}"
    if name.startswith(("layers.", "embed_tokens.", "norm.")):
        return f"model.language_model.{name}"
    return name if name.startswith(("lm_head.", "mtp.")) else key  # the stock loader reports what it does not know


def load_stock(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    """The tuned VLM as its stock class, without the mergers and VGGT."""
    config = transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)
    for name in {*REQUIRED, *OTHER_SETTINGS} & vars(config).keys():
        delattr(config, name)  # what is saved from this model is no longer in this layout
    tensors = dict(read_indexed(index_tensors(weights.tensor_files(), _stock_name)))
    stock_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model = weights.load(stock_class, device, dtype, config=config, state_dict=tensors)
    if (weights.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(weights.folder)
    return model
