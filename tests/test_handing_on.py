"""A trained model outside our scripts: its card and permissions, on a hub, and merged for plain transformers."""

import base64
import hashlib
import http.server
import json
import os
import re
import runpy
import sys
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf

from helpers import ROOT, conversation, example, fuse, load, logits, noise, save, script, write_rows
from topofuse.backbones.qwen import PRETRAINED_SIZE
from topofuse.common import files
from topofuse.model import checkpoint
from topofuse.reports import model_card


@pytest.fixture(scope="module")
def short(smolvlm, tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    noise(1)[0].save(root / "a.png")
    data = write_rows(root / "my_<b>.jsonl", [conversation("Where?", "left", image="a.png")])
    return dict(model=smolvlm, data=data, steps=1, batch_size=1, lr=1e-2, warmup=0, workers=0)


@pytest.fixture(scope="module")
def fused(short, dinov2, tmp_path_factory):
    """Two runs, one on top of the other, under different umasks."""
    root = tmp_path_factory.mktemp("fused")
    usual = os.umask(0o077)
    try:
        first = script("train_fusion", geometry="none", lora=True, out=root / "first", **short)
        os.umask(0o027)
        flags = short | dict(model=first, geometry=dinov2, merger_width=8, lora=True)
        return script("train_fusion", out=root / "second", **flags) / "final"
    finally:
        os.umask(usual)


def test_every_file_follows_the_umask(fused):
    modes = {path.name: path.stat().st_mode & 0o777 for path in fused.rglob("*") if path.is_file()}
    assert set(modes.values()) == {0o640} and {"fusion.safetensors", "adapter_model.safetensors"} <= modes.keys()
    assert (fused / "inherited/adapter-0/adapter_model.safetensors").stat().st_mode & 0o777 == 0o640
    assert (fused.parent.parent / "first/final/adapter_model.safetensors").stat().st_mode & 0o777 == 0o600


def test_the_card_says_first_that_it_is_fused_and_tells_no_path(fused, short, dinov2):
    card = huggingface_hub.ModelCard.load(fused / "README.md")
    assert card.text.strip().startswith("> **This is a fused model.**") and "topofuse" in card.data.tags
    for told in ("| base model | smolvlm@", dinov2.name, r"my\_\<b\>.jsonl", "| --lr | 0.01 |", "topofuse.load("):
        assert told in card.text
    assert "earlier tuning" in card.text and "private" not in card.text and str(dinov2.parent) not in card.text


class Hub(http.server.BaseHTTPRequestHandler):
    """Takes one commit of small files, and serves it."""

    COMMIT = "c" * 40

    def log_message(self, *_):
        pass

    def send(self, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send({"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            sent = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            self.server.files = {file["path"]: base64.b64decode(file["content"]) for file in sent}
        self.send({"commitUrl": f"{self.server.url}/me/fused/commit/{self.COMMIT}", "commitOid": self.COMMIT})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        files = self.server.files
        if "/resolve/" in path:
            content = files[path.split("/", 5)[5]]
            return self.send(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"')
        if "/tree/" in path:
            listed = [
                dict(path=name, size=len(data), oid=hashlib.sha1(data).hexdigest()) for name, data in files.items()
            ]
            return self.send([entry | {"type": "file"} for entry in listed])
        self.send({"id": "me/fused", "sha": self.COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET


def test_it_opens_by_hub_id_after_an_upload(fused, smolvlm, dinov2, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", f"{smolvlm}:{dinov2}")
    download = huggingface_hub.snapshot_download
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        huggingface_hub.HfApi(server.url, token="hf_ours").upload_folder(repo_id="me/fused", folder_path=fused)
        ours = dict(endpoint=server.url, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k | ours))
        model = load("me/fused")
        server.shutdown()
    assert "README.md" in server.files and model.fusion and tmp_path in model.spec.fusion_file.parents
    assert torch.equal(logits(model), logits(load(fused)))


# --- Plain transformers and peft ---


def tune(model, how, size=0.2):
    """As if a run had trained an adapter or the whole decoder."""
    torch.manual_seed(len(model.adapters.loaded))
    if how == "adapter":
        model.add_lora([3], 2, 2, 0.0)
    else:
        model.unfreeze_decoder()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    "earlier, how",
    [
        ("fusion", "decoder"),
        ("adapter", "adapter"),
        pytest.param("fusion", "adapter", marks=pytest.mark.slow),
        pytest.param("decoder", "adapter", marks=pytest.mark.slow),
    ],
)
def test_plain_loaders_refuse_a_mere_part(smolvlm, dinov2, tmp_path, monkeypatch, earlier, how):
    if earlier == "fusion":
        model = fuse(load(smolvlm), dinov2)
    else:
        model = load(save(tune(load(smolvlm), earlier), tmp_path / "earlier"))
    final = save(tune(model, how), tmp_path / "run")
    assert torch.equal(logits(load(final)), logits(model))

    stock = hf.AutoModelForImageTextToText.from_pretrained(smolvlm)
    for opening in [
        hf.AutoModelForImageTextToText.from_pretrained,
        type(stock).from_pretrained,
        peft.AutoPeftModel.from_pretrained,
        stock.load_adapter,
        lambda folder: peft.PeftModel.from_pretrained(stock, folder),
    ]:
        with pytest.raises((OSError, ValueError)):
            opening(str(final))
    monkeypatch.setattr(sys, "argv", ["halve_adapter.py", str(final), str(tmp_path / "half")])
    with pytest.raises(SystemExit, match="is not one LoRA on a stock model"):
        runpy.run_path(ROOT / "recipes/halve_adapter.py")


@pytest.mark.parametrize("how", ["adapter", "decoder", "merged"])
@torch.no_grad()
def test_a_cards_code_gives_the_tuned_model_and_stops_at_the_end_of_a_turn(models, tmp_path, how):
    model = tune(load(models["qwen35"], "area:4096-9216", clips_as="images"), how.replace("merged", "adapter"), 0.05)
    end_of_turn = model.backbone.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert model.stock.generation_config.eos_token_id != end_of_turn  # as in the published model
    expected = logits(model, example(model, 1, "Where?", size=(640, 400)))[0]
    if how == "merged":
        card, folder = model_card.of_merged(model, []), tmp_path / "merged"
        checkpoint.save_merged(model, folder)
    else:
        card, folder = model_card.of_run(model, {}), save(model, tmp_path / "run")

    (code,) = [block for block in re.findall(r"(?s)```python(.*?)```", card) if "transformers" in block]
    made = {}
    exec(code.replace("THIS_FOLDER_OR_ITS_HUB_ID", str(folder)).replace("THE_BASE_MODEL", str(models["qwen35"])), made)
    inputs = stock_inputs(made["processor"], model.backbone, *noise(1, (640, 400)))
    torch.testing.assert_close(made["model"](**inputs).logits[0, -1], expected, atol=2e-4, rtol=1e-4)
    reply = made["model"].generate(**inputs, max_new_tokens=5, sequence_bias=[[[end_of_turn], 1e4]])
    assert reply.shape[1] == inputs["input_ids"].shape[1] + 1


@pytest.mark.slow
def test_a_bare_adapter_knows_its_local_base_by_its_digest(smolvlm, tmp_path, monkeypatch):
    model = tune(load(smolvlm), "adapter")
    final = save(model, tmp_path / "run")
    (final / "topofuse.json").unlink()
    bare = final.rename(tmp_path / "bare")
    monkeypatch.chdir(smolvlm.parent)  # where the base's bare name would be taken for a path
    with pytest.raises(OSError, match="smolvlm@"):
        hf.AutoModelForImageTextToText.from_pretrained(bare)
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", str(smolvlm))
    assert torch.equal(logits(load(bare)), logits(model))


def test_a_card_counts_the_rows_and_lists_loras_flags_only_for_an_adapter(smolvlm):
    flags = {"lora_rank": 8, "lora_layers": [3], "lr": 0.1}
    counts = {"mine.jsonl": {"rows": 10, "skipped": 1, "left out": 2}}
    whole = model_card.of_run(tune(load(smolvlm), "decoder"), flags, counts)
    assert "--lora" not in whole and "--lr" in whole and "| mine.jsonl | 10 | 1 | 2 |" in whole
    assert "| --lora-rank | 8 |" in model_card.of_run(tune(load(smolvlm), "adapter"), flags)


# --- --merge ---


@pytest.mark.parametrize(
    "sizes, dtype",
    [
        ([0.3], torch.bfloat16),
        ([1e-4], torch.float32),
        pytest.param([0.3, 1e-4], torch.float32, marks=pytest.mark.slow),
    ],
)
def test_a_merged_model_is_float32_where_bf16_would_lose_an_update(smolvlm, tmp_path, sizes, dtype):
    folder = smolvlm
    for size in sizes:
        folder = save(tune(load(folder, dtype="bfloat16"), "adapter", size), tmp_path / str(size))
    model = load(folder, dtype="bfloat16")
    name = f"{model.backbone.decoder_path}.layers.3.self_attn.q_proj"
    layer = model.stock.get_submodule(name)
    updates = [layer.lora_B[stage].weight.double() @ layer.lora_A[stage].weight.double() for stage in layer.r]
    exact = layer.weight.double() + sum(updates)

    checkpoint.save_merged(model, tmp_path / "merged")
    theirs = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert {parameter.dtype for parameter in theirs.parameters()} == {dtype}
    assert (theirs.get_submodule(name).weight - exact).norm() < 0.05 * updates[-1].norm()


def stock_inputs(processor, backbone, image):
    """With nothing but the processor's defaults."""
    turns = [("system", [{"type": "text", "text": backbone.system}])] if backbone.system else []
    turns += [("user", [{"type": "image"}, {"type": "text", "text": "Where?"}])]
    thinking = {"enable_thinking": False} if backbone.recurrent else {}
    messages = [{"role": role, "content": content} for role, content in turns]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, **thinking)
    return processor(text=text, images=[image], return_tensors="pt")


@torch.no_grad()
def stock_logits(folder, backbone, image):
    inputs = stock_inputs(hf.AutoProcessor.from_pretrained(folder), backbone, image)
    return hf.AutoModelForImageTextToText.from_pretrained(folder).eval()(**inputs).logits[0]


@pytest.mark.parametrize(
    "family, resize",
    [
        ("smolvlm", None),
        ("smolvlm2", None),
        ("internvl", None),
        ("qwen25", "area:3136-9408"),
        ("qwen35", "area:4096-9216"),
    ],
)
def test_the_stock_processor_of_a_merged_model_prepares_a_photo_as_training_did(
    models, tmp_path, family, resize, capsys
):
    model = load(models[family], resize, clips_as="images")
    sample = example(model, 1, "Where?", size=(640, 400))
    expected = logits(model, sample)
    checkpoint.save_merged(model, tmp_path / "merged")
    assert "warning" not in capsys.readouterr().err
    theirs = stock_logits(tmp_path / "merged", model.backbone, *noise(1, (640, 400)))
    assert len(theirs) == int((~sample.answer).sum())
    torch.testing.assert_close(theirs[-1], expected[0], atol=2e-4, rtol=1e-4)

    merged = load(tmp_path / "merged")
    assert torch.equal(logits(merged, example(merged, 1, "Where?", size=(640, 400))), expected)


@pytest.mark.parametrize("family, clips_as", [("qwen25", "video"), ("qwen35", "images")])
def test_topofuse_sizes_every_shape_for_a_saved_decoder_as_training_did(models, tmp_path, family, clips_as):
    model = load(models[family], "fit:224", clips_as=clips_as)
    model.unfreeze_decoder()
    saved = checkpoint.find(save(model, tmp_path))
    for size in ((200, 200), (300, 100)):
        assert example(saved, size=size).layout == example(model, size=size).layout


@pytest.mark.parametrize("family", ["qwen25", "qwen35"])
def test_a_decoder_that_kept_only_the_bounds_for_a_photo_still_sizes_other_shapes(models, tmp_path, family):
    model = load(models[family], "crop:518", clips_as="images")
    model.unfreeze_decoder()
    saved = checkpoint.find(save(model, tmp_path))
    delattr(saved.backbone.processor.image_processor, PRETRAINED_SIZE)  # as in format 1
    for size in ((600, 600), (640, 360)):
        assert example(saved, size=size).layout == example(model, size=size).layout


@pytest.mark.parametrize("family, resize, cause", [("qwen25", "crop:224", "crop:224"), ("onevision", None, "tiles")])
def test_what_the_stock_processor_cannot_do_is_said(models, tmp_path, family, resize, cause, capsys):
    model = load(models[family], resize, clips_as="images")
    checkpoint.save_merged(model, tmp_path / "merged", model_card.of_merged(model, model.backbone.stock_differences()))
    assert cause in capsys.readouterr().err
    assert cause in (tmp_path / "merged/README.md").read_text().partition("differs from training")[2]
    backbone = checkpoint.find(tmp_path / "merged").backbone
    assert (backbone.resize, backbone.clips_as) == (model.backbone.resize, "images")


@pytest.mark.parametrize("lora", [True, False])
def test_fusions_trainer_merges_a_finished_run(short, tmp_path, lora):
    flags = short | dict(geometry="none", lora=lora, out=tmp_path / "run")
    script("train_fusion", **flags)
    run = script("train_fusion", merge=True, **flags)
    torch.testing.assert_close(logits(load(run / "merged")), logits(load(run)), atol=2e-4, rtol=1e-4)
    assert "AutoProcessor.from_pretrained" in (run / "merged/README.md").read_text()


def test_writing_never_sets_the_umask_which_all_threads_share(tmp_path, monkeypatch):
    (tmp_path / "usual").touch()
    monkeypatch.setattr(os, "umask", lambda _: pytest.fail("another thread would create its files under this mask"))
    with files.atomic(tmp_path / "a.safetensors") as scratch:
        scratch.touch(0o600)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1 and len(os.listdir(tmp_path)) == 2
