"""What evaluate.py records of each item, its controls and its pages, and the comparisons that are refused."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from helpers import ROOT, load, noise, rows, save, script, write_rows
from topofuse.common.errors import UserError
from topofuse.model import checkpoint, decoding
from topofuse.reports import comparison, item_pages, probe_stats

HOSTILE = '<script>alert("é")</script>'


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr(comparison, "_plot", lambda *_: None)


def stored(folder, name="results.json"):
    return json.loads((folder / name).read_text())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name, attribute):
        return [attributes.get(attribute) for tag, attributes in self.tags if tag == name]


@pytest.fixture
def flags(smolvlm, tmp_path):
    """Two questions, about uncompressed images, whose size in bytes says nothing of their content."""
    noise(1)[0].save(tmp_path / "a.bmp")
    noise(1, size=(64, 96))[0].save(tmp_path / "tall.bmp")
    items = [
        {"media": "a.bmp", "question": HOSTILE, "answer": "left", "task": HOSTILE},
        {"media": ["a.bmp", "tall.bmp"], "question": "Which?", "options": ["x", "y"], "answer": "y"},
    ]
    data = write_rows(tmp_path / "items.jsonl", items)
    return dict(model=smolvlm, benchmark="custom", data=data, max_new_tokens=2, workers=0)


def replying(monkeypatch, reply):
    for name in ("generate", "generate_shared"):
        monkeypatch.setattr(decoding, name, lambda model, samples, *_: [reply] * len(samples))


def test_a_run_records_and_shows_each_item(flags, tmp_path, monkeypatch):
    replying(monkeypatch, "left")
    out = script("evaluate run", out=tmp_path / "run", **flags)
    first, second = rows(out / "predictions.jsonl")
    assert first["question"].startswith(HOSTILE) and (first["answer"], second["answer"]) == ("left", "B")
    assert second["media_paths"] == ["a.bmp", "tall.bmp"] and len(first["media_digest"]) == 12

    page = Page(out / "index.html")
    assert page.all("article", "class") == ["right", "wrong"] and page.all("select", "name") == ["task", "result"]
    assert page.all("script", "src") == [None] and first["question"] in page.texts
    assert [Image.open(out / name).size for name in page.all("img", "src")] == [(192, 128), (192 + 4 + 85, 128)]

    replying(monkeypatch, "y")
    other = script("evaluate run", out=tmp_path / "other", **flags)
    compared = script(f"evaluate compare {out} {other}", out=tmp_path / "compared")
    changes = [(row["id"], row["before"], row["after"], row["change"]) for row in rows(compared / "changes.jsonl")]
    assert changes == [("1", "left", "y", "worse"), ("2", "left", "y", "better")]
    page = Page(compared / "changes.html")
    assert page.all("article", "class") == ["worse", "better"] and first["question"] in page.texts
    assert [(compared / name).is_file() for name in page.all("img", "src")] == [True, True]


def test_a_replaced_image_is_asked_about_again_and_not_compared(flags, tmp_path, monkeypatch):
    replying(monkeypatch, "before")
    one, other = (script("evaluate run", out=tmp_path / name, batch_size=1, **flags) for name in ("one", "other"))
    blind = script("evaluate run", out=tmp_path / "blind", blind=True, **flags)
    noise(1, size=(64, 96), seed=1)[0].save(tmp_path / "tall.bmp")
    replying(monkeypatch, "after")
    script("evaluate run", out=other, batch_size=1, **flags)
    assert [row["prediction"] for row in rows(other / "predictions.jsonl")] == ["before", "after"]
    with pytest.raises(UserError, match="differ in their media, at 1 items such as 2"):
        script(f"evaluate compare {one} {other}")
    assert (script(f"evaluate compare {blind} {other}", out=tmp_path / "fine") / "table.md").exists()


def test_a_stored_run_gains_the_new_fields_and_keeps_its_replies(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    old = shutil.copytree(tmp_path / "eval", tmp_path / "old")
    monkeypatch.setattr(checkpoint, "load", lambda *_: pytest.fail("every question has its reply"))
    out = script("evaluate run", model=tmp_path / "model", out=tmp_path / "eval")
    for before, after in zip(rows(old / "predictions.jsonl"), rows(out / "predictions.jsonl"), strict=True):
        assert after["media_digest"] == "sizes:" + before.pop("media")
        assert before.items() <= after.items() and after["question"].endswith("?")

    noise(1)[0].save(next(tmp_path.glob("data/scenes/*/t0/frames/*")))
    with pytest.raises(pytest.fail.Exception):  # the changed picture is to be answered anew
        script("evaluate run", model=tmp_path / "model", out=out)


@pytest.mark.parametrize("baseline, score", [("cogmap", 100), ("plain", 0)])
def test_no_scorer_sees_the_map_that_a_baseline_writes(smolvlm, tmp_path, monkeypatch, baseline, score):
    model = load(smolvlm)
    model.spec.writes_map = baseline == "cogmap"
    save(model, tmp_path / "model")
    row = dict(id=0, dataset="scannet", scene_name="s", question_type="object_counting", question="How many?")
    write_rows(tmp_path / "test.jsonl", [row | {"ground_truth": "3", "options": None}])
    (tmp_path / "pruned_ids.txt").write_text("")
    replying(monkeypatch, "chair: (1.2, 7.5, 0.4)\nred cube: (-1.0, 2.0, 0.0)\n3")
    flags = dict(model=tmp_path / "model", benchmark="vsibench", data=tmp_path, blind=True, workers=0)
    out = script("evaluate run", out=tmp_path / "out", **flags)
    assert stored(out)["overall"] == score
    assert ("red cube" in rows(out / "predictions.jsonl")[0].get("map", "")) == (baseline == "cogmap")


# --- Intervals ---


def scored(root, name, right, scenes, tasks):
    items = [
        {"id": n, "media": f"{scene}.mp4", "question": "?", "answer": "yes", "task": task}
        for n, (scene, task) in enumerate(zip(scenes, tasks, strict=True))
    ]
    replies = [{"id": n, "prediction": "yes" if hit == "1" else "no"} for n, hit in enumerate(right)]
    flags = dict(data=write_rows(root / "items.jsonl", items), predictions=write_rows(root / "p.jsonl", replies))
    return script("evaluate score", benchmark="custom", out=root / name, **flags)


def test_an_interval_stays_within_what_is_possible_or_is_withheld(tmp_path):
    one, other = (scored(tmp_path, name, name, "aabbbb", "xxxxxy") for name in ("110101", "000111"))
    out = script(f"evaluate compare {one} {other}", out=tmp_path / "out")
    arm = stored(out, "comparison.json")["arms"]["000111"]
    assert (arm["overall"]["low"], arm["overall"]["high"]) == (0, 100)
    assert (arm["overall"]["difference"]["low"], arm["overall"]["difference"]["high"]) == (-100, 100)
    assert arm["y"]["low"] is None and arm["y"]["difference"] == {"value": 0, "low": None, "high": None, "two_se": None}

    rate = probe_stats.rates_by_kind([{"flip": flip} for flip in (True, False)], "ab", "kk")["all"]["flip"]
    assert rate == {"value": 0.5, "low": 0, "high": 1}
    tallies = {"raw": {"rsa": np.array([[[0.9, 1], [0.1, 1]]])}}
    rsa = probe_stats.for_each(tallies, {"all": np.ones(2, bool)}, probe_stats.stats.estimate)["all"]["raw"]["rsa"]
    assert (rsa["low"], rsa["high"]) == (-1, 1)


def test_one_run_is_not_two_seeds(tmp_path):
    one, other = (scored(tmp_path, name, name, "ab", "xx") for name in ("10", "11"))
    with pytest.raises(UserError, match="lists one folder twice"):
        script(f"evaluate compare {one} twice={other},{other}/../11")
    with pytest.raises(UserError, match="some runs of copied are of one and the same model"):
        script(f"evaluate compare {one} copied={other},{shutil.copytree(other, tmp_path / 'copy')}")


def test_a_control_probe_is_no_seed_of_a_real_one(probed, tmp_path, capsys):
    for name, control in {"real": "none", "control": "other"}.items():
        folder = shutil.copytree(probed, tmp_path / name)
        report = stored(folder, "report.json")
        report["flags"]["geometry_control"] = control
        (folder / "report.json").write_text(json.dumps(report))
    real, control = tmp_path / "real", tmp_path / "control"
    with pytest.raises(UserError, match="runs of mixed differ in their geometry_control, so they are not seeds"):
        script(f"probe compare {real} mixed={real},{control}", out=tmp_path / "refused")

    difference = "control differs from the first probe in having geometry_control other"
    assert stored(script(f"probe compare {real} {control}", out=tmp_path / "out"))["warnings"] == [difference]
    assert difference in capsys.readouterr().err


# --- What a run did not record ---


def test_a_changed_answer_shows_the_question_of_whichever_run_has_it(tmp_path):
    def run(reply, question):
        row = dict(prediction=reply, score=0, task="", picture=None, question=question, answer=question and "yes")
        return item_pages.Answers(reply, tmp_path, {"1": row})

    known, unknown, also_unknown = run("a", "Why \ud83d?"), run("b", None), run("c", None)
    item_pages.changes_page(tmp_path, "", [(known, unknown), (unknown, known), (unknown, also_unknown)])
    page = Page(tmp_path / "changes.html")
    assert len(page.all("article", "class")) == 3
    assert page.texts.count("question") == page.texts.count("Why \\ud83d?") == 2


def test_without_the_unpushed_margin_no_swing_of_the_answer_is_measured():
    row = dict(scene_id="a", size=1, readout=np.zeros((2, 2, 1, 3)), margin=[[-1, 1], [0, 0]], unpushed_margin=0.5)
    effects = probe_stats.steering_effects([row], ["a"], [-1, 1], 0)["effects"]["axis"]
    assert effects["answer_swing"]["value"] == 1
    without = probe_stats.steering_effects([row | {"unpushed_margin": None}], ["a"], [-1, 1], 0)["effects"]["axis"]
    assert without == effects | {"answer_swing": None}
