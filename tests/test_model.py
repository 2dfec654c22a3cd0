"""The backbone adapters, fusion, hooks and saved models, on tiny random weights."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import probe
import tiny
from helpers import example, fuse, load, logits, noise, python, script
from topofuse import geometry, samples, topology
from topofuse.errors import UserError
from topofuse.geometry import three_depths
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.kernels.window_merge import window_merge
from topofuse.vggt import load_vggt

assert_close = torch.testing.assert_close


def stock_inputs(model, images, question, answer=None):
    """What a user of transformers alone would feed the model."""
    said = [("system", model.backbone.system), ("user", question), ("assistant", answer)]
    messages = [
        {
            "role": role,
            "content": [{"type": "image"}] * len(images) * (role == "user") + [{"type": "text", "text": text}],
        }
        for role, text in said
        if text
    ]
    processor = model.backbone.processor
    text = processor.apply_chat_template(messages, add_generation_prompt=not answer, enable_thinking=False)
    options = {"do_image_splitting": False} if model.stock.config.model_type == "idefics3" else {}
    return processor(text=text, images=images, return_tensors="pt", **options)


def check_against_stock(model, images):
    sample = samples.about_clip(model.backbone, images, "Which is closer?", "the red cube")
    inputs = stock_inputs(model, images, "Which is closer?", "the red cube")
    assert sample.ids.tolist() == inputs["input_ids"][0].tolist()
    answer = model.backbone.tokenizer.decode(sample.ids[sample.answer])
    assert answer in (" the red cube<end_of_utterance>\n", "the red cube<|im_end|>\n")
    with torch.no_grad():
        assert_close(
            logits(model, sample), model.stock(**inputs).logits[0, :-1][sample.answer[1:]], atol=2e-4, rtol=1e-4
        )

    inputs = stock_inputs(model, images, "Which is closer?")
    reply = model.stock.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=6)
    expected = model.backbone.tokenizer.decode(reply[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert model.generate(samples.about_clip(model.backbone, images, "Which is closer?"), 6) == expected.strip() != ""


def test_ids_logits_and_replies_equal_the_stock_path(vlm):
    check_against_stock(load(vlm), noise(2))


@pytest.mark.pretrained
def test_the_real_smolvlm_equals_its_stock_path():
    check_against_stock(load("HuggingFaceTB/SmolVLM-256M-Instruct"), noise(1))


def test_special_tokens_in_text_are_refused(vlm):
    backbone = load(vlm).backbone
    for question, answer in (("a <|im_start|> b", "yes"), ("what?", "<|im_end|>"), ("<image> again", "yes")):
        with pytest.raises(UserError, match=r"special token|placeholders"):
            samples.about_clip(backbone, noise(1), question, answer)


# --- Alignment ---


def make_local(*encoders):
    """Silence attention and positions, so that a token depends on its own pixels alone."""
    for encoder in encoders:
        for name, parameter in encoder.named_parameters():
            if any(word in name for word in ("attn", "attention", "pos_embed", "position_emb")):
                parameter.data.zero_()
    return encoder


@pytest.mark.parametrize("resize", ["native", "crop:518"])
@pytest.mark.parametrize(
    "sizes", [[(518, 392)], [(640, 480)], [(480, 640)], [(20, 20)], [(640, 480), (300, 400)]], ids=str
)
def test_a_lit_cell_reaches_the_same_token_everywhere(vlm, vggt, dinov2, sizes, resize):
    if sizes == [(20, 20)] and resize != "native":
        resize = "crop:140"  # at 518 a cell would be a single pixel of this image, too small to light alone
    model = fuse(load(vlm, resize), vggt if resize == "native" else dinov2)
    make_local(*model.backbone.towers(model.stock), model.geometry.model)
    backbone = model.backbone
    dark = samples.about_clip(backbone, [Image.new("RGB", size) for size in sizes], "?")
    (gh, gw), (width, height) = dark.grid, sizes[-1]

    # Where the view lies in the last image, as shares of its sides, by SpatialStack's rule.
    left, top, across, down = 0, 0, 1, 1
    if resize != "native":
        side = int(resize.removeprefix("crop:"))
        tall = round(sizes[0][1] * side / sizes[0][0] / 14) * 14
        top, across, down = max(tall - side, 0) / 2 / tall, dark.frames[0].width / side, dark.frames[0].height / tall
    row, column = 0 if gh < 4 else 1, gw - 1
    x0, x1 = (round((left + across * (column + side) / gw) * width) for side in (0.1, 0.9))
    y0, y1 = (round((top + down * (row + side) / gh) * height) for side in (0.1, 0.9))
    masks = [Image.new("L", size) for size in sizes]
    masks[-1].paste(1, (x0, y0, x1, y1))
    lit = samples.about_clip(backbone, [mask.point(lambda v: 255 * v).convert("RGB") for mask in masks], "?")
    expected = (len(sizes) - 1) * gh * gw + row * gw + column

    before, after = model.collate([dark]), model.collate([lit])
    assert (after.vision - before.vision).norm(dim=1).argmax() == expected
    windows = [
        window_merge(patches.tokens[0], torch.ones(model.geometry.width), patches.grid, skip=patches.skip)
        for patches in (before.geometry[0], after.geometry[0])
    ]
    assert len(windows[0]) == len(after.vision) == lit.visual.sum()
    assert (windows[1] - windows[0]).norm(dim=1).argmax() == expected
    covered = topology.coverage(backbone.resize(masks, Image.Resampling.NEAREST), 1, lit.grid)
    assert topology.mask_pooling(covered, 0.3)[0][0].nonzero().tolist() == [[expected]]


def test_roi_maps_are_brightest_where_the_image_looks_like_the_box(vlm, vggt, tmp_path, monkeypatch):
    build = probe.Vlm

    def local_vlm(*arguments):
        model = build(*arguments)
        make_local(*model.backbone.towers(model.stock))
        return model

    monkeypatch.setattr(probe, "Vlm", local_vlm)
    monkeypatch.setattr(geometry.vggt, "load_vggt", lambda *args, **options: make_local(load_vggt(*args, **options)))
    image = Image.new("RGB", (896, 448), "blue")  # two red squares, and the box is on one of them
    image.paste("red", (224, 0, 448, 224))
    image.paste("red", (672, 224, 896, 448))
    image.save(tmp_path / "image.png")
    flags = dict(model=vlm, geometry=vggt, image=tmp_path / "image.png", out=tmp_path / "roi")
    maps = load_file(script("probe roi", box=[260, 40, 400, 180], **flags) / "similarity.safetensors")
    assert {"geometry_1", "geometry_2", "geometry_3", "vision_1"} <= maps.keys()
    for values in maps.values():
        red = np.asarray(image.resize(values.shape[::-1], Image.Resampling.NEAREST))[..., 0] > 0
        assert np.array_equal(values > (values.min() + values.max()) / 2, red)
    with pytest.raises(UserError, match="X2 <= 896"):
        script("probe roi", box=[0, 0, 900, 10], **flags)


# --- Fusion ---


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fused_model_starts_as_exactly_the_base_model(vlm, vggt, dtype):
    assert torch.equal(logits(fuse(load(vlm, dtype=dtype), vggt, trained=False)), logits(load(vlm, dtype=dtype)))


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
        for index, (_, layer) in enumerate(model.fusion.config.pairs if model.fusion else []):
            if layer != after:
                continue
            merger, merged = model.fusion.mergers[index], []
            for patches in batch.geometry:
                (h, w), z = patches.grid, patches.tokens[index][:, patches.skip :]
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

    hidden = decoder.embed_tokens(batch.ids)
    hidden[batch.visual] = batch.vision
    hidden, rotary, outputs = add(hidden, -1), decoder.rotary_emb(hidden, batch.positions), []
    for index, layer in enumerate(decoder.layers):
        hidden = add(layer(hidden, position_embeddings=rotary, attention_mask=None), index)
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


@torch.no_grad()
def test_cached_generation_equals_uncached_on_a_fused_model(vlm, vggt):
    model = fuse(load(vlm), vggt)
    sample, reply = example(model, answer=None), []
    actual = model.generate(sample, 5)
    for _ in range(5):
        reply.append(int(model.stock.lm_head(model.states(model.collate([sample]))[0][0, -1]).argmax()))
        sample.ids = F.pad(sample.ids, (0, 1), value=reply[-1])
        sample.visual, sample.answer = F.pad(sample.visual, (0, 1)), F.pad(sample.answer, (0, 1))
    assert actual == model.backbone.tokenizer.decode(reply, skip_special_tokens=True).strip()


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
        with other.decoder.layers[2].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1)):
            (sum(loss_terms(other, 0)) + sum(loss_terms(other, 1))).backward()
        assert len(calls) == (4 if checkpointing else 2)
        assert_close([p.grad for p in others], [p.grad for p in parameters], atol=1e-5, rtol=1e-4)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in other.modules())


def test_no_hook_outlives_a_failed_pass(smolvlm, dinov2):
    model = fuse(load(smolvlm), dinov2, [(0, -1), (1, 1)])
    batch = model.collate([example(model)])
    batch.geometry[0].grid = (3, 3)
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


ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
LINEAR_ATTENTION = ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"]
ADAPTED = {
    "smolvlm": [f"model.text_model.layers.{layer}.{name}" for layer in (0, 3) for name in ATTENTION],
    "qwen25": [f"model.language_model.layers.{layer}.{name}" for layer in (0, 3) for name in ATTENTION],
    "qwen35": [f"model.language_model.layers.0.{name}" for name in LINEAR_ATTENTION]
    + [f"model.language_model.layers.3.{name}" for name in ATTENTION],
}


def test_exactly_the_listed_modules_are_adapted(vlm):
    model, parameters = with_lora(vlm, layers=[0, 3])
    adapted = [name for name, module in model.stock.named_modules() if hasattr(module, "lora_A")]
    assert sorted(adapted) == sorted(ADAPTED[vlm.name]) and len(parameters) == 2 * len(adapted)
    model = load(vlm)
    model.backbone.lora_targets = lambda layer: ["mlp.up_proj", "self_attn.qkv"]
    with pytest.raises(UserError, match=r"match nothing.*layers\.0\.self_attn\.qkv"):
        model.add_lora([0], 4, 8, 0.0)


# --- Saved models ---


def test_mergers_filled_with_a_half_load_in_a_new_process(models, dinov2, tmp_path):
    expected = []
    for family, folder in models.items():
        model, _ = with_lora(folder, dinov2)
        for parameter in model.fusion.parameters():
            parameter.data.fill_(0.5)
        model.save(tmp_path / family, {})
        expected.append(logits(model))
    code = "import sys, torch, helpers as h; torch.save([h.logits(h.load(p)) for p in sys.argv[2:]], sys.argv[1])"
    python("-c", code, tmp_path / "logits.pt", *(tmp_path / family for family in models))
    assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=0, rtol=0)


def test_a_damaged_checkpoint_is_never_scored_as_the_base_model(smolvlm, dinov2, tmp_path):
    with_lora(smolvlm, dinov2)[0].save(tmp_path / "good", {})

    def broken(original, name, change):
        folder = shutil.copytree(original, tmp_path / str(len(list(tmp_path.iterdir()))))
        save_file(change(load_file(original / name)), folder / name)
        return folder

    def without(key):
        return lambda tensors: {name: value for name, value in tensors.items() if name != key}

    with pytest.raises(UserError, match=r"missing tensors mergers\.1\.up\.bias"):
        load(broken(tmp_path / "good", "fusion.safetensors", without("mergers.1.up.bias")))
    with pytest.raises(UserError, match="unexpected tensors other"):
        load(broken(tmp_path / "good", "adapter_model.safetensors", lambda t: {"other." + k: v for k, v in t.items()}))
    with pytest.raises(UserError, match=r"missing tensors lm_head\.weight"):
        load(broken(smolvlm, "model.safetensors", without("lm_head.weight")))
    (tmp_path / "good/topofuse.json").unlink()
    with pytest.raises(UserError, match=r"no topofuse\.json"):
        load(tmp_path / "good")


def test_a_checkpoint_finds_its_base_after_a_move_and_notices_a_swap(smolvlm, tmp_path):
    model, _ = with_lora(shutil.copytree(smolvlm, tmp_path / "a/base"))
    model.save(tmp_path / "a/tuned", {})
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
        lambda self, m, frames: encoded.extend(frames) or encode(self, m, frames),
    )

    def misses(folder, frames, **options):
        encoded.clear()
        features = load(folder, cache_dir=tmp_path / "cache", **options).vision(frames)
        count = len(encoded)
        assert_close(features, load(folder, **options).vision(frames))
        return count

    tuned = load(smolvlm)
    tuned.unfreeze_decoder()
    tuned.stock.lm_head.weight.data += 1
    tuned.save(tmp_path / "tuned", {})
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
