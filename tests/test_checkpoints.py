"""Model folders as other tools leave them: adapters, older layouts, missing files, moves, and failed downloads."""

import http.server
import json
import shutil
import threading

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import tiny
from bench.baselines import stock_inputs
from helpers import example, fuse, load, logits, noise, save, script
from topofuse.common.errors import UserError
from topofuse.model import checkpoint


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(path, change):
    save_file(change(load_file(path)), path)


@torch.no_grad()
def stock_logits(stock, backbone):
    return stock.eval()(**stock_inputs(backbone, noise(1), "Where?")).logits[0, -1]


def our_logits(model):
    return logits(model, example(model, 1, "Where?"))[0]


# --- Another trainer's adapter ---

ADAPTERS = {
    "suffixes": dict(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    "the tower too": dict(target_modules="all-linear", use_rslora=True),
    "DoRA and a whole head": dict(target_modules=["o_proj"], use_dora=True, modules_to_save=["lm_head", "merger"]),
    "all but a whole projector": dict(target_modules="all-linear", modules_to_save=["visual.merger"]),
    "a tied head": dict(target_modules=["lm_head", "up_proj"]),
    "tied embeddings": dict(target_modules=["embed_tokens"]),
}


def foreign_adapter(base, folder, **settings):
    torch.manual_seed(0)
    stock = hf.AutoModelForImageTextToText.from_pretrained(base)
    theirs = peft.get_peft_model(stock, peft.LoraConfig(r=2, lora_alpha=8, **settings))
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.slow
def test_a_foreign_adapter_gives_pefts_logits_and_trains_further(models, data, tmp_path, kind):
    base = models["qwen35" if "tied" in kind else "qwen25"]
    theirs = foreign_adapter(base, tmp_path / "adapter", **ADAPTERS[kind])
    model = load(tmp_path / "adapter", clips_as="images")
    expected = stock_logits(theirs, model.backbone)
    torch.testing.assert_close(our_logits(model), expected, atol=2e-4, rtol=1e-4)
    assert (expected - our_logits(load(base, clips_as="images"))).abs().max() > 0.1

    flags = dict(data=data, no_basis=True, lora_layers="3-4", threshold=0.02, steps=1, lr=0, eval_every=0, workers=0)
    run = script("train_dirichlet", model=tmp_path / "adapter", merge=True, out=tmp_path / "run", **flags)
    shutil.rmtree(tmp_path / "adapter")
    assert not (run / "final/heads.safetensors").exists()
    for folder in (run, run / "merged"):
        torch.testing.assert_close(our_logits(load(folder, clips_as="images")), expected, atol=5e-4, rtol=1e-3)


def test_a_foreign_adapter_is_read_strictly_and_under_transformers_4_s_names(models, tmp_path):
    foreign_adapter(models["qwen25"], tmp_path, target_modules=["q_proj"], modules_to_save=["lm_head"])
    path = tmp_path / "adapter_model.safetensors"
    whole = load_file(path)
    expected = our_logits(load(tmp_path))
    save_file({key.replace(".language_model.", "."): value for key, value in whole.items()}, path)
    assert torch.equal(our_logits(load(tmp_path)), expected)

    for tensors, message in (
        ({k: v for k, v in whole.items() if "layers.2." not in k}, r"missing tensors .*layers\.2\."),
        ({k: v for k, v in whole.items() if "lm_head" not in k}, "missing tensors lm_head"),
        (whole | {"base_model.model.value_head.weight": torch.ones(1)}, "unexpected tensors value_head"),
    ):
        save_file(tensors, path)
        with pytest.raises(UserError, match=message):
            load(tmp_path)
    edit_json(tmp_path / "adapter_config.json", trainable_token_indices=[3])
    with pytest.raises(UserError, match="uses trainable_token_indices"):
        load(tmp_path)
    edit_json(tmp_path / "adapter_config.json", peft_type="PROMPT_TUNING")
    with pytest.raises(UserError, match="only LoRA is read"):
        load(tmp_path)


@pytest.mark.parametrize("targets", [r"^model\..*\.up_proj$", [f"model.layers.{i}.mlp.up_proj" for i in range(6)]])
def test_patterns_of_transformers_4_s_names_mean_what_they_meant(models, tmp_path, targets):
    pattern = "model.language_model.layers.1.mlp.up_proj"
    settings = dict(target_modules=r".*language_model.*\.up_proj", alpha_pattern={pattern: 40})
    theirs = foreign_adapter(models["qwen25"], tmp_path, **settings)
    older = {pattern.replace(".language_model", ""): 40}
    edit_json(tmp_path / "adapter_config.json", target_modules=targets, alpha_pattern=older)
    settings_file = tmp_path / "adapter_config.json"
    settings_file.write_text(settings_file.read_text(), encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    rewrite(tmp_path / "adapter_model.safetensors", lambda t: {k.replace(".language_model", ""): t[k] for k in t})
    model = load(tmp_path, clips_as="images")
    torch.testing.assert_close(our_logits(model), stock_logits(theirs, model.backbone), atol=2e-4, rtol=1e-4)


# --- Weights that have moved ---


def test_a_variable_says_where_moved_weights_are(smolvlm, dinov2, tmp_path, monkeypatch):
    base, encoder = (shutil.copytree(folder, tmp_path / "old" / folder.name) for folder in (smolvlm, dinov2))
    model = fuse(load(base), encoder)
    save(model, tmp_path / "run")
    foreign_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    shutil.rmtree(tmp_path / "old")
    for name in ("run", "adapter"):
        with pytest.raises(UserError, match="set TOPOFUSE_WEIGHTS"):
            load(tmp_path / name)

    monkeypatch.setenv("TOPOFUSE_WEIGHTS", f"{tiny.save_vlm('smolvlm', tmp_path / 'other', seed=1)}:{dinov2}")
    with pytest.raises(UserError, match="gone or changed"):
        load(tmp_path / "run")
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", str(tmp_path / "other"))
    with pytest.raises(UserError, match="must still be called 'smolvlm'"):
        load(tmp_path / "adapter")
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", f"{dinov2}:{smolvlm}")
    assert torch.equal(logits(load(tmp_path / "run")), logits(model))
    assert load(tmp_path / "adapter").spec.weights.folder == smolvlm


# --- Stock folders ---


def test_qwen35_as_transformers_5_4_saved_it(models, tmp_path):
    def misnested(key):
        key = key.replace("model.language_model.", "model.language_model.language_model.language_model.")
        return key.replace("model.visual.", "model.language_model.visual.")

    folder = shutil.copytree(models["qwen35"], tmp_path / "model")
    rewrite(folder / "model.safetensors", lambda tensors: {misnested(key): value for key, value in tensors.items()})
    assert torch.equal(logits(load(folder)), logits(load(models["qwen35"])))
    rewrite(folder / "model.safetensors", lambda tensors: {k: v for k, v in tensors.items() if "A_log" not in k})
    with pytest.raises(UserError, match=r"missing tensors .*A_log"):
        load(folder)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes"])
def test_a_quantized_checkpoint_gets_one_line(smolvlm, tmp_path, method):
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(UserError, match=rf"is quantized \({method}\).*use its unquantized checkpoint$"):
        load(folder)


def test_a_temperature_beside_greedy_decoding_is_saved(smolvlm, tmp_path):
    base = shutil.copytree(smolvlm, tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.1, "top_k": 1}')
    adapted, whole = load(base), load(base)
    adapted.add_lora([3], 2, 2, 0.0)
    whole.unfreeze_decoder()
    folders = [save(adapted, tmp_path / "adapted"), save(whole, tmp_path / "whole"), tmp_path / "merged"]
    checkpoint.save_merged(adapted, tmp_path / "merged")
    for folder in folders:
        settings = hf.GenerationConfig.from_pretrained(folder)
        assert (settings.do_sample, settings.temperature) == (False, 0.1) and settings.eos_token_id


# --- Downloads, from a hub of our own on this machine ---


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if "dropping" in self.path:  # It promises more than it sends.
            self.send_response(200)
            self.send_header("Content-Length", "1000")
        else:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.parametrize(
    "name, message",
    [
        ("gated", "is gated: accept its terms.*hf auth login"),
        ("private", "hf auth login"),
        ("dropping", "run it again"),
    ],
)
def test_a_failed_download_gets_one_line_that_says_what_to_do(tmp_path, monkeypatch, name, message):
    download = huggingface_hub.snapshot_download
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ours = dict(endpoint=f"http://127.0.0.1:{server.server_port}", cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k | ours))
        with pytest.raises(UserError, match=message) as caught:
            checkpoint.find(f"someone/{name}")
        server.shutdown()
    assert "\n" not in str(caught.value)
