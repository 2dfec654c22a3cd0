"""A model's stock config and processor, read without running any code of its folder.

A fused model that `topofuse.hf` wrote has a `model_type`, a processor class and a chat template of its own. Each wraps
the stock one, which is what a backbone works with.
"""

import json
from dataclasses import dataclass
from typing import Any

import transformers

from topofuse.common import json_files
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.common.weights import Weights

FUSED_TYPE = "topofuse_"  # ahead of the stock `model_type`
FUSED_CLASS = "Fused"  # ahead of the name of a stock class
STOCK_TEMPLATE = "{# The stock template follows. #}{{ '' }}"  # Jinja would drop a newline right behind a comment


def is_exported(weights: Weights) -> bool:
    return str(weights.config().get("model_type")).startswith(FUSED_TYPE)


def stock_config(fused: Json) -> Any:
    """From the content of an exported model's config.json."""
    entries = {key: value for key, value in fused.items() if key not in ("model_type", "auto_map", "architectures")}
    family = fused["model_type"].removeprefix(FUSED_TYPE)
    return transformers.CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(entries)))  # it changes what it gets


def read_config(weights: Weights) -> Any:
    if is_exported(weights):
        return stock_config(weights.config())
    return transformers.AutoConfig.from_pretrained(weights.folder, trust_remote_code=False)


def with_defaults(template: str, system: str | None) -> str:
    """The chat template, with training's system turn and its switch against thinking wherever a caller sets none."""
    lines = ["{%- if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif -%}"]
    if system is not None:
        turn = json.dumps({"role": "system", "content": [{"type": "text", "text": system}]})
        lines.append("{%- if messages[0].role != 'system' %}{% set messages = [" + turn + "] + messages %}{% endif -%}")
    return "".join([*lines, STOCK_TEMPLATE, template])


def without_defaults(template: str) -> str:
    return template.rpartition(STOCK_TEMPLATE)[2]


def _read_processor(weights: Weights, config: Any) -> Any:
    if not is_exported(weights):
        return transformers.AutoProcessor.from_pretrained(weights.folder, trust_remote_code=False)
    name = json_files.read_json(weights.folder / "processor_config.json")["processor_class"]
    stock_class = getattr(transformers, name.removeprefix(FUSED_CLASS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights.folder, config=config, trust_remote_code=False)
    processor = stock_class.from_pretrained(weights.folder, tokenizer=tokenizer, trust_remote_code=False)
    processor.chat_template = without_defaults(processor.chat_template)
    tokenizer.chat_template = processor.chat_template
    return processor


@dataclass(frozen=True)
class Settings:
    name: str  # for messages
    config: Any
    processor: Any

    @classmethod
    def read(cls, weights: Weights) -> "Settings":
        config = read_config(weights)
        try:
            processor = _read_processor(weights, config)
        except (OSError, ValueError) as error:
            raise UserError(f"{weights} lacks the files of its processor; copy them from the base model") from error
        except ImportError as error:
            raise UserError(f"{weights}: {' '.join(str(error).split())}") from error
        if not processor.tokenizer.encode("sofa", add_special_tokens=False):  # it has its special tokens alone
            raise UserError(
                f"{weights} has no vocabulary that transformers reads; copy tokenizer.json from the base model"
            )
        if not (processor.chat_template or processor.tokenizer.chat_template):
            raise UserError(f"{weights} has no chat template; copy it from the base model")
        return cls(str(weights), config, processor)
