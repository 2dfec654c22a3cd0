"""The Python in the docs runs, with tiny models in place of the hub's and in a folder that has the files it names."""

import importlib
import json
import re
import runpy
import shlex
import shutil
import sys

import pytest

import tiny
import topofuse
from helpers import ROOT, fuse, load, log, noise, rows, save, tensors, write_video
from topofuse.benchmarks import BENCHMARKS
from topofuse.common import code, outputs
from topofuse.fusion import Fusion

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """(language, text) of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def reader(smolvlm, dinov2, data, probed, tmp_path, monkeypatch):
    """A folder of the hub id's name stands for that model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(smolvlm, "HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copytree(smolvlm, "recipes/pointing")
    shutil.copytree(data, "out/demo/data")
    shutil.copytree(probed, "out/demo/probe-base")
    (tmp_path / "facebook/VGGT-1B").mkdir(parents=True)
    tiny.save_vggt(tmp_path / "facebook/VGGT-1B", depth=24, mlp=8)
    tiny.save_dinov2(tmp_path / "facebook/dinov2-small", depth=12)
    tiny.save_vit(tmp_path / "google/vit-base-patch16-224")
    save(fuse(load(smolvlm), dinov2), tmp_path / "out/fused")
    (tmp_path / "mine").mkdir()
    for name in ("a.png", "b.png", "photo.jpg", "mine/photo.jpg"):
        noise(1)[0].save(name)
    write_video(tmp_path / "room.mp4", 3)
    return tmp_path


def has_python(page):
    return any(language == "python" for language, _ in blocks(page))


@pytest.mark.parametrize("page", [p for p in PAGES if has_python(p) and p.name != "changing.md"], ids=lambda p: p.name)
def test_the_python_of_a_page_runs(page, reader):
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})


def patched(source, diff):
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    assert source.count(old) == 1, old
    return source.replace(old, new)


@pytest.mark.slow
def test_a_reader_adds_operators_a_loss_an_encoder_and_a_benchmark(reader, monkeypatch, capsys):
    """Follows docs/changing.md from top to bottom."""
    monkeypatch.setitem(BENCHMARKS, "mine", BENCHMARKS["custom"])  # so that it is gone again afterwards
    monkeypatch.setattr(sys.stdout, "reconfigure", lambda **_: None, raising=False)
    copy = None  # the script that the diffs apply to
    for language, text in blocks(ROOT / "docs/changing.md"):
        if language == "diff":
            copy.write_text(patched(copy.read_text(), text))
        elif language == "json":
            (reader / "mine/test.jsonl").write_text(text)
        elif language == "python" and text.startswith("# my_"):
            (reader / text.split()[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for program, *words in map(shlex.split, text.replace("\\\n", "").splitlines()):
                if program == "cp":
                    copy = shutil.copy(ROOT / words[0], reader / words[1])
                elif program == "python":
                    monkeypatch.setattr(sys, "argv", [*words, "--device", "cpu", "--workers", "0"])
                    with outputs.HELD:
                        runpy.run_path(
                            words[0] if words[0].startswith("my_") else str(ROOT / words[0]), run_name="__main__"
                        )

    # The copies ran as this program, so later tests would find their operators without --code.
    for cls in Fusion.__subclasses__():
        if cls.__module__ == "__main__":
            cls.__module__ = code.MODULE_PREFIX + "reader"

    for operator, tensor in (("gate", "gates.0.weight"), ("router", "router.weight")):
        assert f"fusion.safetensors/{tensor}" in tensors(reader / "out" / operator)
        answered = [row["id"] for row in rows(reader / f"out/{operator}-answers/predictions.jsonl")]
        assert answered == [row["id"] for row in rows(reader / "out/demo/data/val.jsonl")]
    assert "torch.Size([1, 32])" in capsys.readouterr().out
    assert all(row["height"] > 0 for row in log(reader / "out/my-loss"))
    encoder = topofuse.load("out/my-encoder", "cpu", code="my_encoder.py").vlm.geometry
    assert (type(encoder).__name__, encoder.patch) == ("Vit", 16)

    # The benchmark has no hub id, and its protocol applies all the same.
    protocol = json.loads((reader / "out/my-benchmark/results.json").read_text())["protocol"]
    assert (protocol["system"], protocol["frames"], protocol["max_new_tokens"]) == ("Look closely.", 4, 8)
    assert [row["id"] for row in rows(reader / "out/my-benchmark/predictions.jsonl")] == ["1"]


@pytest.mark.parametrize("page", [page for page in PAGES if "](" in page.read_text("utf-8")], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    assert links
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_source_files_that_the_docs_name_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = set(re.findall(r"`((?:topofuse|kernels|tests|bench|recipes)/[\w./-]*)`", text))
    assert len(named) > 30 and [name for name in sorted(named) if not (ROOT / name).exists()] == []
