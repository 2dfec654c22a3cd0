"""Qwen's layers at their real sizes, with random weights: long samples, and many questions behind one prefix."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from bench import baselines, random_models
from bench.setting import Setting
from bench.timing import difference, row, watching
from tests import tiny
from topofuse.backbones import linear_attention as our_attention
from topofuse.cache.store import TensorCache
from topofuse.common.json_files import Json
from topofuse.model import checkpoint, decoding
from topofuse.model.decoding import Branches, least_padding
from topofuse.model.inputs import Sample, about_clip
from topofuse.model.spec import Preprocessing
from topofuse.model.vlm import Vlm
from topofuse.training import tracing

LENGTHS = range(28, 64, 2)  # of 18 questions, in tokens
SAME_LENGTH = 45  # their mean
TOKENS = 3


# --- One linear-attention layer, forward and backward ---


def both_passes(layer: nn.Module, hidden: Tensor) -> list[Tensor]:
    output = layer(hidden)
    gradients = torch.autograd.grad(output.square().sum(), [hidden, *layer.parameters()])
    return [output.detach(), *gradients]


def linear_attention(setting: Setting) -> dict[str, Json]:
    config = tiny.FAMILIES["qwen35"]()[0] if setting.name == "tiny" else random_models.full_config("qwen35")
    torch.manual_seed(0)
    stock = Qwen3_5GatedDeltaNet(config.text_config, 0).to(setting.device, getattr(torch, setting.dtype))
    holder: Any = nn.ModuleDict({"layer": nn.ModuleDict({"linear_attn": copy.deepcopy(stock)})})
    our_attention.choose_path(holder, setting.device)
    ours = holder.layer.linear_attn

    long = setting.pick(6400, 6400, 256)
    hidden = torch.randn(1, long, config.text_config.hidden_size).to(stock.out_proj.weight).requires_grad_()
    both_passes(ours, hidden[:, :128])  # the first call is slow on any device
    if setting.device.type == "cuda":  # and there so is the first of each size
        for layer, tokens in ((ours, long // 4), (ours, long), (stock, long)):
            both_passes(layer, hidden[:, :tokens])
    with watching(setting.device) as on_quarter:
        for _ in range(setting.pick(3, 9, 3)):
            on_quarter.time(partial(both_passes, ours, hidden[:, : long // 4]))
    with watching(setting.device) as on_whole:
        for _ in range(setting.pick(2, 9, 2)):
            found = on_whole.time(partial(both_passes, ours, hidden))
    with watching(setting.device) as baseline:
        for _ in range(setting.pick(1, 5, 1)):
            expected = baseline.time(partial(both_passes, stock, hidden))
    error = difference(found, expected)
    return {
        "linear_attention": row(on_whole, baseline, error, setting.tolerance),
        "linear_attention_growth": row(on_whole, on_quarter, error, setting.tolerance),
    }


# --- Questions of different lengths ---


def with_question(shown: Sample, length: int) -> Sample:
    """The frames of `shown`, and then this many random tokens."""
    ids = torch.cat([shown.ids[: shown.cut], torch.randint(30, 200, (length,))])
    visual = torch.cat([shown.visual[: shown.cut], torch.zeros(length, dtype=torch.bool)])
    return replace(shown, ids=ids, visual=visual, answer=torch.zeros_like(visual))


def lengths(setting: Setting) -> dict[str, Json]:
    """Four layers of Qwen3.5-4B. The prefix is one small image, so that it hides nothing."""
    folder = random_models.save_vlm("qwen35", setting.scratch, setting.name != "tiny", setting.device, layers=4)
    spec = checkpoint.find(folder, Preprocessing("crop:128", "images"))
    model = checkpoint.load(spec, setting.device, setting.dtype, TensorCache(memory_bytes=0))
    logits = baselines.never_stopping(model)
    shown = about_clip(model.backbone, [Image.new("RGB", (128, 128), "grey")], "")
    same = [with_question(shown, SAME_LENGTH) for _ in LENGTHS]
    mixed = [with_question(shown, length) for length in LENGTHS]

    with watching(setting.device) as of_same, watching(setting.device) as of_mixed:
        for _ in range(setting.pick(3, 6, 1)):
            of_same.time(partial(decoding.generate_shared, model, same, TOKENS))
            logits.clear()
            of_mixed.time(partial(decoding.generate_shared, model, mixed, TOKENS))
    found = torch.cat(logits[::TOKENS])  # (questions, V); they are in order of length already

    logits.clear()
    baselines.restore_stock_layers(model)
    for sample in mixed:
        decoding.generate(model, [sample], 1)
    return {"lengths": row(of_mixed, of_same, difference(list(found), list(torch.cat(logits))), setting.tolerance)}


# --- The memory that questions add to a prefix ---


@torch.no_grad()
def trace_questions(model: Vlm, frames: int) -> Json:
    """The bytes of a prefix's keys and values, and the most that the longest batch of the questions adds to them."""
    shown = about_clip(model.backbone, [Image.new("RGB", (640, 480))] * frames, "")
    longest = decoding.question_batches([with_question(shown, length) for length in LENGTHS])[-1]
    size = (len(longest), max(LENGTHS) + least_padding(model))
    with tracing.tracing() as tracer:
        whole = model.collate([shown])
        prefix = model.new_cache()
        model.states(whole.head(shown.cut), cache=prefix)
        attending = [layer for layer in prefix.layers if getattr(layer, "keys", None) is not None]
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in attending)

        before = tracer.peak = tracer.now
        branches = Branches(model, prefix, shown.cut, len(longest))
        embeddings = torch.empty(*size, model.backbone.width, device=model.device, dtype=model.dtype)
        positions = whole.positions[..., -1:].expand(-1, *size)
        branches.advance(embeddings, positions, torch.ones(size, dtype=torch.bool, device=model.device))
        for _ in range(TOKENS - 1):
            branches.advance(embeddings[:, -1:], positions[..., -1:])
        return {"added_mb": (tracer.peak - before) / 1e6, "prefix_mb": held / 1e6}


def prefix_memory(setting: Setting) -> dict[str, Json]:
    """Whole models in bf16, on the meta device: every tensor is counted, and none is computed."""
    rows = {}
    for name in ("qwen35", "qwen25-7B"):
        folder = random_models.save_settings(name, setting.scratch / name, setting.name != "tiny")
        spec = checkpoint.find(folder, Preprocessing("area:200704-1605632", "images"), backbone_only=True)
        stock = spec.weights.load(transformers.AutoModelForImageTextToText, tracing.META, torch.bfloat16)
        our_attention.choose_path(stock, tracing.META)
        model = Vlm(spec, stock, TensorCache(memory_bytes=0))
        rows[f"prefix_memory_{name}"] = trace_questions(model, setting.pick(32, 32, 1))
    return rows
