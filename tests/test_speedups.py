"""Cached, packed and sorted paths against the plain one, and what makes the cache miss."""

import copy
import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiny
from bench.baselines import never_stopping, restore_stock_layers
from bench.qwen import with_question
from helpers import (
    CPU,
    conversation,
    example,
    first_gradient,
    fuse,
    load,
    log,
    save,
    script,
    subset,
    tensors,
    write_rows,
)
from topofuse.backbones.smolvlm import SmolVlm
from topofuse.cache import frozen_layers
from topofuse.cache.feeding import Preparer
from topofuse.cache.store import GIB, TensorCache
from topofuse.common import amd
from topofuse.data.scenes import read_questions
from topofuse.geometry import Encoder
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.model import checkpoint, decoding
from topofuse.model.batch import pack
from topofuse.model.inputs import ask_again
from topofuse.topology import pooling
from topofuse.topology.pooling import Pooling
from topofuse.training import dealing, loader


def with_lora(model, first=2, checkpointing=False):
    torch.manual_seed(0)
    model.requires_grad_(False).add_lora(range(first, tiny.LAYERS), 4, 8, 0.0)
    for parameter in model.start_training(checkpointing):
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def asked(model, data, pool="mask"):
    """Four questions about one clip, and one about another."""
    return [
        pooling.scene_sample(model.backbone, q.clip, Pooling(pool, 0.05, None), q.text, q.answer)
        for q in read_questions(data, "train")[:5]
    ]


def loss_and_gradients(model, batches):
    model.zero_grad()
    total = torch.zeros(2)
    for batch in batches:
        logits, states = model(batch, [4])
        ratio = pooled_dirichlet_ratio(states[4], batch.objects.weights, batch.objects.coords, batch.objects.valid)
        terms = torch.stack([F.cross_entropy(logits, batch.targets, reduction="sum"), (ratio * batch.questions).sum()])
        (terms[0] / 20 + terms[1]).backward()
        total += terms.detach()
    assert total.min() > 0
    return total, [parameter.grad.clone() for parameter in model.parameters() if parameter.requires_grad]


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or original(*args, **options))
    return calls


@pytest.mark.parametrize("fused, first, pool", [(False, 2, "mask"), (True, 4, "mask"), (False, 1, "names")])
def test_cached_and_packed_steps_equal_plain_ones(vlm, dinov2, data, tmp_path, fused, first, pool):
    def opened(cache_dir):
        model = slow_to_forget(load(vlm, cache_dir=cache_dir))
        return with_lora(fuse(model, dinov2) if fused else model, first, checkpointing=fused)

    def slow_to_forget(model):  # or a question that leaks into the next would not show
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data.fill_(-4)
        return model

    model = opened(None)
    alone = [*asked(model, data, pool), example(model, frames=0)]
    expected = loss_and_gradients(model, (model.collate([sample]) for sample in alone))
    (packed,) = pack(alone[:4], 10_000)
    assert packed.questions == 4 and packed.visual.sum() == alone[0].visual.sum()
    plans = [[[sample] for sample in alone], [alone], [[packed], alone[4:]], [[alone[4], packed, alone[5]]]]
    for plan in plans[1:]:
        assert_close(loss_and_gradients(model, map(model.collate, plan)), expected, atol=2e-4, rtol=2e-4)
    results = []
    for _ in ("cold", "warm"):
        model = opened(tmp_path)
        collate = frozen_layers.FrozenLayers(model, first).collate
        results.append([loss_and_gradients(model, map(collate, plan)) for plan in plans])
        assert_close(results[-1], [expected] * len(plans), atol=2e-4, rtol=2e-4)
    assert_close(*results, atol=0, rtol=0)


def test_a_warm_step_runs_nothing_frozen_and_a_new_question_only_its_own_tokens(smolvlm, data, tmp_path, monkeypatch):
    encoded = counting(monkeypatch, SmolVlm, "encode")

    def tokens_through_layer_0(index):
        model, seen = with_lora(load(smolvlm, cache_dir=tmp_path)), []
        model.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
        sample = asked(model, data)[index]
        model(frozen_layers.FrozenLayers(model, 2).collate([sample]))
        return sum(seen), len(sample.ids), sample.cut

    ran, length, cut = tokens_through_layer_0(0)
    assert ran == length and tokens_through_layer_0(0)[0] == 0
    ran, length, cut = tokens_through_layer_0(1)
    assert ran == length - cut and len(encoded) == 1


