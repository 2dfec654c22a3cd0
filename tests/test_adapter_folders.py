"""What other trainers leave beside an adapter. The folders are written by plain peft and transformers."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from helpers import load, save
from test_checkpoints import edit_json, foreign_adapter, our_logits, rewrite, stock_logits
from topofuse.common.errors import UserError
from topofuse.model import checkpoint
from topofuse.model.spec import Preprocessing


@pytest.fixture(scope="module")
def saved(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    foreign_adapter(models["qwen25"], folder, target_modules=["q_proj", "v_proj"])
    hf.AutoProcessor.from_pretrained(models["qwen25"]).save_pretrained(folder)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def test_weights_beside_an_adapter_are_refused_by_name_unless_there_are_none(adapter):
    torch.save({}, adapter / "non_lora_state_dict.bin")
    torch.save({"state": torch.ones(3)}, adapter / "optimizer.pt")
    spec = checkpoint.find(adapter)
    assert spec.adapters == [adapter] and spec.backbone.resize.rule == "native"

    torch.save({"visual.merger.ln_q.weight": torch.ones(3)}, adapter / "non_lora_state_dict.bin")
    save_file({"weight": torch.ones(3)}, adapter / "projector.safetensors")
    with pytest.raises(UserError, match=r"in non_lora_state_dict\.bin, projector\.safetensors, which are not read"):
        checkpoint.find(adapter)


def test_so_are_those_on_the_hub_which_are_never_downloaded(adapter, monkeypatch):
    sizes = {"training_args.bin": 9000, "empty.bin": 1200, "non_lora_trainables.bin": 10**7}
    listed = [SimpleNamespace(filename=name, file_size=size) for name, size in sizes.items()]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **k: listed if k.get("dry_run") else adapter)
    with pytest.raises(UserError, match=r"in non_lora_trainables\.bin, which"):
        checkpoint.find("someone/adapter")


def test_the_adapters_pixel_limits_apply_and_are_handed_on(adapter, tmp_path):
    processor = hf.AutoProcessor.from_pretrained(adapter)
    processor.image_processor.size = {"shortest_edge": 3136, "longest_edge": 12544}
    processor.save_pretrained(adapter)
    model = load(adapter)
    assert model.backbone.resize.rule == "area:3136-12544"
    assert checkpoint.find(save(model, tmp_path / "run")).backbone.resize.rule == "area:3136-12544"
    assert checkpoint.find(adapter, Preprocessing("fit:112")).backbone.resize.rule == "fit:112"


def test_a_base_that_cannot_be_rebuilt_and_a_resized_vocabulary_are_named(adapter):
    table = "base_model.model.model.language_model.embed_tokens.weight"
    rewrite(adapter / "adapter_model.safetensors", lambda tensors: tensors | {table: torch.ones(999, 32)})
    with pytest.raises(UserError, match=r"resized the vocabulary from \d+ to 999 tokens\. Merge"):
        checkpoint.find(adapter)
    edit_json(adapter / "adapter_config.json", init_lora_weights="pissa_niter_4")
    with pytest.raises(UserError, match=r"began as pissa_niter_4.*cannot be rebuilt"):
        checkpoint.find(adapter)


def test_an_adapter_for_a_quantized_base_opens_on_the_unquantized_one(models, adapter, tmp_path, monkeypatch):
    quantized = shutil.copytree(models["qwen25"], tmp_path / "qwen25-unsloth-bnb-4bit")
    edit_json(quantized / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(quantized))
    with pytest.raises(UserError, match="set TOPOFUSE_WEIGHTS to a folder of that, called 'qwen25'"):
        checkpoint.find(adapter)
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", str(models["qwen25"]))
    assert checkpoint.find(adapter).weights.folder == models["qwen25"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen25", "smolvlm", "onevision"])
@pytest.mark.parametrize("merged", [True, False])
def test_a_whole_model_beside_its_adapter_gets_the_update_once(models, tmp_path, family, merged):
    folder = tmp_path / "both"
    theirs = foreign_adapter(models[family], folder, target_modules=["q_proj", "v_proj"])
    backbone = checkpoint.find(models[family]).backbone
    expected = our_logits(load(folder, clips_as="images"))
    if family == "qwen25":
        torch.testing.assert_close(expected, stock_logits(theirs, backbone), atol=2e-4, rtol=1e-4)
    (theirs.merge_and_unload() if merged else theirs.unload()).save_pretrained(folder)
    backbone.processor.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/base")

    model = load(folder, clips_as="images")
    for opened in (model, load(save(model, tmp_path / "run"))):
        torch.testing.assert_close(our_logits(opened), expected, atol=5e-4, rtol=1e-3)
    if merged:
        edit_json(folder / "adapter_config.json", lora_alpha=16)  # The weights now hold half of the update.
        with pytest.raises(UserError, match="unclear whether that is merged in"):
            checkpoint.find(folder)


def test_an_update_with_its_own_alpha_is_seen_to_be_merged(models, tmp_path):
    folder = tmp_path / "both"
    theirs = foreign_adapter(models["smolvlm"], folder, target_modules=["q_proj"])
    theirs.merge_and_unload().save_pretrained(folder)
    hf.AutoProcessor.from_pretrained(models["smolvlm"]).save_pretrained(folder)
    alpha = theirs.peft_config["default"].lora_alpha
    edit_json(folder / "adapter_config.json", lora_alpha=8 * alpha, alpha_pattern={"q_proj": alpha})
    assert checkpoint.find(folder).adapters == []
