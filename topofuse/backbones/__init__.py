"""The families of VLM that can be driven, one file for each. base.py has the interface."""

from topofuse.backbones.base import Backbone
from topofuse.backbones.internvl import InternVl
from topofuse.backbones.onevision import OneVision
from topofuse.backbones.qwen import Qwen3Vl, Qwen25Vl, Qwen35
from topofuse.backbones.settings import FUSED_TYPE, Settings
from topofuse.backbones.smolvlm import SmolVlm, SmolVlm2
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights

# By the `model_type` in a model's config.json.
BACKBONES: dict[str, type[Backbone]] = {
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm2,
    "qwen2_5_vl": Qwen25Vl,
    "qwen3_vl": Qwen3Vl,
    "qwen3_5": Qwen35,
    "internvl": InternVl,
    "llava_onevision": OneVision,
}


def open_backbone(weights: Weights) -> Backbone:
    config = weights.config()
    if not config:
        raise UserError(f"--model {weights} holds neither a model (config.json) nor a training run (run.json)")
    if quantized := config.get("quantization_config"):
        method = quantized.get("quant_method", "bitsandbytes")
        raise UserError(f"--model {weights} is quantized ({method}), which is not read; use its unquantized checkpoint")
    family = str(config.get("model_type")).removeprefix(FUSED_TYPE)
    if family == "internvl_chat":
        advice = "use its -hf checkpoint, such as OpenGVLab/InternVL3-8B-hf"
        raise UserError(f"--model {weights} needs remote code; {advice}")
    if family not in BACKBONES:
        raise UserError(f"--model {weights} is of the family {family!r}; there are adapters for {', '.join(BACKBONES)}")
    return BACKBONES[family](Settings.read(weights))