@pytest.mark.slow
def test_other_weights_frames_resolution_dtype_or_band_miss(models, dinov2, tmp_path, monkeypatch):
    computed, base = counting(monkeypatch, frozen_layers.FrozenLayers, "_lower_layers"), models["qwen25"]

    def misses(folder=base, first=3, seed=0, **options):
        computed.clear()
        model = with_lora(load(folder, cache_dir=tmp_path / "cache", **options), first)
        frozen_layers.FrozenLayers(model, first).collate([example(model, seed=seed)])
        return bool(computed)

    save(with_lora(load(base), first=0), tmp_path / "adapted")
    save(fuse(load(base), dinov2), tmp_path / "fused")
    rewired = shutil.copytree(base, tmp_path / "rewired")
    config = json.loads((rewired / "config.json").read_text())
    config["text_config"]["rope_parameters"]["rope_theta"] = 100.0
    (rewired / "config.json").write_text(json.dumps(config))
    other = tiny.save_vlm("qwen25", tmp_path / "other", seed=1)
    changes = [{}, {"seed": 1}, {"resize": "crop:56"}, {"resize": "area:20000-30000"}, {"dtype": "bfloat16"}]
    changes += [{"first": 4}, {"clips_as": "images"}]
    changes += [{"folder": folder} for folder in (other, rewired, tmp_path / "adapted", tmp_path / "fused")]
    assert [(misses(**change), misses(**change)) for change in changes] == [(True, False)] * len(changes)
    assert not misses(shutil.copytree(base, tmp_path / "moved"))


@pytest.mark.parametrize("added_after, depends", [(1, True), (2, False)])
def test_the_frozen_layers_depend_on_geometry_only_below_the_band(smolvlm, dinov2, tmp_path, added_after, depends):
    model = with_lora(fuse(load(smolvlm, cache_dir=tmp_path), dinov2, pairs=[(3, added_after)])).eval()
    frozen = frozen_layers.FrozenLayers(model, 2)
    own, other = example(model), example(model)
    other.geometry_frames = example(model, seed=1).frames
    frozen.collate([own])

    assert ("clip" not in Preparer(model, frozen)([other]).values()) == depends
    assert_close(model(frozen.collate([other]))[0], model(model.collate([other]))[0], atol=1e-4, rtol=1e-4)
    assert len(list(tmp_path.glob("*/clip/*"))) == 1 + depends


def test_what_cannot_be_exact_falls_back_and_says_so(models, dinov2, capsys):
    dropping, stretching = load(models["smolvlm"]), load(models["internvl"])
    dropping.decoder.config.attention_dropout = 0.1
    stretching.decoder.config.rope_parameters["rope_type"] = "dynamic"
    fused = fuse(load(models["qwen25"]), dinov2).requires_grad_(False)
    for model, reason in ((dropping, "dropout"), (stretching, "RoPE"), (fused, "geometry is added after layer 2")):
        assert frozen_layers.collator(with_lora(model), 10**6).frozen is None and reason in capsys.readouterr().out
    frozen_layers.collator(with_lora(load(models["qwen35"])), 10**6)
    assert "cached vision features" in capsys.readouterr().out


@pytest.mark.slow
def test_the_scripts_train_the_same_with_and_without_the_cache(trainer, tmp_path, monkeypatch, capsys):
    name, flags = trainer
    flags |= dict(lora_layers="2-4", cache_dir=tmp_path / "cache") | ({"lora": True} if "fusion" in name else {})
    plain = script(name, out=tmp_path / "plain", no_frozen_cache=True, **flags)
    assert not (tmp_path / "cache").exists()
    calls = [counting(monkeypatch, *at) for at in ((SmolVlm, "encode"), (Encoder, "__call__"))]  # part of the key
    cold = script(name, out=tmp_path / "cold", **flags)
    assert "--cache-dir will need about" in capsys.readouterr().out
    assert calls[0]
    for counted in calls:
        counted.clear()
    warm = script(name, out=tmp_path / "warm", **flags)
    assert calls == [[], []]
    for path in sorted((tmp_path / "cache").rglob("*.safetensors")):  # a flipped bit in each; the header stays whole
        data = path.read_bytes()
        path.write_bytes(data[:-2] + bytes([data[-2] ^ 64]) + data[-1:])
    mended = script(name, out=tmp_path / "mended", **flags)
    assert "checksum is wrong" in capsys.readouterr().err and calls[0]
    script(name, out=tmp_path / "after", **flags)
    assert "checksum" not in capsys.readouterr().err
    assert [row["loss"] for row in log(cold)] == pytest.approx([row["loss"] for row in log(plain)], rel=1e-5)
    for run in (warm, mended):
        assert_close(tensors(run), tensors(cold), atol=0, rtol=0)


