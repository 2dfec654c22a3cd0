"""Only an output folder's manifest keeps a user's paths, and checkpoints find their local models through it."""

import json
import shutil

import pytest
import torch

import evaluate
import probe as probe_script
from helpers import contents, conversation, load, logits, noise, rows, save, script, write_rows
from topofuse.common import files, outputs
from topofuse.common.errors import UserError

PRIVATE = "private folder"
MANIFESTS = {"run.json", "eval.json", "compare.json", "probe.json", "steer.json"}
SHORT = dict(steps=1, batch_size=4, lr=1e-2, warmup=0, workers=0, save_every=1)


def leaks(folder):
    """The files under it that have the private folder's name, or the half of it that a cut at the space leaves."""
    told = [path for path, content in contents(folder).items() if PRIVATE.encode() in content or b"folder/" in content]
    return [str(path) for path in told if path.name not in MANIFESTS]


@pytest.fixture
def private(smolvlm, dinov2, tmp_path):
    """A model whose settings say where it once was, an encoder, and data of which one row has no picture."""
    root = tmp_path / "home" / PRIVATE
    shutil.copytree(dinov2, root / "encoder")
    base = shutil.copytree(smolvlm, root / "base")
    for path in base.glob("*config.json"):
        settings = json.loads(path.read_text())
        if "text_config" in settings:
            settings["text_config"]["_name_or_path"] = str(root / "decoder")
        if "generation" not in path.name:
            path.write_text(json.dumps(settings | {"_name_or_path": str(base)}))
    noise(1)[0].save(root / "a.png")
    pictures = ["a.png", "a.png", "a.png", "gone/b.png"]
    write_rows(root / "talk.jsonl", [conversation(f"{n}?", "left", image=name) for n, name in enumerate(pictures)])
    write_rows(root / "ask.jsonl", [{"media": name, "question": "Where?", "answer": "left"} for name in pictures])
    return root


def test_a_run_on_a_run_tells_no_path_and_opens_after_a_move(private, tmp_path, monkeypatch):
    out = tmp_path / "home/out"
    flags = SHORT | dict(data=private / "talk.jsonl", lora=True)
    first = script("train_fusion", model=private / "base", geometry="none", merge=True, out=out / "first", **flags)
    script("train_fusion", model=first, geometry=private / "encoder", merger_width=8, out=out / "second", **flags)
    assert not leaks(out)
    assert "b.png" in rows(first / "metrics.jsonl")[0]["skipped"]["talk.jsonl:4"]
    expected = logits(load(out / "second"))

    # The run moves alone, and then with its models.
    shutil.rmtree(first)
    alone = shutil.copytree(out / "second", tmp_path / "alone")
    assert torch.equal(logits(load(alone)), expected)
    home = (tmp_path / "home").rename(tmp_path / "moved")
    for folder in ("final", "checkpoints/step-0000001"):
        assert torch.equal(logits(load(home / "out/second" / folder)), expected)

    final = (alone / "final").rename(tmp_path / "final")
    with pytest.raises(UserError, match=r"not in its run's folder.*set TOPOFUSE_WEIGHTS to .* the local model base$"):
        load(final)
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", f"{home / PRIVATE / 'base'}:{home / PRIVATE / 'encoder'}")
    assert torch.equal(logits(load(final)), expected)


@pytest.mark.slow
def test_a_run_that_resumes_on_a_moved_base_finds_it_afterwards(private, tmp_path):
    flags = SHORT | dict(data=private / "talk.jsonl", geometry="none", lora=True, out=tmp_path / "run")
    run = script("train_fusion", model=private / "base", **flags)
    shutil.rmtree(run / "final")
    base = (private / "base").rename(tmp_path / "base")
    script("train_fusion", model=base, **flags)
    assert load(run).spec.weights.folder == base


@pytest.mark.slow
def test_inherited_settings_lose_their_paths_and_the_originals_keep_them(private, tmp_path):
    whole = load(private / "base")
    whole.unfreeze_decoder()
    adapted = load(save(whole, tmp_path / "whole"))
    assert not leaks(tmp_path / "whole")
    adapted.add_lora([3], 2, 2, 0.0)
    older = save(adapted, tmp_path / "older")
    for name in ("tuned/adapter_config.json", "inherited/weights/config.json"):
        settings = json.loads((older / name).read_text()) | {"base_model_name_or_path": str(private / "base")}
        files.write_json(older / name, settings)

    newer = save(load(older), tmp_path / "newer")
    assert not leaks(newer) and len(leaks(older)) == 2
    assert torch.equal(logits(load(newer)), logits(adapted))


@pytest.mark.slow
@pytest.mark.draws
def test_no_result_tells_a_path(private, data, tmp_path):
    model = private / "base"
    out = private / "out"
    asking = dict(model=model, benchmark="custom", data=private / "ask.jsonl", max_new_tokens=1, workers=0)
    one = script("evaluate run", out=out / "one", cache_dir=private / "cache", **asking)
    other = script("evaluate run", out=out / "other", dtype="bfloat16", **asking)
    script("train_fusion", model=model, geometry="none", data=private / "talk.jsonl", dry_run=True, out=out / "dry")

    scenes = shutil.copytree(data, private / "scenes")
    probing = dict(data=scenes, basis_rank=4, show=[])
    probe = script("probe layers", model=model, threshold=0.1, out=out / "probe", **probing)
    again = script("probe layers", activations=probe, out=out / "again", **probing)
    script("probe layers", activations=again, out=out / "once more", **probing)
    with outputs.HELD:
        evaluate.main(["compare", str(one), f"named={other}", "--out", str(out / "both")])
        probe_script.main(["compare", str(probe), str(again), "--out", str(out / "probes")])

    assert not leaks(out)
    results = json.loads((one / "results.json").read_text())
    assert results["flags"]["model"] == "base" and list(results["skipped"].values()) == ["b.png is missing"]


def test_a_message_keeps_only_the_last_name_of_each_path(tmp_path, monkeypatch):
    (tmp_path / "my data/clip").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for message, expected in {
        f"cannot read {tmp_path}/my data/clip/a b.png: it is damaged": "cannot read a b.png: it is damaged",
        f"[Errno 2] No such file: '{tmp_path}/gone/too/a.png'": "[Errno 2] No such file: 'a.png'",
        "my data/clip is not ../other/clip": "clip is not clip",
        "seeds=my data/clip/,my data/b": "seeds=clip/,b",
        "3/4 of image/png, or 1 / 2": "3/4 of image/png, or 1 / 2",
    }.items():
        assert files.without_folders(message) == expected
