from collections.abc import Callable

from topofuse.backbones.base import Backbone
from topofuse.backbones.internvl import InternVl
from topofuse.backbones.onevision import OneVision
from topofuse.backbones.qwen import Qwen25Vl, Qwen35
from topofuse.backbones.smolvlm import SmolVlm
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights


def open_backbone(weights: Weights, resize: str, clips_as: str) -> Backbone:
    if not weights.config():
        raise UserError(f"--model {weights} holds neither a model (config.json) nor a training run (run.json)")
    adapters: dict[str, Callable[[Weights, str, str], Backbone]] = {
        "idefics3": SmolVlm, "qwen2_5_vl": Qwen25Vl, "qwen3_5": Qwen35,
        "internvl": InternVl, "llava_onevision": OneVision,
    }  # fmt: skip
    family = weights.config().get("model_type")
    if family == "internvl_chat":
        raise UserError(
            f"--model {weights} needs remote code; use its -hf checkpoint, such as OpenGVLab/InternVL3-8B-hf"
        )
    if family not in adapters:
        raise UserError(f"--model {weights} is of the family {family!r}; there are adapters for {', '.join(adapters)}")
    return adapters[family](weights, resize, clips_as)