@pytest.mark.slow
def test_a_packed_step_of_a_script_equals_its_samples_one_by_one(trainer, data, tmp_path):
    name, flags = trainer
    few = subset(data, tmp_path / "few", 11)  # clips of 4, 4 and 3 questions
    flags |= dict(data=few, steps=1, save_every=1, batch_size=11, lora_dropout=0 if "probe" in flags else None)
    alone = script(name, out=tmp_path / "alone", no_frozen_cache=True, **flags)
    for size in (1, 2):
        packed = script(name, out=tmp_path / str(size), pack=True, micro_batch=size, **flags)
        assert_close(first_gradient(packed), first_gradient(alone), atol=1e-5, rtol=1e-3)
        for key in {"loss", "ratio", "grad_norm", "scenes_counted"} & log(alone)[0].keys():
            assert log(packed)[0][key] == pytest.approx(log(alone)[0][key], rel=1e-5)
        assert log(packed)[0]["tokens"] < log(alone)[0]["tokens"] / 2


def test_conversations_pack_only_where_pixels_and_the_text_ahead_of_them_agree(smolvlm, published, tmp_path):
    first, second = ({"image": f"hound/4410021/c01_000{i}.jpeg"} for i in (1, 2))
    records = [
        conversation("<image>Which?", "yes", **first), conversation("<image>Which?", "no", **first),
        conversation("<image>Is it red?", "no", "Blue?", "yes", **first), conversation("Look: <image>", "no", **first),
        conversation("<image>Which?", "no", **second), conversation("Which?", "no"), conversation("<image>", **first),
    ]  # fmt: skip
    source = f"{write_rows(tmp_path / 'rows.jsonl', records)},root={published}"
    flags = dict(model=smolvlm, geometry="none", data=source, steps=1, save_every=1, batch_size=7, workers=0)
    alone, packed = (script("train_fusion", out=tmp_path / str(pack), pack=pack, **flags) for pack in (False, True))
    assert_close(first_gradient(packed), first_gradient(alone), atol=1e-5, rtol=1e-3)
    assert 2 * 64 < log(alone)[0]["tokens"] - log(packed)[0]["tokens"] < 3 * 64
    assert list(log(packed)[0]["skipped"]) == ["rows.jsonl:7"]


def test_a_pack_stays_within_the_token_limit(models, data):
    alone = asked(load(models["smolvlm"]), data)[:4]
    limit = len(pack(alone, 10_000)[0].ids) - 1
    assert [sample.questions for sample in pack(alone, limit)] == [3, 1]


