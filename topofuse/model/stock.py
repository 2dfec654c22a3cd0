"""A VLM as its own class in transformers: read under the names that any release gave its tensors, and written."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from topofuse.backbones.base import Backbone
from topofuse.backbones.settings import is_exported, read_config
from topofuse.common import files, json_files
from topofuse.common.weights import Weights, index_tensors, read_indexed
from topofuse.model.inputs import answer_frame

# How transformers 5.4 and 5.5 saved Qwen3.5: with a prefix repeated, or with the tower inside the decoder.
MISNESTED = re.compile(r"language_model\.(language_model|visual)\.")
# Settings such as _name_or_path, which say where a file once was. Loading needs none of them.
ORIGINS = ("_path", "_file", "_dir")
FUSION = "model.fusion."  # ahead of the operator's tensors, in a fused model that `topofuse.hf` wrote


def todays_name(key: str) -> str:
    """The name of a Qwen's tensor in this transformers, however its prefixes were nested."""
    name = re.sub(r"^((model|language_model)\.)+", "", key)
    if name.startswith("visual."):
        return f"model.{name}"
    if name.startswith(("layers.", "embed_tokens.", "norm.")):
        return f"model.language_model.{name}"
    if name.startswith(("lm_head.", "mtp.")):
        return name
    return key  # the loader will report this tensor as unexpected


def _outside_fusion(key: str) -> str | None:
    return None if key.startswith(FUSION) else key


def fusion_state(weights: Weights) -> dict[str, torch.Tensor]:
    """The operator's tensors in an exported model."""

    def inside_fusion(key: str) -> str | None:
        return key.removeprefix(FUSION) if key.startswith(FUSION) else None

    return dict(read_indexed(index_tensors(weights.tensor_files(), inside_fusion)))


def load_renamed(
    weights: Weights, config: Any, rename: Callable[[str], str | None], device: torch.device, dtype: torch.dtype
) -> Any:
    tensors = dict(read_indexed(index_tensors(weights.tensor_files(), rename)))
    stock_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    model = weights.load(stock_class, device, dtype, config=config, state_dict=tensors)
    if (weights.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(weights.folder)
    return model


def load(weights: Weights, device: torch.device, dtype: torch.dtype) -> Any:
    if is_exported(weights):
        return load_renamed(weights, read_config(weights), _outside_fusion, device, dtype)
    if any(map(MISNESTED.search, index_tensors(weights.tensor_files(), rename=str))):
        return load_renamed(weights, read_config(weights), todays_name, device, dtype)
    return weights.load(transformers.AutoModelForImageTextToText, device, dtype)


def stop_tokens(backbone: Backbone, model: Any) -> list[int]:
    """The tokens that end a reply: the chat template's end of turn, and every end-of-sequence token."""
    tokenizer = backbone.tokenizer
    _, after_answer = answer_frame(backbone)
    closing = tokenizer.encode(after_answer, add_special_tokens=False)
    added = tokenizer.added_tokens_decoder  # a space or a newline there is no end: replies have those too
    end_of_turn = next((token for token in closing if token in added and added[token].content.strip()), None)
    configured = model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    stops = dict.fromkeys([end_of_turn, tokenizer.eos_token_id, *configured])
    return [token for token in stops if token is not None]


def drop_paths(folder: Path) -> None:
    """Take out of a model's settings files the paths that they have carried along."""

    def without_paths(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        paths = [key for key, entry in value.items() if key.endswith(ORIGINS) and isinstance(entry, str)]
        return {key: without_paths(entry) for key, entry in value.items() if key not in paths}

    for path in folder.glob("*config.json"):
        settings = json_files.read_json(path)
        public = without_paths(settings)
        if public != settings:
            files.write_text(path, json.dumps(public, indent=2) + "\n")  # a new file, so a hard link's twin stays


def save_generation(backbone: Backbone, model: Any, folder: Path) -> None:
    """The settings of `generate`. Qwen3.5's own do not name the token that ends its turns, so it would run past it."""
    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id = stop_tokens(backbone, model)
    # `save_pretrained` refuses settings that load well, such as a temperature beside `do_sample: false`.
    generation.to_json_file(folder / "generation_config.json", use_diff=True)


def save_settings(backbone: Backbone, model: Any, folder: Path) -> None:
    """The processor, set to prepare images as training does, and the settings of `generate`."""
    processor = copy.deepcopy(backbone.processor)
    backbone.set_up_stock(processor)
    processor.save_pretrained(folder)
    save_generation(backbone, model, folder)
    drop_paths(folder)


def save_weights(model: Any, folder: Path, **options: Any) -> None:
    """Its config and its tensors. `save_generation` has to follow."""
    generation = model.generation_config
    model.generation_config = transformers.GenerationConfig()  # one that is never refused
    try:
        model.save_pretrained(folder, **options)
    finally:
        model.generation_config = generation


def save(backbone: Backbone, model: Any, folder: Path) -> None:
    """A checkpoint that plain transformers opens."""
    save_weights(model, folder)
    save_settings(backbone, model, folder)
