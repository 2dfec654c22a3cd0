"""The papers' models at their real sizes, with random weights and the tests' small tokenizer: nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

from tests import tiny

QWEN25 = {"3B": (2048, 11008, 36, 16, 2, 151936, True), "7B": (3584, 18944, 28, 28, 4, 152064, False)}
VGGT = {"width": 1024, "head": 64, "mlp": 4096, "stem": 24, "depth": 24, "side": 37}


def qwen25(size: str, **ids: int) -> Any:
    width, mlp, layers, heads, kv_heads, vocabulary, tied = QWEN25[size]
    text = dict(
        hidden_size=width, intermediate_size=mlp, num_hidden_layers=layers, num_attention_heads=heads,
        num_key_value_heads=kv_heads, vocab_size=vocabulary, rms_norm_eps=1e-6,
        rope_parameters=dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24]),
    )  # fmt: skip
    vision = dict(
        depth=32, hidden_size=1280, intermediate_size=3420, num_heads=16, out_hidden_size=width, tokens_per_second=2
    )
    return hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=tied, **ids)


def qwen35(**ids: int) -> Any:
    rope = dict(rope_type="default", rope_theta=1e7, mrope_section=[11, 11, 10], mrope_interleaved=True)
    text = dict(
        hidden_size=2560, intermediate_size=9216, num_hidden_layers=32, num_attention_heads=16, num_key_value_heads=4,
        head_dim=256, vocab_size=248320, linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128,
        linear_value_head_dim=128, rope_parameters=rope | dict(partial_rotary_factor=0.25),
    )  # fmt: skip
    vision = dict(
        depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=2560,
        num_position_embeddings=2304,
    )  # fmt: skip
    return hf.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)


def full_config(name: str) -> Any:
    """Of 'qwen35', 'qwen25-3B' or 'qwen25-7B', with the token ids of the small tokenizer."""
    ids = tiny.qwen_parts()[1]
    return qwen35(**ids) if name == "qwen35" else qwen25(name.removeprefix("qwen25-"), **ids)


def _parts(name: str, full: bool) -> tuple[Any, Any]:
    config, processor = tiny.FAMILIES[name.partition("-")[0]]()
    return full_config(name) if full else config, processor


def save_settings(name: str, folder: Path, full: bool) -> str:
    """All of a model but its weights."""
    for part in _parts(name, full):
        part.save_pretrained(folder)
    return str(folder)


def save_vlm(name: str, folder: Path, full: bool, device: torch.device, layers: int | None = None) -> str:
    """`layers` keeps only so many of a full decoder's, with one block of the tower and a small vocabulary."""
    config, processor = _parts(name, full)
    if full and layers:
        config.text_config.num_hidden_layers = layers
        config.text_config.layer_types = config.text_config.layer_types[:layers]
        config.text_config.vocab_size = len(processor.tokenizer)
        config.vision_config.depth = 1
    torch.manual_seed(0)
    with device:
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def save_vggt(folder: Path, full: bool, device: torch.device) -> str:
    def draw(key: str, shape: tuple[int, ...]) -> torch.Tensor:
        z = torch.randn(shape, device=device)
        if key.endswith(".weight"):
            return 1 + 0.1 * z if z.ndim == 1 else z / z[0].numel() ** 0.5
        return 0.1 * z

    torch.manual_seed(0)
    folder.mkdir()
    shapes = tiny.vggt_shapes(**VGGT if full else {})
    save_file({key: draw(key, shape).cpu() for key, shape in shapes.items()}, folder / "model.safetensors")
    return str(folder)


def small_qwen35(folder: Path) -> Path:
    """Eight layers with a quarter of Qwen3.5-4B's width, and random weights."""
    config, processor = tiny.qwen35()
    sizes = {"hidden_size": 640, "intermediate_size": 2304, "num_hidden_layers": 8, "vocab_size": 32000}
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "layer_types": None}
    heads |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    settings = config.to_dict()
    settings["text_config"] |= sizes | heads
    settings["vision_config"]["out_hidden_size"] = sizes["hidden_size"]
    hf.AutoModelForImageTextToText.from_config(hf.Qwen3_5Config(**settings)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
