"""The dry run's estimate of memory, against the allocator's peak on a CPU and at the papers' sizes."""

import json
import weakref

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from bench import memory as measuring
from bench import random_models
from bench.random_models import small_qwen35
from helpers import conversation, example, fuse, load, script, write_rows
from topofuse.common.errors import UserError
from topofuse.model.recomputing import Recomputing
from topofuse.training import memory


def estimate(out):
    return json.loads((out / "dry-run/report.json").read_text())["memory"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, checkpointing",
    [("train_dirichlet", "no_activation_checkpointing"), ("train_fusion", "activation_checkpointing")],
)
def test_the_estimate_is_within_15_percent_of_the_measured_peak(data, tmp_path, name, checkpointing):
    flags = dict(model=small_qwen35(tmp_path / "model"), data=data, dtype="float32", batch_size=2)
    own = dict(geometry="none", resize="native")
    if name == "train_dirichlet":
        own = dict(no_basis=True, lora_layers="2-7", threshold=0.02, eval_every=0, resize="area:200704-200704")
    estimated, measured = measuring.compare(name, tmp_path / "run", **flags | own | {checkpointing: True})
    assert estimated == pytest.approx(measured, rel=0.15)


def test_every_family_is_traced_without_its_weights(vlm, dinov2, data, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in vlm.iterdir():
        if path.suffix != ".safetensors":
            (folder / path.name).symlink_to(path)
    flags = dict(model=folder, data=data, dry_run=True, workers=0, resize="native", pack=True)
    fused = estimate(script("train_fusion", geometry=dinov2, out=tmp_path / "a", **flags))
    shaping = dict(no_basis=True, lora_layers="2-4", threshold=0.02, out=tmp_path / "b")
    shaped = estimate(script("train_dirichlet", **shaping | flags))
    weights = 2 * sum(parameter.numel() for parameter in load(vlm).parameters()) / 1e9
    assert fused["tensors_gb"] > shaped["tensors_gb"] > weights and fused["setup"]["dtype"] == "bfloat16"
    assert [path.name for path in (tmp_path / "b").iterdir()] == ["dry-run"]


@pytest.mark.slow
def test_the_flags_that_it_proposes_do_fit(smolvlm, data, tmp_path, monkeypatch, capsys):
    flags = dict(model=smolvlm, data=data, geometry="none", dry_run=True, workers=0, batch_size=4, out=tmp_path)
    card = estimate(script("train_fusion", **flags))["tensors_gb"] + (memory.RUNTIME + memory.MEMORY_BYTES) / 1e9
    monkeypatch.setattr(memory, "CARDS", (card + 1e-6, 1))
    wasteful = estimate(script("train_fusion", micro_batch=4, no_activation_checkpointing=True, **flags))
    assert [entry["flags"] for entry in wasteful["alternatives"]] == [
        "--micro-batch 1, --activation-checkpointing",
        None,
    ]
    assert "Estimated peak memory" in capsys.readouterr().out
    with pytest.raises(UserError, match="--ranks 3 does not divide"):
        script("train_fusion", ranks=3, **flags)


def test_with_checkpointing_a_fused_layer_keeps_only_its_input(models, vggt):
    model = fuse(load(models["qwen35"]), vggt)
    model.unfreeze_decoder()
    model.start_training(True)
    ran = []
    for index, layer in enumerate(model.decoder.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, index=index: ran.append(index))
    model(model.collate([example(model)]))[0].sum().backward()
    assert ran == [*range(tiny.LAYERS), *reversed(range(tiny.LAYERS))]
    assert all(parameter.grad is not None for parameter in model.fusion.parameters())


class CountedMemory(TorchDispatchMode):
    """The bytes of the live tensors that were made inside it, as a GPU's allocator would count them."""

    def __init__(self):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()
        self.limit = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        result = function(*args, **kwargs or {})
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            if id(leaf.untyped_storage()) not in given:
                self.sizes[leaf.untyped_storage()] = leaf.untyped_storage().nbytes()
        self.peak = max(self.peak, self.used())
        return result

    def used(self):
        return sum(self.sizes.values())

    def capacity(self):
        return self.limit


def test_only_the_rows_that_lack_room_are_recomputed_and_the_gradient_stays():
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)) for _ in range(12)]
    network = torch.nn.Sequential(*layers)
    inputs = torch.randn(1, 1000, 8)

    def gradient(tokens):
        return torch.autograd.grad(network(inputs[:, :tokens]).square().sum(), layers[0][0].weight)[0]

    expected = {tokens: gradient(tokens) for tokens in (50, 500, 1000)}
    counted = CountedMemory()
    counted.limit = 5 * 1000 * 2 * 256 * 4  # five layers' activations of the longest row
    recomputing = Recomputing(counted)
    recomputing.wrap(layers)
    calls = []
    for layer in layers:
        layer[0].register_forward_hook(lambda *_: calls.append(1))

    recomputed = []
    for tokens in (50, 1000, 1000, 500, 50):
        calls.clear()
        with counted:
            torch.testing.assert_close(gradient(tokens), expected[tokens])
        recomputed.append(len(calls) - len(layers))
    assert recomputed[:3] == [12, 12, 12] and 0 < recomputed[3] < 12 and recomputed[4] == 0
    assert counted.peak < counted.limit

    recomputing.logits = counted.limit // 16  # a short row with a long answer
    calls.clear()
    gradient(50)
    assert len(calls) == 2 * len(layers)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("flags, card", [(dict(lora=True), 80), (dict(ranks=8), 40)], ids=str)
def test_qwen35_4b_with_vggt_fits_its_card_at_max_tokens(tmp_path, monkeypatch, flags, card):
    monkeypatch.setattr(memory, "CARDS", ())
    random_models.full_config("qwen35").save_pretrained(tmp_path / "model")
    tiny.qwen35()[1].save_pretrained(tmp_path / "model")
    Image.new("RGB", (518, 518)).save(tmp_path / "a.png")
    data = write_rows(
        tmp_path / "long.jsonl", [conversation("<image>" * 49 + "How?", "So. " * 20, images=["a.png"] * 49)]
    )
    found = estimate(script("train_fusion", model=tmp_path / "model", data=data, dry_run=True, out=tmp_path, **flags))
    assert 12_700 < found["tokens"] <= 12_800 and 11.2 < found["peak_gb"] < card  # the weights alone are 11.2
