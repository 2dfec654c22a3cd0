"""Fusion, hooks and saved models, on tiny random weights."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import tiny
from helpers import example, fuse, load, logits, noise, python, save
from topofuse.common.errors import UserError
from topofuse.geometry import three_depths
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import decoding
from topofuse.model.inputs import about_clip

assert_close = torch.testing.assert_close


# --- Fusion ---


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fused_model_starts_as_exactly_the_base_model(vlm, vggt, dtype):
    assert torch.equal(
        logits(fuse(load(vlm, dtype=dtype), vggt, trained=False)), logits(load(vlm, dtype=dtype, clips_as="images"))
    )


def test_injection_changes_every_visual_row_and_no_text_row(vlm, vggt):
    model, before = fuse(load(vlm), vggt), []
    for layer in range(3):  # registered first, so these see each layer's output before the addition
        model.decoder.layers[layer].register_forward_hook(lambda module, inputs, output: before.append(output))
    batch = model.collate([example(model), example(model, 1)])
    for plain, fused in zip(before, model(batch, [0, 1, 2])[1].values(), strict=True):
        assert torch.equal((plain != fused).any(2), batch.visual)


def layer_loop(model, batch):
    """Every layer's output and the logits, from a plain loop and SpatialStack's Eq. 1-10. No hook, no kernel."""
    decoder = model.decoder

    def add(hidden, after):
        for index, (read, layer) in enumerate(model.fusion.pairs if model.fusion else []):
            if layer != after:
                continue
            merger, merged = model.fusion.mergers[index], []
            for patches in batch.geometry[read]:
                (h, w), z = patches.grid, patches.tokens[:, patches.skip :]
                z = z.reshape(len(z), h // 2, 2, w // 2, 2, -1).permute(0, 1, 3, 2, 4, 5).flatten(0, 4)  # 1-4
                z = z / (z.square().mean(1, keepdim=True) + 1e-6).sqrt() * merger.norm  # 5
                merged.append(z.reshape(-1, 4 * z.shape[1]))  # 6
            g = (
                F.gelu(torch.cat(merged) @ merger.up.weight.T + merger.up.bias) @ merger.down.weight.T
                + merger.down.bias
            )
            hidden = hidden.clone()
            hidden[batch.visual] += g  # 9-10
        return hidden

    hidden = model.backbone.embed(model.stock, batch.ids)
    hidden[batch.visual], *deep_levels = batch.vision.split(32, 1)
    hidden, rotary, outputs = add(hidden, -1), decoder.rotary_emb(hidden, batch.positions), []
    for index, layer in enumerate(decoder.layers):
        hidden = layer(hidden, position_embeddings=rotary, attention_mask=None)
        if index < len(deep_levels):
            hidden[batch.visual] += deep_levels[index]
        hidden = add(hidden, index)
        outputs.append(hidden)
    return outputs, model.stock.lm_head(decoder.norm(hidden)).flatten(0, 1)[batch.predictors]


@pytest.mark.parametrize("pairs", [None, [(1, 0), (2, 1), (3, 2)], [(0, -1), (1, 2), (3, 2)]], ids=str)
@torch.no_grad()
def test_logits_and_captured_states_equal_a_loop_over_the_layers(vlm, vggt, pairs):
    model = fuse(load(vlm), vggt, pairs) if pairs else load(vlm)
    batch = model.collate([example(model), example(model, 1, "Is it?", size=(64, 128))])
    outputs, expected = layer_loop(model, batch)
    actual, states = model(batch, [0, 2, tiny.LAYERS - 1])
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert list(states) == [0, 2, tiny.LAYERS - 1]
    for layer, state in states.items():
        assert_close(state, outputs[layer], atol=1e-4, rtol=1e-4)


def test_geometry_layers_are_zero_based_block_outputs(smolvlm, dinov2):
    encoder, frames = fuse(load(smolvlm), dinov2).geometry, noise(2, (56, 28))
    pixels = (torch.tensor(np.stack(frames)) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    hidden = encoder.model.embeddings(pixels.permute(0, 3, 1, 2))
    for block, tokens in zip(encoder.model.encoder.layer, encoder(frames, (2, 4), range(4)), strict=True):
        hidden = block(hidden)
        assert_close(tokens, hidden)
    assert three_depths(12) == [5, 8, 11] and three_depths(24) == [11, 17, 23]


def test_samples_together_equal_samples_alone(vlm, vggt):
    model = fuse(load(vlm), vggt)
    batch = [example(model, 1, "Is it?", "no"), example(model, 3, seed=1, size=(64, 128)), example(model, 0)]
    assert_close(logits(model, *batch), torch.cat([logits(model, sample) for sample in batch]), atol=1e-4, rtol=1e-4)


def uncached_reply(model, sample, tokens):
    sample, chosen = dataclasses.replace(sample), []
    for _ in range(tokens):
        token = int(model.stock.lm_head(model.states(model.collate([sample]))[0][0, -1]).argmax())
        if token in (model.backbone.tokenizer.eos_token_id, model.stock.generation_config.eos_token_id):
            break
        chosen.append(token)
        sample.ids = F.pad(sample.ids, (0, 1), value=token)
        sample.visual, sample.answer = F.pad(sample.visual, (0, 1)), F.pad(sample.answer, (0, 1))
    return model.backbone.tokenizer.decode(chosen, skip_special_tokens=True).strip()


@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_cached_batched_and_prefix_sharing_replies_equal_uncached_ones(vlm, vggt, fused):
    model = fuse(load(vlm), vggt) if fused else load(vlm)
    texts = ["Is the red cube behind the blue cube?", "Which is closer?", "Is the blue cube behind the red cube?", "no"]
    scene_a, scene_b = (
        [example(model, n, q, None, size=s, seed=n) for q in texts] for n, s in ((4, (96, 64)), (1, (64, 128)))
    )
    blind = [example(model, 0, text, None) for text in texts[:2]]
    a, b, c = ([uncached_reply(model, sample, 4) for sample in group] for group in (scene_a, scene_b, blind))
    assert len(set(a + b)) > 1

    calls = []
    model.decoder.layers[0].register_forward_hook(lambda _, inputs, output: calls.append(output.shape[1]))
    assert decoding.generate_shared(model, scene_a, 4, batch_size=3) == a
    assert sum(length > 40 for length in calls[1:]) == 0  # the frames passed once
    assert decoding.generate_shared(model, scene_b, 4) == b
    assert decoding.generate_shared(model, scene_a[::-1], 4) == a[::-1]
    assert decoding.generate_shared(model, blind, 4) == c
    assert decoding.generate(model, [scene_a[0], scene_b[1], blind[0]], 4) == [a[0], b[1], c[0]]


# --- Hooks and LoRA ---


def with_lora(folder, encoder=None, checkpointing=False, layers=(1, 2, 3, 4)):
    model = load(folder)
    torch.manual_seed(0)
    model.add_lora(layers, 4, 8, 0.0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    if encoder:
        fuse(model, encoder)
    return model, model.start_training(checkpointing)


def loss_terms(model, seed):
    batch = model.collate([example(model, seed=seed)])
    out, states = model(batch, [3])
    torch.manual_seed(seed)
    weights = torch.rand(1, 4, batch.ids.shape[1]).pow(8) * batch.visual
    ratio = pooled_dirichlet_ratio(states[3], weights, torch.randn(1, 4, 3), torch.ones(1, 4, dtype=torch.bool))
    return F.cross_entropy(out, batch.targets), ratio.sum()


def test_checkpointing_and_two_forwards_before_one_backward_give_equal_gradients(vlm, vggt):
    model, parameters = with_lora(vlm, vggt)
    for seed in (0, 1):
        sum(loss_terms(model, seed)).backward()
    for checkpointing in (False, True):
        other, others = with_lora(vlm, vggt, checkpointing)
        calls = []
        with other.decoder.layers[4].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1)):
            (sum(loss_terms(other, 0)) + sum(loss_terms(other, 1))).backward()
        assert len(calls) == (4 if checkpointing else 2)
        assert_close([p.grad for p in others], [p.grad for p in parameters], atol=1e-5, rtol=1e-4)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in other.decoder.modules())


def test_no_hook_outlives_a_failed_pass(smolvlm, dinov2):
    model = fuse(load(smolvlm), dinov2, [(0, -1), (1, 1)])
    batch = model.collate([example(model)])
    batch.geometry[0][0].grid = (3, 3)
    with pytest.raises(ValueError):
        model(batch, [2])
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_ratio_alone_reaches_lora_up_to_its_layer_and_no_further(vlm):
    model, _ = with_lora(vlm, checkpointing=True)
    loss_terms(model, 0)[1].backward()
    for index, layer in enumerate(model.decoder.layers):
        reached = [p.grad is not None and bool(p.grad.any()) for p in layer.parameters() if p.requires_grad]
        assert set(reached) == ({index <= 3} if 1 <= index <= 4 else set())
    assert model.decoder.embed_tokens.weight.grad is None


def test_exactly_the_listed_modules_are_adapted(vlm):
    model, parameters = with_lora(vlm, layers=[0, 3])
    adapted = [name for name, module in model.stock.named_modules() if hasattr(module, "lora_A")]
    traits = tiny.TRAITS[vlm.name]
    by_layer = zip((0, 3), traits.adapted, strict=True)
    expected = [f"{traits.decoder}.layers.{layer}.{name}" for layer, names in by_layer for name in names]
    assert sorted(adapted) == sorted(expected) and len(parameters) == 2 * len(adapted)
    model = load(vlm)
    model.backbone.lora_targets = lambda layer: ["mlp.up_proj", "self_attn.qkv"]
    with pytest.raises(UserError, match=r"match nothing.*layers\.0\.self_attn\.qkv"):
        model.add_lora([0], 4, 8, 0.0)


# --- Saved models ---


@pytest.mark.slow
def test_mergers_filled_with_a_half_load_in_a_new_process(models, dinov2, tmp_path):
    expected = []
    for family, folder in models.items():
        model, _ = with_lora(folder, dinov2)
        for parameter in model.fusion.parameters():
            parameter.data.fill_(0.5)
        save(model, tmp_path / family)
        expected.append(logits(model))
    code = "import sys, torch, helpers as h; torch.save([h.logits(h.load(p)) for p in sys.argv[2:]], sys.argv[1])"
    python("-c", code, tmp_path / "logits.pt", *(tmp_path / family for family in models))
    assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=0, rtol=0)


def test_a_damaged_checkpoint_is_never_scored_as_the_base_model(smolvlm, dinov2, tmp_path):
    save(with_lora(smolvlm, dinov2)[0], tmp_path / "good")

    def broken(original, name, change):
        folder = shutil.copytree(original, tmp_path / str(len(list(tmp_path.iterdir()))))
        save_file(change(load_file(original / name)), folder / name)
        return folder

    def without(key):
        return lambda tensors: {name: value for name, value in tensors.items() if name != key}

    with pytest.raises(UserError, match=r"missing tensors mergers\.1\.up\.bias"):
        load(broken(tmp_path / "good", "final/fusion.safetensors", without("mergers.1.up.bias")))
    with pytest.raises(UserError, match="unexpected tensors other"):
        adapter = "final/tuned/adapter_model.safetensors"
        load(broken(tmp_path / "good", adapter, lambda t: {"other." + k: v for k, v in t.items()}))
    with pytest.raises(UserError, match=r"missing tensors lm_head\.weight"):
        load(broken(smolvlm, "model.safetensors", without("lm_head.weight")))
    (tmp_path / "good/final/topofuse.json").unlink()
    with pytest.raises(UserError, match=r"no topofuse\.json"):
        load(tmp_path / "good")


def test_a_checkpoint_finds_its_base_after_a_move_and_notices_a_swap(smolvlm, tmp_path):
    model, _ = with_lora(shutil.copytree(smolvlm, tmp_path / "a/base"))
    save(model, tmp_path / "a/tuned")
    alone = shutil.copytree(tmp_path / "a/tuned", tmp_path / "alone")
    assert torch.equal(logits(load(alone)), logits(model))
    (tmp_path / "a").rename(tmp_path / "b")
    assert torch.equal(logits(load(tmp_path / "b/tuned")), logits(model))
    tiny.save_vlm("smolvlm", tmp_path / "b/base", seed=1)
    with pytest.raises(UserError, match="gone or changed"):
        load(tmp_path / "b/tuned")


def test_a_frame_goes_through_the_tower_once_unless_something_changed(smolvlm, tmp_path, monkeypatch):
    encoded, encode = [], type(load(smolvlm).backbone).encode
    monkeypatch.setattr(
        type(load(smolvlm).backbone),
        "encode",
        lambda self, m, frames, at: encoded.extend(frames) or encode(self, m, frames, at),
    )

    def misses(folder, frames, **options):
        encoded.clear()
        model = load(folder, cache_dir=tmp_path / "cache", **options)
        sample = about_clip(model.backbone, frames, "")
        features = model.features.vision(sample)
        count = len(encoded)
        assert_close(features, load(folder, **options).features.vision(sample))
        return count

    tuned = load(smolvlm)
    tuned.unfreeze_decoder()
    tuned.stock.lm_head.weight.data += 1
    save(tuned, tmp_path / "tuned")
    assert misses(smolvlm, noise(2)) == 2
    assert misses(smolvlm, noise(3)) == 1
    assert misses(tmp_path / "tuned", noise(3)) == 0
    assert misses(smolvlm, noise(2), dtype="bfloat16") == 2
    assert misses(tiny.save_vlm("smolvlm", tmp_path / "other", seed=1), noise(2)) == 2
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert misses(smolvlm, noise(2)) == 2


def test_unknown_models_are_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="neither a folder nor a hub id"):
        load(tmp_path / "absent")
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="family 'gpt2'"):
        load(tmp_path)