def test_a_pack_has_a_limit_so_that_a_step_holds_several_clips():
    table = [SimpleNamespace(id=str(i), clip=i // 32, length=100) for i in range(32 * 20)]
    plan = loader.Dealer(table, None, loader.Batching(20, 32, 1, True, 1000, seed=0, workers=0, pack_size=8))
    assert Counter(row.id for step in range(1, 21) for row in plan.drawn(step)) == Counter(row.id for row in table)
    for step in range(1, 21):
        drawn = plan.drawn(step)
        assert len({row.clip for row in drawn}) > 1
        assert [len(places) for (places,) in plan.deal(drawn, 0, 1)] == [8] * 4


def test_eight_ranks_are_busy_on_the_shapes_of_the_real_mix():
    """By the cost model, with padding counted as idle time."""
    rng = np.random.default_rng(0)
    counts = np.array([45_157, 14_966, 53_680, 71_226, 26_763])
    lengths = 200 * rng.choice([1, 2, 3, 8, 32], 6400, p=counts / counts.sum()) + rng.integers(20, 200, 6400)
    table = [SimpleNamespace(id=str(i), clip=i, length=int(length)) for i, length in enumerate(lengths)]
    plan = loader.Dealer(table, None, loader.Batching(100, 64, None, False, 12_800, seed=0, workers=0, budget=6600))

    work = waited = 0
    for step in range(1, 101):
        lengths = [row.length for row in plan.drawn(step)]
        work += sum(map(dealing.cost, lengths))
        for seats in dealing.deal(lengths, 8, plan.batching.room):
            padded = [(len(seat), max(lengths[index] for index in seat)) for seat in seats if seat]
            assert all(count * length <= 6600 for count, length in padded)
            waited += 8 * max(count * dealing.cost(length) for count, length in padded)
    assert work / waited > 0.89


@pytest.mark.parametrize("pack", [False, True])
def test_dealing_evens_out_lengths_and_keeps_each_step_whole(pack):
    table = [SimpleNamespace(id=str(i), clip=i // 3, length=(i // 3 * 37) % 101) for i in range(96)]
    for world, micro_batch in ((1, 1), (4, 1), (2, 3), (8, 2)):
        plan = loader.Dealer(table, None, loader.Batching(8, 24, micro_batch, pack, 1000, seed=0, workers=0))
        assert Counter(row.id for step in range(5, 9) for row in plan.drawn(step)) == Counter(row.id for row in table)
        drawn = plan.drawn(2)
        assert len({row.clip for row in drawn}) == 8 or not pack
        dealt = [plan.deal(drawn, rank, world) for rank in range(world)]
        turns = [[i for micro in turn for places in micro for i in places] for turn in zip(*dealt, strict=True)]
        assert sorted(i for turn in turns for i in turn) == list(range(24))
        assert max(len(micro) for mine in dealt for micro in mine) <= micro_batch
        lengths = [length for turn in turns for length in sorted((drawn[i].length for i in turn), reverse=True)]
        assert lengths == sorted(lengths, reverse=True)


def test_geometry_layers_are_shared_between_ablations(smolvlm, vggt, dinov2, tmp_path, monkeypatch):
    calls = counting(monkeypatch, Encoder, "__call__")

    def encoded(geometry, pairs, **options):
        calls.clear()
        model = fuse(load(smolvlm, cache_dir=tmp_path), geometry, pairs)
        model.collate([example(model, **options)])
        return [layer for call in calls for layer in call[3]]

    assert encoded(vggt, [(1, 0), (3, 1)]) == [1, 3] and encoded(vggt, [(3, -1), (2, 1), (3, 2)]) == [2]
    assert encoded(vggt, [(1, 0)], frames=1) == encoded(vggt, [(1, 0)], seed=1) == encoded(dinov2, [(1, 0)]) == [1]


def on_disk(folder):
    return {path.stem: path.stat().st_size for path in folder.glob("topofuse-cache/*/*.safetensors")}


def test_the_store_keeps_to_its_limit_and_evicts_only_what_this_run_has_not_used(tmp_path, capsys):
    (tmp_path / "mine.safetensors").write_bytes(bytes(10**5))
    entry, limit = {"x": torch.ones(2500)}, 45_000
    earlier = TensorCache(tmp_path, limit / GIB, 0)
    for key in "abcde":
        earlier.put("kind", key, entry)
    assert set(on_disk(tmp_path)) == set("abcd") and "reached --cache-size" in capsys.readouterr().err
    for path in tmp_path.glob("*/*/*.safetensors"):
        os.utime(path, (0, 0))
    later = TensorCache(tmp_path, limit / GIB, 0)
    assert later.get("kind", "a", CPU) and not later.get("kind", "e", CPU)
    for key in "fghij":
        later.put("kind", key, entry)
    assert set(on_disk(tmp_path)) == set("afgh") and (tmp_path / "mine.safetensors").exists()


def test_runs_that_share_a_store_see_whole_entries_and_keep_to_its_limit_together(tmp_path):
    def work(store):
        for index in range(60):
            entry = store.get("kind", str(index), CPU) or store.put("kind", str(index), {"x": torch.ones(2500) * index})
            assert entry["x"].tolist() == [index] * 2500

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [TensorCache(tmp_path, 300_000 / GIB, 0) for _ in range(4)]))
    assert 200_000 < sum(on_disk(tmp_path).values()) <= 300_000


def test_questions_behind_a_prefix_share_its_keys_and_values(vlm):
    model = load(vlm)
    shown = example(model, answer=None)
    prompts = [ask_again(model.backbone, shown, f"Is the {color} cube near?") for color in ("red", "blue", "cyan") * 3]
    sizes = []

    def watch(_, inputs, options, output):
        cache = options.get("cache", options.get("past_key_values"))
        sizes.append(cache.layers[3].keys.shape)

    with model.decoder.layers[3].register_forward_hook(watch, with_kwargs=True):
        replies = decoding.generate_shared(model, prompts, 3, batch_size=5)
    assert replies == [decoding.generate(model, [prompt], 3)[0] for prompt in prompts]
    most = shown.cut + 5 * (max(len(prompt.ids) for prompt in prompts) - shown.cut + 2)
    assert all(size[0] == 1 and size[2] <= most for size in sizes)


@pytest.mark.parametrize("lengths", [(1, 2, 3, 4, 5, 9, 70), (6, 6, 6)])
def test_qwen35_answers_questions_of_any_lengths_in_one_batch_with_the_logits_of_each_alone(models, lengths):
    model = with_lora(load(models["qwen35"]), first=0).eval()
    calls = never_stopping(model)
    prompts = [with_question(example(model, answer=None), length) for length in lengths]
    decoding.generate_shared(model, prompts, 3)
    together = torch.stack(calls, 1)  # (questions, tokens, V), which needs a single batch
    for prompt, found in zip(prompts, together, strict=True):
        calls.clear()
        decoding.generate(model, [prompt], 3)
        assert_close(found, torch.cat(calls), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("clips_as", ["images", "video"])
def test_qwen25s_windows_are_batched_by_size_and_give_the_stock_features(models, monkeypatch, clips_as):
    model = load(models["qwen25"], "area:100000-200000", clips_as=clips_as)
    calls = counting(monkeypatch, F, "scaled_dot_product_attention")
    for size in ((420, 308), (308, 420)):  # windows are cut short at two edges
        sample = example(model, frames=4, size=size)
        calls.clear()
        ours = model.backbone.encode(model.stock, sample.frames, sample.layout)
        assert len(calls) <= 4 * len(model.stock.model.visual.blocks)
    batched = len(calls)
    restore_stock_layers(model)
    assert_close(ours, model.backbone.encode(model.stock, sample.frames, sample.layout), atol=1e-4, rtol=1e-4)
    assert len(calls) > 5 * batched


@pytest.mark.parametrize("count, length, sizes", [(18, 60, [18]), (40, 20, [20, 20]), (18, 300, [6, 6, 6])])
def test_a_clips_questions_share_one_batch_until_it_is_too_large(count, length, sizes):
    samples = [SimpleNamespace(ids=range(5000 + length), cut=5000)] * count
    assert [len(batch) for batch in decoding.question_batches(samples)] == sizes
    assert max(map(len, decoding.question_batches(samples, 4))) == 4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize(
    "shape, bias, trains", [((2, 7), True, True), ((1,), False, True), ((3, 5), True, False), ((0,), True, True)]
)
def test_onednn_gives_a_linear_layers_float64_output_and_gradients(monkeypatch, shape, bias, trains):
    monkeypatch.setattr(amd, "is_faster", lambda: True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300, bias).requires_grad_(trains)
    exact = copy.deepcopy(layer).double()
    amd.speed_up(layer)
    assert "forward" in vars(layer)

    inputs = torch.randn(*shape, 512)[..., ::2].requires_grad_()
    found = []
    for module in (layer, exact):
        output = module(inputs.to(module.weight.dtype))
        wanted = [inputs, *(module.parameters() if trains else [])]
        found.append([output, *torch.autograd.grad(output.sin().sum(), wanted)])
    assert_close(*found, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masking", ["causal", "none", "boolean", "additive"])
@pytest.mark.parametrize("key_heads", [2, 6])
def test_attention_as_plain_products_gives_sdpas_output_and_gradients(masking, key_heads):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, heads, 7, 8, dtype=torch.float64, requires_grad=True) for heads in (6, key_heads, key_heads)
    ]
    allowed = (torch.rand(2, 1, 7, 7) < 0.5) | torch.eye(7, dtype=torch.bool)
    mask = {"boolean": allowed, "additive": allowed.double().log()}.get(masking)
    module = torch.nn.Module()
    module.is_causal = masking != "none"

    ours, _ = amd.attend(module, *inputs, mask, scaling=0.3)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *inputs, mask, is_causal=masking == "causal", scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    assert_close(*([output, *torch.autograd.grad(output.sin().sum(), inputs)] for output in (ours, exact)))


@torch.no_grad()
def test_in_bfloat16_on_amd_a_smolvlm_attends_by_plain_products(smolvlm, data, monkeypatch):
    monkeypatch.setattr(amd, "is_faster", lambda: True)
    model = load(smolvlm)
    samples = asked(model, data)
    batch = model.collate([*pack(samples[:4], 10**4), samples[4]])
    usual, _ = model(batch)
    assert model.decoder.config._attn_implementation == "sdpa"

    halved = checkpoint.load_stock(model.spec.weights, model.device, "bfloat16")
    assert {part._attn_implementation for part in (halved.config.text_config, halved.config.vision_config)} == {
        "products"
    }
    halved.config.model_type = "qwen2_5_vl"
    assert not amd.speed_up_attention(halved)

    model.stock.set_attn_implementation("products")
    assert_close(model(batch)[0], usual, atol=1e-4, rtol=1e-4)
