"""The Qwen backbones from training to generation, the ablation flags, and the papers' full sizes."""

import json
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from bench import random_models
from helpers import example, load, logits, python, reply, rows, script
from topofuse.backbones.linear_attention import CHUNK, GPU_CHUNK, gated_delta_rule
from topofuse.common.errors import UserError
from topofuse.training.checkpoints import Checkpoints
from train_fusion import Merger


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_full_size_parameter_counts():
    with torch.device("meta"):
        build = hf.AutoModelForImageTextToText.from_config
        assert count(build(random_models.qwen25("3B"))) == 3_754_622_976
        assert count(build(random_models.qwen25("7B"))) == 8_292_166_656
        model = build(random_models.qwen35())
        assert (count(model), count(model.model.visual)) == (4_539_265_536, 333_514_240)
        assert count(Merger(2048, 2560, 4096, "rms")) == 44_048_896


@pytest.mark.slow
def test_train_save_load_in_a_new_process_and_generate(models, vggt, published, data, tmp_path, monkeypatch):
    trained, finish = [], Checkpoints.finish
    monkeypatch.setattr(
        Checkpoints, "finish", lambda run, model, *more: trained.append(model) or finish(run, model, *more)
    )
    flags = dict(geometry=vggt, merger_width=16, resize="crop:140", steps=4, batch_size=6, micro_batch=3, lr=1e-2)
    flags |= dict(
        data=[published / name for name in ("spar.json", "hound.json", "own.jsonl")], activation_checkpointing=True
    )
    outs = []
    for family in ("qwen25", "qwen35"):
        for lora in (False, True):
            outs.append(
                script("train_fusion", model=models[family], lora=lora, out=tmp_path / f"{family}-{lora}", **flags)
            )
            losses = [row["loss"] for row in rows(outs[-1] / "metrics.jsonl")]
            assert losses[-1] < losses[0]
    code = (
        "import sys, torch, helpers as h; models = [h.load(path) for path in sys.argv[2:]];"
        "torch.save([(h.logits(m), h.reply(m)) for m in models], sys.argv[1])"
    )
    python("-c", code, tmp_path / "outputs.pt", *outs)
    for model, (values, text) in zip(trained, torch.load(tmp_path / "outputs.pt"), strict=True):
        assert torch.equal(values, logits(model)) and text == reply(model)


@pytest.mark.parametrize("family, side", [("qwen25", 7), ("qwen35", 6)])
@pytest.mark.slow
def test_probing_and_shaping(models, data, tmp_path, family, side):
    shared = dict(model=models[family], data=data)
    probed = script(
        "probe layers", threshold=0.05, show=[], resize="area:36864-36864", out=tmp_path / "probe", **shared
    )
    run = script("train_dirichlet", probe=probed, steps=2, dtype="bfloat16", workers=0, out=tmp_path / "run", **shared)
    assert all(0 < row["ratio"] < 1 for row in rows(run / "metrics.jsonl"))
    assert example(load(run), size=(112, 112)).layout.grid == (side, side)


@pytest.mark.parametrize("pairs", [["3:-1"], ["0:4", "2:4", "3:5"], None], ids=str)
def test_ablations(models, vggt, data, tmp_path, pairs):
    flags = dict(model=models["qwen35"], data=data, steps=2, batch_size=1, frames=1, lr=1e-2, workers=0)
    script("train_fusion", geometry=vggt if pairs else "none", pairs=pairs, merger_width=8, out=tmp_path, **flags)
    model = load(tmp_path)
    assert model.backbone.resize.rule == "fit:518"
    if not pairs:
        assert model.fusion is None and not torch.equal(
            logits(model), logits(load(models["qwen35"], "fit:518", clips_as="images"))
        )
        return
    assert [
        f"{g}:{d}" for g, d in json.loads((tmp_path / "final/topofuse.json").read_text())["fusion"]["operator"]["pairs"]
    ] == pairs
    learnt = [
        bool(value.any())
        for key, value in load_file(tmp_path / "final/fusion.safetensors").items()
        if "down.weight" in key
    ]
    assert learnt == [pair != "3:5" for pair in pairs]  # after the last layer, no answer token can see a visual one


def test_pairs_outside_either_model_are_refused(smolvlm, vggt, data, tmp_path):
    for pair, message in (("4:0", "has 0-3"), ("1:6", "layers 0-5")):
        with pytest.raises(UserError, match=message):
            script("train_fusion", model=smolvlm, geometry=vggt, pairs=[pair], data=data, out=tmp_path)


@pytest.mark.parametrize("length, chunk", [(1, CHUNK), (64, CHUNK), (150, CHUNK), (600, GPU_CHUNK)])
def test_linear_attention_equals_its_recurrence_in_float64(length, chunk, monkeypatch):
    monkeypatch.setattr("topofuse.backbones.linear_attention.CHUNK", chunk)
    monkeypatch.setattr("topofuse.backbones.linear_attention.BLOCK", 2)
    torch.manual_seed(length)
    q, k = torch.randn(2, 2, length, 2, 8)
    inputs = [q, k, torch.randn(2, length, 4, 6), -torch.rand(2, length, 4) / 4, torch.rand(2, length, 4)]
    inputs.append(torch.randn(2, 4, 8, 6))

    def recurrence(q, k, v, g, beta, state):
        q, k = (
            x.repeat_interleave(2, 2) / (x.square().sum(3, True) + 1e-6).sqrt().repeat_interleave(2, 2) for x in (q, k)
        )
        outputs = []
        for t in range(length):
            state = state * g[:, t, :, None, None].exp()
            write = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
            state = state + k[:, t, :, :, None] * write[:, :, None]
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / 8**0.5)
        return torch.stack(outputs, 1), state

    results = []
    for function, dtype in ((gated_delta_rule, torch.float32), (recurrence, torch.float64)):
        leaves = [x.to(dtype).clone().requires_grad_() for x in inputs]
        out, state = function(*leaves)
        results.append([out, state, *torch.autograd.grad(out.sin().sum() + state.sin().sum(), leaves)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)


@torch.no_grad()
def test_our_linear_attention_equals_transformers_own_and_stays_in_our_model(models):
    stock = hf.AutoModelForImageTextToText.from_pretrained(models["qwen35"])
    ids = torch.randint(20, 300, (2, 100), generator=torch.Generator().manual_seed(0))
    ours = load(models["qwen35"]).stock(input_ids=ids).logits
    assert sys.modules[type(stock).__module__].torch_chunk_gated_delta_rule is not gated_delta_rule
    torch.testing.assert_close(ours, stock(input_ids=ids).logits, atol=2e-4, rtol=1e-4)


def test_qwen3vl_without_its_deep_levels_would_be_wrong(models):
    model = load(models["qwen3vl"])
    batch = model.collate([example(model)])
    whole = model(batch)[0]
    batch.vision = batch.vision[:, :32]
    assert (model(batch)[0] - whole).abs().max() > 0.05
